"""Code to which Dynamo would give another meaning. In our calls it breaks the graph, and runs as written."""

import builtins
import contextlib
import dis
import itertools
import os
import types
from collections.abc import Callable
from pathlib import Path
from traceback import StackSummary
from typing import Any

import torch

from .dynamo import in_our_call
from .parallel import call_around

_NOT_FROM_TENSORS = {
    "AttributeError",
    "ImportError",
    "KeyError",
    "ModuleNotFoundError",
    "StopIteration",
    "TypeError",
}
_PLAIN_ARRAY_METHODS = {"item", "tolist", "astype", "reshape", "size", "ndim", "shape"}
_ARRANGING = {"array", "asarray", "tile", "repeat", "reshape", "stack", "concatenate", "expand_dims"}
_STATELESS_MODULES = {"torch", "math", "numpy"}
_OWN_PACKAGES = ("torch.", "fxembed.")
_OWN_FOLDERS = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"


def install() -> None:
    from torch._dynamo import variables
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable

    _break_if(
        variables.RandomVariable, "call_method", "it draws from Python's random generator", lambda *_: True
    )
    _break_if(
        variables.TensorVariable,
        "_method_register_hook",
        "a hook reads values that may change by backward",
        _hook_has_state,
    )
    _break_if(
        variables.AutogradFunctionVariable,
        "call_apply",
        "an autograd.Function's backward reads values that may change by then",
        _function_has_state,
    )
    _break_if(variables.NumpyVariable, "call_function", "it computes with NumPy", _numpy_takes_data)
    _break_if(variables.NumpyNdarrayVariable, "call_method", "it computes with NumPy", _array_computes)
    _break_if(
        OutputGraph, "create_proxy", "an `except` clause may catch a tensor operation's error", _may_be_caught
    )
    _break_if(WrapperUserFunctionVariable, "call_function", "it calls a cached function", _is_cached)


def break_graph(why: str) -> None:
    from torch._dynamo.exc import Unsupported

    error = Unsupported(why)
    # The report gives the last line of the stack, which should be the user's.
    error.real_stack = StackSummary.from_list(
        [f for f in error.real_stack if not f.filename.startswith(_OWN_FOLDERS)]
    )
    raise error


