"""Giving tables their gradients: straight to `.grad`, where autograd would only do the same."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import Backend, BagGradients, Piece
from ..tables import graphed
from ..tables.accumulation import add_to_weight, add_to_wrapper
from ..tables.gradient import ALL_REDUCED, RowGradient
from ..tables.lazy_gradient import LazyGradient, adding, materialize_all
from ..tables.recipients import Recipients
from ..tables.table import Table, TableStatus
from ..tables.watch import WATCHED, after_backward
from ..tables.weight import is_wrapped
from ..torch_internals.hooks import Hooks, hooks_on, hooks_on_accumulator, hooks_registered, is_wanted
from ..utils.devices import is_capturing
from ..utils.reasons import Reason
from .spec import Lookup, LookupPlan

_ASKED_FOR = Reason(
    "its gradient was asked for through `autograd.grad` or `inputs=`", "Call a plain loss.backward()"
)
_WATCHED = Reason(
    "its weight has a gradient hook, or is computed",
    "Remove the hook from the weight, and make the weight a plain parameter",
)
_ANOMALY = Reason("anomaly detection checks the whole of a gradient that is not finite", "Find the NaN")
_SPARSE_FOR_DDP = Reason("DistributedDataParallel needs a real sparse gradient", ALL_REDUCED.advice)


def recipients_of(
    lookups: Sequence[Lookup], weights: Sequence[Tensor], tables: Sequence[Table], backend: Backend
) -> Recipients | None:
    features: dict[int, Any] = defaultdict(list)
    for index, lookup in enumerate(lookups):
        if weights[lookup.table].requires_grad:
            features[lookup.table].append(index)
    if not features or any(map(is_wrapped, weights)) or len(set(map(id, weights))) < len(weights):
        return None
    blanks, like = [], (weights[0].dtype, weights[0].device)
    for at, own in features.items():
        sparse, listed = all(lookups[i].sparse for i in own), [i for i in own if not lookups[i].implicit]
        blanks.append(LazyGradient(tables[at].status, backend, weights[at].shape, *like, sparse, own))
        blanks[-1].listed = None if listed == own else listed
    return Recipients(list(features), blanks, tables[next(iter(features))])


def have_no_hooks(recipients: Recipients, weights: Sequence[Tensor]) -> bool:
    """Given all the call's tables."""
    if recipients.unhooked_at != (registered := hooks_registered()):
        statuses = (blank.status for blank in recipients.blanks)
        if any(map(hooks_of, recipients.among(weights), statuses, repeat(registered))):
            return False
        recipients.unhooked_at = registered
    return True


def deliver_at_once(recipients: Recipients, weights: Sequence[Tensor], gradients: BagGradients) -> bool:
    """As `deliver`, where all outputs have a gradient. False, with nothing done, if any table is special."""
    return (
        torch_internals.backward_fills_every_grad()
        and not (torch.is_inference_mode_enabled() or _is_an_anomaly(gradients))
        and not is_capturing(gradients.bags.layout.device)
        and not (recipients.has_sparse and torch_internals.is_distributed())
        and have_no_hooks(recipients, weights)
        and recipients.take(recipients.among(weights), gradients)
    )


