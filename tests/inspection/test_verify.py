import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.passes import DEFAULT, fuse_lookups
from fxembed.passes.context import context_of
from fxembed.tables.weight import TableWeight, wrapped_weights

from ..helpers import Model, Recommender, batch
from ..ranks import on_ranks
from ..sharded import KINDS, TABLES, Ranker, draw


def noisy():
    def forward(self, x, gain):
        return {"score": nn.functional.dropout(self.a(x) + self.b(x)) * gain, "best": x.max()}

    return Model(forward, a=nn.Embedding(9, 4), b=nn.Embedding(9, 4, sparse=True))


def after_tanh(change, target=torch.tanh):
    def wrong(gm):
        for node in gm.graph.find_nodes(op="call_function", target=target):
            with gm.graph.inserting_after(node):
                changed = gm.graph.call_function(change, (node,))
            node.replace_all_uses_with(changed, lambda user, changed=changed: user is not changed)

    return wrong


def slightly_larger(x):
    return x * 1.01


def with_half_the_gradient(x):
    return (x + x.detach()) / 2


def test_dropout_and_the_arguments_gradients_are_compared():
    gain = torch.ones(4, requires_grad=True)
    result = fxembed.verify(noisy(), torch.arange(7), gain)
    assert (result.outputs, result.gradients) == (2, 3) and gain.grad is None


@pytest.mark.parametrize(
    ("change", "symptom"),
    [(slightly_larger, "the output is"), (with_half_the_gradient, "the gradient of 'user.weight' is")],
)
def test_it_names_the_first_wrong_pass(change, symptom):
    model = fxembed.transform(Recommender(), passes=[DEFAULT[3], after_tanh(change), *DEFAULT[4:]])
    entry = model.forward
    with pytest.raises(
        fxembed.MismatchError, match=f"first pass that causes it is 'wrong':\n  {symptom}"
    ) as e:
        fxembed.verify(model, *batch())
    assert e.value.culprit == "wrong" and model.forward is entry
    assert all(table["fused"] for table in fxembed.explain(model).to_dict()["tables"].values())


def test_rounding_across_a_kink_is_no_mismatch_unless_a_tolerance_is_given():
    top = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    model = Model(lambda self, x: self.top(self.a(x)), a=nn.EmbeddingBag(500, 16, mode="sum"), top=top)
    ids = torch.randint(500, (64, 10))

    def blur(gm):  # as another order of summation would
        (linear, _) = gm.graph.find_nodes(op="call_function", target=nn.functional.linear)
        with gm.graph.inserting_before(linear):
            linear.update_arg(0, gm.graph.call_function(torch.mul, (linear.args[0], 1 + 2**-22)))

    with torch.no_grad():  # put each sample on the kink of one unit
        top[0].bias -= top[0](model.a(ids)).diagonal()
    assert fxembed.verify(fxembed.transform(model, passes=[blur]), ids).worst is None
    with pytest.raises(fxembed.MismatchError, match="'blur':\n  the gradient of"):
        fxembed.verify(model, ids, tolerance=1e-4)


def with_no_gradient(x):
    return x.detach()


def with_a_zero_gradient(x):
    return x.detach() + 0 * x


def with_the_opposite_gradient(x):
    return 2 * x.detach() - x


def deep_ranker():
    layers = [layer for width in (16, *[256] * 5) for layer in (nn.Linear(width, 256), nn.ReLU())]
    return nn.Sequential(nn.Embedding(1000, 16), *layers, nn.Linear(256, 1))


@pytest.mark.parametrize(
    "change", [with_no_gradient, with_a_zero_gradient, with_half_the_gradient, with_the_opposite_gradient]
)
def test_half_precision_hides_no_wrong_gradient_of_a_table(change):
    model = fxembed.transform(deep_ranker(), passes=[after_tanh(change, nn.functional.embedding)])
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(fxembed.MismatchError, match=r"'0\.weight'"):
        fxembed.verify(model, torch.randint(1000, (64,)))


