"""`PrunedStore`: rows as they change hands, with fresh weights and optimizer state, at the right moment."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import torch_internals
from ...kernels.id_map import Change, Ids, Refill
from ...kernels.interface import NO_PADDING, Bags
from ...kernels.remap import refill, remap
from ...optim.lagging import overwriting
from ...optim.state import first_values
from ...tables.init import Init, seeded
from ...tables.placement import Block, Placement
from ...tables.store import SavedRows, Store
from ...tables.table import check_ids, dry_run
from ...tables.weight import TableWeight, is_wrapped, wrap_like
from ...utils.devices import is_capturing, refuse_capture
from .plain import as_plain_module
from .pruner import Pruner

_STARTS = 61  # the vectors that fresh rows start from, by id


class PrunedStore(Store):
    """`init` is `transform`'s."""

    maps_ids = True
    kind = "pruned"
    remedy = "To have a plain weight, leave it out of `prune=`"

    def __init__(self, name: str, placement: Placement, rank: int, pruner: Pruner, init: Init | None) -> None:
        super().__init__(name, placement, rank)
        self.pruner, self._init, self.shape = pruner, init, (len(pruner.entries), placement.shape[1])
        self._starts: Tensor | None = None
        self._sources: dict[Any, Tensor] = {}  # for `Refill`s
        self._awaits_backward = False  # of a counted forward pass
        self._is_stepping = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unreset: list[Change] = []  # rows that were given out before any optimizer was known
        self._saved: weakref.WeakSet[SavedRows] = weakref.WeakSet()
        self._pinned: weakref.WeakKeyDictionary[Bags, list[int]] = weakref.WeakKeyDictionary()  # features

    def is_learning(self) -> bool:
        """In backward, a lookup is a checkpoint's repeat."""
        if self.pruner.training and torch_internals.in_reentrant_checkpoint():
            raise RuntimeError(
                "A pruned table cannot learn its ids under a reentrant checkpoint, whose first pass looks "
                "like evaluation. Pass `use_reentrant=False`."
            )
        return self.pruner.training and not dry_run.get() and torch_internals.backward_number() < 0

    @staticmethod
    def resolve(batches: Sequence[tuple[TableWeight, Sequence[Ids]]]) -> None:
        stores: list[Any] = [getattr(weight.store, "shard", weight.store) for weight, _ in batches]
        maps, refills = [store.pruner.for_kernels(batch) for store, (_, batch) in zip(stores, batches)], []
        plain = batches[0][0].table.kernel == "reference"
        if is_capturing(device := maps[0].entries.device):
            for store in (store for store, m in zip(stores, maps) if any(ids.counted for ids in m.batch)):
                refuse_capture(device, f"table {store.name!r} is pruned, and the host ends its intervals")
        for store, (weight, batch), change in zip(stores, batches, remap(maps, plain)):
            store._awaits_backward |= any(ids.counted for ids in batch)
            if change is not None:
                refills += store._refills(weight, change)
        refill(overwriting(refills), plain)

    def padding_row(self, padding: int) -> int:
        if padding not in (NO_PADDING, self.pruner.padding):
            raise ValueError(
                f"Table {self.name!r} is pruned, so a lookup's padding_idx must be the module's own."
            )
        return NO_PADDING if padding == NO_PADDING else self.pruner.usable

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
                refill(
                    overwriting(self._resets(weight, optimizer, self._unreset.pop())),
                    weight.table.kernel == "reference",
                )

    def after_step(self, weight: TableWeight) -> None:
        counts, self._is_stepping = self._is_stepping and weight.grad is not None, False
        # A forward pass that is still open gets a further interval to close, and then loses those gradients.
        if counts and self.pruner.count_step() >= self.pruner.interval * (1 + self._awaits_backward):
            check_ids([weight.table.status])  # a step with a bad id must move no row
            with torch_internals.profiled("fxembed::prune"):
                change = self.pruner.reassign(plain := weight.table.kernel == "reference")
                refill(overwriting(self._refills(weight, change)), plain)
                moved = torch.zeros(self.placement.shape[0], dtype=torch.bool, device=weight.device)
                moved = F.pad(self.block.of(moved.index_fill_(0, change.rows, True)), (0, 1))
                for bags, features in list(self._pinned.items()):
                    for index in features:
                        ids = bags.of(index)[0]
                        ids.masked_fill_(moved[ids], bags.layout.features[index].padding)

    def row_of_each_id(self) -> Tensor:
        return self.pruner.row_of_each_id()

    def part_of(self, by_id: Tensor) -> Tensor:
        owners = self.block.of(self.pruner.owners()).to(by_id.device)
        return Block(range(len(owners)), self.block.columns).of(by_id[owners])

    def first_rows(self, weight: Tensor, device: torch.device) -> Tensor:
        """The fallback row starts as the mean of the vectors that it stands for."""
        pruner, (rows, columns) = self.pruner.to(device), self.block
        if weight.is_meta:
            local = torch.zeros(len(rows), len(columns), dtype=weight.dtype, device=device)
            start = self._fresh(local)[0]
        else:
            local, total = self.part_of(weight.detach()).clone(), torch.zeros(weight.shape[1], device=device)
            for vectors, entries in zip(weight.detach().split(1 << 16), pruner.entries.split(1 << 16)):
                total += vectors[entries >= 0].float().sum(0)
            start = total[columns.start : columns.stop] / (pruner.entries >= 0).sum().clamp(min=1)
        if rows and rows.stop == self.placement.shape[0]:
            local[-1] = start
        return local

    def attach(self, module: Any) -> None:
        module.pruner = self.pruner.train(module.training)
        module.register_load_state_dict_pre_hook(_before_load)

    def plain_module(self, module: Any) -> nn.Module:
        return as_plain_module(module, self.row_of_each_id())

    def figures(self, weight: Tensor) -> dict[str, Any]:
        ids, rows = self.shape[0], self.placement.shape[0]
        before, after = sizes(ids, rows, weight.shape[1] * weight.itemsize)
        return {
            "ids": ids,
            "rows": rows,
            "bytes_before": before,
            "bytes_after": after,
        } | self.pruner.figures()

    def __deepcopy__(self, memo: Any) -> Store:
        return self

    def before_load(self, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Take the rows as one process saves them, or the whole table as the untransformed model does."""
        weight, given = module.weight, state.get(key := f"{prefix}weight")
        if given is None:
            return
        if (progress := state.get(f"{prefix}pruner.progress")) is not None:
            self.pruner.check_format(progress)
            self._unreset.clear()  # the optimizer state that comes with the load must not be reset
            if torch_internals.is_plain(given) and given.shape == self.placement.shape:
                state[key] = wrap_like(weight, self.block.of(given))
        elif given.shape == weight.shape:
            if torch_internals.is_plain(given):
                self.pruner.lend_rows()
                state[key] = wrap_like(weight, self.first_rows(given.to(weight.device), weight.device))
            state.update(self.pruner.state_dict(prefix=f"{prefix}pruner."))

    def _fresh(self, like: Tensor) -> Tensor:
        """The vectors that rows start from, in this rank's columns."""
        if self._starts is None:
            rows, width = self.placement.shape
            starts = torch.empty(_STARTS, width, dtype=torch.float32, device="cpu")
            if self._init is None:
                starts.uniform_(-(rows**-0.5), rows**-0.5, generator=torch.Generator().manual_seed(rows))
            else:
                with seeded(self.name, 0):
                    self._init(self.name, starts)
            self._starts = starts[:, self.block.columns.start : self.block.columns.stop].contiguous()
        if (key := (like.device, like.dtype)) not in self._sources:
            self._sources[key] = self._starts.to(*key)
        return self._sources[key]

    def _refills(self, weight: TableWeight, change: Change) -> list[Refill]:
        """They leave version counters alone, since no lookup that awaits its backward has read these rows."""
        if waiting := list(self._saved):
            copy, self._saved = weight.local.detach().clone(), weakref.WeakSet()
            for saved in waiting:
                saved.copy = copy
        refills = [Refill(weight.local, self.block.rows.start, change, self._fresh(weight.local))]
        for optimizer in self._optimizers:
            refills += self._resets(weight, optimizer, change)
        if not self._optimizers:
            self._unreset.append(change)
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


def _before_load(module: Any, *args: Any) -> None:
    """It holds no store, so that the module can be copied and pickled."""
    if is_wrapped(module.weight):
        store = module.weight.store
        getattr(store, "shard", store).before_load(module, *args)


def sizes(ids: int, rows: int, row_bytes: int) -> tuple[int, int]:
    """The bytes of a table's weights: whole, and pruned with its bookkeeping."""
    return ids * row_bytes, rows * row_bytes + 4 * (ids + rows)
