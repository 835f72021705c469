"""Under DistributedDataParallel, small tables are replicated and training is that of one process."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.compiler.backend import backend

from ..helpers import Recommender, assert_close, batch, lookups, loss_of, tables
from ..ranks import on_ranks


def train_on_a_rank(rank):
    for sparse in (False, True):
        torch.manual_seed(0)
        plain, fused = Recommender(sparse), fxembed.transform(Recommender(sparse))
        fused.load_state_dict(plain.state_dict())
        wrapped = DistributedDataParallel(fused)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (plain, wrapped)]
        for step in range(3):
            for optimizer in optimizers:
                optimizer.zero_grad()
            sum(loss_of(plain(*batch(2 * step + other))) / 2 for other in range(2)).backward()
            loss_of(wrapped(*batch(2 * step + rank))).backward()
            for optimizer in optimizers:
                optimizer.step()
        assert_close(fused.state_dict(), plain.state_dict())
        assert sparse or "DistributedDataParallel" in tables(fused)["user"]["update_reason"]
        assert lookups(wrapped, *batch()) == (1, 0)
    ranks_stay_alike_where_a_row_has_a_zero_gradient_on_one(rank)
    the_backend_says_how_to_avoid_a_split_at_ddps_buckets()


def ranks_stay_alike_where_a_row_has_a_zero_gradient_on_one(rank):
    model = DistributedDataParallel(fxembed.transform(torch.nn.Embedding(9, 2)))
    (model(torch.tensor([rank, 5])) * torch.tensor([[0.0], [1.0]])).sum().backward()
    fxembed.optim.LazyAdam(model.parameters(), lr=0.1, weight_decay=0.5).step()
    dist.all_gather(weights := [torch.empty(9, 2), torch.empty(9, 2)], model.module.weight.detach())
    assert torch.equal(*weights)


def the_backend_says_how_to_avoid_a_split_at_ddps_buckets():
    model = Recommender()
    model.item = torch.nn.Embedding(40_000, 16)
    with pytest.raises(RuntimeError, match="optimize_ddp = False"):
        torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)(*batch())


def test_two_ranks_equal_one_process_on_the_joined_batch():
    on_ranks(2, train_on_a_rank)
