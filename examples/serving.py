"""Train on two ranks with pruning, export in int8, and score in a fresh process without fxembed.

The ratings are by GroupLens Research.
"""

import argparse
import datetime
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from movielens_data import load
from pruning import BATCH_SIZE, EPOCHS, INTERVAL, Ranker, split
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

import fxembed

RANKS = 2
SERVER = """
import sys
sys.modules["fxembed"] = None  # importing it would now fail

import torch

score = torch.export.load(sys.argv[1]).module()
torch.save(score(*torch.load(sys.argv[2])), sys.argv[3])
"""


def train(rank: int, folder: Path, program: Path) -> None:
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=RANKS, rank=rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    training, (*requests, labels) = split(data := load(), seed=0)
    model, prune = (
        Ranker(data.sizes[0], data.sizes[1] + 1, width=64),
        {"movie": fxembed.Prune(0.25, INTERVAL)},
    )
    plan = fxembed.plan(model, sharding={"movie": "row_wise"}, prune=prune)
    parallel = torch.nn.parallel.DistributedDataParallel(fxembed.transform(model, plan=plan, prune=prune))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    for _ in range(EPOCHS):
        for batch in zip(*(column.split(BATCH_SIZE) for column in training)):
            *ids, liked = (column[rank::RANKS] for column in batch)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(parallel(*ids), liked).backward()
            optimizer.step()

    before, after, difference = fxembed.export(model, program, tuple(ids), dtype="int8")
    if rank == 0:
        with torch.no_grad():
            print(f"Trained on {RANKS} ranks: AUC {roc_auc_score(labels, model.eval()(*requests)):.4f}")
        print(f"Tables: {before:,} bytes, and {after:,} exported. Outputs differ by up to {difference:.1e}.")
        serve(program, requests, labels, folder)
    dist.barrier()
    dist.destroy_process_group()


def serve(program: Path, requests: list[torch.Tensor], labels: torch.Tensor, folder: Path) -> None:
    torch.save(requests, folder / "requests.pt")
    subprocess.run(
        [sys.executable, "-c", SERVER, program, folder / "requests.pt", folder / "scores.pt"], check=True
    )
    print(
        f"Served without fxembed: AUC {roc_auc_score(labels, torch.load(folder / 'scores.pt').detach()):.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, nargs="?", default="ranker.pt2", help="the file to write")
    program = parser.parse_args().program
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder), program), RANKS)


if __name__ == "__main__":
    main()
