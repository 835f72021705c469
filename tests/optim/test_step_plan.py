"""A step is decided once and replayed, until anything changes on which that rested."""

import copy
import functools

import pytest
import torch
from torch import nn

import fxembed
from fxembed.optim import step_plan

from ..helpers import Recommender, assert_close, batch, loss_of, twins

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Adagrad": functools.partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1, eps=1e-3),
    "Adam": functools.partial(torch.optim.Adam, lr=0.05, eps=1e-3),
}


def step(model, optimizer, number, between=lambda *_: None):
    optimizer.zero_grad()
    loss_of(model(*batch(number))).backward()
    between(model, optimizer)
    optimizer.step()


@pytest.fixture
def replayed(monkeypatch):
    """For each launch of a plan, its number of tables."""
    seen, run = [], step_plan._Batch.run
    monkeypatch.setattr(
        step_plan._Batch, "run", lambda self, *a: (seen.append(len(self.tables)), run(self, *a))
    )
    return seen


@pytest.mark.parametrize("make", [*OPTIMIZERS.values(), fxembed.optim.RowWiseAdagrad, fxembed.optim.LazyAdam])
def test_steady_steps_are_one_launch_for_all_tables(make, replayed):
    model = fxembed.transform(Recommender())
    optimizer = make(model.parameters())
    for number in range(7):
        step(model, optimizer, number)
    assert replayed[-4:] == [3] * 4


def new_memory(model, optimizer):
    model.item.weight.data = model.item.weight.data.clone()


def new_state(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def one_step_count(model, optimizer):
    if "step" in (state := optimizer.state[model.item.weight]):
        state["step"] += 5


def other_group(model, optimizer):
    optimizer.param_groups[0]["params"].pop(0)
    optimizer.add_param_group({"params": [model.user.weight], "lr": 0.3})


CHANGES = {
    "lr": lambda m, o: o.param_groups[0].update(lr=0.01),
    "decay": lambda m, o: o.param_groups[0].update(weight_decay=0.1),
    "memory": new_memory,
    "state": new_state,
    "count": one_step_count,
    "group": other_group,
    "no gradient": lambda m, o: setattr(m.item.weight, "grad", None),
    "another gradient": lambda m, o: setattr(m.item.weight, "grad", torch.ones(400, 16)),
    "scaled": lambda m, o: m.item.weight.grad.mul_(3),
    "edited": lambda m, o: m.item.weight.grad.add_(1),
    "second backward": lambda m, o: loss_of(m(*batch(99))).backward(),
    "maximize": lambda m, o: o.param_groups[0].update(maximize=True),
    "frozen": lambda m, o: m.user.weight.requires_grad_(False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_change_between_backward_and_the_step_is_followed(name, replayed):
    models = twins(Recommender())
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in models]
    for at, (change, between) in enumerate(CHANGES.items()):
        for model, optimizer in zip(models, optimizers):
            for number in range(5):
                step(model, optimizer, 5 * at + number, between if number == 4 else lambda *_: None)
        assert replayed, change
        replayed.clear()
        assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach, lambda g: [g]])
def test_a_gradient_that_is_kept_is_not_used_again(keep):
    results = []
    for model in twins(Recommender()):
        optimizer, kept = OPTIMIZERS["SGD"](model.parameters()), []
        for number in range(10):
            step(model, optimizer, number)
            if number in (5, 6):
                kept.append(keep(model.item.weight.grad))
        results.append([(g[0] if isinstance(g, list) else g).clone() for g in kept])
    assert_close(results[1], results[0])


def test_a_gradient_that_nobody_keeps_is_used_again():
    model, seen = fxembed.transform(Recommender()), []
    optimizer = OPTIMIZERS["SGD"](model.parameters())
    for number in range(8):
        step(model, optimizer, number)
        seen.append(model.item.weight.grad._cdata)
    assert len(set(seen[-3:])) == 1


class Pair(nn.ModuleList):
    def forward(self, ids):
        return torch.cat([table(ids) for table in self], 1)


def given_by_the_caller(output, kept):
    kept.append(torch.randn_like(output))
    output.backward(kept[0])


def given_as_a_view(output, kept):
    kept.append(torch.randn(output.numel()))
    output.backward(kept[0].view_as(output))


def given_from_numpy(output, kept):
    kept.append(torch.from_numpy(values := torch.randn_like(output).numpy().copy()))
    output.backward(torch.from_numpy(values))


def kept_by_a_hook(how):
    def backward(output, kept):
        output.register_hook(lambda gradient: kept.append(how(gradient)))
        output.exp().sum().backward()

    return backward


def shared_with_a_leaf(output, kept):
    leaf = torch.zeros_like(output, requires_grad=True)
    (leaf + output).exp().sum().backward()
    kept.append(leaf.grad)


@pytest.mark.parametrize(
    "backward",
    [
        *(given_by_the_caller, given_as_a_view, given_from_numpy, shared_with_a_leaf),
        *map(
            kept_by_a_hook,
            [lambda g: g, torch.Tensor.detach, torch.from_dlpack, lambda g: g[1:], lambda g: g.data],
        ),
    ],
)
def test_the_outputs_gradient_may_be_overwritten_after_backward(backward):
    models = twins(Pair(nn.EmbeddingBag(50, 16, mode=mode) for mode in ("sum", "mean")))
    for model in models:
        torch.manual_seed(1)
        optimizer = OPTIMIZERS["SGD"](model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            backward(model(torch.randint(50, (30, 2))), kept := [])
            kept[0].fill_(torch.nan)
            optimizer.step()
    assert_close(models[1].state_dict(), models[0].state_dict())


def test_a_gradient_that_nothing_else_can_reach_is_not_copied(monkeypatch):
    models = twins(Pair(nn.EmbeddingBag(50, 16, mode=mode, padding_idx=2) for mode in ("sum", "mean")))
    monkeypatch.setattr("fxembed.kernels.cpu._copy", None)
    for model in models:
        torch.manual_seed(1)
        optimizer = OPTIMIZERS["Adagrad"](model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.randint(50, (300, 3))).tanh().sum().backward()
            optimizer.step()
    assert_close(models[1].state_dict(), models[0].state_dict())


def test_an_option_that_is_a_tensor_may_change_in_place():
    plain = torch.nn.EmbeddingBag(50, 8)
    for model in (models := (plain, fxembed.transform(copy.deepcopy(plain), strict=True))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=(momentum := torch.tensor(0.9)))
        for number in range(6):
            momentum.fill_(0.9 - 0.1 * number)
            optimizer.zero_grad()
            model(torch.tensor([[number, 2]])).sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].weight, plain.weight)
