"""Handing a step's updates to the kernels, for torch's optimizers and our own; and noting how it went."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import Rule, Target
from ..kernels.validation import require_memory
from ..tables import watch
from ..tables.lazy_gradient import LazyGradient
from ..tables.table import DENSE_ELSEWHERE, TableStatus, table_of
from ..utils.format import named
from ..utils.reasons import Reason
from ..utils.source import caller

Update = tuple[LazyGradient, Target]
Unfused = tuple[Tensor, Reason | None]  # a parameter with no row update, and why; None: its gradient is dense
_PATIENCE = 3  # steps
_LARGE = 2**19  # values in a table; below this, a dense step takes about a millisecond


@torch_internals.outside_dynamo
def run_updates(rule: Rule, updates: Iterable[Update], all_rows: bool = False) -> None:
    """Apply the updates, in as few kernel calls as their devices and dtypes allow.

    `all_rows`: also to the rows that do not occur.
    """
    batches: dict[tuple[Any, ...], list[Target]] = defaultdict(list)
    written: list[Tensor] = []
    for lazy, target in updates:
        state = target.state
        batches[lazy.backend, lazy.device, lazy.dtype, state and state[0].dtype].append(target)
        if target.dense is None:
            note_fused([lazy.status])
        written += target.weight, *state
    addresses = tuple(map(torch_internals.address_to_read, written))
    if not all(addresses):
        for target in chain(*batches.values()):
            table = table_of(target.weight)
            require_memory(repeat(table.name if table else "?"), (target.weight, *target.state))
    one_by_one = overlap(addresses, tuple([tensor.nbytes for tensor in written]))  # or threads would race
    for (backend, *_), targets in batches.items():
        with torch_internals.profiled("fxembed::update"):
            for together in [[target] for target in targets] if one_by_one else [targets]:
                (backend.sweep if all_rows else backend.update)(rule, together)
    torch.autograd.graph.increment_version(written)


@functools.lru_cache(16)
def overlap(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    spans = sorted(zip(addresses, sizes))
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def note_fused(statuses: Iterable[TableStatus]) -> None:
    for status in statuses:
        status.update_fused, status.update_reason, status.dense_steps = True, None, 0


def note_unfused(parameters: Iterable[Unfused]) -> None:
    """Tell the report, and once the user, of the tables among them."""
    slow: dict[Reason, list[str]] = defaultdict(list)
    for p, why in parameters:
        if (table := table_of(p)) is None:
            continue
        if (status := table.status).trains_as_written:
            status.update_fused = False
            continue
        if status.update_fused is not False:
            status.stepped_at = caller()
        status.update_fused, status.dense_steps = False, status.dense_steps + 1
        if why is None and status.dense_steps == 1 and status.sharding != "replicated":
            watch.after_a_miss(p, status)
        status.update_reason = why = why or status.why_dense()
        status.dense_because = DENSE_ELSEWHERE  # the next step's cause may be another
        matters = p.numel() >= _LARGE and status.sharding != "replicated" and why.cost_ms is None
        if matters and status.dense_steps >= _PATIENCE and not status.has_warned:
            status.has_warned = True
            slow[why].append(table.name)
    if slow:
        causes = (f"{named(names)}: {why}. {why.advice}." for why, names in slow.items())
        warnings.warn(f"fxembed: large tables get no row updates. {' '.join(causes)}", stacklevel=2)
