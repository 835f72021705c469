"""Splitting work on a range of a table's stored rows among the ranks that hold them."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..tables.table import store_of
from ..tables.weight import is_wrapped, local_of
from ..torch_internals import tree_map_only, without_autocast


def is_spread(weight: Tensor) -> bool:
    store = store_of(weight)
    return is_wrapped(weight) and bool(store.group) and store.group.size > 1 and bool(store.placement.ranks)


def owner_ranks(weight: Tensor, rows: range) -> dict[int, range]:
    """By rank: those of the rows that it has, if any."""
    if not is_spread(weight):
        return {0: rows}
    blocks = store_of(weight).placement.blocks.items()
    parts = {rank: range(max(own.start, rows.start), min(own.stop, rows.stop)) for rank, (own, _) in blocks}
    return {rank: part for rank, part in parts.items() if part}


def among(values: Tensor | None, rows: range, part: range) -> Tensor | None:
    """Given a value for each of the rows, those of the part."""
    return None if values is None else values[part.start - rows.start : part.stop - rows.start]


def own_rows(tensor: Tensor, weight: Tensor, part: range) -> Tensor:
    """Of a tensor like this rank's share of the weight."""
    first = store_of(weight).block.rows.start if is_wrapped(weight) else 0
    return tensor.detach()[part.start - first : part.stop - first]


def on_rows(function: Callable[..., Any], part: range, args: Any, weight: Tensor) -> Any:
    """`function(rows, *args)`, on their holder."""
    with without_autocast():
        args = tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), args)
        return function(own_rows(local_of(weight), weight, part), *args)


def ask(weight: Tensor, function: Callable[..., Any], requests: dict[int, tuple[range, Any]]) -> list[Any]:
    """The same for each holder's part and arguments. It needs no matching call on the other ranks."""
    tasks = {rank: functools.partial(on_rows, function, *request) for rank, request in requests.items()}
    if not is_spread(weight):
        return [task(weight) for task in tasks.values()]
    answers = list(store_of(weight).ask([weight], tasks).values())
    return tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), answers)
