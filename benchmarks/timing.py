"""Timing contenders in turn, so that a drift in the machine's speed hits them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

Step = Callable[[int], object]


class Timing(NamedTuple):
    """Milliseconds."""

    median: float
    low: float  # the quartiles
    high: float

    def __str__(self) -> str:
        return "{:g} ({:g}-{:g})".format(*(float(f"{ms:.3g}") for ms in self))  # 1230, not 1.23e+03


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
    quartiles = {name: statistics.quantiles(values) for name, values in times.items()}
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
