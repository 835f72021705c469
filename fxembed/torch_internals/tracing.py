"""Changes to how Dynamo traces, which hold in our calls alone."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import eager_types, global_hooks, graph_breaks, recompiling
from .dynamo import running
from .parallel import call_around


@functools.cache
def install(passes_through: Callable[[nn.Module], bool]) -> None:
    _trace_tables_directly(passes_through)
    _note_traced_code()
    _fold_numpy_constants()
    _fold_numpy_scalars()
    graph_breaks.install()
    eager_types.install()
    recompiling.install()


def _trace_tables_directly(passes_through: Callable[[nn.Module], bool]) -> None:
    """In our calls, trace torch's `forward` for a table whose own would only pass the call on to that.

    The way round, through `_call_impl` and that `forward`, is a third of a table's tracing and of its guards.
    """
    from torch._dynamo.variables.functions import UserFunctionVariable
    from torch._dynamo.variables.nn_module import (
        UnspecializedNNModuleVariable,
        guard_to_detect_forward_monkeypatching,
        record_nn_module_stack,
    )

    def call_directly(call_function: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        module = self.value
        if not (
            running()
            and self.source
            and not any(global_hooks())
            and type(module) in (nn.Embedding, nn.EmbeddingBag)
            and passes_through(module)
            and type(module).__call__ is nn.Module._wrapped_call_impl
            and vars(module).get("_compiled_call_impl") is None
            and not tx.output.side_effects.has_pending_mutation(self)
        ):
            return call_function(self, tx, args, kwargs)
        guard_to_detect_forward_monkeypatching(self.source, module)
        with record_nn_module_stack(str(id(module)), self.get_nn_module_stack_source(), tx, module):
            function = UserFunctionVariable(_call_table)  # type: ignore[arg-type]
            return function.call_function(tx, [self, *args], kwargs)

    call_around(UnspecializedNNModuleVariable, "call_function", call_directly)


def _call_table(table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traced for each table, so it calls no helper. It names the classes, whose guards all share."""
    if table._forward_hooks or table._forward_pre_hooks or table._backward_hooks or table._backward_pre_hooks:
        return nn.Module._call_impl(table, *args, **kwargs)
    return (nn.Embedding if type(table) is nn.Embedding else nn.EmbeddingBag).forward(table, *args, **kwargs)


def _note_traced_code() -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import LazyVariableTracker

    def note_and_inline(inline: Any, self: Any, function: Any, args: Any, *more: Any, **options: Any) -> Any:
        if captured := running():
            first: Any = args[0] if args else None
            if issubclass(type(first), LazyVariableTracker):  # a look inside would add a guard
                first = first.unwrap()
            owner = vars(first).get("value") if first is not None else None
            captured.traced.add(vars(function).get("fn"), owner)
        return inline(self, function, args, *more, **options)

    call_around(InstructionTranslatorBase, "inline_user_function_return", note_and_inline)


def _fold_numpy_constants() -> None:
    """In our calls, let `x[:, bounds[0] : bounds[1]]` be traced where `bounds` is an array of constants.

    Dynamo would break the graph there. `capture_scalar_outputs` also mends that, but it guesses at
    shapes, and wrongly where a slice has one column.
    """
    from torch._dynamo.variables import ConstantVariable, NumpyNdarrayVariable
    from torch._subclasses import FakeTensorMode

    def call_or_fold(call_method: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        constant = getattr(self.proxy.node.meta.get("example_value"), "constant", None)
        if running() and name == "item" and not args and constant is not None and constant.numel() == 1:
            return ConstantVariable.create(constant.item())
        return call_method(self, tx, name, args, kwargs)

    def may_be_small_constant(may_be_constant: Any, self: Any, tensor: Tensor) -> bool:
        if running() and type(tensor) is Tensor and tensor.is_cpu and tensor.dtype == torch.int64:
            return tensor.layout == torch.strided and tensor.numel() <= 8
        return may_be_constant(self, tensor)

    call_around(NumpyNdarrayVariable, "call_method", call_or_fold)
    call_around(FakeTensorMode, "may_turn_const", may_be_small_constant)


def _fold_numpy_scalars() -> None:
    """Dynamo would make an array of `np.sqrt(self.width)`."""
    from torch._dynamo.variables import ConstantVariable, NumpyVariable

    def call_or_fold(call: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (
            running()
            and isinstance(self.value, np.ufunc)
            and not kwargs
            and all(a.is_python_constant() for a in args)
        ):
            result = self.value(*(value.as_python_constant() for value in args))
            if type(result) is np.float64 and tx.next_instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                return ConstantVariable.create(float(result))
        return call(self, tx, args, kwargs)

    call_around(NumpyVariable, "call_function", call_or_fold)
