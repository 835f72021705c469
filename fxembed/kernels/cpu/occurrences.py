"""A table's ids, each with the way to its gradient: what every update starts from."""

from typing import Any, NamedTuple

import numpy as np

from ..descriptors import FEATURE
from ..interface import Settings
from .compiling import jit
from .lookup import MEAN, next_place, place_of, share_of_each
from .simd import advance, bit_length, opaque, pointer, record

_MOST_DIGIT_BITS = 11


class Occurrences(NamedTuple):
    """A key is `row << shift | slot`. The ids of a bag share a slot, unless they are weighted."""

    size: int
    shift: int
    keys: Any
    sources: Any  # for each slot: the address of its bag's gradient
    weights: Any  # for each slot: what that is multiplied by, `Settings.sign` included


@jit
def scratch_size(t: Any) -> int:
    """In bytes, for the functions below."""
    return 32 * t.count + (8 << _MOST_DIGIT_BITS)


@jit
def occurrences(t: Any, pieces: int, part: int, parts: int, scratch: int) -> Occurrences:
    """Those of a TARGET's rows that fall to this part, in the order of the batch."""
    keys, shift = pointer(scratch, np.int64), bit_length(t.count)
    sources, weights = advance(keys, t.count), pointer(scratch + 16 * t.count, np.float32)
    count, slot, sign = 0, -1, np.float32(t.sign)
    for index in range(t.first_piece, t.first_piece + t.pieces):
        f = record(pieces, index, FEATURE)
        ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
        padding, weighted, given, width = f.padding, f.weights != 0, pointer(f.weights, np.float32), f.width
        values, run, stride, mean = f.values, 1, width, False
        if f.matrix:  # the output's gradient, as it came
            values, run, stride, mean = f.matrix, f.run, f.stride, f.pooling == MEAN
        position, at = 0, place_of(0, run, stride, width)
        for bag in range(f.bags):
            source, first, stop = values + 4 * at[0], position, offsets[bag + 1]
            scale = sign * share_of_each(f, bag) if mean else sign
            while position < stop:
                row, slot = ids[position], slot + (weighted | (position == first))
                keys[count], sources[slot] = row << shift | slot, source
                weights[slot] = scale * given[position] if weighted else scale
                # Sixteen neighbouring rows stay together, since they may share a cache line.
                owner = ((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32
                count += (row != padding) & (owner == part)
                position = opaque(position + 1)
            at = next_place(at, run, stride, width)
    return Occurrences(count, shift, keys, sources, weights)


@jit
def by_row(t: Any, found: Occurrences, scratch: int) -> Occurrences:
    """The same, sorted. Within a row they keep their order."""
    count, shift, keys, sources, weights = found
    spare = pointer(scratch + 24 * t.count, np.int64)
    keys = _sort(keys, spare, advance(spare, t.count), count, shift, bit_length(max(t.rows - 1, 0)))
    return Occurrences(count, shift, keys, sources, weights)


@jit
def settings_of(t: Any) -> Settings:
    f: Any = np.float32
    return Settings(
        f(t.lr), f(t.eps), f(t.rate1), f(t.rate2), f(t.l2), f(t.shrink), f(t.sign), f(t.momentum), f(0)
    )


@jit
def _sort(keys: Any, spare: Any, counts: Any, count: int, shift: int, bits: int) -> Any:
    """A stable radix sort on `bits` bits from `shift` up. Returns the buffer that holds the result."""
    most = max(4, min(_MOST_DIGIT_BITS, bit_length(count)))
    passes = (bits + most - 1) // most
    digit = (bits + passes - 1) // max(passes, 1)
    mask = (1 << digit) - 1
    for low in range(shift, shift + bits, max(digit, 1)):
        for value in range(mask + 1):
            counts[value] = 0
        for i in range(count):
            counts[keys[i] >> low & mask] += 1
        before = 0
        for value in range(mask + 1):
            counts[value], before = before, before + counts[value]
        for i in range(count):
            key = keys[i]
            place = counts[key >> low & mask]
            spare[place], counts[key >> low & mask] = key, place + 1
        keys, spare = spare, keys
    return keys
