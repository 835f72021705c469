"""Rules that move every row give torch's results at the cost of the batch, and no one sees a row behind."""

import copy
import gc
import io
import pickle
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fxembed
from fxembed.compiler.capture import captured_methods
from fxembed.kernels import lagging as specification
from fxembed.kernels.cpu import Cpu
from fxembed.optim import idle_steps, lagging
from fxembed.torch_internals.traps import raw_tensor

from ..helpers import Model, assert_close, tables, twins

ROWS = 300
ADAM = partial(optim.Adam, lr=0.01)


@pytest.fixture(autouse=True)
def _small_tables_lag(monkeypatch):
    monkeypatch.setattr(lagging, "SMALLEST", 0)


def forward(self, ids):
    return self.item(ids[:, 0]) * self.tags(ids[:, 1:]).sum(1, keepdim=True)


def build(function=forward):
    return Model(function, item=nn.Embedding(ROWS, 20, padding_idx=1), tags=nn.EmbeddingBag(ROWS, 3))


def draw(seed):
    return (ROWS ** torch.rand(4, 3, generator=torch.Generator().manual_seed(seed))).long() - 1


def step(model, optimizer, seed):
    optimizer.zero_grad()
    model(draw(seed)).sin().sum().backward()
    optimizer.step()


def lags(model):
    return [table["lags"] for table in tables(model).values()]


class Pair:
    """A model and its transformed twin, whose item table is behind."""

    def __init__(self, make=ADAM, plain=None, **options):
        self.models = self.plain, self.fused = twins(plain or build(), **options)
        self.optimizers, self.steps = [make(model.parameters()) for model in self.models], 0

    def train(self, steps=5, between=lambda model, optimizer, number: None):
        for number in range(self.steps, self.steps + steps):
            for model, optimizer in zip(self.models, self.optimizers):
                step(model, optimizer, number)
                between(model, optimizer, number)
        self.steps += steps
        return self

    def is_behind(self):
        return not torch.allclose(raw_tensor(self.fused.item.weight), self.plain.item.weight, atol=1e-4)

    def check(self):
        assert_close(
            *([m.state_dict(), o.state_dict()["state"]] for m, o in zip(self.models, self.optimizers))
        )


OPTIMIZERS = {
    "Adam": ADAM,
    "AdamW": partial(optim.AdamW, lr=0.01, weight_decay=0.3, fused=True),
    "AMSGrad": partial(optim.AdamW, lr=0.01, amsgrad=True, maximize=True, eps=0.01),
    "quick second moment": partial(optim.Adam, lr=0.01, betas=(0.9, 0.95), eps=1e-3),
    "no first moment": partial(optim.AdamW, lr=0.01, betas=(0.0, 0.99), weight_decay=1),
    "decay": partial(optim.SGD, lr=0.05, weight_decay=0.1),
    "momentum": partial(optim.SGD, lr=0.02, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "Nesterov": partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True, weight_decay=0.1),
    "RMSprop": partial(optim.RMSprop, lr=0.003, alpha=0.9, eps=1e-3, centered=True),
    "RMSprop with momentum": partial(optim.RMSprop, lr=0.001, momentum=0.7, eps=1e-3, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_trains_as_torch_with_no_pass_over_the_table(name, monkeypatch):
    sweep, whole = Cpu.sweep, []
    monkeypatch.setattr(Cpu, "sweep", lambda *a, all_rows=True: whole.append(all_rows) or sweep(*a, all_rows))
    pair = Pair(OPTIMIZERS[name]).train(70)
    assert lags(pair.fused) == [True, True] and not any(whole) and (name == "RMSprop" or pair.is_behind())
    assert "item and 1 more: rows that a batch lacks catch up later." in str(fxembed.explain(pair.fused))
    assert len(captured_methods(pair.fused)[0].log.histories) == 1  # the same graph serves
    pair.check()


@pytest.mark.parametrize("name", ["AdamW", "AMSGrad", "momentum", "RMSprop with momentum"])
def test_the_specification(name, monkeypatch):
    monkeypatch.setattr(Cpu, "catch_up", staticmethod(specification.catch_up))
    Pair(OPTIMIZERS[name]).train(20).check()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95), (0.99, 0.999), (0.5, 0.9)])
