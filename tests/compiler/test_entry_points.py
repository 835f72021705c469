"""The methods that a library trains through are found, and those that are named may hold the whole step."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import fxembed
from fxembed.compiler.capture import captured_methods

from ..helpers import adam, assert_close, assert_trains_alike, descending, lookups, loss_of, tables, twins


class Ranker(nn.Module):
    def __init__(self, rows=30):
        super().__init__()
        self.user, self.item, self.top = nn.Embedding(rows, 4), nn.Embedding(rows, 4), nn.Linear(4, 1)

    def forward(self, user, item):
        return self.top(self.user(user) * self.item(item))

    def encode(self, item):
        return self.item(item)

    def calculate_loss(self, user, liked, other):
        return loss_of([self.forward(user, liked), self.encode(other)])

    def training_step(self, user, item, _):
        return loss_of(self(user, item)) + self.forward(item, user).sum()

    def only_forward(self, user, item, _):
        return loss_of(self.forward(user, item))

    def long_loop(self, user, *_):
        return sum(self.user(user + 0 * n).sum() for n in range(50))

    def dense_only(self):
        return self.top.weight.sum()

    def train_step(self, ids):
        self.optimizer.zero_grad()
        (loss := type(self).calculate_loss(self, *ids)).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizer.step()
        return loss


def ids():
    return torch.randint(30, (3, 5))


@pytest.mark.parametrize(
    ("method", "calls"), [("calculate_loss", 1), ("training_step", 1), ("only_forward", 1), ("long_loop", 50)]
)
def test_lookups_are_batched_in_a_method_that_nobody_named(method, calls):
    models = twins(Ranker())
    bound = {model: getattr(model, method) for model in models}  # once, as trainers do
    assert assert_trains_alike(models, descending(lambda m: bound[m](*ids())))["user"]
    assert lookups(bound[models[1]], *ids()) == (calls, 0)
    assert bool(bound[models[1]].log.histories) == (method in ("calculate_loss", "training_step"))


def test_only_methods_that_may_look_up_get_a_stand_in():
    names = {method.name for method in captured_methods(fxembed.transform(Ranker()), found=True)}
    assert names == {"forward", "encode", "calculate_loss", "training_step", "only_forward", "long_loop"}


def test_naming_methods_turns_the_search_off_but_not_the_row_updates():
    models = twins(Ranker(), methods=("forward",))
    assert all(assert_trains_alike(models, descending(lambda m: m.calculate_loss(*ids()))).values())
    assert lookups(models[1].calculate_loss, *ids()) == (2, 0)
    (finding,) = fxembed.explain(models[1]).to_dict()["findings"]
    assert finding["tables"] == ["item"] and finding["source"]["code"] == "return self.item(item)"


def test_strict_spares_a_method_that_was_found():
    model = Ranker()
    model.item.max_norm = 9.0
    fxembed.transform(model, strict=True)
    for _ in range(3):
        model.encode(torch.arange(3)), model.long_loop(torch.arange(3))
    with pytest.raises(RuntimeError, match="strict=True"):
        model(*ids()[:2])


def test_copies_stay_captured_restoring_leaves_nothing_and_no_cycle_is_made():
    model = fxembed.transform(Ranker())
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.calculate_loss(*ids()).backward()
        assert lookups(twin.calculate_loss, *ids()) == (1, 0)
    assert vars(fxembed.restore(twin)).keys() == vars(Ranker()).keys()
    gc.collect()
    gc.disable()
    weight = weakref.ref(model.user.weight)
    del model
    alive = weight() is not None
    gc.enable()
    assert not alive


@pytest.mark.parametrize("methods", [None, ("train_step",)])
@pytest.mark.parametrize("make", [adam, lambda m: fxembed.optim.RowWiseAdagrad(m.parameters())])
def test_a_method_that_holds_the_whole_step(methods, make):
    def step(model, optimizer, number):
        model.optimizer = optimizer
        return model.train_step(ids()).detach()

    models = twins(Ranker(), methods=methods)
    assert all(assert_trains_alike(models, step, make).values())
    traced = [
        row.name for graph in fxembed.explain(models[1]).graphs for row in graph.snapshots["captured"].rows
    ]
    assert not [name for name in traced if "optimizer" in name or "grad" in name or "exp_avg" in name]

    before = copy.deepcopy((models[1].state_dict(), models[1].optimizer.state_dict()))
    assert fxembed.verify(models[1].train_step, ids()).gradients == 4
    assert "2 of 2 tables have batched" in str(fxembed.explain(models[1].train_step, ids()))
    assert_close((models[1].state_dict(), models[1].optimizer.state_dict()), before)


@pytest.mark.parametrize("transformed", [False, True])
def test_explain_and_verify_take_a_bound_method(transformed):
    model = fxembed.transform(Ranker()) if transformed else Ranker()
    assert fxembed.explain(model.calculate_loss, *ids()).to_dict()["step"]["lookups"] == {
        "before": 3,
        "after": 1,
    }
    assert fxembed.verify(model.calculate_loss, *ids()).gradients == 4
    assert "if run on 4 ranks" in str(fxembed.explain(model.calculate_loss, *ids(), world_size=4))
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    with pytest.raises(TypeError, match="or one of its methods, but got function"):
        fxembed.explain(Ranker.calculate_loss, *ids())


def test_the_report_counts_row_updates_and_a_large_table_without_them_warns_once():
    def loss(model):
        return (model.user(ids()[0]) @ model.item.weight.T).logsumexp(1).sum()

    model = Ranker(2**17)
    model.spare = nn.Embedding(9, 4)
    optimizer = adam(fxembed.transform(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(6):
            descending(loss)(model, optimizer, number)
    (warning,) = caught
    assert "item: `T` reads its whole weight" in str(warning.message) and __file__ in str(warning.message)
    text = str(fxembed.explain(model))
    assert text.startswith(
        "fxembed: 0 of 3 tables have batched lookups, in 0 calls; 1 of 3 have row updates\n"
    )
    assert "no step yet" not in text and tables(model)["spare"]["reason"] == "nothing has looked it up so far"