def deliver(
    node: Any,
    plan: LookupPlan,
    tables: Sequence[Tensor],
    gradients: BagGradients,
    output_gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Returns what is left to autograd. `node` is the call's, whose first inputs are the tables."""
    backend, dtype, device = plan.backend, plan.layout.dtype, plan.layout.device
    all_pieces: list[list[Piece]] = [[] for _ in tables]
    all_sparse = [True] * len(tables)  # only the lookups that have a gradient count
    for index, feature in enumerate(plan.layout.features):
        if output_gradients[feature.output] is not None:
            all_pieces[feature.table].append((gradients, index))
            if index in plan.dense:
                all_sparse[feature.table] = False
    if not (plain := torch_internals.backward_fills_every_grad()):
        needed = [need and is_wanted(edge[0]) for need, edge in zip(needed, node.next_functions)]
    distributed, registered = torch_internals.is_distributed(), hooks_registered()
    checks_for_nan, captures = _is_an_anomaly(gradients), is_capturing(device)
    own = len(tables) - len(plan.fetched)
    results: list[Tensor | None] = [None] * own
    with adding:
        for at, table, status, shape, sparse, pieces, need in zip(
            range(own), tables, plan.statuses, plan.shapes, all_sparse, all_pieces, needed
        ):
            if type(table) in WATCHED:
                after_backward(table, status)
            if plan.has_wrappers and is_wrapped(table):
                if pieces and need:
                    _deliver_to_wrapper(table, plan, pieces)
                continue
            if not (pieces and need and table.requires_grad):
                continue
            lazy = LazyGradient(status, backend, shape, dtype, device, sparse, pieces)
            if plan.implicit and any(index in plan.implicit for _, index in pieces):
                lazy.listed = [piece for piece in pieces if piece[1] not in plan.implicit]
            if captures:
                graphed.note(lazy)
                if type(present := table.grad) is RowGradient:
                    graphed.note_addition(present.lazy, plan.layout.names[at])
            hooks = hooks_of(table, status, registered)
            if not plain:
                results[at] = lazy.materialize(_ASKED_FOR)
            elif sparse and distributed:
                results[at] = lazy.materialize(_SPARSE_FOR_DDP)
            elif checks_for_nan:
                results[at] = lazy.materialize(_ANOMALY)
            elif not hooks:
                results[at] = add_to_weight(table, lazy)
            elif hooks is Hooks.AFTER and not sparse and table.grad is None:
                results[at] = RowGradient.of(lazy)  # autograd takes it as it is, and then runs the hooks
            else:
                results[at] = lazy.materialize(_WATCHED)
    if plan.fetched:
        results += _of_fetched_rows(plan, tables[own:], all_pieces[own:], needed[own:])
    return results


def _deliver_to_wrapper(weight: Any, plan: LookupPlan, pieces: list[Piece]) -> None:
    with torch_internals.without_torch_function():
        if not weight.requires_grad:
            return
    like = weight.local.shape, plan.layout.dtype, plan.layout.device
    lazy = LazyGradient(weight.table.status, plan.backend, *like, False, pieces)
    if plan.implicit and any(index in plan.implicit for _, index in pieces):
        lazy.listed = [piece for piece in pieces if piece[1] not in plan.implicit]
    add_to_wrapper(weight, lazy)


def _is_an_anomaly(gradients: BagGradients) -> bool:
    """Whether anomaly detection might find a NaN in a table's gradient. Some libraries always have it on."""
    if not torch.is_anomaly_enabled():
        return False
    bags = gradients.bags
    values = (v for at in range(len(bags.layout.features)) for v in (gradients.of(at), bags.of(at)[2]))
    return not all(each.isfinite().all() for each in values if each is not None)


def hooks_of(weight: Tensor, status: TableStatus, registered: int | None = None) -> Hooks:
    """On a weight or its accumulator. `registered`: `hooks_registered()`, if it is at hand."""
    if status.unhooked_at == (registered := hooks_registered() if registered is None else registered):
        return hooks_on(weight)
    with torch_internals.without_torch_function():
        if not (found := hooks_on_accumulator(weight)) and weight.requires_grad:
            status.unhooked_at = registered
    return max(found, hooks_on(weight))


def require_plain_backward(weights: Iterable[Any]) -> None:
    with torch_internals.without_torch_function():  # for speed
        _require_plain_backward(weights)


def _require_plain_backward(weights: Iterable[Any]) -> None:
    plain = torch_internals.backward_fills_every_grad() and not torch.is_grad_enabled()
    for weight in weights:
        if not is_wrapped(weight) or not weight.requires_grad:
            continue
        hooks, store = hooks_of(weight, weight.table.status), weight.store
        # An accumulator's later hooks do run, but before the gradient has come from other ranks.
        is_hooked = hooks and (hooks_on(weight) or hooks is Hooks.BEFORE or store.group)
        if not plain or (is_hooked and weight.is_leaf):
            raise RuntimeError(
                f"Table {store.name!r} is {store.kind}, so only a plain `backward()` gives it a gradient: "
                "gradient hooks, `autograd.grad`, `inputs=` and `create_graph` cannot have it. "
                f"{store.remedy}."
            )


def _of_fetched_rows(
    plan: LookupPlan, tables: Sequence[Tensor], all_pieces: Sequence[list[Piece]], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Their gradients are sent to other ranks, so they are real tensors."""
    layout, statuses = plan.layout, plan.statuses[-len(tables) :]
    if all(plan.fetched) and all(needed) and set(map(len, all_pieces)) == {1}:
        return [gradients.of(index) for [(gradients, index)] in all_pieces]
    gradients = [
        LazyGradient(status, plan.backend, table.shape, layout.dtype, layout.device, False, pieces * need)
        for status, table, pieces, need in zip(statuses, tables, all_pieces, needed)
    ]
    materialize_all([lazy for lazy, pooled in zip(gradients, plan.fetched) if lazy.pieces and not pooled])
    return [
        functools.reduce(torch.add, lazy.values()) if lazy.pieces and pooled else lazy.materialized
        for lazy, pooled in zip(gradients, plan.fetched)
    ]
