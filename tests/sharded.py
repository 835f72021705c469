"""A model with every sort of lookup, and its training on several ranks beside one process."""

import copy
import functools
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import TableWeight, gather, wrapped_weights

from .helpers import assert_close

KINDS = ["row_wise", "column_wise", "table_wise", "replicated"]
TABLES = ["user", "item", "tags", "clicks", "wide"]


class Ranker(nn.Module):
    """Unpooled, mean and weighted lookups, a shared table, padding, and a width of 1."""

    def __init__(self, sparse=False):
        super().__init__()
        self.user = nn.Embedding(30, 5, sparse=sparse)
        self.item = nn.Embedding(41, 8, padding_idx=23, sparse=sparse)
        self.tags = nn.EmbeddingBag(21, 3, mode="mean", padding_idx=12, sparse=sparse)
        self.clicks = nn.EmbeddingBag(21, 6, mode="sum", sparse=sparse)
        self.wide = nn.Embedding(30, 1, sparse=sparse)
        self.item.weight.data[23] = self.tags.weight.data[12] = 0.5  # or it would not show in a sum
        self.bottom = nn.Linear(2, 4)
        self.top = nn.Sequential(nn.Linear(51, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, dense, ids, tags, offsets, weights):
        rows = [
            self.bottom(dense),
            self.user(ids[:, 0]),
            self.item(ids[:, 1] + 11),
            self.item(ids[:, 2:]).flatten(1),
            self.tags(tags, offsets),
            self.clicks(tags, offsets, weights),
            self.wide(ids[:, 0]),
        ]
        return self.top(torch.cat(rows, 1)).squeeze(1)


def draw(seed, size=6):
    """Arguments for a `Ranker`."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(5, (size,), generator=generator)
    tags = torch.randint(21, (int(lengths.sum()),), generator=generator)
    dense, weights = torch.randn(size, 2, generator=generator), torch.rand(len(tags), generator=generator)
    return (
        dense,
        torch.randint(30, (size, 5), generator=generator),
        tags,
        lengths.cumsum(0) - lengths,
        weights,
    )


def mixed(shift=0):
    return {name: KINDS[(at + shift) % 4] for at, name in enumerate(TABLES)}


def pair(sharding, build=Ranker, exchange_dtype=None, **options):
    """Rank 0's model as it is, and this rank's own, from another seed, sharded and under DDP."""
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(dist.get_rank())
    model = build() if dist.get_rank() else copy.deepcopy(plain)
    sharding = {"*": sharding} if isinstance(sharding, str) else sharding
    plan = fxembed.plan(model, sharding=sharding, exchange_dtype=exchange_dtype)
    return plain, DistributedDataParallel(fxembed.transform(model, plan=plan, **options))


def uncaptured(function):
    """For cases that have many models, and do not depend on their graphs."""

    @functools.wraps(function)
    def run(*args):
        warnings.filterwarnings("ignore", "fxembed: part of .* runs eagerly")
        with torch.compiler.set_stance("force_eager"):
            function(*args)

    return run


def loss(output):
    return (output.float() - 1).square().sum() / 6


def backward(model, step, sizes=None, scale=lambda loss: loss, draw=draw):
    """Of this rank's batch; or, for the plain model, of the mean loss over every rank's."""
    count = dist.get_world_size()
    batches = [draw(step * count + rank, sizes[rank] if sizes else 6) for rank in range(count)]
    if isinstance(model, DistributedDataParallel) or wrapped_weights(model):
        scale(loss(model(*batches[dist.get_rank()]))).backward()
    else:
        scale(sum(loss(model(*batch)) for batch in batches) / count).backward()


def train(model, optimizer, steps=3, first=0, **options):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        backward(model, step, **options)
        optimizer.step()


def whole(model):
    model = getattr(model, "module", model)
    return {k: gather(v) if isinstance(v, TableWeight) else v.clone() for k, v in model.state_dict().items()}


def assert_trains_alike(
    plain, model, make=lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3), loop=train, **options
):
    """From the plain model's weights, with fresh optimizers."""
    getattr(model, "module", model).load_state_dict(plain.state_dict())
    before = whole(plain)
    results = [loop(each, make(list(each.parameters())), **options) for each in (plain, model)]
    assert_close(whole(model), whole(plain))
    assert_close(results[1], results[0])
    assert any(not torch.equal(before[name], value) for name, value in whole(plain).items())