def _break_if(owner: type, name: str, why: str, test: Callable[..., bool]) -> None:
    def checked(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if in_our_call() and test(*args, **kwargs):
            break_graph(why)
        return method(*args, **kwargs)

    call_around(owner, name, checked)


def _hook_has_state(tensor: Any, tx: Any, name: str, hook: Any) -> bool:
    """Dynamo traces the hook of a computed tensor at once."""
    if tensor.source:
        return False
    is_function = hasattr(hook, "get_code") and not hasattr(hook, "obj")
    has_defaults = getattr(hook, "defaults", None) or getattr(getattr(hook, "fn", None), "__defaults__", None)
    return not is_function or bool(has_defaults) or _has_state(hook.get_code(), hook.get_globals())


def _function_has_state(function: Any, tx: Any, args: Any, kwargs: Any) -> bool:
    backward = function.fn_cls.backward
    if not torch.is_grad_enabled() or function.fn_cls.__module__.startswith(_OWN_PACKAGES):
        return False
    if not isinstance(backward, types.FunctionType) or _has_state(backward.__code__, backward.__globals__):
        return True
    plain = (torch.Tensor, int, float, str, tuple, type(None), torch.dtype, torch.device, torch.SymInt)
    return not all(issubclass(value.python_type(), plain) for value in (*args, *kwargs.values()))


def _has_state(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """Whether it may read anything but its arguments."""
    for name in _globals_of(code):
        value = namespace.get(name)
        is_library = (
            isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _STATELESS_MODULES
        )
        if not is_library and (name in namespace or not hasattr(builtins, name)):
            return True
    return bool(code.co_freevars)


def _globals_of(code: types.CodeType) -> set[str]:
    inner = (_globals_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}.union(*inner)


def _is_cached(function: Any, *_: Any) -> bool:
    """Dynamo would pass the cache by."""
    wrapper = function.wrapper_obj
    return hasattr(wrapper, "cache_info") and not f"{wrapper.__module__}.".startswith(
        (*_OWN_PACKAGES, "typing.")
    )


def _numpy_takes_data(function: Any, tx: Any, args: Any, kwargs: Any) -> bool:
    """Dynamo would use torch's operators, which differ in dtypes and in how they break ties."""
    given = () if getattr(function.value, "__name__", "") in _ARRANGING else (*args, *kwargs.values())
    return not all(value.is_python_constant() or value.is_symnode_like() for value in given)


def _array_computes(array: Any, tx: Any, name: str, *_: Any) -> bool:
    return not name.startswith("__") and name not in _PLAIN_ARRAY_METHODS


def _may_be_caught(graph: Any, kind: str, *_: Any, **__: Any) -> bool:
    """An error in a graph is raised where the graph is called, outside all of the `try` blocks in it."""
    tx = graph.current_tx if kind.startswith("call") else None
    while tx is not None:
        if _is_users(tx) and (
            _is_in_try(tx) or any(_may_swallow(tx, each) for each in tx.active_generic_context_managers)
        ):
            return True
        tx = tx.parent
    return False


def _may_swallow(tx: Any, manager: Any) -> bool:
    """Of a context manager that Dynamo has no model of."""
    kind = type(getattr(manager, "cm_obj", None))
    if issubclass(kind, contextlib._GeneratorContextManager):
        generator = tx.output.side_effects.store_attr_mutations.get(manager, {}).get("gen")
        inner = getattr(generator, "inline_tracer", None)
        return inner is not None and _is_users(inner) and _is_in_try(inner)
    if (code := getattr(getattr(kind, "__exit__", None), "__code__", None)) is None:
        return False
    steps = list(dis.get_instructions(code))
    returned = [
        b if b.opname == "RETURN_CONST" else a
        for a, b in itertools.pairwise(steps)
        if b.opname.startswith("RETURN_")
    ]
    return not kind.__module__.startswith(_OWN_PACKAGES) and any(
        "CONST" not in s.opname or s.argval for s in returned
    )


def _is_users(tx: Any) -> bool:
    return not tx.f_globals.get("__name__", "").startswith(_OWN_PACKAGES)


def _is_in_try(tx: Any) -> bool:
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        handler, entry = entry.target, entry.target.exn_tab_entry
        at = tx.indexof[handler] + 1
        while handler.opname == "PUSH_EXC_INFO":  # clause by clause
            steps = tx.instructions[at:]
            loads = list(itertools.takewhile(lambda s: s.opname.startswith(("LOAD_", "BUILD_")), steps))
            if not loads and steps[0].opname == "POP_TOP" and not _reraises(tx, at):  # a bare `except`
                return True
            if steps[len(loads)].opname != "CHECK_EXC_MATCH":
                break
            names = {step.argval for step in loads if step.opname.startswith("LOAD_")}
            if names - _NOT_FROM_TENSORS and not _reraises(tx, at + len(loads) + 2):
                return True
            at = tx.indexof[steps[len(loads) + 1].target]
    return False


def _reraises(tx: Any, start: int) -> bool:
    """Whether the clause that starts here always raises, and at least sometimes the error that it caught."""
    steps, seen, waiting = tx.instructions, set(), [start]
    found = False
    while waiting:
        if (at := waiting.pop()) in seen:
            continue
        seen.add(at)
        if (step := steps[at]).opname == "POP_EXCEPT":
            return False
        if step.opname == "RAISE_VARARGS":
            within = (
                s
                for s in steps[start:at]
                if s.positions and (s.positions.lineno or 0) >= step.positions.lineno
            )
            found |= not step.arg or next(within, step).argval == steps[start].argval
        waiting += [tx.indexof[step.target]] if step.target is not None else []
        waiting += (
            []
            if step.opname.startswith(("RAISE_", "RERAISE", "JUMP_")) and "_IF_" not in step.opname
            else [at + 1]
        )
    return found
