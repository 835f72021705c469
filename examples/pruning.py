"""Train on MovieLens with a full movie table, a pruned one, and one that hashes ids into as many rows.

All three have the same settings and see the same batches. The ratings are by GroupLens Research.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from movielens_data import DataError, Ratings, load
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

import fxembed

EPOCHS, BATCH_SIZE, WIDTH, INTERVAL = 2, 512, 32, 20
LIKED, RECENT = 10, 5  # the lengths of the two histories
FRACTIONS, SEEDS = (0.02, 0.05, 0.1, 0.25, 0.5), (0, 1, 2)
Split = tuple[Tensor, ...]  # the model's arguments, then the labels


class Ranker(nn.Module):
    """Will this user rate this movie 4 or more? Three features share the movie table. Movie 0 is padding."""

    def __init__(self, users: int, movies: int, width: int = WIDTH) -> None:
        super().__init__()
        self.user = nn.Embedding(users, width)
        self.movie = nn.Embedding(movies, width, padding_idx=0)
        self.liked = nn.EmbeddingBag(movies, width, mode="mean", padding_idx=0)
        self.liked.weight = self.movie.weight
        for table in self.parameters():
            nn.init.normal_(table, std=0.01)
        self.mlp = nn.Sequential(nn.Linear(4 * width, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, user: Tensor, movie: Tensor, liked: Tensor, recent: Tensor) -> Tensor:
        candidate, sequence = self.movie(movie), self.movie(recent)
        attention = (sequence * candidate[:, None]).sum(2, keepdim=True).softmax(1)
        x = [self.user(user), candidate, self.liked(liked), (attention * sequence).sum(1)]
        return self.mlp(torch.cat(x, dim=1)).squeeze(1)


def history(data: Ratings, among: Tensor, length: int) -> Tensor:
    """For each rating, the movies that its user had rated last, strictly earlier, `among` these ratings."""
    moment = data.user * len(data) + data.time.unique(return_inverse=True)[1]
    among = among[moment[among].argsort(stable=True)]
    places = torch.searchsorted(moment[among], moment)[:, None] + torch.arange(-length, 0)
    earlier = among[places.clamp(min=0)]
    return (data.movie[earlier] + 1) * ((places >= 0) & (data.user[earlier] == data.user[:, None]))


def split(data: Ratings, seed: int) -> tuple[Split, Split]:
    """Ratings to train on, and a random tenth that is held out, also from the histories."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    held_out, training = order.tensor_split([len(data) // 10])
    liked, recent = history(data, training[data.liked[training] > 0], LIKED), history(data, training, RECENT)
    columns = data.user, data.movie + 1, liked, recent, data.liked
    return tuple(c[training] for c in columns), tuple(c[held_out] for c in columns)


def run(
    data: Ratings, splits: tuple[Split, Split], seed: int, way: str, fraction: float
) -> tuple[int, float]:
    """The movie table's bytes, with pruning's bookkeeping, and the held-out AUC."""
    torch.manual_seed(seed)
    users, movies = data.sizes[0], data.sizes[1] + 1
    rows = max(round(fraction * movies), 3)
    if way == "hashed":
        row_of = F.pad(torch.randperm(movies - 1) % (rows - 1) + 1, (1, 0))  # spreads the ids evenly
        splits = [(user, *(row_of[x] for x in ids), labels) for user, *ids, labels in splits]
    model = Ranker(users, rows if way == "hashed" else movies)
    prune = {"movie": fxembed.Prune(rows, interval=INTERVAL)} if way == "pruned" else None
    model = fxembed.transform(model, prune=prune)

    optimizer, (training, held_out) = torch.optim.Adagrad(model.parameters(), lr=0.05), splits
    for _ in range(EPOCHS):
        for *features, labels in zip(*(column.split(BATCH_SIZE) for column in training)):
            if len(labels) == BATCH_SIZE:
                optimizer.zero_grad()
                F.binary_cross_entropy_with_logits(model(*features), labels).backward()
                optimizer.step()

    pruning = fxembed.explain(model).to_dict()["tables"]["movie"]["pruning"]
    with torch.no_grad():
        scores = fxembed.restore(model).eval()(*held_out[:-1])
    size = pruning["bytes_after"] if pruning else model.movie.weight.nbytes
    return size, roc_auc_score(held_out[-1], scores)


def sweep(data: Ratings, picture: Path) -> None:
    from matplotlib import pyplot as plt

    splits = {seed: split(data, seed) for seed in SEEDS}
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for way, fractions in {"full": [1], "pruned": FRACTIONS, "hashed": FRACTIONS}.items():
        points = []
        for fraction in fractions:
            sizes, aucs = zip(*(run(data, splits[seed], seed, way, fraction) for seed in SEEDS))
            points.append((sizes[0] / 1e3, statistics.mean(aucs), min(aucs), max(aucs)))
            each = " ".join(f"{auc:.4f}" for auc in aucs)
            print(f"{way:6} {fraction:4.0%} {sizes[0] / 1e3:7,.0f} kB  AUC {points[-1][1]:.4f} ({each})")
        kilobytes, means, lows, highs = zip(*points)
        color = axes.plot(kilobytes, means, "o-", label=way)[0].get_color()
        axes.vlines(kilobytes, lows, highs, color=color, alpha=0.5)
        if way == "full":
            axes.axhline(means[0], color=color, linestyle=":")
        beside = (4, -11) if way == "hashed" else (-32, 5)
        for fraction, size, mean in zip(fractions, kilobytes, means):
            axes.annotate(f"{fraction:.0%}", (size, mean), beside, textcoords="offset points", color=color)
    axes.set(xscale="log", xlabel="Movie table with bookkeeping, kB", ylabel="Held-out AUC")
    axes.set_title(f"MovieLens, by share of rows: mean and range of {len(SEEDS)} seeds", fontsize=11)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.margins(0.08)
    axes.legend(loc="lower right")
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="an unpacked MovieLens download")
    parser.add_argument("--sweep", type=Path, metavar="PNG", help="plot AUC against memory, with matplotlib")
    arguments = parser.parse_args()
    try:
        data = load(arguments.data)
    except DataError as error:
        sys.exit(f"error: {error}")
    if len(data) < 2 * BATCH_SIZE:
        sys.exit(f"error: {len(data)} ratings are too few for a batch of {BATCH_SIZE} and a held-out tenth")

    print(f"MovieLens, by GroupLens Research: {len(data):,} ratings of {data.sizes[1]:,} movies\n")
    if arguments.sweep:
        return sweep(data, arguments.sweep)
    splits = split(data, seed=0)
    for way, fraction in {"full": 1, "pruned": 0.25, "hashed": 0.25}.items():
        size, auc = run(data, splits, 0, way, fraction)
        print(f"{way:6} {fraction:4.0%} {size / 1e3:7,.0f} kB  AUC {auc:.4f}")


if __name__ == "__main__":
    main()
