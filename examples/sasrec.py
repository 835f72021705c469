"""Train a small SASRec on MovieLens twice, with and without fxembed, and print recall@10.

The model predicts each user's next movie by a softmax over all movies. The ratings are by GroupLens Research.
"""

import argparse
import copy
import sys
import time
from pathlib import Path

import torch
from movielens_data import DataError, Ratings, load
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import fxembed

LENGTH, WIDTH, BATCH_SIZE = 20, 48, 64


class SASRec(nn.Module):
    """Self-attention over the movies so far. Movie 0 is padding, which follows the others."""

    def __init__(self, movies: int) -> None:
        super().__init__()
        self.movie, self.position = nn.Embedding(movies, WIDTH, padding_idx=0), nn.Embedding(LENGTH, WIDTH)
        for table in self.parameters():
            nn.init.normal_(table, std=0.02)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.2, "gelu", batch_first=True)

    def encode(self, history: Tensor) -> Tensor:
        length = history.shape[1]
        rows = self.movie(history) + self.position(torch.arange(length))
        later = torch.ones(length, length, dtype=torch.bool).triu(1)
        return self.block(F.layer_norm(rows, [WIDTH]), later)

    def forward(self, history: Tensor, following: Tensor) -> Tensor:
        logits = self.encode(history) @ self.movie.weight.T
        return F.cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=0)


def sequences(data: Ratings) -> list[Tensor]:
    """The movies of each user who has three or more, in the order of their ratings."""
    order = data.time.argsort(stable=True)
    order = order[data.user[order].argsort(stable=True)]
    return [each for each in (data.movie[order] + 1).split(data.user.bincount().tolist()) if len(each) > 2]


def train(model: SASRec, seen: list[Tensor], epochs: int) -> None:
    torch.manual_seed(0)
    windows = pad_sequence([part for each in seen for part in each.split(LENGTH + 1) if len(part) > 1], True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(epochs):
        for batch in windows[torch.randperm(len(windows))].split(BATCH_SIZE):
            optimizer.zero_grad()
            model(batch[:, :-1], batch[:, 1:]).backward()
            optimizer.step()


@torch.no_grad()
def last_states(model: SASRec, seen: list[Tensor]) -> Tensor:
    recent = [each[-LENGTH:] for each in seen]
    states = model.eval().encode(pad_sequence(recent, batch_first=True))
    return states[torch.arange(len(recent)), [len(each) - 1 for each in recent]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="an unpacked MovieLens download")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    try:
        data = load(options.data)
    except DataError as error:
        sys.exit(f"error: {error}")
    if not (movies := sequences(data)) or data.sizes[1] < 10:
        sys.exit("error: this needs ten movies, and a user with three ratings")
    seen, held_out = [each[:-1] for each in movies], torch.stack([each[-1:] for each in movies])
    left_out = F.pad(pad_sequence(seen, batch_first=True), (0, 1))  # with the padding id

    torch.manual_seed(0)
    plain = SASRec(data.sizes[1] + 1)
    model = fxembed.transform(copy.deepcopy(plain))
    print(f"MovieLens, by GroupLens Research: each of {len(seen):,} users' last movie is held out")
    for name, net in {"plain": plain, "fxembed": model}.items():
        start = time.perf_counter()
        train(net, seen, options.epochs)
        seconds, states = time.perf_counter() - start, last_states(net, seen)
        if net is plain:
            best = (states @ net.movie.weight.T).scatter(1, left_out, -torch.inf).topk(10).indices
        else:
            _, best = fxembed.topk(net.movie, states, 10, exclude=left_out)
        print(
            f"{name:8} recall@10 {(best == held_out).any(1).float().mean():.4f}, trained in {seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
