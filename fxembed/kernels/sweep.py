"""torch's own Adam on the CPU, which moves every row: one pass that merges in the batch's gradients.

No dense gradient is formed, so weights and moments are each read and written once, and nothing else is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import descriptors
from .cpu.runtime import EXTRA, RECORDS, address, jit, kernel, launch, share, tasks
from .cpu.simd import advance, first_of, lanes_of, load, pointer, record, sqrt, store, zeros
from .cpu.update import _MOST_DIGIT_BITS, _bits, _collect, _sort
from .descriptors import TARGET
from .interface import Settings, Target

_LANES = 16


def sweep_adam(targets: Sequence[Target]) -> None:
    """`Rule.ADAM` for all rows of float32 tables, with a gradient of 0 where a row does not occur."""
    records, pieces = descriptors.targets(targets)
    launch(_sweep(_LANES), records, "rows", address(pieces))


@kernel
def _sweep(lanes: int) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            t = record(job[RECORDS], index, TARGET)
            scratch = np.empty(3 * t.count + (1 << _MOST_DIGIT_BITS), np.int64), np.empty(t.count, np.float32)
            _sweep_rows(t, job[EXTRA], share(t.rows, part, parts), scratch, zeros(lanes))

    return run


@jit
def _sweep_rows(t: Any, pieces: int, rows: Any, scratch: Any, zero: Any) -> None:
    keys, weights, shift, width = first_of(scratch[0]), first_of(scratch[1]), _bits(t.count), t.width
    spare, sources, counts = advance(keys, t.count), advance(keys, 2 * t.count), advance(keys, 3 * t.count)
    count = _collect(t, pieces, 0, 1, shift, (keys, sources, weights))
    keys = _sort(keys, spare, counts, count, shift, _bits(t.rows - 1))
    f: Any = np.float32
    s = Settings(f(t.lr), f(t.eps), f(t.rate1), f(t.rate2), f(t.l2), f(t.shrink), f(t.sign))
    tensors = (
        pointer(t.weight, np.float32),
        pointer(t.first_state, np.float32),
        pointer(t.second_state, np.float32),
    )
    (row, end), start, low, lanes = rows, 0, (1 << shift) - 1, lanes_of(zero)
    while start < count and keys[start] >> shift < row:
        start += 1
    while row < end:
        occurs = min(keys[start] >> shift, end) if start < count else end
        for at in range(row * width, occurs * width, lanes):
            _move(s, tensors, at, occurs * width - at, zero)
        stop = start
        for c in range(0, width if occurs < end else 0, lanes):
            summed, stop = zero, start
            while stop < count and keys[stop] >> shift == occurs:
                source = advance(pointer(sources[keys[stop] & low], np.float32), c)
                summed += weights[keys[stop] & low] * load(source, width - c, zero)
                stop += 1
            _move(s, tensors, occurs * width + c, width - c, s.sign * summed)
        row, start = occurs + 1, stop


@jit
def _move(s: Any, tensors: Any, at: int, count: int, gradient: Any) -> None:
    weight, first, second = advance(tensors[0], at), advance(tensors[1], at), advance(tensors[2], at)
    w, m, v = load(weight, count, gradient), load(first, count, gradient), load(second, count, gradient)
    g = gradient + s.l2 * w if s.l2 else gradient
    m += s.rate1 * (g - m)
    v += s.rate2 * (g * g - v)
    store(first, count, m)
    store(second, count, v)
    store(weight, count, s.shrink * w - s.lr * (m / (sqrt(v) + s.eps)))
