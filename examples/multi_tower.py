"""Four towers that read overlapping groups of 200 features, with and without the `regroup` pass.

The model joins its pooled embeddings, cuts them apart, and joins each tower's. The data is made up.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxembed

ROWS = 2000  # for each feature
BAG, DENSE, BATCH = 2, 13, 512


class Towers(nn.Module):
    def __init__(self, features: int, tables: int) -> None:
        super().__init__()
        draw = random.Random(0)
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(ROWS * features // tables, draw.choice((8, 16, 32)), mode="sum")
            for _ in range(tables)
        )
        self.widths = [self.tables[at % tables].embedding_dim for at in range(features)]
        # Each tower has a quarter of the features, and a tenth of the others.
        order = draw.sample(range(features), features)
        own = [order[first::4] for first in range(4)]
        self.groups = [group + draw.sample(sorted({*order} - {*group}), features * 3 // 40) for group in own]
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(sum(self.widths[at] for at in group), 64), nn.ReLU(), nn.Linear(64, 16))
            for group in self.groups
        )
        self.top = nn.Linear(4 * 16 + DENSE, 1)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        tables = list(self.tables)
        pooled = torch.cat([tables[at % len(tables)](bags) for at, bags in enumerate(ids.unbind(1))], 1)
        by_feature = pooled.split(self.widths, 1)
        inputs = [torch.cat([by_feature[at] for at in group], 1) for group in self.groups]
        outputs = [tower(x) for tower, x in zip(self.towers, inputs)]
        return self.top(torch.cat([*outputs, dense], 1)).squeeze(1)


def trainer(
    model: nn.Module, batches: list[tuple[Tensor, Tensor]], losses: list[float]
) -> Callable[[], None]:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-3)

    def step() -> None:
        ids, dense = batches[len(losses) % len(batches)]
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(ids, dense), (dense[:, 0] > 0).float())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    return step


def compare(title: str, without: Callable[[], object], with_it: Callable[[], object], rounds: int) -> None:
    """Take turns, so that a drift in the machine's speed hits both alike."""
    times: tuple[list[float], ...] = ([], [])
    for _ in range(rounds):
        for step, taken in zip((without, with_it), times):
            for _ in range(5):
                start = time.perf_counter()
                step()
                taken.append((time.perf_counter() - start) * 1e3)
    before, after = map(statistics.median, times)
    print(
        f"{title}: {before:.2f} ms without the pass, {after:.2f} ms with it: {before / after - 1:.0%} faster"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=200)
    parser.add_argument("--tables", type=int, help="which the features take in turn; by default, one each")
    parser.add_argument("--rounds", type=int, default=12, help="of 5 training steps and 40 inferences")
    options = parser.parse_args()
    options.tables = options.tables or options.features
    features, rows = options.features, ROWS * options.features // options.tables
    torch.manual_seed(0)
    batches = [(torch.randint(rows, (BATCH, features, BAG)), torch.randn(BATCH, DENSE)) for _ in range(8)]
    model = Towers(features, options.tables)
    others = [run for run in fxembed.passes.DEFAULT if run is not fxembed.passes.regroup]
    models = fxembed.transform(copy.deepcopy(model), passes=others), fxembed.transform(model)

    losses: tuple[list[float], ...] = ([], [])
    compare(
        f"Training, batch {BATCH}",
        *(trainer(m, batches, seen) for m, seen in zip(models, losses)),
        options.rounds,
    )
    print(f"Last loss: {losses[0][-1]:.4f} without the pass, {losses[1][-1]:.4f} with it")
    one = [tensor[:1].clone() for tensor in batches[0]]
    with torch.inference_mode():
        compare("Inference, batch 1", *(lambda m=m: m(*one) for m in models), 8 * options.rounds)
    report = str(fxembed.explain(model))
    print(report[report.index("Regroup") :])
