import copy
import json

import pytest
import torch
from torch import nn

import fxembed

from .helpers import Model, Recommender, batch


def test_it_says_per_table_what_was_done():
    model = Recommender()
    model.tags.mode = "max"
    model.unused = nn.Embedding(2, 2)
    report = fxembed.explain(fxembed.transform(model), *batch())

    tables = json.loads(json.dumps(report.to_dict()))["tables"]
    assert [(t["fused"], t["kernel"]) for t in tables.values()] == [(True, "cpu")] * 2 + [(False, None)] * 2
    assert tables["item"]["shape"] == [400, 16] and tables["item"]["reason"] is None
    assert "2 of 4 tables fused, in 1 batched call\n" in str(report)
    assert (
        "tags: Lookup not fused: mode='max'" in str(report) and "looked it up" in tables["unused"]["reason"]
    )


@pytest.mark.parametrize("transformed", [False, True])
def test_explaining_changes_nothing(transformed):
    parts = {"a": nn.Embedding(9, 4), "capped": nn.Embedding(9, 4, max_norm=0.1), "norm": nn.BatchNorm1d(4)}
    model = Model(lambda self, x: nn.functional.dropout(self.norm(self.a(x) + self.capped(x))), **parts)
    model = fxembed.transform(model) if transformed else model
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    assert fxembed.explain(model, torch.arange(5)).to_dict()["tables"]["a"]["fused"]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and ("forward" in vars(model)) == transformed


def test_names_stay_text():
    model = Model(
        lambda self, x: self.parts["[bold]:smile:"](x),
        parts=nn.ModuleDict({"[bold]:smile:": nn.Embedding(9, 4)}),
    )
    assert "parts.[bold]:smile:" in str(fxembed.explain(model, torch.arange(3)))


def test_a_plain_model_needs_a_batch():
    with pytest.raises(ValueError, match="not transformed"):
        fxembed.explain(Recommender())
    (model := fxembed.transform(Recommender()))(*batch())
    with pytest.raises(ValueError, match="not transformed"):
        fxembed.explain(fxembed.restore(model))
