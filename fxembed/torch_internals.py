"""The private parts of torch that fxembed leans on, kept together because they may move."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

without_torch_function = torch._C.DisableTorchFunctionSubclass


def add_one_to_each(counters: list[Tensor]) -> None:
    if all(counter.is_cpu for counter in counters):
        # Given a number, torch would wrap it in a new tensor for each of them.
        torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1)
    else:
        torch._foreach_add_(counters, 1)


def wrapper(cls: type[Any], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def backward_fills_every_grad() -> bool:
    """Whether the running backward pass is a plain one, with no `inputs=` and not `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def under_another_tracer() -> bool:
    """Whether export, TorchScript, fx, a functorch transform or forward-mode AD is watching."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def run_first_after_step(optimizer: torch.optim.Optimizer, hook: Callable[..., None]) -> None:
    hooks: Any = optimizer._optimizer_step_post_hooks
    if next(iter(hooks.values()), None) is not hook:
        hooks.move_to_end(optimizer.register_step_post_hook(hook).id, last=False)


def profiled(name: str) -> AbstractContextManager[Any]:
    """As `torch.profiler.record_function`, at a twentieth of the cost."""
    return torch._C._profiler._RecordFunctionFast(name)


def storage_of(fake: Tensor) -> int:
    """A number that a fake tensor shares with its views alone."""
    if fake.is_nested:
        fake = fake._values  # type: ignore[assignment]
    return fake.untyped_storage()._cdata if fake.layout == torch.strided else id(fake)


def was_written(fake: Tensor) -> bool:
    """Whether tracing saw a write to this fake tensor or a view of it."""
    return not fake.is_inference() and fake._version > 0


@functools.cache
def is_random(operator_name: str) -> bool:
    packet = getattr(torch.ops.aten, operator_name)
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, name).tags for name in packet.overloads())
