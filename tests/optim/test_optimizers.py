"""fxembed.optim against its formulas, written out row by row."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fxembed
from fxembed.optim import LazyAdam, PartialRowWiseAdam, RowWiseAdagrad

from ..helpers import Model, Recommender, assert_close, batch, loss_of, tables, twins


def row_wise_adagrad(
    w, g, state, t, lr, eps, weight_decay=0, decoupled_weight_decay=False, initial_accumulator_value=0
):
    h = g if decoupled_weight_decay else g + weight_decay * w
    state["s"] = state.get("s", initial_accumulator_value) + (h * h).mean()
    k = lr / (state["s"].sqrt() + eps)
    return (1 - (lr if decoupled_weight_decay else k) * weight_decay) * w - k * g


def lazy_adam(w, g, state, t, lr, eps, betas=(0.9, 0.999), weight_decay=0, reduce=lambda square: square):
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * reduce(g * g)
    m, v = state["m"] / (1 - betas[0] ** t), state["v"] / (1 - betas[1] ** t)
    return w - lr * (m / (v.sqrt() + eps) + weight_decay * w)


def partial_adam(*args, **options):
    return lazy_adam(*args, **options, reduce=torch.mean)


FORMULAS = {RowWiseAdagrad: row_wise_adagrad, LazyAdam: lazy_adam, PartialRowWiseAdam: partial_adam}
CASES = [
    (RowWiseAdagrad, {"initial_accumulator_value": 0.01}),
    (RowWiseAdagrad, {"weight_decay": 0.1}),
    (RowWiseAdagrad, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (LazyAdam, {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    (PartialRowWiseAdam, {"weight_decay": 0.1}),
]
KINDS = pytest.mark.parametrize("kind", FORMULAS)


def run(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model(*batch(step, device=model.user.weight.device))).backward()
        optimizer.step()


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_tables_follow_the_formula(engine, kind, options):
    kernel, device = engine
    plain, fused = twins(Recommender().to(device), kernel=kernel)
    options = {"lr": 0.1, "eps": 1e-3, **options}
    run(fused, kind(fused.tables(), **options), range(3))

    states = {}
    for step in range(3):
        plain.zero_grad()
        ids, tags, offsets = batch(step, device=device)
        loss_of(plain(ids, tags, offsets)).backward()
        for table, used in zip(plain.tables(), (ids[:, 0], ids[:, 1:][ids[:, 1:] != 3], tags)):
            for row in used.unique().tolist():
                state = states.setdefault((id(table), row), {})
                table.data[row] = FORMULAS[kind](table.data[row], table.grad[row], state, step + 1, **options)
    assert_close(fused.state_dict(), plain.state_dict())
    assert all(table["update_fused"] for table in tables(fused).values())


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        (RowWiseAdagrad, torch.optim.Adagrad),
        (LazyAdam, torch.optim.AdamW),
        (PartialRowWiseAdam, torch.optim.AdamW),
    ],
)
def test_dense_parameters_get_torchs_rule(kind, builtin):
    models = [first := Recommender(), copy.deepcopy(first)]
    for model, make in zip(models, (kind, builtin)):
        run(model, make(model.top.parameters(), lr=0.1, eps=1e-3, weight_decay=0.1), range(3))
    assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1),
        lambda optimizer: lr_scheduler.OneCycleLR(
            optimizer, 0.5, 9, cycle_momentum="betas" in optimizer.defaults
        ),
    ],
)
@pytest.mark.parametrize("kind", [*FORMULAS, torch.optim.AdamW])
def test_schedulers_reach_the_tables_and_evaluation_changes_no_state(kind, schedule):
    """With one column and every row in each batch, the rules are torch's."""
    builtin = torch.optim.Adagrad if kind is RowWiseAdagrad else torch.optim.AdamW
    models, ids = one_column(), torch.tensor([0, 1, 2, 2])
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [k(m.parameters(), 0.1, eps=1e-3, weight_decay=0) for k, m in zip((builtin, kind), models)]
    schedulers = list(map(schedule, optimizers))
    for _ in range(4):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers):
            optimizer.zero_grad()
            model.train()(ids).sin().sum().backward()
            optimizer.step()
            scheduler.step()
        assert_close(models[1].weight, models[0].weight)
        before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
        model.eval()(ids)
        after = model.state_dict(), optimizer.state_dict()["state"]
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@functools.cache
def one_column():
    return twins(nn.Embedding(3, 1))


