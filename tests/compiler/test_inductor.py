"""Inductor for the dense layers, and each pass alone on other tracers' graphs."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed.compiler import inductor
from fxembed.compiler.backend import backend

from ..helpers import Model, Recommender, assert_close, assert_same, batch, lookups, operators
from ..optim.test_training import plain_loop

WAYS = {
    "backend": lambda model, **options: torch.compile(
        model, backend=backend, fullgraph=True, options=options
    ),
    "dynamic": lambda model, **options: torch.compile(model, backend=backend, dynamic=True, options=options),
    "compile=True": lambda model, **options: fxembed.transform(model, compile=True, **options),
    "compile after transform": lambda model, **options: torch.compile(fxembed.transform(model, **options)),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled_and_fused(counts):
    inductor = any(name.startswith("## Call CompiledFxGraph") for name in counts)
    return inductor and counts["fxembed::lookup"] == 1 and not counts["aten::embedding"]


@pytest.mark.filterwarnings("error:fxembed")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_lookups_and_updates_are_fused_and_the_rest_compiled(way, device):
    plain = Recommender(sparse=way == "dynamic").to(device)
    fused = WAYS[way](copy.deepcopy(plain), kernel="auto")
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (plain, fused)]
    for step in range(4):
        plain_loop(plain, optimizers[0], step)
        counts = operators(plain_loop, fused, optimizers[1], step)
    assert compiled_and_fused(counts) and counts["fxembed::update"] == 1
    assert_close(list(fused.parameters()), list(plain.parameters()))
    assert_close(fused(*batch(size=5, device=device)), plain(*batch(size=5, device=device)))
    for bad in (-1, 400) if device == "cpu" else ():
        ids, *rest = batch(size=5)
        ids[2, 1] = bad
        with pytest.raises(IndexError, match=f"Id {bad} is out of range for table '.*item"):
            fused(ids, *rest)


def test_the_backend_takes_a_kernel_a_mode_and_inductors_options(monkeypatch):
    seen = []
    monkeypatch.setattr(
        fxembed.compiler.inductor, "run_inductor", lambda gm, inputs, settings: seen.append(settings) or gm
    )
    model = torch.compile(
        Recommender(), backend=backend, options={"kernel": "reference", "max_autotune": True}
    )
    model(*batch())
    assert fxembed.explain(model).to_dict()["tables"]["user"]["kernel"] == "reference"
    torch.compile(Recommender(), backend=backend, mode="reduce-overhead")(*batch())
    assert seen == [{"max_autotune": True}, {"triton.cudagraphs": True}]
    with pytest.raises(RuntimeError, match="kernal"):
        torch.compile(Recommender(), backend=backend, options={"kernal": "cpu"})(*batch())


def test_the_backend_is_found_by_name_with_no_import():
    code = """
import torch
model = torch.compile(torch.nn.EmbeddingBag(9, 2), backend="fxembed")
model(torch.tensor([[1, 2]])).sum().backward()
print(type(model.weight.grad).__module__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).startswith("fxembed")


def test_when_inductor_fails_the_dense_layers_run_eagerly(monkeypatch):
    monkeypatch.setattr(fxembed.compiler.inductor, "run_inductor", lambda *_: 1 / 0)
    fused = fxembed.transform(copy.deepcopy(plain := Recommender()), compile=True)
    with pytest.warns(UserWarning, match="Inductor failed"):
        assert_same(plain, fused, *batch())
    assert "division by zero" in str(fxembed.explain(fused))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_compiled_optimizer_step(kind):
    models = [plain := Recommender(), fxembed.transform(copy.deepcopy(plain))]
    for model in models:
        model(*batch()).sum().backward()
        torch.compile(kind(model.parameters(), eps=1e-4).step, backend="eager")()
    assert_close(*(model.state_dict() for model in models))


def under_no_grad(self, ids):
    with torch.no_grad():
        target = self.a(ids).sin()
    return self.top(target * self.b(ids))


def with_effects(self, ids):
    first = self.norm(self.a(ids).relu_())
    return self.top(self.norm(self.top(first) + self.b(first.argmax(1))))


