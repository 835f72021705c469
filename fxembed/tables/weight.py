"""A `weight` that has a store, and its gradient and state: the whole shape outside, this rank's rows inside.

What works element by element runs on the part, which is all that most optimizers need. The gradient's norm
and `GradScaler`'s check are agreed among the ranks. Anything else raises, so nothing takes a part for the
whole.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..torch_internals import dynamo, is_fake, operators, tree_leaves, tree_map_only
from ..torch_internals.parallel import plain_scalar
from ..torch_internals.wrappers import wrapper
from .store import PLAIN, Store
from .table import Table, set_table, table_of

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
    table: Table
    is_gradient: bool
    known_norm: tuple[int, float, Tensor] | None = None  # `writes` at the time, its order, and the norm
    writes: ClassVar[list[int]] = [0]  # to any sharded tensor

    def __new__(cls, local: Tensor, table: Table, is_gradient: bool = False) -> TableWeight:
        if torch.is_inference_mode_enabled():  # views of a parameter share its version counter
            with torch.inference_mode(False):
                return cls(local, table, is_gradient)
        shape = table.store.shape[: local.dim()]
        self = wrapper(cls, shape, local.dtype, local.device)
        self.local, self.table, self.is_gradient = local, table, is_gradient
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        kind = self.store.placement.kind
        return f"TableWeight({self.table.name!r}, {kind}, {list(self.shape)}, here {list(self.local.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.store.group or isinstance(self, nn.Parameter):
            raise ShardedReadError(
                f"Table {self.table.name!r} is {self.store.kind}, so it "
                "cannot be pickled or copied with its model. On every rank, call `fxembed.save(path, model, "
                "optimizer)`, `fxembed.full_state_dict(model)` or `fxembed.restore(model)`."
            )
        return self.local.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__reduce_ex__(None) if isinstance(self, nn.Parameter) else self.detach().clone()

    @property
    def store(self) -> Store:
        return self.table.store

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse(self, "setting `.data`")

    def values_for(self, use: str) -> NoReturn:
        _refuse(self, use)

    def __tensor_flatten__(self) -> tuple[list[str], Table]:
        return ["local"], self.table

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], table: Table, *_: Any) -> TableWeight:
        if is_fake(local := inner["local"]) and type(table) is Table:
            table = weakref.proxy(table)  # torch's caches keep fake tensors for good
        return TableWeight(local, table)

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
            return operators.norms(*args, **kwargs)
        if operators.works_on_lists_by_element(func):
            return _by_list(func, args, kwargs)
        if func is operators.unscale_each:
            func([local_of(tensor) for tensor in args[0]], *args[1:])
            return first.store.all_reduce(args[1], dist.ReduceOp.MAX)
        if func is aten.linalg_vector_norm.default and first.is_gradient and len(args) < 3:
            if (order := args[1] if len(args) > 1 else 2) > 0:
                return first.store.norm(first, order).to(kwargs.get("dtype") or first.dtype, copy=True)
        elif func.overloadpacket in _LOOKUPS and is_fake(first.local) and dynamo.in_our_call():
            # Only the result's shape is wanted: the `shard` pass replaces this node.
            return func(first.local.new_empty(first.shape), *args[1:], **kwargs)
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        _refuse(first, f"`{name}`")


def is_wrapped(tensor: object) -> bool:
    """Whether only its store knows its values, so that torch's operators cannot read them."""
    return isinstance(tensor, TableWeight)


def wrapped_weights(model: nn.Module) -> list[TableWeight]:
    return [p for p in model.parameters() if isinstance(p, TableWeight)]


# The functions below take plain tensors too.


def local_of(tensor: Any) -> Any:
    """The values that this process has."""
    return tensor.local if type(tensor) is TableWeight else tensor


def wrap_like(like: Tensor | None, local: Tensor) -> Tensor:
    """The inverse of `local_of`, for a tensor that is stored as `like` is."""
    return TableWeight(local, like.table, like.is_gradient) if isinstance(like, TableWeight) else local