def test_half_precision_passes_what_is_right():
    with torch.autocast("cpu", torch.bfloat16):
        assert fxembed.verify(deep_ranker(), torch.randint(1000, (64,))).gradients == 15


def test_gradients_count_that_a_method_clears_after_its_step():
    def fit(self, x, optimizer):
        torch.tanh(self.a(x)).sum().backward()
        optimizer.step()
        self.zero_grad()

    model = fxembed.transform(Model(fit, a=nn.Embedding(9, 4)), passes=[after_tanh(with_half_the_gradient)])
    with pytest.raises(fxembed.MismatchError, match=r"the gradient of 'a\.weight' is"):
        fxembed.verify(model, torch.arange(3), torch.optim.SGD(model.parameters()))


def test_no_pass_is_blamed_for_a_model_that_does_not_repeat_itself():
    numbers = iter(range(1, 100))
    model = Model(
        lambda self, x: self.a(x) * torch.compiler.disable(lambda: next(numbers))(), a=nn.Embedding(9, 4)
    )
    with pytest.raises(fxembed.MismatchError, match="does not repeat its own results") as error:
        fxembed.verify(model, torch.arange(3))
    assert error.value.culprit is None


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match="returns no tensor"):
        fxembed.verify(Model(lambda self, x: None), torch.arange(3))
    with pytest.raises(ValueError, match="no values"):
        fxembed.verify(Recommender().to("meta"), *batch())
    with pytest.raises(IndexError):
        fxembed.verify(noisy(), torch.tensor([9]), 1.0)


@pytest.mark.parametrize("inspect", [fxembed.explain, fxembed.verify])
def test_a_pruner_trains_on_after_a_method_that_calls_eval(inspect):
    model = Model(lambda self, ids: self.eval().rows(ids), rows=nn.Embedding(1000, 64))
    inspect(fxembed.transform(model, prune={"rows": fxembed.Prune(rows=20)}), torch.arange(4))
    assert model.rows.pruner.training and model.rows.training


def test_a_pruned_model_is_verified_and_explained_without_being_counted():
    model = fxembed.transform(Recommender(), prune={"item": fxembed.Prune(rows=6, interval=1)})
    model(*batch()).sum().backward()
    state = {name: buffer.clone() for name, buffer in model.named_buffers()}
    assert fxembed.verify(model, *batch(1)).gradients == 7
    report = fxembed.explain(model, *batch(2))
    assert "item is pruned: 400 ids share 6 rows" in str(report) and "map_ids" in report._repr_html_()
    assert report.to_dict()["step"]["lookups"] == {"before": 4, "after": 1}
    torch.testing.assert_close(dict(model.named_buffers()), state, rtol=0, atol=0)


def spoil(monkeypatch, name, plain_too=False):
    """Make one of the passes that always run wrong, once it has a batched call to work on."""
    right, backend = getattr(fxembed.passes, name), sys.modules["fxembed.compiler.backend"]

    def wrong(gm):
        sharded = any(isinstance(t, TableWeight) for t in context_of(gm).tensors.values())
        if (sharded or plain_too) and gm.graph.find_nodes(op="call_module"):
            after_tanh(slightly_larger)(gm)
        return right(gm)

    wrong.__name__ = name
    monkeypatch.setattr(backend, "REQUIRED", [wrong if run is right else run for run in backend.REQUIRED])


def blamed(prune=None, plan=None, passes=(fuse_lookups,)):
    model = nn.Sequential(nn.EmbeddingBag(400, 4), nn.Tanh())
    with pytest.raises(fxembed.MismatchError) as error:
        fxembed.verify(
            fxembed.transform(model, prune=prune, plan=plan, passes=passes), torch.arange(6).view(2, 3)
        )
    return error.value.culprit


