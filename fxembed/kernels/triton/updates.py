"""The fused update: sort the ids, sum each row's gradient in a fixed order, apply the rule once.

After a stable sort, the occurrences of a row form a run. Its first entry owns it: it walks along the run,
adding gradients, and moves the row. So that no walk is long, each table's entries are cut into chunks of 16,
256, 4096, ... entries. Where a run carries on into a chunk, an earlier launch has summed the part of it that
lies there, and the owner adds that partial sum and skips the chunk. A chunk's partial sum is made from those
of the next smaller size, and takes the place of the first of them. There are no atomics.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from .. import descriptors
from ..interface import Rule, Target, starts
from .faults import monitor
from .launch import DTYPES, Launch, Tiling, kernel, run, width_classes, words
from .primitives import bag_of, fields, load_float, locate, row_pointers, store_float, within

APPLY = Tiling(warps=1, elements=16)
PARTIALS = Tiling(warps=1, elements=16)

CHUNK = tl.constexpr(16)
CHUNK_SIZES = tl.constexpr(0x1111_1111_1111_1111)  # the powers of CHUNK, as bits
MAX_CHUNKS = 64  # a table's largest chunks are large enough that there are no more than this

# Also: where the entries start among those of all tables, and the key of the table's row 0. One past its last
# row is the key of the entries to skip, so that they too stay in the table's own stretch of the sorted array.
PIECE = fields(descriptors.FEATURE, "start", "first_key")
TARGET = fields(descriptors.TARGET, "start", "first_key", "partials")

ADAGRAD, ADAM = tl.constexpr(Rule.ADAGRAD.value), tl.constexpr(Rule.ADAM.value)
ROW_WISE_ADAGRAD = tl.constexpr(Rule.ROW_WISE_ADAGRAD.value)
ROW_WISE_ADAM = tl.constexpr(Rule.ROW_WISE_ADAM.value)


def update(rule: Rule, targets: Sequence[Target]) -> None:
    if not targets:
        return
    device, dtype = targets[0].weight.device, targets[0].weight.dtype
    faults = monitor(device)
    faults.updated = True
    tables, pieces = descriptors.targets(targets)
    counts, first_keys = tables["count"], starts(tables["rows"] + 1)
    if not counts.any():
        return
    entries = _sorted_entries(tables, pieces, first_keys, device)

    partial_starts = starts(-(-counts // CHUNK.value) * (-(-tables["width"] // 4) * 4))
    partials = torch.empty(int(partial_starts[-1]), dtype=torch.float32, device=device)
    extra = (starts(counts)[:-1], first_keys[:-1], partials.data_ptr() + 4 * partial_starts[:-1])
    records = np.column_stack([words(tables), *extra])
    states = [DTYPES[state.dtype] for state in targets[0].state] + [tl.float32] * 2
    rule_arguments = {"flag": faults.flag, "RULE": rule.value, "FIRST": states[0], "SECOND": states[1]}
    first_wide, second_wide = rule not in (Rule.SGD, Rule.ROW_WISE_ADAGRAD), rule == Rule.ADAM
    addresses = tables["weight"] | tables["first_state"] * first_wide | tables["second_state"] * second_wide
    values_aligned = not (pieces["values"] & 15).any()

    launches = []
    for c in width_classes(tables["width"], dtype):
        its_records, its_counts = records[c.members], counts[c.members]
        aligned = values_aligned and c.aligned(addresses)
        span, longest = 1, int(its_counts.max())
        while span == 1 or longest > span * MAX_CHUNKS:
            arguments = {**entries, "span": span, **PARTIALS.arguments(c.block, torch.float32, aligned)}
            span *= CHUNK.value
            launches.append(Launch(_partials_kernel, its_records, -(-its_counts // span), arguments))
        arguments = {**entries, "span": span, **rule_arguments, **APPLY.arguments(c.block, dtype, aligned)}
        launches.append(Launch(_apply_kernel, its_records, its_counts, arguments))
    run(device, launches)


def _sorted_entries(
    tables: np.ndarray, pieces: np.ndarray, first_keys: np.ndarray, device: torch.device
) -> dict[str, Any]:
    """An entry for each id: sorted `keys`, their `order`, and by that each gradient's address and scale."""
    piece_starts = starts(pieces["count"])
    count = int(piece_starts[-1])
    keys = torch.empty(count, dtype=torch.int32 if first_keys[-1] < 2**31 else torch.int64, device=device)
    sources = torch.empty(count, dtype=torch.int64, device=device)
    weighted = int(pieces["weights"].any())
    scales = torch.empty(count if weighted else 1, dtype=torch.float32, device=device)
    arguments = {"keys": keys, "sources": sources, "scales": scales, "weighted": weighted}

    pieces["rows"] = tables["rows"].repeat(tables["pieces"])
    records = np.column_stack([words(pieces), piece_starts[:-1], first_keys[:-1].repeat(tables["pieces"])])
    run(device, [Launch(_entries_kernel, records, pieces["count"], {**arguments, "ROWS": 512})])
    arguments["keys"], arguments["order"] = keys.sort(stable=True)
    return arguments


