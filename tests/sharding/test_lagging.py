"""Sharded and pruned tables lag too."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim

import fxembed
from fxembed.optim.lagging import _lag_of

from ..helpers import assert_close, tables
from ..lagging import always_lagging
from ..ranks import on_ranks
from ..sharded import Ranker, draw, mixed, pair, train, whole

ADAMW = partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.2)


def sharded(rank, folder):
    plain, model = pair(mixed())
    optimizers = [ADAMW(each.parameters()) for each in (plain, model)]
    with always_lagging():
        for has_compiled in (False, True):
            for each, optimizer in zip((plain, model), optimizers):
                train(each, optimizer, 6, sizes=[1, 2])
            assert not has_compiled or _lag_of(model.module.user.weight.local).history.now == 6
            assert not tables(model)["clicks"]["lags"]  # which is replicated
            dist.barrier()
            if rank == 0:
                with torch.no_grad():
                    assert_close(model.module(*draw(99)), plain(*draw(99)))
                assert not has_compiled or _lag_of(model.module.user.weight.local)
                assert_close(model.module.item.weight.norm(), plain.item.weight.norm())
            fxembed.save(folder, model, optimizers[1])
    assert_close(whole(model), whole(plain))
    fxembed.load(folder, resumed := Ranker(), its := ADAMW(resumed.parameters()))
    assert_close(its.state_dict()["state"], optimizers[0].state_dict()["state"])


def test_sharded_tables(tmp_path):
    on_ranks(2, sharded, tmp_path)


def pruned(rank=0):
    plain, prune, results = Ranker(), {"item": fxembed.Prune(20, interval=3)}, []
    for kernel in ("reference", "cpu"):
        plan = fxembed.plan(plain, prune=prune, sharding={"*": "row_wise"}) if dist.is_initialized() else None
        model = fxembed.transform(copy.deepcopy(plain), prune=prune, plan=plan, kernel=kernel)
        optimizer = ADAMW([model.item.weight])
        with always_lagging():
            for step in range(14):
                model.zero_grad()
                model(*draw(step % 4 * 2 + rank, 1)).sum().backward()
                optimizer.step()
        assert kernel == "reference" or _lag_of(model.item.weight.local).history.now > 9
        results.append([whole(model), optimizer.state[model.item.weight]["exp_avg"].local.clone()])
    assert_close(*results)


@pytest.mark.parametrize("ranks", [1, 2])
def test_pruned_tables(ranks):
    pruned() if ranks == 1 else on_ranks(ranks, pruned)
