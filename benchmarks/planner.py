"""fxembed's planner beside TorchRec's: the time to plan, and the balance of the plan.

    python benchmarks/planner.py [TABLESxRANKS ...] [--planners NAME ...]

Both get the same `meta` tables, row-wise Adagrad, batch, links and memory, for GPUs that need not exist.
TorchRec has all its kinds of sharding. Its default search takes over a minute on 100 tables, so it also runs
with a short one, which stops once proposals get worse. Plans are judged by counting, not by a cost model.
"""

from __future__ import annotations

import argparse
import logging
import random
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from timing import print_header, print_row
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.optim import RowWiseAdagrad

import fxembed

BATCH, RANKS_PER_HOST, MEMORY, WITHIN, BETWEEN = 1024, 8, 64e9, 150e9, 25e9


class Table(NamedTuple):
    rows: int
    columns: int
    bag: int


Parts = list[tuple[int, int, int]]  # a table's rank, rows and columns; none if it is replicated


class Model(nn.Module):
    def __init__(self, tables: list[Table]) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(table.rows, table.columns, f"t{i}", feature_names=[f"f{i}"])
            for i, table in enumerate(tables)
        ]
        self.sparse = EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, self.parameters(), {"lr": 0.01})

    def forward(self, ids: list[torch.Tensor]) -> list[torch.Tensor]:
        return [table(bags) for table, bags in zip(self.sparse.embedding_bags.values(), ids)]


def draw_tables(count: int) -> list[Table]:
    rng = random.Random(0)
    return [
        Table(int(10 ** rng.uniform(2, 7.5)), rng.choice([16, 32, 64, 128]), rng.choice([1, 1, 5, 20]))
        for _ in range(count)
    ]


def with_fxembed(model: Model, tables: list[Table], world_size: int) -> list[Parts]:
    ids = [torch.empty(BATCH, table.bag, dtype=torch.int64, device="meta") for table in tables]
    plan = fxembed.plan(
        model,
        world_size,
        example=(ids,),
        optimizer="RowWiseAdagrad",
        memory=MEMORY,
        device="cuda",
        ranks_per_host=RANKS_PER_HOST,
        intra_host_bandwidth=WITHIN,
        inter_host_bandwidth=BETWEEN,
    )
    return [[(rank, *map(len, block)) for rank, block in p.blocks.items()] for p in plan.placements.values()]


def with_torchrec(model: Model, tables: list[Table], world_size: int, short: bool = False) -> list[Parts]:
    topology = Topology(
        world_size=world_size,
        local_world_size=RANKS_PER_HOST,
        compute_device="cuda",
        hbm_cap=int(MEMORY),
        intra_host_bw=WITHIN / 1e3,  # in bytes a millisecond
        inter_host_bw=BETWEEN / 1e3,
    )
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=BATCH,
        constraints={f"t{i}": ParameterConstraints(pooling_factors=[t.bag]) for i, t in enumerate(tables)},
        storage_reservation=FixedPercentageStorageReservation(0),
        proposer=GreedyProposer(threshold=1) if short else None,
        stats=[],  # or it would spend time on a report
        debug=False,
    )
    plan = planner.plan(model, [EmbeddingBagCollectionSharder()]).plan["sparse"]
    specs = [plan[f"t{i}"].sharding_spec for i in range(len(tables))]
    return [[(s.placement.rank(), *s.shard_sizes) for s in spec.shards] if spec else [] for spec in specs]


PLANNERS = {
    "fxembed": with_fxembed,
    "torchrec": with_torchrec,
    "torchrec-short": partial(with_torchrec, short=True),
}


def judge(tables: list[Table], plan: list[Parts], world_size: int) -> list[str]:
    """Each rank's bytes of weights, of rows looked up, and of pooled rows and gradients sent."""
    held, looked_up, sent = counts = np.zeros((3, world_size))
    for table, parts in zip(tables, plan):
        if not parts:
            held += table.rows * table.columns
            looked_up += BATCH * table.bag * table.columns
            sent += 2 * table.rows * table.columns * (1 - 1 / world_size)
        for rank, rows, columns in parts:
            held[rank] += rows * columns
            looked_up[rank] += world_size * BATCH * table.bag * columns * rows / table.rows
            sent += BATCH * columns  # gradients to the holder
            sent[rank] += (world_size - 2) * BATCH * columns
    units = (1e9, 1e6, 1e6)
    return [f"{4 * c.max() / unit:,.1f} ({c.max() / c.mean():.2f})" for c, unit in zip(counts, units)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["26x8", "100x16"])
    parser.add_argument("--planners", nargs="+", choices=PLANNERS, default=list(PLANNERS))
    options = parser.parse_args()
    planners = {name: PLANNERS[name] for name in options.planners}
    logging.disable(logging.WARNING)
    print_header(
        "Planning: the highest rank's figure, and its ratio to the mean",
        *("Tables x ranks", "Planner", "CPU seconds", "Replicated", "Parts"),
        *("Weights, GB", "Looked up, MB", "Sent, MB"),
    )
    for planner in planners.values():  # so that neither is timed with its imports
        planner(Model(draw_tables(4)), draw_tables(4), RANKS_PER_HOST)
    for case in options.cases:
        count, world_size = map(int, case.split("x"))
        model = Model(tables := draw_tables(count))
        for name, planner in planners.items():
            start = time.process_time()
            plan = planner(model, tables, world_size)
            seconds = f"{time.process_time() - start:.2f}"
            size = f"{count:,} x {world_size:,}"
            print_row(
                size, name, seconds, plan.count([]), sum(map(len, plan)), *judge(tables, plan, world_size)
            )


if __name__ == "__main__":
    main()
