"""The table-batched call that stands in a graph for many lookups, and its backward."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels, step, torch_internals
from .call import Lookup, Output, lay_out
from .gradient import Held, RowGradient, add_to_wrapper, form_all, require_plain_backward
from .kernels import reference
from .kernels.interface import Backend, BagGradients, Bags, Inputs, Layout, Piece, Pooling
from .sharding.tensor import Sharded, local_of
from .tables import Record, register, why_not_weight

ID_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Binding:
    """A call made ready for certain tables and input shapes, which `key` sums up."""

    key: object
    backend: Backend
    layout: Layout
    records: list[Record]
    sparse: list[bool]  # for each table: whether all its lookups ask for a sparse gradient
    frozen_outputs: list[int]
    shapes: list[torch.Size]  # of the tables
    # The last "tables" may be rows fetched from other ranks. For each: whether row i is simply bag i.
    fetched: Sequence[bool] = ()
    has_wrappers: bool = False  # whether some tables are `Sharded`, around the rows that are read

    def rows_of(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(local_of, tables)) if self.has_wrappers else tables


class TableBatchedLookup(nn.Module):
    """Called with the tables, then each lookup's ids, offsets and per-sample weights (or None)."""

    def __init__(
        self, names: Sequence[str], lookups: Sequence[Lookup], outputs: Sequence[Output], kernel: str
    ) -> None:
        super().__init__()
        self.names, self.lookups, self.outputs, self.kernel = names, lookups, outputs, kernel
        self.guarded = False  # whether Dynamo vouches for the inputs' dtypes and devices
        self._bindings: list[Binding | None] = [None]  # in a list, since a module is slow to assign to

    def extra_repr(self) -> str:
        return f"tables={list(self.names)}, lookups={len(self.lookups)}, outputs={len(self.outputs)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_bindings": [None]}

    def forward(
        self,
        tables: Sequence[Tensor],
        ids: Sequence[Tensor],
        offsets: Sequence[Tensor | None],
        weights: Sequence[Tensor | None],
    ) -> Sequence[Tensor]:
        with torch_internals.profiled("fxembed::lookup"):
            inputs = Inputs(ids, offsets, weights)
            binding = self.bind(tables, inputs)
            return pool_rows(binding, binding.backend.pack(binding.layout, inputs), tables, weights)

    def bind(self, tables: Sequence[Tensor], inputs: Inputs) -> Binding:
        ids_or_offsets = [ids if offsets is None else offsets for ids, offsets in zip(*inputs[:2])]
        # The kernels trust addresses and sizes, so the key has all that `_check` looks at. Dynamo's
        # guards may overlook a table whose `.data` was replaced, as by `module.to()`.
        key: list[object] = [tensor.shape for tensor in ids_or_offsets]
        key += [(id(t), t.shape, t.dtype, t.device, t.requires_grad, t.is_contiguous()) for t in tables]
        if not self.guarded:
            given = [tensor for tensors in inputs for tensor in tensors if tensor is not None]
            key += [(t.dtype, t.device, t.dim(), t.requires_grad, t.layout) for t in given]
        key += [w.shape == i.shape for i, _, w in zip(*inputs) if w is not None]
        if (binding := self._bindings[0]) is not None and binding.key == key:
            return binding
        records = [register(table, name) for table, name in zip(tables, self.names)]
        names = [record.name for record in records]
        for lookup, ids, offsets, weights in zip(self.lookups, *inputs):
            if problem := _check(lookup, tables[lookup.table], tables[0], ids, offsets, weights):
                raise ValueError(f"Cannot look up in table {names[lookup.table]!r}: {problem}.")
        backend, why = kernels.choose(self.kernel, tables[0].device, tables[0].dtype)
        for record in records:
            record.call, record.kernel, record.kernel_reason = id(self), backend.name, why
        step.install_hooks()
        dense = {lookup.table for lookup in self.lookups if not lookup.sparse}
        trained = [
            tables[lookup.table].requires_grad or (w is not None and w.requires_grad)
            for lookup, w in zip(self.lookups, inputs.weights)
        ]
        self._bindings[0] = binding = Binding(
            key,
            backend,
            lay_out(self.lookups, self.outputs, names, tables, inputs),
            records,
            [table not in dense for table in range(len(tables))],
            [at for at, output in enumerate(self.outputs) if not any(trained[i] for i in output.lookups)],
            [table.shape for table in tables],
        )
        return binding


