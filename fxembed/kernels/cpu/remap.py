"""The functions of `kernels/remap.py`, compiled for the CPU and run on torch's threads."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from .. import buffers
from ..interface import MOST_COUNT
from .compiling import jit, kernel
from .runtime import EXTRA, LINE, RECORDS, launch, share, tasks
from .simd import advance, fetch_and_add, first_of, intrinsic, pointer, prefetch, record, zeros

_BLOCK, _AHEAD, _LANES = 1024, 96, 64  # ids


def _fields(names: str, *others: tuple[str, type]) -> np.dtype:
    """A launch's one record."""
    return np.dtype([*((name, np.int64) for name in f"count {names}".split()), *others])


_REMAP = _fields("ids times rows entries row_counts fallback unit padding seen missed")
_SCAN = _fields("entries first lowest owners ids counts", ("decay", np.float64))


def remap(
    ids: Tensor, times: Tensor | None, rows: Tensor, unit: int, padding: int, entries: Tensor, counts: Tensor
) -> tuple[int, int]:
    repeats = 0 if times is None else times.data_ptr()
    addresses = ids.data_ptr(), repeats, rows.data_ptr(), entries.data_ptr(), counts.data_ptr()
    work = np.array([(ids.numel(), *addresses, counts.numel() - 1, unit, padding, 0, 0)], _REMAP)
    launch(_remap(times is not None), work, ids.numel() * LINE)
    return work.item()[-2:]


def scan(entries: Tensor, first: int, lowest: int, decay: float, owners: Tensor) -> tuple[Tensor, Tensor]:
    ids, counts = (buffers.empty(entries.shape, kind, entries.device) for kind in (torch.int64, torch.int32))
    results = owners.data_ptr(), ids.data_ptr(), counts.data_ptr()
    work = np.array([(len(entries), entries.data_ptr(), first, lowest, *results, decay)], _SCAN)
    found = np.zeros(1, np.int64)
    launch(_scan(), work, len(entries) * LINE, found.ctypes.data)
    return ids[: found[0]], counts[: found[0]]


@kernel
def _remap(weighted: bool) -> Any:
    """Most of the time goes on fetching entries, which threads do side by side. They take turns to count."""

    def body(job: Any) -> None:
        work, lock, line = record(job[RECORDS], 0, _REMAP), advance(job, EXTRA), zeros(1)
        ids, rows = pointer(work.ids, np.int64), pointer(work.rows, np.int64)
        entries, row_counts = pointer(work.entries, np.int32), pointer(work.row_counts, np.int32)
        times, fallback, unit, padding = pointer(work.times, np.int64), work.fallback, work.unit, work.padding
        scratch = np.empty((2, _BLOCK + 8), np.int64)
        padding_row = -1 if padding < 0 else fallback - 1
        for _, part, parts in tasks(job):
            misses, miss_times = first_of(scratch[0]), first_of(scratch[1])
            first, end = share(work.count, part, parts)
            for start in range(first, end, _BLOCK):
                stop, miss, seen, missed = min(start + _BLOCK, end), 0, 0, 0
                for at in range(start, stop):
                    prefetch(advance(entries, ids[min(at + _AHEAD, end - 1)]), 1, line)
                    misses[miss] = id_ = ids[at]
                    if weighted:
                        miss_times[miss] = times[at]
                    entry: Any = np.int64(entries[id_])
                    has_row = entry >> 63  # a mask, since a branch on it would often be mispredicted
                    rows[at] = row = fallback + (has_row & (~entry - fallback))
                    prefetch(advance(row_counts, row), 1, line)
                    miss += 1 + has_row
                for at in range(start, stop):
                    seen += (rows[at] != padding_row) * (times[at] if weighted else 1)
                    missed += (rows[at] == fallback) * (times[at] if weighted else 1)
                while _exchange(lock, 1):
                    pass
                work.seen += seen
                work.missed += missed
                if unit:
                    for at in range(start, stop):
                        _add(row_counts, rows[at], unit * (times[at] if weighted else 1))
                    row_counts[fallback] = row_counts[fallback if padding < 0 else padding_row] = 0
                    for at in range(miss):
                        _add(entries, misses[at], unit * (miss_times[at] if weighted else 1))
                _exchange(lock, 0)

    return body


@jit
def _add(counts: Any, at: int, amount: int) -> None:
    counts[at] = min(counts[at] + amount, MOST_COUNT)


@kernel
def _scan() -> Any:
    """Few entries are of interest, so they are marked a vector at a time, and then listed."""

    def body(job: Any) -> None:
        work, total = record(job[RECORDS], 0, _SCAN), pointer(job[EXTRA], np.int64)
        entries, owners = pointer(work.entries, np.int32), pointer(work.owners, np.int64)
        ids, counts = pointer(work.ids, np.int64), pointer(work.counts, np.int32)
        lowest, decay, line = work.lowest, work.decay, zeros(1)
        places, found = np.empty(8 * _BLOCK, np.int64), np.empty(8 * _BLOCK, np.int32)
        for _, part, parts in tasks(job):
            first, end = share(work.count, part, parts)
            for start in range(first, end, len(places)):
                stop, size, strong = min(start + len(places), end), 0, 0
                for vector in range(start, stop, _LANES):
                    whole = vector + _LANES <= stop
                    marks = _mark(advance(entries, vector), lowest) if whole else (1 << stop - vector) - 1
                    while marks:
                        at = vector + trailing_zeros(marks)  # type: ignore[call-arg]
                        places[size], found[size] = at, entries[at]
                        prefetch(advance(owners, max(~entries[at], 0)), 1, line)
                        size, marks = size + 1, marks & (marks - 1)
                    for at in range(_LANES if whole else stop - vector):
                        entry = entries[vector + at]
                        entries[vector + at] = min(entry, np.int32(entry * decay))
                for at in range(size):
                    if found[at] < 0:
                        owners[~found[at]] = work.first + places[at]
                    places[strong], found[strong] = places[at], found[at]
                    strong += found[at] > lowest
                to = fetch_and_add(total, strong)
                for at in range(strong):
                    ids[to + at], counts[to + at] = work.first + places[at], found[at]

    return body


@intrinsic
def _exchange(_: Any, place: Any, value: Any) -> Any:
    return types.int64(place, types.int64), lambda _c, b, _, args: b.atomic_rmw("xchg", *args, "acq_rel")


@intrinsic
def _mark(_: Any, start: Any, lowest: Any) -> Any:
    """A bit for each of `_LANES` entries: whether it is negative, or above `lowest`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), _LANES)
        entries = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=4)
        limit = builder.insert_element(vector(None), args[1], vector.element(0))
        above = builder.icmp_unsigned(">", entries, builder.shuffle_vector(limit, limit, vector(None)))
        return builder.bitcast(above, ir.IntType(_LANES))

    return types.int64(start, types.int32), emit
