"""A sharded or pruned `weight`, and its gradient and state: the whole shape outside, this rank's rows inside.

What works element by element runs on the part, which is all that most optimizers need. The gradient's norm
and `GradScaler`'s check are agreed among the ranks. Anything else raises, so nothing takes a part for the
whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..sharding.norms import whole_norm
from ..torch_internals import dynamo, operators, tree_leaves, tree_map_only
from .store import Store, part_of

aten = torch.ops.aten
_LOCAL = {
    *(aten.detach, aten.alias, aten.clone, aten.copy_, operators.convert),
    *(aten.zero_, aten.fill_, aten.masked_fill_),
    *(aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like),
}
_LOOKUPS = {aten.embedding, *operators.bag_lookups}


class ShardedReadError(RuntimeError):
    """Something needs the whole of a table that no rank holds."""


class TableWeight(Tensor):
    """A matrix with a value for each of the table's, or a vector with one for each of its rows."""

    local: Tensor
    table: Store
    is_gradient: bool
    known_norm: tuple[int, float, Tensor] | None = None  # `writes` at the time, its order, and the norm
    writes: ClassVar[list[int]] = [0]  # to any sharded tensor

    def __new__(cls, local: Tensor, table: Store, is_gradient: bool = False) -> TableWeight:
        if torch.is_inference_mode_enabled():  # views of a parameter share its version counter
            with torch.inference_mode(False):
                return cls(local, table, is_gradient)
        shape = table.shape[: local.dim()]
        self = torch_internals.wrapper(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.table, self.is_gradient = local, table, is_gradient
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        kind = self.table.placement.kind
        return f"TableWeight({self.table.name!r}, {kind}, {list(self.shape)}, here {list(self.local.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.table.is_shared or isinstance(self, nn.Parameter):
            raise ShardedReadError(
                f"Table {self.table.name!r} is {'sharded' if self.table.is_shared else 'pruned'}, so it "
                "cannot be pickled or copied with its model. On every rank, call `fxembed.save(path, model, "
                "optimizer)`, `fxembed.full_state_dict(model)` or `fxembed.restore(model)`."
            )
        return self.local.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__reduce_ex__(None) if isinstance(self, nn.Parameter) else self.detach().clone()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse(self, "setting `.data`")

    def __tensor_flatten__(self) -> tuple[list[str], Store]:
        return ["local"], self.table

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], table: Store, *_: Any) -> TableWeight:
        return TableWeight(inner["local"], table)

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_internals.without_torch_function():  # or a lazy gradient inside would materialize
            return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if torch_internals.writes_to_arguments(func):
            cls.writes[0] += 1
        if func.overloadpacket in _LOCAL or torch.Tag.pointwise in func.tags:
            return _by_element(func, first, args, kwargs)
        if func is aten.index_put_.default and _is_mask(args[1]) and not args[2].dim() and len(args) == 3:
            return args[0].masked_fill_(args[1][0], args[2])
        if name in ("new_empty", "new_full", "new_ones", "new_zeros"):
            return func(first.local, *args[1:], **kwargs)
        if func is operators.norm_of_each:
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
        if operators.works_on_lists_by_element(func):
            return _by_list(func, args, kwargs)
        if func is operators.unscale_each:
            func([local_of(tensor) for tensor in args[0]], *args[1:])
            return first.table.group.all_reduce(args[1], dist.ReduceOp.MAX)
        if func is aten.linalg_vector_norm.default and first.is_gradient and len(args) < 3:
            if (order := args[1] if len(args) > 1 else 2) > 0:
                return whole_norm(first, order).to(kwargs.get("dtype") or first.dtype, copy=True)
        elif (
            func.overloadpacket in _LOOKUPS and torch_internals.is_fake(first.local) and dynamo.in_our_call()
        ):
            # Only the result's shape is wanted: the `shard` pass replaces this node.
            return func(first.local.new_empty(first.shape), *args[1:], **kwargs)
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        _refuse(first, f"`{name}`")


def sharded_weights(model: nn.Module) -> list[TableWeight]:
    return [p for p in model.parameters() if isinstance(p, TableWeight)]