@KINDS
@pytest.mark.parametrize("sparse", [False, True])
def test_the_rule_does_not_hang_on_the_transform_or_on_reading_the_gradient(kind, sparse):
    plain, fused = twins(Recommender(sparse))
    read = copy.deepcopy(fused)
    for model in (plain, fused, read):
        optimizer = kind(model.parameters(), lr=0.1, eps=1e-3, weight_decay=0.1)
        if model is read:
            optimizer.register_step_pre_hook(
                lambda *_: read.user.weight.grad.to_dense().sum() is None or None
            )
        run(model, optimizer, range(3))
    assert_close(fused.state_dict(), plain.state_dict())
    assert_close(read.state_dict(), plain.state_dict())


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_equals_an_uninterrupted_one(kind, dtype, tmp_path):
    options = {"lr": 0.1, "stochastic_rounding": dtype != torch.float32}
    model = fxembed.transform(Recommender().to(dtype))
    optimizer = kind(model.parameters(), **options)
    run(model, optimizer, range(2))
    torch.save((model.state_dict(), optimizer.state_dict()), tmp_path / "saved")
    run(model, optimizer, range(2, 4))
    expected = copy.deepcopy(model.state_dict())

    torch.manual_seed(99)
    weights, state = torch.load(tmp_path / "saved")
    model.load_state_dict(weights)
    (optimizer := kind(model.parameters())).load_state_dict(state)
    run(model, optimizer, range(2, 4))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stochastic_rounding_keeps_steps_that_are_too_small_for_the_dtype(engine, dtype):
    kernel, device = engine
    means = []
    for stochastic in (False, True):
        model = fxembed.transform(nn.Embedding(32, 64, dtype=dtype, device=device), kernel=kernel)
        nn.init.constant_(model.weight, 1.5)
        lr = torch.finfo(dtype).eps / 8
        optimizer = LazyAdam(model.parameters(), lr=lr, stochastic_rounding=stochastic)
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.arange(32, device=device)).sum().backward()
            optimizer.step()
        means.append(float((1.5 - model.weight.detach().float()).mean() / (8 * lr)))
    assert means == [0, pytest.approx(1, abs=0.1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: RowWiseAdagrad(p, lr=-1), "lr >= 0"),
        (lambda p: LazyAdam(p, betas=(0.9, 1)), "two betas"),
        (lambda p: LazyAdam([{"params": p, "amsgrad": True}]), "no option 'amsgrad'"),
        (lambda p: RowWiseAdagrad([{"params": p, "eps": -1}]), "eps >= 0"),
        (lambda p: LazyAdam(p, stochastic_rounding=True).step(), "bfloat16 and float16"),
        (lambda p: RowWiseAdagrad(p).load_state_dict(torch.optim.Adagrad(p).state_dict()), "not saved by"),
    ],
)
def test_an_option_that_cannot_take_effect_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make(list(Recommender().parameters()))


@pytest.mark.parametrize(("saver", "rows"), [(LazyAdam, 9), (PartialRowWiseAdam, 5)])
def test_state_that_does_not_fit_is_refused(saver, rows):
    small = nn.Embedding(rows, 4)
    small(torch.arange(3)).sum().backward()
    (saved := saver(small.parameters())).step()
    optimizer = PartialRowWiseAdam(nn.Embedding(9, 4).parameters())
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.load_state_dict(saved.state_dict())
    assert not optimizer.state


def bare_table():
    return Model(lambda self, ids: nn.functional.embedding(ids, self.w), w=nn.Parameter(torch.randn(9, 4)))


@pytest.mark.parametrize("look", [fxembed.explain, fxembed.verify])
@pytest.mark.parametrize("transformed", [False, True])
def test_looking_at_a_model_makes_no_parameter_a_table(look, transformed):
    model = fxembed.transform(bare_table()) if transformed else bare_table()
    look(model, torch.arange(3))
    model.w.square().sum().backward()
    (optimizer := RowWiseAdagrad(model.parameters())).step()
    assert optimizer.state[model.w]["sum"].shape == (9, 4)

    model.zero_grad()
    model(torch.arange(3)).sum().backward()
    (optimizer := RowWiseAdagrad(model.parameters())).step()
    assert optimizer.state[model.w]["sum"].shape == ((9,) if transformed else (9, 4))


@pytest.mark.parametrize("early", [False, True], ids=["after the optimizer is made", "before"])
def test_a_table_is_one_after_gc_freeze(early, request):
    model = copy.deepcopy(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)))
    request.addfinalizer(gc.unfreeze)
    if early:
        gc.freeze()
    optimizer = LazyAdam(model.parameters())
    gc.freeze()
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    assert [state["is_table"] for state in optimizer.state.values()] == [True, False, False]
