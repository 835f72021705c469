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
from ..tables.memory import HostRows
from ..tables.table import DENSE_ELSEWHERE, SCORED, TableStatus, table_of
from ..torch_internals.traps import materialize, raw_tensor
from ..utils.format import named
from ..utils.reasons import Reason
from ..utils.source import caller
from . import lagging

Update = tuple[LazyGradient, Target]
Unfused = tuple[Tensor, Reason | None]  # a parameter with no row update, and why; None: its gradient is dense
_PATIENCE = 3  # steps
_LARGE = 2**19  # values in a table; below this, a dense step takes about a millisecond


@torch_internals.outside_dynamo
def run_updates(rule: Rule, updates: Iterable[Update], all_rows: bool = False) -> None:
    """Apply the updates, in as few kernel calls as their devices and dtypes allow.

    `all_rows`: also to the rows that do not occur.
    """
    batches: dict[tuple[Any, ...], list[Update]] = defaultdict(list)
    written: list[Tensor] = []
    on_host: list[Update] = []
    for lazy, target in updates:
        if target.dense is None:
            note_fused([lazy.status])
        if isinstance(target.weight, HostRows):
            on_host.append((lazy, target))
            continue
        state = target.state
        batches[lazy.backend, lazy.device, lazy.dtype, state and state[0].dtype].append((lazy, target))
        written += target.weight, *state
    values = list(map(raw_tensor if all_rows else materialize, written))
    if not all(addresses := tuple(map(torch_internals.address_to_read, values))):
        for _, target in chain(*batches.values()):
            table = table_of(target.weight)
            require_memory(
                repeat(table.name if table else "?"), map(raw_tensor, (target.weight, *target.state))
            )
    one_by_one = overlap(addresses, tuple([tensor.nbytes for tensor in values]))  # or threads would race
    del values  # or a table that is to begin lagging would seem to share its memory
    for (backend, *_), batch in batches.items():
        with torch_internals.profiled("fxembed::update"):
            for together in [[update] for update in batch] if one_by_one else [batch]:
                targets = [target for _, target in together]
                if all_rows:
                    lagging.sweep(backend, rule, targets, [lazy.status for lazy, _ in together])
                else:
                    backend.update(rule, targets)
    if on_host:
        on_host[0][1].weight.update(rule, on_host, all_rows)  # type: ignore[attr-defined]
        written += [tensor for _, target in on_host for tensor in (target.weight, *target.state)]
    torch.autograd.graph.increment_version(written)


@functools.lru_cache(16)
def overlap(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    spans = sorted(zip(addresses, sizes))
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def note_fused(statuses: Iterable[TableStatus]) -> None:
    for status in statuses:
        status.update_fused, status.update_reason, status.dense_steps = True, None, 0
        status.lags, status.lag_reason = False, None


def note_unfused(parameters: Iterable[Unfused], swept: bool = False) -> None:
    """Tell the report, and once the user, of the tables among them. `swept`: by a kernel of ours."""
    slow: dict[Reason, list[str]] = defaultdict(list)
    for p, why in parameters:
        if (table := table_of(p)) is None:
            continue
        status = table.status
        status.lags, status.lag_reason = False, None
        if status.trains_as_written:
            status.update_fused = False
            continue
        if swept and status.dense_because is SCORED:  # no less could have been done
            note_fused([status])
            status.dense_because = DENSE_ELSEWHERE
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
