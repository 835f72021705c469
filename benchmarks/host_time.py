"""The host's time for a step whose kernels have next to nothing to do, beside an earlier commit's.

Each version has a process of its own, and they take turns.
"""

from __future__ import annotations

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from timing import Step, Timing, print_header, print_row

ROOT = Path(__file__).parents[1]
ROUNDS, BURST = 15, 100


@cache
def training(tables: int, does_nothing: bool) -> Step:
    """`does_nothing`: only torch's share, in which the batched call is an empty autograd function."""
    import torch
    from workloads import Bags, Workload, steps

    import fxembed

    torch.set_num_threads(1)
    w = Workload(tables, 1000, 16, 2, 1, False)

    class Nothing(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *weights: Any) -> Any:
            return torch.empty(w.batch, w.tables * w.width)

        @staticmethod
        def backward(ctx: Any, _: Any) -> Any:
            return (None,) * w.tables

    def empty_graph(gm: Any, inputs: Any) -> Any:
        return lambda *given: (Nothing.apply(*[t for t in given if t.requires_grad]),)

    if does_nothing:
        model = torch.compile(Bags(w), backend=empty_graph, dynamic=False)
    else:
        model = fxembed.transform(Bags(w), strict=True)
    return steps(w, model, torch.optim.Adagrad)[0]


def turn(tables: int, does_nothing: bool) -> list[float]:
    step, times = training(tables, does_nothing), []
    for number in range(BURST):
        start = time.perf_counter()
        step(number)
        times.append((time.perf_counter() - start) * 1e6)
    return times


def import_from(folder: str) -> None:
    sys.path.insert(0, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="905a4cf")
    commit = parser.parse_args().commit
    with ExitStack() as stack:
        folder, spawn = (
            stack.enter_context(tempfile.TemporaryDirectory()),
            multiprocessing.get_context("spawn"),
        )
        archive = subprocess.check_output(["git", "archive", "--end-of-options", commit, "fxembed"], cwd=ROOT)
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        earlier, now, alone = (
            stack.enter_context(ProcessPoolExecutor(1, spawn, import_from, (str(place),)))
            for place in (folder, ROOT, ROOT)
        )
        title = "A step with Adagrad at batch 2, microseconds"
        print_header(title, "tables", commit, "now", "share", "torch.compile around nothing", "share")
        for tables in (26, 200):
            rounds = [
                [pool.submit(turn, tables, pool is alone).result() for pool in (earlier, now, alone)]
                for _ in range(ROUNDS + 1)
            ]
            before, *others = (Timing.of([*chain(*turns)]) for turns in zip(*rounds[1:]))
            print_row(
                tables, before, *(cell for t in others for cell in (t, f"{t.median / before.median:.0%}"))
            )


if __name__ == "__main__":
    main()
