"""A map from any int64 to an int32 other than 0, in which a lookup mostly reads one cache line.

Each hash partition has buckets of its own. An entry whose bucket is full goes to the next, and is counted in
the `passed` of those before, so that a search knows where to stop.
"""

from array import array
from collections import namedtuple
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numba.extending import register_jitable

from .. import hashing
from ..id_map import MOST_COUNT, UNIT
from .compiling import jit, kernel
from .runtime import COUNT, EXTRA, FAULTS, LINE, RECORDS, address, launch, share, tasks
from .simd import advance, allocate, exchange, fetch_and_add, free, pointer, prefetch, record, zeros

_SLOTS, _AHEAD, _BLOCK = 5, 64, 2048
_FULLEST, _AFTER_GROWTH = 0.8, 0.56
_BUCKET = np.dtype([("ids", np.int64, _SLOTS), ("values", np.int32, _SLOTS), ("passed", np.int32)])
_PASSED = 3 * _SLOTS  # its place in a bucket, as are the values', in words of 4 bytes
_Map = namedtuple("_Map", "buckets each first owned partitions")
_MAP = " ".join(_Map._fields)
_ACCESS = np.dtype([(name, np.int64) for name in f"count ids values sizes {_MAP}".split()])
_LOOKUP = np.dtype([(name, np.int64) for name in f"count ids times counts padding reserved {_MAP}".split()])
_LOOKUP_BYTES = _LOOKUP.itemsize
MISS = np.dtype([(name, np.int64) for name in ("lookup", "place", "id")])

for _function in (hashing.mixed, hashing.partition_of):
    register_jitable(_function)


