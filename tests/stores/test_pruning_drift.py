"""Rows follow the popular ids when those change."""

import pytest
import torch
from torch import nn

import fxembed

IDS, ROWS, INTERVAL = 20_000, 500, 10


def test_the_hit_rate_recovers_to_within_five_points_of_the_best():
    torch.manual_seed(0)
    popularity = torch.arange(1, IDS + 1) ** -1.05
    best = float(popularity[: ROWS - 1].sum() / popularity.sum())  # the last row is the fallback
    table = fxembed.transform(nn.EmbeddingBag(IDS, 8), prune={"": fxembed.Prune(ROWS, INTERVAL)})
    optimizer = torch.optim.SGD(table.parameters(), 0.1)

    def hit_rate_after(intervals, id_of_rank):
        for ranks in popularity.multinomial(intervals * INTERVAL * 1000, True).view(-1, 100, 10):
            optimizer.zero_grad()
            table(id_of_rank[ranks]).sum().backward()
            optimizer.step()
        return fxembed.explain(table).to_dict()["tables"][""]["pruning"]["hit_rate"]

    assert hit_rate_after(15, torch.randperm(IDS)) == pytest.approx(best, abs=0.05)
    for _ in range(2):
        id_of_rank = torch.randperm(IDS)
        assert hit_rate_after(1, id_of_rank) < best - 0.4
        assert hit_rate_after(5, id_of_rank) == pytest.approx(best, abs=0.05)
