"""Which id has which row, and how that changes. docs/pruning.md states the rule.

It takes 4 bytes an id and 4 a row, laid out as `kernels/remap.py` says. Every rank has all of it and is sent
every rank's ids, so it does not depend on the plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import torch_internals
from ...kernels.interface import MOST_COUNT, NO_PADDING
from ...kernels.remap import decayed, distinct, kth_largest, remap, scan
from ...tables.store import Ids, StoreState
from .options import Prune

FORMAT = 1
MOST_IDS = 2**32
UNIT = 256  # what one occurrence adds to a count, so that decay loses little to rounding
_CHUNK = 1 << 21  # ids
# The places in `Pruner.progress`. A row is free if it lies below FREE_BELOW and has a count of 0.
_FORMAT, STEPS, _FREE_BELOW, _REASSIGNED, _SEEN, _MISSED, _SEEN_BEFORE, _MISSED_BEFORE = range(8)


class Change(NamedTuple):
    """Rows that have gone to other ids."""

    rows: Tensor
    ids: Tensor


class Pruner(StoreState):
    """`provisional`: the first ids have rows."""

    entries: Tensor
    row_counts: Tensor
    progress: Tensor

    def __init__(self, options: Prune, ids: int, padding: int | None, provisional: bool) -> None:
        super().__init__()
        self.interval, self.decay = options.interval, options.decay
        self.padding, rows = NO_PADDING if padding is None else padding, options.rows_for(ids)
        self.usable = rows - 1 - (padding is not None)  # the fallback and the padding id have the last rows
        # NumPy's zeros take no memory until they are written to, and ask for huge pages.
        self.register_buffer("entries", torch.from_numpy(np.zeros(ids, np.int32)))
        self.register_buffer("row_counts", torch.from_numpy(np.zeros(rows, np.int32)))
        self.register_buffer("progress", torch.from_numpy(np.array([FORMAT, 0, self.usable, 0, 0, 0, 0, 0])))
        self._view = self.progress, self.progress.numpy()
        if options.counts is not None:
            self.entries.copy_((torch.as_tensor(options.counts).double() * UNIT).ceil().clamp(max=MOST_COUNT))
        if padding is not None:
            self.entries[padding] = ~self.usable
        if options.counts is not None:
            self._swap(decay=1, plain=True)
            if self.row_counts[: self.usable].all():
                self.progress[_FREE_BELOW] = 0
        elif provisional:
            self.lend_rows()

    def lend_rows(self) -> None:
        """Unless some row is in use, let the first ids have the rows until others need them."""
        if not self.row_counts.any():
            first = self.entries[: self.usable]
            first.copy_(torch.where(first == 0, ~torch.arange(self.usable, device=first.device), first))

    @property
    def tallies(self) -> np.ndarray:
        """`progress`, as a view that is quick to read and write."""
        if self._view[0] is not (progress := self.progress):
            self._view = progress, progress.numpy()
        return self._view[1]

    def extra_repr(self) -> str:
        return f"ids={len(self.entries)}, rows={len(self.row_counts)}"

    def _convert(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Pruner:
        """`progress` stays with the host."""
        self.entries, self.row_counts = function(self.entries), function(self.row_counts)
        return self

    vars()[torch_internals.CONVERSION] = _convert

    def check_format(self, progress: Tensor) -> None:
        if progress[_FORMAT] > FORMAT:
            raise ValueError("This pruning state was saved by a later fxembed. Upgrade fxembed to load it.")

    def map(self, batch: Sequence[Ids], plain: bool) -> tuple[list[Tensor], Change | None]:
        """Each id's row. Counted ids that have none first get the free rows, the smaller ids first."""
        progress, state = self.tallies, (self.padding, self.entries, self.row_counts, plain)
        batch = [Ids(_dense(ids), counted, _dense(times)) for ids, counted, times in batch]
        free, change = progress[_FREE_BELOW], None
        results = [torch.empty_like(ids.values) if free else ids.values for ids in batch]
        totals = [
            remap(ids, times, rows, UNIT * counted, *state)
            for (ids, counted, times), rows in zip(batch, results)
        ]
        if free and any(ids.counted and missed for ids, (_, missed) in zip(batch, totals)):
            places = {
                index: (rows == len(self.row_counts) - 1).nonzero()[:, 0]
                for index, (ids, rows) in enumerate(zip(batch, results))
                if ids.counted
            }
            lacking = {index: batch[index].values.index_select(0, at) for index, at in places.items()}
            change = self._admit(distinct(torch.cat(list(lacking.values()))))
            for index, (values, counted, times) in enumerate(batch):
                if counted:
                    at, again = places[index], lacking[index]
                    _, missed = remap(again, None if times is None else times[at], again, 0, *state)
                    results[index].index_copy_(0, at, again)
                    totals[index] = totals[index][0], missed
                else:  # these may also have lost a row that was theirs only until it was needed
                    remap(values, times, results[index], 0, *state)
        for ids, (seen, missed) in zip(batch, totals):
            if ids.counted:
                progress[_SEEN] += seen
                progress[_MISSED] += missed
        return results, change

    def reassign(self, plain: bool) -> Change:
        """End an interval."""
        progress = self.tallies
        # While rows are free, every id that has a count has a row, so there is no need to look at the ids.
        nothing = Change(*self.entries.new_empty(2, 0).long())
        change = nothing if progress[_FREE_BELOW] else self._swap(self.decay, plain)
        self.row_counts.copy_(decayed(self.row_counts, self.decay).maximum(self.row_counts.clamp(max=1)))
        progress[_REASSIGNED] += len(change.rows)
        progress[_SEEN_BEFORE:] = progress[_SEEN:_SEEN_BEFORE]
        progress[_SEEN:_SEEN_BEFORE] = progress[STEPS] = 0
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
        seen, missed = (progress[at] + progress[at + 2] for at in (_SEEN, _MISSED))
        return {"hit_rate": 1 - missed / seen if seen else None, "reassigned": progress[_REASSIGNED]}

    def _admit(self, ids: Tensor) -> Change:
        progress, found, wanted = self.tallies, [], len(ids)
        while wanted and (end := int(progress[_FREE_BELOW])):
            start = max(end - max(wanted, 4096), 0)
            found.append(free := ((self.row_counts[start:end] == 0).nonzero()[:, 0] + start).flip(0)[:wanted])
            wanted -= len(free)
            progress[_FREE_BELOW] = start if wanted else int(free[-1])
        rows = torch.cat(found)
        ids, provisional = ids[: len(rows)], rows[self.entries[rows] == ~rows]
        self.entries[provisional] = 0
        self.row_counts[rows] = self.entries[ids]
        self.entries[ids] = ~rows.int()
        return Change(rows, ids)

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


def _dense(values: Any) -> Any:
    return None if values is None else values.long().contiguous()