@kernel(do_not_specialize=["weighted"])
def _entries_kernel(
    plan: tl.tensor, keys: tl.tensor, sources: tl.tensor, scales: tl.tensor, weighted: int, ROWS: tl.constexpr
) -> None:
    piece, at = locate(plan, ROWS)
    live = at < tl.load(piece + PIECE.count)
    entry = tl.load(piece + PIECE.start) + at
    rows = tl.load(piece + PIECE.rows)
    row = tl.load(tl.load(piece + PIECE.ids).to(tl.pointer_type(tl.int64)) + at, live, -1)
    kept = (row >= 0) & (row < rows) & (row != tl.load(piece + PIECE.padding))
    if tl.load(piece + PIECE.bags) > 0:
        row_bytes = tl.load(piece + PIECE.width) * 4
        tl.store(sources + entry, tl.load(piece + PIECE.values) + bag_of(piece, at, live) * row_bytes, live)
    else:
        kept &= False
    tl.store(keys + entry, tl.load(piece + PIECE.first_key) + tl.where(kept, row, rows), live)
    if weighted != 0:
        weights = tl.load(piece + PIECE.weights)
        scale = tl.load(weights.to(tl.pointer_type(tl.float32)) + at, tl.where(live, weights, 0) != 0, 1.0)
        tl.store(scales + entry, scale, live)


@kernel(do_not_specialize=["weighted", "span"])
def _partials_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    weighted: int,
    span: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Make the partial sums of chunks of `span * CHUNK` entries from those of `span` entries."""
    target, chunk = locate(plan, ROWS)
    at = chunk * span * CHUNK
    key, row, starts_run = _classify(target, keys, at)
    active = (row >= 0) & ~starts_run
    width = tl.load(target + TARGET.width)
    columns = within(width, BLOCK, VECTOR)
    end = tl.minimum(at + span * CHUNK, tl.load(target + TARGET.count))
    total = _walk(
        target, keys, order, sources, scales, weighted, key, at, end, active, span, False, BLOCK, VECTOR
    )
    slot = tl.load(target + TARGET.partials) + chunk * span * width * 4
    tl.store(row_pointers(slot, BLOCK, DTYPE, VECTOR > 1), total, active[:, None] & columns)


@kernel(do_not_specialize=["weighted", "span"])
def _apply_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    weighted: int,
    span: int,
    flag: tl.tensor,
    RULE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Move the rows whose runs start among `ROWS` entries. `FIRST` and `SECOND` are the states' dtypes."""
    target, at = locate(plan, ROWS)
    key, row, starts_run = _classify(target, keys, at)
    owner = tl.where(tl.load(flag) == 0, row, -1) >= 0
    owner &= starts_run
    if tl.max(owner.to(tl.int32)) == 0:
        return
    width = tl.load(target + TARGET.width)
    mask = owner[:, None] & within(width, BLOCK, VECTOR)

    # The row and its state are asked for first, so that they arrive during the walk.
    weight_at = _table_rows(target + TARGET.weight, row * width, BLOCK, DTYPE, VECTOR > 1)
    w = load_float(weight_at, mask)
    if RULE == ADAM or RULE == ROW_WISE_ADAM:
        moment_at = _table_rows(target + TARGET.first_state, row * width, BLOCK, FIRST, VECTOR > 1)
        moment = load_float(moment_at, mask)
    if RULE == ADAGRAD:
        squares_at = _table_rows(target + TARGET.first_state, row * width, BLOCK, FIRST, VECTOR > 1)
    elif RULE == ADAM:
        squares_at = _table_rows(target + TARGET.second_state, row * width, BLOCK, SECOND, VECTOR > 1)
    elif RULE == ROW_WISE_ADAGRAD:
        squares_at = _table_rows(target + TARGET.first_state, row, 1, FIRST, False)
    elif RULE == ROW_WISE_ADAM:
        squares_at = _table_rows(target + TARGET.second_state, row, 1, SECOND, False)
    ROW_WISE: tl.constexpr = RULE == ROW_WISE_ADAGRAD or RULE == ROW_WISE_ADAM
    squares_mask = owner[:, None] if ROW_WISE else mask
    if RULE != 0:
        squares = load_float(squares_at, squares_mask)

    count = tl.load(target + TARGET.count)
    g = _walk(
        target, keys, order, sources, scales, weighted, key, at, count, owner, span, True, BLOCK, VECTOR
    )

    settings = target.to(tl.pointer_type(tl.float64))
    g *= tl.load(settings + TARGET.sign).to(tl.float32)
    l2 = tl.load(settings + TARGET.l2).to(tl.float32)
    if l2 != 0:
        g += l2 * w
    step = g
    if RULE != 0:
        square = g * g
        if ROW_WISE:
            square = tl.sum(square, 1, keep_dims=True) / width.to(tl.float32)
            tl.debug_barrier()  # all threads of a row read its one number before one of them writes it
        if RULE == ADAM or RULE == ROW_WISE_ADAM:
            step = moment + tl.load(settings + TARGET.rate1).to(tl.float32) * (g - moment)
            store_float(moment_at, step, mask)
            squares += tl.load(settings + TARGET.rate2).to(tl.float32) * (square - squares)
        else:
            squares += square
        store_float(squares_at, squares, squares_mask)
        step /= tl.sqrt(squares) + tl.load(settings + TARGET.eps).to(tl.float32)
    w = (
        tl.load(settings + TARGET.shrink).to(tl.float32) * w
        - tl.load(settings + TARGET.lr).to(tl.float32) * step
    )
    if DTYPE != tl.float32:
        seed = tl.load(target + TARGET.seed)
        if seed != 0:
            w = _round_stochastically(w, seed, row, BLOCK, DTYPE)
    store_float(weight_at, w, mask)


