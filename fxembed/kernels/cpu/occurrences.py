"""A table's ids in order of row, each with the way to its gradient: what every update starts from."""

from typing import Any, NamedTuple

import numpy as np

from ..descriptors import FEATURE
from ..interface import Settings
from .runtime import jit
from .simd import advance, first_of, opaque, pointer, record

_MOST_DIGIT_BITS = 11


class Occurrences(NamedTuple):
    """A key is `row << shift | slot`. The ids of a bag share a slot, unless they are weighted."""

    size: int
    shift: int
    keys: Any
    sources: Any  # for each slot: the address of its bag's gradient
    weights: Any  # for each slot, times `Settings.sign`


@jit
def scratch_for(t: Any) -> tuple[np.ndarray, np.ndarray]:
    """The caller must hold it while it uses the occurrences."""
    return np.empty(3 * t.count + (1 << _MOST_DIGIT_BITS), np.int64), np.empty(t.count, np.float32)


@jit
def occurrences(t: Any, pieces: int, part: int, parts: int, scratch: Any) -> Occurrences:
    """Those of a TARGET's rows that fall to this part. Within a row they keep the order of the batch."""
    keys, weights, shift = first_of(scratch[0]), first_of(scratch[1]), _bits(t.count)
    spare, sources, counts = advance(keys, t.count), advance(keys, 2 * t.count), advance(keys, 3 * t.count)
    count, slot, sign = 0, -1, np.float32(t.sign)
    for index in range(t.first_piece, t.first_piece + t.pieces):
        f = record(pieces, index, FEATURE)
        ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
        padding, weighted, given, width = f.padding, f.weights != 0, pointer(f.weights, np.float32), f.width
        position, values = 0, f.values
        for bag in range(f.bags):
            source, first, stop = values + 4 * bag * width, position, offsets[bag + 1]
            while position < stop:
                row, slot = ids[position], slot + (weighted | (position == first))
                keys[count], sources[slot] = row << shift | slot, source
                weights[slot] = sign * given[position] if weighted else sign
                # Sixteen neighbouring rows stay together, since they may share a cache line.
                owner = ((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32
                count += (row != padding) & (owner == part)
                position = opaque(position + 1)
    keys = _sort(keys, spare, counts, count, shift, _bits(t.rows - 1))
    return Occurrences(count, shift, keys, sources, weights)


@jit
def settings_of(t: Any) -> Settings:
    f: Any = np.float32
    return Settings(f(t.lr), f(t.eps), f(t.rate1), f(t.rate2), f(t.l2), f(t.shrink), f(t.sign), f(t.momentum))


@jit
def _sort(keys: Any, spare: Any, counts: Any, count: int, shift: int, bits: int) -> Any:
    """A stable radix sort on `bits` bits from `shift` up. Returns the buffer that holds the result."""
    most = max(4, min(_MOST_DIGIT_BITS, _bits(count)))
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


@jit
def _bits(number: int) -> int:
    bits = 0
    while number >> bits > 0:
        bits += 1
    return bits
