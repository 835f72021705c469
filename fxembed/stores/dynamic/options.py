"""`Dynamic`: how one table is to take raw ids."""

import math
import numbers
from dataclasses import dataclass

from ...kernels.hashing import MOST_PARTITIONS
from ...kernels.id_map import MOST_COUNT, UNIT

MOST_ROWS = 2**31 - 1


@dataclass(frozen=True)
class Dynamic:
    """Let a table take any int64, and grow: `transform(model, dynamic={"user": Dynamic()})`.

    rows: the most that it may have, with the fallback and padding rows. They go to the most frequent ids.
    admit: how often training must see an id before it gets a row. Until then it reads the fallback row.
    """

    rows: int | None = None
    admit: int = 1

    def __post_init__(self) -> None:
        if self.rows is not None and not _is_count(self.rows, 3, MOST_ROWS):
            raise ValueError(
                f"Dynamic needs rows= to be None, or a count from 3 to {MOST_ROWS:,}, but got {self.rows!r}."
            )
        if not _is_count(self.admit, 1, most := MOST_COUNT // UNIT):
            raise ValueError(
                f"Dynamic needs admit= to be a count from 1 to {most:,}, but got {self.admit!r}."
            )
        vars(self).update(rows=self.rows and int(self.rows), admit=int(self.admit))


def partitions_for(options: Dynamic) -> int:
    """Enough to share among many ranks, yet each large enough that frequent ids seldom crowd one."""
    if options.rows is None:
        return MOST_PARTITIONS
    return min(1 << max(math.isqrt(options.rows).bit_length() - 2, 0), MOST_PARTITIONS)


def _is_count(value: object, least: int, most: int) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and least <= value <= most and value % 1 == 0  # type: ignore[operator]