def local_of(tensor: Any) -> Any:
    return tensor.local if type(tensor) is TableWeight else tensor


def cut(whole: Tensor, table: Store) -> TableWeight:
    """This rank's part of a tensor that every rank has, with a row for each of the table's rows or ids."""
    stored = whole.shape == table.placement.shape[: whole.dim()]
    part = part_of(whole.detach(), table.block) if stored else table.part_of(whole.detach())
    return TableWeight(part.clone(memory_format=torch.contiguous_format), table)


def joined(tensor: TableWeight, device: torch.device | None = None) -> Tensor:
    """The whole tensor, on every rank. All must call it."""
    table, local = tensor.table, tensor.local.detach().to_dense()
    whole = torch.empty(
        table.placement.shape[: local.dim()], dtype=local.dtype, device=device or local.device
    )
    if table.placement.kind == "replicated":
        whole.copy_(local)
    for rank, block in table.placement.blocks.items():
        place = part_of(whole, block)
        direct = place.is_contiguous() and place.device == local.device
        part = place if direct else local.new_empty(place.shape)
        table.group.broadcast(part.copy_(local) if rank == table.group.rank else part, rank)
        place.copy_(part)
    return whole


def logical(tensor: TableWeight, device: torch.device | None = None) -> Tensor:
    """As `joined`, but with a row for each id even if the table is pruned."""
    whole, pruned = joined(tensor, device), tensor.table.pruned
    return whole if pruned is None else whole.index_select(0, pruned.pruner.row_of_each_id().to(whole.device))


def _refuse(tensor: TableWeight, what: str) -> NoReturn:
    name, kind = tensor.table.name, tensor.table.placement.kind
    if tensor.table.pruned:
        raise ShardedReadError(
            f"Table {name!r} is pruned, so it has no row for each id, which {what} needs. Look ids up "
            "through its module, or leave it out of `prune=`."
        )
    raise ShardedReadError(
        f"Table {name!r} is sharded ({kind}), so no rank has all of it, which {what} needs. To use its "
        f"weight directly, pass `plan=fxembed.plan(model, sharding={{{name!r}: 'replicated'}})` to "
        "`transform`; for a copy, call `fxembed.full_state_dict(model)` on every rank."
    )


def _by_element(func: Any, first: TableWeight, args: Any, kwargs: Any) -> Any:
    written = kwargs.get("out", args[0]) if torch_internals.writes_to_arguments(func) else None

    def unwrap(tensor: Tensor) -> Tensor:
        if isinstance(tensor, TableWeight):
            if (tensor.table.placement, tensor.shape) == (first.table.placement, first.shape):
                return tensor.local
        elif tensor is not written and tensor.dim() <= first.dim():
            return first.table.part_of(tensor.expand(first.shape)) if tensor.dim() else tensor
        _refuse(first, f"`{func.overloadpacket.__name__}` with a tensor that is not sharded alike")

    args, kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
    result = func(*args, **kwargs)
    if written is not None:
        return written
    return tree_map_only(Tensor, lambda local: TableWeight(local, first.table, first.is_gradient), result)


def _is_mask(indices: Sequence[Tensor | None]) -> bool:
    return len(indices) == 1 and isinstance(indices[0], TableWeight) and indices[0].dtype == torch.bool


def _by_list(func: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists, whose n-th items go together."""
    owners = []
    for items in zip(*(arg for arg in args if isinstance(arg, list | tuple) and arg)):
        owners.append(owner := next((item for item in items if isinstance(item, TableWeight)), None))
        kinds = {
            item.table.placement if isinstance(item, TableWeight) else None
            for item in items
            if isinstance(item, Tensor) and item.dim()
        }
        if owner is not None and len(kinds) > 1:
            _refuse(owner, f"`{func.overloadpacket.__name__}` with a tensor that is not sharded alike")
    results = func(*tree_map_only(TableWeight, local_of, args), **kwargs)
    return results and [
        result if owner is None else TableWeight(result, owner.table, owner.is_gradient)
        for result, owner in zip(results, owners)
    ]
