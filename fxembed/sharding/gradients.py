"""How a sharded or pruned weight gets its `.grad`."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import torch_internals
from ..gradient import RowGradient, is_lazy
from ..held import Held
from .tensor import Sharded


def add_to_wrapper(weight: Sharded, held: Held) -> None:
    """Add a gradient of its rows to a sharded or pruned weight's `.grad`."""
    Sharded.writes[0] += 1
    if weight.table.pruned:
        weight.table.pruned.awaits_backward = False
    if not isinstance(present := weight.grad, Sharded):
        gradient = Sharded(RowGradient.of(held), weight.table, True)
        weight.grad = gradient if present is None else gradient.add_(present)
        return
    if isinstance(present.local, RowGradient):
        present.local.held.pieces += held.pieces
    if not is_lazy(present.local):
        present.is_gradient = True
        present.local.add_(
            held.form("it had a full gradient already, kept by `zero_grad(set_to_none=False)`")
        )


def require_plain_backward(weights: Iterable[Tensor]) -> None:
    plain = torch_internals.backward_fills_every_grad() and not torch.is_grad_enabled()
    for weight in weights:
        if isinstance(weight, Sharded) and (not plain or torch_internals.is_watched(weight)):
            name = weight.table.name
            what, remedy = "sharded", f"Plan with `sharding={{{name!r}: 'replicated'}}`"
            if weight.table.pruned:
                what, remedy = "pruned", "Leave it out of `prune=`"
            raise RuntimeError(
                f"Table {name!r} is {what}, so only a plain `backward()` gives it a gradient: gradient "
                f"hooks, `autograd.grad`, `inputs=` and `create_graph` cannot have it. {remedy}."
            )
