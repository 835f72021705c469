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
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import torch_internals
from .gradient import Held, RowGradient, form_all
from .history import caller
from .kernels.interface import Piece, Rule, Settings, Target
from .sharding.tensor import Sharded, local_of
from .sharding.updates import fit_state
from .tables import record_of

Group = dict[str, Any]
Update = tuple[Held, Rule, Target]
_Table = tuple[Tensor, Tensor, list[Piece], Any]  # a weight, its gradient, that in pieces, and its state

_hidden: weakref.WeakKeyDictionary[Optimizer, list[_Table]] = weakref.WeakKeyDictionary()


class UpdatesRowsItself(Optimizer):
    """An optimizer whose own `step` takes row gradients, so the hooks leave it alone."""


@torch_internals.outside_dynamo
def run_updates(updates: Iterable[Update], all_rows: bool = False) -> None:
    """Apply the updates, in as few kernel calls as their rules, devices and dtypes allow.

    `all_rows`: as torch's Adam does, also to the rows that do not occur.
    """
    batches: dict[tuple[Any, ...], list[Target]] = defaultdict(list)
    for held, rule, target in updates:
        state_dtype = target.state[0].dtype if target.state else None
        batches[held.backend, rule, held.device, held.dtype, state_dtype].append(target)
        held.record.update_fused, held.record.update_reason = True, None
    for (backend, rule, *_), targets in batches.items():
        with torch_internals.profiled("fxembed::update"):
            if all_rows:
                from .kernels.sweep import sweep_adam

                sweep_adam(targets)
            else:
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
    if optimizer not in _hidden or torch_internals.is_distributed():
        fit_state(optimizer)
        _hidden[optimizer] = []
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
    why = f"{name} is not one of torch's SGD, Adagrad, Adam, AdamW and SparseAdam, or of fxembed.optim"
    _leave_to_torch([(p, why) for group in optimizer.param_groups for p in group["params"]])


def _leave_to_torch(parameters: list[tuple[Tensor, str | None]]) -> None:
    """Give tables real gradients. With no reason given, it is that the gradient is real already."""
    tables = [(p, record, why) for p, why in parameters if (record := record_of(p)) and p.grad is not None]
    wrapped = [(p, local.held) for p, _, _ in tables if isinstance(local := local_of(p.grad), RowGradient)]
    form_all([held for _, held in wrapped if held.formed is None], "an optimizer needed it")
    for p, held in wrapped:
        if isinstance(p.grad, Sharded) and held.formed is not None:
            p.grad.local = held.formed
        else:
            p.grad = held.formed
    for _, record, why in tables:
        if record.update_fused is not False:
            record.stepped_at = caller()
        record.update_fused, record.update_reason = False, why or record.dense_because


