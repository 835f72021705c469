"""Finding all that a model holds, and putting each such value back as it was."""

import copy
import dis
import functools
import io
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import torch_internals
from ..tables.store import StoreState
from ..tables.weight import local_of
from ..utils.traverse import slots_of, walk

_DEPTH = 12  # of containers and objects inside one another
_LONGEST = 10_000  # a longer container is put back, but is not searched
# The packages whose objects serve the whole process, or are more than their attributes.
_SHARED = {"asyncio", "builtins", "concurrent", "logging", "multiprocessing", "queue", "threading", "torch"}
_COPYABLE_ITERATORS = {type(iter([])), type(iter(())), type(iter(range(0))), itertools.count}
_UNSET = object()


def contents(model: nn.Module, arguments: Any = (), depth: int = _DEPTH) -> list[Any]:
    """The tensors, containers and objects that the model and the arguments hold."""
    roots = [*model.modules(), *arguments]
    everything = walk(roots, lambda value: enumerate(value if value is roots else _parts(value)), depth)
    return list({id(value): value for _, value in everything}.values())


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        return (value.values() if isinstance(value, dict) else value) if len(value) <= _LONGEST else ()
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), *_global_data(value).values()] if _is_users(value) else ()
    if isinstance(value, CellType):
        return _cell_contents(value).values()
    if isinstance(value, type):
        return _class_attributes(value).values() if _is_users(value) else ()
    if isinstance(value, Tensor):
        return [vars(value)] if type(value) in torch_internals.PLAIN_TYPES else ()
    if not _is_models(value):
        return ()
    slots = [getattr(value, name, None) for name in slots_of(type(value))]
    classes = type(value).__mro__ if isinstance(value, nn.Module) else ()
    return [vars(value) if type(value).__dictoffset__ else None, *slots, *classes]


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in {*_SHARED, "fxembed"}


def _is_models(value: Any) -> bool:
    """Whether an object's attributes count as the model's state."""
    if isinstance(value, nn.Module | Optimizer | LRScheduler | GradScaler):
        return not isinstance(value, StoreState)
    is_batch = type(value).__module__.startswith("fxembed.") and hasattr(value, "keys")
    return is_batch or (_is_users(type(value)) and not isinstance(value, io.IOBase | ModuleType))


def _class_attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _cell_contents(cell: CellType) -> dict[str, Any]:
    with suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def _global_data(function: FunctionType) -> dict[str, Any]:
    """The global variables that it names, but for code: through that, all of the process is reached."""
    named = {name: function.__globals__.get(name, _UNSET) for name in _global_names(function.__code__)}
    return {
        n: v for n, v in named.items() if v is not _UNSET and (isinstance(v, nn.Module) or not callable(v))
    }


@functools.lru_cache(4096)
def _global_names(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def keep(value: Any) -> Callable[[], object] | None:
    """A function that makes the value what it is now."""
    if isinstance(value, Tensor):
        return _keep_tensor(local_of(value))
    if isinstance(value, StoreState):  # a dry run can change only its mode
        return functools.partial(value.train, value.training)
    if isinstance(value, dict | list | set | deque | bytearray):
        return keep_container(value)
    if isinstance(value, torch.Generator | np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if type(value) is np.ndarray and value.flags.writeable:
        return functools.partial(np.copyto, value, value.copy())
    if isinstance(value, type):
        return _keep_attributes(value, _class_attributes) if _is_users(value) else None
    if isinstance(value, FunctionType) and _is_users(value):
        return functools.partial(value.__globals__.update, _global_data(value))
    if isinstance(value, CellType):
        return _keep_attributes(value, _cell_contents)
    if slots_of(type(value)) and _is_models(value):
        return _keep_attributes(value, _slots)
    return None


def _keep_tensor(tensor: Tensor) -> Callable[[], None] | None:
    is_read_only = tensor.is_inference() and not torch.is_inference_mode_enabled()
    if not torch_internals.is_plain(tensor) or tensor.is_nested or tensor.is_meta or is_read_only:
        return None
    data, values = tensor.data, tensor.detach().to("cpu", copy=True)
    version = None if tensor.is_inference() else torch_internals.version(tensor)

    def put_back() -> None:
        if tensor.layout != torch.strided:
            if version is not None and torch_internals.version(tensor) != version:
                tensor.data = values.to(tensor.device)
        else:
            if _memory(tensor) != _memory(data):
                tensor.data = data
            if not torch.equal(data.cpu(), values) and 0 not in data.stride():
                data.copy_(values)
        if version is not None:  # a graph may have saved it for a backward pass that is yet to come
            torch_internals.set_version(tensor, version)

    return put_back


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return torch_internals.address_to_read(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _slots(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}


def _keep_attributes(owner: Any, read: Callable[[Any], dict[str, Any]]) -> Callable[[], None]:
    before = read(owner)

    def put_back() -> None:
        now = read(owner)
        for name in now.keys() - before.keys():
            delattr(owner, name)
        for name, value in before.items():
            if now.get(name, _UNSET) is not value:
                setattr(owner, name, value)

    return put_back


def keep_container(container: Any) -> Callable[[], None]:
    before = _items(container)

    def put_back() -> None:
        now = _items(container)
        if len(now) == len(before) and all(map(operator.is_, now, before)):
            return
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(before, before[len(before) // 2 :]):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)

    return put_back


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Resumed(itertools.chain):
    """An iterator that cannot be rewound, after the items that a dry run took from it."""


class _Recorded:
    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self.taken = source, list[Any]()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self.taken.append(next(self.source))
        return self.taken[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("source"), name)


@contextmanager
def iterators_rewound(values: list[Any]) -> Iterator[None]:
    """Those in the dicts and lists among the values will give again what they give meanwhile."""
    places: dict[int, list[tuple[Any, Any]]] = {}
    for holder in values:
        if isinstance(holder, dict | list) and len(holder) <= _LONGEST:
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(value, Iterator) and _is_opaque(value):
                    places.setdefault(id(value), []).append((holder, key))

    def place(where: list[tuple[Any, Any]], value: Any) -> None:
        for holder, key in where:
            holder[key] = value

    def take_back(where: list[tuple[Any, Any]], source: Any, lent: Any) -> None:
        place(where, Resumed(lent.taken, source) if type(lent) is _Recorded and lent.taken else source)

    with ExitStack() as stack:
        for where in places.values():
            source = operator.getitem(*where[0])
            lent = copy.copy(source) if type(source) in _COPYABLE_ITERATORS else _Recorded(source)
            stack.callback(take_back, where, source, lent)
            place(where, lent)
        yield


def _is_opaque(iterator: Any) -> bool:
    """Whether its position is in no attribute that is put back."""
    in_attributes = _is_models(iterator) and isinstance(type(iterator).__next__, FunctionType)
    return not (in_attributes or isinstance(iterator, io.IOBase))
