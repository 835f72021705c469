"""`Prune`: how one table is to be pruned."""

import numbers
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Prune:
    """Give a table fewer rows than it has ids: `transform(model, prune={"item": Prune(rows=0.25)})`.

    rows: how many rows it keeps; or, as a float of at most 1, what fraction.
    interval: the optimizer steps from one reassignment of rows to the next.
    decay: what each id's count is multiplied by at a reassignment. Lower forgets sooner.
    counts: how often each id has been seen so far. In a trained table, it decides whose vectors stay.
    """

    rows: int | float
    interval: int = 1000
    decay: float = 0.8
    counts: Tensor | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        rows, interval = self.rows, self.interval
        if (
            isinstance(rows, bool)
            or not isinstance(rows, numbers.Real)
            or not (0 < rows <= 1 or (rows > 1 and rows % 1 == 0))
        ):
            raise ValueError(f"Prune needs rows= to be a count, or a fraction in (0, 1], but got {rows!r}.")
        if not isinstance(interval, numbers.Integral) or interval < 1:
            raise ValueError(f"Prune needs interval= to be a number of steps, but got {interval!r}.")
        if not 0 <= self.decay <= 1:
            raise ValueError(f"Prune needs decay= to be from 0 to 1, but got {self.decay!r}.")

    def rows_for(self, ids: int) -> int:
        is_fraction = not isinstance(self.rows, numbers.Integral) and self.rows <= 1
        return round(self.rows * ids) if is_fraction else int(self.rows)
