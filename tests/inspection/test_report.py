import copy
import gc
import json
import logging
import random
import re
import threading
import weakref

import pytest
import torch
from torch import fx, nn

import fxembed

from ..helpers import Model, Recommender, assert_close, batch


def test_it_says_per_table_what_was_done():
    model = Recommender()
    model.tags.mode = "max"
    model.unused = nn.Embedding(2, 2)
    report = fxembed.explain(fxembed.transform(model), *batch())

    tables = json.loads(json.dumps(report.to_dict()))["tables"]
    assert [(t["fused"], t["kernel"]) for t in tables.values()] == [(True, "cpu")] * 2 + [(False, None)] * 2
    assert tables["item"]["shape"] == [400, 16] and tables["item"]["reason"] is None
    assert "2 of 4 tables have batched lookups, in 1 call; no step yet\n" in str(report)
    assert (
        "tags: Lookup not fused: mode='max'" in str(report) and "looked it up" in tables["unused"]["reason"]
    )


def test_names_stay_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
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


class Restless(nn.Module):
    """Its forward pass changes all that it can."""

    def __init__(self):
        super().__init__()
        self.a, self.capped, self.norm = (
            nn.Embedding(9, 4),
            nn.Embedding(9, 4, max_norm=0.1),
            nn.BatchNorm1d(4),
        )
        self.calls, self.seen, self.gain = 0, [], nn.Parameter(torch.ones(4))

    def forward(self, x):
        self.calls += 1
        self.seen.append("batch")
        with torch.no_grad():
            self.gain.mul_(2)
        x.add_(1)
        return nn.functional.dropout(self.norm(self.a(x) + self.capped(x))) * self.gain


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("inspect", [fxembed.explain, fxembed.verify])
def test_inspecting_changes_nothing(inspect, transformed):
    model, x = fxembed.transform(Restless()) if transformed else Restless(), torch.arange(5)
    model.a.weight.grad = gradient = torch.ones(9, 4)
    model.gain.register_post_accumulate_grad_hook(hooked := lambda p: pytest.fail("a hook ran"))
    state, drawn = copy.deepcopy(model.state_dict()), (torch.get_rng_state().tolist(), random.getstate())

    assert "fxembed: 1 " in str(inspect(model, x))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == drawn
    assert (model.calls, model.seen, x.tolist(), model.gain._version) == (0, [], [0, 1, 2, 3, 4], 0)
    assert model.a.weight.grad is gradient and gradient.eq(1).all() and model.gain.grad is None
    assert list(model.gain._post_accumulate_grad_hooks.values()) == [hooked]
    assert ("forward" in vars(model)) == ("forward" in vars(model.a)) == transformed


def test_findings_have_a_line_and_advice_and_the_costliest_comes_first():
    def forward(self, x):
        small = self.small(x)
        large = self.large(x)
        penalty = self.read.weight.exp().sum()
        return small + large + self.read(x) + self.plain(x) + penalty

    tables = {"small": nn.EmbeddingBag(9, 4, mode="max"), "large": nn.EmbeddingBag(90_000, 4, max_norm=9.0)}
    model = fxembed.transform(
        Model(forward, **tables, read=nn.EmbeddingBag(900, 4), plain=nn.EmbeddingBag(9000, 4))
    )
    x = torch.arange(6).view(2, 3)

    def findings(*args):
        found = fxembed.explain(model, *args).to_dict()["findings"]
        assert {finding["source"]["file"] for finding in found} == {__file__}
        return [(f["tables"], f["source"]["code"], f["advice"].split()[:2]) for f in found]

    assert findings(x) == [
        (["large"], "large = self.large(x)", ["Drop", "max_norm,"]),
        (["read"], "penalty = self.read.weight.exp().sum()", ["If", "only"]),
        (["small"], "small = self.small(x)", ["Use", "mode='sum'"]),
    ]
    model(x).sum().backward()
    torch.optim.Adamax(model.parameters()).step()
    step = "torch.optim.Adamax(model.parameters()).step()"
    assert findings()[1] == (["read", "plain"], step, ["Give", "the"])


def test_a_graph_break_shows_with_its_line_and_its_graphs():
    def forward(self, x):
        first = self.a(x)
        torch._dynamo.graph_break()
        return first + self.b(x)

    report = fxembed.explain(Model(forward, a=nn.Embedding(9, 4), b=nn.Embedding(9, 4)), torch.arange(3))
    assert report.to_dict()["findings"][0]["source"]["code"] == "torch._dynamo.graph_break()"
    assert len(report.graphs) == 2 and report.to_dict()["step"]["lookups"] == {"before": 2, "after": 2}


def test_alike_regroups_have_a_line_each_however_many_graphs_there_are():
    class Towers(nn.ModuleList):
        def forward(self, ids):
            a, b, c, d = torch.cat([table(ids[:, at]) for at, table in enumerate(self)], 1).split(8, 1)
            return torch.cat([c, a], 1), torch.cat([d, b], 1)

    towers = nn.ModuleList(Towers(nn.Embedding(9, 8) for _ in range(4)) for _ in range(2))
    model = fxembed.transform(Model(lambda self, ids: [each(ids) for each in self.towers], towers=towers))
    for size in (4, 5):
        model(torch.randint(9, (size, 4)))
        assert [each["widths"] for each in fxembed.explain(model).to_dict()["regroups"]] == [[16, 16]] * 2


