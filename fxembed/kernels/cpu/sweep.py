"""torch's own Adam on the CPU, which moves every row: one pass that merges in the batch's gradients.

No dense gradient is formed, so weights and moments are each read and written once, and nothing else is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..descriptors import TARGET
from .occurrences import occurrences, scratch_for, settings_of
from .runtime import EXTRA, RECORDS, jit, kernel, share, tasks
from .simd import advance, lanes_of, load, pointer, record, sqrt, store, zeros


@kernel
def sweep(lanes: int) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            t = record(job[RECORDS], index, TARGET)
            _sweep_rows(t, job[EXTRA], share(t.rows, part, parts), scratch_for(t), zeros(lanes))

    return run


@jit
def _sweep_rows(t: Any, pieces: int, rows: Any, scratch: Any, zero: Any) -> None:
    count, shift, keys, sources, weights = occurrences(t, pieces, 0, 1, scratch)
    s, width = settings_of(t), t.width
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
            _move(s, tensors, occurs * width + c, width - c, summed)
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
