"""The functions of `kernels/remap.py`, compiled for the CPU and run on torch's threads."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from .. import buffers
from ..id_map import FREE_BELOW, MISSED, MOST_COUNT, SEEN, UNIT, Change, IdMap, Refill
from .compiling import jit, kernel
from .runtime import COUNT, EXTRA, LINE, RECORDS, address, launch, share, tasks
from .simd import (
    advance,
    allocate,
    copy_bytes,
    exchange,
    fetch_and_add,
    free,
    intrinsic,
    pointer,
    prefetch,
    record,
    zeros,
)

_BLOCK, _AHEAD, _LANES = 1024, 96, 64  # ids


def _fields(names: str, *others: tuple[str, type]) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in f"count {names}".split()), *others])


# One lookup. While rows are free, the ids that have none are listed at `misses`, after their number.
_REMAP = _fields("ids times entries row_counts fallback padding progress unit misses")
_ADMIT = _fields("misses ordered entries row_counts progress rows ids")
_REFILL = _fields("rows ids target first length source choices bytes")
_SCAN = _fields("entries first lowest owners ids counts", ("decay", np.float64))
_MISS = np.dtype([("id", np.int64), ("place", np.int64), ("times", np.int64)])


def remap(maps: Sequence[IdMap]) -> list[Change | None]:
    now, later, lists = array("q"), array("q"), []
    for m in maps:
        room = sum(ids.values.numel() for ids in m.batch if ids.counted) if m.may_admit else 0
        lists.append(
            misses := buffers.empty((3 * room + 3,), torch.int64, m.entries.device).numpy() if room else None
        )
        if misses is not None:
            misses[0] = 0
        state = m.described()
        for values, counted, times in m.batch:
            work = now if counted or misses is None else later  # which may lose a row to the others
            work.extend((values.numel(), values.data_ptr(), 0 if times is None else times.data_ptr(), *state))
            work.extend((UNIT, 0 if misses is None else address(misses)) if counted else (0, 0))
    _launch(_remap(), now, _REMAP)
    changes = [
        None if misses is None or not misses[0] else _give_rows(m, misses) for m, misses in zip(maps, lists)
    ]
    _launch(_remap(), later, _REMAP)
    return changes


def _launch(compiled: Any, words: array[int], kind: np.dtype, floats_each: int = LINE) -> None:
    if words:
        count: int = sum(words[:: kind.itemsize // 8])
        launch(compiled, np.frombuffer(words, kind), count * floats_each)


def _give_rows(m: IdMap, misses: np.ndarray) -> Change:
    (ordered := misses[3 : 3 + 3 * misses[0] : 3].astype(np.uint32)).sort()
    change, state = np.empty((2, len(ordered)), np.int64), map(Tensor.data_ptr, m[:3])
    work = array("q", (len(ordered), address(misses), address(ordered), *state, *map(address, change)))
    _launch(_admit(), work, _ADMIT, 0)
    return Change(*map(torch.from_numpy, change[:, : work[0]]))


def refill(refills: Sequence[Refill]) -> None:
    work = array("q")
    for target, first, (rows, ids), source in refills:
        choices = source.shape[0]
        work.extend(
            (rows.numel(), rows.data_ptr(), ids.data_ptr(), target.data_ptr(), first, target.shape[0])
        )
        work.extend((source.data_ptr(), choices, source.nbytes // choices))
    _launch(_refill(), work, _REFILL)


def scan(entries: Tensor, first: int, lowest: int, decay: float, owners: Tensor) -> tuple[Tensor, Tensor]:
    ids, counts = (buffers.empty(entries.shape, kind, entries.device) for kind in (torch.int64, torch.int32))
    results = owners.data_ptr(), ids.data_ptr(), counts.data_ptr()
    work = np.array([(len(entries), entries.data_ptr(), first, lowest, *results, decay)], _SCAN)
    found = np.zeros(1, np.int64)
    launch(_scan(), work, len(entries) * LINE, found.ctypes.data)
    return ids[: found[0]], counts[: found[0]]


@kernel
def _remap() -> Any:
    """Most of the time goes on fetching entries, which threads do side by side. They take turns to count."""

    def body(job: Any) -> None:
        scratch = allocate(8 * (_BLOCK + 1) * 3)
        if not scratch:
            return
        for _, part, parts in tasks(job):
            for index in range(job[COUNT]):
                work = record(job[RECORDS], index, _REMAP)
                first, end = share(work.count, part, parts)
                ids, entries = pointer(work.ids, np.int64), pointer(work.entries, np.int32)
                for at in range(first, min(first + _AHEAD, end)):
                    prefetch(advance(entries, ids[at]), 1, zeros(1))
                for start in range(first, end, _BLOCK):
                    stop = min(start + _BLOCK, end)
                    missing = _find_rows(work, start, stop, end, scratch)
                    if work.unit:
                        while exchange(advance(job, EXTRA), 1):
                            pass
                        _count(work, start, stop, scratch, missing)
                        exchange(advance(job, EXTRA), 0)
        free(scratch)

    return body


@jit
def _find_rows(work: Any, start: int, stop: int, end: int, misses: int) -> int:
    """Returns how many have none, which it lists."""
    ids, entries, fallback = pointer(work.ids, np.int64), pointer(work.entries, np.int32), work.fallback
    row_counts, missing = pointer(work.row_counts, np.int32), 0
    for at in range(start, stop):
        prefetch(advance(entries, ids[min(at + _AHEAD, end - 1)]), 1, zeros(1))
        miss = record(misses, missing, _MISS)
        miss.id, miss.place = ids[at], at
        entry: Any = np.int64(entries[ids[at]])
        has_row = entry >> 63  # a mask, since a branch on it would often be mispredicted
        ids[at] = row = fallback + (has_row & (~entry - fallback))
        prefetch(advance(row_counts, row), 1, zeros(1))
        missing += 1 + has_row
    return missing


@jit
def _count(work: Any, start: int, stop: int, misses: int, missing: int) -> None:
    rows, times, fallback = pointer(work.ids, np.int64), pointer(work.times, np.int64), work.fallback
    entries, row_counts = pointer(work.entries, np.int32), pointer(work.row_counts, np.int32)
    padding_row, seen, missed, weighted = -1 if work.padding < 0 else fallback - 1, 0, 0, work.times != 0
    for at in range(start, stop):
        occurrences = times[at] if weighted else 1
        seen += (rows[at] != padding_row) * occurrences
        _add(row_counts, rows[at], UNIT * occurrences)
    row_counts[fallback] = row_counts[fallback if padding_row < 0 else padding_row] = 0
    for at in range(missing):
        miss = record(misses, at, _MISS)
        occurrences = times[miss.place] if weighted else 1
        missed += occurrences
        _add(entries, miss.id, UNIT * occurrences)
        if work.misses:
            pointer(work.misses, np.int64)[0] += 1
            listed = record(work.misses, pointer(work.misses, np.int64)[0], _MISS)
            listed.id, listed.place, listed.times = miss.id, work.ids + 8 * miss.place, occurrences
    pointer(work.progress, np.int64)[SEEN] += seen
    pointer(work.progress, np.int64)[MISSED] += missed


@kernel
def _admit() -> Any:
    """It leaves the number of rows that it gave out in its record's `count`."""

    def body(job: Any) -> None:
        work = record(job[RECORDS], 0, _ADMIT)
        entries, row_counts = pointer(work.entries, np.int32), pointer(work.row_counts, np.int32)
        ordered, progress = pointer(work.ordered, np.uint32), pointer(work.progress, np.int64)
        for _ in tasks(job):
            row, given, count = progress[FREE_BELOW], 0, work.count
            for at in range(count):
                prefetch(advance(entries, np.int64(ordered[min(at + _AHEAD, count - 1)])), 1, zeros(1))
                if at and ordered[at] == ordered[at - 1]:
                    continue
                row -= 1
                while row >= 0 and row_counts[row]:
                    row -= 1
                if row < 0:
                    break
                if entries[row] == ~row:  # that id had the row only until it was needed
                    entries[row] = 0
                id_ = np.int64(ordered[at])
                row_counts[row], entries[id_] = entries[id_], ~row
                pointer(work.rows, np.int64)[given], pointer(work.ids, np.int64)[given] = row, id_
                given += 1
            progress[FREE_BELOW], work.count, found = max(row, 0), given, 0
            for at in range(1, count + 1):
                prefetch(
                    advance(entries, record(work.misses, min(at + _AHEAD, count), _MISS).id), 1, zeros(1)
                )
                miss = record(work.misses, at, _MISS)
                if entries[miss.id] < 0:
                    pointer(miss.place, np.int64)[0], found = ~entries[miss.id], found + miss.times
            progress[MISSED] -= found

    return body


@kernel
def _refill() -> Any:
    def body(job: Any) -> None:
        for _, part, parts in tasks(job):
            for index in range(job[COUNT]):
                work = record(job[RECORDS], index, _REFILL)
                rows, ids, size = pointer(work.rows, np.int64), pointer(work.ids, np.int64), work.bytes
                first, end = share(work.count, part, parts)
                for at in range(first, end):
                    row = rows[at] - work.first
                    if 0 <= row < work.length:
                        choice = np.int64(np.uint32(ids[at]) % np.uint32(work.choices))
                        copy_bytes(work.target + row * size, work.source + choice * size, size)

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
def _mark(_: Any, start: Any, lowest: Any) -> Any:
    """A bit for each of `_LANES` entries: whether it is negative, or above `lowest`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(32), _LANES)
        entries = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=4)
        limit = builder.insert_element(vector(None), args[1], vector.element(0))
        above = builder.icmp_unsigned(">", entries, builder.shuffle_vector(limit, limit, vector(None)))
        return builder.bitcast(above, ir.IntType(_LANES))

    return types.int64(start, types.int32), emit
