"""The exchange and the pipeline's streams in this process, on a group of one rank: NCCL's, given a GPU."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxembed

from ..helpers import assert_close, lookups, operators, tables
from ..sharded import Ranker, draw, loss, mixed, whole


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device(request.param, 0 if request.param == "cuda" else None)
    dist.init_process_group(
        dist.get_default_backend_for_device(device), store=dist.HashStore(), rank=0, world_size=1
    )
    yield device
    dist.destroy_process_group()


def train(model, batches):
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)
    for batch in batches:
        if batch[0].is_cuda:  # so that the host runs ahead, and a missing wait or an early reuse would show
            torch.cuda._sleep(20_000_000)
        optimizer.zero_grad()
        loss(model(*batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def test_the_exchange_and_a_pipeline_that_copies(device):
    plain = Ranker().to(device)
    model = copy.deepcopy(plain)
    wrapped = DistributedDataParallel(fxembed.transform(model, plan=fxembed.plan(model, 1, sharding=mixed())))
    loader = [[t.pin_memory() if device.type == "cuda" else t for t in draw(seed)] for seed in range(8)]
    for batches in (
        lambda: ([t.to(device) for t in batch] for batch in loader),
        lambda: fxembed.pipeline(wrapped, loader, device=device),
    ):
        train(plain, ([t.to(device) for t in batch] for batch in loader))
        train(wrapped, batches())
        assert_close(whole(model), whole(plain))
    counts = operators(train, wrapped, fxembed.pipeline(wrapped, loader, device=device))
    assert counts["fxembed::exchange_rows"] == counts["fxembed::input_stage"] == 8
    assert all(table["overlapped"] for table in tables(model).values())


def test_few_ids_in_a_list_that_also_has_weights_and_a_graph_break_at_a_lookup(device):
    plain = Ranker().to(device)
    model = copy.deepcopy(plain)
    fxembed.transform(model, plan=fxembed.plan(model, 1, sharding=mixed(1) | {"clicks": "row_wise"}))
    for seed in (20, 120, 220):  # one tag, then three
        batch = [t.to(device) for t in draw(seed, 1)]
        with torch.set_grad_enabled(seed < 200):
            assert_close(model(*batch), plain(*batch))
    assert lookups(model, *batch) == (1, 0)

    batch = [t.to(device) for t in draw(0)]
    torch._dynamo.decorators.mark_unbacked(batch[2], 0)  # so its size cannot be compared with the weights'
    with warnings.catch_warnings(action="ignore"):
        assert_close(model(*batch), plain(*batch))
    assert "graph break" in str(fxembed.explain(model))
