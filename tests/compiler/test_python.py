"""The model's Python keeps its meaning, though Dynamo traces it."""

import contextlib
import copy
import functools
import json
import math
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fxembed

from ..helpers import Model, assert_close, assert_same, gradients, lookups, twins

pytestmark = pytest.mark.filterwarnings("ignore:fxembed. part of")
IDS, BAD = torch.tensor([1, 2]), torch.tensor([1, 99])


def pair(function, **parts):
    return twins(Model(function, a=nn.Embedding(9, 2), b=nn.Embedding(9, 2), **parts))


def look(self, ids):
    return self.a(ids) + self.b(ids)


def caught(self, ids):
    try:
        with torch.enable_grad():
            return look(self, ids)
    except (KeyError, IndexError):
        return self.a(ids * 0)


def caught_by_a_later_clause(self, ids):
    try:
        rows = self.a(ids)
    except KeyError:
        raise
    except:  # noqa: E722
        rows = self.b(ids * 0)
    return rows


def suppressed(self, ids):
    rows = self.a(ids * 0)
    with contextlib.suppress(IndexError):
        rows = self.a(ids)
    return rows


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except IndexError:
        pass


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is IndexError


def forgiven(manager):
    def function(self, ids):
        rows = self.a(ids * 0)
        with manager():
            rows = self.a(ids)
        return rows

    return function


@pytest.mark.parametrize(
    "function", [caught, caught_by_a_later_clause, suppressed, *map(forgiven, (forgiving, Forgiving))]
)
def test_an_error_reaches_the_models_own_handler(function):
    models = pair(function)
    for ids in (IDS, BAD, IDS, BAD):
        assert_same(*models, ids)


def test_a_handler_for_other_errors_or_that_raises_again_breaks_no_graph():
    def function(self, ids):
        try:
            return look(self, ids)
        except (AttributeError, KeyError):
            return None
        except IndexError as error:
            if self.training:
                raise error from RuntimeError("in training")
            raise
        finally:
            self.calls = 1

    assert lookups(pair(function)[1], IDS) == (1, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_an_error_leaves_no_mode_on(mode):
    def function(self, ids):
        with mode():
            return look(self, ids)

    model = pair(function)[1]
    model(IDS)
    with pytest.raises(IndexError):
        model(BAD)
    assert torch.is_grad_enabled() and not (
        torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
    )


def test_a_failed_assert_is_an_assertion_error():
    def function(self, ids):
        assert ids.max() < 2, "too large"
        return look(self, ids)

    model = pair(function)[1]
    assert lookups(model, IDS - 1) == (1, 0)
    with pytest.raises(AssertionError, match="too large"):
        model(IDS)


DRAWS = {
    "sample": lambda self: random.sample(range(9), 2),
    "choices": lambda self: random.choices(range(9), k=2),
    "choice": lambda self: [random.choice([1, 2, 3, 4])],
    "randint": lambda self: [random.randint(0, 8)],
    "shuffle": lambda self: (random.shuffle(order := list(range(9))), order)[1],
    "gauss": lambda self: [int(random.gauss(0, 9)) % 9],
    "own": lambda self: [self.generator.randrange(9)],
    "own sample": lambda self: self.generator.sample(range(9), 2),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_python_draws_the_same_numbers(draw):
    results = []
    for model in pair(lambda self: look(self, torch.tensor(draw(self))), generator=random.Random(1)):
        random.seed(0)
        results.append([model() for _ in range(4)])
    assert_close(results[1], results[0])


def test_numpy_does_its_own_arithmetic():
    def function(self, ids):
        rows, ties = look(self, ids) / np.sqrt(2), np.argsort(self.keys)
        self.log = {"mean": np.mean(self.keys), "ties": ties.tolist(), "most": int(self.keys.argmax())}
        return rows

    models = pair(function, keys=np.arange(100) % 3)
    assert_same(*models, IDS)
    assert json.dumps(models[1].log) == json.dumps(models[0].log)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, owner):
        ctx.owner = owner
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.owner.scale, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, scale):
        ctx.scale = scale
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.neg(gradient) * ctx.scale, None


def hooked(self, ids):
    (rows := look(self, ids)).register_hook(lambda gradient: gradient * self.scale)
    return rows


@pytest.mark.parametrize("function", [hooked, lambda self, ids: Scaled.apply(look(self, ids), self)])
def test_backward_reads_attributes_as_they_are_by_then(function):
    for model in (models := pair(function, scale=1.0)):
        output, model.scale = model(IDS), 5.0
        output.sum().backward()
    assert_close(*map(gradients, models))


def test_a_function_that_reads_only_its_arguments_breaks_no_graph():
    models = pair(lambda self, ids: Reversed.apply(self.a(ids), 2.0) + self.b(ids))
    assert_same(*models, IDS)
    assert lookups(models[1], IDS) == (1, 0)


def helper(rows):
    return rows


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("what", ["forward", "loss", "method", "submodule", "object", "function"])
def test_code_that_is_patched_or_reloaded_runs(what, in_place, monkeypatch):
    class Part(nn.Module):
        def forward(self, ids):
            return ids

    class Plain:
        def run(self, ids):
            return ids

    class Whole(Model):
        def forward(self, ids):
            return helper(self.method(self.part(self.plain.run(look(self, ids)))).view(2, -1))

        def method(self, ids):
            return ids

        def loss(self, ids):
            return self.forward(ids) + self.a(ids)

    models = twins(Whole(None, a=nn.Embedding(9, 2), b=nn.Embedding(9, 2), part=Part(), plain=Plain()))
    before = [models[1].loss(IDS) for _ in range(3)][-1], models[1](IDS)
    owner, name = {
        "submodule": (Part, "forward"),
        "object": (Plain, "run"),
        "function": (sys.modules[__name__], "helper"),
    }.get(what, (Whole, what))
    new = (lambda rows: rows * 2) if what == "function" else lambda self, ids: ids.view(2, -1) * 2
    monkeypatch.setattr(*(getattr(owner, name), "__code__", new.__code__) if in_place else (owner, name, new))
    assert_close(*[(model.loss(IDS), model(IDS)) for model in models])
    assert not torch.equal(models[1].loss(IDS), before[0])


