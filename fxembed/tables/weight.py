"""A `weight` that has a store, and its gradient and state: the whole shape outside, this rank's rows inside.

What works element by element runs on the part, which is all that most optimizers need. Anything else goes
to `sharding.weight_functions`, which reads from the other ranks, so nothing takes a part for the whole.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..torch_internals import dynamo, is_fake, operators, tree_leaves, tree_map_only
from ..torch_internals.wrappers import wrapper
from .recipes import Call, Computed, Origin
from .store import PLAIN, Store, serving
from .table import Table, set_table, table_of

aten = torch.ops.aten
_BLANKS = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like}
_LOCAL = {
    *(aten.detach, aten.alias, aten.clone, aten.copy_, operators.convert),
    *(aten.zero_, aten.fill_, aten.masked_fill_),
    *_BLANKS,
}
_COPIES, _ALIASES = {aten.clone, operators.convert}, {aten.detach, aten.alias}
_ON_ALL_RANKS = "torch.optim.", "torch.distributed.", "torch.nn.utils.clip_grad", "fxembed.checkpoint."
_LOOKUPS = {aten.embedding, *operators.bag_lookups}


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
    copy_of: ClassVar[Callable[..., Tensor | None]]
    read_whole: ClassVar[Callable[..., Tensor]]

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
        return (self.local if is_all_here else self._plain_copy("pickling")).__reduce_ex__(protocol)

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
        if getattr(value, "origin", None) is not self.origin:
            self.detach().copy_(value.detach())

    def values_for(self, use: str) -> NoReturn:
        self.refuse(f"no other tensor can share its memory, as with {use}. Use `copy_`")

    def refuse(self, why: str, kind: type[Exception] = ShardedReadError) -> NoReturn:
        raise kind(f"Table {self.store.name!r} is {self.store.kind}: {why}. {self.store.remedy}.")

    def __tensor_flatten__(self) -> tuple[list[str], Table]:
        return ["local"], self.table

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], table: Table, *_: Any) -> TableWeight:
        if is_fake(local := inner["local"]) and type(table) is Table:
            table = weakref.proxy(table)  # torch's caches keep fake tensors for good
        return TableWeight(local, table)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_torch_function():
            if func in _FACTS or torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs or {})
            if func == _SET_GRADIENT and args[1] is not None and args[1] is not args[0].grad:
                return _set_gradient(*args)
            return cls.functions(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_internals.without_torch_function():  # or a lazy gradient inside would materialize
            if func.overloadpacket in _ALIASES:
                alias = TableWeight(func((first := args[0]).local), first.table, first.is_gradient)
                alias.origin = first.origin
                return alias
            return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: Any) -> Any:
        packet, leaves = func.overloadpacket, tree_leaves((args, kwargs))
        name, first = packet.__name__, next(leaf for leaf in leaves if isinstance(leaf, cls))
        is_local, is_real = packet in _LOCAL or torch.Tag.pointwise in func.tags, not is_fake(first.local)
        if name in ("new_empty", "new_full", "new_ones", "new_zeros"):
            return func(first.local, *args[1:], **kwargs)
        if name == "new_empty_strided" and tuple(args[1]) == first.shape:  # as autograd copies a gradient
            return torch.empty_like(first)
        if (
            is_real
            and packet not in _BLANKS
            and torch.is_grad_enabled()
            and _needs_whole(func, is_local, leaves)
        ):
            first.refuse(
                f"`{name}` cannot have a gradient here", NeedsViewError if func.is_view else NeedsWholeError
            )
        if is_real and packet in _COPIES and (copy := cls.copy_of(func, first, args, kwargs)) is not None:
            return copy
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
        if func is aten.linalg_vector_norm.default and first.is_gradient and len(args) < 3 and _is_clipping():
            if (order := args[1] if len(args) > 1 else 2) > 0:
                return first.store.norm(first, order).to(kwargs.get("dtype") or first.dtype, copy=True)
        elif packet in _LOOKUPS and not is_real and dynamo.in_our_call():
            # Only the result's shape is wanted: the `shard` pass replaces this node.
            return func(first.local.new_empty(first.shape), *args[1:], **kwargs)
        elif (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not is_real or serving.get():
            first.refuse(f"`{name}` cannot be traced on it")
        return cls.operators(func, first, args, kwargs)


dynamo.EAGER_TYPES.append(TableWeight)
_SET_GRADIENT = Tensor.grad.__set__  # type: ignore[union-attr]
_FACTS = {
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "grad", "requires_grad", "is_sparse", "layout")
    ),
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.__hash__, Tensor.detach),
}


def keeps_shards(store: Store) -> bool:
    """Whether the running code is such that all ranks run it, and none reads its results alone."""
    if store.is_updating or serving.get() or torch_internals.backward_number() >= 0:
        return True
    return any(module.startswith(_ON_ALL_RANKS) for module, _ in _library_frames())


def _is_clipping() -> bool:
    """Then all ranks want the norm of every gradient, which takes just one collective."""
    return any(function == "clip_grad_norm_" for _, function in _library_frames())


def _library_frames() -> list[tuple[str, str]]:
    """The module and function of each, back to the first that is neither torch's nor ours."""
    frame: Any = sys._getframe(1)
    frames = []
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in (
        "torch",
        "fxembed",
        "copy",
    ):
        frames.append((module, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def _needs_whole(func: Any, is_local: bool, leaves: Sequence[Any]) -> bool:
    """Autograd can work on parts only if all else that the operator takes is the same on every rank."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not any(tensor.requires_grad for tensor in tensors):
        return False
    if not is_local or func.overloadpacket in _COPIES:
        return True
    kinds = {(t.store.placement, t.dim()) for t in tensors if isinstance(t, TableWeight)}
    return len(kinds) > 1 or any(
        t.store.maps_ids if isinstance(t, TableWeight) else t.dim() or t.requires_grad for t in tensors
    )


def _set_gradient(weight: TableWeight, value: Tensor) -> None:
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


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that the user gave it."""
    ours = "local", "table", "is_gradient", "origin", "in_memory", "known_norm"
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
    for name, attribute in own_attributes(tensor).items():
        setattr(new, name, attribute)
    set_table(new, table_of(tensor))
    torch_internals.become(tensor, new)


def _store(tensor: Tensor) -> Store:
    return tensor.store if isinstance(tensor, TableWeight) else PLAIN


@dataclass
class _Redo:
    """A write to a weight, by an operator whose other arguments are plain."""

    call: Call

    @property
    def replaces_all(self) -> bool:
        return self.call.operator.overloadpacket in (aten.copy_, aten.zero_, aten.fill_)

    def __call__(self, weight: TableWeight) -> None:
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), self.call[1:])
        self.call.operator(weight, *args, **kwargs)


