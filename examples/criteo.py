"""Train a plain DLRM on Criteo's click logs, with its large tables sharded over the ranks.

    torchrun --nproc-per-node 2 examples/criteo.py [--data train.txt]

It also runs with `python`. Run it again, on any number of ranks, and it goes on from its checkpoint.
"""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from criteo_data import COUNTS, DISTINCT, IDS, Batch, generate, read
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import fxembed

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
GENERATED_STEPS = 200


class DLRM(nn.Module):
    """An MLP over the dot products of 26 embeddings and one more vector, which an MLP makes of the counts."""

    def __init__(self, rows: int, width: int = 16) -> None:
        super().__init__()
        tables = {name: nn.Embedding(min(distinct, rows), width) for name, distinct in zip(IDS, DISTINCT)}
        self.tables = nn.ModuleDict(tables)
        self.bottom = nn.Sequential(nn.Linear(len(COUNTS), 64), nn.SiLU(), nn.Linear(64, width))
        self.top = nn.Sequential(
            nn.Linear(width + math.comb(len(IDS) + 1, 2), 128), nn.SiLU(), nn.Linear(128, 1)
        )

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(counts.clamp(min=0).log1p())
        hashed = ids * 1_000_003 % (2**31 - 1)
        rows = [table(hashed[:, at] % table.num_embeddings) for at, table in enumerate(self.tables.values())]
        vectors = torch.stack([dense, *rows], 1)
        first, second = torch.triu_indices(len(IDS) + 1, len(IDS) + 1, 1, device=ids.device)
        return self.top(torch.cat([dense, (vectors @ vectors.mT)[:, first, second]], 1)).squeeze(1)


def shares(batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
    """This rank's part of each batch, and the whole's size. So the number of ranks changes no result."""
    for batch in batches:
        yield Batch(*(tensor.tensor_split(RANKS)[RANK] for tensor in batch)), len(batch.clicked)


def train(options: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):  # no rank ever holds the whole of a sharded table
        model = DLRM(options.rows)
    plan = fxembed.plan(model, optimizer="Adagrad", batch_size=-(-options.batch_size // RANKS), device=device)
    model = fxembed.transform(model, plan=plan, init=lambda _, rows: rows.normal_(std=0.05), device=device)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
        say(f"{plan}\n")
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-4)

    data = (
        f"{options.data.name} ({options.data.stat().st_size:,} bytes)" if options.data else "generated data"
    )
    say(f"Training on {data}" + ("" if options.data else " of Criteo's shape. For real logs, give --data."))
    position = resume(options.checkpoint, model, optimizer, data)
    if options.data:
        batches = itertools.islice(read(options.data, options.batch_size, position), options.steps)
    else:
        batches = itertools.islice(generate(options.batch_size, position), options.steps or GENERATED_STEPS)

    def save() -> None:
        if dist.is_initialized():
            dist.all_reduce(totals)
        loss, clicks = (totals / (position - saved)).tolist()
        guess = F.binary_cross_entropy(torch.tensor(clicks), torch.tensor(clicks))
        speed = (position - saved) / (time.perf_counter() - start)
        fxembed.save(options.checkpoint, model, optimizer, extra={"data": data, "position": position})
        say(
            f"{position:>11,} samples: log loss {loss:.4f}, {guess:.4f} by click rate; {speed:,.0f} samples/s"
        )

    # Every sample is scored before it is learned from, so these losses are on unseen data.
    totals, saved, start = torch.zeros(2, device=device), position, time.perf_counter()
    loader = fxembed.pipeline(model, shares(batches), inputs=lambda share: share[0][:2], device=device)
    for step, ((counts, ids, clicked), size) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(counts, ids), clicked, reduction="sum")
        (loss * RANKS / size).backward()  # gradients are averaged over the ranks
        optimizer.step()
        totals += torch.stack([loss.detach(), clicked.sum()])
        position += size
        if step % options.save_every == 0:
            save()
            totals, saved, start = totals.zero_(), position, time.perf_counter()
    if position > saved:
        save()
    say(f"The checkpoint in {options.checkpoint} is at sample {position:,}.")


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, data: str) -> int:
    """Load the checkpoint, if there is one, and return how many samples of this data it has seen."""
    try:
        extra = fxembed.load(path, model, optimizer)
    except FileNotFoundError:
        return 0
    if extra["data"] != data:
        say(f"Resuming from {path}, which was trained on {extra['data']}, at the start of this data.")
        return 0
    say(f"Resuming from {path} at sample {extra['position']:,}.")
    return extra["position"]


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="tab-separated, or CSV with a header; may be .gz (default: generated data)")
    add("--checkpoint", type=Path, default="checkpoints/criteo", help="a folder (default: %(default)s)")
    add("--steps", type=positive, help=f"in this run (default: to the file's end, or {GENERATED_STEPS})")
    add("--save-every", type=positive, default=50, help="steps (default: %(default)s)")
    add("--batch-size", type=positive, default=1024, help="of all ranks together (default: %(default)s)")
    add("--rows", type=positive, default=100_000, help="the most in a table (default: %(default)s)")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if RANKS > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(options, device)
    except (OSError, ValueError) as error:  # of the data or the checkpoint; every rank has the same
        sys.exit(f"error: {error}")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
