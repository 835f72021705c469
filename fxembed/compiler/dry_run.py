"""Running a model so that nothing shows afterwards."""

import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import torch_internals
from ..tables import watch
from ..tables.modules import table_modules
from ..tables.table import dry_run, table_of, tables_of
from ..tables.weight import local_of
from ..torch_internals import own_weight
from .backend import Options
from .capture import capture, captured_methods, method_names, release
from .saved_state import Resumed, contents, iterators_rewound, keep

_MOST_BYTES = 1 << 28  # how much of the tables is copied, in case the forward pass writes to them
_NEAR = 6  # in levels of `contents`. Beyond lie optimizer state and data sets, which have the same limit
# Of a table's status: what only compiling notes, and what each call notes of its lookups.
_OF_GRAPHS = {"log", "read_whole"}
_OF_LOOKUPS = {"call", "kernel", "kernel_reason", "left_alone", "eager_at", "overlap_reason"}


@contextmanager
def preserve_state(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    on_step: Callable[[Optimizer], None] | None = None,
) -> Iterator[set[Any]]:
    """Put back what a call changes, even if it trains: all that `preserve_values` does, and gradients.

    An optimizer's step does nothing meanwhile, but for calling `on_step`. Gives the `grad_fn` of each tensor
    that was there before.
    """
    with (
        preserve_values(model, [*args, *kwargs.values()]) as tensors,
        gradients_set_aside([*model.parameters(), *tensors]),
        _idle_steps(on_step),
    ):
        yield {tensor.grad_fn for tensor in tensors} - {None}


@contextmanager
def preserve_values(
    model: nn.Module, arguments: list[Any], most_bytes: int = _MOST_BYTES
) -> Iterator[list[Tensor]]:
    """Put back tensors, attributes, arguments, counters and the random state. Gives the tensors found.

    One rank may do this alone, which is not so for setting a sharded gradient aside.
    """
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("The batch would initialise this model's lazy modules. Call the model once first.")
    values = [*contents(model, arguments), *torch_internals.global_module_hooks()]
    too_large = _too_large(model, arguments, values, most_bytes)
    with ExitStack() as stack:
        # A value of its own, since a lookup tells the report of itself only when that has changed.
        stack.callback(dry_run.reset, dry_run.set(object()))  # type: ignore[arg-type]
        stack.enter_context(torch.random.fork_rng(list({p.device for p in model.parameters() if p.is_cuda})))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.clear_autocast_cache()  # its casts would outlast a change of weights or of grad mode
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(_report_kept(model))
        stack.enter_context(iterators_rewound(values))
        for value in values:
            if id(value) not in too_large and (put_back := keep(value)):
                stack.callback(put_back)
            elif id(value) in too_large and isinstance(value, Tensor) and not value.is_inference():
                stack.callback(_warn_if_written, too_large[id(value)], value, torch_internals.version(value))
        yield [value for value in values if isinstance(value, Tensor)]


@contextmanager
def _idle_steps(on_step: Callable[[Optimizer], None] | None) -> Iterator[None]:
    """An optimizer has no parameters for as long as its step lasts."""
    this_run, steps = dry_run.get(), list[ExitStack]()

    def before(optimizer: Optimizer, *_: Any) -> None:
        if dry_run.get() is this_run:  # and not another thread's
            steps.append(step := stack.enter_context(ExitStack()))
            for group in optimizer.param_groups:
                step.callback(group.update, group.copy())
                group["params"] = []

    def after(optimizer: Optimizer, *_: Any) -> None:
        if dry_run.get() is this_run:
            steps.pop().close()
            if on_step is not None and not steps:  # a wrapper's step may hold others
                on_step(optimizer)

    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(before))
        stack.enter_context(register_optimizer_step_post_hook(after))
        yield


@contextmanager
def gradients_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """With their hooks, one of which may take an optimizer's step."""

    def put_back(tensor: Tensor, needed: bool, gradient: Any, hooks: list[tuple[Any, Any]]) -> None:
        if tensor.requires_grad != needed:
            (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(needed)
        if tensor.is_leaf or tensor.retains_grad:
            tensor.grad = gradient
        for added in torch_internals.gradient_hooks(tensor):
            added.clear()
        for emptied, before in hooks:
            emptied.update(before)

    with ExitStack() as stack:
        for tensor in {id(t): t for t in tensors if not t.is_inference()}.values():
            gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
            hooks = [(each, each.copy()) for each in torch_internals.gradient_hooks(tensor)]
            stack.callback(put_back, tensor, tensor.requires_grad, gradient, hooks)
            if gradient is not None:
                tensor.grad = None
            for each, _ in hooks:
                each.clear()
        yield


@contextmanager
def _report_kept(model: nn.Module) -> Iterator[None]:
    """A model that was never called has no last call to report on, so there this one's lookups stay."""
    logs = [method.log for method in captured_methods(model, found=True)]
    was_called = any(log.ran is not None for log in logs)
    staying = _OF_GRAPHS if was_called else _OF_GRAPHS | _OF_LOOKUPS
    with ExitStack() as stack:
        for log in logs if was_called else ():
            last_call = {name: getattr(log, name) for name in ("ran", "eager_lookups", "exchanged")}
            stack.callback(vars(log).update, last_call)
        for table in tables_of(model):
            before = vars(replace(status := table.status, left_alone=dict(status.left_alone)))
            stack.callback(vars(status).update, {name: before[name] for name in before.keys() - staying})
        for p in model.parameters():
            stack.callback(watch.start if type(p) in watch.WATCHED else watch.stop, [p])
        for group in {table.store.group for table in tables_of(model)} - {None}:
            for counter in ("bytes_sent", "collectives"):
                stack.callback(setattr, group, counter, getattr(group, counter))
        yield


def _too_large(model: nn.Module, arguments: list[Any], values: list[Any], most_bytes: int) -> dict[int, str]:
    """By `id`, what is not to be copied: the largest tables, and the largest of what lies far off."""
    tables = [(path, module, own_weight(module)) for path, module in table_modules(model)]
    rescaled = {id(weight) for _, module, weight in tables if module.max_norm is not None}
    weights = {id(w): (local_of(w).nbytes, f"table {path!r}") for path, _, w in tables if w is not None}
    near = set(map(id, contents(model, arguments, _NEAR)))
    arrays = [v for v in values if isinstance(v, Tensor | np.ndarray) and id(v) not in near]
    far = {
        id(a): (math.prod(a.shape) * a.itemsize, "a tensor") for a in arrays if not getattr(a, "is_nested", 0)
    }
    names = {}
    for sizes in (weights, far):
        total = 0
        for key, (size, name) in sorted(sizes.items(), key=lambda item: item[1]):
            if (total := total + size) > most_bytes and key not in rescaled:
                names[key] = name
    return names


def _warn_if_written(name: str, tensor: Tensor, version: int) -> None:
    if torch_internals.version(tensor) != version:
        message = f"fxembed: the model's forward wrote to {name}, which is too large to put back."
        warnings.warn(message, stacklevel=2)


@contextmanager
def captured_afresh(model: nn.Module, options: Options | None, also: str | None = None) -> Iterator[None]:
    """For a while, capture its methods and `also` with these options alone; or with None, not at all."""
    methods, group = method_names(model), next((method.group for method in captured_methods(model)), None)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(_put_attributes_back, vars(module), dict(vars(module)))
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


def _put_attributes_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    resumed = {name: value for name, value in attributes.items() if type(value) is Resumed}
    attributes.clear()
    attributes.update(before | resumed)
