"""Which raw id has which of one rank's rows, and how that changes. docs/dynamic.md states the rule.

As in pruning, an id's entry is its row, or else its count, which here is negated. All that is decided is
decided for each hash partition by itself, so it does not matter which others the rank has.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.hash_map import HashMap
from ...kernels.hashing import partition_of
from ...kernels.id_map import MOST_COUNT, UNIT
from ..pruned.options import Prune
from .options import MOST_ROWS, Dynamic, partitions_for

FEWEST_WAITING = 2**16  # ids without a row whose counts are kept; or a quarter of the rows, if that is more
INTERVAL = 2  # a full partition's misses, for each of its rows, from one reassignment to the next
_CHUNK = 1 << 20  # ids

Reserve = Callable[[int], None]  # makes sure that the table has so many rows, or raises


class Given(NamedTuple):
    """Rows that have gone to other ids."""

    rows: np.ndarray
    ids: np.ndarray


class IdRows:
    """Of the `holder`th among so many `holders`. Row 0 is the fallback, and row 1 that of any `padding`."""

    def __init__(self, options: Dynamic, padding: int | None, holder: int | None, holders: int) -> None:
        self.options, self.padding = options, padding
        self.size = self.reserved = 1 + (padding is not None)  # the rows in use
        partitions = partitions_for(options)
        ends = (0, 0) if holder is None else (-(-at * partitions // holders) for at in (holder, holder + 1))
        self.map = HashMap(owned := range(*ends), partitions)
        self.held, self.missed = np.zeros((2, len(self.map.sizes)), np.int64)  # by partition
        # Each partition's share of the cap is just what the lowest ids need.
        usable = (options.rows or MOST_ROWS) - 1 - (padding is not None)
        is_capped, whole = options.rows is not None, usable // partitions
        extra = partition_of(np.arange(whole * partitions, usable), partitions)
        self.room = (whole + np.bincount(extra, minlength=partitions))[owned.start :][: len(self.held)]
        self.counts = np.zeros(self.size, np.int32) if is_capped else None  # by row
        self.reassigned = 0
        self.deferred: list[np.ndarray] = []  # ids that are not to get rows for now
        self._lend(np.empty(0, np.int64))

    @property
    def most_rows(self) -> int:
        return self.reserved + int(self.room.sum())

    @property
    def nbytes(self) -> int:
        return (
            self.map.buckets.nbytes + self._lent.nbytes + (0 if self.counts is None else self.counts.nbytes)
        )

    def owns(self, ids: np.ndarray) -> np.ndarray:
        return ((at := self.map.partition_of(ids)) >= 0) & (at < len(self.map.owned)) & (ids != self.padding)

    def has_room_for(self, ids: np.ndarray) -> bool:
        return bool((self.held + self._histogram(ids) <= self.room).all())

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == self.padding, 1, self.map.get(ids).clip(min=0)).astype(np.int64)

    def ids(self) -> np.ndarray:
        """Of each row in use. The fallback's is 0."""
        result = np.full(self.size, self.padding or 0, np.int64)
        for first in range(0, len(self.held), step := max(len(self.held) * _CHUNK // self.size, 1)):
            ids, values = self.map.items(slice(first, first + step))
            result[values[values > 0]] = ids[values > 0]
        result[0] = 0
        return result

    def waiting(self) -> np.ndarray:
        """An id that has no row, and its count, in each line."""
        ids, values = self.map.items(self.map.sizes > self.held)
        return np.stack([ids[values < 0], -values[values < 0]], 1)

    def lowest_ids(self, count: int) -> np.ndarray:
        """Those below `count` that this rank has room for."""
        count = min(count, self.options.rows or count)
        chunks = (np.arange(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))
        ids = np.concatenate([np.arange(0), *(chunk[self.owns(chunk)] for chunk in chunks)])
        return ids if self.counts is None else np.sort(ids[self._fitting(ids, self.room)[0]])

    def fill(self, ids: np.ndarray, counts: np.ndarray, waiting: np.ndarray) -> None:
        """An empty one, with the ids of its rows.

        Those with a count of 0 keep theirs until others need them.
        """
        self.held += self._histogram(ids)
        if (self.held > self.room).any():
            raise ValueError(f"its ids do not fit in rows={self.options.rows}")
        self.map.reserve(self.held + self._histogram(waiting[:, 0]))
        for start in range(0, len(ids), _CHUNK):
            chunk = ids[start : start + _CHUNK]
            self.map.put(chunk, self.size + start + np.arange(len(chunk)))
        self.map.put(waiting[:, 0], -waiting[:, 1])
        self.size += len(ids)
        if self.counts is not None:
            self.counts = np.concatenate([self.counts, counts], dtype=np.int32)
            self._lend(ids[counts == 0])

    def see(self, ids: np.ndarray, times: np.ndarray, reserve: Reserve) -> tuple[np.ndarray, Given]:
        """Count ascending ids that have no row, and give rows to those that are due one.

        Returns each one's.
        """
        self._forget_the_rarest(self._histogram(ids) > 0)
        counts = np.minimum(UNIT * times - self.map.get(ids), MOST_COUNT)
        fresh = due = np.flatnonzero(counts >= UNIT * self.options.admit)
        if self.deferred:
            fresh = due = due[~np.isin(ids[due], np.concatenate(self.deferred))]
        if self.counts is not None:
            fresh, due = (due[each] for each in self._fitting(ids[due], self.room - self.held))
        elif self.size + len(fresh) > MOST_ROWS:
            raise OverflowError(f"A rank can hold at most {MOST_ROWS:,} rows of a dynamic table.")
        reserve(self.size + len(fresh))
        rows = np.zeros(len(ids), np.int64)
        rows[fresh] = self.size + np.arange(len(fresh))
        self.size += len(fresh)
        self.held += self._histogram(ids[fresh])
        if self.counts is not None:
            partitions, freed = self._take_back(self._histogram(ids[due]))
            rows[due[self._fitting(ids[due], np.bincount(partitions, minlength=len(self.held)))[0]]] = freed
            if self.size > len(self.counts):
                self.counts = np.pad(
                    self.counts, (0, min(self.size * 3 // 2, self.most_rows) - len(self.counts))
                )
            self.counts[rows] = counts
            self.missed += self._histogram(ids, times * (rows == 0)) * (self.held == self.room)
        self.map.put(ids, np.where(rows > 0, rows, -counts))
        return rows, Given(rows[rows > 0], ids[rows > 0])

    def reassign(self, patience: int) -> Given | None:
        """In the partitions whose interval has run so many times, give the rows to the most frequent ids."""
        if self.counts is None or not (due := self.missed >= patience * INTERVAL * self.room).any():
            return None
        ids, values = self.map.items(due)
        has_row, partitions = values > 0, np.repeat(np.flatnonzero(due), self.map.sizes[due])
        counts = np.where(has_row, self.counts[values.clip(min=0)], -values)
        is_rival = ~has_row & (counts >= UNIT * self.options.admit)
        order = np.flatnonzero(is_rival | (has_row & (counts < counts[is_rival].max(initial=0))))
        order = order[
            np.lexsort((ids[order], -2 * counts[order].astype(np.int64) - has_row[order], partitions[order]))
        ]
        contested = np.bincount(partitions[order[has_row[order]]], minlength=len(due))
        stays = _places(partitions[order]) < contested[partitions[order]]
        winners, losers = order[stays & ~has_row[order]], order[~stays & has_row[order]]
        values[winners], has_row[winners], has_row[losers] = values[losers], True, False
        counts = np.maximum((counts * Prune.decay).astype(np.int32), has_row & (counts > 0))
        self.counts[values[has_row]] = counts[has_row]
        self.map.put(ids[~has_row], -counts[~has_row])
        self.map.put(ids[winners], values[winners])
        self.missed[due], self.reassigned = 0, self.reassigned + len(winners)
        return Given(values[winners].astype(np.int64), ids[winners])

    def _histogram(self, ids: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.map.partition_of(ids), weights, len(self.held)).astype(np.int64)

    def _fitting(self, ids: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of each partition's first so many, and of the rest. Both go partition by partition."""
        order = np.argsort((partitions := self.map.partition_of(ids)).astype(np.uint8), kind="stable")
        fits = _places(partitions[order]) < room[partitions[order]]
        return order[fits], order[~fits]

    def _forget_the_rarest(self, among: np.ndarray) -> None:
        """Where too many ids wait, keep at most half as many."""
        most = np.maximum(FEWEST_WAITING // self.map.partitions, self.held // 4)
        if (crowded := among & (self.map.sizes - self.held > most)).any():
            buckets, bar = self.map.buckets[crowded], np.full((crowded.sum(), 1, 1), UNIT, np.int64)
            while (more := (buckets["values"] < -bar).sum((1, 2)) > most[crowded] // 2).any():
                bar[more] *= 2
            self.map.put(buckets["ids"][(buckets["values"] < 0) & (buckets["values"] >= -bar)], 0)

    def _lend(self, ids: np.ndarray) -> None:
        self._lent = ids[np.lexsort((ids, self.map.partition_of(ids)))]
        self._lent_left = self._histogram(ids)
        self._lent_start = self._lent_left.cumsum() - self._lent_left

    def _take_back(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Free the rows of each partition's highest unseen ids. Returns their partitions, and them."""
        assert self.counts is not None
        found = [np.empty((2, 0), np.int64)]
        while (taken := np.minimum(wanted, self._lent_left)).any():
            partitions = np.repeat(np.arange(len(taken)), taken)
            self._lent_left -= taken
            ids = self._lent[(self._lent_start + self._lent_left)[partitions] + _places(partitions)]
            is_free = ((rows := self.map.get(ids).clip(min=0)) > 0) & (self.counts[rows] == 0)
            self.map.put(ids[is_free], 0)
            found.append(np.stack([partitions, rows])[:, is_free])
            wanted = wanted - np.bincount(found[-1][0], minlength=len(taken))
        if len(self._lent) and not self._lent_left.any():
            self._lend(np.empty(0, np.int64))
        partitions, rows = np.concatenate(found, 1)
        return partitions, rows[np.argsort(partitions, kind="stable")]


def _places(ascending: np.ndarray) -> np.ndarray:
    """How many equal values come before each."""
    counts = np.bincount(ascending)
    return np.arange(len(ascending)) - (counts.cumsum() - counts)[ascending]
