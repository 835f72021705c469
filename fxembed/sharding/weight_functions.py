"""What a `TableWeight` does above the dispatcher: reads that have a gradient, and those that need memory.

A read asks nothing of the other ranks. Its backward is collective, and averages their gradients as DDP would.
"""

import inspect
import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import torch_internals
from ..kernels.interface import sum_of_bags
from ..ops.delivery import require_plain_backward
from ..ops.eager import INDEXED, are_indices, from_the_start, indexed_by, lookup_for
from ..tables.operators.local import dispatch, set_gradient
from ..tables.operators.rows import own_part, read_rows, read_whole
from ..tables.operators.views import NEED_MEMORY, WeightView, read_only
from ..tables.table import store_of
from ..tables.weight import NeedsViewError, NeedsWholeError, TableWeight, is_wrapped, stored_shape, wrap_like
from ..torch_internals import tree_map_only
from .local_lookup import add_gradient
from .lookup import look_up_alone

_SET_GRADIENT = Tensor.grad.__set__  # type: ignore[union-attr]
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_LOOKUPS = {function: inspect.signature(function) for function in (F.embedding, F.embedding_bag)}


def install() -> None:
    TableWeight.functions, TableWeight.operators, TableWeight.read_whole = run, dispatch, read_whole
    TableWeight.read_stored = _read_stored


