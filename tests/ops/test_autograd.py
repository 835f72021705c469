"""Batching joins nothing that autograd keeps apart, and bypasses nothing that it offers."""

import sys
import threading

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

import fxembed
from fxembed.tables.gradient import is_lazy

from ..helpers import Model, assert_close, gradients, largest_allocation, lookups, loss_of, tables, twins

IDS, DENSE = torch.tensor([[1, 1, 4], [0, 4, 2]]), torch.linspace(0, 1, 6).view(2, 3)


def towers(function, **more):
    bags = {name: nn.EmbeddingBag(9, 4, mode="sum") for name in "abcd"}
    return twins(Model(function, left=nn.Linear(3, 3), right=nn.Linear(3, 3), **bags | more))


def compare(models, run):
    results = []
    for model in models:
        model.zero_grad()
        results.append((run(model), gradients(model)))
    assert_close(results[1], results[0])


def weighted(self):
    gates = self.left(DENSE).sigmoid(), self.right(DENSE).sigmoid()
    return self.a(IDS), *(t(IDS, per_sample_weights=gate) for t, gate in zip((self.b, self.c), gates))


def repeated(self):
    return self.a(IDS).tanh(), self.a(IDS).exp()


def regrouped(self):
    sides = (self.a, self.b, self.left), (self.c, self.d, self.right)
    joined = [torch.cat([a(IDS), dense(DENSE).sigmoid(), b(IDS)], 1) for a, b, dense in sides]
    return [torch.cat([x[:, 6:], x[:, :2]], 1) for x in joined]


def partly_used(self):
    gate = self.left(DENSE).sigmoid()
    first = torch.cat([self.a(IDS), self.b(IDS, per_sample_weights=gate)], 1).split(4, 1)
    second = torch.cat([self.c(IDS), self.d(IDS)], 1).split(4, 1)
    return torch.cat([first[1]], 1), torch.cat([second[0]], 1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("function", [weighted, repeated, regrouped, partly_used])
def test_independent_outputs_each_have_their_own_backward(function, order):
    def run(model):
        return [(loss_of(output).backward(), gradients(model))[1] for output in model()[::order]]

    compare(models := towers(function), run)
    assert lookups(models[1]) == (1, 0)


def apart(self):
    return self.a(IDS), self.b(IDS)


def test_a_hook_is_not_called_for_an_output_that_the_loss_lacks():
    def run(model):
        with model.b.weight.register_hook(lambda g: g * 2):
            a, b = model()
            b.register_hook(lambda g: g * 3)
            loss_of(a).backward()
            first = gradients(model)
            loss_of(b).backward()
        return first

    compare(towers(apart), run)


def accumulator(weight):
    return get_gradient_edge(weight).node


HOOKS = {
    "pre-hook": lambda w, node, seen: node.register_prehook(
        lambda g: (seen.append(g[0] + 0), (g[0] * 9,))[1]
    ),
    "post-hook": lambda w, node, seen: node.register_hook(lambda _, g: seen.append(w.grad.norm())),
    "its argument": lambda w, node, seen: node.register_hook(lambda _, g: seen.append(g[0] + 0)),
    "tensor": lambda w, node, seen: w.register_hook(lambda g: g.clamp(max=0.1)),
    "accumulated": lambda w, node, seen: w.register_post_accumulate_grad_hook(
        lambda p: seen.append(p.grad + 0)
    ),
    "multi": lambda w, node, seen: register_multi_grad_hook([w], lambda g: seen.append(g[0] + 0)),
}


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_come_and_go(hook, penalty):
    def run(model):
        def backward():
            (loss_of(model()) + (model.a.weight.square().sum() if penalty else 0)).backward()

        backward()
        model.zero_grad()
        node, seen = accumulator(model.a.weight), []
        handle = HOOKS[hook](model.a.weight, node, seen)
        backward(), backward()
        handle.remove()
        backward()
        return seen

    models = towers(apart)
    compare(models, run)
    models[1].zero_grad()
    loss_of(models[1]()).backward()
    assert type(models[1].a.weight.grad) is not torch.Tensor


def test_an_optimizer_that_steps_in_backward_has_row_updates():
    models = towers(apart)
    for model in models:
        optimizer = torch.optim.Adagrad([model.a.weight], 0.1)
        model.a.weight.register_post_accumulate_grad_hook(lambda _, o=optimizer: (o.step(), o.zero_grad())[0])
        for _ in range(3):
            loss_of(model()).backward()
    assert_close(models[1].state_dict(), models[0].state_dict())
    assert tables(models[1])["a"]["update_fused"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, None])
