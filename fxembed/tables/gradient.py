"""A table's `.grad`: the ids and bag gradients of its lookups, which stand in for the full matrix.

Scaling, zeroing, norms, `GradScaler`'s check and the `edits` work on those directly, so ordinary loops
never materialize the matrix. Anything else does that first, dense or COO as torch would have, and from
then on every alias of the gradient forwards to it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import torch_internals
from ..torch_internals import operators, tree_map_only
from ..torch_internals.wrappers import wrapper
from ..utils.reasons import Reason
from ..utils.source import caller, source_in
from . import edits
from .lazy_gradient import CallGradient, LazyGradient, adding, materialize_all
from .table import DENSE_ELSEWHERE
from .weight import TableWeight, local_of

aten = torch.ops.aten
_GRAD: Any = Tensor.grad
_LEAVE_IT = "Between backward() and step(), only scale, clip and check its .grad"
_ONLY_SCALE_IT = "With a regulariser on the whole table, only scale its .grad, and clip or check its norm"
_SMALLEST = torch.finfo(torch.float32).tiny
ALL_REDUCED = Reason(
    "its gradient was materialized for DistributedDataParallel, which all-reduces all of a replicated table",
    "If the table is large, shard it, with fxembed.plan(model, sharding=...)",
)


class RowGradient(Tensor):
    """Until anything but the optimizer's step uses it, it may be just a `place` in what is `shared`."""

    __slots__ = ("_lazy", "place", "shared")
    _lazy: LazyGradient
    place: int
    shared: CallGradient | None

    @classmethod
    def of(cls, lazy: LazyGradient) -> RowGradient:
        self = wrapper(cls, lazy.shape, lazy.dtype, lazy.device)
        self._lazy, self.shared = lazy, None
        return self

    @property
    def lazy(self) -> LazyGradient:
        if self.shared is not None:
            with adding:
                if (shared := self.shared) is not None:
                    self.lazy = shared.lazy_at(self.place)
        return self._lazy

    @lazy.setter
    def lazy(self, lazy: LazyGradient) -> None:
        self._lazy, shared, self.shared = lazy, self.shared, None
        if shared is not None:
            shared.stop_reuse()

    def values_for(self, use: str) -> Tensor:
        return _materialized(self, use)

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        if torch_internals.dynamo_is_tracing():
            return False
        return self.lazy.sparse if self.lazy.materialized is None else self.lazy.materialized.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.is_sparse else torch.strided

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catches what never reaches the dispatcher, such as `numpy()`, `data_ptr()` and pickling."""
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__set__", "requires_grad_") and isinstance(args[0], RowGradient) and args[0].shared:
            args[0].shared.stop_reuse()
        if func == Tensor.data.__set__ and isinstance(args[0], RowGradient):  # type: ignore[attr-defined]
            if args[1] is args[0]:
                return None
            if _is_editable(args[1]) and (args[0].shape, args[0].dtype) == (args[1].shape, args[1].dtype):
                args[0].lazy = args[1].lazy
                return None
            # As in `module.to()`. The wrapper takes on the new dtype and device, too.
            new = _materialized(args[1], "setting .data")
            args[0].lazy = replace(
                args[0].lazy, materialized=new.detach(), penalty=None
            )  # aliases keep theirs
            args = (args[0], new if not new.is_sparse else torch.zeros_like(new, layout=torch.strided))
        elif (name == "detach" or func == Tensor.data.__get__) and args[0].is_sparse:  # type: ignore[attr-defined]
            return func(_materialized(args[0], "`detach`"))  # what a sparse alias shares is torch's to say
        elif name not in _LEFT_TO_DISPATCH and not torch_internals.dynamo_is_tracing():
            if name in _CONVERSIONS and _changes_nothing(func, *args, **kwargs):
                return args[0]
            if _is_editable(args[0] if args else None) and (
                masking := _as_masked_fill(name, *args, **kwargs)
            ):
                args[0].masked_fill_(*masking)
                return None if name == "__setitem__" else args[0]
            if not (any(map(_is_editable, args)) and edits.may_stay_on_rows(name)):
                return _on_materialized(func, args, kwargs)
        with torch_internals.without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func is aten.detach.default:
            with torch.inference_mode(first.is_inference()):  # an alias shares the version counter
                return RowGradient.of(first.lazy)
        if func is operators.unscale_each:
            return _unscale(*args)
        if func is operators.norm_of_each:
            return operators.norms(*args, **kwargs)
        if single := operators.ONE_BY_ONE.get(func):
            for tensor in first:
                single(tensor, *args[1:], **kwargs)
            return None
        if func is aten.zero_.default and not first.lazy.is_filled:
            first.lazy.clear()
        if is_lazy(first) and (result := _on_pieces(func, first, *args[1:], **kwargs)) is not None:
            return result
        is_ours = isinstance(first, RowGradient)
        named = {name: _inside(value) for name, value in kwargs.items()}
        if isinstance(edited := edits.on_rows(func, list(map(_inside, args)), named), LazyGradient):
            return first if is_ours and edited is first.lazy else RowGradient.of(edited)
        if edited is not None:
            return edited
        if func is aten.add_.Tensor and is_ours and first.is_sparse and not _is_sparse(args[1]):
            first.lazy.materialized = _materialized(first, "`add_`").to_dense()
        result = _on_materialized(func, args, kwargs)
        return first if is_ours and result is first.lazy.materialized else result


_CONVERSIONS = {"to", "cpu", "cuda", "float", "half", "bfloat16", "type", "type_as", "contiguous"}
_LEFT_TO_DISPATCH = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "is_inference", "requires_grad_"),
    *("detach", "zero_", "mul_", "div_", "__imul__", "__idiv__", "norm", "linalg_vector_norm"),
    *(operator.overloadpacket.__name__ for operator in operators.ONE_BY_ONE),
    *(operator.overloadpacket.__name__ for operator in (operators.norm_of_each, operators.unscale_each)),
    operators.may_share_a_type.__name__,
}


def _on_pieces(func: Any, gradient: RowGradient, *args: Any, **kwargs: Any) -> Tensor | None:
    lazy, packet = gradient.lazy, func.overloadpacket
    if packet is aten.zero_:
        return gradient
    scales = packet in (aten.mul_, aten.div_) and not kwargs
    if scales and _keeps_zeros(factor := args[0], packet is aten.div_, lazy):
        for values in lazy.values():
            func(values, factor.detach().view(()) if isinstance(factor, Tensor) else factor)
        return gradient
    if func is aten.linalg_vector_norm.default and (not args or args[0] > 0) and len(args) < 2:
        return lazy.norm(args[0] if args else 2, kwargs.get("dtype") or lazy.dtype)
    return None


def _keeps_zeros(factor: Any, divides: bool, lazy: LazyGradient) -> bool:
    """Whether it is one number, and leaves the rows that were not looked up as they are."""
    if isinstance(factor, Tensor) and (factor.numel() != 1 or factor.dim() > 2):
        return False
    if lazy.sparse or (isinstance(factor, Tensor) and not factor.is_cpu):  # to look would mean a wait
        return True
    number = factor.item() if isinstance(factor, Tensor) else factor
    return abs(number) > _SMALLEST if divides else math.isfinite(number) and abs(number) < 1 / _SMALLEST


def _changes_nothing(convert: Any, gradient: Any = None, *args: Any, **kwargs: Any) -> bool:
    if not is_lazy(gradient) or gradient.lazy.sparse or any(isinstance(a, RowGradient) for a in args):
        return False
    like = torch.empty(0, 0, dtype=gradient.lazy.dtype, device=gradient.lazy.device)
    return convert(like, *args, **kwargs) is like


def _unscale(gradients: Sequence[Any], found: Tensor, inverse: Tensor) -> None:
    """`GradScaler`'s check. Some values reach no row, such as an empty bag's, so a find is confirmed."""
    if real := [_materialized(gradient, "GradScaler") for gradient in gradients if not is_lazy(gradient)]:
        operators.unscale_each(real, found, inverse)
    pending, suspect = [gradient.lazy for gradient in gradients if is_lazy(gradient)], torch.zeros_like(found)
    if not (values := [part for lazy in pending for part in lazy.values()]):
        return
    operators.unscale_each(values, suspect, inverse)
    weights = [g.bags.of(index)[2] for lazy in pending for g, index in lazy.pieces if g.bags.weighted[index]]
    if weights:
        operators.unscale_each(weights, suspect, torch.ones_like(inverse))
    if suspect:
        for lazy in pending:
            lazy.rows()
            operators.unscale_each(lazy.values(), found, torch.ones_like(inverse))


def is_lazy(value: object) -> bool:
    return isinstance(value, RowGradient) and value.lazy.is_lazy()


def is_spent(value: Any) -> bool:
    """Whether it is the gradient of a past step, which can no longer be materialized exactly."""
    return is_lazy(value) and value.lazy.penalty is not None and value.lazy.penalty.is_spent()


def _is_editable(value: object) -> bool:
    return isinstance(value, RowGradient) and edits.is_editable(value.lazy)


def _inside(value: Any) -> Any:
    return value.lazy if isinstance(value, RowGradient) else value


def _as_masked_fill(name: str, gradient: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any] | None:
    """The mask and the value, for `grad[mask] = value`, `grad[rows] = 0` and `index_fill_`."""
    if name == "index_fill_" and len(args) == 3 and args[0] == 0:
        args = args[1:]
    elif name != "__setitem__":
        return None
    index, value = args
    index = without_all_columns(index)
    if not isinstance(value, int | float):
        return None
    if isinstance(index, RowGradient):
        return (index, value) if index.dtype is torch.bool else None
    if isinstance(index, list | np.ndarray | np.integer) and np.asarray(index).dtype.kind in "ib":
        index = torch.as_tensor(index)
    if value == 0 and (type(index) in (int, slice) or (isinstance(index, Tensor) and index.dim() < 2)):
        mask = torch.zeros(len(gradient), 1, dtype=torch.bool, device=gradient.device)
        mask[index] = True
        return mask, 0
    return None


def without_all_columns(index: Any) -> Any:
    """`rows`, for `[rows, :]` and `[rows, ...]`. Any other index is returned."""
    columns = index[1] if isinstance(index, tuple) and len(index) == 2 else None
    return index[0] if columns is ... or (type(columns) is slice and columns == slice(None)) else index


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _materialized(tensor: Tensor, use: str) -> Tensor:
    if not isinstance(tensor, RowGradient):
        return tensor
    if (lazy := tensor.lazy).materialized is not None:
        return lazy.materialized
    if torch_internals.backward_number() < 0:
        where, advice = source_in(caller()), _LEAVE_IT if lazy.penalty is None else _ONLY_SCALE_IT
        return lazy.materialize(Reason(f"its gradient was materialized for {use}", advice, where))
    # Within backward, it is DDP's doing, or autograd is adding a dense gradient.
    by_ddp = lazy.status.sharding == "replicated"
    return lazy.materialize(lazy.status.read_whole or (ALL_REDUCED if by_ddp else DENSE_ELSEWHERE))


def _on_materialized(func: Any, args: Any, kwargs: Any) -> Any:
    use = f"`{func.__name__.split('.')[0]}`"
    args, kwargs = tree_map_only(RowGradient, lambda gradient: _materialized(gradient, use), (args, kwargs))
    return func(*args, **kwargs)


def gradients_of(weights: Iterable[Tensor]) -> Iterator[Any]:
    return map(_GRAD.__get__, weights)


def set_gradients(weights: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    with torch_internals.without_torch_function():
        deque(map(_GRAD.__set__, weights, gradients), 0)


def add_rows_to_gradient(weight: Any, rows: int) -> None:
    """A `TableWeight` is about to have so many local ones."""
    if not isinstance(gradient := weight.grad, TableWeight):
        return
    shape = torch.Size((rows, gradient.local.shape[1]))
    if is_lazy(local := gradient.local):
        gradient.local = RowGradient.of(replace(local.lazy, shape=shape))  # type: ignore[attr-defined]
    else:
        gradient.local = torch.cat([local, local.new_zeros(rows - len(local), shape[1])])


def materialize_gradients(parameters: Iterable[Any]) -> None:
    """Put real tensors in place of their row gradients."""
    pending = [(p, local.lazy) for p in parameters if isinstance(local := local_of(p.grad), RowGradient)]
    with adding:
        materialize_all([lazy for _, lazy in pending if lazy.materialized is None])
    for p, lazy in pending:
        if isinstance(p.grad, TableWeight):
            p.grad.local = lazy.materialize()
        elif not lazy.is_graphed:  # a replay must find it in its place
            p.grad = lazy.materialize()
