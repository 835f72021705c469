"""The hooks that autograd keeps for a parameter: on the tensor, and on its accumulator node."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import use_count

_our_own = [0]


class Hooks(enum.IntEnum):
    NONE = 0
    AFTER = 1  # only some that run once the gradient is in `.grad`
    BEFORE = 2  # some that are given the gradient and may replace it; or the tensor is computed


def hooks_on(tensor: Tensor) -> Hooks:
    """Those on the tensor itself."""
    if tensor._backward_hooks or not tensor.is_leaf:
        return Hooks.BEFORE
    return Hooks.AFTER if tensor._post_accumulate_grad_hooks else Hooks.NONE


def hooks_registered() -> int:
    """How many of any kind there have been in this process, but for those that this file registers."""
    return RemovableHandle.next_id - _our_own[0]


def hook_result(result: Tensor, hook: Callable[[Tensor], None]) -> None:
    """As `register_hook`, for a tensor that is no table, so that tables need not be searched for it."""
    result.register_hook(hook)
    _our_own[0] += 1


def hooks_on_accumulator(tensor: Tensor) -> Hooks:
    found = () if (node := _held_accumulator(tensor)) is None else _hooks_of_node(node)
    return Hooks.BEFORE if "register_prehook" in found else Hooks.AFTER if found else Hooks.NONE


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # as it answers for a leaf that `autograd.grad` was asked for
        return True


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
        for register, hooks in _hooks_of_node(old).items():
            getattr(new, register)(_in_turn(hooks))


def _hooks_of_node(node: Any) -> dict[str, dict[int, Callable[..., Any]]]:
    """By the method that registered them. Only a handle leads to the dict that holds them."""
    found = {}
    for register in ("register_prehook", "register_hook"):
        _our_own[0] += 1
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
    return _accumulator(tensor) if tensor.requires_grad and tensor.is_leaf and use_count(tensor) > 1 else None


def _accumulator(tensor: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad():
        touched = _Touch.apply(tensor)
        return touched.grad_fn.next_functions[0][0]
