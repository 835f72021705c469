"""A function of a whole table under autograd: a regulariser's backward leaves the table a `Penalty`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kernels, torch_internals
from ..optim.hooks import install_hooks
from ..tables import watch
from ..tables.gradient import RowGradient
from ..tables.lazy_gradient import LazyGradient
from ..tables.penalty import Penalty
from ..tables.table import Table, table_of

Compute = Callable[[Tensor], Tensor]
Slopes = Callable[[float], list[float]]  # those of `Target`, from the function's value


def of_weight(
    weight: Tensor, compute: Compute, value: Callable[[], Tensor], slopes: Slopes | None = None
) -> Tensor:
    """`value()`, with the gradient that `compute(weight)` would have."""
    return _OfWeight.apply(weight, compute, value, slopes)


class _OfWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, compute: Compute, value: Any, slopes: Slopes | None) -> Tensor:
        result = value()
        ctx.save_for_backward(weight)
        ctx.compute, ctx.slopes, ctx.value = compute, slopes, slopes and result.clone()
        return result

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        if (table := table_of(weight)) is not None and type(weight) is watch.WatchedWeight:
            watch.after_backward(weight, table.status)
        with torch_internals.without_torch_function():
            plain = torch_internals.backward_fills_every_grad() and torch_internals.has_memory(gradient)
            lazily = (
                table and ctx.slopes and plain and not (create_graph or torch_internals.is_watched(weight))
            )
            if lazily and math.isfinite(value := float(ctx.value)):
                slopes = gradient.float() * torch.tensor(ctx.slopes(value), device=weight.device)
                if _add_penalty(weight, table, slopes.float()):  # type: ignore[arg-type]
                    return None, None, None, None
            with torch.enable_grad():
                result = ctx.compute(alias := weight.view_as(weight))
            return *torch.autograd.grad(result, alias, gradient, create_graph=create_graph), None, None, None


def _add_penalty(weight: Tensor, table: Table, slopes: Tensor) -> bool:
    """Returns whether its `.grad` could take it."""
    if not weight.requires_grad:
        return True
    if (present := weight.grad) is None:
        try:
            backend = kernels.choose(table.kernel, weight.device, weight.dtype).backend
        except kernels.UnsupportedError:
            return False
        install_hooks()
        lazy = LazyGradient(table.status, backend, weight.shape, weight.dtype, weight.device, False, [])
        weight.grad = present = RowGradient.of(lazy)
    if type(present) is not RowGradient or not (lazy := present.lazy).is_lazy():
        return False
    if lazy.penalty is None:
        lazy.penalty, lazy.sparse = Penalty(weight, table, slopes), False
    elif lazy.penalty.is_at(weight):
        lazy.penalty.slopes += slopes
    else:
        return False
    return True
