"""Size, AUC and latency of each export on MovieLens, beside TorchRec's `quantize_inference_model`."""

from __future__ import annotations

import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torchrec
from sklearn.metrics import roc_auc_score
from timing import print_header, print_row, race
from torch import Tensor, nn
from torch.nn import functional as F
from torchrec.inference.modules import quantize_inference_model

import fxembed

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from movielens_data import Ratings, load

WIDTH, BATCH_SIZE = 64, 512
KEYS = ["user", "movie", "year", "genres"]


class Ranker(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(rows, WIDTH, key, feature_names=[key])
            for key, rows in zip(KEYS, sizes)
        ]
        self.sparse = torchrec.EmbeddingBagCollection(tables)
        self.mlp = nn.Sequential(nn.Linear(len(KEYS) * WIDTH, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, features: Any) -> Tensor:
        return self.mlp(self.sparse(features).values()).squeeze(1)


def features_of(data: Ratings, rows: Tensor) -> Any:
    *single, genres = data.features(rows)
    lengths = torch.cat([torch.ones(3 * len(rows), dtype=torch.int64), (genres != 0).sum(1)])
    return torchrec.KeyedJaggedTensor(KEYS, torch.cat([*single, genres[genres != 0]]), lengths=lengths)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    held_out, training = torch.randperm(len(data := load())).tensor_split([len(data) // 10])
    model = fxembed.transform(Ranker(data.sizes))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    for rows in 2 * training.split(BATCH_SIZE):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(features_of(data, rows)), data.liked[rows]).backward()
        optimizer.step()

    sizes, servers = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for dtype in (None, torch.float16, "int8", "int4"):
            name, path = f"export, {dtype or 'float32'}".replace("torch.", ""), Path(folder, "ranker.pt2")
            sizes[name] = fxembed.export(
                model, path, (features_of(data, training[:8]),), dtype=dtype
            ).bytes_after
            run = torch.export.load(path).module()
            servers[name] = lambda values, lengths, run=run: run((values, lengths.view(len(KEYS), -1)))
    plain = fxembed.restore(model).eval()
    for name, dtype in (("TorchRec, int8", torch.int8), ("TorchRec, int4", torch.quint4x2)):
        run = quantize_inference_model(
            copy.deepcopy(plain), per_table_weight_dtype=dict.fromkeys(KEYS, dtype)
        )
        sizes[name] = sum(
            t.nbytes for key, t in run.state_dict().items() if key.endswith("weight") and "sparse" in key
        )
        servers[name] = lambda values, lengths, run=run: run(
            torchrec.KeyedJaggedTensor(KEYS, values, lengths=lengths)
        )

    with torch.no_grad():
        batches = [
            (f.values(), f.lengths())
            for f in (features_of(data, held_out[:n]) for n in (1, BATCH_SIZE, None))
        ]
        times = [
            race({n: lambda _, run=run, args=args: run(*args) for n, run in servers.items()}, 30, 10)
            for args in batches[:2]
        ]
        print_header("Serving", "", "tables, kB", "AUC", "ms for one sample", f"for {BATCH_SIZE}")
        for name, run in servers.items():
            auc = roc_auc_score(data.liked[held_out], run(*batches[2]))
            print_row(name, f"{sizes[name] / 1e3:,.0f}", f"{auc:.4f}", *(each[name] for each in times))


if __name__ == "__main__":
    main()
