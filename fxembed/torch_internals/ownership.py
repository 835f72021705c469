"""Telling whether anything but the caller can reach a tensor, from its counts of references."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from . import skip_frames_of, without_torch_function

_SLACK = 2  # how much larger than a gradient the memory may be that it would keep alive


def references(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    """To each of them, from Python and below it, weak ones included; and whether any has attributes."""
    with without_torch_function():
        below = list(map(Tensor._use_count, tensors))  # type: ignore[attr-defined]
    weak = any(map(weakref.getweakrefcount, tensors))
    return list(map(sys.getrefcount, tensors)), below, weak, any(map(vars, tensors))


def _holders(gradient: Any) -> Any:
    if gradient is None:
        return None
    if type(gradient) is not Tensor or not torch._C._has_storage(gradient):
        return ()
    storage, base = gradient.untyped_storage(), gradient._base
    if (
        not storage.resizable() or storage.nbytes() > _SLACK * gradient.nbytes
    ):  # another's memory cannot be resized
        return ()
    counts = sys.getrefcount(gradient), gradient._use_count(), weakref.getweakrefcount(gradient)  # type: ignore[attr-defined]
    of_base = base is not None and (sys.getrefcount(base), base._use_count(), weakref.getweakrefcount(base))  # type: ignore[attr-defined]
    return counts, of_base, sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)


def with_ownership(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a `backward` of `ctx, owned, gradients`. It must be the outermost decorator.

    `owned`: nothing else can reach the gradients' memory. That is looked into only if `ctx.wants_to_own`.
    """

    def counting(ctx: Any, *gradients: Tensor | None) -> Any:
        counts = set(map(_holders, gradients)) - {None} if ctx.wants_to_own else None
        return backward(
            ctx, counts if ctx.wants_to_own is _Counting else counts and counts <= _unshared(), gradients
        )

    for function in (counting, _holders):
        skip_frames_of(function)
    return counting


class _Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seen: set[Any], tensor: Tensor) -> Tensor:
        ctx.seen, ctx.wants_to_own = seen, _Counting
        return tensor.clone()

    @staticmethod
    @with_ownership
    def backward(ctx: Any, counts: Any, gradients: Any) -> tuple[None, None]:
        ctx.seen |= counts
        return None, None


@functools.cache
def _unshared() -> set[Any]:
    """The counts of a fresh gradient, and of a view of one. Releases of torch and Python differ."""

    def probe() -> set[Any]:
        seen: set[Any] = set()
        for use in (lambda x: x, Tensor.flatten):
            leaf = torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)
            use(_Counting.apply(seen, leaf)).exp().sum().backward()
        return seen - {()}

    with ThreadPoolExecutor(1) as pool:  # a new thread is in none of the caller's modes
        return pool.submit(probe).result()
