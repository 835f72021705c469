"""torch's Adam at the cost of the batch: its time as the table grows, and its error over a long run."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import Tensor, nn

import fxembed

WIDTH, BATCH, STEPS = 32, 8192, 10_000


def training(rows: int, kind: Callable[..., torch.optim.Optimizer]) -> Step:
    """Every step has fresh ids, so rows are as far behind as they would be in a long run."""
    model = fxembed.transform(nn.Sequential(nn.Embedding(rows, WIDTH)), strict=True)
    optimizer, gradient = kind(model.parameters()), torch.randn(BATCH, WIDTH)

    def step(_: int) -> None:
        optimizer.zero_grad()
        model(torch.randint(rows, (BATCH,))).backward(gradient)
        optimizer.step()

    for number in range(500):
        step(number)
    return step


def growth() -> None:
    steps = {
        "AdamW, 1M rows": training(10**6, torch.optim.AdamW),
        "AdamW, 10M rows": training(10**7, torch.optim.AdamW),
        "LazyAdam, 10M rows": training(10**7, fxembed.optim.LazyAdam),
    }
    print_header("A step on one table, ms", "threads", *steps, "over 1M rows", "over LazyAdam")
    for threads in THREADS:
        torch.set_num_threads(threads)
        small, large, lazy = race(steps, 20, 20).values()
        print_row(threads, small, large, lazy, ratio(large, small), ratio(large, lazy))


class Factors(nn.Module):
    def __init__(self, users: int, movies: int) -> None:
        super().__init__()
        self.user, self.movie = nn.Embedding(users, WIDTH), nn.Embedding(movies, WIDTH)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, user: Tensor, movie: Tensor) -> Tensor:
        return (self.user(user) * self.movie(movie)).sum(1)


def accuracy() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from movielens_data import load

    torch.set_num_threads(1)
    data = load(None)
    start, batches = Factors(*data.sizes[:2]), torch.randint(len(data), (STEPS, 256))
    title = f"The movie table's error after {STEPS:,} steps on MovieLens, against float64"
    print_header(title, "optimizer", "torch, largest", "fxembed, largest", "torch, mean", "fxembed, mean")
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        models = copy.deepcopy(start).double(), copy.deepcopy(start), fxembed.transform(copy.deepcopy(start))
        for model in models:
            optimizer = kind(model.parameters())
            for rows in batches:
                optimizer.zero_grad()
                scores = model(data.user[rows], data.movie[rows])
                F.binary_cross_entropy_with_logits(scores, data.liked[rows].to(scores.dtype)).backward()
                optimizer.step()
        if not fxembed.explain(models[2]).to_dict()["tables"]["movie"]["lags"]:
            raise RuntimeError("The table did not lag.")
        errors = [(model.movie.weight - models[0].movie.weight).abs() for model in models[1:]]
        print_row(
            kind.__name__, *(f"{of(error).item():.1e}" for of in (torch.max, torch.mean) for error in errors)
        )