def _check(
    lookup: Lookup, table: Tensor, first: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> str | None:
    """What Dynamo's guards rule out already, but a graph from another tracer may be given."""
    if (table.device, table.dtype) != (first.device, first.dtype):
        return "it has another device or dtype than the tables that it is batched with"
    return why_not_weight(table) or why_not_inputs(lookup, table, ids, offsets, weights)


def why_not_inputs(
    lookup: Lookup, table: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> str | None:
    for what, tensor in (("ids", ids), ("offsets", offsets), ("per-sample weights", weights)):
        if tensor is None:
            continue
        if tensor.is_nested or tensor.layout != torch.strided:
            return f"its {what} are a nested or sparse tensor"
        if not torch_internals.is_plain(tensor):
            return f"its {what} are a tensor subclass"
        if tensor.device != table.device:
            return f"it is on {table.device}, but its {what} are on {tensor.device}"
        if tensor.dtype not in ((table.dtype,) if tensor is weights else ID_DTYPES):
            return f"its {what} have dtype {tensor.dtype}"
    if offsets is not None and (ids.dim(), offsets.dim()) != (1, 1):
        return "its ids and offsets are not both 1-D"
    if offsets is None and lookup.pooling != Pooling.NONE and ids.dim() != 2:
        return "its ids have no offsets, and are not 2-D"
    if weights is not None and not torch_internals.is_fake(ids) and weights.shape != ids.shape:
        return "its per-sample weights are not shaped as its ids"
    return None


def pool_rows(
    binding: Binding, bags: Bags, tables: Sequence[Tensor], weights: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """A call's outputs from its packed inputs, through autograd if that is on."""
    if torch.is_grad_enabled():
        return _PoolRows.apply(binding, bags, *tables, *[w for w in weights if w is not None])
    return binding.backend.lookup(bags, binding.rows_of(tables))


class _PoolRows(torch.autograd.Function):
    """Takes the tables, then the per-sample weights of the lookups that have them."""

    @staticmethod
    def forward(ctx: Any, binding: Binding, bags: Bags, *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(binding.records)
        ctx.rows = binding.rows_of(tensors[:count])
        outputs = binding.backend.lookup(bags, ctx.rows)
        # Not `save_for_backward`: outputs may get their gradients in separate backward passes, and only
        # the gradient of per-sample weights needs its table to stay as it is.
        ctx.binding, ctx.bags, ctx.tables, ctx.weights = binding, bags, tensors[:count], tensors[count:]
        ctx.waiting = set(range(len(outputs))).difference(binding.frozen_outputs)
        features = [binding.layout.features[index] for index in _weighted(bags)] if ctx.weights else []
        learned = [f.table for f, need in zip(features, ctx.needs_input_grad[2 + count :]) if need]
        ctx.versions = {table: torch_internals.version(ctx.rows[table]) for table in learned}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[at] for at in binding.frozen_outputs))
        return tuple(outputs)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        binding, tables, rows, needed = ctx.binding, ctx.tables, ctx.rows, ctx.needs_input_grad[2:]
        given = {at: gradient for at, gradient in enumerate(output_gradients) if gradient is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if binding.has_wrappers:
            require_plain_backward(table for table, need in zip(tables, needed) if need)
        bags, weights = _take_inputs(ctx, given)
        if torch.is_grad_enabled() or not torch_internals.has_memory(next(iter(given.values()))):
            return None, None, *_differentiable_backward(bags, rows, weights, needed, output_gradients)
        gradients = binding.backend.gather(bags, output_gradients)
        results: list[Tensor | None] = [None] * len(needed)
        if weights:
            flat = binding.backend.weight_gradients(gradients, rows).to(binding.layout.dtype)
            for at, (index, like) in enumerate(zip(_weighted(bags), weights), len(tables)):
                if needed[at] and output_gradients[binding.layout.features[index].output] is not None:
                    results[at] = flat[slice(*bags.id_starts[index : index + 2])].view(like.shape)
        _deliver(binding, tables, gradients, output_gradients, needed, results)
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
            name = ctx.binding.records[table].name
            raise RuntimeError(
                f"Table {name!r} was modified by an inplace operation since its weighted lookup."
            )
    if not torch_internals.backward_keeps_the_graph():
        ctx.waiting.difference_update(outputs)
        if not ctx.waiting:
            ctx.bags, ctx.weights, ctx.tables, ctx.rows = None, None, (), ()
    return bags, weights


def _deliver(
    binding: Binding,
    tables: Sequence[Tensor],
    gradients: BagGradients,
    output_gradients: Sequence[Tensor | None],
    needed: Sequence[bool],
    results: list[Tensor | None],
) -> None:
    """Add to each `table.grad` directly where autograd would only do the same; else fill in `results`."""
    backend, dtype, device = binding.backend, binding.layout.dtype, binding.layout.device
    all_pieces: list[list[Piece]] = [[] for _ in tables]
    for index, feature in enumerate(binding.layout.features):
        if output_gradients[feature.output] is not None:
            all_pieces[feature.table].append((gradients, index))
    plain = torch_internals.backward_fills_every_grad()
    distributed = torch_internals.is_distributed()
    own = len(tables) - len(binding.fetched)
    to_form = {}
    for at, pooled in enumerate(binding.fetched, own):
        held = Held(binding.records[at], backend, tables[at].shape, dtype, device, False, all_pieces[at])
        if held.pieces and needed[at] and pooled:
            results[at] = functools.reduce(torch.add, held.values())
        elif held.pieces and needed[at]:
            to_form[at] = held
    form_all(to_form.values())
    for at, held in to_form.items():
        results[at] = held.formed
    for at, (table, record, shape, sparse, pieces) in enumerate(
        zip(tables[:own], binding.records, binding.shapes, binding.sparse, all_pieces)
    ):
        if not (pieces and needed[at] and table.requires_grad):
            continue
        held = Held(record, backend, shape, dtype, device, sparse, pieces)
        if isinstance(table, Sharded):
            add_to_wrapper(table, replace(held, shape=table.local.shape, sparse=False))
        elif not plain:
            results[at] = held.form("its gradient was asked for through `autograd.grad` or `inputs=`")
        elif torch_internals.is_watched(table):
            results[at] = held.form("its weight has a gradient hook, or is computed")
        elif sparse and distributed:
            results[at] = held.form("DistributedDataParallel needs a real sparse gradient")
        elif (present := table.grad) is None:
            table.grad = RowGradient.of(held)
        elif type(present) is RowGradient and present.held.formed is None:
            present.held.pieces += pieces
            present.held.sparse &= sparse
        else:
            results[at] = held.form(
                "it had a full gradient already: from a regulariser or a tied layer that reads the weight "
                "directly, or kept by `zero_grad(set_to_none=False)`"
            )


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
