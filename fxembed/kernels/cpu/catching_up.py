"""`catch_up` of `kernels/lagging.py`. Threads share the rows out by a hash, so that repeats do not race."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..lagging import CATCH_UP, CENTRE, ROW, SERIES, TERMS
from .compiling import jit, kernel
from .runtime import COUNT, RECORDS, share, tasks
from .simd import (
    absolute,
    advance,
    allocate,
    free,
    load,
    pointer,
    prefetch,
    record,
    sqrt,
    store,
    total,
    zeros,
)

_BLOCK, _AHEAD, _LANES = 2048, 16, 16  # ids, rows and columns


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
                    _move_rows(j, rows, since, count)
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
def _move_rows(j: Any, rows: Any, since: Any, count: int) -> None:
    f32: Any = np.float32
    weight, moment, root = pointer(j.weight, f32), pointer(j.moment, f32), pointer(j.root, f32)
    decaying, also_decaying = pointer(j.decaying, f32), pointer(j.also_decaying, f32)
    has_moment, has_root, decays, decays_too = (
        j.moment != 0,
        j.root != 0,
        j.decaying != 0,
        j.also_decaying != 0,
    )
    all_factors, all_series = pointer(j.factors, np.float64), pointer(j.series, np.float64)
    width, step, zero = j.width, j.stride, zeros(_LANES)
    for index in range(count):
        start, coming = rows[index] * width, rows[min(index + _AHEAD, count - 1)] * width
        factors, series = advance(all_factors, since[index]), advance(all_series, since[index] * ROW)
        a, d, f = f32(factors[0]), f32(factors[3 * step]), f32(factors[4 * step])
        for column in range(0, width, _LANES):
            at, left = start + column, width - column
            prefetch(advance(weight, coming + column), left, zero)
            prefetch(advance(moment if has_moment else weight, coming + column), left, zero)
            prefetch(advance(decaying if decays else weight, coming + column), left, zero)
            w = load(advance(weight, at), left, zero)
            moved = a * w
            if has_moment:
                m = load(advance(moment, at), left, zero)
                if not has_root:
                    store(advance(moment, at), left, f32(factors[2 * step]) * w + d * m)
                    moved = moved + f32(factors[step]) * m
                elif total(absolute(m)):  # in a large table, many rows have never had a gradient
                    moved = a * (w - m * _sum(series, load(advance(root, at), left, zero)))
                    store(advance(moment, at), left, d * m)
            store(advance(weight, at), left, moved)
            if decays:
                store(advance(decaying, at), left, f * load(advance(decaying, at), left, zero))
            if decays_too:
                store(advance(also_decaying, at), left, f * load(advance(also_decaying, at), left, zero))


@jit
def _sum(series: Any, v: Any) -> Any:
    centre, rest = np.float32(series[CENTRE]), zeros(_LANES)
    inverse = np.float32(1) / (sqrt(v) + centre)
    gap = inverse * (centre + centre)
    y = np.float32(1) - gap
    for k in range(np.int64(series[TERMS]) - 1, 0, -1):
        rest = rest * y + np.float32(series[SERIES + k])
    return inverse * (np.float32(series[SERIES]) - gap * rest)
