"""The fused update: sort the ids, sum each row's gradient in a fixed order, apply the rule once.

After a stable sort, the occurrences of a row form a run. Its first entry owns it: it walks along the run,
adding gradients, and moves the row. So that no walk is long, each table's entries are cut into chunks of 16,
256, 4096, ... entries. Where a run carries on into a chunk, an earlier launch has summed the part of it that
lies there, and the owner adds that partial sum and skips the chunk. A chunk's partial sum is made from those
of the next smaller size, and takes the place of the first of them. There are no atomics.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import descriptors
from ..interface import Rule, Target, starts
from .faults import monitor
from .launch import DTYPES, Launch, Tiling, kernel, run, width_classes, words
from .primitives import bag_of, fields, load_float, locate, row_pointers, store_float, within

APPLY = Tiling(warps=1, elements=16)
PARTIALS = Tiling(warps=1, elements=32)

CHUNK = tl.constexpr(16)
CHUNK_SIZES = tl.constexpr(0x1111_1111_1111_1111)  # the powers of CHUNK, as bits
MAX_CHUNKS = 64  # a table's largest chunks are large enough that there are no more than this

# Also: where the entries start among those of all tables, and the key of the table's row 0. One past its last
# row is the key of the entries to skip, so that they too stay in the table's own stretch of the sorted array.
PIECE = fields(descriptors.FEATURE, "start", "first_key")
TARGET = fields(descriptors.TARGET, "start", "first_key", "partials")


def update(rule: Rule, targets: Sequence[Target]) -> None:
    if not targets:
        return
    device, dtype = targets[0].weight.device, targets[0].weight.dtype
    faults = monitor(device)
    faults.updated = True
    tables, pieces = descriptors.targets(targets)
    counts = tables["count"]
    # For each table, then in total: the first entry, the first key and the first float of the partial sums.
    sizes = (counts, tables["rows"] + 1, (counts // CHUNK.value + 1) * ((tables["width"] + 3) & -4))
    firsts = np.zeros((len(tables) + 1, 3), np.int64)
    np.add.accumulate(sizes, 1, out=firsts[1:].T)
    count, keys, floats = firsts[-1].tolist()
    if not count:
        return
    entries = _sorted_entries(tables, pieces, firsts[:-1, 1], keys, device)
    partials = torch.empty(floats, dtype=torch.float32, device=device)
    firsts[:, 2] = partials.data_ptr() + 4 * firsts[:, 2]
    records = np.concatenate([words(tables), firsts[:-1]], 1)

    row_wise = rule in (Rule.ROW_WISE_ADAGRAD, Rule.ROW_WISE_ADAM)
    *moment, squares = [DTYPES[state.dtype] for state in targets[0].state] or [None]
    rule_arguments = {"MOMENT": moment[0] if moment else None, "SQUARES": squares, "ROW_WISE": row_wise}
    addresses = [TARGET.weight, TARGET.first_state, TARGET.second_state]
    matrices = addresses[: 1 + len(targets[0].state) - row_wise]  # a row-wise state needs no alignment
    values_aligned = not np.bitwise_or.reduce(pieces["values"]) % 16

    launches = []
    for c in width_classes(records, TARGET.width, dtype):
        counts, aligned = c.records[:, TARGET.count], values_aligned and c.aligned(*matrices)
        span, longest = 1, int(counts.max())
        while span == 1 or longest > span * MAX_CHUNKS:
            arguments = {**entries, "span": span, **PARTIALS.arguments(c.block, torch.float32, aligned)}
            span *= CHUNK.value
            launches.append(Launch(_partials_kernel, c.records, (counts + (span - 1)) // span, arguments))
        arguments = {**entries, "span": span, "flag": faults.flag, **APPLY.arguments(c.block, dtype, aligned)}
        launches.append(Launch(_apply_kernel, c.records, counts, arguments | rule_arguments))
    run(device, launches)


def _sorted_entries(
    tables: np.ndarray, pieces: np.ndarray, first_keys: np.ndarray, key_count: int, device: torch.device
) -> dict[str, Tensor | None]:
    """For each id, in the order of the keys: its key, its gradient's address and its per-sample weight."""
    piece_starts = starts(pieces["count"].tolist())
    count = int(piece_starts[-1])
    keys = torch.empty(count, dtype=torch.int32 if key_count < 2**31 else torch.int64, device=device)
    sources = torch.empty(count, dtype=torch.int64, device=device)
    scales = torch.empty(count, dtype=torch.float32, device=device) if pieces["weights"].any() else None

    pieces["rows"] = tables["rows"].repeat(tables["pieces"])
    extra = (piece_starts[:-1, None], first_keys.repeat(tables["pieces"])[:, None])
    records = np.concatenate([words(pieces), *extra], 1)
    arguments = {"keys": keys, "sources": sources, "scales": scales, "ROWS": 512}
    run(device, [Launch(_entries_kernel, records, pieces["count"], arguments)])
    keys, order = keys.sort(stable=True)
    # Reordering them here spares every step of every walk two loads that wait for each other.
    scales = None if scales is None else scales.take(order)
    return {"keys": keys, "sources": sources.take(order), "scales": scales}