def test_a_pruned_model_blames_pruning_only_if_whole_tables_are_right(monkeypatch):
    prune = {"0": fxembed.Prune(rows=6)}
    assert blamed(prune, passes=[after_tanh(slightly_larger)]) == "wrong"
    spoil(monkeypatch, "prune")
    assert blamed(prune) == "prune"


@pytest.mark.parametrize("name", ["scoring", "penalties"])
def test_a_pass_that_always_runs_is_blamed_in_a_plain_model(monkeypatch, name):
    spoil(monkeypatch, name, True)
    assert blamed() == name


def blame_on_a_rank(rank):
    plan = fxembed.plan(nn.Sequential(nn.EmbeddingBag(400, 4)), sharding={"0": "row_wise"})
    for name in ("shard", "stage", "schedule"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            spoil(monkeypatch, name)
            assert blamed(plan=plan) == name


def test_each_pass_of_a_sharded_model_can_be_blamed():
    on_ranks(1, blame_on_a_rank, timeout=120)


def inspect_on_a_rank(rank):
    model, args = Ranker(), draw(rank)
    plan = fxembed.plan(model, 2, sharding=dict(zip(TABLES, KINDS)), example=args)
    predicted = fxembed.explain(model, *args, plan=plan).to_dict()["step"]
    wrapped = DistributedDataParallel(fxembed.transform(model, plan=plan))
    ranks = wrapped_weights(model)[0].store.group

    step = fxembed.explain(wrapped, *args).to_dict()["step"]
    assert fxembed.verify(wrapped, *args).gradients == len(list(model.parameters()))
    assert ranks.bytes_sent == 0 and all(p.grad is None for p in model.parameters())
    wrapped(*args).sum().backward()
    assert step["bytes_exchanged"]["after"] == ranks.bytes_sent > 0
    assert step["exchange_collectives"]["after"] == ranks.collectives == 5
    assert step["collectives"] == predicted["collectives"] and step["measured"] and not predicted["measured"]

    passes = [after_tanh(slightly_larger) if rank else DEFAULT[0], DEFAULT[3]]
    with pytest.raises(fxembed.MismatchError, match=r"(?s)first pass that causes it.*on rank \d, the"):
        fxembed.verify(fxembed.transform(model, passes=passes), *args)


def count_pruned_bytes(rank):
    kinds = ("replicated", "table_wise", "row_wise", "column_wise")
    tables = {f"{k}_{m.__name__}": m(500, 32) for k in kinds for m in (nn.Embedding, nn.EmbeddingBag)}
    model = Model(lambda self, ids: sum(table(ids).sum() for table in self.children()), **tables)
    ids, prune = torch.arange(30).view(6, 5) % 10 + rank, dict.fromkeys(tables, fxembed.Prune(rows=50))
    plan = fxembed.plan(model, sharding={f"{k}_*": k for k in kinds}, example=(ids,), prune=prune)
    step = fxembed.explain(fxembed.transform(model, plan=plan, prune=prune), ids).to_dict()["step"]
    assert step["bytes_exchanged"]["after"] == plan.to_dict()["ranks"][rank]["bytes_sent"]
    assert step["bytes_all_reduced"]["after"] == plan.to_dict()["ranks"][rank]["bytes_all_reduced"] == 0


def test_a_plan_predicts_the_bytes_of_pruned_tables():
    on_ranks(2, count_pruned_bytes, timeout=120)


def test_sharded_models_are_verified_and_their_bytes_counted():
    on_ranks(2, inspect_on_a_rank, timeout=120)


def test_an_output_may_hold_a_container_twice():
    def forward(self, ids):
        rows = self.a(ids), self.a(ids + 1)
        return {"rows": rows, "again": tuple(rows), "copy": rows[:], "p": (1, 2), "q": (1, 2)}

    assert fxembed.verify(fxembed.transform(Model(forward, a=nn.Embedding(9, 4))), torch.arange(3))
