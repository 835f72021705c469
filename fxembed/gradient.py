"""A table's `.grad`: the ids and bag gradients of its lookups, which stand in for the full matrix.

Scaling, zeroing, norms and `GradScaler`'s check work on those directly, so ordinary loops never form
the matrix. Anything else forms it first, dense or COO as torch would have, and from then on every
alias of the gradient forwards to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_internals
from .held import Held
from .torch_internals import operators, tree_map_only

aten = torch.ops.aten
_ADDING = "adding another to it, as when a regulariser or a tied layer reads the weight directly"


class RowGradient(Tensor):
    __slots__ = ("held",)
    held: Held

    @classmethod
    def of(cls, held: Held) -> RowGradient:
        # By position, which is a third quicker.
        self = torch_internals.wrapper(
            cls, held.shape, None, None, None, held.dtype, torch.strided, held.device
        )
        self.held = held
        return self

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        if torch_internals.dynamo_is_tracing():
            return False
        return self.held.sparse if self.held.formed is None else self.held.formed.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.is_sparse else torch.strided

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Catches what never reaches the dispatcher, such as `numpy()`, `data_ptr()` and pickling."""
        name, kwargs = func.__name__, kwargs or {}
        if func == Tensor.data.__set__ and isinstance(args[0], RowGradient):  # type: ignore[attr-defined]
            # As in `module.to()`. The wrapper takes on the new dtype and device, too.
            new = _formed(args[1], "setting .data")
            args[0].held.formed = new.detach()
            args = (args[0], new if not new.is_sparse else torch.zeros_like(new, layout=torch.strided))
        elif name not in _LEFT_TO_DISPATCH and not torch_internals.dynamo_is_tracing():
            return _on_formed(func, args, kwargs)
        with torch_internals.without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func is aten.detach.default:
            return RowGradient.of(first.held)
        if func is operators.unscale_each:
            tensors = [part for tensor in first for part in _parts(tensor)]
            for dtype in {tensor.dtype for tensor in tensors}:
                func([tensor for tensor in tensors if tensor.dtype == dtype], *args[1:])
            return None
        if single := operators.ONE_BY_ONE.get(func):
            results = [single(tensor, *args[1:], **kwargs) for tensor in first]
            return results if func is operators.norm_of_each else None
        if func is aten.zero_.default:
            first.held.pieces = []
        if is_lazy(first) and (result := _without_forming(func, first, *args[1:], **kwargs)) is not None:
            return result
        if (
            func is aten.add_.Tensor
            and isinstance(first, RowGradient)
            and first.is_sparse
            and not _is_sparse(args[1])
        ):
            first.held.formed = first.held.form("a dense gradient being added").to_dense()
        result = _on_formed(func, args, kwargs)
        return first if isinstance(first, RowGradient) and result is first.held.formed else result


_LEFT_TO_DISPATCH = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "requires_grad_"),
    *("detach", "zero_", "mul_", "div_", "__imul__", "__idiv__", "norm", "linalg_vector_norm"),
    *(operator.overloadpacket.__name__ for operator in (*operators.ONE_BY_ONE, operators.unscale_each)),
    operators.may_share_a_type.__name__,
}


def _without_forming(func: Any, gradient: RowGradient, *args: Any, **kwargs: Any) -> Tensor | None:
    held, packet = gradient.held, func.overloadpacket
    if packet is aten.zero_:
        return gradient
    if (
        packet in (aten.mul_, aten.div_)
        and not kwargs
        and (not isinstance(args[0], Tensor) or args[0].numel() == 1)
    ):
        for values in held.values():
            func(values, args[0])
        return gradient
    if func is aten.linalg_vector_norm.default and (not args or args[0] > 0) and len(args) < 2:
        return func(held.nonzero_rows(), *args).to(kwargs.get("dtype") or held.dtype)
    return None


def is_lazy(value: object) -> bool:
    return isinstance(value, RowGradient) and value.held.formed is None


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _parts(tensor: Any) -> Sequence[Tensor]:
    return tensor.held.values() if is_lazy(tensor) else [_formed(tensor, "GradScaler")]


def _formed(tensor: Tensor, cause: str) -> Tensor:
    if not isinstance(tensor, RowGradient):
        return tensor
    in_backward = torch_internals.backward_number() >= 0
    if in_backward and tensor.held.record.sharding == "replicated" and cause is not _ADDING:
        cause = "DistributedDataParallel, which all-reduces all of a replicated table"
    return tensor.held.form(f"its gradient was formed in full for {cause}")


def _on_formed(func: Any, args: Any, kwargs: Any) -> Any:
    cause = f"`{func.__name__.split('.')[0]}`"
    if func is aten.add_.Tensor:
        cause = _ADDING
    args, kwargs = tree_map_only(RowGradient, lambda gradient: _formed(gradient, cause), (args, kwargs))
    return func(*args, **kwargs)
