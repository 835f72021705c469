"""Edits and checks of `.grad` that work element by element stay on the rows."""

import pytest
import torch
from torch import nn

import fxembed

from ..helpers import assert_trains_alike, largest_allocation, loss_of, tables, twins

ROWS = 30
KEEP = (torch.arange(ROWS) % 3 > 0)[:, None]
ON_ROWS = [
    *("nn.utils.clip_grad_value_([p], 0.01)", "nn.utils.clip_grad_value_([p], 0.01, foreach=True)"),
    *("p.grad.data.clamp_(-0.01, 0.02)", "p.grad = p.grad.clamp(-0.01, 0.01)"),
    "p.grad.data = p.grad.data.sign()",
    *("torch.nan_to_num_(p.grad)", "p.grad.copy_(p.grad.tanh())", "p.grad[p.grad.abs() > 0.02] = 0.5"),
    *("p.grad = torch.where(p.grad.isfinite(), p.grad, 0)", "p.grad.masked_fill_(~KEEP, 0)"),
    "p.grad *= KEEP",
    "p.grad = KEEP * p.grad",
    "p.grad[[0, 3]] = 0",
    *("p.grad[3] = 0", "p.grad[torch.tensor([1, -1]), :] = 0", "p.grad.index_fill_(0, torch.arange(9), 0)"),
    *("p.grad *= torch.arange(4.0)", "p.grad.add_(p.grad.square())"),
    *("seen = torch.isfinite(p.grad).all()", "seen = p.grad.isnan().any() or p.grad.isinf().any()"),
    *("seen = p.grad.abs().max(), p.grad.abs().min()", "seen = (p.grad**2).sum(), p.grad.abs().mean()"),
    *("seen = (p.grad != 0).sum(), (p.grad == 0).sum(), (p.grad > 0).all()", "seen = p.grad.double().norm()"),
    *("seen = (p.grad.exp()).sum()", "seen = p.grad.abs()[2]"),
]  # fmt: skip
DENSE = [
    *("p.grad.clamp_(min=0.01)", "p.grad += 1", "p.grad.add_(p.detach(), alpha=0.1)", "p.grad[3] = 1"),
    *("p.grad.masked_fill_(~KEEP, 0.5)", "p.grad = p.grad.exp()", "p.grad /= KEEP + 1", "p.grad[2].zero_()"),
    *("seen = p.grad.sum(1)", "p.grad[torch.arange(2).numpy(), torch.arange(2, 4).numpy()] = 0"),
]  # fmt: skip


def editing(line, scale=1.0):
    def step(model, optimizer, number):
        optimizer.zero_grad()
        for _ in range(2):  # the second pass adds to what the edit left
            (loss_of(model(torch.randint(ROWS, (7,)))) * scale).backward()
            exec(line, scope := {"torch": torch, "nn": nn, "p": model.weight, "KEEP": KEEP})
        optimizer.step()
        return scope.get("seen")

    return step


@pytest.fixture(scope="module")
def models():
    return twins(nn.Embedding(ROWS, 4, padding_idx=0), strict=True)


@pytest.mark.parametrize("line", ON_ROWS + DENSE)
def test_it_gives_what_it_does_on_a_real_gradient(models, line):
    models[1].load_state_dict(models[0].state_dict())
    assert assert_trains_alike(models, editing(line), steps=2) == {"": line in ON_ROWS}


def test_a_guard_sees_what_is_not_finite(models):
    line = "seen = p.grad.isfinite().all(); assert not seen; p.grad.nan_to_num_(0, 0.1, -0.1)"
    models[1].load_state_dict(models[0].state_dict())
    assert assert_trains_alike(models, editing(line, torch.inf), steps=2) == {"": True}


def test_nothing_of_the_tables_size_is_made():
    model = fxembed.transform(nn.Embedding(100_000, 4))
    step = editing("assert torch.isfinite(p.grad).all(); nn.utils.clip_grad_value_([p], 0.01)")
    step(model, optimizer := torch.optim.Adagrad(model.parameters()), 0)
    assert largest_allocation(lambda: step(model, optimizer, 1)) < 10_000


def test_the_report_names_the_line_that_needs_the_whole_gradient():
    model = fxembed.transform(nn.Embedding(ROWS, 4))
    model(torch.arange(3)).sum().backward()
    model.weight.grad.sum(1)
    torch.optim.SGD(model.parameters()).step()
    assert "materialized for `sum`" in tables(model)[""]["update_reason"]
    assert fxembed.explain(model).to_dict()["findings"][0]["source"]["code"] == "model.weight.grad.sum(1)"
