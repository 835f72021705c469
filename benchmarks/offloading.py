"""Tables in memory-mapped files: beside one in RAM, and larger than the RAM.

They go to the temporary folder.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from pruning import draw_ranks
from timing import THREADS, print_header, print_row, race, ratio
from torch import Tensor, nn

import fxembed

WIDTH = 64
OPTIMIZERS = {"Adam": torch.optim.Adam, "Adagrad": torch.optim.Adagrad}


def trainer(
    rows: int, bags: int, kind: Any, folder: str | None
) -> tuple[nn.Module, Callable[[Tensor], None], Any]:
    table = nn.EmbeddingBag(rows, WIDTH, mode="sum", device="meta")
    fxembed.transform(table, offload=folder and {"": folder}, device="cpu", strict=True)
    optimizer, gradient = kind(table.parameters()), torch.randn(bags, WIDTH)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        table(batch).backward(gradient)
        optimizer.step()

    return table, step, optimizer


def draw(rows: int, *shape: int) -> Tensor:
    """By a power law, whose popular ids are scattered over the table."""
    return torch.from_numpy(draw_ranks(rows, shape) * 61_803_399 % rows)


def cached(rows: int = 2_000_000, count: int = 32) -> None:
    print_header(
        "With its pages cached, ms a step", "optimizer", "batch", "threads", "in RAM", "in files", "ratio"
    )
    for name, kind in OPTIMIZERS.items():
        for shape in ((2048, 20), (2048, 1)):
            with tempfile.TemporaryDirectory() as folder:
                batches, steps = (
                    draw(rows, count, *shape),
                    [trainer(rows, shape[0], kind, to)[1] for to in (None, folder)],
                )
                contenders = {
                    str(at): lambda n, step=step, batches=batches: step(batches[n % count])
                    for at, step in enumerate(steps)
                }
                race(contenders, 1, count)
                for threads in THREADS:
                    torch.set_num_threads(threads)
                    in_ram, in_files = race(contenders, 15, 10).values()
                    print_row(
                        name, "{} x {}".format(*shape), threads, in_ram, in_files, ratio(in_files, in_ram)
                    )


def beyond_ram(steps: int = 60) -> None:
    """Weights and Adam's state come to a quarter more than the machine has."""
    memory = psutil.virtual_memory().total
    rows = int(1.25 * memory / (3 * 4 * WIDTH))
    title = (
        f"{rows:,} rows under Adam, {rows * 3 * 4 * WIDTH / 1e9:.0f} GB, with {memory / 1e9:.0f} GB of RAM"
    )
    print_header(title, "loop", "median ms a step", "hit rate", "the process's own memory, GB")
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        table, step, optimizer = trainer(rows, 2048, torch.optim.Adam, folder)
        step(draw(rows, 2048, 1))
        for key in ("exp_avg", "exp_avg_sq"):  # as after long training. Pages of zeros would need no reading
            optimizer.state[table.weight][key].fill_(1e-6)
        print_row("building it", f"{(time.perf_counter() - start) * 1e3:,.0f} in all", "", "")
        for name, loop in (("plain", list), ("pipeline", lambda batches: fxembed.pipeline(table, batches))):
            times = [time.perf_counter()]
            for batch in loop(list(draw(rows, steps, 2048, 1))):
                step(batch)
                times.append(time.perf_counter())
            median = statistics.median(torch.tensor(times, dtype=torch.float64).diff().tolist()) * 1e3
            hit_rate = fxembed.explain(table).to_dict()["tables"][""]["offload"]["hit_rate"]
            used = psutil.Process().memory_info()
            print_row(name, f"{median:.1f}", f"{hit_rate:.0%}", f"{(used.rss - used.shared) / 1e9:.2f}")
