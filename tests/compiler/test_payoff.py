"""Where lookups are too small for batching to pay, the model runs as written, and keeps its promises."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed.compiler import payoff

from ..helpers import (
    Model,
    Recommender,
    adam,
    assert_close,
    assert_trains_alike,
    batch,
    descending,
    lookups,
    loss_of,
    tables,
    twins,
)

CALLS = payoff.INTERVAL
pytestmark = pytest.mark.as_shipped


def settled(model, *args):
    for _ in range(CALLS + 1):
        model(*args)
    return model


def small(function=lambda m, *args: m.table(*args), table=None, **options):
    return fxembed.transform(Model(function, table=table or nn.Embedding(20, 4)), **options)


@pytest.mark.parametrize("make", [adam, lambda m: torch.optim.Adagrad(m.parameters(), 0.1, eps=1e-3)])
def test_training_goes_on_alike_in_both_directions(make, monkeypatch):
    monkeypatch.setattr(payoff, "WHILE_AS_WRITTEN", 1)
    models, seen = twins(Recommender()), []

    def step(model, optimizer, number):
        args = batch(number, 30_000 if 2 * CALLS <= number < 4 * CALLS else 8)
        loss = descending(lambda m: loss_of(m(*args)))(model, optimizer, number)
        if model is models[1] and number % CALLS == 4:
            seen.append([(table["fused"], table["update_fused"]) for table in tables(model).values()])
        return loss

    assert_trains_alike(models, step, make, 5 * CALLS + 5)
    assert seen == [[(fused, fused)] * 3 for fused in (True, False, False, True, True, False)]
    assert lookups(models[1], *batch()) == (0, 4)
    assert type(models[1].item.weight.grad) is torch.Tensor
    report = fxembed.explain(models[1])
    assert [finding["reason"] for finding in report.to_dict()["findings"]] == [payoff.REASONS[True].text]
    assert "0 of 3 tables have batched lookups" in str(report)


def test_a_large_table_trains_fused_and_serves_single_samples_as_written():
    plain, model = twins(Model(lambda m, ids: m.table(ids), table=nn.Embedding(200_000, 8)))
    ids, optimizer = torch.tensor([5]), adam(model)
    for _ in range(2 * CALLS):
        descending(lambda m: m(ids).sum())(model, optimizer, 0)
    plain.load_state_dict(model.state_dict())
    with torch.inference_mode():
        assert lookups(settled(model, ids), ids) == (0, 1)
        assert torch.equal(model(ids), plain(ids))
    assert lookups(model, ids) == (1, 0)
    report = fxembed.explain(model).to_dict()
    assert report["tables"]["table"]["fused"] and report["tables"]["table"]["update_fused"]
    assert report["notes"] == [f"Model.forward runs as written: {payoff.REASONS[False].text}"]


def test_a_model_that_is_one_table():
    model, ids = fxembed.transform(nn.EmbeddingBag(20, 4)), torch.tensor([[1, 2]])
    assert lookups(settled(model, ids), ids) == (0, 1)
    with pytest.raises(IndexError, match="Id 21 is out of range for table 'EmbeddingBag'"):
        model(ids + 20)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small(strict=True),
        lambda: small(kernel="cpu"),
        lambda: small(passes=[fxembed.passes.fuse_lookups]),
        lambda: small(prune={"table": fxembed.Prune(10)}),
        lambda: small(table=nn.Embedding(20, 4, dtype=torch.bfloat16)),
        lambda: small(lambda m, ids: F.embedding(ids, m.table.weight)),
        lambda: small(lambda m, ids: m.table(ids) + m.table.weight[ids + 1]),
    ],
)
def test_these_stay_fused(build):
    assert lookups(settled(build(), ids := torch.tensor([1, 2])), ids) == (1, 0)


@pytest.mark.parametrize("made", ["before", "later", "copied"])
def test_our_optimizers_get_the_rows_that_were_looked_up(made):
    """A row whose gradient is zero still moves under LazyAdam."""
    ids, results = torch.tensor([1, 2]), []
    for strict in (True, False):
        torch.manual_seed(0)
        model = small(strict=strict)
        optimizer = fxembed.optim.LazyAdam(model.parameters(), 0.1) if made != "later" else None
        if made == "copied":
            model, optimizer = copy.deepcopy((model, optimizer))
        assert lookups(settled(model, ids), ids) == ((0, 1) if made == "later" and not strict else (1, 0))
        optimizer = optimizer or fxembed.optim.LazyAdam(model.parameters(), 0.1)
        for number in range(2 * CALLS):
            descending(lambda m, at=number % 2: m(ids)[at].sum())(model, optimizer, number)
        results.append(model.state_dict())
    assert torch.equal(results[0]["table.weight"], results[1]["table.weight"])


T = torch.tensor
BAD = [
    (T([1, 20]), T([0, 1])),
    (T([1, -1]), T([0, 1])),
    (T([[1, 20]]),),
    (T([1, 2, 3]), T([1, 3])),
    (T([1, 2, 3]), T([0, 2, 1, 3])),
    (T([1, 2, 3]), T([0, 9, 3])),
    (T([1, 2, 3]), T([0, 4])),
    (T([1, 2, 3]).int(), T([0, -1, 3]).int()),
    (T([1, 2, 20]), T([0, 3]), torch.ones(3)),
    (torch.nested.nested_tensor([T([1]), T([20, 3])], layout=torch.jagged),),
]


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"include_last_offset": True, "sparse": True}])
def test_bad_input_raises_what_the_batched_call_does(options, gradients):
    fused, model = (
        small(table=nn.EmbeddingBag(20, 4, mode="sum", **options), strict=s) for s in (True, False)
    )
    short = [(T([1, 2, 3]), T([0, 2]))] if "include_last_offset" in options else [(T([1]), T([0])[:0])]
    with torch.set_grad_enabled(gradients):
        calls = (1, 0) if gradients and "sparse" in options else (0, 1)  # the first always fuses
        assert lookups(settled(model, T([[1]])), T([[1]])) == calls
        for args in BAD + short:
            errors = []
            for each in (fused, model):
                with pytest.raises((IndexError, ValueError), match="table 'table'") as caught:
                    each(*args)
                errors.append(repr(caught.value))
            assert errors[0] == errors[1]
        assert lookups(model, T([[1]])) == calls


def test_inputs_may_be_refilled_before_backward():
    def forward(m, ids, offsets, weights):
        return m.bag(ids, offsets=offsets, per_sample_weights=weights).sum() + m.table(input=ids).sum()

    plain, model = twins(Model(forward, bag=nn.EmbeddingBag(9, 4, mode="sum"), table=nn.Embedding(9, 2)))
    args = T([1, 2, 3]), T([0, 1]), torch.rand(3)
    assert lookups(settled(model, *args), *args) == (0, 2)
    plain(*args).backward()
    loss = model(*args)
    for tensor in args:
        tensor.zero_()
    loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


class Trained(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(20, 4), nn.Embedding(30, 4)

    def forward(self, ids):
        return self.user(ids) * self.item(ids)

    def calculate_loss(self, ids):
        return (self(ids) - self.item(ids + 1)).square().sum()

    def checkpointed(self, ids):
        return checkpoint(lambda at: self.item(at).sin(), ids, use_reentrant=False).sum() + self(ids).sum()


LOSSES = {
    "found": lambda m, ids: m.calculate_loss(ids),
    "outside": lambda m, ids: m(ids).sum() + m.item(ids + 1).sum() + m.user.weight.norm(),
    "within a checkpoint": lambda m, ids: checkpoint(m, ids, use_reentrant=False).sum() + m(ids).sum(),
    "around a checkpoint": lambda m, ids: m.checkpointed(ids),
    "three calls": lambda m, ids: m(ids).sum() * m(ids + 1).sum() + m(ids + 2).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_other_ways_to_a_loss(loss):
    models = twins(Trained())
    updates = assert_trains_alike(
        models, descending(lambda m: loss(m, torch.randint(17, (5,)))), steps=3 * CALLS
    )
    assert updates == {"user": False, "item": False}


def test_restore_and_copies_start_afresh():
    model = settled(fxembed.transform(Trained()), ids := T([1]))
    assert lookups(model, ids) == (0, 2)
    assert lookups(pickle.loads(pickle.dumps(model)), ids) == (1, 0)
    assert fxembed.verify(model, ids)
    assert lookups(model, ids) == (0, 2)
    assert lookups(fxembed.transform(model, strict=True), ids) == (1, 0)
    assert tables(model)["user"]["fused"]


@pytest.mark.filterwarnings("ignore:fxembed. part of")
def test_lookups_that_graph_breaks_leave_in_frames_of_their_own_run_as_written():
    def in_a_loop(m, ids):
        for _ in range(2):
            if (rows := m.table(ids)).sum() > 1e9:
                break
        return rows

    with torch.no_grad():
        assert lookups(settled(small(in_a_loop), ids := torch.tensor([3])), ids) == (0, 2)


def clipped(model, ids):
    model(ids).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def twice(model, ids):
    torch.autograd.grad(model(ids).square().sum(), model.parameters(), create_graph=True)[0].sum().backward()


def refilled(model, ids):
    loss = model(ids).sum() + model[0].weight[ids].sum()
    ids.zero_()
    loss.backward()


@pytest.mark.parametrize("backward", [clipped, twice, refilled])
def test_what_torch_would_refuse_goes_on_working(backward):
    model = fxembed.transform(nn.Sequential(nn.EmbeddingBag(50, 8, sparse=backward is clipped)))
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(40):
        optimizer.zero_grad()
        backward(model, torch.tensor([[number, 2]]))
        optimizer.step()
    assert fxembed.explain(model).to_dict()["tables"]["0"]["fused"]


def test_a_gradient_that_is_kept_goes_back_to_rows():
    plain = nn.Sequential(nn.EmbeddingBag(2000, 8))
    for model in (plain, fused := fxembed.transform(copy.deepcopy(plain))):
        optimizer, generator = torch.optim.SGD(model.parameters(), 1.0), torch.Generator().manual_seed(0)
        for number in range(90):
            if number % 3 == 0:
                optimizer.zero_grad(set_to_none=False)
            model(
                torch.randint(2000, (4 if number < 20 else 20_000, 2), generator=generator)
            ).mean().backward()
            optimizer.step()
    assert fxembed.explain(fused).to_dict()["tables"]["0"]["update_fused"]
    torch.testing.assert_close(fused[0].weight, plain[0].weight)
