"""Optimizer state that is sharded or pruned as its table is."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tables.weight import is_wrapped, local_of, shard_like
from .rules import first_value


def fit_state(optimizer: Optimizer) -> None:
    """Fit state that was made before `transform`, or loaded whole, to the parameters as they are now."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            for key, value in optimizer.state.get(p, {}).items():
                if not isinstance(value, Tensor):
                    continue
                if local_of(value).is_meta and not p.is_meta:  # as Adagrad's
                    start = first_value(group, key) if value.dim() else 0
                    like = p.detach() if value.dim() else torch.empty((), dtype=value.dtype, device=p.device)
                    optimizer.state[p][key] = torch.full_like(like, start)
                elif is_wrapped(p) and not is_wrapped(value):
                    optimizer.state[p][key] = shard_like(p, value)


def reset_rows(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    """Put the state of these local rows back to its first values."""
    fit_state(optimizer)  # it may have been loaded since its last step
    for key, value in optimizer.state.get(weight, {}).items():
        if is_wrapped(value):
            group = next(g for g in optimizer.param_groups if any(p is weight for p in g["params"]))
            value.local.index_fill_(0, rows, first_value(group, key))
