"""`RowCache`: some rows of a table and of its optimizer state on a GPU, while the host has all.

The host decides which rows it has, by a clock that spares those used since its hand last passed. A row that
has changed is written back when it leaves. Hold `traps.lock` and call `in_order` around every use.
"""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch import Tensor

from ...optim.lagging import at_rows
from ...tables.memory import cached_rows
from ...utils.devices import runtime_of, send

_CHUNK = 1 << 16  # rows


class Values:
    """What all aliases of one tensor share."""

    def __init__(self, host: Tensor) -> None:
        self.host = host
        self.cache: RowCache | None = None
        self.cached: Tensor | None = None  # by slot
        self.hits = np.zeros(2, np.int64)  # of how many rows that lookups wanted

    def write_back(self) -> None:
        if self.cache is not None:
            self.cache.write_back(np.flatnonzero(self.cache.is_dirty))


class RowCache:
    def __init__(self, weight: Values, device: torch.device) -> None:
        self.device, self._members = device, weakref.WeakSet[Values]()
        self.slot_of_row = np.full(len(weight.host), -1, np.int32)
        self._resize(cached_rows(*weight.host.shape))

    def join(self, values: Values) -> Tensor:
        """From now on the tensor's rows come and go with the others'. Returns those that are here."""
        if values.cache is not self and values.cache is not None:
            values.cache.clear()
        if values.cached is None:
            shape = len(self._row_of_slot), *values.host.shape[1:]
            values.cache, values.cached = (
                self,
                torch.zeros(shape, dtype=values.host.dtype, device=self.device),
            )
            self._members.add(values)
            self._read([values], np.flatnonzero(self._row_of_slot >= 0))
        return values.cached

    def fetch(self, rows: np.ndarray) -> int:
        """Make sure of these distinct rows, and return how many were lacking.

        It grows if they are too many.
        """
        if len(rows) > len(self._row_of_slot):
            members = list(self._members)
            self.clear()
            self._resize(min(len(rows) * 5 // 4, len(self.slot_of_row)))
            for values in members:
                self.join(values)
        slots = self.slot_of_row[rows]
        self._turn += 1
        self._use(slots[slots >= 0])
        if len(lacking := rows[slots < 0]):
            self._evict(free := self._least_used(len(lacking)))
            self.slot_of_row[lacking], self._row_of_slot[free] = free, lacking
            self._read(list(self._members), free)
        return len(lacking)

    def note_change(self, rows: np.ndarray | None) -> None:
        """To these rows, or to all."""
        self.is_dirty[self._row_of_slot >= 0 if rows is None else self.slot_of_row[rows]] = True

    def slots_of(self, rows: np.ndarray) -> np.ndarray:
        """Of those that it has."""
        return np.unique((slots := self.slot_of_row[rows])[slots >= 0]).astype(np.int64)

    def write_back(self, slots: np.ndarray) -> None:
        slots = slots[self.is_dirty[slots]]
        for start in range(0, len(slots), _CHUNK):
            chunk = slots[start : start + _CHUNK]
            rows, there = (
                torch.from_numpy(self._row_of_slot[chunk]),
                send(torch.from_numpy(chunk), self.device),
            )
            for values in self._members:
                assert values.cached is not None
                at_rows(values.host, rows).index_copy_(0, rows, values.cached.index_select(0, there).cpu())
        self.is_dirty[slots] = False

    def drop(self, rows: np.ndarray) -> None:
        self._evict(self.slots_of(rows))

    def clear(self) -> None:
        """Write all back, and give up the memory."""
        if members := list(self._members):
            self._evict(np.flatnonzero(self._row_of_slot >= 0))
            runtime_of(self.device).current_stream(
                self.device
            ).synchronize()  # another stream may get it next
        for values in members:
            values.cached = None
        self._members.clear()

    def _resize(self, size: int) -> None:
        self._row_of_slot, self._used_in = np.full(size, -1), np.zeros(size, np.int64)
        self.is_dirty, self._is_spared = np.zeros((2, size), bool)
        self._hand = self._turn = 0

    def _use(self, slots: np.ndarray) -> None:
        self._used_in[slots], self._is_spared[slots] = self._turn, True

    def _least_used(self, count: int) -> np.ndarray:
        found, size = [], len(self._row_of_slot)
        while count:
            ahead = np.arange(self._hand, min(self._hand + max(2 * count, 1024), size))
            found.append(free := ahead[~self._is_spared[ahead] & (self._used_in[ahead] < self._turn)][:count])
            count -= len(free)
            end = ahead[-1] + 1 if count else free[-1] + 1
            self._is_spared[self._hand : end], self._hand = False, end % size
            self._use(free)
        return np.concatenate(found)

    def _evict(self, slots: np.ndarray) -> None:
        self.write_back(slots)
        rows, self._row_of_slot[slots] = self._row_of_slot[slots], -1
        self.slot_of_row[rows[rows >= 0]] = -1

    def _read(self, members: list[Values], slots: np.ndarray) -> None:
        for start in range(0, len(slots), _CHUNK):
            chunk = slots[start : start + _CHUNK]
            rows, there = (
                torch.from_numpy(self._row_of_slot[chunk]),
                send(torch.from_numpy(chunk), self.device),
            )
            for values in members:
                assert values.cached is not None
                fetched = at_rows(values.host, rows).index_select(0, rows)
                values.cached.index_copy_(0, there, send(fetched, self.device))
