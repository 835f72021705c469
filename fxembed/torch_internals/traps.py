"""Keeping a tensor's values out of everyone's reach until their owner has had a turn.

A trapped tensor is the same object, with the same autograd node and hooks. But it has no memory, so nothing
can read it unnoticed, and it has dispatch keys that torch leaves unused, whose fallback sees every operator.
Its class sees the few methods that are no operators. The first use materializes it, and it is plain again.
"""

import functools
import gc
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from . import PLAIN_TYPES, no_torch_function, outside_dynamo, tree_leaves
from .parallel import call_around

# The first comes before autograd, which so never sees a trapped tensor. But torch turns it off within a
# `__torch_dispatch__`, where the second is left.
_KEY_NAMES = "TESTING_ONLY_GenericWrapper", "CustomRNGKeyId"
_PARSED: list[Any] = [torch._C._parse_dispatch_key(name) for name in _KEY_NAMES]
_KEYS = functools.reduce(operator.or_, map(torch._C.DispatchKeySet, _PARSED))
_METHODS = (
    "data_ptr const_data_ptr untyped_storage numpy tolist apply_ map_ map2_ __dlpack__ __reduce_ex__ "
    "__deepcopy__ __repr__ as_subclass new"
)
_TORCHSCRIPT = {  # these read tensors that they are not given, or would record the catching up
    torch._C: "_create_function_from_trace _create_function_from_trace_with_dict _create_graph_by_tracing",
    torch._C.ScriptModule: "save save_to_buffer _save_for_mobile _save_to_buffer_for_mobile __deepcopy__ "
    "_create_method_from_trace _create_method_from_trace_with_dict",
}
_DATA: Any = Tensor.data
_storage = Tensor.untyped_storage

lock = threading.RLock()  # held while a trap is set or removed
TRAPPED: dict[type, type] = {}  # each class that a trapped tensor may have, and the one that it stands for
_classes: dict[type, type] = {}
all_objects: Callable[[], Iterable[Any]] = gc.get_objects  # `optim.lagging` sets one that sees frozen ones


@dataclass(eq=False)
class Trap:
    values: Tensor
    owner: Any  # its `before_use()` is called, perhaps once for each of its tensors


