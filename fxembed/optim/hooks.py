"""Fused updates under torch's own optimizers, wherever they are the same mathematics.

A global pre-hook gives `step()` a closure. That runs after the user's hooks and closure, updates the
tables, and hides their `.grad` from the optimizer until a post-hook puts it back.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import torch_internals
from ..kernels.interface import Piece, Target
from ..tables.gradient import RowGradient, materialize_gradients
from ..tables.lazy_gradient import LazyGradient
from ..tables.table import table_of
from ..tables.weight import is_wrapped, local_of
from ..utils.reasons import Reason
from ..utils.source import caller
from .apply import run_updates
from .rules import RULES, Group, OptimizerRule, parameters_of, rule_of
from .state import fit_state

_Table = tuple[Tensor, Tensor, LazyGradient, list[Piece]]  # a weight, its gradient, and that in pieces
_Left = tuple[Tensor, Reason | None]  # a parameter that torch updates, and why; None: its gradient is real

_MOVE_FIRST = "Move the model before making the optimizer"
_MOVED_STATE = Reason("its optimizer state has another shape, dtype or device than its gradient", _MOVE_FIRST)
_MOVED_WEIGHT = Reason("its weight has another shape, dtype or device than its gradient", _MOVE_FIRST)
_NO_STATE = Reason(
    "Adagrad has yet to make the state of a group that was added to it", "Nothing: the next step is fused"
)
_REFUSED = Reason("the optimizer refuses a gradient", "Use SparseAdam with sparse=True, and Adam without")
_UNUSUAL = Reason(
    "the optimizer is differentiable, or lists a parameter twice",
    "List each parameter once, and drop differentiable=True",
)

_fitted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_hidden: weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)


@functools.cache
def install_store_hooks() -> None:
    """Tell stores of each step. It waits for the first store, since it keeps a step from being one graph."""

    @torch_internals.outside_dynamo
    def before(optimizer: Optimizer, *_: Any) -> None:
        if weights := list(filter(is_wrapped, parameters_of(optimizer))):
            fit_state(optimizer)
        for weight in weights:
            weight.store.before_step(weight, optimizer)

    @torch_internals.outside_dynamo
    def after(optimizer: Optimizer, *_: Any) -> None:
        for weight in filter(is_wrapped, parameters_of(optimizer)):
            weight.store.after_step(weight)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or (rule := rule_of(type(optimizer))).updates_rows:
        return None
    given = args[1] if len(args) > 1 else kwargs.get("closure")
    prepare: Callable[[Optimizer], None] = _materialize_gradients if rule.kernel is None else _update_tables
    if not any(table_of(p) for group in optimizer.param_groups for p in group["params"]):
        return None
    if optimizer not in _fitted or torch_internals.is_distributed():
        fit_state(optimizer)
        _fitted.add(optimizer)
    if prepare is _materialize_gradients and not callable(given):  # it may have no `closure` argument at all
        return prepare(optimizer)

    def closure() -> Any:
        loss = None if given is None else given()
        with torch.no_grad():
            prepare(optimizer)
        return loss

    if len(args) > 1:
        return (optimizer, closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def _materialize_gradients(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    why = Reason(
        f"{name} is not one of torch's SGD, Adagrad, Adam, AdamW and SparseAdam, or of fxembed.optim",
        "Give the tables to SGD, Adagrad, Adam or an optimizer of fxembed.optim",
    )
    _leave_to_torch([(p, why) for p in parameters_of(optimizer)])


def _leave_to_torch(parameters: list[_Left]) -> None:
    """Give the tables among them real gradients."""
    tables = [(p, t.status, why) for p, why in parameters if (t := table_of(p)) and p.grad is not None]
    materialize_gradients(p for p, _, _ in tables)
    for _, status, why in tables:
        if status.update_fused is not False:
            status.stepped_at = caller()
        status.update_fused, status.update_reason = False, why or status.dense_because


def _update_tables(optimizer: Optimizer) -> None:
    rule = RULES[type(optimizer)]
    if rule.sparse is not None and any(_refuses(rule, p) for p in parameters_of(optimizer)):
        return _leave_to_torch([(p, _REFUSED) for p in parameters_of(optimizer)])
    left: list[_Left] = []
    chosen = [(group, _choose(optimizer, rule, group, left)) for group in optimizer.param_groups]
    _leave_to_torch(left)
    hidden = [table[:2] for _, tables in chosen for table in tables]
    # `GradScaler` leaves unscaling and skipping to an optimizer made with `fused=True`.
    if hidden and not getattr(optimizer, "found_inf", False):
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for p, gradient in hidden:
                gradient.div_(scale.to(p.device))
        _update(optimizer, rule, chosen)
    for p, _ in hidden:
        p.grad = None
    _hidden[optimizer] = hidden
    torch_internals.run_first_after_step(optimizer, _after_step)


def _choose(optimizer: Optimizer, rule: OptimizerRule, group: Group, left: list[_Left]) -> list[_Table]:
    """The group's tables that a kernel can update. The other parameters are added to `left`."""
    parameters, why_not_group = group["params"], rule.why_unsupported(group)
    if group.get("differentiable") or len(set(map(id, parameters))) < len(parameters):
        why_not_group = _UNUSUAL
    tables, names = [], [spec.name for spec in rule.kept(group)]
    for p in parameters:
        local = gradient if type(gradient := p.grad) is RowGradient else local_of(gradient)
        if why_not_group or type(local) is not RowGradient:
            left.append((p, why_not_group))
        # A shard's gradient is materialized densely even for an optimizer that takes sparse ones alone.
        elif (pieces := local.lazy.live_pieces(bool(rule.sparse))) is None:
            left.append((p, None))
        elif why := _why_not_table(optimizer, rule, names, p, local.lazy):
            left.append((p, why))
        else:
            tables.append((p, gradient, local.lazy, pieces))
    return tables


