"""Fused updates under torch's own optimizers, wherever they are the same mathematics.

A global pre-hook gives `step()` a closure. That runs after the user's hooks and closure, updates the
tables, and hides their `.grad` from the optimizer until a post-hook puts it back.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import torch_internals
from .gradient import RowGradient, form_all
from .kernels.interface import Backend, Rule, Settings, Target
from .tables import record_of

Group = dict[str, Any]
Update = tuple[Backend, Rule, Target]

_hidden: weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()


class UpdatesRowsItself(Optimizer):
    """An optimizer whose own `step` takes row gradients, so the hooks leave it alone."""


def run_updates(updates: Iterable[Update]) -> None:
    """Apply the updates, in as few kernel calls as their rules, devices and dtypes allow."""
    batches: dict[tuple[Any, ...], list[Target]] = defaultdict(list)
    for backend, rule, target in updates:
        weight, state = target.weight, target.state
        batches[backend, rule, weight.device, weight.dtype, state[0].dtype if state else None].append(target)
    for (backend, rule, *_), targets in batches.items():
        with torch_internals.profiled("fxembed::update"):
            backend.update(rule, targets)
        torch.autograd.graph.increment_version(
            [t for target in targets for t in (target.weight, *target.state)]
        )


def adam_settings(group: Group, step: float, eps_first: bool) -> Settings:
    """`eps_first`: whether eps is added before the second moment's bias is corrected."""
    beta1, beta2 = map(float, group["betas"])
    root = math.sqrt(1 - beta2**step)
    eps = group["eps"] * (1 if eps_first else root)
    return Settings(float(group["lr"]) * root / (1 - beta1**step), eps, 1 - beta1, 1 - beta2)


