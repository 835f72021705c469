"""Timing contenders in turn, so that a drift in the machine's speed hits them all alike."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Step = Callable[[int], object]
THREADS = (1, 2)


class Timing(NamedTuple):
    """Milliseconds, unless the table says otherwise."""

    median: float
    low: float  # the quartiles
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(values)
        return cls(median, low, high)

    def rate(self, amount: float) -> Timing:
        return Timing(amount / self.median, amount / self.high, amount / self.low)

    def __str__(self) -> str:
        return "{:g} ({:g}-{:g})".format(*(float(f"{ms:.3g}") for ms in self))  # 1230, not 1.23e+03


def settle() -> None:
    """Wait for the thread that moves tables to huge pages, which would take a core from any contender."""
    for thread in threading.enumerate():
        if thread.name == "fxembed huge pages":
            thread.join()


def race(contenders: Mapping[str, Step], rounds: int = 10, burst: int = 3) -> dict[str, Timing]:
    """Time each contender's steps, which are given a running number. It takes `burst` steps a round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(-1, rounds):  # round -1 warms up
        for name, step in contenders.items():
            for number in range(round_ * burst, (round_ + 1) * burst):
                start = time.perf_counter()
                step(number)
                if round_ >= 0:
                    times[name].append((time.perf_counter() - start) * 1e3)
        settle()
    return {name: Timing.of(values) for name, values in times.items()}


def ratio(first: Timing, second: Timing) -> str:
    return f"{first.median / second.median:.2f}x"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
