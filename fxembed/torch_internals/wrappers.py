"""Instances of a tensor subclass that have no memory, kept from the C++ code that expects some."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import without_torch_function

_make = Tensor._make_wrapper_subclass
_hide_address = torch._C._set_throw_on_mutable_data_ptr


def wrapper(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """`kind` needs a method `values_for(use)`, which gives a real tensor or raises."""
    _guard_data_assignment()
    tensor = _make(kind, shape, None, None, None, dtype, torch.strided, device)  # quicker by position
    _hide_address(tensor)  # `to_dlpack` and extensions then raise, where they would crash
    return tensor


@functools.cache
def _guard_data_assignment() -> Any:
    """`x.data = y` takes y's memory and asks nothing of y's class. It only calls this operator first."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def give_memory(target: Tensor, source: Any) -> bool:
        if (
            source is not target
            and type(source).__module__.startswith("fxembed.")
            and hasattr(source, "values_for")
        ):
            real = source.values_for("`.data =`")
            with without_torch_function():
                Tensor.data.__set__(source, real)  # type: ignore[attr-defined]
        return operator.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, give_memory, "PythonTLSSnapshot")
    return library
