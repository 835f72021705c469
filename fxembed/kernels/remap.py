"""From ids to pruned tables' rows, counting them on the way. The PyTorch here is the specification."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..torch_internals import has_memory
from . import UnsupportedError, choose
from .id_map import FREE_BELOW, MISSED, MOST_COUNT, SEEN, UNIT, Change, IdMap, Refill


def remap(maps: Sequence[IdMap], plain: bool) -> list[Change | None]:
    """Put rows in place of all the ids. Counted ids that have none first get the free rows.

    The smaller ids come first, and take the higher rows. The maps share a device. `plain`: in PyTorch.
    """
    if not plain and (batched := _batched(maps[0].entries.device)):
        return batched.remap(maps)
    return list(map(_remap, maps))


def _remap(m: IdMap) -> Change | None:
    counted, change = [ids for ids in m.batch if ids.counted], None
    if counted:
        values = torch.cat([ids.values for ids in counted])
        times = torch.cat(
            [torch.ones_like(ids.values) if ids.times is None else ids.times for ids in counted]
        )
        times *= values != m.padding
        each, places = values.unique(return_inverse=True)
        added, old = torch.zeros_like(each).index_add_(0, places, times * UNIT), m.entries[each]
        own_rows = ~old[has_row := old < 0]
        m.row_counts[own_rows] = (m.row_counts[own_rows] + added[has_row]).clamp(max=MOST_COUNT).int()
        m.entries[each] = torch.where(has_row, old, (old + added).clamp(max=MOST_COUNT).int())
        change = _admit(m, each[~has_row]) if m.may_admit else None
        m.progress[SEEN] += times.sum()
        m.progress[MISSED] += (times * (m.entries[values] >= 0)).sum()
    for ids in m.batch:
        found = m.entries[ids.values]
        ids.values.copy_(torch.where(found < 0, ~found, len(m.row_counts) - 1))
    return change


def _admit(m: IdMap, ids: Tensor) -> Change | None:
    if not len(ids):
        return None
    rows = (m.row_counts[: m.progress[FREE_BELOW]] == 0).nonzero()[:, 0].flip(0)[: len(ids)]
    m.progress[FREE_BELOW] = rows[-1] if len(rows) == len(ids) else 0
    ids, provisional = ids[: len(rows)], rows[m.entries[rows] == ~rows]
    m.entries[provisional] = 0
    m.row_counts[rows] = m.entries[ids]
    m.entries[ids] = ~rows.int()
    return Change(rows, ids)


def refill(refills: Sequence[Refill], plain: bool) -> None:
    """The targets share a device."""
    can_batch = (
        refills and not plain and all(has_memory(t := r.target) and t.is_contiguous() for r in refills)
    )
    if can_batch and (batched := _batched(refills[0].target.device)):
        return batched.refill(refills)
    for target, first, (rows, ids), source in refills:
        here = (rows >= first) & (rows < first + len(target))
        target.data.index_copy_(0, rows[here] - first, source[ids[here] % len(source)])
    return None


def scan(
    entries: Tensor, first: int, lowest: int, decay: float, owners: Tensor, plain: bool
) -> tuple[Tensor, Tensor]:
    """Of the ids from `first` on, those with no row and a count above `lowest`, and their counts.

    They come in any order. On the way, the counts in `entries` decay, and `owners` gets each row's id.
    """
    if not plain and entries.is_cpu and (batched := _batched(entries.device)):
        return batched.scan(entries, first, lowest, decay, owners)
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
def _batched(device: torch.device) -> ModuleType | None:
    """The same functions from the device's own back end, which is slow to import."""
    try:
        return importlib.import_module(
            f".{choose('auto', device, torch.float32).backend.name}.remap", __package__
        )
    except UnsupportedError:
        return None
