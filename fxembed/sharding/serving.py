"""The holding side of an exchange: looking up what the ranks ask for, and taking in the gradients."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import kernels, step
from ..gradient import Held, RowGradient
from ..kernels.interface import Backend, BagGradients, Bags, Feature, Inputs, Layout, Piece, Pooling
from ..tables import register
from .ranks import Ranks
from .routing import Part
from .tensor import Sharded


class Served:
    """The parts that all ranks asked of this one, in the order of the ranks, and the data of those parts."""

    def __init__(self, ranks: Ranks, parts: Sequence[Part], message: Tensor) -> None:
        self._parts = parts
        data = iter(
            message.split([size for part in parts for size in (part.offsets, part.ids, part.weights)] or 1)
        )
        # The ranks may be at different lookups, so even the dtype can change from one to the next.
        self._calls: list[tuple[Backend, Bags, list[Sharded]]] = []
        for _, pairs in itertools.groupby(
            ((ranks.weights[p.table], p) for p in parts), lambda pair: pair[0].dtype
        ):
            weights, features, inputs, column = [], [], [], 0
            for at, (weight, part) in enumerate(pairs):
                offsets, ids, scales = next(data), next(data), next(data)
                scales = scales.int().view(torch.float32).to(weight.dtype) if part.weights else None
                inputs.append((ids, offsets if part.offsets else None, scales))
                (rows, width), pooling = weight.local.shape, Pooling(part.pooling)
                features.append(
                    Feature(at, rows, width, pooling, part.padding, part.bags, 0, column, part.bags or 1)
                )
                weights.append(weight)
                column += part.size
            names = tuple(weight.table.name for weight in weights)
            layout = Layout(names, tuple(features), ((column,),), ((1, column),), weight.device, weight.dtype)
            backend = _backend(weight)
            self._calls.append((backend, backend.pack(layout, Inputs(*zip(*inputs))), weights))

    def look_up(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The answers to all parts, end to end."""
        answers = [
            backend.lookup(bags, [weight.local for weight in weights])[0].to(dtype)
            for backend, bags, weights in self._calls
        ]
        return (
            answers[0]
            if len(answers) == 1
            else torch.cat([torch.empty(0, dtype=dtype, device=device), *answers])
        )

    def pieces(self, values: Tensor, present: Iterable[int]) -> dict[int, list[Piece]]:
        """By table, given the trained parts' gradients end to end, and whether each part really has one."""
        pieces, flagged, start = defaultdict(list), zip(self._parts, present), 0
        for _, bags, _ in self._calls:
            parts = list(itertools.islice(flagged, len(bags.layout.features)))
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
    held = Held(record, _backend(weight), local.shape, local.dtype, local.device, False, pieces)
    Sharded.writes[0] += 1
    if not isinstance(present := weight.grad, Sharded):
        gradient = Sharded(RowGradient.of(held), weight.table, True)
        weight.grad = gradient if present is None else gradient.add_(present)
        return
    if type(present.local) is RowGradient:
        present.local.held.pieces += pieces
    if type(present.local) is not RowGradient or present.local.held.formed is not None:
        present.is_gradient = True
        present.local.add_(
            held.form("it had a full gradient already, kept by `zero_grad(set_to_none=False)`")
        )


def _backend(weight: Sharded) -> Backend:
    return kernels.choose(weight.table.kernel, weight.device, weight.dtype).backend
