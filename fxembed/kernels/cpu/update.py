"""The update kernel: sort a table's ids, sum each row's gradient in order, and move the row once.

A big table is split among threads by row, so the result does not depend on their number.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..descriptors import TARGET
from ..interface import ROW_RULES
from .lookup import rows_ahead
from .occurrences import occurrences, scratch_for, settings_of
from .runtime import EXTRA, RECORDS, jit, kernel, tasks
from .simd import advance, first_of, lanes_of, load, pointer, prefetch, record, sqrt, store, total, zeros

_SGD, _ADAGRAD, _ROW_WISE_ADAGRAD, _ADAM, _ROW_WISE_ADAM = map(int, ROW_RULES)
# Of bfloat16 and float16: the gap between neighbouring values at 1, and the smallest normal value.
_PRECISION: dict[type, tuple[float, float]] = {
    np.int16: (2.0**-7, 2.0**-126),
    np.uint16: (2.0**-10, 2.0**-14),
}


@kernel
def update(lanes: int, rule: int, table_type: type, state_type: type) -> Callable[[Any], None]:
    precision = _PRECISION.get(table_type, (0.0, 0.0))

    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            t = record(job[RECORDS], index, TARGET)
            scratch = scratch_for(t), np.empty(t.width + lanes, np.float32)
            tensors = (
                pointer(t.weight, table_type),
                pointer(t.first_state, state_type),
                pointer(t.second_state, state_type),
            )
            _update_part(rule, t, job[EXTRA], part, parts, scratch, tensors, precision, zeros(lanes))

    return run


@jit
def _update_part(
    rule: int,
    t: Any,
    pieces: int,
    part: int,
    parts: int,
    scratch: Any,
    tensors: Any,
    precision: Any,
    zero: Any,
) -> None:
    found, sums = occurrences(t, pieces, part, parts, scratch[0]), first_of(scratch[1])
    if t.width == lanes_of(zero):  # the common case, with no loop over columns
        _update_rows(rule, t, found, sums, tensors, precision, lanes_of(zero), zero)
    else:
        _update_rows(rule, t, found, sums, tensors, precision, t.width, zero)


@jit
def _update_rows(
    rule: int, t: Any, found: Any, sums: Any, tensors: Any, precision: Any, width: int, zero: Any
) -> None:
    (count, shift, keys, sources, weights), (table, first, second), s = found, tensors, settings_of(t)
    first_width = 0 if rule == _SGD else 1 if rule == _ROW_WISE_ADAGRAD else width
    second_width = width if rule == _ADAM else 1 if rule == _ROW_WISE_ADAM else 0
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
        rounding = (seed and (seed << 32) + row * width, precision[0], precision[1])
        _move_row(rule, s, (summed, sums), advance(table, row * width), state, width, rounding, zero)
        start = stop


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
    rule: int, s: Any, summed: Any, row: Any, state: Any, width: int, rounding: Any, zero: Any
) -> None:
    (first, second), sums, lr, lanes = state, summed[1], s.lr, lanes_of(zero)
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
        if rounding[1] and rounding[0]:
            store(advance(sums, c), lanes, w)  # over the part of the gradient that is done with
            for column in range(c, min(c + lanes, width)):
                sums[column] = _round_stochastically(
                    sums[column], rounding[0] + column, rounding[1], rounding[2]
                )
            w = load(advance(sums, c), lanes, zero)
        store(advance(row, c), left, w)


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
