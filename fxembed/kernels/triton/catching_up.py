"""`catch_up` of `kernels/lagging.py`. Any one of a row's repeats claims it, and all would do the same."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .. import lagging
from .launch import Launch, Tiling, kernel, run, width_classes, words
from .primitives import fields, load_float, locate, within
from .runs import table_rows

TILING = Tiling(warps=2, elements=8)
JOB = fields(lagging.CATCH_UP)
CENTRE, TERMS, SERIES, ROW = map(tl.constexpr, (lagging.CENTRE, lagging.TERMS, lagging.SERIES, lagging.ROW))


def catch_up(jobs: Sequence[lagging.CatchUp]) -> None:
    launches = []
    for c in width_classes(words(lagging.records(jobs)), JOB.width, torch.float32):
        aligned = c.aligned(JOB.weight, JOB.moment, JOB.root, JOB.decaying, JOB.also_decaying)
        arguments = TILING.arguments(c.block, torch.float32, aligned)
        launches.append(Launch(_catch_up_kernel, c.records, c.records[:, JOB.count], arguments))
    run(jobs[0].table.weight.device, launches)


@triton.jit
def _number(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)[:, None]


@kernel
def _catch_up_kernel(
    plan: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, VECTOR: tl.constexpr
) -> None:
    job, row = locate(plan, ROWS)
    live = row < tl.load(job + JOB.count)
    if tl.load(job + JOB.ids) != 0:
        row = tl.load(tl.load(job + JOB.ids).to(tl.pointer_type(tl.int64)) + row, live, 0)
        row -= tl.load(job + JOB.first)
    live &= (row >= 0) & (row < tl.load(job + JOB.rows)) & (row != tl.load(job + JOB.skipped))
    last, now = tl.load(job + JOB.last).to(tl.pointer_type(tl.int32)) + row, tl.load(job + JOB.now)
    then = (now + tl.load(job + JOB.steps) + row * 0).to(tl.int32)
    live &= tl.load(last, live, 0) < then  # which spares a hot row's repeats the atomic
    since = tl.maximum(tl.atomic_xchg(last, then, live, sem="relaxed"), tl.load(job + JOB.floor))
    live &= since < now

    width, step = tl.load(job + JOB.width), tl.load(job + JOB.stride)
    mask, start = live[:, None] & within(width, BLOCK, VECTOR), row * width
    factors = tl.load(job + JOB.factors).to(tl.pointer_type(tl.float64)) + since
    weight = table_rows(job + JOB.weight, start, BLOCK, DTYPE, VECTOR > 1)
    w = load_float(weight, mask)
    moved = _number(factors, live) * w
    if tl.load(job + JOB.moment) != 0:
        moment = table_rows(job + JOB.moment, start, BLOCK, DTYPE, VECTOR > 1)
        m = load_float(moment, mask)
        if tl.load(job + JOB.root) != 0:
            series = tl.load(job + JOB.series).to(tl.pointer_type(tl.float64)) + since * ROW
            r = tl.sqrt(load_float(table_rows(job + JOB.root, start, BLOCK, DTYPE, VECTOR > 1), mask))
            centre = tl.load(series + CENTRE, live, 1.0).to(tl.float32)[:, None]
            terms, gap, rest = (
                tl.load(series + TERMS, live, 0.0).to(tl.int32),
                2 * centre / (r + centre),
                w * 0,
            )
            k = tl.max(terms) - 1
            while k > 0:
                rest = rest * (1 - gap) + _number(series + SERIES + k, k < terms)
                k -= 1
            moved = _number(factors, live) * (
                w - m / (r + centre) * (_number(series + SERIES, live) - gap * rest)
            )
        else:
            moved += _number(factors + step, live) * m
        tl.store(moment, _number(factors + 2 * step, live) * w + _number(factors + 3 * step, live) * m, mask)
    tl.store(weight, moved, mask)
    for at in tl.static_range(2):
        if tl.load(job + JOB.decaying + at) != 0:
            state = table_rows(job + JOB.decaying + at, start, BLOCK, DTYPE, VECTOR > 1)
            tl.store(state, _number(factors + 4 * step, live) * load_float(state, mask), mask)