@triton.jit
def _classify(target: tl.tensor, keys: tl.tensor, at: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each entry's key, its row (negative if it is to be skipped), and whether it starts a run."""
    keys += tl.load(target + TARGET.start) + at
    live = at < tl.load(target + TARGET.count)
    key = tl.load(keys, live, -1)
    row = key - tl.load(target + TARGET.first_key)
    row = tl.where(row < tl.load(target + TARGET.rows), row, -1)
    return key, row, key != tl.load(keys - 1, live & (at > 0), -1)


@triton.jit
def _walk(
    target: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    weighted: tl.tensor,
    key: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
    active: tl.tensor,
    span: tl.tensor,
    STARTS_RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Sum each run from `at` until it stops or reaches `end`. Partial sums exist for chunks up to `span`."""
    start = tl.load(target + TARGET.start)
    partials = tl.load(target + TARGET.partials)
    width = tl.load(target + TARGET.width)
    columns = within(width, BLOCK, VECTOR)
    total = tl.full((at.shape[0], BLOCK), 0, tl.float32)
    reach = tl.full(at.shape, 1, tl.int64) * (1 if STARTS_RUN else span)  # a run's start has no partial sum
    going = tl.max(active.to(tl.int32))
    while going != 0:
        whole = (reach > 1) & (at & (CHUNK - 1) == 0)
        single = active & ~whole
        entry = tl.load(order + start + at, single, 0)
        # The largest chunk that starts here is given by the lowest bit that is set.
        lowest = at & -at
        following = at + tl.where(whole, tl.minimum((2 * lowest - (lowest >> 3)) & CHUNK_SIZES, span), 1)
        goes_on = tl.load(keys + start + following, active & (following < end), -1) == key
        scale = tl.load(scales + entry, tl.where(single, weighted, 0) != 0, 1.0)
        source = tl.where(whole, partials + at * width // (CHUNK // 4), tl.load(sources + entry, single, 0))
        pointers = row_pointers(source, BLOCK, tl.float32, VECTOR > 1)
        total += scale[:, None] * tl.load(pointers, active[:, None] & columns, 0.0)
        at, active, reach = following, active & goes_on, tl.maximum(reach, span)
        going = tl.max(active.to(tl.int32))
    return total


@triton.jit
def _table_rows(
    field: tl.tensor, element: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return row_pointers(tl.load(field) + element * (DTYPE.primitive_bitwidth // 8), BLOCK, DTYPE, ALIGNED)


@triton.jit
def _round_stochastically(
    x: tl.tensor, seed: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add noise to the bits that `DTYPE` lacks, then clear them. It depends on seed, row and column alone."""
    LOST: tl.constexpr = 23 - DTYPE.fp_mantissa_width
    noise = _hash(_hash(seed.to(tl.uint32)) + row.to(tl.uint32))
    noise = _hash(noise[:, None] + tl.arange(0, BLOCK).to(tl.uint32)[None, :])
    shift = 0.0
    if DTYPE == tl.float16:  # its subnormals are spaced as its smallest normal numbers are: round them there
        shift = tl.where(tl.abs(x) < 2.0**-14, tl.where(x < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = ((x + shift).to(tl.uint32, bitcast=True) + (noise >> (32 - LOST))) >> LOST << LOST
    return tl.where(x == x, bits.to(tl.float32, bitcast=True) - shift, x)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's final mix. Philox would cost ten times as many instructions."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
