"""`catch_up` of `kernels/lagging.py`. Threads share the rows out by a hash, so that repeats do not race."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..lagging import CATCH_UP, CENTRE, ROW, SERIES, TERMS
from .compiling import jit, kernel
from .runtime import COUNT, RECORDS, share, tasks
from .simd import advance, allocate, free, load, pointer, prefetch, record, sqrt, store, zeros

_BLOCK, _AHEAD, _LANES = 1024, 12, 16  # ids, rows and columns


@kernel
def catch_up() -> Callable[[Any], None]:
    def run(job: Any) -> None:
        scratch = allocate(16 * (_BLOCK + 1))
        if not scratch:
            return
        rows, since = pointer(scratch, np.int64), pointer(scratch + 8 * (_BLOCK + 1), np.int64)
        for _, part, parts in tasks(job):
            for index in range(job[COUNT]):
                j = record(job[RECORDS], index, CATCH_UP)
                first, end = (0, j.count) if j.ids else share(j.count, part, parts)
                for start in range(first, end, _BLOCK):
                    count = _find(j, start, min(start + _BLOCK, end), part, parts, rows, since)
                    for at in range(-_AHEAD, count):
                        if at + _AHEAD < count:
                            _prefetch(j, rows[at + _AHEAD] * j.width)
                        if at >= 0:
                            _move(j, rows[at] * j.width, since[at])
        free(scratch)

    return run


@jit
def _find(j: Any, start: int, end: int, part: int, parts: int, rows: Any, since: Any) -> int:
    """List this part's rows that are behind, each once, and count them as caught up."""
    ids, last, own, behind = pointer(j.ids, np.int64), pointer(j.last, np.int32), 0, 0
    for at in range(start, end):
        rows[own] = row = ids[at] - j.first if j.ids else at
        prefetch(advance(last, row), 1, zeros(1))
        is_own = (((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32 == part) | (j.ids == 0)
        own += is_own & (row >= 0) & (row < j.rows) & (row != j.skipped)
    now, floor, then = j.now, j.floor, j.now + j.steps
    for at in range(own):
        rows[behind] = row = rows[at]
        since[behind] = had = max(last[row], floor)
        last[row] = max(had, then)
        behind += had < now
    return behind


@jit
def _prefetch(j: Any, start: int) -> None:
    for column in range(0, j.width, _LANES):
        for address in (j.weight, j.moment, j.decaying):
            prefetch(advance(pointer(address, np.float32), start + column), j.width - column, zeros(_LANES))


@jit
def _move(j: Any, start: int, since: int) -> None:
    f32: Any = np.float32
    factors, step, zero = advance(pointer(j.factors, np.float64), since), j.stride, zeros(_LANES)
    series, a = advance(pointer(j.series, np.float64), since * ROW), f32(factors[0])
    for at in range(start, start + j.width, _LANES):
        left, weight = start + j.width - at, advance(pointer(j.weight, np.float32), at)
        w, moment = load(weight, left, zero), advance(pointer(j.moment, np.float32), at)
        if j.root:
            m = load(moment, left, zero)
            w = a * (w - m * _sum(series, load(advance(pointer(j.root, np.float32), at), left, zero)))
            store(moment, left, f32(factors[3 * step]) * m)
        elif j.moment:
            m = load(moment, left, zero)
            store(moment, left, f32(factors[2 * step]) * w + f32(factors[3 * step]) * m)
            w = a * w + f32(factors[step]) * m
        else:
            w = a * w
        store(weight, left, w)
        for address in (j.decaying, j.also_decaying):
            if address:
                state = advance(pointer(address, np.float32), at)
                store(state, left, f32(factors[4 * step]) * load(state, left, zero))


@jit
def _sum(series: Any, v: Any) -> Any:
    centre, rest = np.float32(series[CENTRE]), zeros(_LANES)
    inverse = np.float32(1) / (sqrt(v) + centre)
    gap = inverse * (centre + centre)
    for k in range(np.int64(series[TERMS]) - 1, 0, -1):
        rest = rest - rest * gap + np.float32(series[SERIES + k])
    return inverse * (np.float32(series[SERIES]) - gap * rest)
