"""Adding to a table's `.grad`, in autograd's place."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels, torch_internals
from ..kernels.interface import ADD, Rule, Target
from ..utils.reasons import Reason
from .gradient import RowGradient, is_lazy
from .lazy_gradient import LazyGradient
from .table import SCORED, table_of
from .weight import TableWeight, local_of

_CONVERTED = Reason(
    "its gradient must have another dtype, device or shape than the table had in forward",
    "Leave grad_dtype alone, and convert the model between steps",
)
_ALREADY_DENSE = Reason(
    "it had a dense gradient already, as `zero_grad(set_to_none=False)` keeps one",
    "Let zero_grad() set gradients to None",
)


def add_to_weight(weight: Tensor, lazy: LazyGradient) -> Tensor | None:
    """Add to a plain weight's `.grad`, as autograd would. What it cannot add, it returns as a tensor."""
    if (present := weight.grad) is None:
        try:
            weight.grad = RowGradient.of(lazy)
        except RuntimeError:
            return lazy.materialize(_CONVERTED)
    elif type(present) is RowGradient and present.lazy.can_take(lazy):
        present.lazy.add(lazy)
        torch.autograd.graph.increment_version(present)
    elif not _add_in_place(present, lazy):
        return lazy.materialize(lazy.status.read_whole or _ALREADY_DENSE)
    return None


def _add_in_place(present: Tensor, lazy: LazyGradient) -> bool:
    """Into the dense gradient of a table that is scored, so that there is no second one."""
    if lazy.status.dense_because is not SCORED or type(present) is not Tensor or present.requires_grad:
        return False
    if present.is_sparse or present.dtype is not torch.float32 or not lazy.fits(present):
        return False
    if lazy.pieces:
        lazy.backend.update(Rule.SGD, [Target(present, lazy.pieces, ADD)])
    torch.autograd.graph.increment_version(present)
    return True


def dense_gradient(weight: Any) -> Tensor | None:
    """This process's part of its `.grad`, as a matrix to add to in place. None if that cannot be one."""
    own, present = local_of(weight), local_of(weight.grad)
    if type(present) is RowGradient and not present.is_sparse:
        present = present.lazy.materialize()
    elif present is None and getattr(weight, "grad_dtype", None) in (None, weight.dtype):
        present = torch.zeros(own.shape, dtype=own.dtype, device=own.device)
    if (
        type(present) is not Tensor
        or present.is_sparse
        or present.requires_grad
        or present.shape != own.shape
    ):
        return None
    if isinstance(weight, TableWeight):
        TableWeight.writes[0] += 1
        weight.store.after_backward()
    if isinstance(weight.grad, TableWeight):
        weight.grad.local = present
    else:
        weight.grad = TableWeight(present, weight.table, True) if isinstance(weight, TableWeight) else present
    torch.autograd.graph.increment_version(present)
    return present


def keep_by_row(weight: Tensor) -> None:
    """Make a table's dense gradient a row gradient, or `zero_grad` might keep it dense for good."""
    dense, table = weight.grad, table_of(weight)
    dense = dense.lazy.materialized if type(dense) is RowGradient else dense
    if type(dense) is not Tensor or table is None or table.status.kernel is None or dense.requires_grad:
        return
    if dense.layout == torch.strided and dense.dtype is torch.float32 and dense.is_cpu:
        backend, ids = kernels.load(table.status.kernel), dense.ne(0).any(1).nonzero()[:, 0]
        lazy = LazyGradient(table.status, backend, dense.shape, dense.dtype, dense.device, False, [])
        lazy.pieces = [lazy.piece(ids, dense[ids])]
        weight.grad = RowGradient.of(lazy)


def add_to_wrapper(weight: Any, lazy: LazyGradient) -> None:
    """Add a gradient of its local rows to a `TableWeight`'s `.grad`."""
    TableWeight.writes[0] += 1
    weight.store.after_backward()
    with torch_internals.without_torch_function():
        _add_to_wrapper(weight, lazy)
        weight.store.note_gradient()


def _add_to_wrapper(weight: Any, lazy: LazyGradient) -> None:
    if not isinstance(present := weight.grad, TableWeight):
        gradient = TableWeight(RowGradient.of(lazy), weight.table, True)
        weight.grad = gradient if present is None else gradient.add_(present)
        return
    if isinstance(present.local, RowGradient):
        if present.local.lazy.is_filled:
            present.local.lazy.materialize()
        if present.local.lazy.add(lazy):
            weight.store.pin(present.local.lazy.pieces[0][0].bags, 0)
    if not is_lazy(present.local):
        present.is_gradient = True
        if not _add_in_place(present.local, lazy):
            present.local.add_(lazy.materialize(_ALREADY_DENSE))
