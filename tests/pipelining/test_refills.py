"""A loader may write each batch into the objects of the one before."""

import collections
import copy
import dataclasses
import operator
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import fxembed
from fxembed.pipelining.loop import Pipeline

from ..helpers import tables
from ..ranks import on_ranks
from ..sharded import draw, mixed, pair, whole
from .test_pipeline import step


@dataclasses.dataclass(slots=True)
class Slotted:
    ids: torch.Tensor


def one(value=0):
    return torch.tensor([value])


def put(key):
    return lambda batch, value: operator.setitem(batch, key, one(value))


def set_ids(batch, value):
    batch.ids = one(value)


def frame():
    return pytest.importorskip("pandas").DataFrame({"ids": [0]})


def tensordict():
    return pytest.importorskip("tensordict").TensorDict({"ids": one()}, [1])


def jagged():
    return torch.nested.nested_tensor_from_jagged(torch.arange(9), torch.tensor([0, 0, 9]))


class Delegating:
    def __init__(self):
        self.inner = types.SimpleNamespace()

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Viewed(dict):
    def __init__(self):
        self["view"] = types.MappingProxyType(self.setdefault("inner", {}))


# How to make the batch, to refill it, and to read it.
FORMS = {
    "dict": (dict, put("ids"), lambda b: b["ids"]),
    "user_dict": (collections.UserDict, put("ids"), lambda b: b["ids"]),
    "list": (lambda: [None], put(0), lambda b: b[0]),
    "numbers": (lambda: ([],), lambda b, i: b[0].append(i), lambda b: b[0][-1]),
    "deque": (lambda: collections.deque(maxlen=1), lambda b, i: b.append(one(i)), lambda b: b[0]),
    "delegating": (Delegating, lambda b, i: set_ids(b.inner, i), lambda b: b.ids),
    "view": (Viewed, lambda b, i: put("ids")(b["inner"], i), lambda b: b["view"]["ids"]),
    "leaf": (lambda: torch.zeros(1, requires_grad=True), lambda b, i: b.data.fill_(i), lambda b: b.detach()),
    "slots": (lambda: Slotted(one()), set_ids, lambda b: b.ids),
    "unpicklable": (lambda: types.SimpleNamespace(a=threading.Lock(), b=lambda: 1), set_ids, lambda b: b.ids),
    "array": (lambda: {"ids": np.zeros(4, int)[::2]}, lambda b, i: b["ids"].fill(i), lambda b: b["ids"][0]),
    "frame": (frame, lambda b, i: operator.setitem(b.loc, (0, "ids"), i), lambda b: b["ids"][0]),
    "tensor": (one, torch.Tensor.fill_, lambda b: b),
    "tensor_by_numpy": (one, lambda b, i: b.numpy().fill(i), lambda b: b),
    "sparse": (lambda: one(1).to_sparse(), lambda b, i: b.values().fill_(i), lambda b: b.to_dense()),
    "jagged": (jagged, lambda b, i: b.offsets()[1].fill_(i), lambda b: b.offsets()[1]),
    "tensordict": (tensordict, lambda b, i: b["ids"].fill_(i), lambda b: b["ids"]),
    "keyed": (
        lambda: fxembed.KeyedJagged(["a"], one(), lengths=one(1)),
        lambda b, i: b.values().fill_(i),
        lambda b: b["a"].values(),
    ),
}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(Pipeline, "_pays", lambda self: True)
    return fxembed.transform(nn.Embedding(9, 2))


@pytest.mark.parametrize("fresh", [0, 3])
@pytest.mark.parametrize("form", FORMS)
def test_each_batch_is_the_one_that_was_given(model, form, fresh):
    make, fill, read = FORMS[form]
    batch = make()

    def loader():
        for value in range(8):
            fill(given := make() if value < fresh else batch, value)
            yield given
        fill(batch, 8)

    seen = [(type(each), int(read(each))) for each in fxembed.pipeline(model, loader())]
    assert seen == [(type(batch), value) for value in range(8)]


@pytest.mark.parametrize("form", [form for form in FORMS if form != "sparse"])
def test_batches_that_stay_as_they_are_are_not_copied(model, form):
    loader = [FORMS[form][0]() for _ in range(3)]
    assert all(map(operator.is_, fxembed.pipeline(model, iter(loader)), loader))


def test_nothing_is_read_ahead_where_that_would_not_pay():
    model, source = fxembed.transform(nn.Embedding(9, 2)), iter(range(4))
    assert next(iter(fxembed.pipeline(model, source))) == 0 and next(source) == 1


def refilled(rank):
    def loader():
        held = [torch.empty(0, dtype=tensor.dtype) for tensor in draw(0)]
        for at in range(8):
            batch = draw(10 * rank + at)
            yield [old.resize_as_(new).copy_(new) for old, new in zip(held, batch)] if rank and at else batch

    plain, model = pair(mixed())
    start, results = copy.deepcopy(plain.state_dict()), []
    for batches in (loader(), fxembed.pipeline(model, loader())):
        model.module.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        results.append(([step(model, optimizer, batch) for batch in batches], whole(model)))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert tables(model.module)["user"]["overlapped"]


def test_ids_still_go_early_when_one_ranks_loader_refills():
    on_ranks(2, refilled)
