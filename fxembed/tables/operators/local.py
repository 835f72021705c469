"""The operators that a `TableWeight` runs on this rank's part alone. It hands the others to `remote`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import torch_internals
from ...torch_internals import dynamo, is_fake, operators, tree_leaves, tree_map_only
from ...torch_internals.parallel import plain_scalar
from ...torch_internals.traps import materialize
from ..callers import is_clipping, is_initialising
from ..memory import ON_DEVICE
from ..recipes import Computed, OperatorCall, ReplacedByParts, Write
from ..store import answering_peers
from ..weight import (
    NeedsViewError,
    NeedsWholeError,
    TableWeight,
    is_wrapped,
    local_of,
    shard_like,
    wrap_like,
)
from . import remote
from .rows import is_drawn_whole
from .views import TRANSPOSES

aten = torch.ops.aten
_BLANKS = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like}
_LOCAL = {
    *(aten.clone, aten.copy_, operators.convert),
    *(aten.zero_, aten.fill_, aten.masked_fill_),
    *_BLANKS,
}
_COPIES, _ALIASES = {aten.clone, operators.convert}, {aten.detach, aten.alias}
_TRACED = {aten.embedding, *operators.bag_lookups, *TRANSPOSES, aten.slice}


def dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    if func.overloadpacket in _ALIASES:
        alias = TableWeight(func(materialize(args[0].local)), args[0].table, args[0].is_gradient)
        alias.origin = args[0].origin
        return alias
    packet, leaves = func.overloadpacket, tree_leaves((args, kwargs))
    for leaf in leaves:
        materialize(local_of(leaf))
    name, first = packet.__name__, next(leaf for leaf in leaves if isinstance(leaf, TableWeight))
    is_local, is_real = packet in _LOCAL or torch.Tag.pointwise in func.tags, not is_fake(first.local)
    if not is_real and packet not in _TRACED and first.__tensor_flatten__()[0] != ["local"]:
        first.refuse(f"`{name}` cannot be traced on it")
    if name == "_is_any_true":  # for anomaly detection, which each rank does for its own part
        return func(first.local)
    if name in ("new_empty", "new_full", "new_ones", "new_zeros"):
        return func(first.local, *args[1:], **kwargs)
    if name == "new_empty_strided" and tuple(args[1]) == first.shape:  # as autograd copies a gradient
        return torch.empty_like(first)
    if is_real and packet not in _BLANKS and torch.is_grad_enabled() and _needs_whole(func, is_local, leaves):
        first.refuse(
            f"`{name}` cannot have a gradient here", NeedsViewError if func.is_view else NeedsWholeError
        )
    if is_real and packet in _COPIES and (copy := remote.copy_of(func, first, args, kwargs)) is not None:
        return copy
    if is_local and is_real and not torch_internals.writes_to_arguments(func) and _works_on_whole(first):
        return remote.run(func, first, args, kwargs)
    if is_local and (result := _by_element(func, first, args, kwargs)) is not None:
        return result
    if func is aten.index_put_.default and _is_mask(args[1]) and not args[2].dim() and len(args) == 3:
        return args[0].masked_fill_(args[1][0], args[2])
    if func is operators.norm_of_each:
        return operators.norms(*args, **kwargs)
    if (
        operators.works_on_lists_by_element(func)
        and (results := _by_list(func, args, kwargs)) is not NotImplemented
    ):
        return results
    if func is operators.unscale_each:
        with _writing(args[0], None):
            func([local_of(tensor) for tensor in args[0]], *args[1:])
        return first.store.all_reduce(args[1], dist.ReduceOp.MAX)
    if func is aten.linalg_vector_norm.default and len(args) < 3 and _takes_one_collective(first):
        if (order := args[1] if len(args) > 1 else 2) > 0:
            return first.store.norm(first, order).to(kwargs.get("dtype") or first.dtype, copy=True)
    elif packet in _TRACED and not is_real and dynamo.in_our_call():
        # Only the result's shape is wanted: the `shard` or the `scoring` pass replaces this node.
        return func(first.local.new_empty(first.shape), *args[1:], **kwargs)
    elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if not is_real or answering_peers.get():
        first.refuse(f"`{name}` cannot be traced on it")
    return remote.run(func, first, args, kwargs)


def _works_on_whole(tensor: TableWeight) -> bool:
    """`trunc_normal_` draws again and again, and reads what it drew."""
    return not tensor.store.is_updating and is_initialising() and is_drawn_whole(tensor)


def _takes_one_collective(tensor: TableWeight) -> bool:
    """Whether its norm does: in clipping, and for a gradient of earlier steps, which each rank must bring."""
    return tensor.is_gradient and (is_clipping() or not tensor.store.is_readable(tensor))


def _needs_whole(func: Any, is_local: bool, leaves: Sequence[Any]) -> bool:
    """Autograd can work on parts only if all else that the operator takes is the same on every rank."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not any(tensor.requires_grad for tensor in tensors):
        return False
    if not is_local or func.overloadpacket in _COPIES:
        return True
    kinds = {(t.store.placement, t.dim()) for t in tensors if isinstance(t, TableWeight)}
    return len(kinds) > 1 or any(
        t.store.maps_ids > t.store.takes_any_id if isinstance(t, TableWeight) else t.dim() or t.requires_grad
        for t in tensors
    )


