"""Fused updates under torch's own optimizers, wherever they are the same mathematics.

A global pre-hook gives `step()` a closure. That runs after the user's hooks and closure, updates the
tables, and hides their `.grad` from the optimizer until a post-hook puts it back. A subclass with a
step of its own gets the closure when it calls `super().step()`, for which its base class's `step` is wrapped.
"""

import functools
import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import torch_internals
from ..tables import watch
from ..tables.gradient import RowGradient, set_gradients
from ..tables.table import Table, dry_run, table_of
from ..tables.weight import TableWeight, is_wrapped
from ..utils.reasons import Reason
from .delegation import inner_optimizers, own_steps
from .fused_step import leave_to_torch, update_tables
from .rules import RULES, known_base, parameters_of, rule_of
from .state import fit_state

_has_stores = [False]
_fitted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_hidden: weakref.WeakKeyDictionary[Optimizer, tuple[list[Tensor], list[Tensor]]] = weakref.WeakKeyDictionary()


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)


@functools.cache
def install_store_hooks() -> None:
    """Tell stores of each step. It waits for the first store, since it keeps a step from being one graph."""

    @torch_internals.outside_dynamo
    def before(optimizer: Optimizer, *_: Any) -> None:
        if weights := [] if dry_run.get() else list(filter(is_wrapped, parameters_of(optimizer))):
            fit_state(optimizer)
        for weight in weights:
            weight.store.before_step(weight, optimizer)

    @torch_internals.outside_dynamo
    def after(optimizer: Optimizer, *_: Any) -> None:
        for weight in filter(is_wrapped, parameters_of(optimizer)):
            weight.store.after_step(weight)

    _has_stores[0] = True
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or dry_run.get():
        return None
    kinds = set(map(type, parameters := parameters_of(optimizer)))
    for p in parameters if not kinds.isdisjoint(watch.WATCHED) else ():
        if type(p) in watch.WATCHED and (table := table_of(p)):
            watch.after_backward(p, table.status)
    if TableWeight not in kinds:
        return _fuse_step(optimizer, parameters, args, kwargs)
    torch_internals.run_first_after_step(optimizer, _after_step)
    given = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(given) or type(optimizer) in RULES:
        args, kwargs = _with_closure(optimizer, args, kwargs, _closure(optimizer, _before_update, given))
    else:
        _before_update(optimizer)
    with torch_internals.without_torch_function():
        return _fuse_step(optimizer, parameters, args, kwargs, True) or (args, kwargs)


def _before_update(optimizer: Optimizer) -> None:
    weights: Any = filter(is_wrapped, parameters_of(optimizer))
    for at, weight in enumerate(weights):
        weight.store.before_update(weight, optimizer, at == 0)


def _fuse_step(
    optimizer: Optimizer,
    parameters: list[Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    has_stores: bool = False,
) -> Any:
    kind: type = type(optimizer)
    if all(_is_torchs_alone(p, table) for p in parameters if (table := table_of(p))):
        return None
    rule = rule_of(kind)
    if optimizer not in _fitted or (
        not (has_stores or rule.updates_rows) and torch_internals.is_distributed()
    ):
        fit_state(optimizer)  # with stores, their own hook does so in every step
        _fitted.add(optimizer)
        for table in filter(None, map(table_of, parameters)):
            table.status.is_stepped = True
    if rule.updates_rows:
        return None
    given = args[1] if len(args) > 1 else kwargs.get("closure")
    if rule.kernel is None and not callable(given):  # it may have no `closure` argument at all
        return _materialize_gradients(optimizer)
    if rule.kernel is not None and kind not in RULES and own_steps(kind, base := known_base(kind)):
        return _fuse_for_subclasses(base)
    closure = _closure(optimizer, _materialize_gradients if rule.kernel is None else _update_tables, given)
    return _with_closure(optimizer, args, kwargs, closure)


def _is_torchs_alone(weight: Tensor, table: Table) -> bool:
    return table.status.trains_as_written and table.status.is_stepped and type(weight.grad) is not RowGradient


def _with_closure(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Any) -> Any:
    if len(args) > 1:
        return (optimizer, closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def _closure(optimizer: Optimizer, prepare: Callable[[Optimizer], None], given: Any) -> Callable[[], Any]:
    def closure() -> Any:
        loss = None if given is None else given()
        with torch.no_grad():
            prepare(optimizer)
        return loss

    return closure


@functools.cache
def _fuse_for_subclasses(base: Any) -> None:
    """The hooks run around a subclass's step, but the tables must move when that calls `super().step()`."""
    step = base.step

    @functools.wraps(step)
    def fusing_step(self: Optimizer, closure: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or type(self) in RULES or rule_of(type(self)).kernel is None:
            return step(self, closure)
        try:
            return step(self, _closure(self, _update_tables, closure))
        finally:
            _show_gradients(self)

    base.step = fusing_step


def _materialize_gradients(optimizer: Optimizer) -> None:
    """But for those that it leaves to optimizers which it wraps."""
    theirs = {p for inner in inner_optimizers(optimizer) for p in parameters_of(inner)}
    known = ", ".join(kind.__name__ for kind, rule in RULES.items() if rule.kernel is not None)
    why = Reason(f"{type(optimizer).__name__} takes its own step", f"Give the tables to one of {known}")
    leave_to_torch([(p, why) for p in parameters_of(optimizer) if p not in theirs])


def _update_tables(optimizer: Optimizer) -> None:
    if (done := update_tables(optimizer, rule_of(type(optimizer))))[0]:
        set_gradients(done[0], repeat(None))
        _hidden[optimizer] = done
        torch_internals.run_first_after_step(optimizer, _after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _show_gradients(optimizer)
    if _has_stores[0] and not dry_run.get():
        weights: Any = filter(is_wrapped, parameters_of(optimizer))
        for weight in weights:
            weight.store.after_update(weight, optimizer)


def _show_gradients(optimizer: Optimizer) -> None:
    if done := _hidden.pop(optimizer, None):
        set_gradients(*done)