def test_it_is_as_close_to_float64_as_torch_is(betas):
    scale, results = 10.0 ** -torch.arange(12.0), []
    table = nn.Sequential(nn.Embedding.from_pretrained(torch.randn(2000, 12) / 100, freeze=False))
    for model in (copy.deepcopy(table).double(), table, fxembed.transform(copy.deepcopy(table))):
        optimizer = optim.AdamW(model.parameters(), betas=betas)
        schedule, generator = lr_scheduler.CosineAnnealingLR(optimizer, 400), torch.Generator().manual_seed(0)
        for _ in range(400):
            optimizer.zero_grad()
            ids = (2000 ** torch.rand(24, generator=generator)).long() - 1
            (model(ids) * scale * torch.randn(24, 12, generator=generator)).sum().backward()
            optimizer.step()
            schedule.step()
        results.append(model[0].weight.detach().double())
    size = results[0].abs().clamp(min=0.1)
    torchs, ours = (((result - results[0]) / size).abs().max() for result in results[1:])
    assert ours <= torchs


def test_any_setting_may_change():
    def change(model, optimizer, number):
        (group,) = optimizer.param_groups
        group.update(lr=0.01 * (number % 7), betas=(0.95 - number / 500, 0.999), weight_decay=number % 3 / 10)
        group["eps"] = 1e-2 if 20 < number < 30 else 1e-8
        group["decoupled_weight_decay"] = number != 40

    pair = Pair(optim.AdamW).train(60, change)
    assert all(lags(pair.fused))
    pair.check()


def test_skipped_steps_frozen_tables_and_kept_gradients():
    def vary(model, optimizer, number):
        model.tags.requires_grad_(not 4 < number < 9)
        if number % 5 == 0:
            optimizer.step()  # on the same gradients
        if number % 7 == 0:
            model.tags.weight.grad = None
            optimizer.zero_grad(set_to_none=False)
            optimizer.step()

    pair = Pair(optim.AdamW).train(25, vary)
    assert lags(pair.fused) == [True, True]
    pair.check()


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(idle_steps, "MOST_STEPS", 6)
    pair = Pair().train(25)
    assert 0 < lagging._lag_of(pair.fused.item.weight).history.now <= 6
    pair.check()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(w):
    (other := torch.zeros(w.shape)).data = w
    return other


def in_a_list(w):
    (other := torch.zeros(2, *w.shape))[0] = w
    return other


def within_a_mode(read):
    def run(w):
        class Reading(TorchDispatchMode):
            def __torch_dispatch__(self, *_):
                return read(w)

        with torch.no_grad(), Reading():
            return torch.ones(1)

    return run


def under_a_mode(w):
    with FlopCounterMode(display=False):
        return torch.ones(20) @ w.T


def traced(w):
    fxembed.tables.watch.stop([w])  # or the two traces would name different source lines
    return torch.jit.trace(lambda x: x * 2, w)(w)


