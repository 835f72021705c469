"""The holding side of an exchange: looking up what the ranks ask for, and taking in the gradients."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels, step
from ..gradient import Held, add_to_wrapper
from ..kernels.interface import Backend, BagGradients, Bags, Feature, Inputs, Layout, Piece, Pooling
from ..pruning.pruner import Ids
from ..tables import register
from .ranks import Ranks
from .routing import Part
from .tensor import Sharded


@dataclass
class _Asked:
    part: Part
    weight: Sharded
    offsets: Tensor | None
    ids: Tensor
    weights: Tensor | None


class Served:
    """The parts that all ranks asked of this one, in the order of the ranks, and the data of those parts."""

    def __init__(self, ranks: Ranks, parts: Sequence[Part], message: Tensor) -> None:
        sizes = [size for part in parts for size in (part.offsets, part.ids, part.weights)]
        data = iter(message.split(sizes or 1))
        self._asked = [
            _Asked(
                part,
                ranks.weights[part.table],
                offsets if part.offsets else None,
                ids,
                weights if part.weights else None,
            )
            for part, offsets, ids, weights in zip(parts, data, data, data)
        ]
        self._parts, self._calls = parts, list[tuple[Bags, list[Part]]]()

    def map_ids(self, wanted: Iterable[bool]) -> None:
        """Put rows in place of pruned tables' ids. A part that is no longer `wanted` is not counted."""
        batches: dict[int, list[tuple[_Asked, Ids]]] = defaultdict(list)
        for asked, is_wanted in zip(self._asked, wanted):
            if asked.weight.table.pruned:
                times = None
                if asked.offsets is None:
                    times, asked.weights = asked.weights, None
                batches[asked.part.table].append(
                    (asked, Ids(asked.ids, is_wanted and bool(asked.part.counted), times))
                )
        for batch in batches.values():
            weight = batch[0][0].weight
            assert weight.table.pruned is not None
            for (asked, _), rows in zip(batch, weight.table.pruned.map(weight, [ids for _, ids in batch])):
                asked.ids = rows
                if (
                    asked.part.width
                    and len(held := weight.table.block.rows) < weight.table.placement.shape[0]
                ):
                    _keep_rows(asked, held)

    def look_up(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The answers, end to end."""
        held, self._asked = [asked for asked in self._asked if asked.part.width], []
        # The ranks may be at different lookups, so even the dtype can change from one to the next.
        answers = [
            self._look_up(list(group)).to(dtype)
            for _, group in itertools.groupby(held, lambda a: a.weight.dtype)
        ]
        return (
            answers[0]
            if len(answers) == 1
            else torch.cat([torch.empty(0, dtype=dtype, device=device), *answers])
        )

    def _look_up(self, group: list[_Asked]) -> Tensor:
        answered = sum(asked.part.size * asked.part.answered for asked in group)
        features, inputs, ends = [], [], [answered, 0]  # what goes unanswered is put last
        for at, asked in enumerate(group):
            part, weight = asked.part, asked.weight
            scales = (
                None if asked.weights is None else asked.weights.int().view(torch.float32).to(weight.dtype)
            )
            inputs.append((asked.ids, asked.offsets, scales))
            pooling, column = Pooling(part.pooling), ends[part.answered]
            features.append(
                Feature(
                    at,
                    len(weight.local),
                    part.width,
                    pooling,
                    part.padding,
                    part.bags,
                    0,
                    column,
                    part.bags or 1,
                )
            )
            ends[part.answered] += part.size
        names, backend = tuple(asked.weight.table.name for asked in group), _backend(weight)
        layout = Layout(names, tuple(features), ((ends[0],),), ((1, ends[0]),), weight.device, weight.dtype)
        bags = backend.pack(layout, Inputs(*zip(*inputs)))
        self._calls.append((bags, [asked.part for asked in group]))
        for at, asked in enumerate(group):
            if asked.weight.table.pruned:
                asked.weight.table.pruned.note_use(bags, at)
        return backend.lookup(bags, [asked.weight.local for asked in group])[0][:answered]

    def pieces(self, values: Tensor, present: Iterable[int]) -> dict[int, list[Piece]]:
        """By table, given the trained parts' gradients end to end, and whether each part really has one."""
        pieces, start = defaultdict(list), 0
        flags = (flag for part, flag in zip(self._parts, present) if part.width)
        for bags, its_parts in self._calls:
            parts = list(zip(its_parts, flags))
            if not all(part.trained for part, _ in parts):
                features = (
                    f._replace(width=f.width * p.trained) for f, (p, _) in zip(bags.layout.features, parts)
                )
                bags = replace(bags, layout=replace(bags.layout, features=tuple(features), cache={}))
            end = start + int(bags.layout.value_starts[-1])
            gradients, start = BagGradients(bags, values[start:end]), end
            for index, (part, has_gradient) in enumerate(parts):
                if has_gradient:
                    pieces[part.table].append((gradients, index))
        return pieces


def add_gradient(weight: Sharded, pieces: list[Piece]) -> None:
    """A rank that got no pieces has a gradient too, so that all ranks count the same steps."""
    step.install_hooks()
    local, record = weight.local, register(weight, weight.table.name)
    add_to_wrapper(
        weight, Held(record, _backend(weight), local.shape, local.dtype, local.device, False, pieces)
    )


def _keep_rows(asked: _Asked, held: range) -> None:
    """Drop the rows that other ranks hold."""
    kept = (asked.ids >= held.start) & (asked.ids < held.stop)
    before = F.pad(kept.cumsum(0), (1, 0))
    asked.offsets = before if asked.offsets is None else before[asked.offsets]
    asked.ids, asked.weights = (
        asked.ids[kept] - held.start,
        None if asked.weights is None else asked.weights[kept],
    )


def _backend(weight: Sharded) -> Backend:
    return kernels.choose(weight.table.kernel, weight.device, weight.dtype).backend
