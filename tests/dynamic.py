"""A model for raw ids, and dynamic tables as their documentation states them, on plain modules and dicts."""

from collections import Counter

import numpy as np
import torch
from torch import nn

import fxembed
from fxembed.stores.refilling import shard_of

PADDING = 2
_generator = torch.Generator().manual_seed(5)
IDS = torch.cat(
    [
        torch.tensor([PADDING, -1, 0, 1, 4, -(2**63), 2**63 - 1, 2**32, 2**33]),
        torch.randint(-(2**63), 2**63 - 1, (150,), generator=_generator),
    ]
)


class RawRanker(nn.Module):
    """Unpooled, mean and weighted lookups, a shared table, padding, and a plain table beside them."""

    def __init__(self, rows=5):
        super().__init__()
        self.user = nn.Embedding(rows, 4)
        self.item = nn.Embedding(rows, 6, padding_idx=PADDING)
        self.tags = nn.EmbeddingBag(rows, 3, mode="mean", padding_idx=PADDING)
        self.clicks = nn.EmbeddingBag(rows, 2, mode="sum")
        self.hour = nn.Embedding(24, 2)
        self.item.weight.data[PADDING] = 0.5
        self.top = nn.Sequential(nn.Linear(23, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, tags, offsets, weights):
        rows = [
            self.user(ids[:, 0]),
            self.item(ids[:, 1]),
            self.item(ids[:, 2:]).sum(1),
            self.tags(tags, offsets),
            self.clicks(tags, offsets, weights),
            self.hour(ids[:, 0] % 24),
        ]
        return self.top(torch.cat(rows, 1)).squeeze(1)


RAW = ["user", "item", "tags", "clicks"]


def all_dynamic(**options):
    return dict.fromkeys(RAW, fxembed.Dynamic(**options))


def draw(seed, size=6):
    """Arguments for a `RawRanker`. The first of `IDS` are the likeliest."""
    generator = torch.Generator().manual_seed(seed)

    def some(*shape):
        return IDS[(torch.rand(shape, generator=generator) ** 2 * len(IDS)).long()]

    lengths = torch.randint(5, (size,), generator=generator)
    tags = some(int(lengths.sum()))
    return some(size, 4), tags, lengths.cumsum(0) - lengths, torch.rand(len(tags), generator=generator)


def vectors(model, ids=IDS):
    """What evaluation reads for these ids, and the other parameters."""
    model = getattr(model, "module", model)
    with torch.no_grad():
        read = {name: getattr(model, name).weight[ids.to(model.hour.weight.device)].cpu() for name in RAW}
        return read | {n: p.cpu().clone() for n, p in model.top.named_parameters()}


class DynamicByHand:
    """Makes a plain table one with no cap, whose last row is the fallback. `like` gives its fresh rows."""

    def __init__(self, table, like, admit=1, room=200):
        self.table, self.admit, self.fresh = table, admit, shard_of(like.weight).fresh
        self.rows, self.counts = {id_: id_ for id_ in range(len(table.weight))}, Counter()
        table.weight = nn.Parameter(nn.functional.pad(table.weight.detach(), (0, 0, 0, room)))
        table.register_forward_pre_hook(self._map)

    def places(self, ids):
        places = [self.rows.get(id_, len(self.table.weight) - 1) for id_ in ids.flatten().tolist()]
        return torch.tensor(places, dtype=torch.int64).view(ids.shape)

    def see(self, *batches):
        """The ids of one batched call."""
        self.counts.update(id_ for ids in batches for id_ in ids.flatten().tolist())
        for id_, count in self.counts.items():
            if count >= self.admit and id_ not in self.rows:
                self.rows[id_] = len(self.rows)
                width = range(self.table.embedding_dim)
                self.table.weight.data[self.rows[id_]] = self.fresh.of(np.array([id_]), width)[0]

    def _map(self, table, args):
        return self.places(args[0]), *args[1:]


class RankerByHand:
    def __init__(self, plain, model, admit=1):
        model = getattr(model, "module", model)
        self.model = plain
        self.tables = {name: DynamicByHand(getattr(plain, name), getattr(model, name), admit) for name in RAW}

    def __call__(self, *batches):
        """Each batch's output, after seeing all."""
        ids, tags = (torch.cat([batch[at] for batch in batches]) for at in range(2))
        for name, seen in zip(RAW, (ids[:, 0], ids[:, 1:], tags, tags)):
            self.tables[name].see(seen)
        return [self.model(*batch) for batch in batches]

    def vectors(self):
        read = {name: each.table.weight.detach()[each.places(IDS)] for name, each in self.tables.items()}
        return read | {n: p.detach().clone() for n, p in self.model.top.named_parameters()}
