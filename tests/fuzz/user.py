"""A model, and the names that the lines of `actions` use."""

import copy
import io
import pickle

import torch
from torch import nn

TABLES = ("user", "item", "tags", "clicks")


class Towers(nn.Module):
    """Two outputs that have no table in common."""

    def __init__(self, sparse):
        super().__init__()
        self.user = nn.Embedding(12, 4, sparse=sparse)
        self.item = nn.Embedding(40, 4, padding_idx=1, sparse=sparse)
        self.tags = nn.EmbeddingBag(9, 3, mode="mean", sparse=sparse)
        self.clicks = nn.EmbeddingBag(12, 4, mode="sum", sparse=sparse)
        self.top = nn.Linear(7, 2)

    def forward(self, ids, tags, offsets):
        left = self.top(torch.cat([self.user(ids[:, 0]), self.tags(tags, offsets)], 1))
        return left, self.item(ids[:, 1]) * self.item(ids[:, 2]).tanh() + self.clicks(ids)


def batch(seed):
    """With repeated ids, padding and an empty bag."""
    generator = torch.Generator().manual_seed(seed)
    ids, tags = torch.randint(8, (5, 3), generator=generator), torch.randint(9, (7,), generator=generator)
    return ids, tags, torch.tensor([0, 2, 2, 3, 6])


def loss_of(*outputs):
    """It is bounded, and each value counts differently."""
    return sum((0.5 * t + torch.arange(t.numel()).view(t.shape)).sin().sum() for t in outputs) / 4


def ramp(like):
    return torch.arange(like.numel()).view(like.shape).cos().to(like.dtype)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def accumulator(weight):
    return torch.autograd.graph.get_gradient_edge(weight).node


def halved(gradient):
    return None if gradient is None else gradient * 0.5


def halve_output(module, args, output):
    return output * 0.5


def shift_ids(module, args):
    return (args[0] + 1) % 8, *args[1:]


def halve_gradients(module, gradients):
    return tuple(map(halved, gradients))


def halve_tables(module, args, output):
    return output * 0.5 if isinstance(module, nn.Embedding) else None


def new_scope(sparse, transform):
    torch.manual_seed(0)
    model = Towers(sparse)
    scope = {**globals(), "start": copy.deepcopy(model.state_dict()), "pickle": pickle, "F": nn.functional}
    return scope | {"model": transform(model), "handles": [], "kept": [], "pending": []}
