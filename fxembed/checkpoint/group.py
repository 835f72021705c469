"""The processes that save or load a model together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compiler.capture import captured_methods
from ..sharding.group import ShardGroup
from ..tables.table import tables_of


class CheckpointGroup:
    """The ranks that `transform` spanned, or else those of a DDP wrapper, or else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected the model, an nn.Module, but got {type(model).__name__}.")
        spans = [t.store.group for t in tables_of(model)] + [m.group for m in captured_methods(model)]
        found = [group for group in spans if group is not None and group.size > 1] or [
            ShardGroup.of(module.process_group)
            for module in model.modules()
            if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1
        ]
        if len(groups := {tuple(group.members) for group in found}) > 1:
            raise ValueError(
                f"Parts of the model span different ranks, {sorted(groups)}. Pass each by itself."
            )
        self._group = found[0] if found else None
        self.rank: int = found[0].rank if found else 0
        self.size: int = found[0].size if found else 1

    @contextmanager
    def together(self) -> Iterator[None]:
        """All wait at the end of the block, and raise if one did. It must hold no collective."""
        try:
            yield
        except Exception as error:
            if self._group is not None:
                self._group.raise_together(error)
            raise
        if self._group is not None:
            self._group.raise_together(None)

    def from_first(self, value: Any) -> Any:
        """Rank 0's value."""
        return value if self._group is None else self._group.gather(None if self.rank else value)[0]

    def to_first(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value. Elsewhere, nothing."""
        if self._group is None:
            return [value]
        values: list[Any] = [] if self.rank else [None] * self.size
        dist.gather_object(value, values or None, self._group.members[0], self._group.control)
        return values
