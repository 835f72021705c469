"""Which of a pruned table's ids has which row, as the kernels see it.

An id's entry is `~row` if it has a row, whose count is then in `row_counts`; or else its count. Counts stop
at `MOST_COUNT`. The padding id has the row before the last and is not counted; ids with no row get the last.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

MOST_COUNT = 2**31 - 1
UNIT = 256  # what one occurrence adds to a count, so that decay loses little to rounding
# The places in `progress`. A row is free if it lies below FREE_BELOW and has a count of 0. SEEN counts the
# occurrences but for padding, and MISSED those that had no row.
VERSION, STEPS, FREE_BELOW, REASSIGNED, SEEN, MISSED, SEEN_BEFORE, MISSED_BEFORE = range(8)


class Ids(NamedTuple):
    """Those of one lookup, as a contiguous vector of int64. They are in range, and are ours to overwrite."""

    values: Tensor
    counted: bool  # whether the store may learn from them
    times: Tensor | None = None  # how often each occurs, if not once


class IdMap(NamedTuple):
    """One table's state, and all its lookups in a batched call."""

    entries: Tensor
    row_counts: Tensor
    progress: Tensor
    padding: int
    may_admit: bool  # False if no row is free
    batch: Sequence[Ids]

    def described(self) -> tuple[int, ...]:
        """For a kernel: the addresses of its entries and counts, its fallback row, padding and `progress`."""
        addresses, fallback = (
            (self.entries.data_ptr(), self.row_counts.data_ptr()),
            self.row_counts.numel() - 1,
        )
        return *addresses, fallback, self.padding, self.progress.data_ptr()


class Change(NamedTuple):
    """Rows that have gone to other ids. A negative row stands for none."""

    rows: Tensor
    ids: Tensor


class Refill(NamedTuple):
    """`target[row - first] = source[id % len(source)]`, for those of the changed rows that it has."""

    target: Tensor
    first: int
    change: Change
    source: Tensor  # contiguous, with the target's dtype and its shape of rows