READS = {
    "under a mode": under_a_mode,
    "beside a subclass": lambda w: (w * TwoTensor(torch.ones(20), torch.ones(20))).a,
    "jagged": lambda w: F.embedding(
        torch.nested.nested_tensor([torch.arange(99)], layout=torch.jagged), w
    ).values(),
    "functionalize": torch.func.functionalize(torch.sin),
    "new": lambda w: w.new(1).fill_(1) * raw_tensor(w),
    "trace": traced,
    "sum within a mode": within_a_mode(torch.sum),
    "product within a mode": within_a_mode(lambda w: w.T @ w.mul(2)),
    "clone within a mode": within_a_mode(torch.clone),
    "rows within a mode": within_a_mode(lambda w: w[torch.arange(9)] + w[7]),
    "data": lambda w: w.data,
    "index": lambda w: w[torch.arange(ROWS)],
    "T": lambda w: w.T,
    "arithmetic": lambda w: 2 - w * 3 % 100,
    "linear": lambda w: F.linear(torch.ones(20), w),
    "embedding": lambda w: F.embedding(torch.arange(ROWS), w),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": saved,
    "repr": lambda w: torch.tensor(repr(w).startswith(("Parameter containing", "tensor"))) * raw_tensor(w),
    "foreach": lambda w: torch._foreach_lerp([torch.zeros(w.shape)], [w], 0.5)[0],
    "copy_": lambda w: torch.zeros(w.shape).copy_(w),
    "setitem": in_a_list,
    "data_ptr": lambda w: bool(w.data_ptr()) * raw_tensor(w),
    "storage": lambda w: torch.empty(0).set_(w.untyped_storage()),
    "cat": lambda w: torch.cat([w]),
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float64),
    "tensor": torch.tensor,
    "Tensor": torch.Tensor,
    "Parameter": nn.Parameter,
    "its class": lambda w: type(w)(w.data),
    "set data": assigned,
    "unbound data": torch.Tensor.data.__get__,
    "make_subclass": lambda w: torch.Tensor._make_subclass(nn.Parameter, w),
    "as_subclass": lambda w: w.as_subclass(nn.Parameter),
    "to_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "numpy": lambda w: torch.tensor(np.array(w.requires_grad_(False))),
    "from_dlpack": lambda w: torch.from_dlpack(w.requires_grad_(False)),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "vmap": torch.vmap(torch.sin),
    "share_memory_": lambda w: w.share_memory_(),
    "swap": lambda w: torch.utils.swap_tensors(other := nn.Parameter(torch.ones(1)), w) or other,
    "inference_mode": torch.inference_mode()(torch.clone),
    "script": lambda w: torch.jit.CompilationUnit("def f(x):\n  return x + 1\n").f(w),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("is_watched", [True, False])
def test_every_read_of_a_weight_or_its_state_is_current(is_watched):
    for name, read in READS.items():
        for of_state in (False, True):
            with torch.compiler.set_stance("force_eager"), pytest.MonkeyPatch.context() as patch:
                patch.setattr("fxembed.compiler.capture.CapturedMethod._fell_back", lambda *_: None)
                pair = Pair().train(4)
            assert pair.is_behind()
            if is_watched:
                fxembed.tables.watch.start([pair.fused.item.weight])
            weights = [model.item.weight for model in pair.models]
            given = [o.state[w]["exp_avg"] for o, w in zip(pair.optimizers, weights)] if of_state else weights
            expected, actual = map(read, given)
            torch.testing.assert_close(
                actual, expected, rtol=1e-4, atol=1e-5, msg=lambda m, n=name: f"{n}: {m}"
            )
            assert is_watched or type(actual) is type(expected) or (name, of_state) == ("Parameter", True), (
                name
            )


def test_a_trace_has_tables_catch_up_that_the_collector_has_frozen():
    pair = Pair().train(4)
    assert pair.is_behind()
    gc.freeze()
    try:
        torch.jit.trace(torch.sin, torch.ones(1))
    finally:
        gc.unfreeze()
    assert not pair.is_behind()


def ema(model, optimizer):
    (averaged := optim.swa_utils.AveragedModel(model)).update_parameters(model)
    return averaged.module.state_dict()


USES = {
    "state_dict": lambda model, optimizer: saved([model.state_dict(), optimizer.state_dict()["state"]]),
    "pickles": lambda *both: saved(both)[0].state_dict(),
    "EMA": ema,
    "export": lambda model, _: torch.export.export(model, (draw(0),)).module()(draw(99)),
    "trace": lambda model, _: torch.jit.trace(model.item, draw(0))(torch.arange(ROWS)),
    "compile": lambda model, _: torch.compile(lambda: model.item.weight.sin(), backend="aot_eager")(),
    "restore": lambda model, _: type(fxembed.restore(model).item.weight) is nn.Parameter,
    "a write": lambda model, _: model.item.weight.data.mul_(0.5).clone(),
    "new data": lambda model, _: setattr(model.item.weight, "data", torch.ones(ROWS, 20)),
    "a cast": lambda model, _: model.double().float().item.weight.clone(),
    "a load": lambda model, optimizer: optimizer.load_state_dict(saved(optimizer.state_dict())),
    "no state": lambda model, optimizer: optimizer.state.clear(),
    "other state": lambda m, o: o.state[m.item.weight].update(exp_avg=torch.ones(ROWS, 20) / 1e9),
    "another optimizer": lambda model, _: step(model, optim.Adagrad(model.parameters(), eps=0.1), 77),
    "another Adam": lambda model, _: step(model, optim.Adam(model.parameters(), eps=0.1), 77),
    "one of torch's own": lambda model, _: step(model, optim.Adamax(model.parameters(), eps=0.1), 77),
    "verify": lambda model, optimizer: bool(fxembed.verify(model, draw(50), optimizer=optimizer)) or True,
    "create_graph": lambda m, _: torch.autograd.grad(m(draw(9)).sum(), m.item.weight, create_graph=True),
}


