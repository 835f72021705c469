"""The gradient of a regulariser on a whole table, kept as a formula in the table's weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels.reference import regulariser_gradient
from .snapshot import WeightSnapshot
from .table import Table

_ALWAYS_KEPT, _KEPT_AT_FIRST = 2**14, 2**24  # values in a table; see `hand_over`


class Penalty:
    """`slopes` are as `Target` describes them, in float32 on the table's device."""

    def __init__(self, weight: Tensor, table: Table, slopes: Tensor) -> None:
        self.slopes, self._name, self._status = slopes, table.name, table.status
        snapshot = WeightSnapshot.of(weight, table)
        self._snapshot: WeightSnapshot | None = snapshot
        self._latest = snapshot.latest
        self._stepped = False

    def is_at(self, weight: Tensor) -> bool:
        """Whether the weight is as it was when this gradient was taken."""
        return self._snapshot is not None and self._snapshot.is_still(weight)

    def is_spent(self) -> bool:
        """Whether a step has overwritten the weights that it was taken at."""
        return self._snapshot is None

    def hand_over(self) -> list[float]:
        """The slopes, for an update that is about to overwrite the weights.

        Reading `.grad` after that needs a copy of the old weights. It is made if it is small; in the first
        step, which shows whether the loop does so; and once the loop is known to.
        """
        assert self._snapshot is not None
        status, size = self._status, self._snapshot.values.numel()
        limit = _KEPT_AT_FIRST if status.read_after_step is None else _ALWAYS_KEPT
        if not (status.read_after_step or self._snapshot.is_copy or size <= limit):
            self._snapshot = None
        status.read_after_step, self._stepped = bool(status.read_after_step), True
        return self.slopes.tolist()

    def chunks(self, weights: Tensor | None = None) -> Iterator[tuple[int, Tensor]]:
        """The gradient in float32, some rows at a time, each time with the number of the first."""
        weights, slopes = self._weights() if weights is None else weights, self.slopes.tolist()
        for start in range(0, len(weights), rows := rows_to_a_chunk(weights)):
            yield start, regulariser_gradient(weights[start : start + rows].float(), slopes)

    def _weights(self) -> Tensor:
        self._status.read_after_step = self._stepped or self._status.read_after_step
        if self._snapshot is not None:
            return self._snapshot.values
        warnings.warn(
            f"fxembed: the gradient of table {self._name!r} was used after the optimizer's step. This once, "
            "its regulariser's part is that at the new weights. From now on each step copies the table, to "
            "keep it exact. To spare that, use the gradient before the step, and zero it before backward.",
            stacklevel=2,
        )
        return self._latest()


def rows_to_a_chunk(weight: Tensor) -> int:
    """Few enough for a CPU's caches, and enough to keep a GPU busy."""
    values = 2**16 * torch.get_num_threads() if weight.is_cpu else 2**22
    return max(values // weight.shape[1], 1)