def test_grad_dtype(dtype):
    def run(model):
        model.a.weight.grad_dtype = dtype
        for _ in range(2):
            (loss_of(model()) + model.a.weight.abs().sum()).backward()

    compare(towers(apart), run)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_one_table_forms_no_other(create_graph):
    model = towers(apart, b=nn.EmbeddingBag(100_000, 4))[1]
    loss = loss_of(model())
    allocated = largest_allocation(
        lambda: torch.autograd.grad(loss, model.a.weight, create_graph=create_graph)
    )
    assert allocated < model.b.weight.nbytes / 8


def test_a_sparse_gradient_stays_sparse_and_differentiable_under_create_graph():
    def run(model):
        (gradient,) = torch.autograd.grad(model().pow(3).sum(), model.a.weight, create_graph=True)
        return gradient.is_sparse, gradient.requires_grad, gradient.to_dense()

    compare(towers(lambda self: self.a(IDS), a=nn.Embedding(9, 4, padding_idx=2, sparse=True)), run)


def test_backward_from_several_threads_loses_nothing():
    model = fxembed.transform(Model(lambda self: [t(IDS) for t in self.all], all=nn.ModuleList()))
    model.all.extend(nn.Embedding(5, 2) for _ in range(12))
    interval = sys.getswitchinterval()
    for _ in range(60):
        model.zero_grad()
        losses, gate = [sum(map(torch.sum, model())) for _ in range(4)], threading.Barrier(4)
        threads = [threading.Thread(target=lambda x=x, g=gate: (g.wait(), x.backward())) for x in losses]
        sys.setswitchinterval(1e-6)
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        sys.setswitchinterval(interval)
        assert [table.weight.grad[1, 0] for table in model.all] == [8] * 12


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("spelling", [lambda self, ids: self.a(ids), lambda self, ids: self.a.weight[ids]])
def test_a_gradient_that_is_never_zeroed_keeps_few_batches(spelling, sparse):
    models = towers(spelling, a=nn.Embedding(300, 16, sparse=sparse))

    def run(model):
        torch.manual_seed(0)
        for _ in range(100):
            loss_of(model(torch.randint(200, (512,)))).backward()
            assert model is models[0] or len(model.a.weight.grad.lazy.pieces) < 30
        fxembed.optim.LazyAdam([model.a.weight]).step()
        return model.a.weight

    compare(models, run)


def test_global_module_hooks_see_only_the_models_modules():
    def checkpointed(self):
        return torch.utils.checkpoint.checkpoint(regrouped, self, use_reentrant=False)

    for function in (regrouped, checkpointed):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_, to=seen: to.append(type(m))):
            towers(function)[1]()
        assert set(seen) == {Model, nn.EmbeddingBag, nn.Linear}


@pytest.mark.parametrize("hook", HOOKS)
def test_no_hook_of_a_table_that_the_loss_lacks_runs(hook):
    model, seen = towers(apart)[1], []
    node = accumulator(model.b.weight)
    HOOKS[hook](model.b.weight, node, seen)
    loss_of(model()[0]).backward()
    assert not seen and model.b.weight.grad is None


def test_a_hook_outlasts_a_time_that_its_table_is_frozen():
    def run(model):
        node = accumulator(model.a.weight)
        node.register_prehook(lambda g: (g[0] * 0.5,))
        for is_trained in (False, True):
            model.a.weight.requires_grad_(is_trained)
            loss_of(model()).backward()

    compare(towers(apart), run)


def test_anomaly_detection_sees_a_tables_gradient():
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan"):
        towers(apart)[1]()[0].backward(torch.full((2, 4), torch.nan))


def test_anomaly_detection_keeps_row_gradients_that_are_finite():
    model = fxembed.transform(nn.Sequential(nn.Embedding(9, 4)))
    with torch.autograd.set_detect_anomaly(True):
        model(torch.arange(3)).sum().backward()
    assert is_lazy(model[0].weight.grad)
