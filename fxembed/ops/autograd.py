"""A batched call under autograd: its backward leaves each table a `RowGradient`."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels import reference
from ..kernels.interface import BagGradients, Bags, Piece
from ..tables.gradient import ALL_REDUCED, add_to_weight, add_to_wrapper, require_plain_backward
from ..tables.lazy_gradient import LazyGradient, materialize_all
from ..tables.watch import WatchedWeight, after_backward
from ..tables.weight import is_wrapped, local_of
from ..torch_internals import dynamo
from ..utils.reasons import Reason
from .spec import LookupPlan

_ASKED_FOR = Reason(
    "its gradient was asked for through `autograd.grad` or `inputs=`", "Call a plain loss.backward()"
)
_WATCHED = Reason(
    "its weight has a gradient hook, or is computed",
    "Remove the hook from the weight, and make the weight a plain parameter",
)
_SPARSE_FOR_DDP = Reason("DistributedDataParallel needs a real sparse gradient", ALL_REDUCED.advice)


def pool_rows(
    plan: LookupPlan, bags: Bags, tables: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """A call's outputs from its packed inputs, through autograd if that is on."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return _PoolRows.apply(plan, bags, *tables, *[w for w in weights if w is not None])
    return plan.backend.lookup(bags, plan.rows_of(tables))


class _PoolRows(torch.autograd.Function):
    """Takes the tables, then the per-sample weights of the lookups that have them."""

    @staticmethod
    def forward(ctx: Any, plan: LookupPlan, bags: Bags, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(plan.statuses)
        ctx.rows = plan.rows_of(tensors[:count])
        outputs = plan.backend.lookup(bags, ctx.rows)
        # Not `save_for_backward`: outputs may get their gradients in separate backward passes, and only
        # the gradient of per-sample weights needs its table to stay as it is.
        ctx.plan, ctx.bags, ctx.tables, ctx.weights = plan, bags, tensors[:count], tensors[count:]
        ctx.progress = dynamo.progress()
        ctx.waiting = set(range(len(outputs))).difference(plan.frozen_outputs)
        features = [plan.layout.features[index] for index in _weighted(bags)] if ctx.weights else []
        learned = [f.table for f, need in zip(features, ctx.needs_input_grad[2 + count :]) if need]
        ctx.versions = {table: torch_internals.version(ctx.rows[table]) for table in learned}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[at] for at in plan.frozen_outputs))
        return tuple(outputs)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, tables, rows, needed = ctx.plan, ctx.tables, ctx.rows, ctx.needs_input_grad[2:]
        ctx.progress.ran_backward = True
        given = {at: gradient for at, gradient in enumerate(output_gradients) if gradient is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if plan.has_wrappers:
            require_plain_backward(table for table, need in zip(tables, needed) if need)
        bags, weights = _take_inputs(ctx, given)
        if torch.is_grad_enabled() or not torch_internals.has_memory(next(iter(given.values()))):
            return None, None, *_differentiable_backward(bags, rows, weights, needed, output_gradients)
        output_gradients = tuple(g if g is None else torch_internals.in_memory(g) for g in output_gradients)
        gradients = plan.backend.gather(bags, output_gradients)
        results: list[Tensor | None] = [None] * len(needed)
        if weights:
            flat = plan.backend.weight_gradients(gradients, rows).to(plan.layout.dtype)
            for at, (index, like) in enumerate(zip(_weighted(bags), weights), len(tables)):
                if needed[at] and output_gradients[plan.layout.features[index].output] is not None:
                    results[at] = flat[slice(*bags.id_starts[index : index + 2])].view(like.shape)
        _deliver(plan, tables, gradients, output_gradients, needed, results)
        return None, None, *results


def _take_inputs(ctx: Any, outputs: Iterable[int]) -> tuple[Bags, Sequence[Tensor]]:
    """The packed inputs, and the per-sample weights if any are learned. The last backward frees them."""
    bags, weights = ctx.bags, ctx.weights if ctx.versions else ()
    if bags is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass retain_graph=True first."
        )
    for table, version in ctx.versions.items():
        if torch_internals.version(ctx.rows[table]) != version:
            name = ctx.plan.layout.names[table]
            raise RuntimeError(
                f"Table {name!r} was modified by an inplace operation since its weighted lookup."
            )
    if not torch_internals.backward_keeps_the_graph():
        ctx.waiting.difference_update(outputs)
        if not ctx.waiting:
            ctx.bags, ctx.weights, ctx.tables, ctx.rows = None, None, (), ()
    return bags, weights


