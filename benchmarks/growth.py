"""How time and memory grow: in the first step, with ten times the work, and over a long run. Linux only."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
from memory import resident
from timing import Timing, print_header, print_row, race
from workloads import WORKLOADS, Bags, Workload, steps

import fxembed

BASE = Workload(26, 20_000, 16, 2048, 2, True)


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def seconds_to_first_step(tables: int) -> float:
    """From `transform` on, with all that it imports."""
    model = Bags(w := WORKLOADS["many"]._replace(tables=tables, rows=1000))
    start = time.perf_counter()
    steps(w, fxembed.transform(model, strict=True), torch.optim.Adagrad)[0](0)
    return time.perf_counter() - start


def with_a_cold_cache(tables: int) -> float:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=folder):
        return in_a_new_process(seconds_to_first_step, tables)


def first_step() -> None:
    print_header("From `transform` to the end of the first step", "tables", "kernel cache", "seconds")
    in_a_new_process(seconds_to_first_step, 1)
    print_row(26, "cold", Timing.of([with_a_cold_cache(26) for _ in range(3)]))
    for tables in (26, 100, 1000):
        seconds = [in_a_new_process(seconds_to_first_step, tables) for _ in range(3)]
        print_row(f"{tables:,}", "warm", Timing.of(seconds))


def peak_megabytes(w: Workload) -> float:
    """Tables, batches and graphs included, beyond what a tiny model leaves loaded."""
    steps(w._replace(tables=1, rows=9, batch=2))[0](0)
    before, train = resident("VmRSS"), steps(w)[0]
    for number in range(10):
        train(number)
    return (resident("VmHWM") - before) / 1e6


def scaling() -> None:
    columns = ("ms before", "ms after", "ratio", "peak MB before", "peak MB after", "ratio")
    print_header("A step on two threads with ten times the work", "ten times the", *columns)
    torch.set_num_threads(2)
    small, before = steps(BASE)[0], in_a_new_process(peak_megabytes, BASE)
    for name, field in {
        "tables": "tables",
        "bags": "batch",
        "ids a bag": "bag",
        "width": "width",
        "rows": "rows",
    }.items():
        w = BASE._replace(**{field: 10 * getattr(BASE, field)})
        few, many = race({"few": small, "many": steps(w)[0]}).values()
        after = in_a_new_process(peak_megabytes, w)
        print_row(
            name,
            few,
            many,
            f"{many.median / few.median:.1f}x",
            f"{before:.0f}",
            f"{after:.0f}",
            f"{after / before:.1f}x",
        )


def endurance() -> None:
    """Every batch is new, with another size and other numbers of ids."""
    torch.set_num_threads(2)
    model = fxembed.transform(Bags(w := BASE._replace(tables=4, width=64)), strict=True)
    optimizer = torch.optim.Adagrad(model.parameters())
    print_header("A long run", "steps", "resident MB")
    for step in range(1, 20_001):
        lengths = torch.randint(5, (int(torch.randint(1, w.batch, ())),))
        optimizer.zero_grad()
        ids = [torch.randint(w.rows, (int(lengths.sum()),)) for _ in range(w.tables)]
        model(ids, lengths.cumsum(0) - lengths).square().mean().backward()
        optimizer.step()
        if step in (1000, 5000, 10_000, 20_000):
            print_row(f"{step:,}", f"{resident('VmRSS') / 1e6:.0f}")
