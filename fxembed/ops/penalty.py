"""A function of a whole table under autograd: a regulariser's backward leaves the table a `Penalty`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kernels, torch_internals
from ..kernels.reference import regulariser_gradient
from ..optim.hooks import install_hooks
from ..tables import watch
from ..tables.gradient import RowGradient
from ..tables.lazy_gradient import LazyGradient, adding
from ..tables.penalty import Penalty
from ..tables.snapshot import WeightSnapshot
from ..tables.table import Table, table_of
from .delivery import hooks_of

Compute = Callable[[Tensor], Tensor]
Slopes = Callable[[float], list[float]]  # those of `Target`, from the function's value


def of_weight(
    weight: Tensor,
    compute: Compute,
    value: Callable[[], Tensor],
    snapshot: WeightSnapshot | None,
    slopes: Slopes | None = None,
) -> Tensor:
    """`value()`, with the gradient that `compute(weight)` would have.

    Given a `snapshot`, the weight may be written to before backward, since torch might have saved only
    something computed from it.
    """
    return _OfWeight.apply(weight, compute, value, snapshot, slopes)


class _OfWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, compute: Compute, value: Any, snapshot: Any, slopes: Any) -> Tensor:
        result = value()
        ctx.save_for_backward(weight)
        ctx.set_materialize_grads(False)
        ctx.compute, ctx.slopes, ctx.value = compute, slopes, slopes and result.clone()
        ctx.before = snapshot and (snapshot, weight, torch_internals.version(weight))
        return result

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch_internals.without_torch_function():
            return None if gradient is None else _gradient(ctx, gradient), None, None, None, None


def _gradient(ctx: Any, gradient: Tensor) -> Tensor | None:
    before, create_graph = ctx.before, torch.is_grad_enabled()
    if not torch_internals.backward_keeps_the_graph():
        ctx.before = None
    if before and torch_internals.version(before[1]) != before[2] and not create_graph:
        weight = before[0].values.detach().requires_grad_()
    else:
        (weight,) = ctx.saved_tensors
    if (table := table_of(weight)) is not None and type(weight) in watch.WATCHED:
        watch.after_backward(weight, table.status)
    plain = torch_internals.backward_fills_every_grad() and torch_internals.has_memory(gradient)
    lazily = table and ctx.slopes and plain and not create_graph and not hooks_of(weight, table.status)
    if table and lazily and math.isfinite(value := float(ctx.value)):
        slopes = gradient.float() * torch.tensor(ctx.slopes(value), device=weight.device)
        with adding:
            if _add_penalty(weight, table, slopes.float()):
                return None
        return regulariser_gradient(weight.detach().float(), slopes.tolist()).to(weight.dtype)
    with torch.enable_grad():
        result = ctx.compute(alias := weight.view_as(weight))
    return torch.autograd.grad(result, alias, gradient, create_graph=create_graph)[0]


def _add_penalty(weight: Tensor, table: Table, slopes: Tensor) -> bool:
    """Returns whether its `.grad` could take it."""
    if not weight.requires_grad:
        return True
    if (present := weight.grad) is None:
        if getattr(weight, "grad_dtype", None) not in (None, weight.dtype):
            return False
        if (backend := kernels.backend_or_none(table.kernel, weight)) is None:
            return False
        install_hooks()
        lazy = LazyGradient(table.status, backend, weight.shape, weight.dtype, weight.device, False, [])
        weight.grad = present = RowGradient.of(lazy)
    if type(present) is not RowGradient or not (lazy := present.lazy).is_lazy() or not lazy.fits(weight):
        return False
    if lazy.penalty is None:
        lazy.penalty, lazy.sparse = Penalty(weight, table, slopes), False
    elif lazy.penalty.is_at(weight):
        lazy.penalty.slopes += slopes
    else:
        return False
    return True
