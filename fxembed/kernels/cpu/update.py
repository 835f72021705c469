"""The update kernels: sum each row's gradient in the order of the batch, and move the row once.

Where all of a table's sums fit the cache, a hash table finds each id's. More ids are sorted, which needs only
one sum at a time. Both give the same bits. A big table is split among threads by row, so the result does not
depend on their number either.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..descriptors import TARGET
from ..interface import ROW_RULES
from .compiling import jit, kernel
from .lookup import rows_ahead
from .occurrences import by_row, occurrences, scratch_size, settings_of
from .runtime import EXTRA, RECORDS, tasks
from .simd import (
    MOST_LANES,
    advance,
    allocate,
    bit_length,
    free,
    lanes_of,
    load,
    pointer,
    prefetch,
    record,
    sqrt,
    store,
    total,
    width_served,
    zeros,
)

_MOST_SUMS = 1 << 18  # floats
_SGD, _ADAGRAD, _ROW_WISE_ADAGRAD, _ADAM, _ROW_WISE_ADAM = map(int, ROW_RULES)
# Of bfloat16 and float16: the gap between neighbouring values at 1, and the smallest normal value.
_PRECISION: dict[type, tuple[float, float]] = {
    np.int16: (2.0**-7, 2.0**-126),
    np.uint16: (2.0**-10, 2.0**-14),
}


def can_hash(count: int, lanes: int) -> bool:
    """Whether `update` may be `hashed` for tables that have at most so many ids. A row must fit a vector."""
    return lanes < MOST_LANES and count * (lanes + 16) <= _MOST_SUMS


@kernel
def update(
    lanes: int, whole: bool, hashed: bool, rule: int, table_type: type, state_type: type
) -> Callable[[Any], None]:
    precision, update_rows = _PRECISION.get(table_type), _by_hash if hashed else _by_sort

    def run(job: Any) -> None:
        zero = zeros(lanes)
        for index, part, parts in tasks(job):
            t = record(job[RECORDS], index, TARGET)
            if not width_served(t.width, zero, whole):
                continue
            more = t.count * (4 * lanes + 64) if hashed else 4 * t.width
            scratch = allocate(scratch_size(t) + more + 4 * lanes + 128)
            if not scratch:
                return
            tensors = (
                pointer(t.weight, table_type),
                pointer(t.first_state, state_type),
                pointer(t.second_state, state_type),
            )
            found, width = (
                occurrences(t, job[EXTRA], part, parts, scratch),
                np.int64(lanes) if whole else t.width,
            )
            update_rows(rule, t, found, scratch, tensors, precision, width, zero)
            free(scratch)

    return run


@jit
def _by_hash(
    rule: int, t: Any, found: Any, scratch: int, tensors: Any, precision: Any, width: int, zero: Any
) -> None:
    """No branch depends on whether an id is new, since that would often be mispredicted."""
    (count, shift, keys, sources, weights), (table, first, second), s = found, tensors, settings_of(t)
    lanes, seed, low, bits = lanes_of(zero), t.seed, (1 << shift) - 1, bit_length(max(count - 1, 0)) + 2
    width, start = min(width, lanes), _after(scratch, t)
    # Row 0 of `sums` stays zero. An entry is `row << shift | place among the sums`, or 0 if it is free.
    sums, entries, distinct = (
        pointer(start, np.float32),
        pointer(start + 4 * (count + 1) * lanes, np.int64),
        0,
    )
    first_width, second_width = _state_widths(rule, width)
    store(sums, lanes, zero)
    for at in range(1 << bits):
        entries[at] = 0
    for position in range(count):
        key, coming = keys[position], keys[min(position + rows_ahead(lanes), count - 1)]
        prefetch(pointer(sources[coming & low], np.float32), width, zero)
        if lanes <= 32:  # these arrive while the sums are made; wider rows would push those out of the cache
            prefetch(advance(table, (key >> shift) * width), width, zero)
            _prefetch_state(first, key >> shift, first_width, 0, zero)
            _prefetch_state(second, key >> shift, second_width, 0, zero)
        at = (key >> shift) * 0x1E3779B97F4A7C15 >> 63 - bits & (1 << bits) - 1
        while min(entries[at], (entries[at] ^ key) >> shift):
            at = at + 1 & (1 << bits) - 1
        before = entries[at] & low
        is_new = before - 1 >> 63  # a mask
        keys[distinct] = key >> shift  # over a key that is done with
        distinct -= is_new
        place = before | distinct & is_new
        entries[at] = key & ~low | place
        gradient = weights[key & low] * load(pointer(sources[key & low], np.float32), width, zero)
        store(
            advance(sums, place * lanes), lanes, load(advance(sums, before * lanes), lanes, zero) + gradient
        )
    for at in range(distinct):
        row, coming = keys[at], keys[min(at + rows_ahead(lanes), distinct - 1)]
        prefetch(advance(table, coming * width), width, zero)
        _prefetch_state(first, coming, first_width, 0, zero)
        _prefetch_state(second, coming, second_width, 0, zero)
        summed = load(advance(sums, (at + 1) * lanes), lanes, zero), sums
        state = advance(first, row * first_width), advance(second, row * second_width)
        counter = seed and (seed << 32) + row * width
        _move_row(rule, s, summed, advance(table, row * width), state, width, counter, precision, zero)


@jit
def _by_sort(
    rule: int, t: Any, found: Any, scratch: int, tensors: Any, precision: Any, width: int, zero: Any
) -> None:
    (count, shift, keys, sources, weights), (table, first, second) = by_row(t, found, scratch), tensors
    s, sums = settings_of(t), pointer(_after(scratch, t), np.float32)
    first_width, second_width = _state_widths(rule, width)
    seed, low, lanes, start = t.seed, (1 << shift) - 1, lanes_of(zero), 0
    while start < count:
        row, stop, summed = keys[start] >> shift, start, zero
        for c in range(0, width, lanes):
            summed, stop = zero, start
            while True:
                coming = keys[min(stop + rows_ahead(lanes), count - 1)]
                prefetch(advance(pointer(sources[coming & low], np.float32), c), width - c, zero)
                prefetch(advance(table, (coming >> shift) * width + c), width - c, zero)
                _prefetch_state(first, coming >> shift, first_width, c, zero)
                _prefetch_state(second, coming >> shift, second_width, c, zero)
                at = keys[stop] & low
                summed += weights[at] * load(advance(pointer(sources[at], np.float32), c), width - c, zero)
                stop += 1
                if stop == count or keys[stop] >> shift != row:
                    break
            if width > lanes:
                store(advance(sums, c), lanes, summed)
        state = advance(first, row * first_width), advance(second, row * second_width)
        counter = seed and (seed << 32) + row * width
        _move_row(
            rule, s, (summed, sums), advance(table, row * width), state, width, counter, precision, zero
        )
        start = stop


@jit
def _after(scratch: int, t: Any) -> int:
    """The first cache line that the occurrences leave free."""
    return scratch + scratch_size(t) + 63 & -64


@jit
def _state_widths(rule: int, width: int) -> tuple[int, int]:
    first = 0 if rule == _SGD else 1 if rule == _ROW_WISE_ADAGRAD else width
    return first, width if rule == _ADAM else 1 if rule == _ROW_WISE_ADAM else 0


@jit
def _prefetch_state(state: Any, row: int, width: int, column: int, zero: Any) -> None:
    if width == 1:
        prefetch(advance(state, row), 1, zeros(1))
    elif width:
        prefetch(advance(state, row * width + column), width - column, zero)


@jit
def _gradient(s: Any, summed: Any, row: Any, width: int, column: int) -> Any:
    """`summed` is a vector if that holds the row, and else has it in memory."""
    vector, memory = summed
    g = load(advance(memory, column), lanes_of(vector), vector) if width > lanes_of(vector) else vector
    return g + s.l2 * load(advance(row, column), width - column, vector) if s.l2 else g


@jit
def _move_row(
    rule: int, s: Any, summed: Any, row: Any, state: Any, width: int, counter: int, precision: Any, zero: Any
) -> None:
    (first, second), (_, sums), lr, lanes = state, summed, s.lr, lanes_of(zero)
    if rule in (_ROW_WISE_ADAGRAD, _ROW_WISE_ADAM):
        squares = zero
        for c in range(0, width, lanes):
            g = _gradient(s, summed, row, width, c)
            squares += g * g
        square = total(squares) / np.float32(width)
        if rule == _ROW_WISE_ADAGRAD:
            first[0] = statistic = np.float32(first[0]) + square
        else:
            second[0] = statistic = np.float32(second[0]) + s.rate2 * (square - np.float32(second[0]))
        lr /= np.sqrt(statistic) + s.eps
    for c in range(0, width, lanes):
        left = width - c
        w = load(advance(row, c), left, zero)
        step = g = _gradient(s, summed, row, width, c)
        if rule == _ADAGRAD:
            v = load(advance(first, c), left, zero) + g * g
            store(advance(first, c), left, v)
            step = g / (sqrt(v) + s.eps)
        elif rule >= _ADAM:
            m = load(advance(first, c), left, zero)
            step = m + s.rate1 * (g - m)
            store(advance(first, c), left, step)
            if rule == _ADAM:
                v = load(advance(second, c), left, zero)
                v += s.rate2 * (g * g - v)
                store(advance(second, c), left, v)
                step = step / (sqrt(v) + s.eps)
        w = s.shrink * w - lr * step
        store(advance(row, c), left, _rounded(w, advance(sums, c), left, counter and counter + c, precision))


@jit
def _rounded(w: Any, spare: Any, count: int, counter: int, precision: Any) -> Any:
    """Stochastically, unless `counter` is 0. `spare` is a part of the gradient that is done with."""
    if precision is None:  # so float32 compiles none of the rest
        return w
    if not counter:
        return w
    (eps, tiny), lanes = precision, lanes_of(w)
    store(spare, lanes, w)
    for column in range(min(count, lanes)):
        spare[column] = _round_stochastically(spare[column], counter + column, eps, tiny)
    return load(spare, lanes, w)


@jit
def _round_stochastically(x: np.float32, counter: int, eps: float, tiny: float) -> np.float32:
    """As the reference does, with a hash of `counter` for the random number."""
    power = np.uint32(np.float32(x).view(np.uint32) & 0x7F800000).view(np.float32)
    spacing = min(max(power, np.float32(tiny)), np.float32(2.0**127)) * np.float32(eps)
    mixed = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    chance = np.float32(np.int32(mixed >> np.uint64(40))) * np.float32(2.0**-24)
    steps = x / spacing
    return (np.floor(steps) + np.float32(chance < steps - np.floor(steps))) * spacing