@pytest.mark.parametrize("name", USES)
def test_uses_of_the_model_and_the_optimizer(name):
    pair = Pair().train()
    assert pair.is_behind()
    assert_close(*map(USES[name], pair.models, pair.optimizers))
    pair.train(7)
    assert name in ("restore", "compile", "export", "trace") or lags(pair.fused)[0]
    pair.check()


def test_code_that_was_compiled_elsewhere_keeps_it_from_lagging():
    pair = Pair()
    pair.fused(draw(0))
    read = torch.compile(lambda: pair.fused.item.weight * 2, backend="aot_eager")
    read()
    assert_close(pair.train() and read(), pair.plain.item.weight * 2)
    assert [table["lag_reason"] for table in tables(pair.fused).values()] == [
        "code under another torch.compile reads it",
        None,
    ]


def test_under_inductor_only_a_table_that_the_dense_stage_reads_catches_up():
    def forward_and_norm(self, ids):
        return forward(self, ids) * self.tags.weight.detach().mean()

    pair = Pair(plain=build(forward_and_norm), compile=True).train(6)
    assert pair.is_behind() and "used as a whole" in tables(pair.fused)["tags"]["lag_reason"]
    pair.check()


def test_under_the_backend():
    pair = Pair(plain=build())
    pair.models = pair.plain, torch.compile(fxembed.restore(pair.fused), backend="fxembed")
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert pair.train(6).is_behind()
    assert_close(pair.fused.state_dict(), pair.plain.state_dict())


def test_graph_breaks_and_lookups_in_the_loop_go_on_lagging():
    def broken(self, ids):
        rows = self.item(ids[:, 0])
        return rows * self.tags(ids[:, 1:] if rows.sum() > -1e9 else ids).sum(1, keepdim=True)

    def look_up(model, optimizer, number):
        optimizer.zero_grad()
        loss = model(draw(number)).sum() + model.item.weight[draw(number + 50)].sin().sum()
        (loss + F.embedding(draw(number + 90), model.tags.weight).sum()).backward()
        optimizer.step()
        with torch.no_grad():
            model.item(draw(number))

    pair = Pair(partial(ADAM, eps=1e-3), build(broken)).train(8, look_up)
    assert lagging._lag_of(pair.fused.item.weight).history.now == 16
    pair.check()


