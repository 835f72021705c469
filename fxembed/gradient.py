"""A table's `.grad`: the ids and bag gradients of its lookups, which stand in for the full matrix.

Scaling, zeroing, norms and `GradScaler`'s check work on those directly, so ordinary loops never form
the matrix. Anything else forms it first, dense or COO as torch would have, and from then on every
alias of the gradient forwards to it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import torch_internals
from .kernels.interface import (
    NO_PADDING,
    Backend,
    BagGradients,
    Bags,
    Feature,
    Layout,
    Piece,
    Pooling,
    Rule,
    Settings,
    Target,
    starts,
)
from .kernels.reference import occurrences
from .sharding.tensor import Sharded
from .tables import Record
from .torch_internals import tree_map_only

aten = torch.ops.aten
_ADDING = "adding another to it, as when a regulariser or a tied layer reads the weight directly"
_ADD = Settings(lr=-1.0)  # with `Rule.SGD`, this adds the gradient to a matrix


@dataclass(eq=False, slots=True)
class Held:
    """What all aliases of one gradient share."""

    record: Record
    backend: Backend
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    sparse: bool  # torch would have made a COO tensor
    pieces: list[Piece]
    formed: Tensor | None = None  # once it is set, it is the gradient and `pieces` only lists the ids

    def form(self, why: str) -> Tensor:
        if self.formed is None:
            form_all([self], why)
        assert self.formed is not None
        return self.formed

    def fits(self, tensor: Tensor) -> bool:
        """Whether a kernel may write to the tensor as to one like this gradient."""
        alike = tensor.shape == self.shape and tensor.dtype is self.dtype and tensor.device == self.device
        return alike and tensor.is_contiguous()

    def values(self) -> list[Tensor]:
        return [gradients.of(index) for gradients, index in self.pieces]

    def live_pieces(self, as_sparse: bool = False) -> list[Piece] | None:
        """The gradient as pieces for an update kernel, or None if it has become a dense matrix.

        `as_sparse`: of such a matrix, take the rows that were looked up.
        """
        if self.formed is None:
            return self.pieces
        if as_sparse and not self.formed.is_sparse:
            offsets = torch.arange(len(ids := self.ids().unique()) + 1, device=self.device)
            return [_piece(self, ids, offsets, None, self.formed[ids].float())]
        if not self.formed.is_sparse or self.formed.sparse_dim() != 1:
            return None
        (ids,), values = torch_internals.sparse_parts(self.formed)
        offsets = torch.arange(len(ids) + 1, device=self.device)
        return [_piece(self, ids.contiguous(), offsets, None, values.float().contiguous())]

    def ids(self) -> Tensor:
        """Those that its lookups had, but for padding."""
        parts = [torch.empty(0, dtype=torch.int64, device=self.device)]
        for gradients, index in self.pieces:
            ids = gradients.bags.of(index)[0]
            parts.append(ids[ids != gradients.bags.layout.features[index].padding])
        return torch.cat(parts)

    @torch_internals.outside_dynamo
    def nonzero_rows(self) -> Tensor:
        """A matrix that has the gradient's nonzero rows, in some order, and no more rows than ids."""
        if sum(len(gradients.bags.of(index)[0]) for gradients, index in self.pieces) < self.shape[0]:
            return self.at_rows(ordered) if len(ordered := self.ids().sort().values) else self._sum(1, [])
        return self._sum(self.shape[0], self.pieces)

    def at_rows(self, rows: Tensor) -> Tensor:
        """The gradient at `rows`, which ascend and include all of `ids()`. A repeat gets zeros."""
        pieces = []
        for gradients, index in self.pieces if len(rows) else ():
            ids, offsets, weights = gradients.bags.of(index)
            padding = gradients.bags.layout.features[index].padding
            renumbered = torch.searchsorted(rows, ids).masked_fill_(ids == padding, NO_PADDING)
            pieces.append(_piece(self, renumbered, offsets, weights, gradients.of(index), len(rows)))
        return self._sum(len(rows), pieces)

    def _sum(self, rows: int, pieces: Sequence[Piece]) -> Tensor:
        matrix = torch.zeros(rows, self.shape[1], dtype=torch.float32, device=self.device)
        if pieces:
            self.backend.update(Rule.SGD, [Target(matrix, pieces, _ADD)])
        return matrix


