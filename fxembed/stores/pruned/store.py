"""`PrunedStore`: a table with fewer rows than ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals
from ...kernels.id_map import Change, Ids, Refill
from ...kernels.remap import remap
from ...tables.init import Init, seeded
from ...tables.placement import Block, Placement
from ...tables.table import check_ids
from ...tables.weight import TableWeight, wrap_like
from ...utils.devices import is_capturing, refuse_capture
from ..refilling import RefillingStore, run_refills, shard_of
from ..restored import restored_module
from .pruner import Pruner

_STARTS = 61  # the vectors that fresh rows start from, by id


class PrunedStore(RefillingStore):
    """`init` is `transform`'s."""

    kind = "pruned"
    remedy = "To have a plain weight, leave it out of `prune=`"

    def __init__(self, name: str, placement: Placement, rank: int, pruner: Pruner, init: Init | None) -> None:
        super().__init__(name, placement, rank)
        self.pruner, self._init, self.shape = pruner, init, (len(pruner.entries), placement.shape[1])
        self.padding, self.row_of_padding = pruner.padding, pruner.usable
        self._starts: Tensor | None = None

    def is_training(self) -> bool:
        return self.pruner.training

    @staticmethod
    def resolve(batches: Sequence[tuple[TableWeight, Sequence[Ids]]]) -> None:
        stores: list[Any] = [shard_of(weight) for weight, _ in batches]
        maps, refills = [store.pruner.for_kernels(batch) for store, (_, batch) in zip(stores, batches)], []
        plain = batches[0][0].table.kernel == "reference"
        if is_capturing(device := maps[0].entries.device):
            for store in (store for store, m in zip(stores, maps) if any(ids.counted for ids in m.batch)):
                refuse_capture(device, f"table {store.name!r} is pruned, and the host ends its intervals")
        for store, (weight, batch), change in zip(stores, batches, remap(maps, plain)):
            store._awaits_backward |= any(ids.counted for ids in batch)
            if change is not None:
                refills += store._refills_for(weight, change)
        run_refills(batches[0][0], refills)

    def end_step(self, weight: TableWeight, patience: int) -> None:
        if self.pruner.count_step() >= self.pruner.interval * patience:
            check_ids([weight.table.status])  # a step with a bad id must move no row
            with torch_internals.profiled("fxembed::prune"):
                change = self.pruner.reassign(weight.table.kernel == "reference")
                run_refills(weight, self._refills_for(weight, change))
                self._drop_gradients(weight, change)

    def row_of_each_id(self) -> Tensor:
        return self.pruner.row_of_each_id()

    def part_of(self, by_id: Tensor) -> Tensor:
        owners = self.block.of(self.pruner.owners()).to(by_id.device)
        return Block(range(len(owners)), self.block.columns).of(by_id[owners])

    def first_rows(self, weight: Tensor, device: torch.device) -> Tensor:
        """The fallback row starts as the mean of the vectors that it stands for."""
        pruner, (rows, columns) = self.pruner.to(device), self.block
        if weight.is_meta:
            local = self.memory.full((len(rows), len(columns)), 0, weight.dtype, device)
            start = self._fresh(local)[0]
        else:
            local = self.memory.copy_of(self.part_of(weight.detach()))
            total = torch.zeros(weight.shape[1], device=device)
            for vectors, entries in zip(weight.detach().split(1 << 16), pruner.entries.split(1 << 16)):
                total += vectors[entries >= 0].float().sum(0)
            start = total[columns.start : columns.stop] / (pruner.entries >= 0).sum().clamp(min=1)
        if rows and rows.stop == self.placement.shape[0]:
            local[-1] = start
        return local

    def attach(self, module: Any, tied: list[Any]) -> None:
        module.pruner = self.pruner.train(module.training)
        super().attach(module, tied)

    def plain_module(self, module: Any) -> nn.Module:
        return restored_module(module, self.row_of_each_id())

    def figures(self, weight: Tensor) -> dict[str, Any]:
        ids, rows = self.shape[0], self.placement.shape[0]
        before, after = sizes(ids, rows, weight.shape[1] * weight.itemsize)
        figures = {"ids": ids, "rows": rows, "bytes_before": before, "bytes_after": after}
        return {"pruning": figures | self.pruner.figures()}

    def before_load(self, module: Any, state: dict[str, Any], prefix: str) -> None:
        """Take the rows as one process saves them, or the whole table as the untransformed model does."""
        weight, given = module.weight, state[key := f"{prefix}weight"]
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

    def _refills_for(self, weight: TableWeight, change: Change) -> list[Refill]:
        return self._refills(
            weight, Refill(weight.local, self.block.rows.start, change, self._fresh(weight.local))
        )


def sizes(ids: int, rows: int, row_bytes: int) -> tuple[int, int]:
    """The bytes of a table's weights: whole, and pruned with its bookkeeping."""
    return ids * row_bytes, rows * row_bytes + 4 * (ids + rows)
