"""`load` converts old entries as `load_state_dict` does."""

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import fxembed

from ..ranks import on_ranks
from .test_checkpoint import assert_equal, assert_refused


class Old(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(6, 2), nn.Embedding(6, 2)
        self.scale = nn.Parameter(torch.rand(2) + 1)


class New(Old):
    _version = 2

    def _load_from_state_dict(self, state, prefix, facts, *rest):
        if facts.get("version", 1) < 2:
            self.convert(state, prefix)
        super()._load_from_state_dict(state, prefix, facts, *rest)

    def convert(self, state, prefix):
        state[f"{prefix}scale"] = state[f"{prefix}scale"].log()


class Swapped(New):
    def convert(self, state, prefix):
        a, b = f"{prefix}a.weight", f"{prefix}b.weight"
        state[a], state[b] = state[b], state[a]


class Reshaped(New):
    def __init__(self):
        super().__init__()
        self.scale, self.c = nn.Parameter(torch.ones(1, 2)), self.b
        del self.b

    def convert(self, state, prefix):
        state[f"{prefix}scale"] = state[f"{prefix}scale"][None]
        state[f"{prefix}c.weight"] = state.pop(f"{prefix}b.weight")


class Hooked(Old):
    """It knows old entries by their names alone."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: state.setdefault(f"{prefix}count", torch.tensor(7))
        )


KINDS = [New, Swapped, Reshaped, Hooked]


def within(kind):
    return nn.Sequential(nn.Linear(1, 1), kind())


@pytest.mark.parametrize("build", [within, lambda kind: kind()], ids=["part", "whole"])
@pytest.mark.parametrize("kind", KINDS)
def test_old_entries_are_converted_once(tmp_path, kind, build):
    fxembed.save(tmp_path, torch.compile(old := build(Old)))
    (expected := build(kind)).load_state_dict(old.state_dict())
    for wrap in (lambda model: model, torch.compile, lambda model: model):
        fxembed.load(tmp_path, wrap(model := build(kind)))
        assert_equal(model.state_dict(), expected.state_dict())
        if wrap is torch.compile:
            fxembed.save(tmp_path, wrap(model))


def into_shards(rank, path):
    fxembed.save(path, old := DistributedDataParallel(within(Old)))
    for kind in KINDS:
        (expected := within(kind)).load_state_dict(old.module.state_dict())
        model = within(kind)
        fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": "row_wise"}))
        fxembed.load(path, DistributedDataParallel(model))
        assert_equal(fxembed.full_state_dict(model), expected.state_dict())


def test_sharded_tables_are_converted(tmp_path):
    on_ranks(2, into_shards, tmp_path)


def test_torchs_own_conversions(tmp_path):
    old = nn.BatchNorm1d(2)
    old._version, old.num_batches_tracked = 1, None
    fxembed.save(tmp_path, old.apply(lambda module: module.running_mean.fill_(3)))
    fxembed.load(tmp_path, model := nn.BatchNorm1d(2))
    assert model.running_mean.tolist() == [3, 3]
    fxembed.save(tmp_path, model)
    with pytest.raises(ValueError, match=r"'weight' is a \[3\]"):
        fxembed.load(tmp_path, nn.BatchNorm1d(3))


def test_what_no_module_converts_is_refused(tmp_path):
    fxembed.save(tmp_path, old := within(Old), optim.Adagrad(old.parameters()))
    model = within(Reshaped)
    assert_refused(tmp_path, model, optim.Adagrad(model.parameters()), r"'1.scale' is a \[1, 2\]")
    (model := within(New))[0] = nn.Linear(2, 1)
    assert_refused(tmp_path, model, optim.Adagrad(model.parameters()), r"'0.weight' is a \[1, 2\]")
    (model := within(New))[1].more = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=r"Missing key.*1.more.weight"):
        fxembed.load(tmp_path, model)
