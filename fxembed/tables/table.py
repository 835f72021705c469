"""`Table`: a weight's name and store, and what was done with it. It lives and dies with the weight."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import Choice, load
from ..utils.reasons import Reason
from .store import PLAIN, Store

NO_PIPELINE = Reason("no pipeline has fed it", "Loop over fxembed.pipeline(model, batches)")
DENSE_ELSEWHERE = Reason(
    "its gradient came from something other than a lookup",
    "Read the weight only through lookups and penalties, and let zero_grad() set gradients to None",
)
SCORED = Reason("a softmax over all its rows makes its gradient dense", "Nothing: it has to be", cost_ms=0.0)
# Whether the model runs only to be looked at, which must change nothing about its training.
dry_run = ContextVar("dry_run", default=False)


@dataclass(eq=False)
class TableStatus:
    """What lookups and updates note for the report. Graphs keep it, so it holds no tensor."""

    is_looked_up: bool = False  # other than in a dry run
    call: object = None  # the batched call that served it last
    kernel: str | None = None
    kernel_reason: str | None = None
    # Why a lookup of it runs as before, for each device and dtype that it has had.
    left_alone: dict[tuple[torch.device, torch.dtype], Reason] = field(default_factory=dict)
    sharding: str | None = None  # None in one process
    overlap_reason: Reason | None = NO_PIPELINE  # None: its ids are prefetched
    # Stack traces: of a lookup outside the graphs, and of the optimizer step that was not fused.
    eager_at: str | None = None
    stepped_at: str | None = None
    log: Any = None  # of its last graph under the "fxembed" backend
    trains_as_written: bool = False  # since it is too small to gain
    needs_batching: bool = False  # for something that torch's own lookups would refuse
    is_stepped: bool = False  # whether an optimizer that has it has taken a step
    update_fused: bool | None = None  # None until its first step with a gradient
    update_reason: Reason | None = None
    # Under a rule that moves every row: whether its last step left rows behind; if not, why; how many steps
    # are to pass before it tries again, and how many that was at first. See `optim/lagging.py`.
    lags: bool = False
    lag_reason: str | None = None
    lag_pause: int = 0
    lag_paused: int = 0
    is_in_cuda_graph: bool = False
    dense_because: Reason = DENSE_ELSEWHERE  # or why its gradient was materialized
    read_whole: Reason | None = (
        None  # by what, if something has read the weight so that its gradient is dense
    )
    gathered: Reason | None = None  # what last needed all of a sharded or pruned weight
    dense_steps: int = 0  # in a row
    has_warned: bool = False  # of those
    # See `watch`: for how many more backward passes, after forward or at all times; and whether it is after.
    watch_for: int = 3
    watch_always_for: int = 0
    is_after_forward: bool = False
    unhooked_at: int = -1  # `hooks_registered` when its accumulator was last found to have none
    read_after_step: bool | None = None  # whether a `Penalty` was; None until one's first step

    def why_dense(self) -> Reason:
        return (self.read_whole if self.dense_because is DENSE_ELSEWHERE else None) or self.dense_because

    def note_call(self, call: object, choice: Choice, implicit: bool = False) -> None:
        """`call` is None for a lookup outside the graphs. See `Lookup.implicit`."""
        self.call = self.call if call is None else id(call)
        self.kernel, self.kernel_reason = choice.backend.name, choice.why
        self.is_looked_up |= not (implicit or dry_run.get())


@dataclass(eq=False)
class Table:
    """Modules with tied weights share one."""

    name: str
    store: Store = PLAIN
    kernel: str = "auto"  # for what no graph describes, such as other ranks' lookups
    plan: Any = None  # that placed it
    status: TableStatus = field(default_factory=TableStatus)
    calls: dict[Any, Any] = field(default_factory=dict)  # for lookups outside the batched calls
    hooks: list[Any] = field(default_factory=list)  # the handles of ours on its modules
    snapshot: Any = None  # a weak reference to the last one
    spares: Any = None  # see `Recipients`

    def __deepcopy__(self, memo: Any) -> Table:
        return self


class _Attributes(dict[str, Any]):
    """A weight's `__dict__`. The table is no entry, so copies and pickles of the weight are plain."""

    __slots__ = ("table",)
    table: Table | None  # None once the model is restored

    def __reduce__(self) -> Any:
        return OrderedDict, (list(self.items()),)


def table_of(weight: Tensor) -> Table | None:
    if (table := getattr(weight.__dict__, "table", None)) is None:
        table = weight.__dict__.get("table")  # any alias of a `TableWeight` has it here
    return table if type(table) is Table else None


def set_table(weight: Tensor, table: Table | None) -> None:
    weight.__dict__ = dict(vars(weight))
    if table is not None:
        weight.__dict__ = attributes = _Attributes(vars(weight))
        attributes.table = table


def unregister(weight: Tensor) -> None:
    """Optimizers go on taking it for a table, if they did."""
    if (table := table_of(weight)) is not None and (table.status.is_looked_up or table.store is not PLAIN):
        weight.__dict__ = attributes = _Attributes(vars(weight))
        attributes.table = None
    elif table is not None:
        set_table(weight, None)


def is_looked_up(weight: Tensor) -> bool:
    """Whether a transformed model has ever used it as a table."""
    table = table_of(weight)
    return type(vars(weight)) is _Attributes if table is None else table.status.is_looked_up


def register(weight: Tensor, name: str) -> Table:
    """The weight's table, which is made if need be."""
    if (table := table_of(weight)) is None:
        set_table(weight, table := Table(name))
    return table


def tables_of(model: nn.Module) -> list[Table]:
    return list(filter(None, map(table_of, model.parameters())))


def store_of(weight: Tensor) -> Store:
    return table.store if (table := table_of(weight)) else PLAIN


def group_of(model: nn.Module) -> Any:
    """The `ShardGroup` that its lookups go through, or None."""
    return next((table.store.group for table in tables_of(model) if table.store.group), None)


def check_ids(statuses: Iterable[TableStatus]) -> None:
    """Wait for the checks that a GPU may still be running, and raise what they found."""
    for kernel in {status.kernel for status in statuses} - {None}:
        load(kernel).check()