def run(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    first: Any = args[0] if args else None
    if func == _SET_GRADIENT:
        return func(*args) if args[1] is None or args[1] is args[0].grad else set_gradient(*args)
    if is_wrapped(first):
        if name in ("__getitem__", "__setitem__") and _is_one_raw_id(first, args[1]):
            found = run(func, (first, [int(args[1])], *args[2:]), kwargs)
            return None if found is None else found[0]
        if name in NEED_MEMORY:
            whole = read_whole(first, f"`{name.strip('_')}`").requires_grad_(
                first.requires_grad and name != "tolist"
            )
            return read_only(func(whole, *args[1:], **kwargs))
        if name in ("data_ptr", "untyped_storage", "storage"):
            return _address(func, first)
        if "dropout" in name and kwargs.get("training", True) and not kwargs.get("inplace"):
            return func(
                _Read.apply(first, None, f"`{name}`"), *args[1:], **kwargs
            )  # each rank has its own mask
        if first.requires_grad and torch.is_grad_enabled():
            if name in ("view_as", "expand_as") and args[1] is first:  # the usual way to its accumulator node
                return _Read.apply(first, None, None)
            if (total := _total(name, func, first, args[1:], kwargs)) is not None:
                return total
            if (rows := _indexed(name, args, kwargs)) is not None:
                return rows
    if func in _LOOKUPS and (rows := _looked_up(func, args, kwargs)) is not None:
        return rows
    try:
        return func(*args, **kwargs)
    except NeedsWholeError as error:
        is_view = type(error) is NeedsViewError and not any(map(_may_be_refilled, args))
        use = None if is_view else f"`{name.strip('_')}`"
    args, kwargs = tree_map_only(TableWeight, lambda tensor: _Read.apply(tensor, None, use), (args, kwargs))
    return func(*args, **kwargs)


def _is_one_raw_id(tensor: TableWeight, index: Any) -> bool:
    """Unless torch can make a view of its row, which it would check against the module's shape."""
    is_tensor = type(index) is Tensor and not index.dim() and index.dtype in (torch.int32, torch.int64)
    if not (tensor.store.takes_any_id and (is_tensor or type(index) is int)):
        return False
    return (tensor.requires_grad and torch.is_grad_enabled()) or not 0 <= index < len(tensor)


def _may_be_refilled(tensor: Any) -> bool:
    """By a later lookup, before backward reads a view of it."""
    return is_wrapped(tensor) and tensor.store.maps_ids


def _address(func: Any, tensor: TableWeight) -> Any:
    """Writers such as safetensors take the bytes of a `state_dict`'s entries, which then keep a copy."""
    if isinstance(tensor, nn.Parameter) or torch_internals.is_fake(tensor.local) or tensor.store.maps_ids:
        return 0 if func.__name__ == "data_ptr" else func(tensor)
    version = tensor.store.recipe_of(tensor), TableWeight.writes[0]
    if tensor.in_memory is None or tensor.in_memory[0] != version:
        tensor.in_memory = version, read_whole(tensor, f"`{func.__name__}`")
    return func(tensor.in_memory[1])


def _indexed(name: str, args: Any, kwargs: Any) -> Tensor | None:
    weight, index = indexed_by(name, args, kwargs) or (None, None)
    if not isinstance(weight, nn.Parameter):
        return None
    if type(index) in (int, slice):
        view = weight.detach()[index]
        rows = (
            _Read.apply(weight, view.ids, "" if _may_be_refilled(weight) else None)
            if isinstance(view, WeightView)
            else None
        )
        return rows[0] if rows is not None and type(index) is int else rows
    if type(index) is list and set(map(type, index)) == {int}:
        index = torch.tensor(index)
    if not isinstance(index, Tensor) or not are_indices(name, index):
        return None
    if store_of(weight).takes_any_id:  # or its ids would never get rows
        return look_up_alone(INDEXED, weight, index.to(weight.device), None, None)  # type: ignore[arg-type]
    ids = (
        index.to(weight.device)
        if name == "index_select"
        else from_the_start(index.to(weight.device), len(weight))
    )
    ids, places = ids.unique(return_inverse=True)
    return _Read.apply(weight, ids, "")[places]


def _looked_up(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Outside the graphs: torch's own lookup, in just the rows that it needs."""
    (bound := _LOOKUPS[func].bind(*args, **kwargs)).apply_defaults()
    given, weight = bound.arguments, bound.arguments["weight"]
    if not is_wrapped(weight) or given["max_norm"] is not None or given["input"].is_nested:
        return None
    if weight.requires_grad and not isinstance(weight, nn.Parameter):
        return None
    if store_of(weight).takes_any_id and isinstance(weight, nn.Parameter) and torch.is_grad_enabled():
        offsets, scales = given.get("offsets"), given.get("per_sample_weights")
        if (lookup := lookup_for(given, offsets)) is not None:
            return look_up_alone(lookup, weight, given["input"], offsets, scales)  # type: ignore[arg-type]
    ids, given["input"] = given["input"].unique(return_inverse=True)
    if (padding := given["padding_idx"]) is not None:
        places = (ids == padding % len(weight)).nonzero()
        given["padding_idx"] = int(places) if len(places) else None
    given["weight"], given["sparse"] = _Read.apply(weight, ids, ""), False
    return func(**given)


def _read_stored(weight: TableWeight) -> Tensor:
    gathered = weight.table.status.gathered
    whole = _Read.apply(
        weight, None, "a softmax, which only row-wise and table-wise shards compute in place", False
    )
    if not weight.store.placement.ranks:  # nothing has travelled
        weight.table.status.gathered = gathered
    return whole


class _Read(torch.autograd.Function):
    """Of some of a weight's rows, or of all of any sharded tensor. With no `use`, it gives a view."""

    @staticmethod
    def forward(
        ctx: Any, tensor: TableWeight, ids: Tensor | None, use: str | None, by_id: bool = True
    ) -> Tensor:
        ctx.tensor, ctx.rows = tensor, None if ids is None else tensor.store.rows_of(tensor, ids)
        ctx.by_id, ctx.shape = by_id, tensor.shape if by_id else stored_shape(tensor)
        ctx.set_materialize_grads(False)
        if use is None:
            return WeightView.of(tensor.detach(), ids, (), torch.ops.aten.alias.default, (), {})  # type: ignore[arg-type]
        return read_whole(tensor, use, by_id) if ids is None else read_rows(tensor, ids)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensor, store = ctx.tensor, ctx.tensor.store
        require_plain_backward([tensor])
        count = len(ranks := store.meet_in_backward([ctx.rows is None], [gradient is not None]))
        if not any(is_used for (is_used,) in ranks):
            return None, None, None, None
        if gradient is None:
            shape = ctx.shape if ctx.rows is None else (*ctx.rows.shape, *ctx.shape[1:])
            gradient = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
        if ctx.rows is not None:
            shares = (
                store.group.gather((ctx.rows.cpu(), gradient.cpu().clone()))
                if count > 1
                else [(ctx.rows, gradient)]
            )
            rows, values = own_part(tensor, *map(torch.cat, zip(*shares)))
            offsets = torch.arange(len(rows) + 1, device=rows.device)
            add_gradient(
                tensor,
                [sum_of_bags(len(tensor.local), rows, offsets, None, values.float().contiguous() / count)],
            )
            return None, None, None, None
        whole = (gradient.to_dense() / count).contiguous()
        if ctx.by_id and (rows := store.row_of_each_id()) is not None:
            whole = whole.new_zeros(stored_shape(tensor)).index_add_(0, rows, whole)
        if count > 1:  # by way of the host, since the ranks may be at different places among DDP's buckets
            store.all_reduce(on_host := whole.cpu(), torch.distributed.ReduceOp.SUM)
            whole = on_host.to(whole.device)
        own = store.block.of(whole).clone(memory_format=torch.contiguous_format)
        return _gradient_of(tensor, own), None, None, None


def _total(name: str, func: Any, tensor: TableWeight, rest: Any, kwargs: Any) -> Tensor | None:
    """A sum, mean or norm of all its values, as regularisers take."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    orders = [*rest, *(options.pop(key) for key in ("p", "ord") if key in options)]
    if (
        options
        or (name == "mean" if tensor.store.takes_any_id else tensor.store.maps_ids)
        or len(orders) > (name in _NORMS)
        or name not in (*_NORMS, "sum", "mean")
    ):
        return None
    order = None if name not in _NORMS else 2 if orders in ([], ["fro"]) else orders[0]
    if order is not None and (not isinstance(order, int | float) or not 1 <= order < torch.inf):
        return None
    if name == "linalg_norm" and orders not in (
        [],
        ["fro"],
    ):  # with an order, that of a matrix is another thing
        return None
    scale = 1 / tensor.numel() if name == "mean" else 1
    return _Total.apply(tensor, lambda t: func(t, *rest, **kwargs), order, scale)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: TableWeight, compute: Any, order: float | None, scale: float) -> Tensor:
        ctx.order, ctx.scale, ctx.formula = order, scale, tensor.store.checksum_of(tensor)
        ctx.save_for_backward(tensor, (total := compute(tensor)).clone())  # it may be added to in place
        ctx.set_materialize_grads(False)
        return total

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensor, total = ctx.saved_tensors
        require_plain_backward([tensor])
        bits = struct.unpack("q", struct.pack("d", 0 if gradient is None else float(gradient) * ctx.scale))
        ranks = tensor.store.meet_in_backward([ctx.formula], [gradient is not None, *bits])
        if not any(is_used for is_used, _ in ranks):
            return None, None, None, None
        scale = sum(struct.unpack("d", struct.pack("q", each))[0] for _, each in ranks) / len(ranks)
        if ctx.order is None:
            local = torch.full_like(tensor.local, scale)
        else:
            local = (
                tensor.local.sign()
                * (tensor.local.abs() / (total if total else 1)).pow(ctx.order - 1)
                * scale
            )
        first, end, _ = tensor.store.in_use().indices(len(local))
        local[:first], local[end:] = 0, 0
        return _gradient_of(tensor, local), None, None, None


def _gradient_of(tensor: TableWeight, local: Tensor) -> Tensor:
    torch_internals.run_after_backward(tensor.store.note_gradient)
    (gradient := wrap_like(tensor, local)).is_gradient = True  # type: ignore[attr-defined]
    return gradient
