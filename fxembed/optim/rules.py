"""torch's own optimizers as kernel rules: when that is the same mathematics, and with which numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam

from .. import torch_internals
from ..kernels.interface import Rule, Settings
from ..tables.lazy_gradient import LazyGradient
from ..tables.weight import is_wrapped
from ..utils.reasons import Reason
from .apply import Group, adam_settings

State = dict[str, Any]
_OWN_GROUP = "Put the tables in a parameter group without momentum and weight_decay"


class OptimizerRule(NamedTuple):
    kernel: Rule
    matrices: tuple[str, ...]  # the keys of its state that the rule takes
    why_not_group: Callable[[Group], Reason | None]
    # Counts a step for each of a group's tables, makes state that is missing, and gives each its settings.
    advance: Callable[[Optimizer, Group, list[Tensor]], list[Settings]]
    refuses: Callable[[Any], bool] = lambda p: False  # whether torch raises for a parameter's gradient
    all_rows: bool = False  # whether it also moves the rows that a batch lacks


def why_not_all_rows(optimizer: Optimizer, lazy: LazyGradient) -> Reason | None:
    if lazy.sparse or lazy.materialized is not None:
        return Reason("Adam refuses sparse gradients", "Make the tables without sparse=True")
    if lazy.backend.name != "cpu" or lazy.dtype is not torch.float32:
        return Reason(
            f"{type(optimizer).__name__} also moves the rows that a batch lacks, which only the 'cpu' "
            "kernel does, in float32; fxembed.optim.LazyAdam does not",
            "Use fxembed.optim.LazyAdam if absent rows may stand still, or Adagrad",
        )
    return None


def _sign(group: Group) -> float:
    return -1.0 if group.get("maximize") else 1.0


def _why_not_sgd(group: Group) -> Reason | None:
    for option in ("momentum", "weight_decay"):
        if group[option]:
            return Reason(f"SGD with {option} also moves the rows that a batch lacks", _OWN_GROUP)
    return None


def _advance_sgd(optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
    return [Settings(float(group["lr"]), sign=_sign(group))] * len(tables)


def _why_not_adagrad(group: Group) -> Reason | None:
    if group["weight_decay"]:
        return Reason("Adagrad with weight_decay also moves the rows that a batch lacks", _OWN_GROUP)
    if not group["eps"]:
        return Reason(
            "Adagrad with eps=0 divides by zero in the rows that a batch lacks", "Give Adagrad an eps above 0"
        )
    return None


def _advance_adagrad(optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
    steps = [optimizer.state[p]["step"] for p in tables]
    torch_internals.add_one_to_each(steps)
    settings = Settings(float(group["lr"]), group["eps"], sign=_sign(group))
    if not (decay := group["lr_decay"]):
        return [settings] * len(tables)
    return [settings._replace(lr=settings.lr / (1 + (float(step) - 1) * decay)) for step in steps]


def _has_dense_gradient(p: Any) -> bool:
    return p.grad is not None and not (p.grad.is_sparse or is_wrapped(p))


def _has_sparse_gradient(p: Any) -> bool:
    return p.grad is not None and p.grad.is_sparse


def _why_not_sparse_adam(group: Group) -> Reason | None:
    return (
        Reason(
            "SparseAdam refuses dense gradients",
            "Make the tables with sparse=True, or use fxembed.optim.LazyAdam",
        )
        if any(map(_has_dense_gradient, group["params"]))
        else None
    )


def _advance_sparse_adam(optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
    states = _adam_states(optimizer, tables, int)
    for state in states:
        state["step"] += 1
    return _adam_settings(group, states, eps_first=True)


def _why_not_adam(group: Group) -> Reason | None:
    return next(
        (
            Reason(f"Adam with {name} is not covered", "Drop that option from the tables' parameter group")
            for name in ("amsgrad", "capturable")
            if group[name]
        ),
        None,
    )


def _advance_adam(optimizer: Optimizer, group: Group, tables: list[Tensor]) -> list[Settings]:
    states = _adam_states(optimizer, tables, lambda: torch.zeros((), dtype=torch.float32, device="cpu"))
    torch_internals.add_one_to_each([state["step"] for state in states])
    if group["decoupled_weight_decay"]:
        return _adam_settings(
            group, states, eps_first=False, shrink=1 - float(group["lr"]) * group["weight_decay"]
        )
    return _adam_settings(group, states, eps_first=False, l2=group["weight_decay"])


def _adam_states(optimizer: Optimizer, tables: list[Tensor], zero: Callable[[], Any]) -> list[State]:
    states = [optimizer.state[p] for p in tables]
    for p, state in zip(tables, states):
        if not state:
            state.update(step=zero(), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    return states


def _adam_settings(group: Group, states: list[State], eps_first: bool, **decay: float) -> list[Settings]:
    steps = [float(state["step"]) for state in states]
    settings = {
        s: adam_settings(group, s, eps_first)._replace(sign=_sign(group), **decay) for s in set(steps)
    }
    return [settings[step] for step in steps]


_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM = OptimizerRule(Rule.ADAM, _MOMENTS, _why_not_adam, _advance_adam, _has_sparse_gradient, all_rows=True)
RULES: dict[type, OptimizerRule] = {
    SGD: OptimizerRule(Rule.SGD, (), _why_not_sgd, _advance_sgd),
    Adagrad: OptimizerRule(Rule.ADAGRAD, ("sum",), _why_not_adagrad, _advance_adagrad),
    Adam: _ADAM,
    AdamW: _ADAM,
    SparseAdam: OptimizerRule(
        Rule.ADAM, _MOMENTS, _why_not_sparse_adam, _advance_sparse_adam, _has_dense_gradient
    ),
}
