"""A lookup gives a row gradient wherever it happens, however it is spelled."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed.optim import LazyAdam, RowWiseAdagrad
from fxembed.utils.source import is_within

from ..helpers import Model, assert_close, assert_trains_alike, descending, lookups, loss_of, tables, twins

ROWS = 40


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def parts(**options):
    return {"a": nn.Embedding(ROWS, 6, padding_idx=2, **options), "bare": nn.Parameter(torch.randn(ROWS, 6))}


def ids(*shape):
    return torch.randint(ROWS, shape or (9,))


@pytest.mark.parametrize(
    ("table", "arguments"),
    [
        (nn.Embedding(ROWS, 6, padding_idx=-3), lambda: (ids(5, 3),)),
        (nn.Embedding(ROWS, 6), lambda: (torch.tensor(3),)),
        (nn.EmbeddingBag(ROWS, 6, mode="mean", padding_idx=1), lambda: (ids(), torch.tensor([0, 4, 4]))),
        (nn.EmbeddingBag(ROWS, 6, mode="sum"), lambda: (ids(4, 2).int(), None, torch.rand(4, 2))),
        (Scaled(ROWS, 6), lambda: (ids(),)),
    ],
)
def test_a_table_that_is_called_from_outside(table, arguments):
    models = twins(Model(None, a=table))
    assert assert_trains_alike(models, descending(lambda m: loss_of(m.a(*arguments())))) == {"a": True}
    assert lookups(models[1].a, *arguments()) == (1, 0)


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_what_the_kernels_lack_is_left_to_torch_and_named(options):
    models = twins(Model(None, a=nn.Embedding(ROWS, 6, **options)))
    assert assert_trains_alike(models, descending(lambda m: loss_of(m.a(ids())))) == {"a": False}
    assert next(iter(options)) in tables(models[1])["a"]["update_reason"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    def loss(model):
        chosen, start = ids(), torch.ones(1, requires_grad=True)
        return loss_of(checkpoint(lambda x: model.a(chosen).sin() * x, start, use_reentrant=reentrant))

    assert assert_trains_alike(twins(Model(None, **parts())), descending(loss)) == {"a": True}


SPELLINGS = {
    "index": lambda w, i: w[i - 20],
    "index and slice": lambda w, i: w[i.view(3, 3), :],
    "method": lambda w, i: w.index_select(0, i),
    "function": lambda w, i: torch.index_select(w, dim=0, index=i.int()),
}
NEAR_MISSES = {
    "mask": lambda w, i: w[torch.arange(ROWS) > 30],
    "columns": lambda w, i: w.index_select(1, i % 6),
    "elements": lambda w, i: w[i, i % 6],
    "one row": lambda w, i: w[i[0]],
    "slice": lambda w, i: w[:5],
}


class Indexing(nn.Module):
    def __init__(self, spelling, **options):
        super().__init__()
        self.a, self.bare = parts(**options).values()
        self.spelling = spelling

    def loss(self, i):
        return loss_of([self.spelling(self.a.weight, i), self.spelling(self.bare, i)])

    def forward(self, i):
        return type(self).loss(self, i)


@pytest.mark.parametrize("entry", ["forward", "loss"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_indexing_is_a_lookup(name, entry):
    models = twins(Indexing(SPELLINGS[name], sparse=True))  # which indexing ignores, as it does the padding
    step = descending(lambda m: getattr(m, entry)(ids().index_fill(0, torch.tensor([0, 1]), 2)))
    assert assert_trains_alike(models, step) == {"a": True, "bare": True}
    assert lookups(getattr(models[1], entry), ids()) == (1, 0)


@pytest.mark.parametrize("name", SPELLINGS)
def test_indexing_in_the_loop(name):
    def loss(model):
        return loss_of([model(ids()), SPELLINGS[name](model.a.weight, ids())])

    models = twins(Model(lambda self, i: self.a(i), **parts()))
    assert assert_trains_alike(models, descending(loss), steps=6) == {"a": True}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_indexing_is_left_alone(name):
    models = twins(Indexing(NEAR_MISSES[name]), strict=True)
    assert assert_trains_alike(models, descending(lambda m: m(ids()))) == {"a": False}


def test_an_index_that_is_out_of_range_is_named():
    model = fxembed.transform(Indexing(lambda w, i: w[i]))
    with pytest.raises(IndexError, match=r"-41 is out of range for table 'a'"):
        model(torch.tensor([0, -41]))


@pytest.mark.parametrize("everything", ["torch.arange(ROWS)", "self.every"])
@pytest.mark.parametrize("sparse", [False, True])
def test_indexing_a_lookup_of_every_row(everything, sparse):
    scope = {"torch": torch, "ROWS": ROWS}
    exec(f"def forward(self, i):\n  rows = self.a({everything})\n  return rows[i], rows[i - 9]", scope)
    model = Model(scope["forward"], a=parts(sparse=sparse)["a"])
    model.register_buffer("every", torch.randperm(ROWS))
    models = twins(model)
    kind = torch.optim.SparseAdam if sparse else torch.optim.Adam
    assert_trains_alike(
        models, descending(lambda m: loss_of(m(ids()))), lambda m: kind(m.parameters(), eps=1e-3)
    )
    models[1].zero_grad()
    loss_of(models[1](torch.tensor([3, 4]))).backward()
    assert len(models[1].a.weight.grad.lazy.ids()) in ([ROWS - 1] if sparse else [3, 4])  # less the padding


def test_a_range_with_a_step_is_not_every_row():
    model = Model(lambda self, i: self.a(torch.arange(0, ROWS, step=2))[i // 2], a=parts()["a"])
    assert_trains_alike(twins(model), descending(lambda m: loss_of(m(ids()))))


@pytest.mark.parametrize("kind", [LazyAdam, RowWiseAdagrad])
@pytest.mark.parametrize("entry", ["forward", "loss", "outside"])
def test_our_optimizers_move_the_rows_and_keep_the_state_that_they_would(kind, entry):
    """Rows with a gradient of zero count as absent, and a bare parameter gets the dense rule."""

    def loss(model):
        if entry == "outside":
            return (model.a(ids()) * (torch.arange(9) % 2)[:, None]).sin().sum()
        return getattr(model, entry)(ids())

    models = twins(Indexing(lambda w, i: w[i] * (torch.arange(9) % 2)[:, None]))
    fused = assert_trains_alike(
        models, descending(loss), lambda m: kind(m.parameters(), 0.1, weight_decay=0.5)
    )
    assert fused["a"] and not fused.get("bare")


def test_sparse_adam_still_refuses_an_indexed_table():
    model = fxembed.transform(Indexing(SPELLINGS["index"], sparse=True))
    model(ids()).backward()
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        torch.optim.SparseAdam([model.a.weight]).step()


@pytest.mark.filterwarnings("ignore:fxembed. part of")
def test_code_that_dynamo_gives_up_on():
    def forward(self, i):
        scale = torch.sparse.mm(self.matrix, torch.ones(2, 1)).sum()
        return (
            loss_of([self.a(i), self.a.weight[i] * scale, F.embedding(i, self.a.weight)])
            + self.a.weight.norm()
        )

    models = twins(Model(forward, matrix=torch.eye(2).to_sparse(), a=parts()["a"]))
    assert assert_trains_alike(models, descending(lambda m: m(ids()))) == {"a": True}


def test_a_watched_weight_is_a_parameter_to_everyone():
    plain, model = twins(Model(Indexing.forward, **parts(), spelling=None))
    model.a(ids())
    weight = model.a.weight
    assert type(weight) is not nn.Parameter and isinstance(weight, nn.Parameter)
    assert repr(weight) == repr(plain.a.weight)
    copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    assert {type(each) for each in copies} == {nn.Parameter}
    assert type(model.state_dict()["a.weight"]) is type(weight.data) is type(weight + 1) is torch.Tensor
    assert_close(nn.Embedding.from_pretrained(weight)(torch.arange(3)), plain.a(torch.arange(3)))
    for compiled in (torch.compile(lambda: weight.square().sum(), backend=b) for b in ("eager", "aot_eager")):
        assert_close(compiled(), plain.a.weight.square().sum())
    assert_close(torch.export.export(model.a, (ids(),)).module()(torch.arange(9)), plain.a(torch.arange(9)))
    model.a(ids()).sum().backward()
    assert type(weight) is nn.Parameter


def test_watching_ends_when_it_finds_nothing():
    model, kinds = fxembed.transform(nn.Sequential(nn.Embedding(ROWS, 6))), []
    for _ in range(5):
        output = model(ids())
        kinds.append(type(model[0].weight) is nn.Parameter)
        output.sum().backward()
    assert kinds == [False, False, False, True, True]


@pytest.mark.parametrize(
    "index", [[3, -1, 3], torch.tensor([[3, 5], [-2, 3]]).numpy()], ids=["list", "array"]
)
def test_a_weight_that_the_loop_indexes_without_a_tensor(index):
    models = twins(Model(lambda self: self.a(ids()), a=nn.Embedding(ROWS, 6)))
    assert assert_trains_alike(models, descending(lambda m: loss_of([m(), m.a.weight[index]]))) == {"a": True}


def test_a_lookup_knows_the_functions_that_it_was_traced_within():
    within = []

    def collect(gm):
        (lookup,) = gm.graph.find_nodes(op="call_function", target=F.embedding)
        within.extend(is_within(function, lookup) for function in (Scaled.forward, Indexing.loss))

    fxembed.transform(nn.Sequential(Scaled(ROWS, 6)), passes=[collect])(ids())
    assert within == [True, False]
