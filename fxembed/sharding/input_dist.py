"""The asking side of an exchange: which ids go to which rank, and how the answers make up a result.

A pooled lookup sends its bags and gets their sums. An unpooled one, or one whose per-sample weights are
learned, sends each distinct id once and gets its row. Either way one matrix comes back, and the call's
outputs are then an ordinary batched lookup in those matrices and in the replicated tables.
"""

import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import NO_PADDING, Bags, Inputs, Pooling
from ..kernels.reference import divisors
from ..ops.autograd import pool_rows
from ..ops.lookup import Packed
from ..ops.spec import Lookup, LookupPlan
from ..tables.table import store_of
from ..tables.weight import is_wrapped
from .splitting import Cut, Distinct, DistinctIds, SplitBags
from .store import ShardedStore


class Role(enum.IntEnum):
    """What a request wants. See `raw_ids.py`."""

    ROWS = 0
    MISSES = 1  # how much of each bag of the request before has no row
    FALLBACK = 2


class ShardRequest(NamedTuple):
    """What one rank asks of another's part of a table. Its offsets, ids and weights follow in that order."""

    table: int  # `ShardedStore.number`
    pooling: int
    padding: int  # counted, as the ids are, from the part's first row
    bags: int
    ids: int
    offsets: int  # 0 where each id is a bag
    weights: int  # 0, or as many as ids. With no offsets, they say how often each id occurs
    trained: int
    width: int
    # Ids that are mapped go to every rank. One that holds no rows has a width of 0, and only counts them.
    answered: int = True
    counted: int = False
    role: int = Role.ROWS

    @property
    def size(self) -> int:
        """Of its rows or their gradients in a message, where each part starts on a cache line."""
        return -(-self.bags * self.width // 16) * 16


@dataclass
class _Fetch:
    """One matrix that comes back, and the call's lookups that read it."""

    store: ShardedStore
    pooled: bool
    trained: bool
    features: list[int] = field(default_factory=list)
    # Where whole bags are sent: for each rank that gets them, the request but for its counts of ids.
    requests: list[tuple[int, ShardRequest]] = field(default_factory=list)


class _Routes:
    """What a call's `InputDist`s have in common, for as long as its plan holds."""

    def __init__(self, packed: Packed, lookups: Sequence[Lookup]) -> None:
        _, bags, tables, inputs, repeats = packed
        fetches: dict[object, _Fetch] = {}
        for index, (lookup, weights) in enumerate(zip(lookups, inputs.weights)):
            if is_wrapped(weight := tables[lookup.table]):
                learned = weights is not None and weights.requires_grad
                pooled = (lookup.pooling != Pooling.NONE or lookup.summed) and not learned
                key = repeats[index] if pooled else (lookup.table, bags.layout.features[index].padding)
                if key not in fetches:
                    store: Any = weakref.proxy(store_of(weight))  # a graph must not keep a table alive
                    fetches[key] = _Fetch(store, pooled, weight.requires_grad and torch.is_grad_enabled())
                fetches[key].features.append(index)
        self.fetches = list(fetches.values())
        self.own = [at for at, table in enumerate(tables) if not is_wrapped(table)]
        self.by_row = [at for at, fetch in enumerate(self.fetches) if not fetch.pooled]
        self.split = [at for at, fetch in enumerate(self.fetches) if fetch.pooled and fetch.store.splits_ids]
        self.whole = [at for at, fetch in enumerate(self.fetches) if fetch.pooled and at not in self.split]
        self.row_cuts = [_cut(self.fetches[at], self.fetches[at].features) for at in self.by_row]
        self.bag_cuts = [_cut(self.fetches[at], self.fetches[at].features[:1]) for at in self.split]
        mapped = (
            index
            for at in self.by_row
            if self.fetches[at].store.maps_ids
            for index in self.fetches[at].features
        )
        self.counted = {index for index in mapped if repeats[index] == index}
        self.offset_counts = [f.bags + 1 for f in bags.layout.features]
        # If only sums come back: the lookup that puts them in place; and its ids, if it reads nothing else.
        self.plan: LookupPlan | None = None
        self.bags: Bags | None = None


class InputDist:
    """One batch of a call that has sharded tables, split by rank and ready to send."""

    def __init__(self, packed: Packed, lookups: Sequence[Lookup]) -> None:
        call, bags, tables, *_ = packed
        self.weights: list[Any] = list(filter(is_wrapped, tables))
        key = "routes", torch.is_grad_enabled(), *[weight.store.number for weight in self.weights]
        if (routes := bags.layout.cache.get(key)) is None:
            routes = bags.layout.cache[key] = _Routes(packed, lookups)
        self._fetches, self._own = routes.fetches, routes.own
        self._asked: list[tuple[int, ShardRequest, list[Tensor], int]] = []  # rank, request, data, fetch
        self._divisors: list[Any] = [None] * len(self._fetches)  # of means, each taken once, of the whole bag
        self.group, self.dtype = self.weights[0].store.group, bags.layout.dtype

        self._before_splitting(bags)
        split = SplitBags(bags, routes.bag_cuts) if routes.split else None
        distinct = DistinctIds(bags, routes.row_cuts, routes.counted) if routes.by_row else None
        sizes = (
            torch.cat([each.sizes for each in (split, distinct) if each]).tolist()
            if split or distinct
            else []
        )
        call.backend.check()  # a bad id must reach no other rank
        if routes.whole:
            counts = np.diff(bags.id_starts).tolist()
            all_ids, all_offsets = (
                bags.ids.split_with_sizes(counts),
                bags.offsets.split_with_sizes(routes.offset_counts),
            )
            for at in routes.whole:
                index = self._fetches[at].features[0]
                self._ask_for_sums(at, bags, all_ids[index], all_offsets[index])
        if split:
            shares, sizes = split.shares(sizes[: len(split.sizes)]), sizes[len(split.sizes) :]
            for at in routes.split:
                like = self._for_sums(at, bags)
                for rank, share in zip(self._fetches[at].store.placement.ranks, shares):
                    self._ask(at, rank, like, *share)
        self._plan, self._bags = routes.plan, routes.bags
        self._weights: Sequence[Tensor | None] = ()
        if self._bags is None:
            self._prepare_finish(routes, packed, distinct.results(sizes) if distinct else [])

        self._before_sending()
        self._asked.sort(key=operator.itemgetter(0))
        self.parts: list[list[ShardRequest]] = [[] for _ in range(self.group.size)]
        for rank, part, _, _ in self._asked:
            self.parts[rank].append(part)
        self.message = torch.cat([t for _, _, data, _ in self._asked for t in data]).to(self.group.id_dtype)

    def finish(self, blocks: Sequence[Tensor], tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """The call's outputs, given the answer to each part."""
        answers: list[list[Tensor]] = [[] for _ in self._fetches]
        for (_, part, _, at), block in zip(self._asked, blocks):
            if part.width and not part.role:
                answers[at].append(block)
        matrices = [*(tables[at] for at in self._own), *map(_combine, self._fetches, answers, self._divisors)]
        assert self._plan is not None and self._bags is not None
        return pool_rows(self._plan, self._bags, matrices, self._weights)

    def tensors(self) -> list[Any]:
        """Those that it has made and still reads, or None."""
        assert self._bags is not None
        return [
            self.message,
            self._bags.ids,
            self._bags.offsets,
            self._bags.weights,
            *self._divisors,
            *self._weights,
        ]

    def _before_splitting(self, bags: Bags) -> None:
        """It may change their ids."""

    def _before_sending(self) -> None:
        """It may change what is asked."""

    def _prepare_finish(self, routes: _Routes, packed: Packed, rows: list[Distinct]) -> None:
        """What it looks up starts as the call itself."""
        call, bags, _, inputs, _ = packed
        self._features = list(bags.layout.features)
        self._inputs = Inputs(list(inputs.ids), list(inputs.offsets), list(inputs.weights))
        counting = functools.cache(functools.partial(torch.arange, device=bags.layout.device))
        for at, fetch in enumerate(self._fetches):
            for index in fetch.features if fetch.pooled else ():
                count = self._features[index].bags
                self._read(index, at, counting(count), pooling=Pooling.NONE, padding=NO_PADDING, rows=count)
                self._inputs.offsets[index] = self._inputs.weights[index] = None  # type: ignore[index]
        for at, its_rows in zip(routes.by_row, rows):
            self._ask_for_rows(at, its_rows)
        self._plan = routes.plan or self._plan_finish(call)
        self._bags, self._weights = call.backend.pack(self._plan.layout, self._inputs), self._inputs.weights
        if not routes.by_row:
            routes.plan, routes.bags = self._plan, None if self._own else self._bags

    def _ask(
        self,
        at: int,
        rank: int,
        like: ShardRequest,
        offsets: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
    ) -> None:
        store = self._fetches[at].store
        rows, columns = store.placement.block(rank)
        padding = store.padding_row(like.padding)
        count, ends = ids.shape[0], 0 if offsets is None else offsets.shape[0]
        part = ShardRequest(
            *like[:2],
            padding - rows.start if padding in rows else NO_PADDING,
            ends - 1 if ends else count,
            count,
            ends,
            0 if weights is None else count,
            like.trained and bool(rows),
            len(columns) if rows else 0,
            rank == self.group.rank if store.placement.kind == "replicated" else bool(rows),
            like.trained and store.maps_ids,
        )
        self._asked.append((rank, part, _data(offsets, ids, weights), at))

    def _for_sums(self, at: int, bags: Bags) -> ShardRequest:
        """What all its requests have in common. It notes a mean's divisors."""
        feature = bags.layout.features[index := self._fetches[at].features[0]]
        if feature.pooling == Pooling.MEAN:
            self._divisors[at] = divisors(bags, index)
        return _like(self._fetches[at], min(feature.pooling, Pooling.SUM), feature.padding)

    def _ask_for_sums(self, at: int, bags: Bags, ids: Tensor, offsets: Tensor) -> None:
        """Of whole bags."""
        fetch, like = self._fetches[at], self._for_sums(at, bags)
        weights = bags.of(index)[2] if bags.weighted[index := fetch.features[0]] else None
        if fetch.requests:
            data, count = _data(offsets, ids, weights), ids.numel()
            for rank, part in fetch.requests:
                counted = part._replace(ids=count, weights=0 if weights is None else count)
                self._asked.append((rank, counted, data, at))
            return
        for rank in fetch.store.destinations:
            self._ask(at, rank, like, offsets, ids, weights)
        fetch.requests = [asked[:2] for asked in self._asked[-len(fetch.store.destinations) :]]

    def _ask_for_rows(self, at: int, distinct: Distinct) -> None:
        fetch = self._fetches[at]
        like = _like(fetch, Pooling.NONE, self._features[fetch.features[0]].padding)
        for rank, (_, ids, times) in zip(fetch.store.destinations, itertools.cycle(distinct.shares)):
            self._ask(at, rank, like, None, ids, times if fetch.store.maps_ids else None)
        rows = sum(ids.shape[0] for _, ids, _ in distinct.shares)
        for index, places in zip(fetch.features, distinct.places):
            self._read(index, at, places, padding=distinct.padding, rows=rows)

    def _read(self, index: int, at: int, ids: Tensor, **changes: int) -> None:
        """Have a lookup read a fetched matrix."""
        self._features[index] = self._features[index]._replace(table=-1 - at, **changes)  # type: ignore[arg-type]
        like = self._inputs.ids[index]
        self._inputs.ids[index] = ids if self._fetches[at].pooled else ids.view(like.shape)  # type: ignore[index]

    def _plan_finish(self, call: LookupPlan) -> LookupPlan:
        own = {table: at for at, table in enumerate(self._own)}
        features = tuple(
            f._replace(table=own[f.table] if f.table >= 0 else len(own) - 1 - f.table) for f in self._features
        )
        sources = [*own, *(call.layout.features[fetch.features[0]].table for fetch in self._fetches)]
        names = tuple(call.layout.names[at] for at in sources)
        return replace(
            call,
            layout=replace(call.layout, names=names, features=features, has_one_form=False, cache={}),
            weighted=[at for at, weights in enumerate(self._inputs.weights) if weights is not None],
            statuses=[call.statuses[at] for at in sources],
            shapes=[call.shapes[at] for at in own],
            fetched=[fetch.pooled for fetch in self._fetches],
        )


def _data(offsets: Tensor | None, ids: Tensor, weights: Tensor | None) -> list[Tensor]:
    if offsets is None:
        return [ids] if weights is None else [ids, weights]
    return [offsets, ids] if weights is None else [offsets, ids, weights.view(torch.int32)]


def _cut(fetch: _Fetch, features: list[int]) -> Cut:
    store = fetch.store
    count = store.placement.shape[0] if store.takes_any_id else store.shape[0]
    return Cut(features, store.placement.cuts[:-1] if store.splits_ids else (0,), count)


def _like(fetch: _Fetch, pooling: int, padding: int) -> ShardRequest:
    return ShardRequest(fetch.store.number, pooling, padding, 0, 0, 0, 0, fetch.trained, 0)


def _combine(fetch: _Fetch, blocks: list[Tensor], divisor: Tensor | None) -> Tensor:
    if len(blocks) == 1 and divisor is None:
        return blocks[0]
    if len(blocks) == 1:
        matrix = blocks[0]
    elif fetch.store.placement.kind == "column_wise":
        matrix = torch.cat(blocks, 1)
    elif fetch.pooled or not fetch.store.splits_ids:
        matrix = functools.reduce(torch.add, (block.float() for block in blocks))
    else:
        matrix = torch.cat(blocks)
    return (matrix if divisor is None else matrix.float() / divisor).to(blocks[0].dtype)
