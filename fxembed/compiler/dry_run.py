"""Running a model so that nothing shows afterwards."""

import functools
import operator
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import torch_internals
from ..tables.modules import table_modules
from ..tables.store import StoreState
from ..tables.table import dry_run, table_of, tables_of
from ..tables.weight import local_of
from ..torch_internals import own_weight
from ..utils.traverse import Parts, walk
from .backend import Options
from .capture import capture, captured_methods, method_names, release

_DEPTH = 4  # of containers and objects inside one another, below a module or an argument
_LONGEST = 10_000  # a longer container is put back, but is not searched
_TABLE_BYTES = 1 << 28  # how much of the tables is copied, in case the forward pass writes to them


def contents(model: nn.Module, arguments: Any = ()) -> list[Any]:
    """The tensors, containers and objects that the modules and the arguments hold."""
    roots = [*(vars(m) for m in model.modules() if not isinstance(m, StoreState)), *arguments]
    everything = walk(roots, lambda value: enumerate(value) if value is roots else _parts(value), _DEPTH + 1)
    return list({id(value): value for _, value in everything}.values())


def _parts(value: Any) -> Parts:
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        return enumerate(items) if len(value) <= _LONGEST else ()
    if isinstance(value, LRScheduler):
        return [(0, vars(value))]
    shared = callable(value) or type(value).__module__.partition(".")[0] in _NOT_THE_MODELS
    ours = type(value).__module__.startswith("fxembed.") and not hasattr(value, "keys")  # but for a batch
    own = getattr(value, "__dict__", None)
    return [(0, own)] if type(own) is dict and not (shared or ours or isinstance(value, Tensor)) else ()


_NOT_THE_MODELS = {"builtins", "concurrent", "logging", "multiprocessing", "queue", "threading", "torch"}


@contextmanager
def preserve_state(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[list[Optimizer]]:
    """Put back what a call changes: tensors, gradients, attributes, arguments, counters and the random state.

    An optimizer's step does nothing meanwhile. Gives those that were asked for one.
    """
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The batch would initialise this model's lazy modules. Call the model once first.")
    too_large = _too_large(model)
    with ExitStack() as stack:
        stack.callback(dry_run.reset, dry_run.set(True))
        stack.enter_context(torch.random.fork_rng(list({p.device for p in model.parameters() if p.is_cuda})))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for group in {table.store.group for table in tables_of(model)} - {None}:
            for counter in ("bytes_sent", "collectives"):
                stack.callback(setattr, group, counter, getattr(group, counter))
        for value in contents(model, [*args, *kwargs.values()]):
            if id(value) in too_large:
                stack.callback(_warn_if_written, too_large[id(value)], value, torch_internals.version(value))
            elif put_back := _keep(value):
                stack.callback(put_back)
        stack.enter_context(_gradients_set_aside(model))
        stepped: list[Optimizer] = []

        def take_its_parameters(optimizer: Optimizer, *_: Any) -> None:
            if dry_run.get():  # and not another thread's
                stepped.append(optimizer)
                for group in optimizer.param_groups:
                    stack.callback(group.update, group.copy())
                    group["params"] = []

        stack.enter_context(register_optimizer_step_pre_hook(take_its_parameters))
        yield stepped


@contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """With their hooks, one of which may take an optimizer's step."""
    with ExitStack() as stack:
        for p in model.parameters():
            stack.callback(setattr, p, "grad", p.grad)
            p.grad = None
            for hooks in torch_internals.gradient_hooks(p):
                stack.callback(hooks.update, hooks.copy())
                hooks.clear()
            if table := table_of(p):
                stack.callback(setattr, table.status, "dense_because", table.status.dense_because)
        yield


def _too_large(model: nn.Module) -> dict[int, str]:
    tables = [(path, module, own_weight(module)) for path, module in table_modules(model)]
    rescaled = {id(weight) for _, module, weight in tables if module.max_norm is not None}
    sizes = {id(w): (local_of(w).nbytes, path) for path, _, w in tables if w is not None}
    total, paths = 0, {}
    for key, (size, path) in sorted(sizes.items(), key=lambda item: item[1]):
        if (total := total + size) > _TABLE_BYTES and key not in rescaled:
            paths[key] = path
    return paths


def _warn_if_written(path: str, weight: Tensor, version: int) -> None:
    if torch_internals.version(weight) != version:
        message = f"fxembed: the model's forward wrote to table {path!r}, which is too large to put back."
        warnings.warn(message, stacklevel=2)


def _keep(value: Any) -> Callable[[], object] | None:
    """A function that makes the value what it is now."""
    if isinstance(value, Tensor):
        return _keep_tensor(local_of(value))
    if isinstance(value, dict | list | set | deque):
        return functools.partial(_refill, value, _items(value))
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if type(value) is np.ndarray and value.flags.writeable:
        return functools.partial(np.copyto, value, value.copy())
    return None


def _keep_tensor(tensor: Tensor) -> Callable[[], None] | None:
    dense = torch_internals.is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    if not dense or tensor.is_meta or (tensor.is_inference() and not torch.is_inference_mode_enabled()):
        return None
    data, values = tensor.data, tensor.detach().to("cpu", copy=True)
    version = None if tensor.is_inference() else torch_internals.version(tensor)

    def put_back() -> None:
        if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (data.data_ptr(), data.shape, data.stride()):
            tensor.data = data
        if not torch.equal(data.cpu(), values) and 0 not in data.stride():
            data.copy_(values)
        if version is not None:  # a graph may have saved it for a backward pass that is yet to come
            torch_internals.set_version(tensor, version)

    return put_back


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


@contextmanager
def captured_afresh(model: nn.Module, options: Options | None, also: str | None = None) -> Iterator[None]:
    """For a while, capture its methods and `also` with these options alone; or with None, not at all."""
    methods, group = method_names(model), next((method.group for method in captured_methods(model)), None)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(_refill, vars(module), _items(vars(module)))
        for tensor in (*model.parameters(), *model.buffers()):
            stack.callback(setattr, tensor, "__dict__", vars(tensor))  # registering a table replaces that
            if table := table_of(tensor):
                stack.callback(vars(table).update, {"status": table.status, "kernel": table.kernel})
                stack.callback(table.calls.clear)
                table.status = replace(table.status, left_alone={})
        release(model)
        if options is not None:
            capture(model, list(dict.fromkeys([*methods, also or methods[0]])), options, group)
        yield
