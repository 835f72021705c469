"""`Store`: where a table's rows live, and which of them an id reads.

All that differs between kinds of table is behind this class. A new kind overrides what it needs, and a
sharded table's store wraps that of the rank's own shard.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..kernels.interface import Bags, Rule, Target
from .placement import Placement


class Ids(NamedTuple):
    """Those of one lookup. They are in range, and are ours to overwrite."""

    values: Tensor
    counted: bool  # whether the store may learn from them
    times: Tensor | None = None  # how often each occurs, if not once


class StoreState(nn.Module):
    """A store's own buffers, as a submodule of its table. They are in `state_dict`, but not the model's."""


def store_buffers(model: nn.Module) -> set[str]:
    """The names of those."""
    modules = model.named_modules(remove_duplicate=False)
    return {name for path, m in modules if isinstance(m, StoreState) for name, _ in m.named_buffers(path)}


class Store:
    """This one has a row for each id, and asks no other rank. A `weight` is the table's `TableWeight`."""

    maps_ids = False  # whether `resolve` is needed
    splits_rows = False  # whether a row's columns lie on several ranks
    group: Any = None  # the `ShardGroup` that its lookups go through
    exchange_dtype: torch.dtype | None = None
    gradient_dtype: torch.dtype | None = None  # that DDP's communication hook sends gradients in
    kind, lack, remedy = "", "", ""  # for errors: what it is, what a whole read lacks, and the way out

    def __init__(self, name: str, placement: Placement, rank: int = 0) -> None:
        self.name, self.placement = name, placement  # of the rows that are stored
        self.block = placement.block(rank)  # this process's part of those
        self.shape = placement.shape  # as the model knows it, with a row for each id

    # Lookups

    def is_learning(self) -> bool:
        """Whether a lookup that needs a gradient is to be `counted` now."""
        return False

    def resolve(self, weight: Any, batch: Sequence[Ids]) -> list[Tensor]:
        """Each id's row among all that are stored. Ids may be given rows on the way."""
        return [ids.values for ids in batch]

    def padding_row(self, padding: int) -> int:
        return padding

    def pin(self, bags: Bags, feature: int) -> None:
        """These resolved ids await their gradient, for as long as `bags` lives."""

    # Training

    def after_backward(self) -> None:
        """The weight has got a gradient."""

    def before_step(self, weight: Any, optimizer: Optimizer) -> None:
        """Optimizers that call one another each announce the same step."""

    def after_step(self, weight: Any) -> None:
        """Likewise."""

    def update_split_rows(self, rule: Rule, updates: Sequence[tuple[Any, Target]]) -> None:
        """Apply a row-wise rule to all the step's weights whose stores `splits_rows`."""
        raise NotImplementedError

    def norm(self, gradient: Any, order: float) -> Tensor:
        """Of the whole gradient."""
        return torch.linalg.vector_norm(gradient.local, order, dtype=torch.float32)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        """In place, over the processes that share the table."""

    # Whole tables

    def row_of_each_id(self) -> Tensor | None:
        """None where that is the id itself."""
        return None

    def part_of(self, by_id: Tensor) -> Tensor:
        """This process's part of a matrix or vector that has a row for each id."""
        return self.block.of(by_id)

    def first_rows(self, weight: Tensor, device: torch.device) -> Tensor | None:
        """What it is to hold of a plain weight. None leaves one that is on `meta` to be initialised."""
        if weight.is_meta:
            return None
        return self.part_of(weight.detach()).clone(memory_format=torch.contiguous_format)

    def gather(self, local: Tensor, device: torch.device) -> Tensor:
        """A copy of all the stored rows, given this process's. All that share the table must call it."""
        return local.to(device, copy=True)

    # Its module

    def attach(self, module: Any) -> None:
        """The module's weight has just been given to this store."""

    def detach(self) -> None:
        """The weight is about to be plain again."""

    def plain_module(self, module: Any) -> nn.Module:
        """What is to stand for a module whose weight is a plain tensor of the stored rows again."""
        return module

    def figures(self, weight: Tensor) -> dict[str, Any] | None:
        """For the report."""
        return None


PLAIN = Store("", Placement("replicated", (0, 0)))  # of every tensor that simply holds its own values