def _refuses(rule: OptimizerRule, p: Tensor) -> bool:
    """Whether torch is about to raise for this parameter's gradient."""
    return p.grad is not None and p.grad.is_sparse != rule.sparse and not is_wrapped(p)


def _why_not_table(
    optimizer: Optimizer, rule: OptimizerRule, names: list[str], weight: Tensor, lazy: LazyGradient
) -> Reason | None:
    if rule.all_rows and not lazy.backend.can_sweep(rule.kernel, lazy.dtype):  # type: ignore[arg-type]
        return Reason(
            f"{type(optimizer).__name__} also moves the rows that a batch lacks, which only the 'cpu' "
            "kernel does, in float32; fxembed.optim.LazyAdam does not",
            "Use fxembed.optim.LazyAdam if absent rows may stand still, or Adagrad",
        )
    if state := optimizer.state.get(weight):
        for name in names:
            if not lazy.fits(local_of(state[name])):
                return _MOVED_STATE
    elif type(optimizer) is Adagrad:
        return _NO_STATE
    return None if lazy.fits(local_of(weight)) else _MOVED_WEIGHT


def _update(optimizer: Optimizer, rule: OptimizerRule, chosen: list[tuple[Group, list[_Table]]]) -> None:
    updates = []
    for group, tables in chosen:
        names = [spec.name for spec in rule.kept(group)]
        all_settings = rule.advance(optimizer, group, [table[0] for table in tables]) if tables else []
        for (p, gradient, lazy, pieces), settings in zip(tables, all_settings):
            state = tuple(map(optimizer.state[p].get, names)) if names else ()
            if type(gradient) is not RowGradient:
                p, state = local_of(p), tuple(map(local_of, state))
            updates.append((lazy, Target(p, pieces, settings, state)))
    run_updates(rule.kernel, updates, rule.all_rows)  # type: ignore[arg-type]


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for p, gradient in _hidden.pop(optimizer, ()):
        p.grad = gradient
