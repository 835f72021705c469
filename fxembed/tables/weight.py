"""A `weight` that has a store, and its gradient and state: the whole shape outside, this rank's rows inside.

What works element by element runs on the part, which is all that most optimizers need. Anything else goes
to `sharding.weight_functions`, which reads from the other ranks, so nothing takes a part for the whole.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..torch_internals import dynamo, is_fake
from ..torch_internals.wrappers import wrapper
from .callers import keeps_shards
from .memory import ON_DEVICE, in_reach
from .part import Part
from .recipes import OperatorCall, Origin, ReplacedByParts, Write
from .store import PLAIN, Store
from .table import Table, set_table, table_of


class ShardedReadError(RuntimeError):
    """Something needs more of a table than this rank can get."""


class NeedsWholeError(ShardedReadError):
    """An operator with a gradient cannot run on parts. The function that called it is run again on wholes."""


class NeedsViewError(NeedsWholeError):
    """The same for a view, through which the user may write."""


class TableWeight(Tensor):
    """A matrix with a value for each of the table's, or a vector with one for each of its rows."""

    local: Tensor
    table: Table
    is_gradient: bool
    origin: Origin
    in_memory: tuple[Any, Tensor] | None = None  # a whole copy whose address was given out, with its version
    known_norm: tuple[int, float, Tensor] | None = None  # `writes` at the time, its order, and the norm
    writes: ClassVar[list[int]] = [0]  # to any sharded tensor
    # Set by `sharding.weight_functions`.
    functions: ClassVar[Callable[..., Any]]
    operators: ClassVar[Callable[..., Any]]
    read_whole: ClassVar[Callable[..., Tensor]]
    read_stored: ClassVar[Callable[..., Tensor]]  # all the stored rows, with a gradient that reaches them

    def __new__(cls, local: Tensor, table: Table, is_gradient: bool = False) -> TableWeight:
        if torch.is_inference_mode_enabled():  # views of a parameter share its version counter
            with torch.inference_mode(False):
                return cls(local, table, is_gradient)
        shape = table.store.shape[: local.dim()]
        self = wrapper(cls, shape, local.dtype, local.device)
        self.local, self.table, self.is_gradient, self.origin = local, table, is_gradient, Origin()
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        kind = self.store.placement.kind
        return f"TableWeight({self.table.name!r}, {kind}, {list(self.shape)}, here {list(self.local.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_all_here = not (self.store.group or isinstance(self, nn.Parameter))
        return (in_reach(self.local) if is_all_here else self._plain_copy("pickling")).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if isinstance(self, nn.Parameter) or (
            self.store.maps_ids and self.store.group and not keeps_shards(self.store)
        ):
            return memo.setdefault(id(self), self._plain_copy("a copy"))
        return self.detach().clone()

    def _plain_copy(self, use: str) -> Tensor:
        """A pruned table's `state_dict` has the rows that are stored, beside the mapping."""
        if not isinstance(self, nn.Parameter):
            return self.read_whole(use, by_id=False)
        copy = nn.Parameter(self.read_whole(use), self.requires_grad)
        vars(copy).update(own_attributes(self))
        return copy

    @property
    def store(self) -> Store:
        return self.table.store

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            self.refuse("its `.data` can be set only to a tensor of the same shape, dtype and device")
        if isinstance(value, TableWeight) and value.store.placement == self.store.placement:
            local, redo = value.local, ReplacedByParts()
        else:
            whole = value.detach() if type(value) in torch_internals.PLAIN_TYPES else value.detach().clone()
            local = self.store.memory.copy_of(self.store.part_of(whole))
            redo = Write(OperatorCall("aten.copy_.default", (whole,), {}))  # type: ignore[assignment]
        with self.store.writing(self, None, redo):
            self.writes[0] += 1
            self.local, self.origin = local, Origin()  # its aliases keep the former values
            self.store.note_new_memory()

    def values_for(self, use: str) -> NoReturn:
        self.refuse(f"no other tensor can share its memory, as with {use}. Use `copy_`")

    def refuse(self, why: str, kind: type[Exception] = ShardedReadError) -> NoReturn:
        raise kind(f"Table {self.store.name!r} is {self.store.kind}: {why}. {self.store.remedy}.")

    def part(self) -> Part:
        """For `torch.distributed.checkpoint`, whose protocol follows."""
        self.store.require_whole("torch.distributed.checkpoint")
        return Part.of(in_reach(self.local), self.store)

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        return self.part().__create_write_items__(fqn, self)

    def __create_chunk_list__(self) -> list[Any]:
        return self.part().__create_chunk_list__()

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.part().local

    def __tensor_flatten__(self) -> tuple[list[str], Table]:
        is_traceable = not self.store.takes_any_id and self.store.memory is ON_DEVICE
        return ["local" if is_traceable else "blank"], self.table

    @functools.cached_property
    def blank(self) -> Tensor:
        """What Dynamo sees in place of rows that may grow or move. No operator on it is traced."""
        return (
            self.local
            if is_fake(self.local)
            else torch.empty((0,) * self.dim(), dtype=self.dtype, device=self.device)
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], table: Table, *_: Any) -> TableWeight:
        if is_fake(local := next(iter(inner.values()))) and type(table) is Table:
            table = weakref.proxy(table)  # torch's caches keep fake tensors for good
        return TableWeight(local, table)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_torch_function():
            if torch.compiler.is_dynamo_compiling() or func in _FACTS or torch_internals.dynamo_is_tracing():
                return func(*args, **kwargs or {})
            return cls.functions(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_internals.without_torch_function():  # or a lazy gradient inside would materialize
            return cls.operators(func, args, kwargs or {})


dynamo.EAGER_TYPES.append(TableWeight)
_FACTS = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "grad", "requires_grad", "is_sparse", "layout")
    ),
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.detach),
}


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that the user gave it."""
    ours = "local", "table", "is_gradient", "origin", "in_memory", "known_norm", "blank"
    return {name: value for name, value in torch_internals.attributes_of(tensor).items() if name not in ours}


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
    return wrap_like(like, like.store.memory.copy_of(part))


def gather(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy of all the stored rows. Every rank must call it."""
    _store(tensor).require_whole("gathering it")
    local = in_reach(tensor.local).detach().to_dense() if isinstance(tensor, TableWeight) else tensor
    return _store(tensor).gather(local, device or tensor.device)


def read(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """As `gather`, but with a row for each id."""
    whole, rows = gather(tensor, device), _store(tensor).row_of_each_id()
    return whole if rows is None else whole.index_select(0, rows.to(whole.device))


def replace(tensor: Tensor, value: Tensor) -> None:
    """Give a parameter or buffer other contents, so that optimizers and lists that hold it stay right."""
    new = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    for name, attribute in own_attributes(tensor).items():
        setattr(new, name, attribute)
    set_table(new, table_of(tensor))
    torch_internals.become(tensor, new)


def _store(tensor: Tensor) -> Store:
    return tensor.store if isinstance(tensor, TableWeight) else PLAIN
