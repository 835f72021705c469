"""The holding side of an exchange: looking up what the ranks ask for, and taking in the gradients."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..kernels.id_map import Ids
from ..kernels.interface import Backend, BagGradients, Bags, Feature, Inputs, Layout, Piece, Pooling
from ..ops.resolve import prefetch_rows, resolve
from ..optim.hooks import install_hooks
from ..optim.lagging import read_rows
from ..tables.accumulation import add_to_wrapper
from ..tables.lazy_gradient import LazyGradient
from ..tables.memory import ON_DEVICE
from ..tables.weight import TableWeight
from .input_dist import Role, ShardRequest
from .splitting import within

_ONE = 0x3F800000  # as a float32's bits


@dataclass
class _Received:
    rank: int
    place: int  # among that rank's parts
    part: ShardRequest
    weight: TableWeight
    offsets: Tensor | None
    ids: Tensor
    weights: Tensor | None  # the bits of float32s

    def table(self) -> Tensor:
        local = self.weight.local
        return _indicator(local.dtype, local.device) if self.part.role == Role.MISSES else local


class _Call(NamedTuple):
    bags: Bags
    parts: list[tuple[int, int, ShardRequest]]  # for each feature: who asked, at which place, and what


class LocalLookups:
    """What each rank asked of this one. Its own parts are kept apart, since their rows need not travel."""

    def __init__(
        self, own_rank: int, tables: Any, given: Sequence[Sequence[ShardRequest]], message: Tensor
    ) -> None:
        sizes = [size for parts in given for part in parts for size in (part.offsets, part.ids, part.weights)]
        data = iter(message.split_with_sizes(sizes) if sizes else ())
        self._rank, self._asked = own_rank, list[_Received]()
        for rank, parts in enumerate(given):
            for place, (part, offsets, ids, weights) in enumerate(zip(parts, data, data, data)):
                inputs = offsets if part.offsets else None, ids, weights if part.weights else None
                self._asked.append(_Received(rank, place, part, tables[part.table], *inputs))
        self._calls: dict[bool, list[_Call]] = {False: [], True: []}  # by whether they are its own

    def map_ids(self, wanted: Sequence[bool]) -> None:
        """Put rows in place of the ids that are mapped. A rank's are counted only if still `wanted`."""
        mapped, batch = (
            [asked for asked in self._asked if asked.weight.store.maps_ids and not asked.part.role],
            [],
        )
        for asked in mapped:
            times, asked.ids = None, asked.ids.long()
            if asked.offsets is None and asked.weights is not None:
                times, asked.weights = asked.weights.long(), None
            counted = wanted[asked.rank] and bool(asked.part.counted)
            batch.append((asked.weight, Ids(asked.ids, counted, times)))
        resolve(batch)
        for before, asked in itertools.pairwise(self._asked):
            if asked.part.role == Role.MISSES:
                has_row = before.ids != 0
                asked.offsets, asked.ids, asked.weights = before.offsets, (~has_row).long(), before.weights
                before.weights = has_row * (_ONE if before.weights is None else before.weights)
        pruned = (asked for asked in mapped if asked.part.width and not asked.weight.store.takes_any_id)
        split = [asked for asked in pruned if len(_rows(asked)) < asked.weight.store.placement.shape[0]]
        if split:  # drop the rows that other ranks hold
            shares = within([(a.offsets, a.ids, a.weights) for a in split], list(map(_rows, split)))
            for asked, share in zip(split, shares):
                asked.offsets, asked.ids, asked.weights = share

    def look_up(self, own: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The answers to this rank's own parts, or to all others', end to end."""
        chosen = [asked for asked in self._asked if asked.part.width and (asked.rank == self._rank) == own]
        self._asked = [asked for asked in self._asked if (asked.rank == self._rank) != own]
        # The ranks may be at different lookups, so even the dtype can change from one to the next.
        groups = itertools.groupby(chosen, lambda asked: asked.weight.local.dtype)
        answers = [self._look_up(list(group), self._calls[own]).to(dtype) for _, group in groups]
        if len(answers) == 1:
            return answers[0]
        return torch.cat([torch.empty(0, dtype=dtype, device=device), *answers])

    def _look_up(self, group: list[_Received], calls: list[_Call]) -> Tensor:
        inputs, forms = [], []
        for asked in group:
            part, local, scales = asked.part, asked.table(), asked.weights
            scales = None if scales is None else scales.int().view(torch.float32).to(local.dtype)
            inputs.append((asked.ids, offsets := asked.offsets, scales))
            form = asked.ids.dtype, None if offsets is None else offsets.dtype, scales is None
            forms.append((asked.weight.table.name, local.shape[0], part._replace(ids=0, weights=0), form))
        (layout, answered), backend = (
            _lay_out(tuple(forms), local.device, local.dtype),
            _backend(asked.weight),
        )
        bags = backend.pack(layout, Inputs(*zip(*inputs)))
        calls.append(_Call(bags, [(asked.rank, asked.place, asked.part) for asked in group]))
        for at, asked in enumerate(group):
            (store := asked.weight.store).pin(bags, at)
            if store.memory is not ON_DEVICE and not asked.part.role:
                store.memory.prefetch(asked.weight.local, bags.of(at)[0], False)
        return read_rows(backend.lookup, backend, bags, [asked.table() for asked in group])[0][:answered]

    def prefetch(self) -> None:
        """The rows of offloaded tables, a batch early."""
        for asked in self._asked:
            if asked.weight.store.memory is not ON_DEVICE and asked.part.width and not asked.part.role:
                prefetch_rows(asked.weight, asked.ids)

    def pieces(self, own: Tensor, others: Tensor, present: Sequence[Sequence[int]]) -> dict[int, list[Piece]]:
        """By table, given the trained parts' gradients end to end, and whether each part really has one."""
        found = []
        for values, calls in ((own, self._calls[True]), (others, self._calls[False])):
            for bags, parts in calls:
                gradients = _take_gradients(bags, [part for _, _, part in parts], values)
                values = values[len(gradients.values) :]
                for index, (rank, place, part) in enumerate(parts):
                    if present[rank][place]:
                        found.append((rank, part.table, (gradients, index)))
        pieces = defaultdict(list)
        for _, table, piece in sorted(found, key=lambda each: each[0]):  # so that replicas add up alike
            pieces[table].append(piece)
        return pieces


@functools.lru_cache(64)
def _lay_out(forms: Sequence[Any], device: torch.device, dtype: torch.dtype) -> tuple[Layout, int]:
    """From each table's name and rows, its request, and the dtypes of that. Also: the size of the answers."""
    answered = sum(part.size * part.answered for _, _, part, _ in forms)
    features, ends = [], [answered, 0]  # what goes unanswered is put last
    for at, (_, rows, part, _) in enumerate(forms):
        place = 0, ends[part.answered], part.bags or 1
        features.append(Feature(at, rows, part.width, Pooling(part.pooling), part.padding, part.bags, *place))
        ends[part.answered] += part.size
    names, is_lasting = tuple(form[0] for form in forms), all(form[2].offsets for form in forms)
    return Layout(names, tuple(features), ((ends[0],),), ((1, ends[0]),), device, dtype, is_lasting), answered


def _take_gradients(bags: Bags, parts: list[ShardRequest], values: Tensor) -> BagGradients:
    """From the start of `values`, where a part that is not trained takes no room."""
    if not all(part.trained for part in parts):
        features = (f._replace(width=f.width * part.trained) for f, part in zip(bags.layout.features, parts))
        bags = replace(bags, layout=replace(bags.layout, features=tuple(features), cache={}))
    return BagGradients(bags, values[: int(bags.layout.value_starts[-1])])


def add_gradient(weight: TableWeight, pieces: list[Piece]) -> None:
    """A rank that got no pieces has a gradient too, so that all ranks count the same steps."""
    install_hooks()
    local, status = weight.local, weight.table.status
    lazy = LazyGradient(status, _backend(weight), local.shape, local.dtype, local.device, False, pieces)
    add_to_wrapper(weight, lazy)


def _indicator(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table in which each row is its number."""
    return torch.arange(2, device=device).to(dtype)[:, None]


def _rows(asked: _Received) -> range:
    return asked.weight.store.block.rows


def _backend(weight: TableWeight) -> Backend:
    return _choose(weight.table.kernel, weight.local.device, weight.local.dtype).backend


_choose = functools.cache(kernels.choose)