@torch_internals.outside_dynamo
def form_all(gradients: Iterable[Held], why: str | None = None) -> None:
    """Give each gradient the tensor that torch's own backward would have made."""
    dense: dict[tuple[Backend, torch.device], list[Held]] = defaultdict(list)
    for held in gradients:
        held.backend.check()
        held.record.dense_because = why or held.record.dense_because
        if held.sparse:
            empty = torch.zeros(0, held.shape[1], device=held.device)
            ids, values = occurrences(held.pieces) if held.pieces else (empty[:, 0].long(), empty)
            held.formed = torch.sparse_coo_tensor(
                ids[None], values.to(held.dtype), held.shape, check_invariants=False
            )
        else:
            dense[held.backend, held.device].append(held)
    for (backend, device), group in dense.items():
        sums = [torch.zeros(held.shape, dtype=torch.float32, device=device) for held in group]
        backend.update(Rule.SGD, [Target(total, held.pieces, _ADD) for total, held in zip(sums, group)])
        for total, held in zip(sums, group):
            held.formed = total.to(held.dtype)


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
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            tensors = [part for tensor in first for part in _parts(tensor)]
            for dtype in {tensor.dtype for tensor in tensors}:
                func([tensor for tensor in tensors if tensor.dtype == dtype], *args[1:])
            return None
        if single := _ONE_BY_ONE.get(func):
            results = [single(tensor, *args[1:], **kwargs) for tensor in first]
            return results if func is aten._foreach_norm.Scalar else None
        if func is aten.zero_.default:
            first.held.pieces = []
        if _is_lazy(first) and (result := _without_forming(func, first, *args[1:], **kwargs)) is not None:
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


def add_to_wrapper(weight: Sharded, held: Held) -> None:
    """Add a gradient of its rows to a sharded or pruned weight's `.grad`."""
    Sharded.writes[0] += 1
    if weight.table.pruned:
        weight.table.pruned.awaits_backward = False
    if not isinstance(present := weight.grad, Sharded):
        gradient = Sharded(RowGradient.of(held), weight.table, True)
        weight.grad = gradient if present is None else gradient.add_(present)
        return
    if isinstance(present.local, RowGradient):
        present.local.held.pieces += held.pieces
    if not _is_lazy(present.local):
        present.is_gradient = True
        present.local.add_(
            held.form("it had a full gradient already, kept by `zero_grad(set_to_none=False)`")
        )


def require_plain_backward(weights: Iterable[Tensor]) -> None:
    plain = torch_internals.backward_fills_every_grad() and not torch.is_grad_enabled()
    for weight in weights:
        if isinstance(weight, Sharded) and (not plain or torch_internals.is_watched(weight)):
            name = weight.table.name
            what, remedy = "sharded", f"Plan with `sharding={{{name!r}: 'replicated'}}`"
            if weight.table.pruned:
                what, remedy = "pruned", "Leave it out of `prune=`"
            raise RuntimeError(
                f"Table {name!r} is {what}, so only a plain `backward()` gives it a gradient: gradient "
                f"hooks, `autograd.grad`, `inputs=` and `create_graph` cannot have it. {remedy}."
            )


_ONE_BY_ONE: dict[Any, Callable[..., Any]] = {
    aten._foreach_zero_.default: aten.zero_,
    aten._foreach_mul_.Tensor: aten.mul_,
    aten._foreach_mul_.Scalar: aten.mul_,
    aten._foreach_div_.Scalar: aten.div_,
    aten._foreach_norm.Scalar: aten.linalg_vector_norm,
}
_LEFT_TO_DISPATCH = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "_has_compatible_shallow_copy_type", "requires_grad_"),
    *("detach", "zero_", "mul_", "div_", "__imul__", "__idiv__", "norm", "linalg_vector_norm"),
    *("_foreach_zero_", "_foreach_mul_", "_foreach_div_", "_foreach_norm"),
    "_amp_foreach_non_finite_check_and_unscale_",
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


def _is_lazy(value: object) -> bool:
    return isinstance(value, RowGradient) and value.held.formed is None


def _is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_sparse


def _parts(tensor: Any) -> Sequence[Tensor]:
    return tensor.held.values() if _is_lazy(tensor) else [_formed(tensor, "GradScaler")]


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


def _piece(
    held: Held, ids: Tensor, offsets: Tensor, weights: Tensor | None, values: Tensor, rows: int = 0
) -> Piece:
    feature = Feature(0, rows or held.shape[0], held.shape[1], Pooling.SUM, NO_PADDING, len(values), 0)
    matrix = (feature.bags, feature.width)
    layout = Layout((held.record.name,), (feature,), (matrix,), (matrix,), held.device, held.dtype)
    bags = Bags(layout, ids, starts([len(ids)]), offsets, weights, [weights is not None])
    return BagGradients(bags, values.view(-1)), 0