def test_a_thousand_tables_fit_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    bags = (nn.EmbeddingBag(10 + at, 2, mode="max" if at % 2 else "sum") for at in range(1000))
    model = Model(lambda self, x: self.bags[0](x) + self.bags[2](x), bags=nn.ModuleList(bags))
    text = str(fxembed.explain(model, torch.arange(6).view(2, 3)))
    assert len(text.splitlines()) < 40 and max(map(len, text.splitlines())) <= 80
    assert "2 of 1,000 tables have batched" in text and "and 498 more: Lookup not fused: mode='max'" in text


def test_each_stage_is_a_graph_that_runs_and_keeps_nothing_alive(caplog):
    caplog.set_level(logging.DEBUG, "fxembed")
    model, args = Recommender(), batch()
    report = fxembed.explain(model, *args)
    (graph,) = report.graphs
    assert list(graph)[:7] == ["captured", *(run.__name__ for run in fxembed.passes.DEFAULT)]
    assert "fuse_lookups" in caplog.text and {r.levelname for r in caplog.records} == {"DEBUG", "INFO"}

    values = {name.replace(".", "_"): p for name, p in model.named_parameters()}
    values |= dict(zip(["ids", "tags", "offsets"], args))
    for gm in graph.values():
        assert isinstance(gm, fx.GraphModule)
        assert_close(
            gm(*(values[node.name] for node in gm.graph.find_nodes(op="placeholder")))[0], model(*args)
        )
    assert "F.embedding(getitem, user_weight" in graph.code("captured") and "ids[:, 0]" in str(graph)
    assert "4 lookups, 4 outputs" in graph.code("fuse_lookups") and "4 lookups, 1 output" in graph.code()
    assert len(re.findall(r"^-.*F\.embedding", graph.diff("fuse_lookups"), re.M)) == 4
    assert graph.diff("deduplicate") == "" and graph.diff() == graph.diff("captured", "schedule") != ""
    with pytest.raises(KeyError, match="Did you mean 'fuse_lookups'"):
        graph.diff("fuse_lookup")
    step = report.to_dict()["step"]
    assert step["lookups"] == {"before": 4, "after": 1} and step["operator_calls"] == {
        "before": 12,
        "after": 8,
    }

    alive = [weakref.ref(tensor) for tensor in (*args, *model.parameters())]
    del model, args, values
    gc.collect()
    assert not any(ref() is not None for ref in alive) and graph.code("regroup")


def test_what_if_shards_a_model_that_could_never_be_allocated():
    with torch.device("meta"):
        model = Recommender()
        model.item = nn.Embedding(10**11, 16)
    report = fxembed.explain(model, *batch(), world_size=64)
    assert "would have too little memory" in str(report)

    data = json.loads(json.dumps(report.to_dict()))
    assert (
        report.plan.world_size == 64
        and data["tables"]["item"]["sharding"] == "row_wise"
        and data["calls"] == 1
    )
    assert all(name in str(report.graphs[0]) for name in ("route_ids", "send_ids", "wait_rows"))
    assert data["step"]["exchange_collectives"]["after"] == 5 and len(data["ranks"]) == 64
    assert sum(rank["weights"] for rank in data["ranks"]) >= 64 * 10**11 and "if run on 64 ranks" in str(
        report
    )
    assert all(p.is_meta for p in model.parameters()) and "forward" not in vars(model)


def test_what_if_takes_a_pruned_model():
    prune = {"item": fxembed.Prune(rows=6)}
    model, args = fxembed.transform(Recommender(), prune=prune), batch()
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}
    report = fxembed.explain(model, *args, world_size=4)
    assert report.plan == fxembed.plan(Recommender(), 4, example=args, prune=prune)
    assert report.plan == fxembed.plan(model, 4, example=args)
    assert all(name in str(report.graphs[0]) for name in ("send_ids", "map_ids"))
    assert "item is pruned: 400 ids share 6 rows" in str(report)
    assert report.to_dict()["ranks"][0]["weights"] == 4 * (30 * 10 + 6 * 16 + 20 * 3)
    torch.testing.assert_close(dict(model.named_buffers()), state, rtol=0, atol=0)


def test_what_if_keeps_its_ranks_where_no_table_can_be_sharded():
    model = Model(lambda self, x: nn.functional.embedding(x, self.w), w=nn.Parameter(torch.rand(9, 4)))
    report = fxembed.explain(model, torch.arange(3), world_size=2)
    assert report.plan.world_size == 2 and report.to_dict()["step"]["bytes_all_reduced"]["after"] == 9 * 4 * 4


def test_a_batch_is_refused_unless_forward_is_captured():
    with pytest.raises(ValueError, match="its forward is not among"):
        fxembed.explain(fxembed.transform(Recommender(), methods=["tables"]), *batch())


def test_what_if_leaves_a_transformed_model_in_one_process():
    model = Recommender()
    model.item = nn.Embedding(400_000, 4)
    model.top[0], model.lock = nn.Linear(21, 8), threading.Lock()  # which cannot be copied
    ids, tags, offsets = batch()
    fxembed.transform(model)(ids, tags, offsets)
    before = fxembed.explain(model).to_dict()
    report = fxembed.explain(model, ids, tags, offsets=offsets, world_size=4)
    assert report.plan == fxembed.plan(model, 4, example=batch()) and "send_ids" in str(report.graphs[0])
    assert fxembed.explain(model).to_dict() == before
