"""Models for the device, each beside its untransformed twin on the CPU."""

import copy

import torch
from torch import nn

import fxembed

from .running import DEVICE, assert_matches, there


class Many(nn.Module):
    def __init__(self, count, mode="sum", padding=None, rows=60):
        super().__init__()
        self.mode = mode
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, 4, mode=mode, padding_idx=padding)
            if mode
            else nn.Embedding(rows, 4, padding)
            for _ in range(count)
        )
        self.top = nn.Linear(4 * count, 1)

    def forward(self, ids):
        rows = [table(ids[:, at] if self.mode else ids[:, at, 0]) for at, table in enumerate(self.tables)]
        return self.top(torch.cat(rows, 1))

    def draw(self, seed, size=4):
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.tables[0].num_embeddings, (size, len(self.tables), 3), generator=generator)


def moved(plain, **options):
    return fxembed.transform(copy.deepcopy(plain).to(DEVICE), **options)


def step(model, optimizer, *args, clip=False):
    optimizer.zero_grad()
    (loss := (model(*args) - 1).square().mean()).backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss.detach()


def assert_trains_alike(plain, model, make, batches, **options):
    own, its = make(plain.parameters()), make(model.parameters())
    expected = [step(plain, own, *args, **options) for args in batches]
    assert_matches([step(model, its, *args, **options) for args in there(batches)], expected)
    assert_matches(fxembed.full_state_dict(model), fxembed.full_state_dict(plain))
    return its
