"""A sharded or pruned table: where its parts lie, and which of them is this rank's."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..sharding.group import ShardGroup, SingleProcess
from .placement import Block, Placement

if TYPE_CHECKING:
    from ..stores.pruned.store import PrunedStore


@dataclass(eq=False)
class Store:
    """What a sharded weight shares with its gradient and state."""

    name: str
    placement: Placement
    group: ShardGroup
    number: int  # the same on every rank
    kernel: str
    exchange_dtype: torch.dtype | None
    siblings: range  # the numbers of all the model's sharded tables
    pruned: PrunedStore | None = None  # `placement` is then that of the rows that are left
    calls: dict[Any, Any] = field(default_factory=dict)  # for lookups outside a graph

    @cached_property
    def block(self) -> Block:
        """This rank's part."""
        return self.placement.block(self.group.rank)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """As the model knows it, with a row for each id."""
        rows, width = self.placement.shape
        return len(self.pruned.pruner.entries) if self.pruned else rows, width

    @property
    def is_shared(self) -> bool:
        """Whether its lookups go through an exchange."""
        return not isinstance(self.group, SingleProcess)

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a matrix or vector that has a row for each id."""
        if self.pruned is None:
            return part_of(whole, self.block)
        owners = part_of(self.pruned.pruner.owners(), self.block).to(whole.device)
        return part_of(whole[owners], Block(range(len(owners)), self.block.columns))

    def __deepcopy__(self, memo: Any) -> Store:
        return self


def part_of(whole: Tensor, block: Block) -> Tensor:
    """A view of a block of the table, or of a vector with a value for each row."""
    return whole[tuple(slice(axis.start, axis.stop) for axis in block[: whole.dim()])]
