"""A table's `.grad`: the ids and bag gradients of its lookups, which stand in for the full matrix.

Scaling, zeroing, norms and `GradScaler`'s check work on those directly, so ordinary loops never
materialize the matrix. Anything else does that first, dense or COO as torch would have, and from then on
every alias of the gradient forwards to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..torch_internals import operators, tree_map_only
from ..utils.reasons import Reason
from .lazy_gradient import LazyGradient, materialize_all
from .table import DENSE_ELSEWHERE
from .weight import TableWeight, local_of

aten = torch.ops.aten
_LEAVE_IT = "Leave its .grad alone between backward() and step(), but for clipping the norm"
_ADDED_TO = Reason(
    "its gradient was formed in full for adding another to it, as when a regulariser or a tied layer reads "
    "the weight directly",
    DENSE_ELSEWHERE.advice,
)
ALREADY_DENSE = Reason(
    "it had a full gradient already: from a regulariser or a tied layer that reads the weight directly, or "
    "kept by `zero_grad(set_to_none=False)`",
    DENSE_ELSEWHERE.advice,
)
ALL_REDUCED = Reason(
    "its gradient was formed in full for DistributedDataParallel, which all-reduces all of a replicated "
    "table",
    "If the table is large, shard it, with fxembed.plan(model, sharding=...)",
)


class RowGradient(Tensor):
    __slots__ = ("lazy",)
    lazy: LazyGradient

    @classmethod
    def of(cls, lazy: LazyGradient) -> RowGradient:
        # By position, which is a third quicker.
        self = torch_internals.wrapper(
            cls, lazy.shape, None, None, None, lazy.dtype, torch.strided, lazy.device
        )
        self.lazy = lazy
        return self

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
        if func == Tensor.data.__set__ and isinstance(args[0], RowGradient):  # type: ignore[attr-defined]
            # As in `module.to()`. The wrapper takes on the new dtype and device, too.
            new = _materialized(args[1], "setting .data")
            args[0].lazy.materialized = new.detach()
            args = (args[0], new if not new.is_sparse else torch.zeros_like(new, layout=torch.strided))
        elif name not in _LEFT_TO_DISPATCH and not torch_internals.dynamo_is_tracing():
            return _on_materialized(func, args, kwargs)
        with torch_internals.without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func is aten.detach.default:
            return RowGradient.of(first.lazy)
        if func is operators.unscale_each:
            tensors = [part for tensor in first for part in _parts(tensor)]
            for dtype in {tensor.dtype for tensor in tensors}:
                func([tensor for tensor in tensors if tensor.dtype == dtype], *args[1:])
            return None
        if single := operators.ONE_BY_ONE.get(func):
            results = [single(tensor, *args[1:], **kwargs) for tensor in first]
            return results if func is operators.norm_of_each else None
        if func is aten.zero_.default:
            first.lazy.pieces = []
        if is_lazy(first) and (result := _on_rows(func, first, *args[1:], **kwargs)) is not None:
            return result
        is_ours = isinstance(first, RowGradient)
        if func is aten.add_.Tensor and is_ours and first.is_sparse and not _is_sparse(args[1]):
            first.lazy.materialized = first.lazy.materialize(_ADDED_TO).to_dense()
        result = _on_materialized(func, args, kwargs)
        return first if is_ours and result is first.lazy.materialized else result


_LEFT_TO_DISPATCH = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "requires_grad_"),
    *("detach", "zero_", "mul_", "div_", "__imul__", "__idiv__", "norm", "linalg_vector_norm"),
    *(operator.overloadpacket.__name__ for operator in (*operators.ONE_BY_ONE, operators.unscale_each)),
    operators.may_share_a_type.__name__,
}


def _on_rows(func: Any, gradient: RowGradient, *args: Any, **kwargs: Any) -> Tensor | None:
    lazy, packet = gradient.lazy, func.overloadpacket
    if packet is aten.zero_:
        return gradient
    scales = packet in (aten.mul_, aten.div_) and not kwargs
    if scales and (not isinstance(args[0], Tensor) or args[0].numel() == 1):
        for values in lazy.values():
            func(values, args[0])
        return gradient
    if func is aten.linalg_vector_norm.default and (not args or args[0] > 0) and len(args) < 2:
        return func(lazy.nonzero_rows(), *args).to(kwargs.get("dtype") or lazy.dtype)
    return None


def is_lazy(value: object) -> bool:
    return isinstance(value, RowGradient) and value.lazy.materialized is None


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _parts(tensor: Any) -> Sequence[Tensor]:
    return tensor.lazy.values() if is_lazy(tensor) else [_materialized(tensor, "GradScaler")]


def _materialized(tensor: Tensor, cause: str | Reason) -> Tensor:
    if not isinstance(tensor, RowGradient):
        return tensor
    if isinstance(cause, str):
        by_ddp = torch_internals.backward_number() >= 0 and tensor.lazy.status.sharding == "replicated"
        cause = ALL_REDUCED if by_ddp else Reason(f"its gradient was formed in full for {cause}", _LEAVE_IT)
    return tensor.lazy.materialize(cause)


def _on_materialized(func: Any, args: Any, kwargs: Any) -> Any:
    cause = _ADDED_TO if func is aten.add_.Tensor else f"`{func.__name__.split('.')[0]}`"
    args, kwargs = tree_map_only(RowGradient, lambda gradient: _materialized(gradient, cause), (args, kwargs))
    return func(*args, **kwargs)


def add_to_wrapper(weight: Any, lazy: LazyGradient) -> None:
    """Add a gradient of its local rows to a `TableWeight`'s `.grad`."""
    TableWeight.writes[0] += 1
    weight.store.after_backward()
    if not isinstance(present := weight.grad, TableWeight):
        gradient = TableWeight(RowGradient.of(lazy), weight.table, True)
        weight.grad = gradient if present is None else gradient.add_(present)
        return
    if isinstance(present.local, RowGradient):
        present.local.lazy.pieces += lazy.pieces
    if not is_lazy(present.local):
        present.is_gradient = True
        present.local.add_(lazy.materialize(ALREADY_DENSE))


def materialize_gradients(parameters: Iterable[Any]) -> None:
    """Put real tensors in place of their row gradients."""
    pending = [(p, local.lazy) for p in parameters if isinstance(local := local_of(p.grad), RowGradient)]
    materialize_all([lazy for _, lazy in pending if lazy.materialized is None])
    for p, lazy in pending:
        if isinstance(p.grad, TableWeight):
            p.grad.local = lazy.materialize()
        else:
            p.grad = lazy.materialize()


def require_plain_backward(weights: Iterable[Tensor]) -> None:
    plain = torch_internals.backward_fills_every_grad() and not torch.is_grad_enabled()
    for weight in weights:
        if isinstance(weight, TableWeight) and (not plain or torch_internals.is_watched(weight)):
            store = weight.store
            raise RuntimeError(
                f"Table {store.name!r} is {store.kind}, so only a plain `backward()` gives it a gradient: "
                "gradient hooks, `autograd.grad`, `inputs=` and `create_graph` cannot have it. "
                f"{store.remedy}."
            )
