"""What is known about each table: its name, whether it is covered, and what was done with it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.interface import TABLE_DTYPES
from ..torch_internals import has_hooks, is_plain, weight_of
from .weight import TableWeight

TableModule = nn.Embedding | nn.EmbeddingBag


@dataclass
class TableStatus:
    """A table's entry in the report. Modules with tied weights share one."""

    name: str
    call: object = None  # the batched call that served it last
    kernel: str | None = None
    kernel_reason: str | None = None
    # Why a lookup of it runs as before, for each device and dtype that it has had.
    left_alone: dict[tuple[torch.device, torch.dtype], str] = field(default_factory=dict)
    sharding: str | None = None  # None in one process
    overlap_reason: str | None = "no pipeline has fed it"  # None: its ids are prepared a batch early
    pruning: Callable[[], dict[str, Any]] | None = None  # gives its figures, if it is pruned
    # Stack traces: of a lookup outside the graphs, and of the optimizer step that was not fused.
    eager_at: str | None = None
    stepped_at: str | None = None
    log: Any = None  # of its last graph under the "fxembed" backend
    plan: Any = None  # that placed it
    update_fused: bool | None = None  # None until its first step
    update_reason: str | None = None
    dense_because: str = "its gradient came from outside the batched calls"  # or why it was formed in full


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


def table_modules(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, TableModule))


def own_weight(module: TableModule) -> Tensor | None:
    """The module's weight, unless that is computed, as under a parametrization."""
    return weight_of(module)


def why_not_module(module: TableModule) -> str | None:
    if type(module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return f"{type(module).__name__} is a subclass with its own forward"
    if has_hooks(module):
        return "it has a hook"
    if (weight := own_weight(module)) is None:
        return "its weight is computed, not a parameter"
    mode = getattr(module, "mode", None)
    return why_not_options(module.max_norm, module.scale_grad_by_freq, mode) or why_not_weight(weight)


def why_not_options(max_norm: float | None, scale_grad_by_freq: bool, mode: str | None) -> str | None:
    if max_norm is not None:
        return "max_norm rescales rows at every lookup"
    if scale_grad_by_freq:
        return "scale_grad_by_freq is not covered"
    return None if mode in (None, "sum", "mean") else f"mode={mode!r} is not covered, only sum and mean"


def why_not_weight(weight: Tensor) -> str | None:
    if not (is_plain(weight) or isinstance(weight, TableWeight)):
        return f"its weight is a tensor subclass, {type(weight).__name__}"
    if weight.dtype not in TABLE_DTYPES:
        return f"its dtype, {weight.dtype}, is not float32, bfloat16 or float16"
    if weight.layout != torch.strided or weight.dim() != 2 or not weight.is_contiguous():
        return "its weight is not a contiguous matrix"
    return None if weight.numel() else "it is empty"
