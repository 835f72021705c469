"""A full softmax and a top k over the item table, beside plain code and torch's chunked loss."""

from __future__ import annotations

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import Tensor, nn

import fxembed

WIDTH, BATCH, HISTORY = 64, 1024, 20
WAYS = "plain", "linear_cross_entropy", "fxembed"


class NextItem(nn.Module):
    def __init__(self, items: int, chunked: bool = False) -> None:
        super().__init__()
        self.item, self.mix, self.chunked = nn.Embedding(items, WIDTH), nn.Linear(WIDTH, WIDTH), chunked

    def forward(self, history: Tensor, target: Tensor) -> Tensor:
        queries = self.mix(self.item(history).mean(1))
        if self.chunked:
            options = nn.LinearCrossEntropyOptions()
            return F.linear_cross_entropy(queries, self.item.weight, target, options=options)
        return F.cross_entropy(queries @ self.item.weight.T, target)


def training(way: str, items: int) -> Step:
    model = NextItem(items, way == "linear_cross_entropy")
    optimizer = torch.optim.Adam((fxembed.transform(model) if way == "fxembed" else model).parameters())

    def step(size: int) -> None:
        optimizer.zero_grad()
        model(torch.randint(items, (size, HISTORY)), torch.randint(items, (size,))).backward()
        optimizer.step()

    return step


def speed() -> None:
    ways = [way for way in WAYS if way in ("plain", "fxembed") or hasattr(F, way)]
    steps = {way: training(way, 200_000) for way in ways}
    print_header("A step with Adam and 200k items, ms", "threads", *ways, *(f"over {w}" for w in ways[:-1]))
    for threads in THREADS:
        torch.set_num_threads(threads)
        times = race({way: lambda _, step=step: step(BATCH) for way, step in steps.items()}, 4, 1).values()
        *others, ours = times
        print_row(threads, *times, *(ratio(other, ours) for other in others))

    table, queries = nn.Embedding(200_000, WIDTH).requires_grad_(False), torch.randn(BATCH, WIDTH)
    print_header("The top 10 of 200k items, ms", "threads", "plain", "fxembed.topk", "speed-up")
    for threads in THREADS:
        torch.set_num_threads(threads)
        rankings = {
            "plain": lambda _: (queries @ table.weight.T).topk(10),
            "ours": lambda _: fxembed.topk(table, queries, 10),
        }
        plain, ours = race(rankings, 4, 1).values()
        print_row(threads, plain, ours, ratio(plain, ours))


def _resident(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _peak(way: str) -> int:
    """Beyond what the process holds after a small step: weights, gradient, state and compiled code."""
    step = training(way, 10**6)
    step(2), step(3)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    step(BATCH)
    return max(_resident("VmHWM") - before, 0)


def memory() -> None:
    peaks = []
    for way in ("plain", "fxembed"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(_peak, way).result())
    print_header("A step's peak with 1M items, beyond weights, gradient and state, MB", "plain", "fxembed")
    print_row(*(f"{peak / 1e6:,.0f}" for peak in peaks))
