"""What a `TableWeight` does with the operators that need more than this rank's part, without a gradient."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals
from ...torch_internals import tree_leaves, tree_map_only
from ..callers import keeps_shards
from ..gradient import RowGradient
from ..recipes import OperatorCall
from ..weight import TableWeight
from .rows import fits, is_drawn_whole, read_rows, read_whole, write_rows
from .views import OVERWRITES, WeightView

aten = torch.ops.aten
# What each holder does to its part, and what is then done to their results as well.
_REDUCTIONS: dict[Any, str] = {
    **dict.fromkeys([aten.sum, aten.mean], "sum"),
    **dict.fromkeys([aten.amax, aten.max], "amax"),
    **dict.fromkeys([aten.amin, aten.min], "amin"),
    aten.any: "any",
    aten.all: "all",
    aten.linalg_vector_norm: "linalg_vector_norm",
}
_BY_ROWS = {aten.index_fill_, aten.index_copy_, aten.index_add_}


def run(func: Any, first: TableWeight, args: Any, kwargs: Any) -> Any:
    given, packet = dict(zip(torch_internals.argument_names(func), args)) | kwargs, func.overloadpacket
    is_alone = first is args[0] and sum(isinstance(x, TableWeight) for x in tree_leaves((args, kwargs))) == 1
    if is_alone and "out" not in kwargs:
        if packet in _REDUCTIONS and (result := _reduce(func, first, given)) is not None:
            return result
        if packet in OVERWRITES or (func.is_view and (packet is not aten.select or args[1])):
            first.store.require_whole(f"`{packet.__name__}`")
        if func.is_view:
            return WeightView.of(first, None, (), func, args[1:], kwargs)
        if packet in (aten.renorm, aten.renorm_) and given["dim"] in (0, -2):
            norms = torch.linalg.vector_norm(first, given["p"], 1, keepdim=True)
            scales = torch.where(norms > given["maxnorm"], given["maxnorm"] / (norms + 1e-7), 1)
            return first.mul_(scales) if packet is aten.renorm_ else first * scales
        if packet in OVERWRITES:
            return _fill(func, first, args[1:], kwargs)
        if (found := _rows_in(func, first, given)) is not None:
            return _on_rows(func, first, given, *found)
    return _on_whole(func, args, kwargs)


def copy_of(func: Any, tensor: TableWeight, args: Any, kwargs: Any) -> Tensor | None:
    """One rank alone may copy a weight or its state, and use that long after the others' have changed."""
    store = tensor.store
    if store.group is None or store.group.size == 1 or store.maps_ids or keeps_shards(store):
        return None
    is_lasting = (
        not tensor.is_gradient and tensor.origin.recipe is None and store.recipe_of(tensor, searches=True)
    )
    if not is_lasting or not fits(tensor):
        return None
    whole = read_whole(tensor, "a copy")
    return whole if func.overloadpacket is aten.clone else func(whole, *args[1:], **kwargs)


def _reduce(func: Any, tensor: TableWeight, given: dict[str, Any]) -> Tensor | None:
    packet, order = func.overloadpacket, given.get("ord", 2)
    has_indices = packet in (aten.max, aten.min) and len(given) > 1
    by_id = (
        packet is aten.mean if tensor.store.takes_any_id else tensor.store.maps_ids and not tensor.is_gradient
    )
    if has_indices or order <= 0 or by_id:
        return None
    dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or range(tensor.dim())
    dims, reduction = sorted({dim % tensor.dim() for dim in dims}), _REDUCTIONS[packet]
    if tensor.store.maps_ids and len(dims) < tensor.dim():
        return None
    like = func(
        torch.zeros([1] * tensor.dim(), dtype=tensor.dtype),
        *list(given.values())[1:2] * ("ord" in given),
        **{k: v for k, v in given.items() if k in ("dim", "keepdim", "dtype")},
    )
    options: dict[str, Any] = {"ord": order} if packet is aten.linalg_vector_norm else {}
    if like.is_floating_point() and reduction in ("sum", "linalg_vector_norm"):
        options["dtype"] = torch.promote_types(like.dtype, torch.float32)
    parts = tensor.store.collect(tensor, functools.partial(_reduce_part, reduction, dims, options))
    axis = int(tensor.store.placement.kind == "column_wise")
    joined = torch.cat(
        [part.to(tensor.device) for part in parts.values()][: 1 if axis >= tensor.dim() else None],
        axis % tensor.dim(),
    )
    result = getattr(aten, reduction)(joined, dim=dims, keepdim=given.get("keepdim", False), **options)
    if packet is aten.mean:
        result = result / math.prod(tensor.shape[dim] for dim in dims)
    return result.to(like.dtype)


