"""One optimizer step with fused updates beside one with torch's own, on copies and from the same gradients.

Gradients that differ in rounding would not do, since Adam takes a full step for any that is not zero.
"""

import copy
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..optim.delegation import inner_optimizers
from ..optim.rules import parameters_of, rule_of
from ..optim.state import fit_state
from ..tables.gradient import RowGradient
from ..tables.table import Table, dry_run, set_table, table_of, unregister
from ..tables.weight import is_wrapped, local_of, shard_like
from ..torch_internals import without_step_hooks
from .comparison import ROUNDING, TOLERANCES, Noise, differences, flatten


def step_differences(model: nn.Module, optimizer: Optimizer, tolerance: float | None) -> list[str]:
    """What differs in the weights and the state. Call it after backward, within a dry run."""
    try:
        before, expected = _step(model, optimizer, fused=False)
    except Exception as error:
        error.add_note("This was raised while fxembed.verify took the optimizer's own step.")
        raise
    slack = {}
    for name, wanted in expected.items():  # a small change is lost in the last bits of what it is added to
        if isinstance(wanted, Tensor) and wanted.is_floating_point():
            sizes = wanted.abs().maximum(_start(wanted, before.get(name)).abs())
            limits = torch.finfo(wanted.dtype)
            slack[name] = (sizes.to(_wide(wanted)).nan_to_num(0, 0) + limits.smallest_normal) * limits.eps
    for sign in (1, -1):  # the kernels add in another order, and round later
        nudged = _step(model, optimizer, fused=False, nudge=sign)[1]
        for name in slack:
            slack[name] += (nudged[name] - expected[name]).abs().nan_to_num(0, 0)
    try:
        actual = _step(model, optimizer, fused=True)[1]
    except Exception as error:
        return [f"it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"]
    if tolerance is None:
        tolerance = max(TOLERANCES.get(p.dtype, TOLERANCES[torch.float32]) for p in parameters_of(optimizer))
    found = differences(_changes(actual, before), _changes(expected, before), tolerance, Noise(slack))
    return [difference.text for difference in found if difference.excess > 1]


def _step(
    model: nn.Module, optimizer: Optimizer, fused: bool, nudge: int = 0
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights and the state by name, before and after. Of a sharded table, this rank's part."""
    memo: dict[int, Any] = {id(module): module for module in model.modules()}
    for p in parameters_of(optimizer):
        memo[id(p)] = _stand_in(p, fused)
        memo[id(p)].grad = _gradient(p, optimizer, fused, nudge)
    optimizers = _copy(optimizer, memo)
    names = {memo[id(p)]: name for name, p in model.named_parameters() if id(p) in memo}

    def values() -> dict[str, Any]:
        found = {f"the step's change to {name!r}": p for p, name in names.items()}
        for at, each in reversed(list(enumerate(optimizers))):
            for p in filter(each.state.__contains__, names):
                whose = "an inner optimizer's" if at else "the"
                found |= dict(flatten(each.state[p], f"the step's change to {whose} state of {names[p]!r}"))
        return {k: v.detach().to_dense().clone() if isinstance(v, Tensor) else v for k, v in found.items()}

    takes_closure = "closure" in inspect.signature(optimizers[0].step).parameters
    before, token = values(), dry_run.set(False)
    try:
        with torch.random.fork_rng(list({p.device for p in names if p.is_cuda})):
            optimizers[0].step(*[lambda: 0.0] * takes_closure)  # which leaves the gradients as they are
    finally:
        dry_run.reset(token)
    return before, values()


def _stand_in(p: Tensor, fused: bool) -> Tensor:
    stand_in = nn.Parameter(local_of(p).detach().clone(), p.requires_grad)
    if table := table_of(p):
        status = replace(table.status, is_looked_up=True, has_warned=True)
        set_table(stand_in, Table(table.name, kernel=table.kernel, status=status))
        if not fused:
            unregister(stand_in)
    return stand_in


def _gradient(p: Tensor, optimizer: Optimizer, fused: bool, nudge: int) -> Tensor | None:
    """A copy. `nudge`: the sign of a change to each row's last bits."""
    if (gradient := local_of(p.grad)) is None:
        return None
    lazy = copy.copy(gradient.lazy) if isinstance(gradient, RowGradient) else None
    if lazy is not None and fused and lazy.is_lazy():
        lazy.sparse |= is_wrapped(p) and bool(rule_of(type(optimizer)).sparse)
        return RowGradient.of(lazy)
    real = (gradient if lazy is None else lazy.materialize()).detach().clone()
    if is_wrapped(p) and rule_of(type(optimizer)).sparse and not real.is_sparse:  # a part's never is
        ids = real.any(1).nonzero()[:, 0] if lazy is None else lazy.ids().unique()
        real = torch.sparse_coo_tensor(ids[None], real[ids], real.shape, check_invariants=False)
    if real.is_sparse and not fused:  # torch would round after each of a row's occurrences
        real = real.to(_wide(real)).coalesce().to(real.dtype)
    if nudge and table_of(p) and (values := real.values() if real.is_sparse else real).numel():
        values += values.abs().amax(-1, keepdim=True) * nudge * ROUNDING.get(real.dtype, 0)
    if lazy is None or not rule_of(type(optimizer)).updates_rows:
        return real
    lazy.materialized = real  # with its ids, which say what rows are present
    return RowGradient.of(lazy)


def _copy(optimizer: Optimizer, memo: dict[int, Any]) -> list[Optimizer]:
    """A copy with no hooks, and then those that it wraps. `deepcopy` would drop a subclass's attributes."""
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    inner = [
        each for held in inner_optimizers(optimizer) if id(held) not in memo for each in _copy(held, memo)
    ]
    for p in parameters_of(optimizer):
        for value in optimizer.state.get(p, {}).values() if is_wrapped(p) else ():
            if isinstance(value, Tensor) and not value.is_meta and id(value) not in memo:
                memo[id(value)] = local_of(shard_like(p, value)).clone()
    vars(twin).update(copy.deepcopy(without_step_hooks(optimizer), memo))
    fit_state(twin)
    return [twin, *inner]


def _changes(after: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.to(_wide(value)) - _start(value, before.get(name)) if isinstance(value, Tensor) else value
        for name, value in after.items()
    }


def _start(value: Tensor, before: Any) -> Tensor:
    """What it was before the step, or zero if it is new."""
    return before if isinstance(before, Tensor) and before.shape == value.shape else value.new_zeros(())


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
