"""The Triton back end on a GPU: its share of copy bandwidth, and its speed beside torch's sparse path.

Every figure but a regroup's is of an ordinary `nn.EmbeddingBag` model after `fxembed.transform`, with id
checks and host time included. docs/benchmarks.md explains the method. The largest workload needs 75 GB of GPU
memory; those that do not fit are reported as such.
"""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import triton
from torch import Tensor, nn

import fxembed
from fxembed.kernels.regroup import RegroupPlan
from fxembed.ops.regroup import Regroup

Batch = list[tuple[Tensor, Tensor | None]]  # each table's ids and offsets
BATCHES = 4  # taken in turn, so that no step finds its rows in the cache

# Each optimizer, and its bytes of state for a row of some width.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], Callable[[int], int]]] = {
    "SGD": (torch.optim.SGD, lambda width: 0),
    "Adagrad": (torch.optim.Adagrad, lambda width: 4 * width),
    "row-wise Adagrad": (fxembed.optim.RowWiseAdagrad, lambda width: 4),
    "row-wise Adagrad, stochastic": (
        functools.partial(fxembed.optim.RowWiseAdagrad, stochastic_rounding=True),
        lambda width: 4,
    ),
    "Adam": (torch.optim.Adam, lambda width: 8 * width),
    "LazyAdam": (fxembed.optim.LazyAdam, lambda width: 8 * width),
}


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    widths: tuple[int, ...]  # taken in turn
    batch: int
    bag: int
    ids: str = "uniform"  # or "ragged" (uniform ids, 0 to 2 * bag of them), "Zipf" or "hot"
    dtype: torch.dtype = torch.float32
    optimizer: str = "row-wise Adagrad"

    def cells(self) -> list[str]:
        return [
            f"{self.tables} x {self.rows / 1e6:g}M x {'/'.join(map(str, self.widths))}",
            str(self.dtype).removeprefix("torch."),
            f"{self.batch} x {self.bag}",
            self.ids,
            self.optimizer,
        ]

    def draw(self) -> tuple[Tensor, Tensor | None]:
        shape, offsets = (self.batch, self.bag), None
        if self.ids == "ragged":
            lengths = torch.randint(2 * self.bag + 1, (self.batch,), device="cuda")
            shape, offsets = (int(lengths.sum()),), lengths.cumsum(0) - lengths
        ids = torch.randint(self.rows, shape, device="cuda")
        if self.ids == "hot":  # half of them are one row
            ids[torch.rand(shape, device="cuda") < 0.5] = self.rows // 2
        if self.ids == "Zipf":  # exponent 1.05, over shuffled rows
            shares = torch.arange(1, self.rows + 1, device="cuda").double().pow(-1.05).cumsum(0)
            ranks = torch.searchsorted(shares, torch.rand(shape, device="cuda").double() * shares[-1])
            ids = torch.randperm(self.rows, device="cuda")[ranks]
        return ids, offsets


POOLED = Workload(16, 4_000_000, (128,), 16384, 20)
SINGLE = replace(POOLED, batch=131072, bag=1)
ONE_TABLE = replace(POOLED, tables=1, rows=64_000_000, batch=262144)
BANDWIDTH = [
    *(
        replace(w, optimizer=name)
        for w in (POOLED, SINGLE)
        for name in ("SGD", "Adagrad", "row-wise Adagrad")
    ),
    replace(POOLED, rows=2_000_000, optimizer="LazyAdam"),
    *(replace(POOLED, ids=ids) for ids in ("ragged", "Zipf", "hot")),
    ONE_TABLE,
    replace(ONE_TABLE, ids="hot"),
    *(replace(w, dtype=torch.bfloat16) for w in (POOLED, SINGLE)),
    replace(POOLED, dtype=torch.bfloat16, optimizer="row-wise Adagrad, stochastic"),
    *(replace(POOLED, widths=widths) for widths in ((64,), (16,), (10,), (1, 128))),
    replace(SINGLE, widths=(16,)),
]
SPEED_UP = [
    Workload(tables, rows, (width,), batch, bag, optimizer="Adagrad")
    for tables, rows, batch in ((26, 1_000_000, 4096), (200, 200_000, 2048))
    for width, bag in ((128, 1), (128, 20), (16, 1))
]
PROFILED = [
    POOLED,
    SINGLE,
    replace(POOLED, ids="hot"),
    *(w for w in BANDWIDTH[-8:] if w.bag > 1),
    *SPEED_UP[::3],
]
# Larger steps, in which the host's share is small.
BANDWIDTH[:0] = [
    replace(w, rows=rows, batch=2 * w.batch, optimizer=name)
    for w in (POOLED, SINGLE)
    for name, rows in (("row-wise Adagrad", 8_000_000), ("Adagrad", 4_000_000))
]
SPEED_UP += [replace(w, batch=4 * w.batch) for w in SPEED_UP if w.bag > 1]
ADAM = [replace(w, optimizer="Adam") for w in SPEED_UP[:3:2]]
KERNELS = ["pack", "lookup", "gather", "entries", "partials", "apply", "sort and copies"]
REGROUPS = list(itertools.product((1, 512, 8192), (10, 100, 1000), (4, 16, 128)))  # batch, features, width