def trapped_class(kind: Any) -> type:
    if kind not in _classes:
        methods: dict[str, Any] = {
            name: _materializing(name) for name in _METHODS.split() if hasattr(kind, name)
        }
        methods["data"] = property(
            lambda t: materialize(t).data, lambda t, new: setattr(materialize(t), "data", new)
        )
        methods["detach"], methods["__module__"] = _detach, __name__
        methods["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)  # so copies are plain
        if kind is Tensor:
            methods["__torch_function__"] = no_torch_function
        _classes[kind] = made = type(kind)(kind.__name__, (kind,), methods)
        TRAPPED[made] = kind
        PLAIN_TYPES.add(made)
    return _classes[kind]


def _materializing(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(materialize(tensor), name)(*args, **kwargs)


def _detach(tensor: Tensor) -> Tensor:
    """`nn.Parameter(tensor)` has seen the other class, and insists that this gives the tensor's own."""
    kind, alias = type(materialize(tensor)), tensor.detach()
    if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ and kind is not Tensor:
        (alias := nn.Parameter(alias, False)).__class__ = kind
    return alias


TrappedTensor, TrappedParameter = trapped_class(Tensor), trapped_class(nn.Parameter)


class _NoMemory(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


def prepare() -> None:
    """It goes through all of torch's operators, so call it once for many traps."""
    _catch_other_readers()
    _catch_operators()


def set_trap(tensor: Tensor, owner: Any) -> Tensor:
    """Returns its values, which only the owner can now reach. Call `prepare` and `is_unshared` first."""
    with lock, torch.inference_mode(False), torch._C.DisableTorchFunction():
        values = _DATA.__get__(tensor)
        blank = Tensor._make_wrapper_subclass(
            _NoMemory, tensor.shape, dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_KEYS
        )
        torch._C._set_throw_on_mutable_data_ptr(blank)
        vars(_storage(blank))["trap"] = Trap(values, owner)
        tensor.__class__ = trapped_class(type(tensor))  # first, so that other threads wait for the lock
        with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C._DisableTorchDispatch():
            _DATA.__set__(tensor, blank)
    return values


def trap_of(tensor: Any) -> Trap | None:
    return _trap_in(tensor) if type(tensor) in TRAPPED else None


def _trap_in(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return vars(_storage(tensor)).get("trap")


def raw_tensor(tensor: Tensor) -> Tensor:
    """Its values as they are, with no turn for the owner."""
    return trap.values if type(tensor) in TRAPPED and (trap := _trap_in(tensor)) else tensor


def materialize(tensor: Any) -> Any:
    """Returns it."""
    return _materialize(tensor) if type(tensor) in TRAPPED else tensor


@outside_dynamo
def _materialize(tensor: Tensor) -> Tensor:
    with lock, _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        if (trap := _trap_in(tensor)) is not None:
            with torch._C._ExcludeDispatchKeyGuard(_KEYS):
                trap.owner.before_use()
                _DATA.__set__(tensor, trap.values)
        tensor.__class__ = TRAPPED.get(type(tensor), type(tensor))
    return tensor


def _materialize_all() -> None:
    for each in all_objects():
        materialize(each)


@outside_dynamo
def _run(function: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for leaf in tree_leaves((args, kwargs)):
            if _has_the_keys(leaf) and _has_the_keys(
                _materialize(leaf)
            ):  # it wraps one, as in `functionalize`
                _materialize_all()
                stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_KEYS))
        with torch._C.DisableTorchFunction():  # which has had its turn
            return function(*args, **kwargs)


def _has_the_keys(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (torch._C._dispatch_keys(leaf) & _KEYS) == _KEYS


def _run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    space, packet, overload = (*name.replace("::", ".").split("."), "default")[:3]
    return _run(getattr(getattr(getattr(torch.ops, space), packet), overload), *args, **kwargs)


@functools.cache
def _library(namespace: str) -> Any:
    return torch._C._dispatch_library("IMPL", namespace, "")


_caught: set[str] = set()


def _catch_operators() -> None:
    """One by one, since torch cannot call a fallback under a mode, or beside a tensor subclass."""
    for name in set(torch._C._dispatch_get_all_op_names()) - _caught:
        _caught.add(name)
        # For these, a kernel under the second key would break sparse and quantized tensors.
        decomposes = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        for key in _PARSED[: 1 if decomposes else 2]:
            _library(name.split("::")[0]).impl(name, key, functools.partial(_run_by_name, name), False)


@functools.cache
def _catch_other_readers() -> Any:
    # It makes an alias, and refuses one that has been through Python.
    make = Tensor._make_subclass
    Tensor._make_subclass = staticmethod(  # type: ignore[method-assign]
        lambda cls, data, *args, **kwargs: make(cls, materialize(data), *args, **kwargs)
    )

    def after_materializing(original: Any, *args: Any, **kwargs: Any) -> Any:
        _materialize_all()
        return original(*args, **kwargs)

    for owner, names in _TORCHSCRIPT.items():
        for name in filter(functools.partial(hasattr, owner), names.split()):
            call_around(owner, name, after_materializing)
    library = torch.library.Library("_", "IMPL")
    for key in _KEY_NAMES:  # for operators that are defined later
        library.fallback(_run, key)
    return library


def _holders(tensor: Tensor) -> tuple[int, int]:
    storage = _storage(tensor)
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _alone() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def mark_private(tensor: Tensor) -> Tensor:
    """Its memory is not torch's, yet nothing else reaches it. Returns it."""
    vars(_storage(tensor))["is_private"] = True
    return tensor


def is_unshared(tensor: Tensor) -> bool:
    """Whether no other tensor, array or process can reach its memory."""
    with torch._C.DisableTorchFunction():
        if type(tensor) not in PLAIN_TYPES or _holders(tensor) != _alone():
            return False
        if "is_private" in vars(_storage(tensor)):
            return True
        if not tensor.is_cpu or _storage(tensor).resizable():
            return not (tensor.is_cpu and tensor.is_shared())
        try:  # memory from `torch.load`, or that NumPy has once seen, is torch's own all the same
            _DATA.__get__(tensor)._lazy_clone()
        except RuntimeError:
            return False
        tensor.data_ptr()  # which ends the copy on write
        return True


def _by_an_alias(export: Any) -> Any:
    """A capsule holds the very tensor that it is given, which `is_unshared` would not notice."""
    return lambda tensor, *args, **kwargs: export(
        tensor.detach() if type(tensor) in PLAIN_TYPES else tensor, *args, **kwargs
    )


torch._C._to_dlpack_versioned = _by_an_alias(torch._C._to_dlpack_versioned)
torch._C._to_dlpack = torch.to_dlpack = torch.utils.dlpack.to_dlpack = _by_an_alias(torch._C._to_dlpack)
