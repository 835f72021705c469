"""Each rank's peak memory for tables, as a multiple of its even share. Linux only.

    python benchmarks/memory.py [--ranks 4] [--rows 1000000] [--tables 8] [--folder DIR]

A model is built on `meta`, transformed under the default plan, trained and saved; then fresh processes
start up and load it, under that plan and under a column-wise one. A phase's figure is the peak resident set
of the worst rank, less what that rank held after the same phases on tiny tables, which load the libraries
and compilers. The share is the bytes of all tables and their optimizer state, over the number of ranks.
"""

from __future__ import annotations

import argparse
import gc
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from timing import print_header, print_row
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fxembed

WIDTH, BATCH, BAG, STEPS = 64, 1024, 10, 5
OPTIMIZERS = {"Adagrad": (torch.optim.Adagrad, WIDTH), "RowWiseAdagrad": (fxembed.optim.RowWiseAdagrad, 1)}
PHASES = ["start-up", "steps", "save", "load", "fresh load", "resharding load"]
Figures = dict[str, tuple[int, float]]  # each phase's peak in bytes, and its seconds


class Model(nn.Module):
    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH) for _ in range(tables))
        self.top = nn.Linear(tables * WIDTH, 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([table(ids[at]) for at, table in enumerate(self.tables)], 1))


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextmanager
def phase(name: str, figures: Figures) -> Iterator[None]:
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    start = time.perf_counter()
    yield
    figures[name] = resident("VmHWM"), time.perf_counter() - start


def run(job: str, name: str, tables: int, rows: int, path: Path, sharding: str | None) -> Figures:
    figures: Figures = {}
    with phase("start-up" if job == "train" else job, figures):
        with torch.device("meta"):
            model = Model(tables, rows)
        plan = sharding and fxembed.plan(model, sharding={"*": sharding})
        model = DistributedDataParallel(fxembed.transform(model, plan=plan))
        optimizer = OPTIMIZERS[name][0](model.parameters())
        if job != "train":
            fxembed.load(path, model, optimizer)
            return figures
    with phase("steps", figures):
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randint(rows, (tables, BATCH, BAG))).square().mean().backward()
            optimizer.step()
    with phase("save", figures):
        fxembed.save(path, model, optimizer)
    with phase("load", figures):
        fxembed.load(path, model, optimizer)
    return figures


def on_rank(rank: int, args: argparse.Namespace, folder: Path, job: str, name: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{folder}/{job}", world_size=args.ranks, rank=rank)
    run(job, name, args.tables, 100, folder / "tiny", "table_wise")
    gc.collect()
    baseline = resident("VmRSS")
    sharding = "column_wise" if job == "resharding load" else None
    figures = run(job, name, args.tables, args.rows, folder / "large", sharding)
    torch.save({key: (peak - baseline, s) for key, (peak, s) in figures.items()}, folder / f"{job}-{rank}.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tables", type=int, default=8)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--folder", help="where to write the checkpoints; it should not be in memory")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "fxembed.checkpoint.chunks", "numba"])
    title = f"{args.tables} tables of {args.rows:,} x {WIDTH} on {args.ranks} ranks"
    print_header(title, "Optimizer", "A rank's share", *PHASES)
    for name in args.optimizers:
        share, cells = args.tables * args.rows * (WIDTH + OPTIMIZERS[name][1]) * 4 / args.ranks, {}
        with tempfile.TemporaryDirectory(dir=args.folder) as temporary:
            folder = Path(temporary).resolve()
            for job in ("train", *PHASES[-2:]):
                arguments = (args, folder, job, name)
                torch.multiprocessing.start_processes(
                    on_rank, arguments, args.ranks, start_method="forkserver"
                )
                ranks = [torch.load(folder / f"{job}-{rank}.pt") for rank in range(args.ranks)]
                for key in ranks[0]:
                    peak, seconds = map(max, zip(*(figures[key] for figures in ranks)))
                    cells[key] = f"{peak / share:.2f}x, {seconds:.1f} s"
        print_row(name, f"{share / 1e6:,.0f} MB", *(cells[key] for key in PHASES))


if __name__ == "__main__":
    main()
