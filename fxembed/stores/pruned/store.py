"""A pruned table's rows as they change hands: fresh weights, fresh optimizer state, and the right moment."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import torch_internals
from ...kernels.interface import NO_PADDING, Bags
from ...optim.state import fit_state
from ...tables.init import Init, seeded
from ...tables.store import Store
from ...tables.table import counting
from ...tables.weight import TableWeight
from .pruner import STEPS, Change, Ids, Pruner

_STARTS = 61  # the vectors that fresh rows start from, by id
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}  # state that does not start at 0


class PrunedStore:
    """What a pruned `Store` has beyond others. `init` is `transform`'s."""

    def __init__(self, pruner: Pruner, init: Init | None) -> None:
        self.pruner, self._init = pruner, init
        self._starts: Tensor | None = None
        self.awaits_backward = False  # of a counted forward pass
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unreset: list[Tensor] = []  # rows that were given out before any optimizer was known
        self._in_use: weakref.WeakKeyDictionary[Bags, list[int]] = weakref.WeakKeyDictionary()  # features
        _install_hooks()

    def counts_now(self) -> bool:
        """Whether a lookup that needs a gradient is training. In backward it is a checkpoint's repeat."""
        if self.pruner.training and torch_internals.in_reentrant_checkpoint():
            raise RuntimeError(
                "A pruned table cannot learn its ids under a reentrant checkpoint, whose first pass looks "
                "like evaluation. Pass `use_reentrant=False`."
            )
        return self.pruner.training and counting.on and torch_internals.backward_number() < 0

    def padding_row(self, padding: int, name: str) -> int:
        if padding not in (NO_PADDING, self.pruner.padding):
            raise ValueError(f"Table {name!r} is pruned, so a lookup's padding_idx must be the module's own.")
        return NO_PADDING if padding == NO_PADDING else self.pruner.usable

    def map(self, weight: TableWeight, batch: Sequence[Ids], in_place: bool = False) -> list[Tensor]:
        with torch_internals.profiled("fxembed::map_ids"):
            rows, change = self.pruner.map(batch, weight.table.kernel == "reference", in_place)
            self.awaits_backward |= any(ids.counted for ids in batch)
            if change is not None:
                self._start_afresh(weight, change)
            return rows

    def note_use(self, bags: Bags, feature: int) -> None:
        self._in_use.setdefault(bags, []).append(feature)

    def fresh(self, table: Store, ids: Tensor) -> Tensor:
        """The vectors that these ids start from, in this rank's columns."""
        if self._starts is None:
            rows, width = table.placement.shape
            starts = torch.empty(_STARTS, width, dtype=torch.float32, device="cpu")
            if self._init is None:
                starts.uniform_(-(rows**-0.5), rows**-0.5, generator=torch.Generator().manual_seed(rows))
            else:
                with seeded(table.name, 0):
                    self._init(table.name, starts)
            self._starts = starts[:, table.block.columns.start : table.block.columns.stop].contiguous()
        return self._starts.to(ids.device).index_select(0, ids % _STARTS)

    def forget_changes(self) -> None:
        """For a load, which undoes them. The optimizer state that comes with it must not be reset."""
        self._unreset.clear()

    def before_step(self, weight: TableWeight, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            while self._unreset:
                _reset_state(optimizer, weight, self._unreset.pop())

    def after_step(self, weight: TableWeight) -> None:
        progress = self.pruner.tallies
        progress[STEPS] += 1
        # A forward pass that is still open gets a further interval to close, and then loses those gradients.
        if progress[STEPS] >= self.pruner.interval * (1 + self.awaits_backward):
            with torch_internals.profiled("fxembed::prune"):
                change = self.pruner.reassign(weight.table.kernel == "reference")
                moved = torch.zeros(len(weight.local) + 1, dtype=torch.bool, device=weight.device)
                moved[self._start_afresh(weight, change)] = True
                for bags, features in list(self._in_use.items()):
                    for index in features:
                        ids = bags.of(index)[0]
                        ids.masked_fill_(moved[ids], bags.layout.features[index].padding)

    def _start_afresh(self, weight: TableWeight, change: Change) -> Tensor:
        """Returns those of the rows that this rank holds, counted from its first."""
        local_rows, (rows, ids) = weight.table.block.rows, change
        if len(local_rows) < weight.table.placement.shape[0]:
            here = (rows >= local_rows.start) & (rows < local_rows.stop)
            rows, ids = rows[here] - local_rows.start, ids[here]
        piece = 1 << (12 if rows.is_cpu else 16)  # on the CPU, small enough to stay in the cache
        for some_rows, some_ids in zip(rows.split(piece), ids.split(piece)):
            # Through `.data`, since no lookup that awaits its backward has read these rows.
            weight.local.data.index_copy_(0, some_rows, self.fresh(weight.table, some_ids).to(weight.dtype))
        for optimizer in self._optimizers:
            _reset_state(optimizer, weight, rows)
        if not self._optimizers:
            self._unreset.append(rows)
        return rows


def _reset_state(optimizer: Optimizer, weight: TableWeight, rows: Tensor) -> None:
    fit_state(optimizer)  # it may have been loaded since its last step
    for key, value in optimizer.state.get(weight, {}).items():
        if isinstance(value, TableWeight):
            start = 0.0
            if option := _FIRST_VALUES.get(key):
                group = next(g for g in optimizer.param_groups if any(p is weight for p in g["params"]))
                start = float(group.get(option, 0))
            value.local.index_fill_(0, rows, start)


@functools.cache
def _install_hooks() -> None:
    def stepping(optimizer: Optimizer) -> list[tuple[PrunedStore, TableWeight]]:
        weights = (p for group in optimizer.param_groups for p in group["params"] if type(p) is TableWeight)
        return [(weight.table.pruned, weight) for weight in weights if weight.table.pruned]

    @torch_internals.outside_dynamo
    def before(optimizer: Optimizer, *_: Any) -> None:
        if pruned := stepping(optimizer):
            fit_state(optimizer)
        for rows, weight in pruned:
            rows.before_step(weight, optimizer)

    @torch_internals.outside_dynamo
    def after(optimizer: Optimizer, *_: Any) -> None:
        for rows, weight in stepping(optimizer):
            if weight.grad is not None:
                rows.after_step(weight)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
