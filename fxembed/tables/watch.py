"""Seeing what eager code does with a table's weight, such as a regulariser in the training loop.

Nothing but its class can tell a tensor of that. So a weight takes on a subclass of `nn.Parameter`, for as
short a time as will do: from a training forward pass to its backward, in the first steps and then for as
long as something is found. Only if that misses a reader is it watched at all times.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..torch_internals.traps import TrappedParameter, trapped_class
from ..utils.reasons import Reason
from ..utils.source import Source, caller, source_in
from .table import TableStatus, table_of

# By the name of a function. Each takes that, its arguments and its keywords, and gives its result or None.
READERS: dict[str, Callable[[Any, Any, Any], Tensor | None]] = {}
starts = [0]  # how often a weight has come to be watched
_LOOKUPS = "__getitem__", "index_select", "embedding", "embedding_bag"
_AFTER_A_FIND, _AFTER_A_MISS = 100, 2  # backward passes


class WatchedWeight(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # so copies are plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            with torch_internals.without_torch_function():
                return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "detach" and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            (alias := nn.Parameter(args[0].data, False)).__class__ = cls  # it insists on the same class
            return alias
        if name in ("__get__", "__set__") and func.__self__.__name__ not in ("T", "mT"):
            with torch_internals.without_torch_function():
                return func(*args, **kwargs)
        return _read_as_plain(name, func, args, kwargs)


torch_internals.PLAIN_TYPES.add(WatchedWeight)
# The classes of a plain weight, also while its table lags: from the one to the other, and back.
UNWATCHED: dict[type, type] = {nn.Parameter: WatchedWeight, TrappedParameter: trapped_class(WatchedWeight)}
WATCHED = {watched: plain for plain, watched in UNWATCHED.items()}


@torch_internals.outside_dynamo
def _read_as_plain(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    weights = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if type(leaf) in WATCHED]
    stop(weights)
    try:
        return _read(name, func, args, kwargs, weights)
    finally:
        start(weights)


def _read(name: str, func: Any, args: Any, kwargs: Any, weights: list[Any]) -> Any:
    is_training = torch_internals.runs_for_real()
    can_read = is_training and name in READERS and not torch_internals.saved_tensors_are_hooked()
    if can_read and (result := READERS[name](func, args, kwargs)) is not None:
        for table in filter(None, map(table_of, weights)):
            _renew(table.status, _AFTER_A_FIND, not table.status.is_after_forward)
            table.status.needs_batching |= name in _LOOKUPS  # whose ids may be refilled before backward
        return result
    result = func(*args, **kwargs)
    if is_training and isinstance(result, Tensor) and result.grad_fn is not None and "embedding" not in name:
        for weight in weights:
            note_whole_read(weight, func.__self__.__name__ if name == "__get__" else name)
    return result


def note_whole_read(weight: Tensor, by: str, where: Source | None = None) -> None:
    if weight.requires_grad and (table := table_of(weight)):
        table.status.read_whole = Reason(
            f"`{by.strip('_')}` reads its whole weight, which makes its gradient dense",
            "If only some rows are needed, look those up. A product with the whole table has to be dense",
            where or source_in(caller()),
        )


def start(weights: Iterable[Any]) -> None:
    for weight in weights:
        if type(weight) in UNWATCHED:
            weight.__class__ = UNWATCHED[type(weight)]
            starts[0] += 1


def stop(weights: Iterable[Any]) -> None:
    for weight in weights:
        if type(weight) in WATCHED:
            weight.__class__ = WATCHED[type(weight)]


def after_forward(weights: Iterable[Any], is_training: bool) -> bool:
    """Start on those that are to be watched now. Returns whether there are any."""
    chosen = []
    for weight in weights:
        if (
            (type(weight) in UNWATCHED or type(weight) in WATCHED)
            and weight.requires_grad
            and (table := table_of(weight))
        ):
            status = table.status
            if status.watch_always_for or (is_training and status.watch_for):
                status.is_after_forward |= is_training
                chosen.append(weight)
    start(chosen)
    return bool(chosen)


def after_backward(weight: Tensor, status: TableStatus) -> None:
    """Call it for a weight that is watched, when it gets a gradient or its step comes."""
    if status.is_after_forward:
        status.is_after_forward = False
        status.watch_for, status.watch_always_for = (
            max(status.watch_for - 1, 0),
            max(status.watch_always_for - 1, 0),
        )
    if not status.watch_always_for:
        stop([weight])


def after_a_miss(weight: Tensor, status: TableStatus) -> None:
    """Its gradient was dense, perhaps for a reader that came before forward or after backward."""
    _renew(status, _AFTER_A_MISS, True)
    start([weight])


def _renew(status: TableStatus, count: int, always: bool) -> None:
    status.watch_for = max(status.watch_for, count)
    status.watch_always_for = max(status.watch_always_for, count * always)
