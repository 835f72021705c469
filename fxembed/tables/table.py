"""What is known about each table: its name, whether it is covered, and what was done with it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils.reasons import Reason

NO_PIPELINE = Reason("no pipeline has fed it", "Loop over fxembed.pipeline(model, batches)")
DENSE_ELSEWHERE = Reason(
    "its gradient came from outside the batched calls",
    "Regularise the rows that a lookup returns, not the whole weight; let zero_grad() set grads to None",
)


@dataclass
class TableStatus:
    """A table's entry in the report. Modules with tied weights share one."""

    name: str
    call: object = None  # the batched call that served it last
    kernel: str | None = None
    kernel_reason: str | None = None
    # Why a lookup of it runs as before, for each device and dtype that it has had.
    left_alone: dict[tuple[torch.device, torch.dtype], Reason] = field(default_factory=dict)
    sharding: str | None = None  # None in one process
    overlap_reason: Reason | None = NO_PIPELINE  # None: its ids are prepared a batch early
    pruning: Callable[[], dict[str, Any]] | None = None  # gives its figures, if it is pruned
    # Stack traces: of a lookup outside the graphs, and of the optimizer step that was not fused.
    eager_at: str | None = None
    stepped_at: str | None = None
    log: Any = None  # of its last graph under the "fxembed" backend
    plan: Any = None  # that placed it
    update_fused: bool | None = None  # None until its first step
    update_reason: Reason | None = None
    dense_because: Reason = DENSE_ELSEWHERE  # or why its gradient was materialized


class _Counting(threading.local):
    """Whether pruning may change its state: not while the model runs only to be looked at."""

    def __init__(self) -> None:
        self.on = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.on = self.on, False
        try:
            yield
        finally:
            self.on = before


counting = _Counting()
_records: dict[int, TableStatus] = {}
_deaths = 0


def record_of(weight: Tensor) -> TableStatus | None:
    return _records.get(id(weight))


def register(weight: Tensor, name: str) -> TableStatus:
    """The weight's record, which is made if need be and lives as long as the weight."""
    if id(weight) not in _records:
        _records[id(weight)] = TableStatus(name)
        weakref.finalize(weight, _forget, id(weight))
    return _records[id(weight)]


def _forget(identity: int) -> None:
    global _deaths
    del _records[identity]
    _deaths += 1


def deaths() -> int:
    """How many tables have died, each leaving an `id` that another may get."""
    return _deaths
