"""Which id has which row, and how that changes. docs/pruning.md states the rule.

It takes 4 bytes an id and 4 a row, laid out as `kernels/id_map.py` says. Every rank has all of it and is sent
every rank's ids, so it does not depend on the plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import torch_internals
from ...kernels.id_map import (
    FREE_BELOW,
    MISSED,
    MOST_COUNT,
    REASSIGNED,
    SEEN,
    SEEN_BEFORE,
    STEPS,
    UNIT,
    VERSION,
    Change,
    IdMap,
    Ids,
)
from ...kernels.interface import NO_PADDING
from ...kernels.remap import decayed, distinct, kth_largest, scan
from ...tables.store import StoreState
from .options import Prune

FORMAT = 1
MOST_IDS = 2**32
_CHUNK = 1 << 21  # ids


class Pruner(StoreState):
    """`provisional`: the first ids have rows."""

    entries: Tensor
    row_counts: Tensor
    progress: Tensor
    _known: Any = None, 0, None  # `progress`, its version, and `tallies`

    def __init__(self, options: Prune, ids: int, padding: int | None, provisional: bool) -> None:
        super().__init__()
        self.interval, self.decay = options.interval, options.decay
        self.padding, rows = NO_PADDING if padding is None else padding, options.rows_for(ids)
        self.usable = rows - 1 - (padding is not None)  # the fallback and the padding id have the last rows
        # NumPy's zeros take no memory until they are written to, and ask for huge pages.
        self.register_buffer("entries", torch.from_numpy(np.zeros(ids, np.int32)))
        self.register_buffer("row_counts", torch.from_numpy(np.zeros(rows, np.int32)))
        self.register_buffer("progress", torch.from_numpy(np.array([FORMAT, 0, self.usable, 0, 0, 0, 0, 0])))
        if options.counts is not None:
            self.entries.copy_((torch.as_tensor(options.counts).double() * UNIT).ceil().clamp(max=MOST_COUNT))
        if padding is not None:
            self.entries[padding] = ~self.usable
        if options.counts is not None:
            self._swap(decay=1, plain=True)
            if self.row_counts[: self.usable].all():
                self.progress[FREE_BELOW] = 0
        elif provisional:
            self.lend_rows()

    def lend_rows(self) -> None:
        """Unless some row is in use, let the first ids have the rows until others need them."""
        if not self.row_counts.any():
            first = self.entries[: self.usable]
            first.copy_(torch.where(first == 0, ~torch.arange(self.usable, device=first.device), first))

    def tallies(self, fresh: bool = False) -> np.ndarray:
        """`progress` for the host: a view on the CPU. Elsewhere it lacks what kernels did, unless `fresh`."""
        progress = torch_internals.own_buffers(self)["progress"]
        version = 0 if progress.is_cpu else torch_internals.version(progress)
        if fresh or self._known[0] is not progress or self._known[1] != version:
            self._known = progress, version, progress.cpu().numpy()
        return self._known[2]

    def count_step(self) -> int:
        """Returns how many this interval has had."""
        (tallies := self.tallies())[STEPS] += 1
        if not (progress := self._known[0]).is_cpu:
            progress[STEPS].add_(1)
            self._known = progress, torch_internals.version(progress), tallies
        return tallies[STEPS]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_known": (None, 0, None)}

    def extra_repr(self) -> str:
        return f"ids={len(self.entries)}, rows={len(self.row_counts)}"

    def check_format(self, progress: Tensor) -> None:
        if progress[VERSION] > FORMAT:
            raise ValueError("This pruning state was saved by a later fxembed. Upgrade fxembed to load it.")

    def for_kernels(self, batch: Sequence[Ids]) -> IdMap:
        state: Any = torch_internals.own_buffers(self)
        may_admit = bool(self.tallies()[FREE_BELOW])
        return IdMap(state["entries"], state["row_counts"], state["progress"], self.padding, may_admit, batch)

    def reassign(self, plain: bool) -> Change:
        """End an interval."""
        progress = self.tallies(fresh=True)
        # While rows are free, every id that has a count has a row, so there is no need to look at the ids.
        nothing = Change(*self.entries.new_empty(2, 0).long())
        change = nothing if progress[FREE_BELOW] else self._swap(self.decay, plain)
        self.row_counts.copy_(decayed(self.row_counts, self.decay).maximum(self.row_counts.clamp(max=1)))
        progress[REASSIGNED] += len(change.rows)
        progress[SEEN_BEFORE:] = progress[SEEN:SEEN_BEFORE]
        progress[SEEN:SEEN_BEFORE] = progress[STEPS] = 0
        self.progress.copy_(torch.from_numpy(progress.copy()))
        self._known = self.progress, torch_internals.version(self.progress), progress
        return change

    def row_of_each_id(self) -> Tensor:
        return torch.where(self.entries < 0, ~self.entries, len(self.row_counts) - 1)

    def owners(self) -> Tensor:
        """For each row, an id that reads it; or 0."""
        result = torch.zeros_like(self.row_counts, dtype=torch.int64)
        for start in range(0, len(self.entries), _CHUNK):
            chunk = self.entries[start : start + _CHUNK]
            ids = torch.arange(start, start + len(chunk), device=chunk.device)
            result.scatter_reduce_(0, torch.where(chunk < 0, ~chunk, len(result) - 1).long(), ids, "amax")
        return result

    def figures(self) -> dict[str, Any]:
        """The hit rate is that of this interval and the one before."""
        progress = self.progress.tolist()
        seen, missed = (progress[at] + progress[at + 2] for at in (SEEN, MISSED))
        return {"hit_rate": 1 - missed / seen if seen else None, "reassigned": progress[REASSIGNED]}

    def _swap(self, decay: float, plain: bool) -> Change:
        """Give the weakest rows to the strongest ids that have none. The counts of those left out decay."""
        counts = self.row_counts[: self.usable]
        owners = torch.arange(len(self.row_counts), device=counts.device)  # these only order the free rows
        lowest, found, size = int(counts.min()), [], 0
        for start in range(0, len(self.entries), _CHUNK):
            ids, its_counts = scan(self.entries[start : start + _CHUNK], start, lowest, decay, owners, plain)
            found.append(_rank(its_counts, ids, has_row=False))
            if (size := size + len(ids)) > 4 * self.usable:  # which bounds the memory
                bar = kth_largest(rivals := torch.cat(found), self.usable)
                found, size = [rivals[rivals >= bar]], self.usable
                lowest = _count(bar)  # later ids lose a tie
        ranks = torch.cat([_rank(counts, owners[: self.usable], has_row=True), *found])
        stays = ranks >= kth_largest(ranks, self.usable)
        rows = (~stays[: self.usable]).nonzero()[:, 0]
        winners = distinct(ranks[self.usable :][stays[self.usable :]])  # sorted, so that all processes agree
        ids, left = ~winners & (MOST_IDS - 1), rows[counts[rows] > 0]
        self.entries[owners[left]] = decayed(counts[left], decay)
        self.entries[ids], counts[rows] = ~rows.int(), _count(winners).int()
        return Change(rows, ids)


def _rank(counts: Tensor, ids: Tensor, has_row: bool) -> Tensor:
    """One number that orders by count, then puts an id with a row first, and then the smaller id."""
    return counts.long().sub_(2**30).mul_(2 * MOST_IDS).add_((1 + has_row) * MOST_IDS - 1).sub_(ids)


def _count(rank: Any) -> Any:
    return (rank >> 33) + 2**30
