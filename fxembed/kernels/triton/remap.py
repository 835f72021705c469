"""`remap` and `refill` of `kernels/remap.py` on a GPU: a few launches for all tables, and no wait.

The counted ids are sorted, so that the last of each run counts it, with no atomics. While a bad id awaits its
error, nothing is counted and no row is given out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import id_map
from ..id_map import Change, IdMap, Refill
from .faults import monitor
from .launch import Launch, kernel, run
from .primitives import fields, first_at_least, locate

# A table's counted ids are `count` of the sorted keys from `start` on; a lookup's are so before the sort.
MAP = fields(None, "count start first_key size entries row_counts fallback padding progress ids times")
REFILL = fields(None, "count rows ids target first length source choices width")
UNIT, MOST_COUNT = tl.constexpr(id_map.UNIT), tl.constexpr(id_map.MOST_COUNT)
FREE_BELOW, SEEN, MISSED = map(tl.constexpr, (id_map.FREE_BELOW, id_map.SEEN, id_map.MISSED))
_INTEGERS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_ROWS = 512


def remap(maps: Sequence[IdMap]) -> list[Change | None]:
    device, tables, lookups, counted = maps[0].entries.device, [], [], []
    end = first_key = 0
    for m in maps:
        start, table = end, (first_key, m.entries.numel(), *m.described())
        for values, is_counted, times in m.batch:
            lookups.append(
                (values.numel(), end, *table, values.data_ptr(), 0 if times is None else times.data_ptr())
            )
            if is_counted:
                counted.append(lookups[-1])
                end += values.numel()
        tables.append((end - start, start, *table))
        first_key += m.entries.numel()
    changes: list[Change | None] = [None] * len(maps)
    if end:
        given = _count(device, np.array(counted), np.array(tables), end, first_key)
        for at, (m, (count, start, *_)) in enumerate(zip(maps, tables)):
            if count and m.may_admit:
                changes[at] = Change(*given[:, start : start + count].unbind())
    records = np.array(lookups)
    run(device, [Launch(_map_kernel, records, records[:, MAP.count], {"ROWS": _ROWS})])
    return changes


def _count(
    device: torch.device, lookups: np.ndarray, tables: np.ndarray, size: int, key_count: int
) -> Tensor:
    """Returns the rows given out, over their ids. Each table's are at the start of its stretch."""
    keys = torch.empty(size, dtype=torch.int32 if key_count < 2**31 else torch.int64, device=device)
    times, flag = torch.empty(size, dtype=torch.int64, device=device), monitor(device).flag
    arguments = {"keys": keys, "times": times, "ROWS": _ROWS}
    run(device, [Launch(_keys_kernel, lookups, lookups[:, MAP.count], arguments)])
    keys, order = keys.sort()
    seen, missed = times.take(order).cumsum(0), times
    common = {"keys": keys, "seen": seen, "flag": flag, "ROWS": _ROWS}
    run(device, [Launch(_count_kernel, tables, tables[:, MAP.count], common | {"missed": missed})])
    given = torch.full((2, size), -1, dtype=torch.int64, device=device)
    sums = {"missed": missed.cumsum(0), "lacking": (missed > 0).cumsum(0), "rows": given[0], "ids": given[1]}
    run(
        device,
        [
            Launch(
                _admit_kernel, tables, np.minimum(tables[:, MAP.count], 1), common | sums | {"num_warps": 16}
            )
        ],
    )
    return given