def reshaped(self, ids):
    return self.top(self.a(ids).unsqueeze_(1) + self.b(ids))


def checkpointed(self, ids):
    rows = checkpoint(lambda ids: self.a(ids).sin(), ids, use_reentrant=False)
    return checkpoint(self.top, rows + self.b(ids), use_reentrant=False)


@pytest.mark.filterwarnings("error:fxembed")
@pytest.mark.parametrize(
    "forward", [under_no_grad, with_effects, reshaped, checkpointed], ids=lambda f: f.__name__
)
def test_the_stages_keep_modes_and_side_effects_in_order(forward):
    plain = Model(
        forward, a=nn.Embedding(9, 4), b=nn.Embedding(9, 4), top=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)
    )
    fused = fxembed.transform(copy.deepcopy(plain), compile=True)
    assert_same(plain, fused, torch.arange(6))
    assert any("CompiledFxGraph" in name for name in operators(fused, torch.arange(6)))


class Repeating(Recommender):
    def forward(self, ids, tags, offsets):
        extra = F.embedding(ids, self.user.weight).sum(1) + self.user(ids[:, 1]) * self.user(ids[:, 1])
        return self.top(
            torch.cat([self.item(ids[:, 1]), self.item(ids[:, 2]), self.tags(tags, offsets), extra], 1)
        )


def exported(model):
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    return torch.export.export(model, batch(), dynamic_shapes=sizes).module()


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, exported])
@pytest.mark.parametrize("run", fxembed.passes.DEFAULT, ids=lambda run: run.__name__)
def test_each_pass_alone(trace, run):
    plain = Repeating()
    gm = run(trace(copy.deepcopy(plain)))
    assert isinstance(gm, torch.fx.GraphModule)
    assert_same(plain, gm, *batch(1, size=5))
    expected = {"fuse_lookups": (1, 0), "deduplicate": (0, 5)}.get(run.__name__, (0, 6))
    assert lookups(gm, *batch()) == expected


def test_all_passes_on_an_exported_programs_own_graph():
    program = torch.export.export(plain := Repeating(), batch())
    gm = program.graph_module
    for run in fxembed.passes.DEFAULT:
        gm = run(gm)
    assert_close(gm(*plain.parameters(), *batch())[0], plain(*batch()))
    assert lookups(gm, *plain.parameters(), *batch()) == (1, 0)
    assert len(gm.batched_lookup_0.outputs) == 3
    with pytest.raises(ValueError, match="no longer have the shapes"):
        gm(*plain.parameters(), *batch(size=3))


def test_a_traced_graph_keeps_writes_in_order_and_leaves_uncovered_tables():
    def forward(self, ids):
        first = self.a(ids).detach()
        ids.add_(1)
        return first + self.a(ids) + self.capped(ids) + self.a(ids).mul_(2)

    class Traced(Model):
        def forward(self, ids):
            return forward(self, ids)

    plain = Traced(None, a=nn.Embedding(9, 4), capped=nn.Embedding(9, 4, max_norm=0.5))
    gm = torch.fx.symbolic_trace(copy.deepcopy(plain))
    for run in fxembed.passes.DEFAULT:
        gm = run(gm)
    assert_same(plain, gm, torch.arange(5))
    assert lookups(gm, torch.arange(5))[1] == 1


def test_a_mode_reaches_the_dense_stage(monkeypatch):
    seen, run = [], inductor.run_inductor
    monkeypatch.setattr(inductor, "run_inductor", lambda *args: seen.append(args[2]) or run(*args))
    plain = Recommender()
    assert_same(
        plain, fxembed.transform(copy.deepcopy(plain), compile=True, mode="reduce-overhead"), *batch()
    )
    assert seen == [{"triton.cudagraphs": True}]
    with pytest.raises(ValueError, match="needs compile=True"):
        fxembed.transform(Recommender(), mode="reduce-overhead")
    with pytest.raises(RuntimeError, match="Unrecognized mode=fast"):
        fxembed.transform(Recommender(), compile=True, mode="fast")
