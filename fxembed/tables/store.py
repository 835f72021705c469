"""`Store`: where a table's rows live, and which of them an id reads.

All that differs between kinds of table is behind this class. A new kind overrides what it needs, and a
sharded table's store wraps that of the rank's own shard.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.id_map import Ids
from ..kernels.interface import NO_PADDING, Bags, Rule, Target
from .memory import ON_DEVICE, Memory
from .placement import Placement
from .recipes import Recipe

answering_peers = ContextVar("answering_peers", default=False)  # whether this thread answers other ranks


class StoreState(nn.Module):
    """A store's own buffers, as a submodule of its table. They are in `state_dict`, but not the model's."""

    def _convert(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """They follow the table to another device, but keep their dtypes, even under `module.type()`."""
        buffers = torch_internals.own_buffers(self)
        for name, buffer in buffers.items():
            buffers[name] = buffer.to(function(buffer.new_empty(0)).device)
        return self

    vars()[torch_internals.CONVERSION] = _convert


def store_buffers(model: nn.Module) -> set[str]:
    """The names of those."""
    modules = model.named_modules(remove_duplicate=False)
    return {name for path, m in modules if isinstance(m, StoreState) for name, _ in m.named_buffers(path)}


class SavedRows:
    """For a backward pass that reads the table."""

    copy: Tensor | None = None  # of this process's part as it was, if the store has since refilled a row


class Store:
    """This one has a row for each id, and asks no other rank. A `weight` is the table's `TableWeight`."""

    maps_ids = False  # whether `resolve` is needed
    # If so, its weight's shape says nothing of its ids, and each holder has a range of rows that it fills.
    takes_any_id = False
    memory: Memory = ON_DEVICE
    padding = NO_PADDING  # the module's id, if it maps ids
    partitions = 1  # by hash, which the holders share if it takes any id
    is_column_sharded = False  # whether a row's columns lie on several ranks
    group: Any = None  # the `ShardGroup` that its lookups go through
    exchange_dtype: torch.dtype | None = None
    gradient_dtype: torch.dtype | None = None  # that DDP's communication hook sends gradients in
    kind, remedy = "", ""  # for errors: what it is, and the way out
    is_updating = False  # whether an optimizer is at work on it, as then it is on every rank

    def __init__(self, name: str, placement: Placement, rank: int = 0) -> None:
        self.name, self.placement = name, placement  # of the rows that are stored
        self.block = placement.block(rank)  # this process's part of those
        self.shape = placement.shape  # as the model knows it, with a row for each id

    # Lookups

    def is_learning(self) -> bool:
        """Whether a lookup that needs a gradient is to be `counted` now."""
        return False

    @staticmethod
    def resolve(batches: Sequence[tuple[Any, Sequence[Ids]]]) -> None:
        """Put each id's row, among all that are stored, in its place. Ids may be given rows on the way.

        It takes all of a call's weights that have this kind of store, each with its lookups.
        """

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

    def fit(self, weight: Any, state: Tensor, start: float) -> Tensor | None:
        """Its local part of some optimizer state, if the shapes alone do not tell. New rows have `start`."""
        return None

    def before_update(self, weight: Any, optimizer: Optimizer, is_first: bool) -> None:
        """In a step, after the user's hooks and closure. `is_first`: of the optimizer's tables."""

    def after_update(self, weight: Any, optimizer: Optimizer) -> None:
        """Before the user's hooks."""

    def update_split_rows(self, rule: Rule, updates: Sequence[tuple[Any, Target]]) -> None:
        """Apply a row-wise rule to all the step's weights that are sharded by column."""
        raise NotImplementedError

    def norm(self, gradient: Any, order: float) -> Tensor:
        """Of the whole gradient."""
        return torch.linalg.vector_norm(gradient.local, order, dtype=torch.float32)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        """In place, over the processes that share the table."""

    def meet_in_backward(self, alike: Sequence[int], own: Sequence[int] = ()) -> list[Sequence[int]]:
        """Every rank's `own` numbers. It raises unless all are at the same read, which `alike` describes."""
        return [own]

    # Scoring against the whole table

    def meet_to_score(self, error: Exception | None) -> None:
        """All ranks are about to, with gradients. If any has an error, they all raise."""

    def save_for_backward(self) -> SavedRows:
        return SavedRows()

    def exchange(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """An all-to-all of small objects: given those for each rank, it returns those from each."""
        return dict(values)

    # Reads and writes outside lookups. The `tensor` is the weight, or any other that is stored as that is.

    def collect(self, tensor: Any, task: Callable[[Any], Tensor]) -> dict[int, Tensor]:
        """By the holder's rank: `task` of the tensor there. It needs no matching call."""
        return {0: task(tensor)}

    def ask(self, tensors: Sequence[Any], tasks: Mapping[int, Callable[..., Any]]) -> dict[int, Any]:
        """By rank: its task, run there on these tensors as they are at this point of the program."""
        return {rank: task(*tensors) for rank, task in tasks.items()}

    def recipe_of(self, tensor: Any, blank: bool = False, searches: bool = False) -> Recipe | None:
        """None if no other rank can be told of it.

        blank: its values do not matter.
        searches: whether to look among all the process's optimizers, which is slow.
        """
        return None

    def is_readable(self, tensor: Any) -> bool:
        """Whether other ranks can still find or compute their parts of it."""
        return False

    def checksum_of(self, tensor: Any) -> int:
        """Of how it was computed."""
        return 0

    def writing(self, tensor: Any, rows: Tensor | None, redo: Any) -> AbstractContextManager[None]:
        """Around a write to these local rows, or all. `redo(tensor)` would make it on another rank."""
        return nullcontext()

    def note_gradient(self) -> None:
        """The weight's `.grad` is complete, or has been replaced."""

    def note_new_memory(self) -> None:
        """The weight may have, as for another dtype."""

    def rows_of(self, tensor: Any, ids: Tensor, to_write: bool = False) -> Tensor:
        """Among all that are stored. `to_write`: just this process's need be right."""
        if len(bad := ids[(ids < 0) | (ids >= self.shape[0])]):
            raise IndexError(
                f"Id {int(bad[0])} is out of range for table {self.name!r}, which has {self.shape[0]} rows."
            )
        return ids.long() if (rows := self.row_of_each_id()) is None else rows[ids].long()

    def in_use(self) -> slice:
        """Those of this process's rows that are not just room to grow into."""
        return slice(None)

    def ids_in_use(self) -> Tensor:
        """If it `takes_any_id`: those of the rows `in_use`, on the host, but for the fallback, which is
        first.
        """
        raise NotImplementedError

    # Whole tables

    def require_whole(self, use: str) -> None:
        """Raise unless all its rows make up one matrix."""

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
        return self.memory.copy_of(self.part_of(weight.detach()))

    def gather(self, local: Tensor, device: torch.device) -> Tensor:
        """A copy of all the stored rows, given this process's. All that share the table must call it."""
        return local.to(device, copy=True)

    # Its module

    def attach(self, module: Any, tied: list[Any]) -> None:
        """The module's weight, which the `tied` ones share, has just been given to this store."""

    def detach(self) -> None:
        """The weight is about to be plain again."""

    def gather_to_restore(self, weight: Any) -> Tensor | None:
        """The rows for `plain_module`, unless they are all that are stored. All ranks must call it."""
        return None

    def plain_module(self, module: Any) -> nn.Module:
        """What is to stand for a module whose weight is a plain tensor of the stored rows again."""
        return module

    def figures(self, weight: Tensor) -> dict[str, Any]:
        """For the report, by section."""
        return {}


PLAIN = Store("", Placement("replicated", (0, 0)))  # of every tensor that simply holds its own values