def test_threads_that_evaluate():
    pair, ids, results = Pair(optim.AdamW), torch.arange(ROWS).view(-1, 3), []

    def evaluate():
        with torch.no_grad():
            results.append(pair.fused(ids))

    pair.fused(draw(0))
    evaluate()  # which compiles
    results.clear()
    expected = pair.train(30).plain(ids)
    threads = [threading.Thread(target=evaluate) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_close(results, [expected] * 4)
    assert lagging._lag_of(pair.fused.item.weight)


def regularised(self, ids):
    return forward(self, ids) + 0.01 * self.item.weight.square().sum()


@pytest.mark.parametrize(
    ("reason", "options", "prepare"),
    [
        ("state_dict or a NumPy array", {}, lambda model: model.state_dict()),
        ("state_dict or a NumPy array", {}, lambda model: model.item.weight.detach().numpy()),
        ("state_dict or a NumPy array", {}, lambda model: model.item.weight.untyped_storage()),
        ("state_dict or a NumPy array", {}, lambda model: model.share_memory()),
        (
            "state_dict or a NumPy array",
            {},
            lambda model: setattr(model.item.weight, "data", torch.from_numpy(np.ones((ROWS, 20), "f"))),
        ),
        ("weight_decay", {"make": partial(ADAM, weight_decay=0.1)}, id),
        ("usual range", {"make": partial(optim.Adagrad, eps=0, initial_accumulator_value=1)}, id),
        ("regulariser", {"plain": build(regularised)}, id),
    ],
)
def test_the_single_pass_and_its_reason(reason, options, prepare):
    pair = Pair(**options)
    _kept = list(map(prepare, pair.models))
    assert not pair.train().is_behind() and reason in tables(pair.fused)["item"]["lag_reason"]
    assert "each step passes over all rows, since" in str(fxembed.explain(pair.fused))
    pair.check()


def test_small_and_16_bit_tables_and_large_batches(monkeypatch):
    def reason(model, ids):
        model(ids).sum().backward()
        ADAM(model.parameters()).step()
        return tables(model)[""]["lag_reason"]

    monkeypatch.undo()
    few, many = torch.arange(5), torch.arange(9000)
    assert reason(fxembed.transform(nn.Embedding(2**14, 16)), few) is None
    assert "small" in reason(fxembed.transform(nn.Embedding(2**13, 16)), few)
    assert "16-bit" in reason(fxembed.transform(nn.Embedding(2**14, 16).bfloat16()), few)
    assert "many of its rows" in reason(fxembed.transform(nn.Embedding(2**14, 16)), many)


def test_it_lags_again_once_the_reads_stop():
    pair = Pair().train(20, lambda model, *_: model.item.weight.data.numpy().sum())
    assert "used as a whole" in tables(pair.fused)["item"]["lag_reason"] and lags(pair.fused)[1]
    assert pair.train(20).is_behind()
    pair.check()


def test_a_checkpoint_resumes_without_fxembed(tmp_path):
    pair = Pair().train(9)
    fxembed.save(tmp_path, pair.fused, pair.optimizers[1])
    pair.train(5)
    fxembed.load(tmp_path, pair.plain, pair.optimizers[0])
    fxembed.load(tmp_path, pair.fused, pair.optimizers[1])
    assert pair.train(5).is_behind()
    pair.check()


def test_a_weight_and_its_state_can_be_used_with_the_gradient():
    def perturb(model, optimizer, number):
        if number % 5 == 4:
            with torch.no_grad():
                weight = model.item.weight
                weight.add_(
                    optimizer.state[weight]["exp_avg"] * weight.grad + weight * weight.grad, alpha=0.05
                )

    Pair().train(12, perturb).check()


@pytest.mark.parametrize("export", [np.from_dlpack, lambda t: torch.from_dlpack(torch.to_dlpack(t))])
def test_a_dlpack_view_stays_current(export):
    pair = Pair().train()
    views = [export(o.state[m.item.weight]["exp_avg"]) for m, o in zip(pair.models, pair.optimizers)]
    pair.train(9)
    assert_close(*views)


def test_a_traced_model_is_saved_as_it_is_now():
    pair = Pair().train()
    script = torch.jit.trace(pair.fused, draw(0))
    assert pair.train(9).is_behind()
    torch.jit.save(script, file := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(file.getvalue())).state_dict(), pair.plain.state_dict())


def test_a_decay_that_outruns_the_moment():
    Pair(partial(optim.AdamW, lr=0.1, betas=(0.99, 0.999), weight_decay=4)).train(220).check()


def test_it_goes_on_after_a_read_of_the_weight_alone_and_under_a_hook():
    pair = Pair(plain=build(lambda self, ids: self.item(ids[:, 0]).sum() + self.tags(ids).sum()))
    pair.fused.item.weight.register_post_accumulate_grad_hook(lambda _: None)
    pair.train().fused.item.weight.sum()
    assert all(all(lags(pair.train(1).fused)) for _ in range(5))
    pair.check()


def test_the_state_goes_with_its_optimizer():
    pair = Pair().train()
    state = weakref.ref(
        raw_tensor(pair.optimizers[1].state[pair.fused.item.weight]["exp_avg"]).untyped_storage()
    )
    pair.optimizers = []
    gc.collect()
    assert_close(pair.fused(draw(0)), pair.plain(draw(0)))
    assert state() is None
