"""A batched call under autograd: its backward leaves each table a `RowGradient`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels import reference
from ..kernels.interface import BagGradients, Bags
from ..optim.lagging import read_rows, up_to_date
from ..torch_internals import dynamo
from ..torch_internals.hooks import hooks_on, hooks_registered, is_wanted
from ..torch_internals.ownership import with_ownership
from ..torch_internals.traps import raw_tensor
from ..utils.devices import is_capturing
from .delivery import deliver, deliver_at_once, have_no_hooks, hooks_of, require_plain_backward
from .spec import LookupPlan

# Finding out whether a gradient has to be copied costs as much as copying so many values, or as a launch.
_SMALL_OUTPUT, _FEW_OUTPUTS = 4096, 4


def pool_rows(
    plan: LookupPlan, bags: Bags, tables: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """A call's outputs from its packed inputs, through autograd if that is on."""
    for status in plan.statuses if is_capturing(plan.layout.device) else ():
        status.is_in_cuda_graph = True
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _look_up(plan, bags, plan.rows_of(tables))
    inputs: Any = [*tables, *[weights[at] for at in plan.weighted]] if plan.weighted else tables
    if len(plan.layout.shapes) == 1 or len(groups := _independent_outputs(plan, inputs)) < 2:
        return _apply(plan, bags, None, *inputs)
    with torch.no_grad():
        outputs = _look_up(plan, bags, plan.rows_of(tables))
    apart = frozenset().union(*groups)
    for own, places in groups.items():
        attached = [
            raw_tensor(x).detach() if at in apart and at not in own else x for at, x in enumerate(inputs)
        ]
        share = [output if at in places else None for at, output in enumerate(outputs)]
        results = _apply(plan, bags, share, *attached)
        outputs = [result if at in places else outputs[at] for at, result in enumerate(results)]
    return outputs


def _look_up(plan: LookupPlan, bags: Bags, rows: Sequence[Tensor]) -> list[Tensor]:
    if plan.has_wrappers:
        return read_rows(plan.backend.lookup, plan.backend, bags, rows)
    return plan.backend.lookup(bags, up_to_date(bags, rows))


def _weight_gradients(plan: LookupPlan, gradients: BagGradients, rows: Sequence[Tensor]) -> Tensor:
    def kernel(bags: Bags, tables: Sequence[Tensor]) -> Tensor:
        given = gradients if bags is gradients.bags else BagGradients(bags, gradients.values)
        return plan.backend.weight_gradients(given, tables)

    return read_rows(kernel, plan.backend, gradients.bags, rows)


def is_shared_freely(tensor: Tensor) -> bool:
    """Whether nobody can tell if backward visits its node with no gradient."""
    return not hooks_on(tensor) or getattr(tensor.grad_fn, "has_no_witness", False)


def _independent_outputs(plan: LookupPlan, inputs: Sequence[Tensor]) -> dict[frozenset[int], set[int]]:
    """The outputs, by which of those inputs they have that would notice another output's backward.

    That would free the graph of learned per-sample weights, and call a table's hooks with None.
    """
    count, features = len(plan.statuses), plan.layout.features
    if len(inputs) == count and plan.recipients and have_no_hooks(plan.recipients, inputs):
        return {}
    tables, registered = zip(range(count - len(plan.fetched)), inputs, plan.statuses), hooks_registered()
    hooked = {at for at, table, status in tables if hooks_of(table, status, registered)}
    if not hooked and len(inputs) == count:
        return {}
    own: list[set[int]] = [set() for _ in plan.layout.shapes]
    for f in features:
        own[f.output] |= hooked & {f.table}
    for at, index in enumerate(plan.weighted, count):
        if inputs[at].requires_grad:
            own[features[index].output].add(at)
    groups = defaultdict(set)
    for output, places in enumerate(own):
        groups[frozenset(places)].add(output)
    return groups


