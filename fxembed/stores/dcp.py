"""What `torch.distributed.checkpoint` needs of sharded and pruned tables, beyond its protocol.

The protocol covers writing and reading. Staging, the check of shapes and `get_state_dict` know only torch's
own kinds of tensor, so each is surrounded here. Other tensors pass through as before.
"""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..optim.rules import parameters_of
from ..optim.state import fit_state
from ..tables.part import Part
from ..tables.recipes import ReplacedByParts
from ..tables.table import dry_run
from ..tables.weight import TableWeight, gather, is_wrapped
from ..torch_internals.dcp import surround


@functools.cache
def adapt_dcp() -> None:
    if dist.is_available():
        surround("stage_tensor", _stage_tensor)
        surround("stage_state", _stage_state)
        surround("save", _save)
        surround("plan_load", _plan_load)
        surround("finish_state", _finish_state)
        surround("start_optimizer", _start_optimizer)


def _stage_tensor(stage: Any, stager: Any, tensor: Any, *args: Any, **kwargs: Any) -> Tensor:
    """torch would copy the wrapper's memory, of which it has none."""
    if not _is_table(tensor):
        return stage(stager, tensor, *args, **kwargs)
    # By way of torch's own memo, which keeps the source alive for as long as its `id` is a key.
    part = _part(tensor)
    return part.holding(stager.deepcopy_with_tensor_offload(part.local, *args, **kwargs))


def _stage_state(stage: Any, stager: Any, state_dict: Any) -> Any:
    staged = stage(stager, _replaced(lambda tensor, _: _part(tensor).local, state_dict, state_dict))
    return _replaced(lambda tensor, local: _part(tensor).holding(local), state_dict, staged)


def _save(save: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """torch checks that the chunks fill each tensor only if several ranks save."""

    def require_whole(tensor: Any, _: Any) -> Tensor:
        if (part := _part(tensor)).local.shape != part.shape:
            raise ValueError(
                f"This rank is saving by itself, but has only {list(part.local.shape)} of a "
                f"{list(part.shape)} table. Save on every rank, or save `fxembed.full_state_dict(model)`."
            )
        return tensor

    options = inspect.signature(save).bind(state_dict, *args, **kwargs).arguments
    if options.get("no_dist") or dist.get_world_size(options.get("process_group")) == 1:
        _replaced(require_whole, state_dict, state_dict)
    return save(state_dict, *args, **kwargs)


def _plan_load(make_plan: Any, state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    """A pruned table is stored with fewer rows than it shows. And torch would skip those that it lacks."""
    parts = {name: _part(value) for name, value in state_dict.items() if is_wrapped(value)}
    plan, found = make_plan({**state_dict, **parts}, metadata, *args, **kwargs), Counter[str]()
    for item in plan.items:
        found[item.dest_index.fqn] += math.prod(item.lengths)
    for name, part in parts.items():
        with state_dict[name].store.writing(state_dict[name], None, ReplacedByParts()):
            pass  # the load ends with a collective, so no other rank reads before it is done
        if state_dict[name].local.is_sparse:  # as momentum may be, and then nothing can be read into it
            state_dict[name].local = part.local
        if name in metadata.state_dict_metadata and found[name] < part.local.numel():
            raise ValueError(
                f"The checkpoint lacks some of this rank's part of {name!r}. If it was saved with "
                "`use_collectives=False`, load it under the same plan."
            )
    return plan


def _finish_state(finish: Any, state_dict: Any, options: Any) -> Any:
    if options.full_state_dict:
        device = torch.device("meta" if dist.is_initialized() and dist.get_rank() else "cpu")
        whole = functools.partial(gather, device=device if options.cpu_offload else None)
        state_dict = _replaced(lambda tensor, _: whole(tensor), state_dict, state_dict)
    return finish(state_dict, options)


def _start_optimizer(start: Any, optimizer: Optimizer) -> None:
    """torch makes missing state by a step with no learning rate, which a pruned table must not count."""
    if not any(map(is_wrapped, parameters_of(optimizer))):
        return start(optimizer)
    fit_state(optimizer)
    token = dry_run.set(True)
    try:
        start(optimizer)
    finally:
        dry_run.reset(token)


def _is_table(value: Any) -> bool:
    return is_wrapped(value) or isinstance(value, Part)


def _part(tensor: TableWeight | Part) -> Part:
    return tensor if isinstance(tensor, Part) else tensor.part()


def _replaced(convert: Callable[[Any, Any], Any], guide: Any, value: Any) -> Any:
    """`value`, with `convert(table, item)` wherever `guide`, which is nested alike, has a table."""
    if _is_table(guide):
        return convert(guide, value)
    if not isinstance(guide, Mapping | list | tuple):
        return value
    keys = guide if isinstance(guide, Mapping) else range(len(guide))
    items = {key: _replaced(convert, guide[key], value[key]) for key in keys}
    if all(item is value[key] for key, item in items.items()):
        return value
    return items if keys is guide else (list if isinstance(guide, list) else tuple)(items.values())
