"""Optimizer state that is sharded or pruned as its table is."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tables.weight import is_wrapped, local_of, shard_like
from .rules import Group, counts_on_device, first_value


def fit_state(optimizer: Optimizer) -> None:
    """Fit state that was made before `transform`, or loaded whole, to the parameters as they are now."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            _fit(optimizer, group, p)


def _fit(optimizer: Optimizer, group: Group, p: Tensor) -> None:
    for key, value in optimizer.state.get(p, {}).items():
        if not isinstance(value, Tensor):
            continue
        if local_of(value).is_meta and not p.is_meta:  # as Adagrad's
            start = first_value(group, key) if value.dim() else 0
            device = "cpu" if key == "step" and not counts_on_device(group) else p.device
            like = p.detach() if value.dim() else torch.empty((), dtype=value.dtype, device=device)
            optimizer.state[p][key] = torch.full_like(like, start)
        elif is_wrapped(p) and not is_wrapped(value):
            optimizer.state[p][key] = shard_like(p, value)


def first_values(optimizer: Optimizer, weight: Tensor) -> list[tuple[Tensor, float]]:
    """Each local tensor of a wrapped weight's state, with the value that a row of it starts from."""
    group = next((g for g in optimizer.param_groups if id(weight) in map(id, g["params"])), {})
    _fit(optimizer, group, weight)  # it may have been loaded since its last step
    state = optimizer.state.get(weight, {})
    return [(value.local, first_value(group, key)) for key, value in state.items() if is_wrapped(value)]