def _reduce_part(name: str, dims: list[int], options: dict[str, Any], part: TableWeight) -> Tensor:
    if len(dims) < part.dim():
        return getattr(aten, name)(part.local, dim=dims, keepdim=True, **options)
    is_all = not part.store.takes_any_id or isinstance(part.local, RowGradient)
    values = part.local if is_all else part.local[part.store.in_use()]
    return getattr(aten, name)(values, **options).view([1] * part.dim())  # this a row gradient can do


def _fill(func: Any, tensor: TableWeight, args: Any, kwargs: Any) -> Tensor:
    """A whole table draws the random numbers that the untransformed model's would."""
    if is_drawn_whole(tensor):
        return tensor.copy_(
            func(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
        )
    seed = int(torch.randint(2**62, (), device="cpu"))
    with tensor.store.writing(tensor, None, redo := _Draw(OperatorCall(str(func), args, kwargs), seed)):
        redo.fill(tensor)
    return tensor


@dataclass
class _Draw:
    call: OperatorCall
    seed: int
    replaces_all = True

    def fill(self, tensor: TableWeight) -> None:
        rows, columns = tensor.store.block
        generator = torch.Generator(tensor.device).manual_seed(self.seed + rows.start * 65537 + columns.start)
        self.call.operator(tensor.local, *self.call.args, **{**self.call.kwargs, "generator": generator})

    def __call__(self, tensor: TableWeight) -> None:
        with tensor.store.writing(tensor, None, self):
            self.fill(tensor)


def _rows_in(func: Any, tensor: TableWeight, given: dict[str, Any]) -> tuple[str, Tensor] | None:
    """If the operator touches only some rows: the name of the argument that says which, and their ids."""
    packet = func.overloadpacket
    if packet in (aten.index, aten.index_put_) and (ids := given["indices"][0]) is not None:
        if ids.dtype == torch.bool:
            tensor.store.require_whole("a mask")
            return ("indices", ids.nonzero()[:, 0]) if ids.shape == tensor.shape[:1] else None
        if tensor.store.takes_any_id:
            return "indices", ids
        return "indices", torch.where((ids < 0) & (ids >= -len(tensor)), ids + len(tensor), ids)
    if (packet is aten.index_select or packet in _BY_ROWS) and given["dim"] in (0, -tensor.dim()):
        return "index", given["index"]
    return ("indices", given["indices"]) if packet is aten.embedding else None


def _on_rows(func: Any, tensor: TableWeight, given: dict[str, Any], name: str, ids: Tensor) -> Tensor:
    ids, places = ids.to(tensor.device).unique(return_inverse=True)
    is_list, packet = isinstance(given[name], list | tuple), func.overloadpacket
    given[name] = [places, *given[name][1:]] if is_list else places
    sets_rows = packet is aten.index_put_ and len(given[name]) == 1 and not given.get("accumulate")
    rows = read_rows(tensor, ids, blank=sets_rows or packet in (aten.index_fill_, aten.index_copy_))
    result = func(rows, **dict(list(given.items())[1:]))
    if not torch_internals.writes_to_arguments(func):
        return result
    write_rows(tensor, ids, rows)
    return tensor


def _on_whole(func: Any, args: Any, kwargs: Any) -> Any:
    use, wholes = f"`{func.overloadpacket.__name__}`", dict[int, Tensor]()
    targets = torch_internals.written_by(func, args, kwargs)
    if is_collective := func.namespace == "c10d":  # their schemas do not say what they write to
        targets = tree_leaves(args[0]) if func.overloadpacket.__name__.endswith("_") else []

    def whole(tensor: TableWeight) -> Tensor:
        if id(tensor) not in wholes:
            wholes[id(tensor)] = read_whole(tensor, use)
        return wholes[id(tensor)]

    given, named = tree_map_only(TableWeight, whole, (args, kwargs))
    result = func(*given, **named)
    if is_collective:
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for target in targets:
        if isinstance(target, TableWeight):
            if wholes[id(target)].shape != target.shape:
                target.refuse(f"{use} would change its shape")
            target.copy_(wholes[id(target)])
            result = target if result is wholes[id(target)] else result
    return result