def set_gradient(weight: TableWeight, value: Tensor) -> None:
    if (
        type(value) is Tensor
        and value.shape == weight.shape
        and not (value.is_sparse or weight.store.maps_ids)
    ):
        value = shard_like(weight, value)
    if isinstance(value, TableWeight):
        value.is_gradient = True
    with _writing([weight.grad], None):
        weight.grad = value
        if not weight.store.is_updating:
            weight.store.note_gradient()


def _writing(tensors: Sequence[Any], redo: Any) -> ExitStack:
    with ExitStack() as stack:
        for tensor in () if answering_peers.get() else filter(is_wrapped, tensors):
            TableWeight.writes[0] += 1
            stack.enter_context(tensor.store.writing(tensor, None, redo))
            tensor.origin.recipe = None
        return stack.pop_all()


def _by_element(func: Any, first: TableWeight, args: Any, kwargs: Any) -> Any:
    """None if the tensors are not sharded alike."""
    written = kwargs.get("out", args[0]) if torch_internals.writes_to_arguments(func) else None
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    wrapped = [tensor for tensor in tensors if isinstance(tensor, TableWeight)]
    if any(
        (tensor.store.placement, tensor.shape) != (first.store.placement, first.shape) for tensor in wrapped
    ):
        return None
    plain = [tensor for tensor in tensors if not isinstance(tensor, TableWeight)]
    if any(tensor is written or tensor.dim() > first.dim() or tensor.is_sparse for tensor in plain):
        return None

    def unwrap(tensor: Tensor) -> Tensor:
        if isinstance(tensor, TableWeight):
            return _grown(tensor, wrapped) if tensor.store.takes_any_id else tensor.local
        if first.store.takes_any_id and tensor.shape[: tensor.dim() - first.dim() + 1].numel() == 1:
            columns = first.store.block.columns  # it is the same for every id
            return tensor[..., columns.start : columns.stop] if tensor.numel() > 1 else tensor
        return first.store.part_of(tensor.expand(first.shape)) if tensor.dim() else plain_scalar(tensor)

    is_named = isinstance(written, TableWeight) and written.origin.recipe is None
    recipe = None if is_named else _recipe(func, wrapped, args, kwargs)
    given, named = tree_map_only(Tensor, unwrap, (args, kwargs))
    if written is None:
        run = ON_DEVICE.run if first.is_gradient else first.store.memory.run
        result = tree_map_only(Tensor, lambda local: wrap_like(first, local), run(func, given, named))
    else:
        redo: Any = ReplacedByParts() if func.overloadpacket is aten.copy_ else None
        if len(wrapped) == 1 and written is args[0]:
            redo = Write(OperatorCall(str(func), args[1:], kwargs))
        with _writing([result := written], redo):
            func(*given, **named)
    if isinstance(result, TableWeight) and (
        written is None or (recipe and first.store.recipe_of(result) is None)
    ):
        result.origin.recipe = recipe
    return result


def _grown(tensor: TableWeight, others: Sequence[TableWeight]) -> Tensor:
    """Its part, with as many rows as theirs. A lookup may have added some since a regulariser's forward."""
    if any(other.table is not tensor.table for other in others):
        tensor.refuse("its rows are not those of another table")
    if missing := max(len(other.local) for other in others) - len(tensor.local):
        if torch_internals.backward_number() < 0:
            tensor.refuse("it has grown since this tensor was made from it")
        tensor.local = torch.cat([tensor.local, tensor.local.new_zeros(missing, *tensor.local.shape[1:])])
    return tensor.local


def _recipe(func: Any, wrapped: Sequence[TableWeight], args: Any, kwargs: Any) -> Computed | None:
    if (
        (store := wrapped[0].store).is_updating
        or store.group is None
        or answering_peers.get()
        or is_fake(wrapped[0].local)
    ):
        return None
    recipes = {
        id(tensor): tensor.store.recipe_of(tensor, func.overloadpacket in _BLANKS) for tensor in wrapped
    }
    if not all(recipes.values()):
        return None
    return Computed.of(
        OperatorCall(str(func), *tree_map_only(TableWeight, lambda t: recipes[id(t)], (args, kwargs)))
    )


def _is_mask(indices: Sequence[Tensor | None]) -> bool:
    return len(indices) == 1 and isinstance(indices[0], TableWeight) and indices[0].dtype == torch.bool


def _by_list(func: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists, whose n-th items go together."""
    owners = []
    for items in zip(*(arg for arg in args if isinstance(arg, list | tuple) and arg)):
        owners.append(owner := next((item for item in items if isinstance(item, TableWeight)), None))
        kinds = {
            item.store.placement if isinstance(item, TableWeight) else None
            for item in items
            if isinstance(item, Tensor) and item.dim()
        }
        if owner is not None and len(kinds) > 1:
            return NotImplemented
    with _writing(torch_internals.written_by(func, args, kwargs), None):
        results = func(*tree_map_only(TableWeight, local_of, args), **kwargs)
    return results and list(map(wrap_like, owners, results))
