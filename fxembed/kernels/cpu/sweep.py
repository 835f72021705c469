"""The update of every row: one pass that merges in the batch's gradients, and a regulariser's.

No dense gradient is formed, so weights and state are each read and written once, and nothing else is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..descriptors import TARGET
from ..interface import SWEEP_RULES
from .compiling import jit, kernel
from .occurrences import by_row, occurrences, scratch_size, settings_of
from .runtime import EXTRA, RECORDS, share, tasks
from .simd import absolute, advance, allocate, free, load, maximum, pointer, record, sign, sqrt, store, zeros

_SGD, _ADAGRAD, _ADAM, _MOMENTUM, _NESTEROV, _AMSGRAD, _RMSPROP, _CENTERED_RMSPROP = map(int, SWEEP_RULES)
_LANES, _RUN = 16, 32


@kernel
def sweep(rule: int, element: type, all_rows: bool) -> Callable[[Any], None]:
    """Unless it is for `all_rows`, it moves those that occur."""

    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            t = record(job[RECORDS], index, TARGET)
            tensors = (
                pointer(t.weight, element),
                pointer(t.dense, element),
                pointer(t.first_state, element),
                pointer(t.second_state, element),
                pointer(t.third_state, element),
            )
            scratch = allocate(scratch_size(t))
            if not scratch:
                return
            own, rows = ((0, 1), share(t.rows, part, parts)) if all_rows else ((part, parts), (0, t.rows))
            found = by_row(t, occurrences(t, job[EXTRA], own[0], own[1], scratch), scratch)
            _sweep_rows(rule, t, found, rows, tensors, all_rows)
            free(scratch)

    return run


@jit
def _sweep_rows(rule: int, t: Any, found: Any, rows: Any, tensors: Any, all_rows: bool) -> None:
    count, shift, keys, sources, weights = found
    f: Any = np.float32
    slopes = f(t.sign * t.slope0), f(t.sign * t.slope1 + t.l2), f(t.sign * t.slope2), f(t.sign * t.slope3)
    numbers, width, zero = (settings_of(t), slopes, t.dense != 0), t.width, zeros(_LANES)
    (row, end), start, low = rows, 0, (1 << shift) - 1
    while start < count and keys[start] >> shift < row:
        start += 1
    while row < end:
        occurs = min(keys[start] >> shift, end) if start < count else end
        at = (row if all_rows else occurs) * width
        while at + _RUN <= occurs * width:  # whole vectors, so with no test of what is left
            _move(rule, numbers, tensors, at, _RUN, zeros(_RUN))
            at += _RUN
        for rest in range(at, occurs * width, _LANES):
            _move(rule, numbers, tensors, rest, occurs * width - rest, zero)
        stop = start
        for c in range(0, width if occurs < end else 0, _LANES):
            summed, stop = zero, start
            while stop < count and keys[stop] >> shift == occurs:
                source = advance(pointer(sources[keys[stop] & low], np.float32), c)
                summed += weights[keys[stop] & low] * load(source, width - c, zero)
                stop += 1
            _move(rule, numbers, tensors, occurs * width + c, width - c, summed)
        row, start = occurs + 1, stop


@jit
def _move(rule: int, numbers: Any, tensors: Any, at: int, count: int, g: Any) -> None:
    (s, slopes, has_dense), weight = numbers, advance(tensors[0], at)
    w = load(weight, count, g)
    if has_dense:
        g += s.sign * load(advance(tensors[1], at), count, g)
    if slopes[1]:
        g += slopes[1] * w
    if slopes[0] or slopes[2] or slopes[3]:
        g += slopes[0] * sign(w) + w * absolute(w) * (slopes[2] + slopes[3] * absolute(w))
    state = advance(tensors[2], at), advance(tensors[3], at), advance(tensors[4], at)
    store(weight, count, s.shrink * w - s.lr * _step(rule, s, state, count, g))


@jit
def _step(rule: int, s: Any, state: Any, count: int, g: Any) -> Any:
    first, second, third = state
    if rule == _SGD:
        return g
    old = load(first, count, g)
    if rule in (_MOMENTUM, _NESTEROV):
        buffer = _stored(first, count, s.momentum * old + s.rate1 * g)
        return buffer if rule == _MOMENTUM else g + s.momentum * buffer
    if rule == _ADAGRAD:
        return g / (sqrt(_stored(first, count, old + g * g)) + s.eps)
    if rule in (_ADAM, _AMSGRAD):
        v = _average(second, count, s.rate2, g * g)
        if rule == _AMSGRAD:
            v = _stored(third, count, maximum(v, load(third, count, g)))
        return _stored(first, count, old + s.rate1 * (g - old)) / (sqrt(v) + s.eps)
    v = _stored(first, count, old + s.rate2 * (g * g - old))
    if rule == _CENTERED_RMSPROP:
        mean = _average(third if s.momentum else second, count, s.rate2, g)
        v = maximum(v - mean * mean, 0.0 * v)  # in 16 bits, a small square is lost before its mean
    step = g / (sqrt(v) + s.eps)
    return _stored(second, count, s.momentum * load(second, count, g) + step) if s.momentum else step


@jit
def _average(place: Any, count: int, rate: float, new: Any) -> Any:
    old = load(place, count, new)
    return _stored(place, count, old + rate * (new - old))


@jit
def _stored(place: Any, count: int, vector: Any) -> Any:
    store(place, count, vector)
    return vector
