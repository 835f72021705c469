"""From ids to a pruned table's rows, counting them on the way.

An id's entry is `~row` if it has a row, whose count is then in `row_counts`; or else its count. Counts stop
at `MOST_COUNT`. The padding id has the row before the last and is not counted; ids with no row get the last.
"""

import functools
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from .interface import MOST_COUNT


def remap(
    ids: Tensor,
    times: Tensor | None,
    rows: Tensor,
    unit: int,
    padding: int,
    entries: Tensor,
    row_counts: Tensor,
    plain: bool,
) -> tuple[int, int]:
    """Fill in the ids' `rows`. Returns how many ids there are but for padding, and how many have no row.

    Each id, which must be in range, stands for `times` of it, and each of those adds `unit` to its count.
    The three are contiguous int64, and `rows` may be `ids`. `plain`: in PyTorch, even on the CPU.
    """
    if not plain and ids.is_cpu:
        return _loops().remap(ids, times, rows, unit, padding, entries, row_counts)
    found = entries[ids].long()
    times = (ids != padding) * (1 if times is None else times)
    if unit:
        each, places = ids.unique(return_inverse=True)
        added, old = torch.zeros_like(each).index_add_(0, places, times * unit), entries[each]
        has_row = old < 0
        own_rows = ~old[has_row]
        row_counts[own_rows] = (row_counts[own_rows] + added[has_row]).clamp(max=MOST_COUNT).int()
        entries[each] = torch.where(has_row, old, (old + added).clamp(max=MOST_COUNT).int())
    seen, missed = torch.stack([times.sum(), (times * (found >= 0)).sum()]).tolist()
    rows.copy_(torch.where(found < 0, ~found, len(row_counts) - 1))
    return seen, missed


def scan(
    entries: Tensor, first: int, lowest: int, decay: float, owners: Tensor, plain: bool
) -> tuple[Tensor, Tensor]:
    """Of the ids from `first` on, those with no row and a count above `lowest`, and their counts.

    They come in any order. On the way, the counts in `entries` decay, and `owners` gets each row's id.
    """
    if not plain and entries.is_cpu:
        return _loops().scan(entries, first, lowest, decay, owners)
    holders, strong = (entries < 0).nonzero()[:, 0], (entries > lowest).nonzero()[:, 0]
    owners[~entries[holders]], counts = holders + first, entries[strong]
    entries.copy_(torch.where(entries < 0, entries, decayed(entries, decay)))
    return strong + first, counts


def decayed(counts: Tensor, decay: float) -> Tensor:
    return counts.double().mul_(decay).int()


def kth_largest(values: Tensor, k: int) -> int:
    if values.is_cpu:  # NumPy's is several times as fast
        return int(np.partition(values.numpy(), -k)[-k])
    return int(values.topk(k, sorted=False).values.min())


def distinct(values: Tensor) -> Tensor:
    """As `unique`."""
    if not values.is_cpu:
        return values.unique()
    ordered = np.sort(values.numpy())
    return torch.from_numpy(ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0])


@functools.cache
def _loops() -> ModuleType:
    from .cpu import remap  # Numba is slow to import

    return remap