class _PoolRows(torch.autograd.Function):
    """Takes the tables, then the per-sample weights of the lookups that have them.

    `share`: if several nodes serve the call, this one's outputs, with None for the others'.
    """

    @staticmethod
    def forward(ctx: Any, plan: LookupPlan, bags: Bags, share: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(plan.statuses)
        tables, weights = tensors[:count], tensors[count:]
        rows = plan.rows_of(tables)
        outputs = share or _look_up(plan, bags, rows)
        # Not `save_for_backward`: outputs may get their gradients in separate backward passes, and only
        # the gradient of per-sample weights needs its table to stay as it is.
        ctx.plan, ctx.bags, ctx.tables, ctx.rows, ctx.weights = plan, bags, tables, rows, weights
        ctx.progress, ctx.versions = dynamo.progress(), {}
        ctx.has_no_witness = ctx.has_all_tables = not share
        ctx.wants_to_own = len(outputs) <= _FEW_OUTPUTS or plan.layout.sizes[1] > _SMALL_OUTPUT * len(outputs)
        ctx.waiting = {at for at, output in enumerate(outputs) if output is not None}
        if weights:
            needs = zip(plan.weighted, ctx.needs_input_grad[3 + count :])
            learned = [plan.layout.features[index].table for index, need in needs if need]
            ctx.versions = {table: torch_internals.version(rows[table]) for table in learned}
            ctx.has_no_witness &= not learned
        if plan.frozen_outputs:
            ctx.mark_non_differentiable(
                *(outputs[at] for at in ctx.waiting.intersection(plan.frozen_outputs))
            )
            ctx.waiting.difference_update(plan.frozen_outputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @with_ownership
    @torch_internals.outside_dynamo
    def backward(
        ctx: Any, owned: bool, output_gradients: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, ...]:
        plan, tables, rows, needed = ctx.plan, ctx.tables, ctx.rows, ctx.needs_input_grad[3:]
        ctx.progress.ran_backward = True
        given = {at: gradient for at, gradient in enumerate(output_gradients) if gradient is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if plan.has_wrappers:
            require_plain_backward(tables)
        bags, weights = _take_inputs(ctx, given)
        if torch.is_grad_enabled() or not all(map(torch_internals.has_memory, given.values())):
            needed = [need and is_wanted(edge[0]) for need, edge in zip(needed, ctx.next_functions)]
            return None, None, None, *_differentiable_backward(plan, bags, rows, weights, needed, given)
        output_gradients = [g if g is None else torch_internals.in_memory(g) for g in output_gradients]
        gradients = plan.backend.gather(bags, output_gradients, bool(owned))
        of_weights: list[Tensor | None] = [None] * (len(needed) - len(tables))
        if weights:
            flat = _weight_gradients(plan, gradients, rows).to(plan.layout.dtype)
            for at, (index, like) in enumerate(zip(plan.weighted, weights)):
                if needed[len(tables) + at] and plan.layout.features[index].output in given:
                    of_weights[at] = flat[slice(*bags.id_starts[index : index + 2])].view(like.shape)
        is_whole = len(given) + len(plan.frozen_outputs) == len(output_gradients) and ctx.has_all_tables
        if is_whole and plan.recipients and deliver_at_once(plan.recipients, tables, gradients):
            return *(None,) * (3 + len(tables)), *of_weights
        return None, None, None, *deliver(ctx, plan, tables, gradients, output_gradients, needed), *of_weights


_apply = torch_internals.applier(_PoolRows)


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
    layout = bags.layout
    for index in ctx.plan.weighted if weights else ():  # the kernel reads them all
        now = ctx.rows[(f := layout.features[index]).table]
        was = (f.rows, f.width), layout.dtype, layout.device, True
        if (now.shape, now.dtype, now.device, now.is_contiguous()) != was:
            raise RuntimeError(f"Table {layout.names[f.table]!r} was converted since its weighted lookup.")
    if not torch_internals.backward_keeps_the_graph():
        ctx.waiting.difference_update(outputs)
        if not ctx.waiting:
            ctx.bags, ctx.weights, ctx.tables, ctx.rows = None, None, (), ()
    return bags, weights


def _differentiable_backward(
    plan: LookupPlan,
    bags: Bags,
    tables: Sequence[Tensor],
    weights: Sequence[Tensor],
    needed: Sequence[bool],
    given: dict[int, Tensor],
) -> list[Tensor | None]:
    """For `create_graph` and unusual gradients: redo the lookup in plain PyTorch, and differentiate that."""
    create_graph = torch.is_grad_enabled()
    for status in plan.statuses:
        status.needs_batching = True
    with torch.enable_grad():
        outputs, aliases = _lookup_in_torch(bags, tables, dict(zip(plan.weighted, weights)))
    given = {at: g.to_dense() if g.is_sparse else g for at, g in given.items() if outputs[at].requires_grad}
    wanted = [alias for alias, need in zip(aliases, needed) if need]
    outs, grads = [outputs[at] for at in given], list(given.values())
    found = iter(
        wanted and torch.autograd.grad(outs, wanted, grads, create_graph=create_graph, allow_unused=True)
    )
    results = [next(found) if need else None for need in needed]
    for at, dense in enumerate(results[: len(tables) - len(plan.fetched)]):
        own = {i: f for i, f in enumerate(plan.layout.features) if f.table == at and f.output in given}
        if not own:
            results[at] = None
        elif dense is not None and plan.dense.isdisjoint(own):
            ids = torch.cat([bags.of(i)[0][bags.of(i)[0] != f.padding] for i, f in own.items()]).unique()
            results[at] = torch.sparse_coo_tensor(ids[None], dense[ids], dense.shape, check_invariants=False)
    return results


def _lookup_in_torch(
    bags: Bags, tables: Sequence[Tensor], weights: dict[int, Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    aliases = [t.view_as(t) for t in (*tables, *weights.values())]  # stop at these, not their sources
    if weights:
        assert bags.weights is not None
        bags = replace(bags, weights=bags.weights.clone())
        for index, alias in zip(weights, aliases[len(tables) :]):
            bags.weights[slice(*bags.id_starts[index : index + 2])] = alias.flatten()  # type: ignore[index]
    return reference.BACKEND.lookup(bags, aliases[: len(tables)]), aliases
