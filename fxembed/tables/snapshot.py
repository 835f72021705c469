"""A weight's values at one moment, at no cost unless something writes to the weight afterwards."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import address_to_read, copy_on_write
from .table import Table


class WeightSnapshot:
    """Version counters miss a write through `.data`. Copy-on-write memory misses none."""

    def __init__(self, weight: Tensor) -> None:
        shared = copy_on_write(weight)
        self.is_copy, self.values = shared is None, weight.detach().clone() if shared is None else shared
        # Gives the weight as it is later. A tensor kept for that would count as an alias.
        self.latest = functools.partial(_view, weight.untyped_storage(), weight.dtype, weight.shape)

    @classmethod
    def of(cls, weight: Tensor, table: Table) -> WeightSnapshot:
        """All that want one of the same values share it, so that the last of them can end the sharing."""
        snapshot = table.snapshot and table.snapshot()
        if snapshot is None or not snapshot._shares_with(weight):
            table.snapshot = weakref.ref(snapshot := cls(weight))
        return snapshot

    def is_still(self, weight: Tensor) -> bool:
        """Whether the weight has these values."""
        alike = (weight.dtype, weight.device) == (self.values.dtype, self.values.device)
        return self._shares_with(weight) or (alike and torch.equal(weight, self.values))

    def _shares_with(self, weight: Tensor) -> bool:
        return address_to_read(weight) == address_to_read(self.values) and weight.shape == self.values.shape

    def __del__(self) -> None:
        """Make the memory the weight's own again, since some of torch cannot handle it otherwise."""
        if (
            torch is not None
            and not getattr(self, "is_copy", True)
            and self._shares_with(weight := self.latest())
        ):
            del self.values
            weight.data_ptr()


def _view(storage: Any, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, (shape[1], 1))
