"""`explain` and `verify` leave all that they reach as it was."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import fxembed

from ..helpers import Model, Recommender, adam, batch

pytestmark = pytest.mark.parametrize("inspect", [fxembed.explain, fxembed.verify])
CALLS, SEEN = 0, []


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Trainer(nn.Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.top = nn.Embedding(9, 4), nn.Linear(4, 1)
        self.optimizer = make(self)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        self.average = torch.optim.swa_utils.AveragedModel(self.top)

    def forward(self, ids):
        return self.top(self.table(ids)).square().mean()

    def scaled_steps(self, ids):
        for _ in range(2):
            self.scaler.scale(self(ids)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.zero_grad(set_to_none=False)
        self.average.update_parameters(self.top)

    def step_with_closure(self, ids):
        def closure():
            self.optimizer.zero_grad()
            (loss := self(ids)).backward()
            return loss

        self.optimizer.step(closure)
        self.scheduler.step()

    def state(self):
        others = self.optimizer.state_dict(), self.scheduler.state_dict(), self.scaler.state_dict()
        return self.state_dict(), [p.grad for p in self.parameters()], others


@pytest.mark.parametrize(
    ("method", "make"),
    [
        ("scaled_steps", adam),
        ("scaled_steps", lambda model: torch.optim.AdamW(model.parameters(), fused=True)),
        ("scaled_steps", lambda model: fxembed.optim.LazyAdam(model.parameters())),
        ("step_with_closure", lambda model: torch.optim.LBFGS(model.parameters(), max_iter=2)),
    ],
)
def test_a_method_that_trains(inspect, method, make):
    twin, model = (fxembed.transform(Trainer(make)) for _ in range(2))
    for ids in torch.arange(9).view(3, 3):
        inspect(getattr(model, method), ids)
        for each in (twin, model):
            getattr(each, method)(ids)
        assert_equal(model.state()[:2], twin.state()[:2])
        assert str(model.state()[2]) == str(twin.state()[2])


class Slotted:
    __slots__ = ("count", "later")


def test_state_of_every_kind(inspect):
    outer = 0

    @torch.compiler.disable
    def stir(self):
        global CALLS
        nonlocal outer
        CALLS, outer = CALLS + 1, outer + 1
        SEEN.append(1)
        type(self).calls += 1
        self.slotted.count = self.slotted.later = 1
        self.deep["a"][0]["b"].add(1)
        self.array += 1
        self.a.weight.register_hook(lambda gradient: gradient * 2)
        self.frozen.requires_grad_()
        self.a.eval()
        return next(self.numbers) + next(self.stream) + self.random.random() + self.numpy.random()

    class Stirred(Model):
        calls = 0

    model = Stirred(lambda self, x: self.a(x) * stir(self), a=nn.Embedding(9, 4), slotted=Slotted())
    model.slotted.count, model.deep, model.array = 0, {"a": [{"b": set()}]}, np.zeros(2)
    model.numbers, model.stream = itertools.count(), (number for number in range(9))
    model.random, model.numpy = random.Random(0), np.random.default_rng(0)
    model.frozen, model.stir = nn.Parameter(torch.ones(1), requires_grad=False), stir.__wrapped__

    inspect(model, torch.arange(3))
    assert (CALLS, SEEN, outer, Stirred.calls, model.slotted.count) == (0, [], 0, 0, 0)
    assert not hasattr(model.slotted, "later") and model.deep == {"a": [{"b": set()}]}
    assert not (model.array.any() or model.a.weight._backward_hooks or model.frozen.requires_grad)
    assert model.a.training and (next(model.numbers), list(model.stream)) == (0, list(range(9)))
    assert model.random.random() == random.Random(0).random()
    assert model.numpy.random() == np.random.default_rng(0).random()


def test_a_graph_that_awaits_its_backward(inspect):
    source = torch.ones(4, requires_grad=True)
    model = Model(lambda self, x: self.a(x) * self.gain, a=nn.Embedding(9, 4), gain=source.exp())
    loss = fxembed.transform(model)(torch.arange(3)).sum()
    inspect(model, torch.arange(5))
    assert source.grad is None
    loss.backward()
    torch.testing.assert_close(source.grad, model.a.weight[:3].sum(0) * source.exp())


def test_the_report_is_still_that_of_the_last_real_call(inspect):
    model = fxembed.transform(Recommender())
    model(*batch()).sum().backward()
    adam(model).step()
    before = fxembed.explain(model).to_dict()
    inspect(model, *batch(1))
    assert fxembed.explain(model).to_dict()["tables"] == before["tables"]
    assert fxembed.explain(model).to_dict()["step"] == before["step"]


def test_a_call_that_raises(inspect):
    model = Trainer(adam)
    model.average = None
    before = str(model.state())
    with pytest.raises(AttributeError, match="update_parameters"):
        inspect(model.scaled_steps, torch.arange(3))
    assert str(model.state()) == before
