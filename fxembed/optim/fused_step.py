"""The tables' part of a step of torch's own optimizers, by kernels that do the same mathematics."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import kernels
from ..kernels.interface import TABLE_DTYPES, Piece, Rule, Target
from ..tables.gradient import RowGradient, materialize_gradients
from ..tables.lazy_gradient import LazyGradient
from ..tables.memory import HostRows
from ..tables.table import table_of
from ..tables.weight import is_wrapped, local_of
from ..torch_internals.traps import TrappedTensor
from ..utils.reasons import Reason
from .apply import Unfused, Update, note_unfused, run_updates
from .rules import Group, OptimizerRule, parameters_of
from .step_plan import Numbered, no_replay, plan_next_step, replay_for

# A weight, its gradient, and that in pieces; or with None for those, if it is dense.
_Table = tuple[Tensor, Tensor, LazyGradient, list[Piece] | None]

_MOVE_FIRST = "Move the model before making the optimizer"
_MOVED_STATE = Reason("its optimizer state has another shape, dtype or device than its gradient", _MOVE_FIRST)
_MOVED_WEIGHT = Reason("its weight has another shape, dtype or device than its gradient", _MOVE_FIRST)
_NO_STATE = Reason("the optimizer has yet to make its state", "Nothing: the next step is fused")
_REFUSED = Reason("the optimizer refuses a gradient", "Use SparseAdam with sparse=True, and Adam without")
_UNUSUAL = Reason(
    "the optimizer is differentiable, or lists a parameter twice",
    "List each parameter once, and drop differentiable=True",
)
_CAPTURABLE = Reason("the step is capturable, which torch refuses on the CPU", "Drop capturable=True")
_SPARSE = Reason(
    "its gradient is sparse, under an optimizer that also moves the rows that a batch lacks",
    "Drop sparse=True, or give the table a parameter group without momentum",
    cost_ms=0.0,
)
WRITTEN = Reason(
    "its weight was written to between a regulariser's backward and the step",
    "Write to the weight before backward() or after step()",
)


def leave_to_torch(parameters: list[Unfused]) -> None:
    """Give the tables among them real gradients."""
    tables = [(p, why) for p, why in parameters if table_of(p) and p.grad is not None]
    materialize_gradients(p for p, _ in tables)
    note_unfused(tables)


def update_tables(optimizer: Optimizer, rule: OptimizerRule) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the weights that are done, and their gradients."""
    scale, skips = getattr(optimizer, "grad_scale", None), bool(getattr(optimizer, "found_inf", False))
    # `GradScaler` leaves unscaling and skipping to an optimizer made with `fused=True`.
    replay = replay_for(optimizer) if scale is None else no_replay(optimizer)
    rest = [p for group in replay.rest for _, p in group]
    if rule.sparse is not None and any(_refuses(rule, p) for p in rest):
        leave_to_torch([(p, _REFUSED) for p in parameters_of(optimizer)])
        return [], []
    weights, gradients = replay.updated()
    chosen = []
    if any(map(table_of, rest)):
        left: list[Unfused] = []
        for group, parameters in zip(optimizer.param_groups, replay.rest):
            chosen.append((group, tables := _choose(optimizer, rule, group, parameters, left)))
            weights += [table[0] for table in tables]
            gradients += [table[1] for table in tables]
        leave_to_torch(left)
    if skips:
        return weights, gradients
    if scale is not None:
        for p, gradient in zip(weights, gradients):
            gradient.div_(scale.to(p.device))
    if chosen:
        _update(optimizer, rule, chosen)
    replay.run(optimizer)
    if chosen and scale is None:
        plan_next_step(optimizer, rule, replay, [table[0] for _, tables in chosen for table in tables])
    return weights, gradients


def _refuses(rule: OptimizerRule, p: Tensor) -> bool:
    """Whether torch is about to raise for this parameter's gradient."""
    if is_wrapped(p):  # a shard's gradient is never sparse, but that of lookups alone could be
        return bool(rule.sparse) and type(local_of(p.grad)) is Tensor
    return p.grad is not None and p.grad.is_sparse != rule.sparse


