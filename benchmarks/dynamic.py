"""What a dynamic table costs, beside a plain one and TorchRec's managed collisions."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pruning import draw_ranks
from timing import THREADS, print_header, print_row, race, ratio
from torch import Tensor, nn

import fxembed

ROWS, WIDTH = 1_000_000, 64
BATCHES = 32


def trainer(model: nn.Module, bags: int, width: int = WIDTH) -> Callable[[Any], None]:
    optimizer, gradient = fxembed.optim.RowWiseAdagrad(model.parameters()), torch.randn(bags, width)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(batch).backward(gradient)
        optimizer.step()

    return step


def table(rows: int, options: fxembed.Dynamic | None, width: int = WIDTH) -> nn.Module:
    module = nn.EmbeddingBag(rows, width, mode="sum", device="meta")
    return fxembed.transform(module, dynamic=options and {"": options}, device="cpu", strict=True)


def figures(module: nn.Module) -> dict[str, Any]:
    return fxembed.explain(module).to_dict()["tables"][""]["dynamic"]


def managed_collisions(raw: Tensor) -> Callable[[Tensor], Tensor]:
    """TorchRec's remapping alone, once it knows all the ids. Its lookup and update would come on top."""
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(
        ROWS + 1, torch.device("cpu"), LFU_EvictionPolicy(), eviction_interval=50
    )

    def remap(ids: Tensor) -> Tensor:
        features = {"ids": JaggedTensor(ids.flatten(), lengths=torch.full((len(ids),), ids.shape[1]))}
        return module.remap(module.profile(features))["ids"].values()

    for ids in raw.view(50, -1, 1):
        remap(ids)
    return remap


def speed() -> None:
    columns = (
        "plain",
        "dynamic",
        "of plain",
        "with a cap",
        "of plain",
        "TorchRec's remapping + plain",
        "of plain",
    )
    print_header("Forward, backward and row-wise Adagrad, ms", "batch", "ids", "threads", *columns)
    raw = torch.randint(2**62, (ROWS,))
    tables = {"plain": table(ROWS, None), "dynamic": table(16, fxembed.Dynamic())}
    tables["capped"] = table(16, fxembed.Dynamic(rows=ROWS * 11 // 10))
    for name in ("dynamic", "capped"):
        tables[name](raw[:, None])
    row_of = tables["dynamic"].weight.store.rows_of(tables["dynamic"].weight, raw) - 1  # so both read alike
    remap = managed_collisions(raw)
    for shape in ((2048, 20), (2048, 1)):
        for skew in ("power law", "uniform"):
            ranks = (
                draw_ranks(ROWS, (BATCHES, *shape))
                if skew != "uniform"
                else np.random.randint(ROWS, size=(BATCHES, *shape))
            )
            given = {"plain": row_of[ranks], "dynamic": raw[ranks], "capped": raw[ranks]}
            steps = {name: trainer(module, shape[0]) for name, module in tables.items()}
            contenders = {
                n: lambda at, n=n, steps=steps, given=given: steps[n](given[n][at % BATCHES]) for n in steps
            }
            for threads in THREADS:
                torch.set_num_threads(threads)
                plain, dynamic, capped = race(contenders, 20, 10).values()
                start = time.perf_counter()
                for at in range(50):  # one eviction among them
                    steps["plain"](remap(given["dynamic"][at % BATCHES]).view(shape).clamp_(max=ROWS - 1))
                theirs = (time.perf_counter() - start) / 50 * 1e3
                cells = plain, dynamic, ratio(dynamic, plain), capped, ratio(capped, plain), f"{theirs:.3g}"
                print_row("{} x {}".format(*shape), skew, threads, *cells, f"{theirs / plain.median:.0f}x")


def growth() -> None:
    """Every id is new, so each step admits all of its batch."""
    print_header(
        "Training on new ids alone", "ids", "seconds for each million, in turn", "bookkeeping, bytes a row"
    )
    for name, ids in (
        ("random", torch.randint(2**62, (10**7,))),
        ("multiples of 2**32", torch.arange(10**7) << 32),
    ):
        step, seconds, sizes = trainer(module := table(16, fxembed.Dynamic(), 16), 2500, 16), [], []
        step(ids[:50_000].view(2500, 20))  # which compiles
        for million in ids.view(10, -1, 2500, 20):
            start = time.perf_counter()
            for batch in million:
                step(batch)
            seconds.append(f"{time.perf_counter() - start:.2f}")
            sizes.append((now := figures(module))["bookkeeping"] / now["ids"])
        print_row(name, ", ".join(seconds), f"{min(sizes):.0f} to {max(sizes):.0f}")
