"""From ids to a pruned table's rows, counting them on the way.

An id's entry is `~row` if it has a row, whose count is then in `row_counts`; or else its count. Counts stop
at `MOST`. The padding id has the row before the last and is not counted; ids with no row get the last.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

MOST = 2**31 - 1


def remap(
    ids: Tensor,
    times: Tensor | None,
    unit: int,
    padding: int,
    entries: Tensor,
    row_counts: Tensor,
    plain: bool,
) -> tuple[Tensor, int, int]:
    """The ids' rows; how many ids there are but for padding; and how many of those have no row.

    Each id, which must be in range, stands for `times` of it, and each of those adds `unit` to its count.
    `plain`: in PyTorch, even on the CPU.
    """
    if plain or not ids.is_cpu:
        return _in_torch(ids.long(), times, unit, padding, entries, row_counts)
    rows = torch.empty(ids.shape, dtype=torch.int64, device="cpu")
    arrays = (ids.long(), rows[:0] if times is None else times.long(), entries, row_counts, rows)
    seen, missed = _compiled()(*(tensor.numpy() for tensor in arrays), unit, padding)
    return rows, seen, missed


def _in_torch(
    ids: Tensor, times: Tensor | None, unit: int, padding: int, entries: Tensor, row_counts: Tensor
) -> tuple[Tensor, int, int]:
    found = entries[ids].long()
    times = (ids != padding) * (1 if times is None else times.long())
    if unit:
        distinct, places = ids.unique(return_inverse=True)
        added, old = torch.zeros_like(distinct).index_add_(0, places, times * unit), entries[distinct]
        has_row = old < 0
        rows = ~old[has_row]
        row_counts[rows] = (row_counts[rows] + added[has_row]).clamp(max=MOST).int()
        entries[distinct] = torch.where(has_row, old, (old + added).clamp(max=MOST).int())
    seen, missed = torch.stack([times.sum(), (times * (found >= 0)).sum()]).tolist()
    return torch.where(found < 0, ~found, len(row_counts) - 1), seen, missed


@functools.cache
def _compiled() -> Any:
    import numba

    return numba.njit(cache=True, nogil=True)(_loop)


def _loop(
    ids: Any, times: Any, entries: Any, row_counts: Any, rows: Any, unit: int, padding: int
) -> tuple[int, int]:
    seen = missed = 0
    for start in range(0, len(ids), 1024):
        end = min(start + 1024, len(ids))
        for at in range(start, end):  # with no branch, so that the cache misses overlap
            rows[at] = entries[ids[at]]
        for at in range(start, end):
            entry, count = rows[at], 0 if ids[at] == padding else times[at] if len(times) else 1
            seen += count
            if entry < 0:
                rows[at] = ~entry
                if unit:
                    row_counts[~entry] = min(row_counts[~entry] + count * unit, MOST)
            else:
                rows[at], missed = len(row_counts) - 1, missed + count
                if unit:
                    entries[ids[at]] = min(entries[ids[at]] + count * unit, MOST)
    return seen, missed