def _choose(
    optimizer: Optimizer, rule: OptimizerRule, group: Group, among: Numbered, left: list[Unfused]
) -> list[_Table]:
    """The tables that a kernel can update. The other parameters are added to `left`."""
    parameters, why_not_group = group["params"], None
    if group.get("differentiable") or len(set(map(id, parameters))) < len(parameters):
        why_not_group = _UNUSUAL
    elif group.get("capturable") and any(p.is_cpu for p in parameters):
        why_not_group = _CAPTURABLE
    tables: list[_Table] = []
    names, all_rows = [spec.name for spec in rule.kept(group)], rule.moves_all_rows(group)
    for _, p in among:
        lazy = gradient.lazy if type(gradient := p.grad) is RowGradient else _as_lazy(p, gradient)
        if why_not_group or lazy is None:
            left.append((p, why_not_group))
            continue
        if lazy.penalty is not None and not lazy.penalty.is_at(p):
            lazy.materialize(WRITTEN)
        # A shard's gradient is materialized densely even for an optimizer that takes sparse ones alone.
        pieces = lazy.live_pieces(bool(rule.sparse))
        if pieces is None and not (
            lazy.backend.sweeps and _fits(lazy, lazy.materialized) and not rule.sparse
        ):
            left.append((p, None))
            continue
        why = _why_no_sweep(optimizer, lazy, gradient) if all_rows or lazy.penalty else None
        if why := why or _why_unfit(rule, optimizer.state.get(p, {}), names, p, lazy):
            left.append((p, why))
        else:
            tables.append((p, gradient, lazy, pieces))
    return tables


def _as_lazy(p: Tensor, gradient: Any) -> LazyGradient | None:
    """For a shard's gradient, or a table's real one. None if it is no table's, or if no kernel is for it."""
    if type(local := local_of(gradient)) is RowGradient:
        return local.lazy
    if type(local) is not Tensor or local.is_sparse or (table := table_of(p)) is None:
        return None
    if local.dim() != 2 or local.dtype not in TABLE_DTYPES or not local.numel():
        return None
    if (backend := kernels.backend_or_none(table.kernel, local)) is None or not backend.sweeps:
        return None
    return LazyGradient(table.status, backend, local.shape, local.dtype, local.device, False, [], None, local)


def _why_no_sweep(optimizer: Optimizer, lazy: LazyGradient, gradient: Tensor) -> Reason | None:
    if gradient.is_sparse:
        return _SPARSE
    if not lazy.backend.sweeps:
        text = (
            f"{type(optimizer).__name__} moves all its rows, which the {lazy.backend.name!r} kernel does not"
        )
        return Reason(text, "Use kernel='auto'")
    return None


def _fits(lazy: LazyGradient, tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, TrappedTensor) or isinstance(tensor, HostRows)
    return is_plain and tensor.layout == torch.strided and lazy.fits(tensor)


def _why_unfit(
    rule: OptimizerRule, state: dict[str, Any], names: list[str], weight: Tensor, lazy: LazyGradient
) -> Reason | None:
    for name in names:
        if (tensor := state.get(name)) is None:
            if not rule.can_make(state):
                return _NO_STATE
        elif not _fits(lazy, local_of(tensor)):
            return _MOVED_STATE
    return None if lazy.fits(local_of(weight)) else _MOVED_WEIGHT


def _update(optimizer: Optimizer, rule: OptimizerRule, chosen: list[tuple[Group, list[_Table]]]) -> None:
    batches: dict[tuple[Rule, bool], list[Update]] = defaultdict(list)
    dense: list[Unfused] = []
    for group, tables in chosen:
        if not tables:
            continue
        names, kernel = [spec.name for spec in rule.kept(group)], rule.kernel_for(group)
        usual, swept = batches[kernel, rule.moves_all_rows(group)], batches[kernel, True]
        weights = [table[0] for table in tables]
        all_settings = rule.advance(group, weights, [optimizer.state[p] for p in weights] if names else [])
        for (p, gradient, lazy, pieces), settings in zip(tables, all_settings):
            weight, state = p, tuple(map(optimizer.state[p].get, names)) if names else ()
            if type(gradient) is not RowGradient:
                weight, state = local_of(p), tuple(map(local_of, state))
            if pieces is None:
                swept.append((lazy, Target(weight, (), settings, state, dense=lazy.materialized)))
                dense.append((p, None))
            elif lazy.penalty is not None:
                swept.append((lazy, Target(weight, pieces, settings, state, slopes=lazy.penalty.hand_over())))
            else:
                usual.append((lazy, Target(weight, pieces, settings, state)))
    for (kernel, all_rows), updates in batches.items():
        if updates:
            run_updates(kernel, updates, all_rows)
    if dense:
        note_unfused(dense, swept=True)
