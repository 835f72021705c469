"""Lookups outside any graph, one at a time. They leave row gradients, as the batched calls do."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..kernels.interface import ID_DTYPES, Pooling
from ..tables import watch
from ..tables.gradient import without_all_columns
from ..tables.modules import why_not_options, why_not_weight
from ..tables.table import register, table_of
from ..utils.arguments import bound_arguments
from ..utils.source import caller
from .lookup import TableBatchedLookup, why_not_inputs
from .spec import Lookup, Output
from .tally import counting

POOLINGS = {None: Pooling.NONE, "sum": Pooling.SUM, "mean": Pooling.MEAN}
INDEXED = Lookup(0, Pooling.NONE, implicit=True)
_MOST_CALLS = 16  # kept for a table, each ready for one shape of ids


@dataclass
class Probe:
    """Counts the lookups of one call."""

    names: dict[int, str]  # by their `id`: parameters that are to become tables if they are looked up
    kernel: str
    eager: int = 0
    batched: int = 0  # calls in the graphs of the methods that it called


probe = ContextVar[Probe | None]("probe", default=None)


def look_up(
    lookup: Lookup, weight: Tensor, ids: Any, offsets: Any = None, weights: Any = None
) -> Tensor | None:
    """None if torch is to do it."""
    if type(weight) not in watch.UNWATCHED or not weight.requires_grad or why_not_weight(weight):
        return None
    if type(ids) is not Tensor or not {type(offsets), type(weights)} <= {Tensor, type(None)}:
        return None
    if why_not_inputs(lookup, weight, ids, offsets, weights) or (table := table_of(weight)) is None:
        return None
    if weights is not None and lookup.pooling == Pooling.MEAN:
        return None
    if lookup.padding_idx is not None and not -len(weight) <= lookup.padding_idx < len(weight):
        return None
    if (call := table.calls.get(key := (lookup, ids.shape, weight.device))) is None:
        if kernels.backend_or_none(table.kernel, weight) is None:
            return None
        if len(table.calls) >= _MOST_CALLS:
            table.calls.clear()
        table.status.eager_at = table.status.eager_at or caller()
        call = table.calls[key] = TableBatchedLookup([table.name], [lookup], [Output((0,))], table.kernel)
        call.is_eager = True
    if probing := probe.get():
        probing.eager += 1
    return call.forward([weight], [ids], [offsets], [weights])[0]


def lookup_for(options: Any, offsets: Tensor | None) -> Lookup | None:
    """From a table module's attributes, or the arguments of `F`'s function. None if it is not covered."""
    if why_not_options(options["max_norm"], options["scale_grad_by_freq"], mode := options.get("mode")):
        return None
    last, sparse = offsets is not None and options["include_last_offset"], options["sparse"]
    return Lookup(0, POOLINGS[mode], options["padding_idx"], last, sparse, implicit=not sparse)


def table_forward(
    module: Any, weight: Tensor, /, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
) -> Tensor | None:
    """That of torch's `nn.Embedding` or `nn.EmbeddingBag`."""
    lookup = lookup_for(vars(module), offsets)
    return None if lookup is None else look_up(lookup, weight, input, offsets, per_sample_weights)


def from_the_start(ids: Tensor, rows: int) -> Tensor:
    """Indices as ids. One that is out of range stays as it is, for the error."""
    return torch.where((ids < 0) & (ids >= -rows), ids + rows, ids)


def indexed_by(name: str, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The matrix and the indices, if a call of this name takes whole rows. They may be tensors or nodes."""
    if name == "index_select":
        given = dict(zip(("input", "dim", "index"), args)) | kwargs
        takes_rows = len(given) == 3 and "input" in given and given.get("dim") in (0, -2)
        return (given["input"], given["index"]) if takes_rows else None
    if name.strip("_") != "getitem":
        return None
    matrix, index = args
    return matrix, without_all_columns(index)


def are_indices(name: str, ids: Any) -> bool:
    """A lone index would give a view, and a mask is no index."""
    is_integer = isinstance(ids, Tensor) and ids.dtype in ID_DTYPES
    return is_integer and (ids.dim() == 1 if name == "index_select" else ids.dim() > 0)


def _is_list_of_ids(index: Any) -> bool:
    if type(index) is np.ndarray:
        return index.dtype in (np.int32, np.int64) and min(index.strides, default=0) >= 0
    return type(index) is list and set(map(type, index)) == {int}


def _read_rows(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    if (found := indexed_by(name := func.__name__, args, kwargs)) is None:
        return None
    weight, ids = found
    if name == "__getitem__" and type(weight) in watch.UNWATCHED and _is_list_of_ids(ids):
        ids = torch.tensor(ids, device=weight.device)
    if type(ids) is not Tensor or not are_indices(name, ids) or type(weight) not in watch.UNWATCHED:
        return None
    _register_bare(weight)
    return look_up(INDEXED, weight, ids if name == "index_select" else from_the_start(ids, len(weight)))


def _read_by_function(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    if func not in (F.embedding, F.embedding_bag):
        return None
    given = bound_arguments(func, args, kwargs)
    offsets = given.get("offsets")
    if (lookup := lookup_for(given, offsets)) is None:
        return None
    _register_bare(given["weight"])
    return look_up(lookup, given["weight"], given["input"], offsets, given.get("per_sample_weights"))


def _register_bare(weight: Tensor) -> None:
    if (tally := counting.get()) is not None:
        tally.has_bare_lookups = True
    if (probing := probe.get()) and id(weight) in probing.names and not why_not_weight(weight):
        register(weight, probing.names[id(weight)]).kernel = probing.kernel


watch.READERS.update(dict.fromkeys(["__getitem__", "index_select"], _read_rows))
watch.READERS.update(dict.fromkeys(["embedding", "embedding_bag"], _read_by_function))