class Model(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(
                w.rows, width, mode="sum", sparse=w.optimizer != "Adam", device="cuda", dtype=w.dtype
            )
            for width in itertools.islice(itertools.cycle(w.widths), w.tables)
        )

    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([table(ids, offsets) for table, (ids, offsets) in zip(self.tables, batch)], 1)


class Training:
    """A model with its optimizer and batches. The output's gradient is given, as dense layers would."""

    def __init__(self, w: Workload) -> None:
        self.workload, self.model = w, Model(w)
        self.optimizer = OPTIMIZERS[w.optimizer][0](self.model.parameters(), lr=0.01)
        self.batches = [[w.draw() for _ in range(w.tables)] for _ in range(BATCHES)]
        self.turns = itertools.cycle(self.batches)
        columns = sum(table.embedding_dim for table in self.model.tables)
        self.gradient = torch.randn(w.batch, columns, device="cuda", dtype=w.dtype)

    def forward(self) -> Tensor:
        return self.model(next(self.turns))

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.forward().backward(self.gradient)
        self.optimizer.step()

    def least_bytes(self) -> tuple[float, float]:
        """What a forward and a whole step must move. A row that occurs several times counts once."""
        ids = rows = state = 0.0
        for batch in self.batches:
            for table, (its_ids, offsets) in zip(self.model.tables, batch):
                distinct = len(its_ids.unique()) / BATCHES
                ids += (its_ids.nbytes + (0 if offsets is None else offsets.nbytes)) / BATCHES
                rows += distinct * table.weight[0].nbytes
                state += distinct * OPTIMIZERS[self.workload.optimizer][1](table.embedding_dim)
        forward = ids + rows + self.gradient.nbytes
        return forward, forward + self.gradient.nbytes + 2 * (rows + state)


def seconds(work: Callable[[], object], calls: int = 20) -> float:
    """The wall-clock time of a call among others back to back: the median of five rounds."""
    rounds = []
    for count in [2 * BATCHES] + [calls] * 5:  # the first round warms up
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / count)
    return statistics.median(rounds[1:])


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def bandwidth(training: Training, ceiling: float) -> list[str]:
    fxembed.transform(training.model, kernel="triton", strict=True)
    cells = []
    for work, size in zip((training.forward, training.step), training.least_bytes()):
        elapsed = seconds(work)
        cells += [f"{elapsed * 1e3:.2f}", f"{size / elapsed / ceiling:.0%}"]
    return cells


def speed_up(training: Training) -> list[str]:
    plain = seconds(training.step, calls=4)
    fxembed.transform(training.model, kernel="triton", strict=True)
    fused = seconds(training.step)
    return [f"{plain * 1e3:.1f}", f"{fused * 1e3:.2f}", f"{plain / fused:.1f}x"]


def beside_fused_adam(training: Training) -> list[str]:
    training.optimizer = torch.optim.Adam(training.model.parameters(), lr=0.01, fused=True)
    return speed_up(training)


def captured(training: Training) -> list[str]:
    """A step as it is issued, and as a CUDA graph that is given each batch in its own tensors."""
    fxembed.transform(training.model, kernel="triton", strict=True)
    eager, batches = seconds(training.step), training.batches
    all_ids = [torch.stack([ids for ids, _ in batch]) for batch in batches]
    given, turns = all_ids[0].clone(), itertools.cycle(all_ids)
    training.turns = itertools.cycle([[(ids, None) for ids in given]])
    with torch.cuda.stream(torch.cuda.Stream()):
        seconds(training.step, calls=1)
    training.optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        training.step()

    def replay() -> None:
        given.copy_(next(turns))
        graph.replay()

    return [f"{elapsed * 1e3:.2f}" for elapsed in (eager, seconds(replay))]