def _writing(tensors: Sequence[Any], redo: _Redo | None) -> ExitStack:
    with ExitStack() as stack:
        for tensor in () if serving.get() else filter(is_wrapped, tensors):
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
            return tensor.local
        return first.store.part_of(tensor.expand(first.shape)) if tensor.dim() else tensor

    recipe, (given, named) = (
        _recipe(func, wrapped, args, kwargs),
        tree_map_only(Tensor, unwrap, (args, kwargs)),
    )
    if written is None:
        result = tree_map_only(Tensor, lambda local: wrap_like(first, local), func(*given, **named))
    else:
        is_plain = len(wrapped) == 1 and written is args[0]
        with _writing([result := written], _Redo(Call(str(func), args[1:], kwargs)) if is_plain else None):
            func(*given, **named)
    if isinstance(result, TableWeight) and (written is None or first.store.recipe_of(result) is None):
        result.origin.recipe = recipe
    return result


def _recipe(func: Any, wrapped: Sequence[TableWeight], args: Any, kwargs: Any) -> Computed | None:
    if (
        (store := wrapped[0].store).is_updating
        or store.group is None
        or serving.get()
        or is_fake(wrapped[0].local)
    ):
        return None
    recipes = {
        id(tensor): tensor.store.recipe_of(tensor, func.overloadpacket in _BLANKS) for tensor in wrapped
    }
    if not all(recipes.values()):
        return None
    return Computed.of(Call(str(func), *tree_map_only(TableWeight, lambda t: recipes[id(t)], (args, kwargs))))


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
