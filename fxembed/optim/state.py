"""Optimizer state that is sharded or pruned as its table is."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tables.weight import TableWeight, cut


def fit_state(optimizer: Optimizer) -> None:
    """Fit state that was made before `transform`, or loaded whole, to the parameters as they are now."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            for key, value in optimizer.state.get(p, {}).items():
                if not isinstance(value, Tensor) or type(value) is TableWeight:
                    continue
                if value.is_meta and not p.is_meta:  # as Adagrad's, which is made in its `__init__`
                    start = group.get("initial_accumulator_value", 0) if value.dim() else 0
                    like = p.detach() if value.dim() else torch.empty((), dtype=value.dtype, device=p.device)
                    optimizer.state[p][key] = torch.full_like(like, start)
                elif type(p) is TableWeight and value.dim() and value.shape in shapes_of(p, value.dim()):
                    optimizer.state[p][key] = cut(value, p.table)


def shapes_of(weight: Tensor, dims: int) -> list[tuple[int, ...]]:
    """The shapes that a whole matrix or vector of its state may have. A pruned table's is saved by row."""
    shapes = (
        [weight.shape, weight.table.placement.shape] if isinstance(weight, TableWeight) else [weight.shape]
    )
    return [tuple(shape[:dims]) for shape in shapes]
