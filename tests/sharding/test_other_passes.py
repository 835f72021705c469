"""Ranks whose losses come from different forward passes raise at once."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxembed

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import uncaptured, whole


@uncaptured
def backpropagating(rank, chosen):
    plain, model = nn.Sequential(nn.EmbeddingBag(40, 8)), nn.Sequential(nn.EmbeddingBag(40, 8))
    model.load_state_dict(plain.state_dict())
    fxembed.transform(model, plan=fxembed.plan(model, sharding={"0": "row_wise"}))
    ids = torch.randint(40, (2, 2, 6, 3))  # by rank and pass

    # The way out that the error names.
    torch.maximum(*(model(each).sum() for each in ids[rank])).backward()
    sum(torch.maximum(*(plain(each).sum() for each in own)) / 2 for own in ids).backward()
    for each in (plain, model):
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_close(whole(model), whole(plain))

    losses = [model(each).sum() for each in ids[rank]]
    with pytest.raises(RuntimeError, match=r"Ranks 0 and 1 .* different forward passes .* \['0'\]"):
        sum(losses[at] for at in chosen[rank]).backward()
    dist.barrier()


@pytest.mark.parametrize("chosen", [([0], [1]), ([0, 1], [0]), ([0, 1], [1])], ids=str)
def test_ranks_that_backpropagate_different_passes(chosen):
    on_ranks(2, backpropagating, chosen, timeout=60)
