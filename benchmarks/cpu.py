"""fxembed beside its peers on the CPU, through the public API. Prints Markdown tables.

python benchmarks/cpu.py [kernels] [deepfm] [scaling] [dlrm] [conversion] [zoo]
"""

from __future__ import annotations

import argparse
import statistics
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from models import conversion, dlrm, zoo
from timing import Step, print_header, print_row, race
from torch import Tensor, nn

import fxembed

THREADS = (1, 2)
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
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(w.rows, w.width, mode="sum") for _ in range(w.tables))

    def forward(self, ids: list[Tensor], offsets: Tensor) -> Tensor:
        return torch.cat([bag(its_ids, offsets) for bag, its_ids in zip(self.bags, ids)], 1)


def fxembed_steps(w: Workload) -> tuple[Step, Step]:
    """A training step and a forward pass."""
    model = fxembed.transform(Bags(w), strict=True)
    optimizer = fxembed.optim.RowWiseAdagrad(model.parameters(), lr=0.01)
    batches, offsets = [list(ids) for ids in w.draw()], torch.arange(w.batch) * w.bag
    gradient = torch.randn(w.batch, w.tables * w.width)

    def train(number: int) -> None:
        optimizer.zero_grad()
        model(batches[number % BATCHES], offsets).backward(gradient)
        optimizer.step()

    return train, torch.no_grad()(lambda number: model(batches[number % BATCHES], offsets))


def fbgemm_steps(w: Workload) -> tuple[Step, Step]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(w.rows, w.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * w.tables,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        device="cpu",
    )
    batches, offsets = [ids.flatten() for ids in w.draw()], torch.arange(w.tables * w.batch + 1) * w.bag
    gradient = torch.randn(w.batch, w.tables * w.width)

    def forward(number: int) -> Tensor:
        return module(batches[number % BATCHES], offsets)

    return lambda number: forward(number).backward(gradient), torch.no_grad()(forward)


def kernels() -> None:
    columns = ("FBGEMM", "fxembed", "ratio", "FBGEMM forward", "fxembed forward", "ratio")
    print_header("Forward, backward and row-wise Adagrad, ms", "workload", "threads", *columns)
    ratios: dict[int, list[float]] = {threads: [] for threads in THREADS}
    for name, workload in WORKLOADS.items():
        theirs, ours = fbgemm_steps(workload), fxembed_steps(workload)
        for threads in THREADS:
            torch.set_num_threads(threads)
            step, forward = (list(race({"peer": a, "ours": b}).values()) for a, b in zip(theirs, ours))
            gains = [peer.median / own.median for peer, own in (step, forward)]
            ratios[threads].append(gains[0])
            print_row(name, threads, *step, f"{gains[0]:.1f}x", *forward, f"{gains[1]:.1f}x")
    for threads, gains in ratios.items():
        print_row("geometric mean", threads, "", "", f"{statistics.geometric_mean(gains):.1f}x", "", "", "")


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[tuple]) -> Step:
    def step(number: int) -> None:
        *arguments, labels = batches[number % len(batches)]
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(*arguments).flatten(), labels).backward()
        optimizer.step()

    return step


def deepfm() -> None:
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models.ranking import DeepFM

    def build(sparse: bool = False) -> nn.Module:
        ids = [SparseFeature(f"c{i}", 100_000, 16) for i in range(26)]
        model = DeepFM([DenseFeature(f"i{i}") for i in range(13)] + ids, ids, {"dims": [256, 128]})
        for table in model.embedding.embed_dict.values():
            table.sparse = sparse
        return model

    def draw() -> tuple:
        ids = {f"c{i}": torch.randint(100_000, (2048,)) for i in range(26)}
        return ids | {f"i{i}": torch.rand(2048) for i in range(13)}, torch.randint(2, (2048,)).float()

    batches = [draw() for _ in range(BATCHES)]
    models = {
        "untransformed": build(),
        "sparse=True": build(sparse=True),
        "fxembed": fxembed.transform(build()),
    }
    steps = {
        name: training_step(m, torch.optim.Adagrad(m.parameters()), batches) for name, m in models.items()
    }
    print_header(
        "DeepFM step with torch.optim.Adagrad, ms", "threads", *steps, "ratio", "ratio to sparse=True"
    )
    for threads in THREADS:
        torch.set_num_threads(threads)
        plain, sparse, ours = race(steps).values()
        print_row(
            threads, plain, sparse, ours, *(f"{peer.median / ours.median:.1f}x" for peer in (plain, sparse))
        )

    del models["sparse=True"], steps
    print_header(
        "DeepFM step with Adam, ms",
        "optimizer",
        "threads",
        "untransformed",
        "fused=True",
        "fxembed",
        "ratio",
        "ratio to fused=True",
    )
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        plain_model, our_model = models.values()
        steps = {
            str(at): training_step(m, kind(m.parameters(), fused=fused), batches)
            for at, (m, fused) in enumerate([(plain_model, None), (plain_model, True), (our_model, None)])
        }
        for threads in THREADS:
            torch.set_num_threads(threads)
            *peers, ours = race(steps).values()
            print_row(
                kind.__name__, threads, *peers, ours, *(f"{p.median / ours.median:.1f}x" for p in peers)
            )


def scaling() -> None:
    small = WORKLOADS["narrow"]
    steps = {
        f"{rows:,} rows": fxembed_steps(small._replace(rows=rows))[0]
        for rows in (small.rows, 10 * small.rows)
    }
    print_header("The narrow workload with ten times the rows, ms", "threads", *steps, "ratio")
    for threads in THREADS:
        torch.set_num_threads(threads)
        few, many = race(steps, rounds=20).values()
        print_row(threads, few, many, f"{many.median / few.median:.2f}x")


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark for benchmark in (kernels, deepfm, scaling, dlrm, conversion, zoo)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    names = parser.parse_args().names
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    torch.manual_seed(0)
    for name in names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
