"""Small models, and their comparison with an untransformed twin."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fxembed


class Model(nn.Module):
    """A model from its parts and a function `forward(self, *args)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


class Recommender(nn.Module):
    """Pooled and unpooled lookups, a shared table, padding, odd widths and dense layers."""

    def __init__(self, sparse=False):
        super().__init__()
        self.user = nn.Embedding(30, 10, sparse=sparse)
        self.item = nn.Embedding(400, 16, padding_idx=3, sparse=sparse)
        self.tags = nn.EmbeddingBag(20, 3, mode="mean", sparse=sparse)
        self.top = nn.Sequential(nn.Linear(45, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, tags, offsets):
        rows = [self.user(ids[:, 0]), self.item(ids[:, 1]), self.item(ids[:, 2]), self.tags(tags, offsets)]
        return self.top(torch.cat(rows, 1)).squeeze(1)

    def tables(self):
        return [self.user.weight, self.item.weight, self.tags.weight]


def batch(seed=0, size=8, device="cpu"):
    """Arguments for a `Recommender`."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (size,), generator=generator)
    ids = torch.randint(12, (size, 3), generator=generator)
    tags = torch.randint(20, (int(lengths.sum()),), generator=generator)
    return ids.to(device), tags.to(device), (lengths.cumsum(0) - lengths).to(device)


def twins(model, **options):
    """The model, and a transformed copy."""
    return model, fxembed.transform(copy.deepcopy(model), **options)


def loss_of(output):
    """Weights every element differently, so that a permutation shows."""
    flat = torch.cat([t.flatten().float() for t in tree_leaves(output) if t.is_floating_point()])
    return (flat * torch.linspace(0.5, 1.5, len(flat), device=flat.device)).square().sum() / max(len(flat), 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def gradients(model):
    return {
        name: None if p.grad is None else p.grad.to_dense().clone() for name, p in model.named_parameters()
    }


def assert_same(plain, fused, *args):
    """The same outputs and gradients, from the same random state and fresh copies of the arguments."""
    results = []
    for model in (plain, fused):
        torch.manual_seed(1)
        model.zero_grad()
        given = tree_map_only(torch.Tensor, torch.clone, args)
        output = model(*given)
        if (loss := loss_of(output)).requires_grad:
            loss.backward()
        needs = [t.requires_grad for t in tree_leaves(output)]
        results.append((output, needs, gradients(model), model.state_dict(), tree_leaves(given)))
    assert_close(results[1], results[0])


def operators(run, *args):
    """How often each operator runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(*args)
    return Counter(event.name for event in profile.events())


def lookups(model, *args):
    """The numbers of batched calls and of torch's own lookups in one forward pass."""
    model(*args)  # tracing shows in a profile too
    counts = operators(model, *args)
    return counts["fxembed::lookup"], counts["aten::embedding"] + counts["aten::embedding_bag"]


def tables(model):
    return fxembed.explain(model).to_dict()["tables"]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-3)


def assert_trains_alike(models, step, make=adam, steps=4):
    """`step(model, optimizer, number)` gives what else to compare. Returns each table's `update_fused`."""
    results = []
    for model in models:
        torch.manual_seed(1)
        optimizer = make(model)
        seen = [step(model, optimizer, number) for number in range(steps)]
        results.append((seen, model.state_dict(), optimizer.state_dict()["state"]))
    assert_close(results[1], results[0])
    return {name: table["update_fused"] for name, table in tables(models[1]).items()}


def descending(loss):
    """A step on `loss(model)`, for the above."""

    def step(model, optimizer, number):
        optimizer.zero_grad()
        (value := loss(model)).backward()
        optimizer.step()
        return value.detach()

    return step


def largest_allocation(run):
    """In bytes."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        run()
    return max(event.self_cpu_memory_usage for event in seen.events())
