"""What pruning costs in memory and time, and how it follows a drift. Prints Markdown tables.

docs/benchmarks.md explains the method.
"""

from __future__ import annotations

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from timing import print_header, print_row, settle
from torch import Tensor, nn

import fxembed
from fxembed import Prune

IDS, ROWS, WIDTH, INTERVAL = 100_000_000, 1_000_000, 64, 1000
BAGS, SINGLES = (2048, 20), (2048, 1)
SKEW = 1.05
BURST = 10  # the contenders take turns of this many steps
random = np.random.default_rng(0)


def draw_ranks(ids: int, shape: Sequence[int]) -> np.ndarray:
    """By a power law, in which rank 0 is the most popular."""
    power = 1 - SKEW
    return ((1 + random.random(shape) * ((ids + 1) ** power - 1)) ** (1 / power)).astype(np.int64) - 1


def draw(shape: Sequence[int]) -> Tensor:
    """A new batch, whose popular ids are scattered over the table."""
    return torch.from_numpy(draw_ranks(IDS, shape) * 61_803_399 % IDS)


def trainer(
    ids: int, width: int, bags: int, prune: Prune | None = None
) -> tuple[Any, Callable[[Tensor], None]]:
    """A table built on `meta`, and its step: forward, backward and update."""
    table = nn.EmbeddingBag(ids, width, mode="sum", device="meta")
    fxembed.transform(table, prune=prune and {"": prune}, device="cpu", strict=True)
    optimizer, gradient = fxembed.optim.RowWiseAdagrad(table.parameters()), torch.randn(bags, width)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        table(batch).backward(gradient)
        optimizer.step()

    return table, step


def figures(table: nn.Module) -> dict[str, Any]:
    return fxembed.explain(table).to_dict()["tables"][""]["pruning"]


def memory() -> None:
    title = f"{IDS:,} ids in {ROWS:,} rows of width {WIDTH}"
    print_header(title, "steps", "rows reassigned", "hit rate", "peak RSS, GB")
    table, step = trainer(IDS, WIDTH, BAGS[0], Prune(ROWS, INTERVAL))
    for steps in range(INTERVAL, 5 * INTERVAL, INTERVAL):
        for _ in range(INTERVAL):
            step(draw(BAGS))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        now = figures(table)
        print_row(steps, f"{now['reassigned']:,}", f"{now['hit_rate']:.1%}", f"{peak / 1e9:.2f}")


def drift(ids: int = 1_000_000, rows: int = 10_000, interval: int = 100, settling: int = 15) -> None:
    """After `settling` intervals, every id's popularity is drawn anew."""
    shown = (-1, 0, 1, 2, 3, 4, 5, 9)
    columns = ("before", *(f"interval {number + 1}" for number in shown[1:]))
    print_header("Hit rate as the popular ids change, %", "decay", "best possible", *columns)
    for decay in (0.5, Prune.decay, 0.95, 1):
        table, step = trainer(ids, 8, 512, Prune(rows, interval, decay))
        rates, best = {}, []
        for number in range(-settling, shown[-1] + 1):
            if number in (-settling, 0):
                id_of_rank = torch.from_numpy(random.permutation(ids))
            hits = []
            for ranks in draw_ranks(ids, (interval, 512, 20)):
                hits.append((table.pruner.entries[batch := id_of_rank[ranks]] < 0).float().mean().item())
                best.append((ranks < rows - 1).mean())  # the last row is the fallback
                step(batch)
            rates[number] = statistics.mean(hits)
        print_row(decay, f"{100 * np.mean(best):.1f}", *(f"{100 * rates[number]:.1f}" for number in shown))


def overhead(shape: tuple[int, int], threads: int, settling: int = 3, intervals: int = 2) -> None:
    """Beside a table of `ROWS` rows, which is given the rows that the pruned one has just read."""
    torch.set_num_threads(threads)
    (table, pruned), (_, plain) = (
        trainer(IDS, WIDTH, shape[0], Prune(ROWS, INTERVAL)),
        trainer(ROWS, WIDTH, shape[0]),
    )

    def timed(step: Callable[[Tensor], None], batches: Tensor) -> list[float]:
        times = [time.perf_counter()]
        for batch in batches.unbind():
            step(batch)
            times.append(time.perf_counter())
        return list(np.diff(times) * 1e3)

    def turn() -> list[list[float]]:
        times = timed(pruned, batches := draw((BURST, *shape)))
        entries = table.pruner.entries[batches].long()
        return [timed(plain, torch.where(entries < 0, ~entries, ROWS - 1)), times]

    def report(state: str, turns: list[list[list[float]]]) -> None:
        theirs, ours = np.concatenate(turns, 1)
        reassignment = f"{ours[INTERVAL - 1 :: INTERVAL].mean():.0f}" if state == "steady" else ""
        times = f"{theirs.mean():.3f}", f"{ours.mean():.3f}", f"{ours.mean() / theirs.mean() - 1:+.1%}"
        print_row("{} x {}".format(*shape), threads, state, *times, reassignment)

    turns = []
    while not table.pruner.row_counts[:-1].all():
        turns.append(turn())
        settle()
    report("rows are free", turns[1:])  # the first turn compiles
    for _ in range(-len(turns) * BURST % INTERVAL + (settling - 1) * INTERVAL):
        pruned(draw(shape))
    report("steady", [turn() for _ in range(intervals * INTERVAL // BURST)])


def speed() -> None:
    columns = ("unpruned", "pruned", "added", "a step that reassigns")
    print_header("Forward, backward and row-wise Adagrad, mean ms", "batch", "threads", "state", *columns)
    for shape in (BAGS, SINGLES):
        for threads in (1, 2):
            overhead(shape, threads)


def main() -> None:
    parts = {"memory": memory, "drift": drift, "speed": speed}  # memory first: a process has one peak
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
