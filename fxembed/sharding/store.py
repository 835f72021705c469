"""`ShardedStore`: a table whose rows lie on several ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tables.store import Store
from ..tables.weight import TableWeight
from .column_update import update_across_columns
from .ddp import retire_wrappers
from .group import ShardGroup


class ShardedStore(Store):
    """`number` is the same on every rank, and `siblings` are those of all the model's sharded tables."""

    group: ShardGroup
    update_split_rows = staticmethod(update_across_columns)

    def __init__(
        self,
        shard: Store,
        group: ShardGroup,
        number: int,
        siblings: range,
        exchange_dtype: torch.dtype | None,
    ) -> None:
        for name in {*vars(Store), "name", "placement", "block", "shape"} - {*vars(ShardedStore)}:
            if not name.startswith("_"):  # the store of this rank's shard answers all that this does not
                setattr(self, name, getattr(shard, name))
        self._shard, self.group, self.exchange_dtype = shard, group, exchange_dtype
        self.number, self.siblings = number, siblings
        kind, holders = self.placement.kind, self.placement.ranks
        self.splits_rows = kind == "column_wise" and len(holders) > 1
        # Every rank keeps a mapping of ids whole, so every rank is sent all of them.
        self.splits_ids = kind == "row_wise" and len(holders) > 1 and not self.maps_ids
        self.destinations: Sequence[int] = range(group.size) if self.maps_ids else holders
        self.kind, self.lack = shard.kind or f"sharded ({kind})", shard.lack or "no rank has all of it"
        self.remedy = shard.remedy or (
            f"To use its weight directly, pass `plan=fxembed.plan(model, sharding={{{self.name!r}: "
            "'replicated'})` to `transform`; for a copy, call `fxembed.full_state_dict(model)` on every rank"
        )

    def attach(self, module: Any) -> None:
        self.group.weights[self.number] = module.weight
        self._shard.attach(module)

    def detach(self) -> None:
        del self.group.weights[self.number]
        retire_wrappers(self)
        self._shard.detach()

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        self.group.all_reduce(tensor, op)

    def gather(self, local: Tensor, device: torch.device) -> Tensor:
        whole = torch.empty(self.placement.shape[: local.dim()], dtype=local.dtype, device=device)
        if self.placement.kind == "replicated":
            whole.copy_(local)
        for rank, block in self.placement.blocks.items():
            place = block.of(whole)
            direct = place.is_contiguous() and place.device == local.device
            part = place if direct else local.new_empty(place.shape)
            self.group.broadcast(part.copy_(local) if rank == self.group.rank else part, rank)
            place.copy_(part)
        return whole

    def norm(self, gradient: TableWeight, order: float) -> Tensor:
        """Clipping asks table by table, so the first question gets the answers for all in one collective."""
        group, key = self.group, (gradient.writes[0], order)
        if gradient.known_norm is None or gradient.known_norm[:2] != key:
            others = (group.weights[n].grad for n in self.siblings if n in group.weights)
            gradients: Sequence[TableWeight] = [other for other in others if other is not None]
            if not any(other is gradient for other in gradients):
                gradients = [gradient]
            norms = torch.stack([self._local_norm(other, order) for other in gradients])
            if order == math.inf:
                both = torch.stack([norms.nan_to_num(0, math.inf), norms.isnan()])  # a maximum may drop a NaN
                group.all_reduce(both, dist.ReduceOp.MAX)
                norms = both[0].masked_fill(both[1] > 0, math.nan)
            else:
                group.all_reduce(powers := norms**order)
                norms = powers ** (1 / order)
            for other, norm in zip(gradients, norms):
                other.known_norm = (*key, norm)
        assert gradient.known_norm is not None
        return gradient.known_norm[2]

    def _local_norm(self, gradient: TableWeight, order: float) -> Tensor:
        if not gradient.local.numel() or (gradient.store.placement.kind == "replicated" and self.group.rank):
            return torch.zeros((), dtype=torch.float64, device=gradient.device)
        return super().norm(gradient, order).double()


def shard_stores(
    shards: Mapping[str, Store], group: ShardGroup, exchange_dtype: torch.dtype | None
) -> dict[str, Store]:
    """Share a model's stores, by path, with the other ranks. Each must do the same."""
    numbers = range(group.tables_numbered, group.tables_numbered + len(shards))
    group.tables_numbered = numbers.stop
    if any(shard.shape[0] >= 2**31 for shard in shards.values()):
        group.id_dtype = torch.int64
    return {
        path: ShardedStore(shards[path], group, number, numbers, exchange_dtype)
        for path, number in zip(sorted(shards), numbers)
    }
