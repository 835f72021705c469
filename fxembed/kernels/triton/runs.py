"""Each row's gradient, for the kernels that apply a rule: sort the ids, and sum in a fixed order.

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
from torch import Tensor

from .. import descriptors
from ..interface import Target, starts
from .faults import monitor
from .launch import Launch, Tiling, kernel, run, width_classes, words
from .primitives import bag_of, fields, locate, row_pointers, within

PARTIALS = Tiling(warps=1, elements=32)

CHUNK = tl.constexpr(16)
CHUNK_SIZES = tl.constexpr(0x1111_1111_1111_1111)  # the powers of CHUNK, as bits
MAX_CHUNKS = 64  # a table's largest chunks are large enough that there are no more than this

# Also: where the entries start among those of all tables, and the key of the table's row 0. One past its last
# row is the key of the entries to skip, so that they too stay in the table's own stretch of the sorted array.
PIECE = fields(descriptors.FEATURE, "start first_key")
TARGET = fields(descriptors.TARGET, "start first_key partials")


class Runs:
    """The sorted entries of some targets. It must outlive the launches that read them."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.device, self.dtype = targets[0].weight.device, targets[0].weight.dtype
        faults = monitor(self.device)
        faults.updated, self._flag = True, faults.flag
        tables, pieces = descriptors.targets(targets)
        counts = tables["count"]
        # For each table, then in total: the first entry, the first key, and the partial sums' first float.
        sizes = (counts, tables["rows"] + 1, (counts // CHUNK.value + 1) * ((tables["width"] + 3) & -4))
        firsts = np.zeros((len(tables) + 1, 3), np.int64)
        np.add.accumulate(sizes, 1, out=firsts[1:].T)
        _, keys, floats = firsts[-1].tolist()
        self._entries = _sorted_entries(tables, pieces, firsts[:-1, 1], keys, self.device)
        self._partials = torch.empty(floats, dtype=torch.float32, device=self.device)
        firsts[:, 2] = self._partials.data_ptr() + 4 * firsts[:, 2]
        self._records = np.concatenate([words(tables), firsts[:-1]], 1)
        self._aligned = not np.bitwise_or.reduce(pieces["values"]) % 16

    def apply(self, function: Any, items: int, tiling: Tiling, matrices: Sequence[int], **rule: Any) -> None:
        """Launch a kernel that walks along the runs. `items` and `matrices` are fields of TARGET."""
        launches = []
        for c in width_classes(self._records, TARGET.width, self.dtype):
            counts, aligned = c.records[:, TARGET.count], self._aligned and c.aligned(*matrices)
            span, longest = 1, int(counts.max())
            while span == 1 or longest > span * MAX_CHUNKS:
                arguments = {
                    **self._entries,
                    "span": span,
                    **PARTIALS.arguments(c.block, torch.float32, aligned),
                }
                span *= CHUNK.value
                launches.append(Launch(_partials_kernel, c.records, (counts + (span - 1)) // span, arguments))
            arguments = {**self._entries, "span": span, "flag": self._flag, **rule}
            arguments |= tiling.arguments(c.block, self.dtype, aligned)
            launches.append(Launch(function, c.records, c.records[:, items], arguments))
        run(self.device, launches)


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
    key, source, row, starts_run = read_entries(target, keys, sources, at)
    active = (row >= 0) & ~starts_run
    width = tl.load(target + TARGET.width)
    end = tl.minimum(at + span * CHUNK, tl.load(target + TARGET.count))
    total = walk(target, keys, sources, scales, key, source, at, end, active, span, False, BLOCK, VECTOR)
    slot = tl.load(target + TARGET.partials) + chunk * span * width * 4
    tl.store(
        row_pointers(slot, BLOCK, DTYPE, VECTOR > 1), total, active[:, None] & within(width, BLOCK, VECTOR)
    )


@triton.jit
def read_entries(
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
def walk(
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
def setting(target: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    bits = tl.load(target + FIELD)
    is_address = (tl.load(target + TARGET.on_device) >> FIELD) & 1 != 0
    bits = tl.where(is_address, tl.load(bits.to(tl.pointer_type(tl.int64)), is_address, 0), bits)
    return bits.to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def table_rows(
    field: tl.tensor, element: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    return row_pointers(tl.load(field) + element * (DTYPE.primitive_bitwidth // 8), BLOCK, DTYPE, ALIGNED)
