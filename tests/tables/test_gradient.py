"""A table's `.grad` behaves as the tensor that torch would have made."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from ..helpers import Model, assert_close, gradients, twins

IDS = torch.tensor([[1, 1, 4], [0, 4, 2]])


@functools.cache
def _models(sparse):
    parts = {
        "a": nn.EmbeddingBag(9, 3, padding_idx=2, sparse=sparse),
        "b": nn.EmbeddingBag(9, 3, sparse=sparse),
    }
    return twins(Model(lambda self, ids: self.a(ids) + self.b(ids), **parts))


def compare(use, sparse=False):
    results = []
    for model in _models(sparse):
        model.zero_grad()
        model(IDS).square().sum().backward()
        results.append((use(model.a.weight), model.a.weight.grad.to_dense(), model.b.weight.grad.to_dense()))
    assert_close(results[1], results[0])


def through_an_alias(p):
    alias = p.grad.detach()
    p.grad.mul_(2)
    alias[1] = 7
    return alias + 0


def swapped_out_and_back(p):
    old = p.grad.data
    p.grad.data = torch.ones(9, 3)
    p.grad.data = old


def augmented(p):
    p.grad /= 4
    p.grad += 1


USES = {
    "attributes": lambda p: (p.grad.shape, len(p.grad), p.grad.is_sparse, p.grad.layout == torch.strided),
    "arithmetic": lambda p: (p - 0.1 * p.grad, p.grad.T @ p.grad, torch.stack([p.grad, p.grad])),
    "norms": lambda p: (p.grad.norm(), p.grad.data.norm(1), torch.norm(p.grad, dim=1), p.grad.norm(-1)),
    "numpy": lambda p: p.grad.numpy(),
    "tolist": lambda p: p.grad.tolist(),
    "data_ptr": lambda p: p.grad.data_ptr() != 0,
    "repr": lambda p: repr(p.grad).startswith("tensor([["),
    "deepcopy": lambda p: copy.deepcopy(p.grad),
    "pickle": lambda p: pickle.loads(pickle.dumps(p.grad)),
    "scaled through data": lambda p: p.grad.data.mul_(0.5).div_(torch.tensor(3.0)) + 0,
    "scaled by row": lambda p: p.grad.mul_(torch.arange(9.0)[:, None]),
    "data replaced": lambda p: setattr(p.grad, "data", torch.ones(9, 3)),
    "zeroed": lambda p: p.grad.zero_().norm(),
    "foreach": lambda p: (torch._foreach_mul_([p.grad], 2.0), torch._foreach_norm([p.grad, p]))[1],
    "foreach norm in float64": lambda p: torch._foreach_norm([p.grad], 2, dtype=torch.float64),
    "converted to what it is": lambda p: p.grad.to("cpu", torch.float32).float() is p.grad,
    "scaled by NaN": lambda p: p.grad.mul_(torch.tensor(torch.nan)).nan_to_num_(7) + 0,
    "scaled by infinity": lambda p: p.grad.mul_(torch.inf).nan_to_num_(7, 8, 9) + 0,
    "divided by zero": lambda p: p.grad.div_(0).nan_to_num_(7, 8, 9) + 0,
    "clipped by a NaN norm": lambda p: (
        nn.utils.clip_grads_with_norm_(p, 1.0, torch.tensor(torch.nan)),
        p.grad.nan_to_num_(7) + 0,
    ),
    "swapped out and back": swapped_out_and_back,
    "detached for inference": lambda p: torch.inference_mode()(lambda: p.grad.detach().sum().item())(),
    "alias": through_an_alias,
    "augmented": augmented,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_dense(use):
    compare(use)


SPARSE_USES = {
    "attributes": lambda p: (p.grad.is_sparse, p.grad.layout == torch.sparse_coo, p.grad.sparse_dim()),
    "coalesce": lambda p: (p.grad.coalesce().indices(), p.grad.coalesce().values()),
    "values scaled": lambda p: p.grad._values().mul_(3).sum(),
    "scaled through an alias": lambda p: (
        p.grad.data.mul_(-1).to_dense(),
        p.grad.detach().mul_(0.5).to_dense(),
    ),
    "added": lambda p: p.detach().add(p.grad, alpha=-1),
}


@pytest.mark.parametrize("use", SPARSE_USES.values(), ids=SPARSE_USES)
def test_sparse(use):
    compare(use, sparse=True)


@pytest.mark.parametrize("sparse", [False, True])
def test_autograd_grad_returns_real_tensors_and_fills_no_grad(sparse):
    results = []
    for model in _models(sparse):
        model.zero_grad()
        (gradient,) = torch.autograd.grad(model(IDS).square().sum(), model.a.weight)
        assert type(gradient) is torch.Tensor and gradient.is_sparse == sparse and model.b.weight.grad is None
        results.append(gradient.to_dense())
    assert_close(*results)


def test_second_derivatives_through_per_sample_weights():
    def forward(self, ids):
        return self.bag(ids, per_sample_weights=self.bag.weight[ids, 0].sin())

    results = []
    for model in twins(Model(forward, bag=nn.EmbeddingBag(9, 3, mode="sum"))):
        (slope,) = torch.autograd.grad(model(IDS).square().sum(), model.bag.weight, create_graph=True)
        results.append(slope)
    assert_close(*results)
    assert results[1].requires_grad


def towers():
    return twins(
        Model(lambda self, ids: (self.a(ids).sin(), self.b(ids)), a=nn.Embedding(9, 3), b=nn.Embedding(9, 3))
    )


def test_independent_outputs_take_a_backward_each_but_not_two():
    models = towers()
    for model in models:
        first, second = model(IDS)
        first.sum().backward()
        second.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
    assert_close(*map(gradients, models))


def test_a_table_frozen_between_forward_and_backward():
    models = towers()
    for model in models:
        total = sum(model(IDS)).sum()
        model.a.requires_grad_(False)
        total.backward()
    assert_close(*map(gradients, models))


def test_batched_gradients():
    directions = torch.randn(4, 2, 3, 3)
    assert_close(
        *(torch.autograd.grad(m(IDS)[1], m.b.weight, directions, is_grads_batched=True) for m in towers())
    )


def test_learned_weights_need_only_their_own_table_unchanged():
    def forward(self, ids):
        return self.bag(ids, per_sample_weights=self.scale.expand(ids.shape)) + self.other(ids[:, 0])

    parts = {
        "bag": nn.EmbeddingBag(9, 3, mode="sum"),
        "other": nn.Embedding(9, 3),
        "scale": nn.Parameter(torch.ones(1)),
    }
    for model in twins(Model(forward, **parts)):
        totals = [model(IDS).sum() for _ in range(2)]
        nn.init.zeros_(model.other.weight)
        totals[0].backward()
        nn.init.zeros_(model.bag.weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            totals[1].backward()


@pytest.mark.parametrize("reaches", ["an empty bag", "padding", "a row", "a row by its weight"])
def test_loss_scaling_skips_a_step_only_if_torch_would(reaches):
    table, scales = nn.EmbeddingBag(9, 3, mode="sum", padding_idx=2), []
    bad = {"an empty bag": 1, "padding": 2, "a row": 0}.get(reaches)
    gradient = torch.tensor([[torch.nan if at == bad else 1.0] * 3 for at in range(3)])
    weights = torch.tensor([1.0, torch.inf, 1.0]) if bad is None else None
    for model in (models := twins(table)):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        scaler.scale(model(torch.tensor([1, 4, 2]), torch.tensor([0, 2, 2]), weights)).backward(gradient)
        scaler.step(optimizer), scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2.0 ** (15 if "row" in reaches else 16)] * 2
    assert_close(models[1].weight, models[0].weight)