class HashMap:
    """For the ids of the `owned` among so many `partitions`. No other id is ever found."""

    def __init__(self, owned: range, partitions: int) -> None:
        self.owned, self.partitions = owned, partitions
        self.sizes = np.zeros(max(len(owned), 1), np.int64)
        self._allocate(1)

    def partition_of(self, ids: np.ndarray) -> np.ndarray:
        """Counted from the first that is owned."""
        return hashing.partition_of(ids, self.partitions) - self.owned.start

    def get(self, ids: np.ndarray) -> np.ndarray:
        """0 for an id that is absent."""
        self._run(_get(), ids, values := np.empty(len(ids), np.int32), len(ids) * LINE)
        return values

    def put(self, ids: np.ndarray, values: Any) -> None:
        """They must be owned. A value of 0 removes its id."""
        values = np.ascontiguousarray(np.broadcast_to(values, ids.shape), np.int32)
        if self.sizes.max() + len(ids) > _FULLEST * _SLOTS * self.buckets.shape[1]:
            new = ids[(values != 0) & (self.get(ids) == 0)]
            self.reserve(self.sizes + np.bincount(self.partition_of(new), minlength=len(self.sizes)))
        self._run(_put(), ids, values, 0)

    def reserve(self, sizes: np.ndarray) -> None:
        """Make room for so many entries in each partition."""
        if (most := int(sizes.max())) > _FULLEST * _SLOTS * self.buckets.shape[1]:
            old = self.buckets
            self._allocate(int(most / (_AFTER_GROWTH * _SLOTS)) + 1)
            for buckets in np.array_split(old, min(old.size >> 16, len(old)) + 1):
                self._run(_put(), *_items(buckets), 0)

    def items(self, partitions: Any = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Their ids and values, one partition after another."""
        return _items(self.buckets[partitions])

    def _allocate(self, each: int) -> None:
        size = len(self.sizes) * each * _BUCKET.itemsize
        memory = np.zeros(size + 64, np.uint8)
        self.buckets = memory[-address(memory) % 64 :][:size].view(_BUCKET).reshape(-1, each)
        self.described = address(self.buckets), each, self.owned.start, len(self.sizes), self.partitions
        self.sizes[:] = 0

    def _run(self, compiled: Any, ids: np.ndarray, values: np.ndarray, work: int) -> None:
        ids = np.ascontiguousarray(ids, np.int64)
        words = array("q", (len(ids), *map(address, (ids, values, self.sizes)), *self.described))
        launch(compiled, np.frombuffer(words, _ACCESS), work)


def _items(buckets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    used = buckets["values"] != 0
    return buckets["ids"][used], buckets["values"][used]


def find_rows(lookups: Sequence[Sequence[int]], misses: int) -> int:
    """Put each id's value in its place if that is a row, and else 0. Returns the number of misses.

    They are listed at `misses`, unless that is 0. A lookup is: its number of ids; the addresses of those, of
    how often each occurs and of the rows' counts, the last two or 0; the padding id; 2 if that has row 1, or
    else 1; and its map's `described`.
    """
    records = np.frombuffer(array("q", chain(*lookups, [0])), _LOOKUP, len(lookups))  # and then a lock
    return launch(_find_rows(), records, sum(lookup[0] for lookup in lookups) * LINE, misses)


@jit
def _home(m: Any, id_: int) -> tuple[int, int]:
    """Its partition, and the first of that one's buckets in which it may be."""
    partition = min(max(hashing.partition_of(id_, m.partitions) - m.first, 0), m.owned - 1)
    return partition, (hashing.mixed(id_) >> 32 & 0xFFFFFFFF) * m.each >> 32


@jit
def _bucket(m: Any, partition: int, at: int) -> int:
    return m.buckets + 64 * (partition * m.each + at)


@jit
def _fetch(m: Any, id_: int) -> None:
    partition, at = _home(m, id_)
    prefetch(pointer(_bucket(m, partition, at), np.int32), 1, zeros(1))


@jit
def _value_in(bucket: int, id_: int) -> Any:
    ids, words, value = pointer(bucket, np.int64), pointer(bucket, np.int32), np.int64(0)
    for slot in range(_SLOTS):
        value |= words[2 * _SLOTS + slot] & -np.int64(ids[slot] == id_)
    return value


@jit
def _value(m: Any, id_: int) -> Any:
    (partition, at), value = _home(m, id_), np.int64(0)
    for _ in range(m.each):
        value = _value_in(_bucket(m, partition, at), id_)
        if value or not pointer(_bucket(m, partition, at), np.int32)[_PASSED]:
            break
        at = at + 1 if at + 1 < m.each else 0
    return value


@kernel
def _get() -> Any:
    def body(job: Any) -> None:
        m = record(job[RECORDS], 0, _ACCESS)
        ids, values = pointer(m.ids, np.int64), pointer(m.values, np.int32)
        for _, part, parts in tasks(job):
            first, end = share(m.count, part, parts)
            for at in range(first, end):
                _fetch(m, ids[min(at + _AHEAD, end - 1)])
                values[at] = _value(m, ids[at])

    return body


@kernel
def _find_rows() -> Any:
    """The threads take turns to count."""

    def body(job: Any) -> None:
        scratch = allocate(16 * _BLOCK)
        if not scratch:
            return
        lock = pointer(job[RECORDS] + job[COUNT] * _LOOKUP_BYTES, np.int64)
        homes, left = pointer(scratch, np.int64), pointer(scratch + 8 * _BLOCK, np.int64)
        for _, part, parts in tasks(job):
            for index in range(job[COUNT]):
                m = record(job[RECORDS], index, _LOOKUP)
                ids, (first, end) = pointer(m.ids, np.int64), share(m.count, part, parts)
                for start in range(first, end, _BLOCK):
                    for at in range(_find_at_home(m, start, min(start + _BLOCK, end), homes, left)):
                        id_ = ids[left[at]]
                        row = 1 if (id_ == m.padding) & (m.reserved == 2) else max(_value(m, id_), 0)
                        ids[left[at]] = row
                        if not row and job[EXTRA]:
                            miss = record(job[EXTRA], fetch_and_add(advance(job, FAULTS), 1), MISS)
                            miss.lookup, miss.place, miss.id = index, left[at], id_
                if m.counts:
                    while exchange(lock, 1):
                        pass
                    _count(m, first, end)
                    exchange(lock, 0)
        free(scratch)

    return body


@jit
def _count(m: Any, first: int, end: int) -> None:
    rows, counts, times = pointer(m.ids, np.int64), pointer(m.counts, np.int32), pointer(m.times, np.int64)
    for at in range(first, end):
        prefetch(advance(counts, rows[min(at + _AHEAD, end - 1)]), 1, zeros(1))
        counts[rows[at]] = min(counts[rows[at]] + UNIT * (times[at] if m.times else 1), MOST_COUNT)


@jit
def _find_at_home(m: Any, start: int, stop: int, homes: Any, left: Any) -> int:
    """With no branch, for the ids whose rows are in their first bucket.

    It lists the others, and counts them.
    """
    ids, count, size = pointer(m.ids + 8 * start, np.int64), 0, stop - start
    where = _Map(m.buckets, m.each, m.first, m.owned, m.partitions)  # which no write can then change
    for at in range(size):
        partition, bucket = _home(where, ids[at])
        homes[at] = _bucket(where, partition, bucket)
    for at in range(min(_AHEAD, size)):
        prefetch(pointer(homes[at], np.int32), 1, zeros(1))
    for at in range(size):
        prefetch(pointer(homes[min(at + _AHEAD, size - 1)], np.int32), 1, zeros(1))
        row = _value_in(homes[at], ids[at])
        is_left: Any = np.int64(row <= 0)
        ids[at] = row ^ ((row ^ ids[at]) & -is_left)
        left[count], count = start + at, count + is_left
        prefetch(pointer(homes[at] + 64 * is_left, np.int32), 1, zeros(1))
    return count


@kernel
def _put() -> Any:
    def body(job: Any) -> None:
        m = record(job[RECORDS], 0, _ACCESS)
        ids, values = pointer(m.ids, np.int64), pointer(m.values, np.int32)
        for _ in tasks(job):
            for at in range(m.count):
                _fetch(m, ids[min(at + _AHEAD, m.count - 1)])
                _store(m, ids[at], values[at])

    return body


@jit
def _store(m: Any, id_: int, value: int) -> None:
    (partition, at), old = _home(m, id_), _value(m, id_)
    change = np.int64(value != 0) - np.int64(old != 0)
    pointer(m.sizes, np.int64)[partition] += change
    while old or value:
        ids, words = (
            pointer(_bucket(m, partition, at), np.int64),
            pointer(_bucket(m, partition, at), np.int32),
        )
        for slot in range(_SLOTS):
            if words[2 * _SLOTS + slot] == old and (not old or ids[slot] == id_):
                ids[slot], words[2 * _SLOTS + slot] = id_, value
                return
        words[_PASSED] += change
        at = at + 1 if at + 1 < m.each else 0