def test_a_copy_of_a_model_that_accelerate_has_wrapped_runs_itself():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        model = accelerator.prepare(pair(look)[1])
        twin = copy.deepcopy(model)
        for parameter in twin.parameters():
            nn.init.zeros_(parameter)
        assert model(IDS).any() and not twin(IDS).any()
        assert lookups(twin, IDS) == lookups(model, IDS) == (1, 0)
        bare = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert lookups(bare, IDS) == (1, 0)
        assert_close(pickle.loads(pickle.dumps(bare))(IDS), bare(IDS))
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def count(self):
    self.steps += 1
    return 2 if self.steps % 10 == 0 else min(self.steps / 50, 1.0)


def count_in_a_dict(self):
    self.totals["calls"] += 1
    return 1


def keep_a_history(self):
    self.history.append(1)
    return len(self.history)


def anneal(self):
    self.steps += 1
    return math.exp(-self.steps / 10)


@pytest.mark.parametrize(
    ("change", "most"), [(count, 5), (count_in_a_dict, 4), (keep_a_history, 20), (anneal, 32)]
)
def test_values_that_keep_changing_need_few_graphs(change, most):
    plain, model = pair(lambda self: look(self, IDS) * change(self), steps=0, totals={"calls": 0}, history=[])
    for _ in range(70):
        assert_close(model(), plain())
    assert (model.steps, model.totals, model.history) == (plain.steps, plain.totals, plain.history)
    assert len(model.forward.log.histories) <= most and lookups(model) == (1, 0)


def test_padded_features_whose_lengths_may_be_one_need_few_graphs():
    def function(self, features):
        means = [(t(x) * (x > 0)[..., None]).sum(1) / x.shape[1] for t, x in zip(self.all, features)]
        return torch.stack(means, 1) * features[0].squeeze(1).dim()

    models = twins(Model(function, all=nn.ModuleList(nn.Embedding(9, 2) for _ in range(8))))
    draw = random.Random(0).choices
    for size in [4, 4, 4, 1] * 25:
        features = [torch.randint(9, (size, length)) for length in draw(range(1, 6), k=8)]
        assert_close(models[1](features), models[0](features))
    assert len(models[1].forward.log.histories) <= 10 and lookups(models[1], features) == (1, 0)
    assert fxembed.explain(models[1]).to_dict()["tables"]["all.0"]["fused"]


def test_sizes_of_zero_and_one_keep_their_meaning_after_many_graphs(monkeypatch, recwarn):
    def function(self, ids, mask):
        rows = look(self, ids) * mask[..., None]
        return rows.sum(1) / max(ids.size(1), 1) + (rows.mean(1) if ids.size(1) > 0 else 0)

    monkeypatch.setattr(fxembed.torch_internals.dynamo, "_FEW_GRAPHS", 1)
    plain, model = pair(function)
    for size, masks, length in [
        (4, 4, 5),
        (3, 3, 7),
        (3, 3, 1),
        (3, 3, 0),
        (5, 1, 2),
        (1, 1, 3),
        (0, 0, 2),
        (2, 2, 4),
    ]:
        given = torch.randint(9, (size, length)), torch.rand(masks, length)
        assert_close(model(*given), plain(*given))
    assert not [warning for warning in recwarn if "fxembed" in str(warning.message)]


def test_a_few_names_and_a_method_that_is_made_anew_stay_in_graphs():
    class Partial(Model):
        def run(self, scales, task):
            return look(self, IDS) * scales[task] / np.sqrt(2).item()

        forward = functools.partialmethod(run, dict(zip("abcdefgh", range(8))))

    plain, model = twins(Partial(None, a=nn.Embedding(9, 2), b=nn.Embedding(9, 2)))
    for task in "abcdefgh" * 3:
        assert_close(model(task), plain(task))
    assert len(model.forward.log.histories) == 8 and lookups(model, "h") == (1, 0)


def test_a_cached_function_is_not_run_again():
    noise = functools.cache(lambda: torch.rand(2))
    model = pair(lambda self: look(self, IDS) + noise())[1]
    assert torch.equal(model(), model())


def test_a_wrapper_of_the_method_can_be_copied():
    model = pair(look)[1]
    model(IDS)
    model.inner = model.forward
    model.forward = functools.update_wrapper(
        functools.partial(lambda m, ids: m.inner(ids), model), model.inner
    )
    assert_close(copy.deepcopy(model)(IDS), model(IDS))


def test_a_count_in_a_buffer_needs_no_second_graph():
    model = pair(lambda self: self.norm(look(self, IDS)), norm=nn.BatchNorm1d(2))[1]
    model(), model()
    assert len(model.forward.log.histories) == 1


def test_a_handler_that_raises_another_error_does_so():
    def function(self, ids):
        try:
            return look(self, ids)
        except IndexError as error:
            raise ValueError("unknown item") from error

    with pytest.raises(ValueError, match="unknown item"):
        pair(function)[1](BAD)