def stored_shape(tensor: Tensor) -> torch.Size:
    """Over all ranks."""
    is_wrapper = isinstance(tensor, TableWeight)
    return torch.Size(_store(tensor).placement.shape[: tensor.dim()] if is_wrapper else tensor.shape)


def corner_of(tensor: Tensor) -> torch.Size:
    """Where this process's values begin, within `stored_shape`."""
    return torch.Size([*(axis.start for axis in _store(tensor).block), *[0] * tensor.dim()][: tensor.dim()])


def is_first_holder(tensor: Tensor, rank: int) -> bool:
    """Whether it has values that no lower rank has. `rank` is this process's, among all with the model."""
    store = _store(tensor)
    if store.placement.kind == "replicated":
        return rank == 0
    alike = store.placement.kind == "column_wise" and tensor.dim() == 1
    return store.group.rank in store.placement.ranks[: 1 if alike else None]


def shard_like(like: Tensor, whole: Tensor) -> Tensor:
    """Of a tensor that every rank has, with a row for each stored row or id. Any other is returned."""
    if not isinstance(like, TableWeight) or isinstance(whole, TableWeight) or not whole.dim():
        return whole
    if whole.shape == stored_shape(like)[: whole.dim()]:
        part = like.store.block.of(whole.detach())
    elif whole.shape == like.shape[: whole.dim()]:
        part = like.store.part_of(whole.detach())
    else:
        return whole
    return wrap_like(like, part.clone(memory_format=torch.contiguous_format))


def gather(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy of all the stored rows. Every rank must call it."""
    local = tensor.local.detach().to_dense() if isinstance(tensor, TableWeight) else tensor
    return _store(tensor).gather(local, device or tensor.device)


def read(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """As `gather`, but with a row for each id."""
    whole, rows = gather(tensor, device), _store(tensor).row_of_each_id()
    return whole if rows is None else whole.index_select(0, rows.to(whole.device))


def replace(tensor: Tensor, value: Tensor) -> None:
    """Give a parameter or buffer other contents, so that optimizers and lists that hold it stay right."""
    new = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    for name, attribute in torch_internals.attributes_of(tensor).items():
        if name not in ("local", "table", "is_gradient"):
            setattr(new, name, attribute)
    set_table(new, table_of(tensor))
    torch_internals.become(tensor, new)


def _store(tensor: Tensor) -> Store:
    return tensor.store if isinstance(tensor, TableWeight) else PLAIN


def _refuse(tensor: TableWeight, what: str) -> NoReturn:
    store = tensor.store
    raise ShardedReadError(
        f"Table {store.name!r} is {store.kind}, so {store.lack}, which {what} needs. {store.remedy}."
    )


def _by_element(func: Any, first: TableWeight, args: Any, kwargs: Any) -> Any:
    written = kwargs.get("out", args[0]) if torch_internals.writes_to_arguments(func) else None

    def unwrap(tensor: Tensor) -> Tensor:
        if isinstance(tensor, TableWeight):
            if (tensor.store.placement, tensor.shape) == (first.store.placement, first.shape):
                return tensor.local
        elif tensor is not written and tensor.dim() <= first.dim():
            return first.store.part_of(tensor.expand(first.shape)) if tensor.dim() else plain_scalar(tensor)
        _refuse(first, f"`{func.overloadpacket.__name__}` with a tensor that is not sharded alike")

    args, kwargs = tree_map_only(Tensor, unwrap, (args, kwargs))
    result = func(*args, **kwargs)
    if written is not None:
        return written
    return tree_map_only(Tensor, lambda local: wrap_like(first, local), result)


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
            _refuse(owner, f"`{func.overloadpacket.__name__}` with a tensor that is not sharded alike")
    results = func(*tree_map_only(TableWeight, local_of, args), **kwargs)
    return results and list(map(wrap_like, owners, results))
