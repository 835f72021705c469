"""What autograd is to do with a parameter's gradient, besides adding it to `.grad`."""

import enum
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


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
    """How many of any kind there have been in this process, but for the probes below."""
    return RemovableHandle.next_id - _probes[0]


def hooks_on_accumulator(node: Any) -> Hooks:
    """A node shows its hooks only to whoever adds another."""
    if node is not None:
        for kind, register in ((Hooks.BEFORE, node.register_prehook), (Hooks.AFTER, node.register_hook)):
            _probes[0] += 1
            with register(_do_nothing) as handle:
                if len(handle.hooks_dict_ref()) > 1:
                    return kind
    return Hooks.NONE


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # as it answers for a leaf that `autograd.grad` was asked for
        return True


def _do_nothing(*_: Any) -> None:
    pass


_probes = [0]
