"""Kernels get addresses, so they must get none whose bytes are not the tensor's values."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.dlpack import to_dlpack

import fxembed

from ..helpers import Model, assert_close, assert_same, assert_trains_alike, descending, loss_of, twins

IDS = torch.tensor([[1, 1, 4], [0, 4, 2]])


def both(self, ids, weights=None):
    return self.a(ids, None, weights), self.b(ids)


def pair():
    parts = {"a": nn.EmbeddingBag(9, 4, mode="sum"), "b": nn.EmbeddingBag(9, 4)}
    return twins(Model(both, **parts))


def negated(tensor):
    """Its bytes have the other sign."""
    return torch._neg_view(-tensor)


def test_inputs_that_are_lazily_negated_or_zero():
    plain, model = pair()
    weights = torch.randn(2, 3, dtype=torch.cfloat).conj().imag
    assert_close(model(IDS, weights), plain(IDS, weights.resolve_neg()))
    assert_close(model(negated(IDS)), plain(IDS))
    assert_close(model(torch._efficientzerotensor(2, 3, dtype=torch.int64)), plain(IDS * 0))


def test_a_table_or_a_state_that_is_lazily_negated():
    def step(model, optimizer, number):
        if number == 1:
            state = optimizer.state[model.b.weight]
            state["exp_avg"] = negated(state["exp_avg"])
        return descending(lambda m: loss_of(m(IDS)))(model, optimizer, number)

    assert_trains_alike(models := pair(), step)
    for model in models:
        model.a.weight = nn.Parameter(negated(model.a.weight.data))
    assert_same(*models, IDS)


def test_an_output_whose_gradient_is_sparse():
    plain, model = twins(Model(lambda self: self.a(IDS.flatten()), a=nn.Embedding(9, 4)))
    loss_of(F.embedding(IDS, model(), sparse=True)).backward()
    loss_of(F.embedding(IDS, plain())).backward()
    assert_close(model.a.weight.grad.to_dense(), plain.a.weight.grad)


@pytest.mark.parametrize("what", ["ids", "table", "table before the step", "state"])
def test_freed_memory_raises(what):
    model, ids = pair()[1], IDS.clone()
    optimizer = torch.optim.Adagrad(model.parameters())
    loss_of(model(ids)).backward()
    freed = {"ids": ids, "state": optimizer.state[model.b.weight]["sum"]}.get(what, model.b.weight)
    before = model.a.weight.detach().clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed" if what == "ids" else "table 'b'"):
        model(ids) if what in ("ids", "table") else optimizer.step()
    assert torch.equal(model.a.weight, before)


@pytest.mark.parametrize("change", [lambda w: w[:1].clone(), lambda w: w.half()])
def test_a_table_that_is_replaced_before_the_backward_of_its_weights_raises(change):
    model = pair()[1]
    loss = loss_of(model(IDS, torch.ones(2, 3, requires_grad=True)))
    model.a.weight.data = change(model.a.weight.data)
    with pytest.raises(RuntimeError, match="'a' was converted"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:fxembed. part of")
def test_a_gradient_of_another_shape_is_not_added_to():
    model = pair()[1]
    loss_of(model(IDS)).backward()
    model.b.weight.data = torch.zeros(9, 2)
    with pytest.raises(RuntimeError, match=r"size|shape"):
        loss_of(model(IDS)).backward()


def test_tables_that_share_memory_are_updated_in_turn():
    parts = {name: nn.EmbeddingBag(3000, 32) for name in "ab"}
    models = twins(Model(lambda self, ids: self.a(ids) * 2 + self.b(ids), **parts))
    for model in models:
        model.b.weight.data = model.a.weight.data
    threads, step = torch.get_num_threads(), descending(lambda m: m(torch.randint(3000, (4000, 4))).sum())
    torch.set_num_threads(2)
    try:
        fused = assert_trains_alike(
            models, step, lambda m: torch.optim.SGD(m.parameters(), 0.1, weight_decay=1)
        )
    finally:
        torch.set_num_threads(threads)
    assert all(fused.values())


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("origin", [copy.deepcopy, reloaded, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_regularised_table_whose_memory_was_loaded(origin):
    plain, model = pair()
    step = descending(lambda m: loss_of(m(IDS)) + m.a.weight.square().sum())
    assert all(assert_trains_alike((plain, origin(model)), step).values())


def assigned(tensor):
    (other := torch.zeros(tensor.shape)).data = tensor
    return other + 0


def test_assigning_to_data_gives_the_values():
    results = []
    for model in pair():
        loss, term = loss_of(model(IDS)), assigned(model.a.weight * 2)
        loss.backward()
        results.append((term, assigned(model.a.weight.grad.data), assigned(model.b.weight.grad)))
    assert_close(results[1], results[0])


def test_what_cannot_be_given_memory_raises():
    model = pair()[1]
    loss_of(model(IDS)).backward()
    pruned = fxembed.transform(nn.Sequential(nn.Embedding(50, 4)), prune={"0": fxembed.Prune(0.5)})
    for tensor in (model.a.weight.grad, pruned[0].weight.detach()):
        with pytest.raises(RuntimeError, match="data pointer"):
            to_dlpack(tensor)
    with pytest.raises(RuntimeError, match="Table '0' is pruned"):
        assigned(pruned[0].weight.data)
