"""The hooks that autograd keeps below a leaf tensor, where a swap of its contents leaves them behind."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import holders


@contextmanager
def keeping_hooks(tensor: Tensor) -> Iterator[None]:
    """Those on the tensor and on its accumulator node go on running, and their handles still remove them."""
    old = _held_accumulator(tensor)
    yield
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
    if old is not None:
        new = old.metadata["successor"] = _accumulator(tensor)  # a node lasts only while it is held
        for register, hooks in _hooks_on(old).items():
            getattr(new, register)(_in_turn(hooks))


def has_accumulator_hooks(tensor: Tensor) -> bool:
    return (node := _held_accumulator(tensor)) is not None and bool(_hooks_on(node))


def _hooks_on(node: Any) -> dict[str, dict[int, Callable[..., Any]]]:
    """By the method that registered them. Only a handle leads to the dict that holds them."""
    found = {}
    for register in ("register_prehook", "register_hook"):
        with getattr(node, register)(lambda *_: None) as handle:
            found[register] = handle.hooks_dict_ref()
    return {register: hooks for register, hooks in found.items() if hooks}


def _in_turn(hooks: dict[int, Callable[..., Any]]) -> Callable[..., Any]:
    def run(gradients: Any, *rest: Any) -> Any:
        for hook in list(hooks.values()):
            if (result := hook(gradients, *rest)) is not None:
                gradients = result
        return gradients

    return run


class _Touch(torch.autograd.Function):
    """Unlike a view, it asks nothing of a tensor subclass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty(0)


def _held_accumulator(tensor: Tensor) -> Any:
    """None if there can be none, since nothing below Python holds the tensor."""
    return _accumulator(tensor) if tensor.requires_grad and tensor.is_leaf and holders(tensor) > 1 else None


def _accumulator(tensor: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        touched = _Touch.apply(tensor)
        return touched.grad_fn.next_functions[0][0]