def fits(tensor: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a kernel may write to the tensor as to one of this description."""
    return (
        tensor.shape == shape and tensor.dtype == dtype and tensor.device == device and tensor.is_contiguous()
    )


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(optimizer, UpdatesRowsItself) or torch.compiler.is_compiling():
        return None
    given = args[1] if len(args) > 1 else kwargs.get("closure")
    prepare: Callable[[Optimizer], None] = _update_tables if type(optimizer) in _STOCK else _form_gradients
    if not any(record_of(p) for group in optimizer.param_groups for p in group["params"]):
        return None
    if prepare is _form_gradients and not callable(given):  # it may have no `closure` argument at all
        return prepare(optimizer)

    def closure() -> Any:
        loss = None if given is None else given()
        with torch.no_grad():
            prepare(optimizer)
        return loss

    if len(args) > 1:
        return (optimizer, closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def _form_gradients(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    why = f"{name} is not one of torch's SGD, Adagrad and SparseAdam, or of fxembed.optim"
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        why = f"{name} also moves the rows that a batch lacks; fxembed.optim.LazyAdam does not"
    _leave_to_torch([(p, why) for group in optimizer.param_groups for p in group["params"]])


def _leave_to_torch(parameters: list[tuple[Tensor, str | None]]) -> None:
    """Give tables real gradients. With no reason given, it is that the gradient is real already."""
    tables = [(p, record, why) for p, why in parameters if (record := record_of(p)) and p.grad is not None]
    wrapped = [(p, p.grad.held) for p, _, _ in tables if isinstance(p.grad, RowGradient)]
    form_all([held for _, held in wrapped if held.formed is None], "an optimizer needed it")
    for p, held in wrapped:
        p.grad = held.formed
    for _, record, why in tables:
        record.update_fused, record.update_reason = False, why or record.dense_because


def _update_tables(optimizer: Optimizer) -> None:
    why_not, plan = _STOCK[type(optimizer)]
    chosen, others = [], []
    for group in optimizer.param_groups:
        parameters, why = group["params"], why_not(optimizer, group)
        if group.get("differentiable") or len(set(map(id, parameters))) < len(parameters):
            why = "the optimizer is differentiable, or lists a parameter twice"
        for p in parameters:
            gradient = p.grad
            if (
                why
                or not isinstance(gradient, RowGradient)
                or (pieces := gradient.held.live_pieces()) is None
            ):
                others.append((p, why))
            elif _can_write(p, gradient, optimizer.state.get(p, {})):
                chosen.append((group, p, gradient, pieces))
            else:
                others.append(
                    (p, "its weight or optimizer state has another shape, dtype or device than its gradient")
                )
    _leave_to_torch(others)

    # `GradScaler` leaves unscaling and skipping to an optimizer made with `fused=True`.
    if chosen and not getattr(optimizer, "found_inf", False):
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for _, p, gradient, _ in chosen:
                gradient.div_(scale.to(p.device))
        rules = plan(optimizer, [(group, p) for group, p, _, _ in chosen])
        updates = []
        for (group, p, gradient, pieces), (rule, settings, state) in zip(chosen, rules):
            settings = settings._replace(sign=-1.0) if group.get("maximize") else settings
            updates.append((gradient.held.backend, rule, Target(p, pieces, settings, state)))
            gradient.held.record.update_fused, gradient.held.record.update_reason = True, None
        run_updates(updates)
    _hidden[optimizer] = [(p, gradient) for _, p, gradient, _ in chosen]
    for _, p, _, _ in chosen:
        p.grad = None
    torch_internals.run_first_after_step(optimizer, _after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for p, gradient in _hidden.pop(optimizer, ()):
        p.grad = gradient


def _can_write(weight: Tensor, gradient: RowGradient, state: dict[str, Any]) -> bool:
    shape, dtype, device = gradient.held.shape, gradient.held.dtype, gradient.held.device
    for key in _MATRICES:
        if key in state and not fits(state[key], shape, dtype, device):
            return False
    return fits(weight, shape, dtype, device)


Planned = tuple[Rule, Settings, tuple[Tensor, ...]]


def _why_not_sgd(optimizer: Optimizer, group: Group) -> str | None:
    for option in ("momentum", "weight_decay"):
        if group[option]:
            return f"SGD with {option} also moves the rows that a batch lacks"
    return None


def _plan_sgd(optimizer: Optimizer, tables: list[tuple[Group, Tensor]]) -> list[Planned]:
    return [(Rule.SGD, Settings(float(group["lr"])), ()) for group, _ in tables]


def _why_not_adagrad(optimizer: Optimizer, group: Group) -> str | None:
    if group["weight_decay"]:
        return "Adagrad with weight_decay also moves the rows that a batch lacks"
    if not group["eps"]:
        return "Adagrad with eps=0 divides by zero in the rows that a batch lacks"
    if any(p.grad is not None and not optimizer.state.get(p) for p in group["params"]):
        return "Adagrad has yet to make the state of a group that was added to it"
    return None


def _plan_adagrad(optimizer: Optimizer, tables: list[tuple[Group, Tensor]]) -> list[Planned]:
    states = [optimizer.state[p] for _, p in tables]
    torch_internals.add_one_to_each([state["step"] for state in states])
    planned: list[Planned] = []
    for (group, _), state in zip(tables, states):
        lr = float(group["lr"])
        if group["lr_decay"]:
            lr /= 1 + (float(state["step"]) - 1) * group["lr_decay"]
        planned.append((Rule.ADAGRAD, Settings(lr, group["eps"]), (state["sum"],)))
    return planned


def _why_not_sparse_adam(optimizer: Optimizer, group: Group) -> str | None:
    dense = any(p.grad is not None and not p.grad.is_sparse for p in group["params"])
    return "SparseAdam refuses dense gradients" if dense else None


def _plan_sparse_adam(optimizer: Optimizer, tables: list[tuple[Group, Tensor]]) -> list[Planned]:
    planned: list[Planned] = []
    for group, p in tables:
        state = optimizer.state[p]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        state["step"] += 1
        settings = adam_settings(group, float(state["step"]), eps_first=True)
        planned.append((Rule.ADAM, settings, (state["exp_avg"], state["exp_avg_sq"])))
    return planned


_MATRICES = ("sum", "exp_avg", "exp_avg_sq")
_STOCK: dict[type, tuple[Callable[..., str | None], Callable[..., list[Planned]]]] = {
    SGD: (_why_not_sgd, _plan_sgd),
    Adagrad: (_why_not_adagrad, _plan_adagrad),
    SparseAdam: (_why_not_sparse_adam, _plan_sparse_adam),
}
