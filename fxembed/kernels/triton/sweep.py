"""The update of every row, in one pass. Each row looks for its run among the sorted entries."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from ..interface import SWEEP_RULES, Rule, Target
from .launch import Tiling, kernel
from .primitives import first_at_least, load_float, locate, store_float, within
from .runs import TARGET, Runs, read_entries, setting, table_rows, walk

SWEEP = Tiling(warps=2, elements=8)
SGD, ADAGRAD, ADAM, MOMENTUM, NESTEROV, AMSGRAD, RMSPROP, CENTERED_RMSPROP = (
    tl.constexpr(int(rule)) for rule in SWEEP_RULES
)


def sweep(rule: Rule, targets: Sequence[Target], all_rows: bool = True) -> None:
    """Unless it is for `all_rows`, it moves those that occur."""
    matrices = TARGET.weight, TARGET.first_state, TARGET.second_state, TARGET.third_state, TARGET.dense
    Runs(targets).apply(
        _sweep_kernel,
        TARGET.rows if all_rows else TARGET.count,
        SWEEP,
        matrices,
        RULE=int(rule),
        ALL_ROWS=all_rows,
    )


@kernel(do_not_specialize=["span"])
def _sweep_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    span: int,
    flag: tl.tensor,
    RULE: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    target, at = locate(plan, ROWS)
    width, count = tl.load(target + TARGET.width), tl.load(target + TARGET.count)
    if ALL_ROWS:
        row = at
        at = first_at_least(
            keys + tl.load(target + TARGET.start), count, tl.load(target + TARGET.first_key) + row
        )
    key, source, found, starts_run = read_entries(target, keys, sources, at)
    if not ALL_ROWS:
        row = tl.where(starts_run, found, -1)
    live = (row >= 0) & (row < tl.where(tl.load(flag) == 0, tl.load(target + TARGET.rows), 0))
    mask, occurs = live[:, None] & within(width, BLOCK, VECTOR), live & (found == row)
    weight_at = table_rows(target + TARGET.weight, row * width, BLOCK, DTYPE, VECTOR > 1)
    w = load_float(weight_at, mask)
    g = walk(target, keys, sources, scales, key, source, at, count, occurs, span, True, BLOCK, VECTOR)
    if tl.load(target + TARGET.dense) != 0:
        g += load_float(table_rows(target + TARGET.dense, row * width, BLOCK, DTYPE, VECTOR > 1), mask)
    slope0, slope1 = setting(target, TARGET.slope0), setting(target, TARGET.slope1)
    slope2, slope3 = setting(target, TARGET.slope2), setting(target, TARGET.slope3)
    if (slope0 != 0) | (slope1 != 0) | (slope2 != 0) | (slope3 != 0):
        g += slope0 * tl.where(w > 0, 1.0, tl.where(w < 0, -1.0, 0.0))
        g += w * (slope1 + tl.abs(w) * (slope2 + slope3 * tl.abs(w)))
    g *= setting(target, TARGET.sign)
    if setting(target, TARGET.l2) != 0:
        g += setting(target, TARGET.l2) * w

    first = table_rows(target + TARGET.first_state, row * width, BLOCK, DTYPE, VECTOR > 1)
    second = table_rows(target + TARGET.second_state, row * width, BLOCK, DTYPE, VECTOR > 1)
    third = table_rows(target + TARGET.third_state, row * width, BLOCK, DTYPE, VECTOR > 1)
    step = _step(target, g, first, second, third, mask, RULE)
    store_float(weight_at, setting(target, TARGET.shrink) * w - setting(target, TARGET.lr) * step, mask)


@triton.jit
def _step(
    target: tl.tensor,
    g: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    mask: tl.tensor,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Advance the state, as `Rule` says."""
    rate1, rate2 = setting(target, TARGET.rate1), setting(target, TARGET.rate2)
    eps, momentum, step = setting(target, TARGET.eps), setting(target, TARGET.momentum), g
    if (RULE == MOMENTUM) | (RULE == NESTEROV):
        step = _stored(first, momentum * load_float(first, mask) + rate1 * g, mask)
        if RULE == NESTEROV:
            step = g + momentum * step
    elif RULE == ADAGRAD:
        step = g / (tl.sqrt(_stored(first, load_float(first, mask) + g * g, mask)) + eps)
    elif (RULE == ADAM) | (RULE == AMSGRAD):
        v = _average(second, rate2, g * g, mask)
        if RULE == AMSGRAD:
            v = _stored(third, tl.maximum(v, load_float(third, mask), tl.PropagateNan.ALL), mask)
        step = _average(first, rate1, g, mask) / (tl.sqrt(v) + eps)
    elif RULE != SGD:
        v = _average(first, rate2, g * g, mask)
        if RULE == CENTERED_RMSPROP:
            mean = _average(third, rate2, g, mask) if momentum != 0 else _average(second, rate2, g, mask)
            v = tl.maximum(v - mean * mean, 0.0, tl.PropagateNan.ALL)
        step = g / (tl.sqrt(v) + eps)
        if momentum != 0:
            step = _stored(second, momentum * load_float(second, mask) + step, mask)
    return step


@triton.jit
def _average(pointers: tl.tensor, rate: tl.tensor, new: tl.tensor, mask: tl.tensor) -> tl.tensor:
    old = load_float(pointers, mask)
    return _stored(pointers, old + rate * (new - old), mask)


@triton.jit
def _stored(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    store_float(pointers, x, mask)
    return x
