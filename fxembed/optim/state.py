"""Optimizer state that is sharded or pruned as its table is."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tables.weight import is_wrapped, local_of, shard_like, wrap_like
from .rules import Group, counts_on_device, first_value


def fit_state(optimizer: Optimizer) -> None:
    """Fit state that was made before `transform`, or loaded whole, to the parameters as they are now."""
    for group in optimizer.param_groups:
        for p in group["params"]:
            _fit(optimizer, group, p)


def _fit(optimizer: Optimizer, group: Group, p: Any) -> None:
    for key, value in optimizer.state.get(p, {}).items():
        if not isinstance(value, Tensor) or (is_wrapped(p) and _fits(value, p)):
            continue
        if local_of(value).is_meta and not p.is_meta:  # as Adagrad's
            start = first_value(group, key) if value.dim() else 0
            device = "cpu" if key == "step" and not counts_on_device(group) else p.device
            like = p.detach() if value.dim() else torch.empty((), dtype=value.dtype, device=device)
            optimizer.state[p][key] = torch.full_like(like, start)
        elif is_wrapped(p) and value.dim():
            local = p.store.fit(p, value, first_value(group, key))
            optimizer.state[p][key] = shard_like(p, value) if local is None else wrap_like(p, local)


def _fits(state: Any, weight: Any) -> bool:
    return is_wrapped(state) and state.local.shape[0] == weight.local.shape[0] and not state.local.is_meta


def first_values(optimizer: Optimizer, weight: Tensor) -> list[tuple[Tensor, float]]:
    """Each local tensor of a wrapped weight's state, with the value that a row of it starts from."""
    _fit(optimizer, _group_of(optimizer, weight), weight)  # it may have been loaded since its last step
    return [(tensor.local, start) for tensor, start in wrapped_state(optimizer, weight)]


def wrapped_state(optimizer: Optimizer, weight: Tensor) -> list[tuple[Any, float]]:
    """The same with the wrappers, and without what has yet to be fitted."""
    group, state = _group_of(optimizer, weight), optimizer.state.get(weight, {})
    return [(value, first_value(group, key)) for key, value in state.items() if is_wrapped(value)]


def _group_of(optimizer: Optimizer, weight: Tensor) -> Group:
    return next((group for group in optimizer.param_groups if id(weight) in map(id, group["params"])), {})