def _deliver(
    plan: LookupPlan,
    tables: Sequence[Tensor],
    gradients: BagGradients,
    output_gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
    results: list[Tensor | None],
) -> None:
    """Add to each `table.grad` directly where autograd would only do the same; else fill in `results`."""
    backend, dtype, device = plan.backend, plan.layout.dtype, plan.layout.device
    all_pieces: list[list[Piece]] = [[] for _ in tables]
    all_sparse = [True] * len(tables)  # only the lookups that have a gradient count
    for index, feature in enumerate(plan.layout.features):
        if output_gradients[feature.output] is not None:
            all_pieces[feature.table].append((gradients, index))
            if index in plan.dense:
                all_sparse[feature.table] = False
    plain = torch_internals.backward_fills_every_grad()
    distributed = torch_internals.is_distributed()
    own = len(tables) - len(plan.fetched)
    if plan.fetched:
        results[own : len(tables)] = _of_fetched_rows(plan, tables[own:], all_pieces[own:], needed[own:])
    for at, table, status, shape, sparse, pieces, need in zip(
        range(own), tables, plan.statuses, plan.shapes, all_sparse, all_pieces, needed
    ):
        if type(table) is WatchedWeight:
            after_backward(table, status)
        if not (pieces and need and table.requires_grad):
            continue
        lazy = LazyGradient(status, backend, shape, dtype, device, sparse, pieces)
        if plan.implicit and any(index in plan.implicit for _, index in pieces):
            lazy.listed = [piece for piece in pieces if piece[1] not in plan.implicit]
        if plan.has_wrappers and is_wrapped(table):
            add_to_wrapper(table, replace(lazy, shape=local_of(table).shape, sparse=False))
        elif not plain:
            results[at] = lazy.materialize(_ASKED_FOR)
        elif torch_internals.is_watched(table):
            results[at] = lazy.materialize(_WATCHED)
        elif sparse and distributed:
            results[at] = lazy.materialize(_SPARSE_FOR_DDP)
        else:
            results[at] = add_to_weight(table, lazy)


def _of_fetched_rows(
    plan: LookupPlan, tables: Sequence[Tensor], all_pieces: Sequence[list[Piece]], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Their gradients are sent to other ranks, so they are real tensors."""
    layout, statuses = plan.layout, plan.statuses[-len(tables) :]
    gradients = [
        LazyGradient(status, plan.backend, table.shape, layout.dtype, layout.device, False, pieces * need)
        for status, table, pieces, need in zip(statuses, tables, all_pieces, needed)
    ]
    materialize_all([lazy for lazy, pooled in zip(gradients, plan.fetched) if lazy.pieces and not pooled])
    return [
        functools.reduce(torch.add, lazy.values()) if lazy.pieces and pooled else lazy.materialized
        for lazy, pooled in zip(gradients, plan.fetched)
    ]


def _weighted(bags: Bags) -> list[int]:
    return [index for index, weighted in enumerate(bags.weighted) if weighted]


def _differentiable_backward(
    bags: Bags,
    tables: Sequence[Tensor],
    weights: Sequence[Tensor],
    needed: Sequence[bool],
    output_gradients: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """For `create_graph` and `is_grads_batched`: redo the lookup in plain PyTorch, and differentiate that."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        outputs, aliases = _lookup_in_torch(bags, tables, weights)
    pairs = [(out, g) for out, g in zip(outputs, output_gradients) if g is not None and out.requires_grad]
    wanted = [alias for alias, need in zip(aliases, needed) if need]
    outs, grads = [out for out, _ in pairs], [g for _, g in pairs]
    results = iter(torch.autograd.grad(outs, wanted, grads, create_graph=create_graph, allow_unused=True))
    return [next(results) if need else None for need in needed]


def _lookup_in_torch(
    bags: Bags, tables: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    aliases = [tensor.view_as(tensor) for tensor in (*tables, *weights)]  # stop at these, not their sources
    if weights:
        assert bags.weights is not None
        bags = replace(bags, weights=bags.weights.clone())
        for index, alias in zip(_weighted(bags), aliases[len(tables) :]):
            bags.weights[slice(*bags.id_starts[index : index + 2])] = alias.flatten()  # type: ignore[index]
    return reference.BACKEND.lookup(bags, aliases[: len(tables)]), aliases
