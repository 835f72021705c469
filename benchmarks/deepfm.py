"""torch-rechub's DeepFM at Criteo's shape, with torch's own optimizers."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import Tensor, nn
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.ranking import DeepFM

import fxembed

TABLES, ROWS, WIDTH, DENSE, BATCH = 26, 100_000, 16, 13, 2048


def build(sparse: bool = False) -> nn.Module:
    ids = [SparseFeature(f"c{i}", ROWS, WIDTH) for i in range(TABLES)]
    model = DeepFM([DenseFeature(f"i{i}") for i in range(DENSE)] + ids, ids, {"dims": [256, 128]})
    for table in model.embedding.embed_dict.values():
        table.sparse = sparse
    return model


class DenseLayers(nn.Module):
    """DeepFM on rows that have been looked up. Their gradient is computed, and dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.model, self.rows, self.dense = (
            build(),
            torch.randn(BATCH, TABLES, WIDTH),
            torch.rand(BATCH, DENSE),
        )
        del self.model.embedding

    def forward(self, _: object) -> Tensor:
        m, rows = self.model, self.rows.detach().requires_grad_()
        flat = rows.flatten(1)
        return torch.sigmoid(
            (m.linear(flat) + m.fm(rows) + m.mlp(torch.cat([flat, self.dense], 1))).squeeze(1)
        )


def training(model: nn.Module, kind: Callable[..., torch.optim.Optimizer], **options: bool) -> Step:
    def draw() -> tuple[dict[str, Tensor], Tensor]:
        ids = {f"c{i}": torch.randint(ROWS, (BATCH,)) for i in range(TABLES)}
        return ids | {f"i{i}": torch.rand(BATCH) for i in range(DENSE)}, torch.randint(2, (BATCH,)).float()

    batches, optimizer = [draw() for _ in range(8)], kind(model.parameters(), **options)

    def step(number: int) -> None:
        features, labels = batches[number % len(batches)]
        optimizer.zero_grad()
        F.binary_cross_entropy(model(features), labels).backward()
        optimizer.step()

    return step


def adagrad() -> None:
    models = {
        "untransformed": build(),
        "sparse=True": build(sparse=True),
        "dense layers alone": DenseLayers(),
        "fxembed": fxembed.transform(build(), strict=True),
    }
    steps = {name: training(model, torch.optim.Adagrad) for name, model in models.items()}
    ratios = ("ratio", "ratio to sparse=True", "over the dense layers")
    print_header("DeepFM step with torch.optim.Adagrad, ms", "threads", *steps, *ratios)
    for threads in THREADS:
        torch.set_num_threads(threads)
        plain, sparse, dense, ours = race(steps).values()
        print_row(
            threads, plain, sparse, dense, ours, ratio(plain, ours), ratio(sparse, ours), ratio(ours, dense)
        )


def adam() -> None:
    columns = ("untransformed", "fused=True", "dense layers alone", "fxembed")
    ratios = ("ratio", "ratio to fused=True", "over the dense layers")
    print_header("DeepFM step with Adam, ms", "optimizer", "threads", *columns, *ratios)
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        contenders = (
            training(build(), kind),
            training(build(), kind, fused=True),
            training(DenseLayers(), kind),
            training(fxembed.transform(build()), kind),
        )
        for threads in THREADS:
            torch.set_num_threads(threads)
            *peers, dense, ours = race(dict(zip(columns, contenders))).values()
            gains = (ratio(peer, ours) for peer in peers)
            print_row(kind.__name__, threads, *peers, dense, ours, *gains, ratio(ours, dense))
