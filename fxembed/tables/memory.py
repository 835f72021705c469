"""`Memory`: where a store keeps its tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

CACHED_SHARE, MOST_CACHED = 0.1, 2**28  # of an offloaded table's rows, and values


def cached_rows(rows: int, width: int) -> int:
    """How many of an offloaded table's a GPU keeps, unless a batch has more."""
    return max(min(int(rows * CACHED_SHARE), MOST_CACHED // max(width, 1)), 1)


class Memory:
    """This one is the device's own."""

    is_on_disk = False

    def full(
        self, shape: Sequence[int], value: float | None, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """With no value, it is left as it comes."""
        empty = torch.empty(shape, dtype=dtype, device=device)
        return empty if value is None else empty.fill_(value)

    def copy_of(self, values: Tensor) -> Tensor:
        return self.full(values.shape, None, values.dtype, values.device).copy_(values)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """One that works element by element. What may last, such as optimizer state, is to be kept here."""
        return operator(*args, **kwargs)

    def convert(self, local: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """As `module.to()` would."""
        return function(local)

    def prefetch(self, local: Tensor, rows: Tensor, is_early: bool) -> None:
        """These rows are about to be looked up; or, if it `is_early`, are to be in the next batch."""

    def figures(self, local: Tensor) -> dict[str, Any] | None:
        """For the report."""
        return None


ON_DEVICE = Memory()


class HostRows(Tensor):
    """A tensor of a GPU's whose values are on the host. Operators take it, but kernels need its help."""

    def on_host(self) -> Tensor:
        """Its values, to read or write at once."""
        raise NotImplementedError

    @staticmethod
    def read(kernel: Callable[..., Any], backend: Any, bags: Any, tables: Sequence[Tensor]) -> Any:
        """`kernel(bags, tables)`, where some tables are of this class."""
        raise NotImplementedError

    @staticmethod
    def update(rule: Any, updates: Sequence[Any], all_rows: bool) -> None:
        """As `run_updates`, where all tables are."""
        raise NotImplementedError


def in_reach(local: Tensor) -> Tensor:
    """The tensor that really has its values."""
    return local.on_host() if isinstance(local, HostRows) else local
