"""Running a method as it is written, while its lookups are too small for batching to pay.

Every so many calls, the lookups of one are counted, and a fixed cost model chooses for the calls to come.
No clock is read, so a program takes the same way in every run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import torch_internals
from ..ops.as_written import TORCHS_OWN
from ..ops.eager import probe
from ..ops.tally import Tally, counting
from ..optim.optimizers import has_row_optimizer, optimizers_made
from ..tables import watch
from ..tables.accumulation import keep_by_row
from ..tables.modules import table_modules, why_not_weight
from ..tables.table import dry_run, table_of
from ..tables.weight import is_wrapped
from ..torch_internals import own_weight
from ..utils.reasons import Reason
from .history import CompileLog

INTERVAL, WHILE_AS_WRITTEN = 16, 4  # calls; and how many times as many, to keep its own cost small
_ADVICE = "Nothing: they are batched again if the batches grow, and always with strict=True"
# By whether gradients are on.
REASONS = {
    True: Reason("torch's own lookups are faster for tables and batches so small", _ADVICE, None, 0),
    False: Reason("without gradients, torch's own lookups are faster for batches so small", _ADVICE, None, 0),
}
# Likewise, in microseconds, fitted on the CPU: what a batched call costs; and what it saves for a lookup,
# an id, a value that is read and a value of the table. docs/benchmarks.md has the method.
_COSTS = {True: (650, 40, 0.04, 0.0007, 0.0036), False: (130, 7, 0.0005, 0.00005, 0)}
_FEW_LOGITS = 2**18


def saving(trains: bool, tally: Tally, calls: int) -> float:
    fixed, *each = _COSTS[trains]
    counts = tally.lookups, tally.ids, tally.values, tally.table_values
    return sum(cost * count for cost, count in zip(each, counts)) - fixed * max(calls, 1)


class Payoff:
    """For one method's calls with gradients, or for those without."""

    def __init__(self, trains: bool) -> None:
        self.tables: dict[int, Any] = {}  # while it runs as written: its table modules' `id`s, and statuses
        self._trains, self._left = trains, INTERVAL
        self._batched, self._merged = Tally(), 0  # of the last batched call; and the lookups that it spared
        self._optimizers, self._has_dense_gradients = 0, False

    def is_due(self, model: nn.Module, log: CompileLog) -> bool:
        """Whether this call is to be counted."""
        if self.tables and self._optimizers != optimizers_made[0]:
            self._switch(model, log, True)
        if self._has_dense_gradients:  # and the last call that ran as written has had its backward
            self._has_dense_gradients = False
            for weight in model.parameters():
                keep_by_row(weight)
        self._left -= 1
        return self._left <= 0 and counting.get() is None

    def review(self, model: nn.Module, log: CompileLog, may_stay: bool, run: Callable[[], Any]) -> Any:
        """Run this call, and choose for the next ones."""
        token = counting.set(tally := Tally())
        try:
            result = run()
        finally:
            counting.reset(token)
        if self.tables:
            self._merged = max(tally.lookups - self._batched.lookups, 0)
        else:
            self._batched = tally
            tally.has_bare_lookups |= any(history.has_bare_lookups for history in log.histories)
        merged = 0 if self.tables else self._merged * _COSTS[self._trains][1]
        is_small = (
            saving(self._trains, tally, self._batched.calls) + merged < 0 and tally.logits <= _FEW_LOGITS
        )
        self._switch(model, log, may_stay and is_small and not tally.has_bare_lookups)
        self._left = INTERVAL * (WHILE_AS_WRITTEN if self.tables else 1)
        return result

    def _switch(self, model: nn.Module, log: CompileLog, wanted: bool) -> None:
        before, self._optimizers = self.tables, optimizers_made[0]
        self.tables = self._covered(model) if wanted else {}
        if self.tables:
            log.as_written[self._trains] = REASONS[self._trains]
        else:
            log.as_written.pop(self._trains, None)
        if self._trains:
            for status in before.values():
                status.trains_as_written = False
            for status in self.tables.values():
                status.trains_as_written, status.update_reason, status.dense_steps = True, None, 0
            if self.tables:
                watch.stop(model.parameters())
            self._has_dense_gradients = bool(before and not self.tables)

    def _covered(self, model: nn.Module) -> dict[int, Any]:
        """Nothing, unless torch's lookups and updates give the same results, and cannot be far slower."""
        modules = [module for _, module in table_modules(model)]
        weights = list(map(own_weight, modules))
        for module, weight in zip(modules, weights):
            if weight is None or why_not_weight(weight) or type(module).forward not in TORCHS_OWN:
                return {}
            if is_wrapped(weight) or not (
                weight.is_cpu and weight.dtype is torch.float32 and table_of(weight)
            ):
                return {}
        if self._trains:  # a call may yet take another branch, to a table that this one did not read
            all_values = sum(p.numel() for p in model.parameters() if table_of(p))
            if any(m.sparse or table_of(w).status.needs_batching for m, w in zip(modules, weights)):  # type: ignore[union-attr]
                return {}
            if has_row_optimizer(weights) or saving(True, Tally(table_values=all_values), 1) > 0:
                return {}
        return {id(module): table_of(weight).status for module, weight in zip(modules, weights)}  # type: ignore[union-attr]


def is_an_ordinary_call() -> bool:
    """And not one that is being looked at, or a checkpoint's, which must be repeated just as it was."""
    return not (dry_run.get() or probe.get() or torch_internals.saved_tensors_are_hooked())
