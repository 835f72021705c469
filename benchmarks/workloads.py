"""The embedding workloads: a list of `nn.EmbeddingBag` and a `cat`, and their steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from timing import Step
from torch import Tensor, nn

import fxembed

BATCHES = 8


class Workload(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    bag: int
    skewed: bool  # Zipf 1.05 over permuted rows, or else uniform

    def draw(self) -> list[Tensor]:
        """Batches of ids, `[tables, batch * bag]`."""
        random, shape = np.random.default_rng(0), (BATCHES, self.tables, self.batch * self.bag)
        if self.skewed:
            return list(
                torch.from_numpy(random.permutation(self.rows)[(random.zipf(1.05, shape) - 1) % self.rows])
            )
        return list(torch.from_numpy(random.integers(0, self.rows, shape)))


WORKLOADS = {
    "narrow": Workload(26, 100_000, 16, 2048, 1, True),
    "wide": Workload(26, 100_000, 64, 2048, 1, True),
    "multi-hot": Workload(16, 200_000, 128, 2048, 20, True),
    "uniform": Workload(16, 200_000, 64, 2048, 20, False),
    "many": Workload(200, 10_000, 16, 512, 2, True),
}


class Bags(nn.Module):
    def __init__(self, w: Workload, sparse: bool = False) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(w.rows, w.width, mode="sum", sparse=sparse) for _ in range(w.tables)
        )

    def forward(self, ids: list[Tensor], offsets: Tensor) -> Tensor:
        return torch.cat([bag(its_ids, offsets) for bag, its_ids in zip(self.bags, ids)], 1)


def steps(
    w: Workload,
    model: nn.Module | None = None,
    kind: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = fxembed.optim.RowWiseAdagrad,
) -> tuple[Step, Step]:
    """A training step and a forward pass, by default of the transformed model."""
    model = fxembed.transform(Bags(w), strict=True) if model is None else model
    optimizer = kind(model.parameters())
    batches, offsets = [list(ids) for ids in w.draw()], torch.arange(w.batch) * w.bag
    gradient = torch.randn(w.batch, w.tables * w.width)

    def train(number: int) -> None:
        optimizer.zero_grad()
        model(batches[number % BATCHES], offsets).backward(gradient)
        optimizer.step()

    return train, torch.no_grad()(lambda number: model(batches[number % BATCHES], offsets))