def _update_tables(optimizer: Optimizer) -> None:
    why_not, plan = _STOCK[type(optimizer)]
    chosen: list[tuple[Group, list[_Table]]] = []
    others: list[tuple[Tensor, str | None]] = []
    for group in optimizer.param_groups:
        parameters, why, tables = group["params"], why_not(optimizer, group), []
        if group.get("differentiable") or len(set(map(id, parameters))) < len(parameters):
            why = "the optimizer is differentiable, or lists a parameter twice"
        for p in parameters:
            gradient, as_sparse = local_of(p.grad), type(optimizer) is SparseAdam  # a shard's forms densely
            held = gradient.held if type(gradient) is RowGradient else None
            if why or held is None or (pieces := held.live_pieces(as_sparse)) is None:
                others.append((p, why))
            elif why_not_state := _why_not_state(
                p, gradient.held, state := optimizer.state.get(p), optimizer
            ):
                others.append((p, why_not_state))
            else:
                tables.append((p, p.grad, pieces, state))
        if tables:
            chosen.append((group, tables))
    _leave_to_torch(others)

    # `GradScaler` leaves unscaling and skipping to an optimizer made with `fused=True`.
    if chosen and not getattr(optimizer, "found_inf", False):
        scale, updates = getattr(optimizer, "grad_scale", None), []
        for group, tables in chosen:
            rule, planned = plan(optimizer, group, tables)
            for (p, gradient, pieces, _), (settings, tensors) in zip(tables, planned):
                if scale is not None:
                    gradient.div_(scale.to(p.device))
                if isinstance(p, Sharded):
                    p, tensors = p.local, tuple(map(local_of, tensors))
                updates.append((local_of(gradient).held, rule, Target(p, pieces, settings, tensors)))
        run_updates(updates, all_rows=plan is _plan_adam)
    _hidden[optimizer] = hidden = [table for _, tables in chosen for table in tables]
    for table in hidden:
        table[0].grad = None
    torch_internals.run_first_after_step(optimizer, _after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for p, gradient, _, _ in _hidden[optimizer]:
        p.grad = gradient
    _hidden[optimizer] = []


def _why_not_state(weight: Tensor, held: Held, state: Any, optimizer: Optimizer) -> str | None:
    if not state and type(optimizer) is Adagrad:
        return "Adagrad has yet to make the state of a group that was added to it"
    if type(optimizer) in (Adam, AdamW):
        if held.sparse or held.formed is not None:
            return "Adam refuses sparse gradients"
        if (held.backend.name, held.dtype) != ("cpu", torch.float32):
            return (
                f"{type(optimizer).__name__} also moves the rows that a batch lacks, which only the 'cpu' "
                "kernel does, in float32; fxembed.optim.LazyAdam does not"
            )
    for key in _MATRICES if state else ():
        if key in state and not held.fits(local_of(state[key])):
            return "its optimizer state has another shape, dtype or device than its gradient"
    return (
        None
        if held.fits(local_of(weight))
        else "its weight has another shape, dtype or device than its gradient"
    )


Plan = tuple[Rule, list[tuple[Settings, tuple[Tensor, ...]]]]


def _sign(group: Group) -> float:
    return -1.0 if group.get("maximize") else 1.0


def _why_not_sgd(optimizer: Optimizer, group: Group) -> str | None:
    for option in ("momentum", "weight_decay"):
        if group[option]:
            return f"SGD with {option} also moves the rows that a batch lacks"
    return None


def _plan_sgd(optimizer: Optimizer, group: Group, tables: list[_Table]) -> Plan:
    return Rule.SGD, [(Settings(float(group["lr"]), sign=_sign(group)), ())] * len(tables)


def _why_not_adagrad(optimizer: Optimizer, group: Group) -> str | None:
    if group["weight_decay"]:
        return "Adagrad with weight_decay also moves the rows that a batch lacks"
    if not group["eps"]:
        return "Adagrad with eps=0 divides by zero in the rows that a batch lacks"
    return None


def _plan_adagrad(optimizer: Optimizer, group: Group, tables: list[_Table]) -> Plan:
    states, settings = (
        [table[3] for table in tables],
        Settings(float(group["lr"]), group["eps"], sign=_sign(group)),
    )
    torch_internals.add_one_to_each([state["step"] for state in states])
    if not (decay := group["lr_decay"]):
        return Rule.ADAGRAD, [(settings, (state["sum"],)) for state in states]
    rates = [settings.lr / (1 + (float(state["step"]) - 1) * decay) for state in states]
    return Rule.ADAGRAD, [(settings._replace(lr=lr), (state["sum"],)) for lr, state in zip(rates, states)]


def _why_not_sparse_adam(optimizer: Optimizer, group: Group) -> str | None:
    dense = any(
        p.grad is not None and not (p.grad.is_sparse or isinstance(p, Sharded)) for p in group["params"]
    )
    return "SparseAdam refuses dense gradients" if dense else None


def _plan_sparse_adam(optimizer: Optimizer, group: Group, tables: list[_Table]) -> Plan:
    planned: list[tuple[Settings, tuple[Tensor, ...]]] = []
    for p, *_ in tables:
        state = optimizer.state[p]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
        state["step"] += 1
        settings = adam_settings(group, float(state["step"]), eps_first=True)._replace(sign=_sign(group))
        planned.append((settings, (state["exp_avg"], state["exp_avg_sq"])))
    return Rule.ADAM, planned


def _why_not_adam(optimizer: Optimizer, group: Group) -> str | None:
    return next(
        (f"Adam with {name} is not covered" for name in ("amsgrad", "capturable") if group[name]), None
    )


def _plan_adam(optimizer: Optimizer, group: Group, tables: list[_Table]) -> Plan:
    states = [optimizer.state[p] for p, *_ in tables]
    for (p, *_), state in zip(tables, states):
        if not state:
            step = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update(step=step, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    torch_internals.add_one_to_each([state["step"] for state in states])
    decay, changes = group["weight_decay"], {"sign": _sign(group)}
    changes |= (
        {"shrink": 1 - float(group["lr"]) * decay} if group["decoupled_weight_decay"] else {"l2": decay}
    )
    return Rule.ADAM, [
        (
            adam_settings(group, float(s["step"]), eps_first=False)._replace(**changes),
            (s["exp_avg"], s["exp_avg_sq"]),
        )
        for s in states
    ]


_MATRICES = ("sum", "exp_avg", "exp_avg_sq")
_STOCK: dict[type, tuple[Callable[..., str | None], Callable[..., Plan]]] = {
    SGD: (_why_not_sgd, _plan_sgd),
    Adagrad: (_why_not_adagrad, _plan_adagrad),
    Adam: (_why_not_adam, _plan_adam),
    AdamW: (_why_not_adam, _plan_adam),
    SparseAdam: (_why_not_sparse_adam, _plan_sparse_adam),
}