@kernel
def _entries_kernel(
    plan: tl.tensor, keys: tl.tensor, sources: tl.tensor, scales: tl.tensor | None, ROWS: tl.constexpr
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
    if scales is not None:
        weights = tl.load(piece + PIECE.weights)
        scale = tl.load(weights.to(tl.pointer_type(tl.float32)) + at, tl.where(live, weights, 0) != 0, 1.0)
        tl.store(scales + entry, scale, live)


@kernel(do_not_specialize=["span"])
def _partials_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    span: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Make the partial sums of chunks of `span * CHUNK` entries from those of `span` entries."""
    target, chunk = locate(plan, ROWS)
    at = chunk * span * CHUNK
    key, source, row, starts_run = _read_entries(target, keys, sources, at)
    active = (row >= 0) & ~starts_run
    width = tl.load(target + TARGET.width)
    end = tl.minimum(at + span * CHUNK, tl.load(target + TARGET.count))
    total = _walk(target, keys, sources, scales, key, source, at, end, active, span, False, BLOCK, VECTOR)
    slot = tl.load(target + TARGET.partials) + chunk * span * width * 4
    tl.store(
        row_pointers(slot, BLOCK, DTYPE, VECTOR > 1), total, active[:, None] & within(width, BLOCK, VECTOR)
    )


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
    key, source, row, starts_run = _read_entries(target, keys, sources, at)
    owner = starts_run & (tl.where(tl.load(flag) == 0, row, -1) >= 0)
    width = tl.load(target + TARGET.width)
    mask = owner[:, None] & within(width, BLOCK, VECTOR)

    # The row and its state are asked for first, so that they arrive during the walk.
    weight_at = _table_rows(target + TARGET.weight, row * width, BLOCK, DTYPE, VECTOR > 1)
    w = load_float(weight_at, mask)
    squares_field = target + TARGET.first_state
    if MOMENT is not None:
        moment_at = _table_rows(target + TARGET.first_state, row * width, BLOCK, MOMENT, VECTOR > 1)
        moment = load_float(moment_at, mask)
        squares_field = target + TARGET.second_state
    if SQUARES is not None:
        if ROW_WISE:
            squares_at, squares_mask = _table_rows(squares_field, row, 1, SQUARES, False), owner[:, None]
        else:
            squares_at, squares_mask = (
                _table_rows(squares_field, row * width, BLOCK, SQUARES, VECTOR > 1),
                mask,
            )
        squares = load_float(squares_at, squares_mask)

    count = tl.load(target + TARGET.count)
    g = _walk(target, keys, sources, scales, key, source, at, count, owner, span, True, BLOCK, VECTOR)

    g *= _setting(target + TARGET.sign)
    l2 = _setting(target + TARGET.l2)
    if l2 != 0:
        g += l2 * w
    step = g
    if SQUARES is not None:
        square = g * g
        if ROW_WISE:
            square = tl.sum(square, 1, keep_dims=True) / width.to(tl.float32)
            tl.debug_barrier()  # all threads of a row read its one number before one of them writes it
        if MOMENT is not None:
            step = moment + _setting(target + TARGET.rate1) * (g - moment)
            store_float(moment_at, step, mask)
            squares += _setting(target + TARGET.rate2) * (square - squares)
        else:
            squares += square
        store_float(squares_at, squares, squares_mask)
        step /= tl.sqrt(squares) + _setting(target + TARGET.eps)
    w = _setting(target + TARGET.shrink) * w - _setting(target + TARGET.lr) * step
    if DTYPE.primitive_bitwidth == 16:
        seed = tl.load(target + TARGET.seed)
        if seed != 0:
            w = _round_stochastically(w, seed, row, BLOCK, DTYPE)
    store_float(weight_at, w, mask)


@triton.jit
def _read_entries(
    target: tl.tensor, keys: tl.tensor, sources: tl.tensor, at: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Each entry's key, its source, its row (negative if it is to be skipped) and whether it starts a run."""
    entry = tl.load(target + TARGET.start) + at
    live = at < tl.load(target + TARGET.count)
    key = tl.load(keys + entry, live, -1)
    source = tl.load(sources + entry, live, 0)
    before = tl.load(keys + entry - 1, live & (at > 0), -1)
    row = key - tl.load(target + TARGET.first_key)
    return key, source, tl.where(row < tl.load(target + TARGET.rows), row, -1), key != before


@triton.jit
def _walk(
    target: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor | None,
    key: tl.tensor,
    source: tl.tensor,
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
    first = at if STARTS_RUN else at - 1  # no chunk has a partial sum for a run that starts with it
    going = tl.max(active.to(tl.int32))
    while going != 0:
        # The entries that this turn covers: the largest chunk that starts here goes by the lowest set bit.
        lowest = at & -at
        size = tl.minimum((2 * lowest - (lowest >> 3)) & CHUNK_SIZES, span)
        size = tl.where((lowest >= CHUNK) & (at != first), size, 1)
        source = tl.where(size > 1, partials + at // CHUNK * width * 4, source)
        pointers = row_pointers(source, BLOCK, tl.float32, VECTOR > 1)
        if scales is not None:
            scale = tl.load(scales + start + at, active & (size == 1), 1.0)
        at += size
        following = tl.load(keys + start + at, active & (at < end), -1)
        source = tl.load(sources + start + at, active & (at < end), 0)
        gradient = tl.load(pointers, active[:, None] & columns, 0.0)
        total += gradient if scales is None else scale[:, None] * gradient
        active &= following == key
        going = tl.max(active.to(tl.int32))
    return total


@triton.jit
def _setting(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True).to(tl.float32)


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
