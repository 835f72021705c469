"""Counting the work that one call's lookups do, to tell whether batching them pays."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Tally:
    calls: int = 0  # of the kernels
    lookups: int = 0
    ids: int = 0
    values: int = 0  # in the rows that are read
    table_values: int = 0  # in each lookup's table
    logits: int = 0  # of products with whole tables, which the graphs never make
    has_bare_lookups: bool = False  # that no table module makes

    def add(self, ids: int, rows: int, width: int) -> None:
        self.lookups += 1
        self.ids += ids
        self.values += ids * width
        self.table_values += rows * width


counting = ContextVar[Tally | None]("counting", default=None)


def count_logits(count: int) -> None:
    if (tally := counting.get()) is not None:
        tally.logits += count
