"""An optimizer inside TorchRec's wrappers keeps the fused update, and is saved and loaded."""

import pytest
import torch

import fxembed

from ..helpers import Recommender, assert_close, batch, loss_of, tables

keyed = pytest.importorskip("torchrec.optim.keyed")


def build():
    model = fxembed.transform(Recommender())
    named = dict(model.named_parameters())
    top = {name: named.pop(name) for name in list(named) if name.startswith("top")}
    rows = keyed.KeyedOptimizerWrapper(named, lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3))
    layers = keyed.KeyedOptimizerWrapper(top, lambda p: torch.optim.Adam(p, 0.1, eps=1e-3))
    return model, keyed.CombinedOptimizer([rows, layers])


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model(*batch(step))).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2  # through the wrapper, as a scheduler would
    return model.state_dict(), optimizer.state_dict()


def test_a_run_resumes(tmp_path):
    first, second = build(), build()
    train(*first, range(2))
    fxembed.save(tmp_path, *first)
    fxembed.load(tmp_path, *second)
    assert_close(train(*second, range(2, 4)), train(*first, range(2, 4)))
    assert all(table["update_fused"] for table in tables(second[0]).values())


def test_a_wrapper_with_state_of_its_own_is_refused_by_name(tmp_path):
    warmup = pytest.importorskip("torchrec.optim.warmup")
    model, optimizer = build()
    optimizer = warmup.WarmupOptimizer(optimizer.optimizers[0][1], [warmup.WarmupStage(max_iters=5)])
    train(model, optimizer, range(1))
    with pytest.raises(ValueError, match="WarmupOptimizer keeps state of its own"):
        fxembed.save(tmp_path, model, optimizer)
