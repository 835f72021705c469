"""A table module's lookup by torch's own operator, with the batched calls' errors and copied inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..tables.table import register
from ..torch_internals import own_weight
from .eager import lookup_for
from .lookup import TableBatchedLookup, why_not_inputs
from .spec import Output
from .tally import counting

TORCHS_OWN = nn.Embedding.forward, nn.EmbeddingBag.forward


def look_up(table: Any, /, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For a module whose class has one of `TORCHS_OWN`."""
    if (args or kwargs or input.is_nested) and not _are_well_formed(table, input, *args, **kwargs):
        _check(table, input, *args, **kwargs)
    if torch.is_grad_enabled():  # the caller may refill them before backward
        input = input.clone()
        if args or kwargs:
            args, kwargs = tuple(map(_copy, args)), {name: _copy(value) for name, value in kwargs.items()}
    try:
        rows = type(table).forward(table, input, *args, **kwargs)
    except (IndexError, RuntimeError) as caught:
        error = caught
    else:
        if (tally := counting.get()) is not None:
            tally.add(input.numel(), *own_weight(table).shape)
        return rows
    _check(table, input, *args, **kwargs)
    raise error


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _are_well_formed(table: Any, ids: Any, offsets: Any = None, *_: Any, **__: Any) -> bool:
    """torch checks ids, but reads wherever offsets point."""
    if offsets is None:
        return not ids.is_nested
    try:
        starts = offsets.numpy()
        last, count = starts.item(-1), ids.numel()
        fits = last == count if table.include_last_offset else last <= count
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False
    return fits and not starts.item(0) and not np.count_nonzero(starts[1:] < starts[:-1])


def _check(table: Any, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> None:
    """Raise what a batched call would, if it covers the lookup."""
    weight, options = own_weight(table), vars(table)
    if input.layout == torch.jagged and input.dim() == 2 and input.lengths() is None:
        input, offsets, options = input.values(), input.offsets(), options | {"include_last_offset": True}
        per_sample_weights = None
    if not isinstance(offsets, Tensor | None) or not isinstance(per_sample_weights, Tensor | None):
        return
    if not isinstance(table, nn.EmbeddingBag):  # whose ids may be nested
        offsets = None
    lookup = lookup_for(options, offsets)
    if lookup is not None and not why_not_inputs(lookup, weight, input, offsets, per_sample_weights):
        call = TableBatchedLookup([register(weight, "").name], [lookup], [Output((0,))], "auto")
        call.is_eager = True
        with torch.no_grad():
            call.forward([weight], [input], [offsets], [None])