def kernel_times(training: Training) -> list[str]:
    """Where the GPU's time goes in a step. All but the last of `KERNELS` are kernels of ours."""
    fxembed.transform(training.model, kernel="triton", strict=True)
    for _ in range(BATCHES):
        training.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(BATCHES):
            training.step()
        torch.cuda.synchronize()
    times = dict.fromkeys(KERNELS, 0.0)
    for event in profile.key_averages():
        name = event.key.removeprefix("_").removesuffix("_kernel")
        times[name if name in times else KERNELS[-1]] += event.device_time_total / BATCHES / 1e3
    return [f"{ms:.2f}" for ms in (*times.values(), sum(times.values()))]


def regroup_times(batch: int, features: int, width: int) -> list[str]:
    """Two tensors into three shuffled groups, by each kernel; then a plain copy of the same bytes."""
    order = np.random.default_rng(0).permutation(features)
    columns = [(order[first::3, None] * width + np.arange(width)).ravel() for first in range(3)]
    inputs = [torch.rand(batch, features // 2 * width, device="cuda", requires_grad=True) for _ in range(2)]
    gradients = [torch.rand(batch, len(chosen), device="cuda") for chosen in columns]
    plan, cells = RegroupPlan.of([x.shape[1] for x in inputs], columns), []
    for kernel in ("triton", "index_select", "split_cat"):
        node = Regroup(plan, [chosen.shape for chosen in columns], torch.float32, [(0, 1)] * 3, kernel=kernel)
        forward = seconds(torch.no_grad()(lambda node=node: node(*inputs)))
        both = seconds(lambda node=node: torch.autograd.grad(node(*inputs), inputs, gradients))
        cells.append(f"{forward * 1e3:.3g} / {both * 1e3:.3g}")
    copies = (seconds(lambda xs=xs: [x.detach().clone() for x in xs]) for xs in (inputs, inputs + gradients))
    return [*cells, " / ".join(f"{elapsed * 1e3:.3g}" for elapsed in copies)]


def regroups() -> Iterator[str]:
    yield "\nRegroup, in ms: forward / forward and backward.\n"
    yield f"| Batch x features x width | triton | index_select | split_cat | Plain copy |\n{'|---' * 5}|"
    for shape in REGROUPS:
        try:
            cells = regroup_times(*shape)
        except torch.OutOfMemoryError:
            cells = ["does not fit"]
        yield f"| {' x '.join(map(str, shape))} | {' | '.join(cells)} |"
        torch.cuda.empty_cache()


def table(
    headings: list[str], workloads: Iterable[Workload], measure: Callable[[Training], list[str]]
) -> Iterator[str]:
    headings = ["Tables x rows x width", "Dtype", "Batch x bag", "Ids", "Optimizer", *headings]
    yield f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|"
    for workload in workloads:
        try:
            cells = measure(Training(workload))
        except torch.OutOfMemoryError:
            cells = ["does not fit"]
        yield f"| {' | '.join(workload.cells() + cells)} |"
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def report() -> Iterator[str]:
    ceiling = copy_bandwidth()
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}."
    yield f"Copy bandwidth: {ceiling / 1e9:.0f} GB/s."
    yield from table(["torch, ms", "fxembed, ms", "Speed-up"], SPEED_UP, speed_up)
    yield from table(["fused=True, ms", "fxembed, ms", "Speed-up"], ADAM, beside_fused_adam)
    yield from table(["Eager, ms", "Captured, ms"], SPEED_UP[:6:3], captured)
    measure = functools.partial(bandwidth, ceiling=ceiling)
    yield from table(["Forward, ms", "Of copy", "Step, ms", "Of copy"], BANDWIDTH, measure)
    yield from regroups()
    # Last, since launches stay slower once the profiler has run.
    yield from table([*KERNELS, "All kernels, ms"], PROFILED, kernel_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu.md"), help="the Markdown file to write")
    with parser.parse_args().output.open("w") as file:
        torch.manual_seed(0)
        for line in report():
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
