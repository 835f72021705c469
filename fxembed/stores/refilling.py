"""`RefillingStore`: rows that change hands, and get fresh weights and optimizer state."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.id_map import Change, Refill
from ..kernels.interface import NO_PADDING, Bags
from ..kernels.remap import refill
from ..optim.lagging import overwriting
from ..optim.state import first_values
from ..tables.placement import Placement
from ..tables.store import SavedRows, Store
from ..tables.table import dry_run
from ..tables.weight import TableWeight, is_wrapped


class RefillingStore(Store):
    """What pruned and dynamic tables have in common."""

    maps_ids = True
    row_of_padding: int

    def __init__(self, name: str, placement: Placement, rank: int) -> None:
        super().__init__(name, placement, rank)
        self._sources: dict[Any, Tensor] = {}  # for `Refill`s
        self._awaits_backward = False  # of a counted forward pass
        self._is_stepping = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unreset: list[Change] = []  # rows that were given out before any optimizer was known
        self._saved: weakref.WeakSet[SavedRows] = weakref.WeakSet()
        self._pinned: weakref.WeakKeyDictionary[Bags, list[int]] = weakref.WeakKeyDictionary()  # features

    def is_training(self) -> bool:
        """Whether its module is."""
        raise NotImplementedError

    def end_step(self, weight: TableWeight, patience: int) -> None:
        """Reassign rows, if so many intervals have passed."""
        raise NotImplementedError

    def before_load(self, module: Any, state: dict[str, Any], prefix: str) -> None:
        """Make the entries for `load_state_dict` fit the table."""
        raise NotImplementedError

    def is_learning(self) -> bool:
        """In backward, a lookup is a checkpoint's repeat."""
        if not self.is_training():
            return False
        if torch_internals.in_reentrant_checkpoint():
            raise RuntimeError(
                f"A {self.kind} table cannot learn its ids under a reentrant checkpoint, whose first pass "
                "looks like evaluation. Pass `use_reentrant=False`."
            )
        return not dry_run.get() and torch_internals.backward_number() < 0

    def padding_row(self, padding: int) -> int:
        if padding not in (NO_PADDING, self.padding):
            raise ValueError(
                f"Table {self.name!r} is {self.kind}, so a lookup's padding_idx must be the module's own."
            )
        return NO_PADDING if padding == NO_PADDING else self.row_of_padding

    def pin(self, bags: Bags, feature: int) -> None:
        self._pinned.setdefault(bags, []).append(feature)

    def save_for_backward(self) -> SavedRows:
        self._saved.add(saved := SavedRows())
        return saved

    def after_backward(self) -> None:
        self._awaits_backward = False

    def before_step(self, weight: TableWeight, optimizer: Optimizer) -> None:
        self._is_stepping = True
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            while self._unreset:
                run_refills(weight, self._resets(weight, optimizer, self._unreset.pop()))

    def after_step(self, weight: TableWeight) -> None:
        with torch_internals.without_torch_function():
            counts, self._is_stepping = self._is_stepping and weight.grad is not None, False
        if counts:  # a forward pass that is still open gets a further interval, then loses those gradients
            self.end_step(weight, 1 + self._awaits_backward)

    def attach(self, module: Any, tied: list[Any]) -> None:
        module.register_load_state_dict_pre_hook(_before_load)

    def __deepcopy__(self, memo: Any) -> Store:
        return self

    def _refills(self, weight: TableWeight, fresh: Refill) -> list[Refill]:
        """With those of the state.

        They leave version counters alone, since no open lookup has read the rows.
        """
        if waiting := list(self._saved):
            copy, self._saved = weight.local.detach().clone(), weakref.WeakSet()
            for saved in waiting:
                saved.copy = copy
        refills = [fresh]
        for optimizer in self._optimizers:
            refills += self._resets(weight, optimizer, fresh.change)
        if not self._optimizers:
            self._unreset.append(fresh.change)
        return refills

    def _resets(self, weight: TableWeight, optimizer: Optimizer, change: Change) -> list[Refill]:
        refills = []
        for state, value in first_values(optimizer, weight):
            if (key := (value, state.shape[1:], state.dtype, state.device)) not in self._sources:
                self._sources[key] = torch.full(
                    (1, *state.shape[1:]), value, dtype=state.dtype, device=state.device
                )
            refills.append(Refill(state, self.block.rows.start, change, self._sources[key]))
        return refills

    def _drop_gradients(self, weight: TableWeight, change: Change) -> None:
        """Those that open lookups would give to these rows."""
        count, rows = len(weight.local), change.rows - self.block.rows.start
        moved = torch.zeros(count + 2, dtype=torch.bool, device=weight.device)  # the last is for NO_PADDING
        moved.index_fill_(0, rows.where((rows >= 0) & (rows < count), count), True)
        for bags, features in list(self._pinned.items()):
            for index in features:
                ids = bags.of(index)[0]
                ids.masked_fill_(moved[ids], bags.layout.features[index].padding)


def run_refills(weight: TableWeight, refills: list[Refill]) -> None:
    refill(overwriting(refills), weight.table.kernel == "reference")


def shard_of(weight: Any) -> Any:
    """The store of the rows that this process holds."""
    return getattr(store := weight.table.store, "shard", store)


def _before_load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """It holds no store, so that the module can be copied and pickled."""
    if is_wrapped(module.weight) and f"{prefix}weight" in state:
        shard_of(module.weight).before_load(module, state, prefix)
