"""Giving a parameter other contents, while all that the user has tied to it stays in force."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..optim.rules import parameters_of
from ..optim.state import fit_state
from ..tables.store import Store
from ..tables.table import store_of
from ..tables.weight import gather, is_wrapped, replace
from ..torch_internals.hooks import hooks_on_accumulator, keeping_hooks
from ..utils.memory import available_memory
from ..utils.traverse import live_objects


def swap_data(tensor: Tensor, value: Tensor) -> None:
    """As `replace`, but it keeps its hooks, its `grad_dtype` and, unless it is wrapped, its class."""
    kind, dtype = type(tensor), tensor.dtype
    grad_dtype = tensor.grad_dtype if tensor.is_leaf else dtype
    with keeping_hooks(tensor):
        replace(tensor, value)
        if issubclass(kind, nn.Parameter) and not is_wrapped(tensor):
            tensor.__class__ = kind
        if grad_dtype != dtype:
            tensor.grad_dtype = grad_dtype


def require_no_step_in_backward(weight: Tensor, store: Store) -> None:
    """Such a table's gradient does not pass through its accumulator node, and may be whole only later."""
    if hooks_on_accumulator(weight):
        raise ValueError(
            f"Table {store.name!r} is to be {store.kind or 'sharded'}, so the hook on its gradient "
            "accumulator, such as `apply_optimizer_in_backward` puts there, would not see its gradient. "
            "Leave that call out, and give the table to an ordinary optimizer: its update is fused all "
            "the same."
        )


def fit_optimizers(parameters: Iterable[Tensor]) -> None:
    """Optimizers that were made while these were on `meta` may have state there, as Adagrad does."""
    filled = set(parameters)
    for each in _live_optimizers():
        if not filled.isdisjoint(parameters_of(each)):
            fit_state(each)


def gather_state(weights: Sequence[tuple[Tensor, Store, int]]) -> None:
    """Make their optimizers' state whole, as they now are. All ranks must call it.

    Each comes with its former store, and the number of rows that it had here. An optimizer whose state
    does not fit in memory, or cannot be matched with one on each other rank, will refuse to step.
    """
    optimizers = _live_optimizers() if weights else []
    for weight, store, rows in weights:
        owners = [each for each in optimizers if any(map(is_wrapped, each.state.get(weight, {}).values()))]
        states = {id(each.state[weight]): each.state[weight] for each in owners}.values()  # some are shared
        entries = [
            (repr((sorted(map(str, state)), torch.as_tensor(state.get("step", 0)).tolist(), key)), state, key)
            for state in states
            for key, value in state.items()
            if is_wrapped(value) and value.store is store and len(value.local) == rows
            if value.dim() == 2 or not (store.takes_any_id and store.placement.kind == "column_wise")
        ]
        size = sum(
            math.prod(weight.shape[: state[key].dim()]) * state[key].itemsize for _, state, key in entries
        )
        if 2 * size > available_memory(weight.device, store.group.size if store.group else 1):
            entries = []
        if store.group and store.group.size > 1:
            everyones = store.group.gather([label for label, *_ in entries])
            entries = [entry for entry in entries if all(labels.count(entry[0]) == 1 for labels in everyones)]
        for _, state, key in sorted(entries, key=operator.itemgetter(0)):
            state[key] = gather_to_restore(state[key])
        for each in owners:
            if any(map(is_wrapped, each.state[weight].values())):
                each.register_step_pre_hook(_refuse_old_state)


def _refuse_old_state(optimizer: Optimizer, *_: Any) -> None:
    for weight, state in optimizer.state.items():
        for value in filter(is_wrapped, state.values()):
            if value.store is not store_of(weight):
                raise RuntimeError(
                    f"This optimizer's state for table {value.store.name!r} could not be gathered when "
                    "`restore` or `transform` moved the table. Make a new optimizer."
                )


def gather_to_restore(tensor: Any) -> Tensor:
    """Of a wrapped weight or its state: the rows that the plain model has. All ranks must call it."""
    return gather(tensor) if (whole := tensor.store.gather_to_restore(tensor)) is None else whole


def _live_optimizers() -> list[Optimizer]:
    found = (each for each in live_objects() if issubclass(type(each), Optimizer))
    return [each for each in found if {"state", "param_groups"} <= set(vars(each))]
