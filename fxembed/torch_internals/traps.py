"""Keeping a tensor's values out of everyone's reach until their owner has had a turn.

A trapped tensor is the same object, with the same autograd node and hooks. But it has no memory, so nothing
can read it unnoticed, and it has dispatch keys that torch leaves unused, whose fallback sees every operator.
Its class sees the few methods that are no operators. The first use springs the trap, and it is plain again.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.dlpack
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from . import PLAIN_TYPES, no_torch_function, outside_dynamo, tree_leaves

# The first comes before autograd, which so never sees a trapped tensor. But torch turns it off within a
# `__torch_dispatch__`, where the second is left.
_KEY_NAMES = "TESTING_ONLY_GenericWrapper", "CustomRNGKeyId"
_PARSED: list[Any] = [torch._C._parse_dispatch_key(name) for name in _KEY_NAMES]
_KEYS = functools.reduce(operator.or_, map(torch._C.DispatchKeySet, _PARSED))
_METHODS = (
    "data_ptr const_data_ptr untyped_storage numpy tolist apply_ map_ map2_ __dlpack__ __reduce_ex__ "
    "__deepcopy__ __repr__ as_subclass"
)
_DATA: Any = Tensor.data
_storage = Tensor.untyped_storage

lock = threading.RLock()  # held while a trap is set or sprung
TRAPPED: dict[type, type] = {}  # each class that a trapped tensor may have, and the one that it stands for
_classes: dict[type, type] = {}


class Trap(NamedTuple):
    values: Tensor
    owner: Any  # its `before_use()` is called, perhaps once for each of its tensors


def trapped_class(kind: Any) -> type:
    if kind not in _classes:
        methods: dict[str, Any] = {name: _springing(name) for name in _METHODS.split() if hasattr(kind, name)}
        methods["data"] = property(lambda t: spring(t).data, lambda t, new: setattr(spring(t), "data", new))
        methods["detach"], methods["__module__"] = _detach, __name__
        methods["__new__"] = lambda _, *args, **kwargs: kind(*args, **kwargs)  # so copies are plain
        if kind is Tensor:
            methods["__torch_function__"] = no_torch_function
        _classes[kind] = made = type(kind)(kind.__name__, (kind,), methods)
        TRAPPED[made] = kind
        PLAIN_TYPES.add(made)
    return _classes[kind]


def _springing(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(spring(tensor), name)(*args, **kwargs)


def _detach(tensor: Tensor) -> Tensor:
    """`nn.Parameter(tensor)` has seen the other class, and insists that this gives the tensor's own."""
    kind, alias = type(spring(tensor)), tensor.detach()
    if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ and kind is not Tensor:
        (alias := nn.Parameter(alias, False)).__class__ = kind
    return alias


TrappedTensor, TrappedParameter = trapped_class(Tensor), trapped_class(nn.Parameter)


class _NoMemory(Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


def set_trap(tensor: Tensor, owner: Any) -> Tensor:
    """Returns its values, which from now on only the owner can reach. See `is_unshared` first."""
    _catch_operators()
    with lock, torch.inference_mode(False), torch._C.DisableTorchFunction():
        values = _DATA.__get__(tensor)
        blank = Tensor._make_wrapper_subclass(
            _NoMemory, tensor.shape, dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_KEYS
        )
        torch._C._set_throw_on_mutable_data_ptr(blank)
        vars(_storage(blank))["trap"] = Trap(values, owner)
        with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C._DisableTorchDispatch():
            _DATA.__set__(tensor, blank)
        tensor.__class__ = trapped_class(type(tensor))
    return values


def trap_of(tensor: Any) -> Trap | None:
    return _trap_in(tensor) if type(tensor) in TRAPPED else None


def _trap_in(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return vars(_storage(tensor)).get("trap")


def behind(tensor: Tensor) -> Tensor:
    """Its values as they are, with no turn for the owner."""
    return trap.values if type(tensor) in TRAPPED and (trap := _trap_in(tensor)) else tensor


def spring(tensor: Any) -> Any:
    """Returns it."""
    return _spring(tensor) if type(tensor) in TRAPPED else tensor


@outside_dynamo
def _spring(tensor: Tensor) -> Tensor:
    with lock, _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        if (trap := _trap_in(tensor)) is not None:
            with torch._C._ExcludeDispatchKeyGuard(_KEYS):
                trap.owner.before_use()
                _DATA.__set__(tensor, trap.values)
        tensor.__class__ = TRAPPED.get(type(tensor), type(tensor))
    return tensor


@functools.cache
def _catch_operators() -> Any:
    @outside_dynamo
    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and (torch._C._dispatch_keys(leaf) & _KEYS) == _KEYS:
                _spring(leaf)
        with torch._C.DisableTorchFunction():  # which has had its turn
            return function(*args, **kwargs)

    # It makes an alias, and refuses one that has been through Python.
    make = Tensor._make_subclass
    Tensor._make_subclass = staticmethod(  # type: ignore[method-assign]
        lambda cls, data, *args, **kwargs: make(cls, spring(data), *args, **kwargs)
    )
    library, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for key in _KEY_NAMES:
        library.fallback(run, key)
    # Under the second key, torch's own composite kernels come before a fallback, and this one reads memory.
    aten.impl("copy_", functools.partial(run, torch.ops.aten.copy_.default), _KEY_NAMES[1])
    return library, aten


def _holders(tensor: Tensor) -> tuple[int, int]:
    storage = _storage(tensor)
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


@functools.cache
def _alone() -> tuple[int, int]:
    return _holders(torch.empty(1, device="cpu"))


def is_unshared(tensor: Tensor) -> bool:
    """Whether no other tensor, array or process can reach its memory."""
    with torch._C.DisableTorchFunction():
        if type(tensor) not in PLAIN_TYPES or _holders(tensor) != _alone():
            return False
        if not tensor.is_cpu or _storage(tensor).resizable():
            return not (tensor.is_cpu and tensor.is_shared())
        try:  # memory from `torch.load`, or that NumPy has once seen, is torch's own all the same
            _DATA.__get__(tensor)._lazy_clone()
        except RuntimeError:
            return False
        tensor.data_ptr()  # which ends the copy on write
        return True


def _to_dlpack(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    return torch._C._to_dlpack(spring(tensor), *args, **kwargs)


torch.to_dlpack = torch.utils.dlpack.to_dlpack = _to_dlpack  # type: ignore[assignment]
