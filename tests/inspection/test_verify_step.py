"""`verify(..., optimizer=)`."""

import copy
import threading

import pytest
import torch
from torch import nn

import fxembed
from fxembed.optim import fused_step

from ..helpers import Model, Recommender, adam, batch
from ..ranks import on_ranks
from ..sharded import KINDS, TABLES, Ranker, draw


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.Adagrad(parameters, lr=0.1)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        return self.inner.step(closure)


OPTIMIZERS = {
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.1),
    "momentum": lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "wrapper": Wrapper,
    "lazy_adam": fxembed.optim.LazyAdam,
    "row_wise": fxembed.optim.RowWiseAdagrad,
    "adamax": torch.optim.Adamax,
    "lbfgs": lambda ps: torch.optim.LBFGS(ps, max_iter=2),
}


def spoil_updates(monkeypatch):
    """Fused updates move the weights a twentieth too far."""
    right = fused_step.run_updates

    def wrong(kernel, updates, *rest):
        before = [target.weight.detach().clone() for _, target in updates]
        right(kernel, updates, *rest)
        for (_, target), old in zip(updates, before):
            target.weight.data.lerp_(old, -0.05)

    monkeypatch.setattr(fused_step, "run_updates", wrong)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return fxembed.transform(Recommender())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_first_step_and_a_later_one_match_and_change_nothing(model, kind):
    optimizer = OPTIMIZERS[kind](model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(*batch()).square().mean()).backward()
        return loss

    def state():
        return model.state_dict(), getattr(optimizer, "inner", optimizer).state_dict()

    for seed in range(2):
        before = copy.deepcopy(state())
        assert "and so does a step" in str(fxembed.verify(model, *batch(seed), optimizer=optimizer))
        torch.testing.assert_close(state()[0], before[0], rtol=0, atol=0)
        assert str(state()[1]) == str(before[1])
        optimizer.step(closure)


@pytest.mark.parametrize("kind", ["sgd", "adam", "wrapper"])
def test_a_wrong_update_is_blamed_on_the_optimizer(model, kind, monkeypatch):
    spoil_updates(monkeypatch)
    assert not fxembed.verify(model, *batch()).stepped
    with pytest.raises(fxembed.MismatchError, match=r"the step's change to 'user\.weight' is") as error:
        fxembed.verify(model, *batch(), optimizer=OPTIMIZERS[kind](model.parameters()))
    assert error.value.culprit == "optimizer"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_tables_of_a_model_that_is_not_transformed(dtype, monkeypatch):
    model = nn.EmbeddingBag(20, 4, sparse=True, dtype=dtype)
    optimizer, ids = torch.optim.SparseAdam(model.parameters(), lr=0.5), torch.randint(9, (8, 3))
    assert fxembed.verify(model, ids, optimizer=optimizer).stepped and not optimizer.state
    spoil_updates(monkeypatch)
    with pytest.raises(fxembed.MismatchError, match="differs from SparseAdam's own"):
        fxembed.verify(model, ids, optimizer=optimizer, tolerance=0.01)


class Trainer(nn.Sequential):
    def fit(self, ids, optimizer):
        self(ids).square().sum().backward()
        optimizer.step()
        self.zero_grad()

    def scaled(self, ids, optimizer="adam"):
        return self(ids) if optimizer in (None, "sgd") else None

    def by_keyword(self, ids, **options):
        return self(ids) * options["optimizer"].param_groups[0]["lr"]

    def features(self, **features):
        return [self(ids) for ids in features.values()]


def test_a_methods_own_step_is_compared_where_it_is_taken(monkeypatch):
    model, ids = Trainer(nn.Embedding(9, 4)), torch.arange(3)
    assert fxembed.verify(model.fit, ids, optimizer=adam(model)).stepped
    assert fxembed.verify(model.fit, ids, optimizer := adam(model), optimizer=optimizer).stepped
    spoil_updates(monkeypatch)
    with pytest.raises(fxembed.MismatchError, match="the fused step differs"):
        fxembed.verify(model.fit, ids, optimizer=adam(model))


def test_a_method_that_takes_the_keyword_gets_it():
    model, ids = Trainer(nn.Embedding(9, 4)), torch.arange(3)
    assert not fxembed.verify(model.scaled, ids, optimizer="sgd").stepped
    assert not fxembed.verify(model.scaled, ids, optimizer=None).stepped
    assert not fxembed.verify(model.by_keyword, ids, optimizer=adam(nn.Linear(1, 1))).stepped
    assert fxembed.verify(model.by_keyword, ids, optimizer=adam(model)).stepped
    assert fxembed.verify(model.features, user=ids, optimizer=adam(model)).stepped
    (locked := adam(model)).lock = threading.Lock()  # which cannot be copied
    assert not fxembed.verify(model.fit, ids, optimizer=locked).stepped


def test_what_is_not_the_models_optimizer_is_refused():
    model, ids = Model(lambda self, x: self.a(x), a=nn.Embedding(9, 4)), torch.arange(3)
    with pytest.raises(TypeError, match=r"takes a torch\.optim\.Optimizer"):
        fxembed.verify(model, ids, optimizer=torch.optim.SGD)
    with pytest.raises(ValueError, match="none of this model's parameters"):
        fxembed.verify(model, ids, optimizer=adam(nn.Linear(1, 1)))


def test_a_pruned_table_is_stepped_and_not_counted():
    model = fxembed.transform(Recommender(), prune={"item": fxembed.Prune(rows=6, interval=1)})
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    assert fxembed.verify(model, *batch(), optimizer=torch.optim.Adagrad(model.parameters())).stepped
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)


class TrainedRanker(Ranker):
    def fit(self, optimizer, *args):
        for _ in range(2):
            self(*args).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def step_on_a_rank(rank):
    model, args = TrainedRanker(), draw(rank)
    fxembed.transform(model, plan=fxembed.plan(model, 2, sharding=dict(zip(TABLES, KINDS)), example=args))
    for kind in ("adagrad", "adam", "row_wise"):
        assert fxembed.verify(model, *args, optimizer=OPTIMIZERS[kind](model.parameters())).stepped
    assert fxembed.verify(model.fit, adam(model), *args).gradients == len(list(model.parameters()))
    with pytest.MonkeyPatch.context() as monkeypatch:
        if rank:
            spoil_updates(monkeypatch)
        with pytest.raises(fxembed.MismatchError, match="on rank 1, the step's change"):
            fxembed.verify(model, *args, optimizer=adam(model))


def test_each_rank_steps_its_parts():
    on_ranks(2, step_on_a_rank, timeout=120)
