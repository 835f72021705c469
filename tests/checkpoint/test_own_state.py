"""What a wrapper or a subclass adds to an optimizer's `state_dict` is saved and loaded."""

from collections import defaultdict

import pytest
import torch
from torch import nn, optim

import fxembed
from fxembed.optim import RowWiseAdagrad

from ..helpers import Model, assert_close
from ..ranks import on_ranks
from .test_checkpoint import assert_equal


class Lookahead(optim.Optimizer):
    """It nests the inner `state_dict`, and has slow weights by parameter from its first step on."""

    def __init__(self, parameters, make=lambda p: optim.Adagrad(p, 0.1, eps=1e-3)):
        self.inner, self.count, self.slow = make(parameters), 0, defaultdict(dict)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            self.slow[p].setdefault("weight", p.detach().clone())
        self.inner.step()
        for p in self.slow if self.count % 3 == 0 else ():
            p.detach().copy_(self.slow[p]["weight"].lerp_(p.detach(), 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "count": self.count, "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.count, self.slow = state["count"], state["slow"]


class Flat(Lookahead):
    """It adds entries to the inner `state_dict`, with the slow weights in a list."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state = {}

    def state_dict(self):
        return {**self.inner.state_dict(), "count": self.count, "slow": list(self.slow.values())}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.count, self.param_groups = state["count"], self.inner.param_groups
        self.slow.update(zip(self.param_groups[0]["params"], state["slow"]))


class WarmsUp:
    count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0].update(lr=0.02 * self.count, eps=1e-3)
        return super().step(closure)


class Warm(WarmsUp, RowWiseAdagrad):
    def state_dict(self):
        return {**super().state_dict(), "count": torch.tensor(self.count)}

    def load_state_dict(self, state):
        self.count = int(state.pop("count"))
        super().load_state_dict(state)


class Nesting(WarmsUp, optim.Adam):
    def state_dict(self):
        return {"adam": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state["adam"])
        self.count = state["count"]


MAKERS = {
    "nested": Lookahead,
    "row_wise": lambda p: Lookahead(p, lambda p: RowWiseAdagrad(p, 0.1, eps=1e-3)),
    "twice": lambda p: Lookahead(p, Warm),
    "flat": Flat,
    "subclass": Warm,
    "nesting": Nesting,
}


def build(seed):
    torch.manual_seed(seed)
    parts = {"a": nn.Embedding(9, 4), "b": nn.Embedding(9, 4), "c": nn.Embedding(12, 4)}
    return Model(lambda self, ids: (self.a(ids) * self.b(ids) + self.c(ids)).sin().sum(), **parts)


def train(model, optimizer, steps):
    for step in steps:
        model.zero_grad()
        model(torch.arange(step, step + 4) % 9).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def unbroken(make):
    train(model := build(0), make(model.parameters()), range(7))
    return model.state_dict()


def leg(path, model, make, steps):
    optimizer = make(model.parameters())
    if steps.start:
        fxembed.load(path, model, optimizer)
    train(model, optimizer, steps)
    fxembed.save(path, model, optimizer)


@pytest.mark.parametrize("name", MAKERS)
def test_a_run_resumes(tmp_path, name):
    leg(tmp_path, build(0), MAKERS[name], range(2))
    leg(tmp_path, model := build(1), MAKERS[name], range(2, 7))
    assert_equal(model.state_dict(), unbroken(MAKERS[name]))


@pytest.mark.parametrize("kind", [Lookahead, Flat])
def test_through_a_wrapper_that_only_passes_calls_on(tmp_path, kind):
    class Passing(optim.Optimizer):
        def __init__(self, parameters):
            self.inner = kind(parameters)
            self.step, self.state_dict = self.inner.step, self.inner.state_dict

        param_groups = property(lambda self: self.inner.param_groups)

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    leg(tmp_path, build(0), Passing, range(2))
    leg(tmp_path, model := build(1), Passing, range(2, 7))
    assert_equal(model.state_dict(), unbroken(kind))


def sharded_leg(rank, root):
    for name, make in MAKERS.items():
        plan = fxembed.plan(model := build(1), sharding={"a": "row_wise", "*": "column_wise"})
        leg(root / name, fxembed.transform(model, plan=plan), make, range(2, 4))


def test_it_resumes_under_another_plan(tmp_path):
    for name, make in MAKERS.items():
        leg(tmp_path / name, build(0), make, range(2))
    on_ranks(2, sharded_leg, tmp_path)
    for name, make in MAKERS.items():
        leg(tmp_path / name, model := build(2), make, range(4, 7))
        assert_close(model.state_dict(), unbroken(make))


def test_own_state_is_never_dropped_in_silence(tmp_path):
    leg(tmp_path, model := build(0), Lookahead, range(1))
    with pytest.raises(ValueError, match="holds the state of Lookahead, but `load` was given no such"):
        fxembed.load(tmp_path, model, optim.Adagrad(model.parameters()))
    with pytest.raises(ValueError, match=r"Lookahead was saved with .* another order"):
        fxembed.load(tmp_path, model, Lookahead(list(model.parameters())[::-1]))
    fxembed.load(tmp_path, model)
    fxembed.save(tmp_path, model, optim.Adagrad(model.parameters()))
    with pytest.warns(UserWarning, match="none of Lookahead's own state"):
        fxembed.load(tmp_path, model, Lookahead(model.parameters()))
