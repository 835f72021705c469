"""Dynamo and trapped tensors: it traces plain ones, and our graphs take either kind.

Another's compiled code may read an input's memory with no operator and no guard, so such inputs are marked.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import TensorWeakRef

from . import PLAIN_TYPES, dynamo
from .parallel import call_around
from .traps import TRAPPED, materialize


@functools.cache
def install(is_table: Callable[[Tensor], object]) -> None:
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._guards import Guard

    def spring_and_wrap(wrap: Any, self: Any, value: Any) -> Any:
        for name in value.__tensor_flatten__()[0] if type(value) in dynamo.EAGER_TYPES else ():
            materialize(getattr(value, name))
        return wrap(self, materialize(value))

    def match_either(create: Any, guard: Any, builder: Any) -> Any:
        if guard.inner_create_fn() is not GuardBuilder.TENSOR_MATCH:
            return create(guard, builder)
        value = getattr(guard.create_fn, "keywords", {}).get("value")
        tensor = value() if isinstance(value, TensorWeakRef) else value
        tensor = builder.get(guard) if tensor is None else tensor
        is_part = type(tensor) is Tensor and guard.name.endswith(".local")  # of a `TableWeight`
        is_parameter = type(tensor) in PLAIN_TYPES and isinstance(tensor, nn.Parameter)
        if (is_part or is_parameter) and tensor.dim() == 2 and tensor.layout == torch.strided:
            if not dynamo.is_our_compilation():
                vars(tensor.untyped_storage())["is_compiled_elsewhere"] = True
            elif is_part or is_table(tensor):
                text = [f"{guard.name} has the same sizes, dtype, device and requires_grad"]
                return builder.get_guard_manager(guard).add_lambda_guard(
                    _alike(tensor), text, guard.user_stack
                )
        return create(guard, builder)

    call_around(VariableBuilder, "__call__", spring_and_wrap)
    call_around(Guard, "create", match_either)


def is_compiled_elsewhere(tensor: Tensor) -> bool:
    return "is_compiled_elsewhere" in vars(tensor.untyped_storage())


def _alike(like: Tensor) -> Callable[[Any], bool]:
    kinds = {type(like), *(kind for kind, plain in TRAPPED.items() if plain is type(like))}
    facts = like.shape, like.stride(), like.dtype, like.device, like.requires_grad, like.is_neg()

    def test(t: Any) -> bool:
        is_dense = type(t) in kinds and t.layout is torch.strided
        return is_dense and (t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) == facts

    return test