def refill(refills: Sequence[Refill]) -> None:
    by_size = defaultdict(list)
    for target, first, (rows, ids), source in refills:
        places = rows.data_ptr(), ids.data_ptr(), target.data_ptr(), first, target.shape[0], source.data_ptr()
        choices = source.shape[0]
        by_size[target.itemsize].append((rows.numel(), *places, choices, source.numel() // choices))
    launches = []
    for size, listed in by_size.items():
        records, arguments = np.array(listed), {"ROWS": 64, "BLOCK": 32, "DTYPE": _INTEGERS[size]}
        launches.append(Launch(_refill_kernel, records, records[:, REFILL.count], arguments))
    run(refills[0].target.device, launches)


@triton.jit
def _pointer(field: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(field).to(tl.pointer_type(DTYPE))


@triton.jit
def _before(sums: tl.tensor, at: tl.tensor) -> tl.tensor:
    return tl.load(sums + at - 1, at > 0, 0)


@kernel
def _keys_kernel(plan: tl.tensor, keys: tl.tensor, times: tl.tensor, ROWS: tl.constexpr) -> None:
    lookup, at = locate(plan, ROWS)
    live = at < tl.load(lookup + MAP.count)
    id_ = tl.load(_pointer(lookup + MAP.ids, tl.int64) + at, live, 0)
    has_times = tl.where(live, tl.load(lookup + MAP.times), 0) != 0
    occurrences = tl.load(_pointer(lookup + MAP.times, tl.int64) + at, has_times, 1)
    place = tl.load(lookup + MAP.start) + at
    tl.store(times + place, tl.where(id_ == tl.load(lookup + MAP.padding), 0, occurrences), live)
    id_ = tl.minimum(tl.maximum(id_, 0), tl.load(lookup + MAP.size) - 1)
    tl.store(keys + place, tl.load(lookup + MAP.first_key) + id_, live)


@kernel
def _count_kernel(
    plan: tl.tensor, keys: tl.tensor, seen: tl.tensor, missed: tl.tensor, flag: tl.tensor, ROWS: tl.constexpr
) -> None:
    """`seen` has running sums of occurrences. `missed` gets those of each id that has no row, once."""
    table, at = locate(plan, ROWS)
    start, count = tl.load(table + MAP.start), tl.load(table + MAP.count)
    live = at < count
    key = tl.load(keys + start + at, live, -1)
    ends_run = key != tl.load(keys + start + at + 1, at + 1 < count, -1)
    ends_run &= at < tl.where(tl.load(flag) == 0, count, 0)
    first = start + first_at_least(keys + start, count, key.to(tl.int64))
    occurrences = tl.load(seen + start + at, live, 0) - _before(seen, first)
    entry_at = _pointer(table + MAP.entries, tl.int32) + (key - tl.load(table + MAP.first_key))
    entry = tl.load(entry_at, ends_run, 0)
    row_at = _pointer(table + MAP.row_counts, tl.int32) + (-1 - entry)
    has_row = entry < 0
    total = tl.where(has_row, tl.load(row_at, has_row, 0), entry) + occurrences * UNIT
    total = tl.minimum(total, MOST_COUNT).to(tl.int32)
    tl.store(row_at, total, has_row)
    tl.store(entry_at, total, ends_run & ~has_row)
    tl.store(missed + start + at, tl.where(ends_run & ~has_row, occurrences, 0), live)


@kernel
def _admit_kernel(
    plan: tl.tensor,
    keys: tl.tensor,
    seen: tl.tensor,
    missed: tl.tensor,
    lacking: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    flag: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program to a table. It walks down the rows while ids want one. `lacking` numbers those ids."""
    table, lane = locate(plan, ROWS)
    start, count = tl.load(table + MAP.start), tl.load(table + MAP.count)
    entries, row_counts = _pointer(table + MAP.entries, tl.int32), _pointer(table + MAP.row_counts, tl.int32)
    progress = _pointer(table + MAP.progress, tl.int64)
    earlier = _before(lacking, start)
    wanted = _before(lacking, start + count) - earlier
    below, were_seen = tl.load(progress + FREE_BELOW), tl.load(progress + SEEN)
    were_missed = tl.load(progress + MISSED)
    given, served = wanted * 0, start + wanted * 0  # ids; and the sorted entries up to the last of them
    while (given < wanted) & (below > 0):
        row = below - 1 - lane
        is_free = tl.load(row_counts + row, row >= 0, 1) == 0
        number = given + tl.cumsum(is_free.to(tl.int32), 0)
        taken = is_free & (number <= wanted)
        at = start + first_at_least(lacking + start, count, earlier + number)
        id_ = tl.load(keys + at, taken, 0) - tl.load(table + MAP.first_key)
        was_lent = taken & (tl.load(entries + row, taken, 0) == -1 - row)
        its_count = tl.load(entries + id_, taken, 0)
        tl.debug_barrier()
        tl.store(entries + row, 0, was_lent)
        tl.store(row_counts + row, its_count, taken)
        tl.store(entries + id_, (-1 - row).to(tl.int32), taken)
        tl.store(rows + start + number - 1, row, taken)
        tl.store(ids + start + number - 1, id_, taken)
        given += tl.sum(taken.to(tl.int64))
        served = tl.maximum(served, tl.max(tl.where(taken, at + 1, 0)))
        below = tl.where(given == wanted, tl.min(tl.where(taken, row, below)), tl.maximum(below - ROWS, 0))
    tl.debug_barrier()  # all threads have read `progress`
    if tl.load(flag) == 0:
        tl.store(progress + FREE_BELOW, below)
        tl.store(progress + SEEN, were_seen + _before(seen, start + count) - _before(seen, start))
        tl.store(progress + MISSED, were_missed + _before(missed, start + count) - _before(missed, served))


@kernel
def _map_kernel(plan: tl.tensor, ROWS: tl.constexpr) -> None:
    """A bad id stays, for the error to name. It is no row either."""
    lookup, at = locate(plan, ROWS)
    ids = _pointer(lookup + MAP.ids, tl.int64) + at
    id_ = tl.load(ids, at < tl.load(lookup + MAP.count), -1)
    is_good = (id_ >= 0) & (id_ < tl.load(lookup + MAP.size))
    entry = tl.load(_pointer(lookup + MAP.entries, tl.int32) + id_, is_good, 0).to(tl.int64)
    tl.store(ids, tl.where(entry < 0, -1 - entry, tl.load(lookup + MAP.fallback)), is_good)


@kernel
def _refill_kernel(plan: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> None:
    work, at = locate(plan, ROWS)
    live, width = at < tl.load(work + REFILL.count), tl.load(work + REFILL.width)
    row = tl.load(_pointer(work + REFILL.rows, tl.int64) + at, live, -1) - tl.load(work + REFILL.first)
    here = (row >= 0) & (row < tl.load(work + REFILL.length))
    choice = tl.load(_pointer(work + REFILL.ids, tl.int64) + at, here, 0) % tl.load(work + REFILL.choices)
    sources = _pointer(work + REFILL.source, DTYPE) + choice * width
    targets = _pointer(work + REFILL.target, DTYPE) + row * width
    first = tl.where(tl.max(here.to(tl.int32)) != 0, 0, width)
    while first < width:
        columns = (first + tl.arange(0, BLOCK))[None, :]
        mask = here[:, None] & (columns < width)
        tl.store(targets[:, None] + columns, tl.load(sources[:, None] + columns, mask), mask)
        first += BLOCK
