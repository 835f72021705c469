"""A sequence model that multiplies by its item table."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxembed.kernels import scoring

from .helpers import assert_close

ITEMS = 100


class Scorer(nn.Module):
    """`end(model, queries, targets)` gives its result."""

    def __init__(self, end, items=ITEMS, sparse=False, frozen=False, checkpointed=False):
        super().__init__()
        self.item, self.mix = nn.Embedding(items, 8, padding_idx=0, sparse=sparse), nn.Linear(8, 8)
        self.head, self.end, self.checkpointed = nn.Linear(8, items), end, checkpointed
        self.head.weight = self.item.weight.requires_grad_(not frozen)
        self.bias, self.temperature = nn.Parameter(torch.randn(items)), nn.Parameter(torch.tensor([0.7]))

    def forward(self, ids, targets):
        queries = self.mix(self.item(ids)).tanh() * 1.5
        if self.checkpointed:
            return checkpoint(lambda *args: self.end(self, *args), queries, targets, use_reentrant=False)
        return self.end(self, queries, targets)


def draw(seed, size=6):
    """Ids and targets, of which some are ignored."""
    ids, targets = torch.randint(ITEMS, (2, size, 3), generator=torch.Generator().manual_seed(seed))
    return ids.clone(), targets.masked_fill(targets % 5 == 0, -100)


def use_small_tiles(setattr=setattr):
    setattr(scoring, "CPU_TILE", (64, 2048))
    setattr(scoring, "GPU_TILE", (64, 2048))
    setattr(scoring, "_MOST_ROWS", 32)


@pytest.fixture
def small_tiles(monkeypatch):
    use_small_tiles(monkeypatch.setattr)


def assert_is_the_top(found, queries, weight, exclude):
    """Among ids that tie, any will do."""
    (scores, ids), logits = found, F.pad(queries @ weight.T, (0, 1), value=-torch.inf).detach()
    logits.scatter_(-1, exclude % logits.shape[-1], -torch.inf)
    assert_close(scores, logits.topk(scores.shape[-1]).values)
    assert_close(scores, logits.gather(-1, ids % logits.shape[-1]))
    ordered = ids.sort().values
    assert ((ordered.diff() > 0) | (ordered[..., 1:] == -1)).all()
