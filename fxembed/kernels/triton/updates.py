"""The fused update: the first entry of each run applies the rule to its row, once."""

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl

from ..interface import ROW_RULES, Rule, Target
from .launch import DTYPES, Tiling, kernel
from .primitives import load_float, locate, store_float, within
from .runs import TARGET, Runs, read_entries, setting, table_rows, walk
from .sweep import sweep

APPLY = Tiling(warps=1, elements=16)


def update(rule: Rule, targets: Sequence[Target]) -> None:
    if not any(target.pieces for target in targets):
        return
    if rule not in ROW_RULES:
        return sweep(rule, targets, all_rows=False)
    row_wise = rule in (Rule.ROW_WISE_ADAGRAD, Rule.ROW_WISE_ADAM)
    *moment, squares = [DTYPES[state.dtype] for state in targets[0].state] or [None]
    states = {"MOMENT": moment[0] if moment else None, "SQUARES": squares, "ROW_WISE": row_wise}
    addresses = [TARGET.weight, TARGET.first_state, TARGET.second_state]
    matrices = addresses[: 1 + len(targets[0].state) - row_wise]  # a row-wise state needs no alignment
    Runs(targets).apply(_apply_kernel, TARGET.count, APPLY, matrices, **states)


@kernel(do_not_specialize=["span"])
def _apply_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    span: int,
    flag: tl.tensor,
    MOMENT: tl.constexpr,
    SQUARES: tl.constexpr,
    ROW_WISE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Move the rows whose runs start among `ROWS` entries.

    The rule is given by its states' dtypes: SGD has none, Adagrad has `SQUARES`, and Adam also `MOMENT`.
    """
    target, at = locate(plan, ROWS)
    key, source, row, starts_run = read_entries(target, keys, sources, at)
    owner = starts_run & (tl.where(tl.load(flag) == 0, row, -1) >= 0)
    width = tl.load(target + TARGET.width)
    mask = owner[:, None] & within(width, BLOCK, VECTOR)

    # The row and its state are asked for first, so that they arrive during the walk.
    weight_at = table_rows(target + TARGET.weight, row * width, BLOCK, DTYPE, VECTOR > 1)
    w = load_float(weight_at, mask)
    squares_field = target + TARGET.first_state
    if MOMENT is not None:
        moment_at = table_rows(target + TARGET.first_state, row * width, BLOCK, MOMENT, VECTOR > 1)
        moment = load_float(moment_at, mask)
        squares_field = target + TARGET.second_state
    if SQUARES is not None:
        if ROW_WISE:
            squares_at, squares_mask = table_rows(squares_field, row, 1, SQUARES, False), owner[:, None]
        else:
            squares_at, squares_mask = (
                table_rows(squares_field, row * width, BLOCK, SQUARES, VECTOR > 1),
                mask,
            )
        squares = load_float(squares_at, squares_mask)

    count = tl.load(target + TARGET.count)
    g = walk(target, keys, sources, scales, key, source, at, count, owner, span, True, BLOCK, VECTOR)

    g *= setting(target, TARGET.sign)
    l2 = setting(target, TARGET.l2)
    if l2 != 0:
        g += l2 * w
    step = g
    if SQUARES is not None:
        square = g * g
        if ROW_WISE:
            square = tl.sum(square, 1, keep_dims=True) / width.to(tl.float32)
            tl.debug_barrier()  # all threads of a row read its one number before one of them writes it
        if MOMENT is not None:
            step = moment + setting(target, TARGET.rate1) * (g - moment)
            store_float(moment_at, step, mask)
            squares += setting(target, TARGET.rate2) * (square - squares)
        else:
            squares += square
        store_float(squares_at, squares, squares_mask)
        step /= tl.sqrt(squares) + setting(target, TARGET.eps)
    w = setting(target, TARGET.shrink) * w - setting(target, TARGET.lr) * step
    if DTYPE.primitive_bitwidth == 16:
        seed = tl.load(target + TARGET.seed)
        if seed != 0:
            w = _round_stochastically(w, seed, row, BLOCK, DTYPE)
    store_float(weight_at, w, mask)


@triton.jit
def _round_stochastically(
    x: tl.tensor, seed: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add noise to the bits that `DTYPE` lacks, then clear them. It depends on seed, row and column alone."""
    LOST: tl.constexpr = 23 - DTYPE.fp_mantissa_width
    noise = _hash(_hash(seed.to(tl.uint32)) + row.to(tl.uint32))
    noise = _hash(noise[:, None] + tl.arange(0, BLOCK).to(tl.uint32)[None, :])
    shift = 0.0
    if DTYPE.is_fp16():  # its subnormals are spaced as its smallest normal numbers are: round them there
        shift = tl.where(tl.abs(x) < 2.0**-14, tl.where(x < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((x + shift).to(tl.uint32, bitcast=True) + (noise >> (32 - LOST))) >> LOST << LOST
    return tl.where(x == x, bits.to(tl.float32, bitcast=True) - shift, x)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's final mix. Philox would cost ten times as many instructions."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
