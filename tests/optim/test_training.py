"""Ordinary training loops give the untransformed model's results."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, Adamax, AdamW, Optimizer, RMSprop, SparseAdam
from torch.utils.checkpoint import checkpoint

import fxembed

from ..helpers import Model, Recommender, assert_close, assert_same, batch, loss_of, operators, tables, twins


def loss(model, seed):
    return loss_of(model(*batch(seed, device=model.user.weight.device)))


def plain_loop(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward()
    optimizer.step()


def zeros_kept(model, optimizer, step):
    model.zero_grad(set_to_none=False) if step % 2 else optimizer.zero_grad(set_to_none=False)
    loss(model, step).backward()
    optimizer.step()


def never_zeroed(model, optimizer, step):
    loss(model, step).backward()
    optimizer.step()


def accumulation(model, optimizer, step):
    optimizer.zero_grad()
    for part in range(3):
        loss(model, 3 * step + part).backward()
    optimizer.step()


def two_losses(model, optimizer, step):
    optimizer.zero_grad()
    output = model(*batch(step, device=model.user.weight.device))
    output.sum().backward(retain_graph=True)
    (output.square().sum() + loss(model, step + 9)).backward()
    optimizer.step()


def closure(model, optimizer, step):
    def evaluate():
        optimizer.zero_grad()
        (value := loss(model, step)).backward()
        return value

    return (optimizer.step(evaluate) if step % 2 else optimizer.step(closure=evaluate)).detach()


def clipping(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward()
    loss(model, step + 9).backward()
    options = [{}, {"foreach": True}, {"norm_type": 1}, {"norm_type": "inf"}][step]
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, **options)
    optimizer.step()
    return norm


def step_hooks(model, optimizer, step):
    seen = []
    with (
        optimizer.register_step_pre_hook(lambda *_: [p.grad.mul_(0.5) for p in model.tables()] and None),
        optimizer.register_step_post_hook(lambda *_: seen.append(model.user.weight.grad is not None)),
    ):
        plain_loop(model, optimizer, step)
    return seen


def scaled(model, optimizer, step):
    scaler = torch.amp.GradScaler(model.user.weight.device.type, init_scale=64.0)
    optimizer.zero_grad()
    # Only a table's gradient overflows, so the check must see into it.
    with model.top[0].register_full_backward_hook(lambda _, into, out: (into[0] / (step != 1),)):
        scaler.scale(loss(model, step)).backward()
    if step == 2:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def autocast(model, optimizer, step):
    optimizer.zero_grad()
    with torch.autocast(model.user.weight.device.type, torch.bfloat16):
        value = loss(model, step)
    value.backward()
    optimizer.step()


def checkpointed(model, optimizer, step):
    optimizer.zero_grad()
    args = batch(step, device=model.user.weight.device)
    loss_of(
        checkpoint(lambda _: model(*args), torch.ones(1, requires_grad=True), use_reentrant=step > 1)
    ).backward()
    optimizer.step()


def buffers_refilled(model, optimizer, step):
    optimizer.zero_grad()
    args = batch(step, device=model.user.weight.device)
    loss_of(model(*args)).backward()
    for tensor in args:
        tensor.fill_(10**6)
    optimizer.step()


def frozen_mid_run(model, optimizer, step):
    model.item.weight.requires_grad_(step in (0, 3))
    plain_loop(model, optimizer, step)


def evaluation_between(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward()
    with torch.no_grad():
        loss(model.eval(), 99)
    loss(model.train(), 98)
    optimizer.step()


def scheduled(model, optimizer, step):
    if step == 0:
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    plain_loop(model, optimizer, step)
    optimizer.scheduler.step()
    return copy.deepcopy(model.state_dict())


def resumed(model, optimizer, step):
    plain_loop(model, optimizer, step)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def gradient_read(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward()
    before = model.user.weight.grad.to_dense().clone()
    optimizer.step()
    return before, model.item.weight.grad.to_dense().clone()


def values_clipped(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()


def regularised(model, optimizer, step):
    optimizer.zero_grad(set_to_none=step < 2)
    terms = [lambda: loss(model, step), lambda: 0.01 * model.user.weight.square().sum()]
    sum(term() for term in (terms if step % 2 else reversed(terms))).backward()
    optimizer.step()


def gradient_penalty(model, optimizer, step):
    optimizer.zero_grad()
    value = loss(model, step)
    slopes = torch.autograd.grad(value, model.tables()[:2], create_graph=True)
    (value + sum(slope.square().sum() for slope in slopes)).backward()
    optimizer.step()


def some_inputs(model, optimizer, step):
    optimizer.zero_grad()
    loss(model, step).backward(inputs=[model.user.weight])
    assert model.item.weight.grad is None
    optimizer.step()


def gradient_hook(model, optimizer, step):
    with model.user.weight.register_hook(lambda gradient: gradient * 3):
        plain_loop(model, optimizer, step)


STAY_FUSED = [
    *(plain_loop, zeros_kept, never_zeroed, accumulation, two_losses, closure, clipping, step_hooks, scaled),
    *(autocast, checkpointed, buffers_refilled, frozen_mid_run, evaluation_between, scheduled, resumed),
    *(gradient_penalty, values_clipped),
]
FORM_THE_GRADIENT = [gradient_read, regularised, some_inputs, gradient_hook]
# torch neither clamps a sparse gradient nor takes its norm, and it aliases the ids.
NEED_DENSE = gradient_penalty, clipping, values_clipped, buffers_refilled

FUSED = {
    "SGD": lambda m: SGD(m.parameters(), lr=0.1),
    "Adagrad": lambda m: Adagrad(m.parameters(), lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "SparseAdam": lambda m: SparseAdam(m.tables(), lr=0.1, eps=1e-4),
    "Adam": lambda m: Adam(m.parameters(), lr=0.01, eps=1e-4),
}
VARIANTS = {
    "SGD, foreach, maximize": lambda m: SGD(m.parameters(), lr=0.01, foreach=True, maximize=True),
    "SGD, fused": lambda m: SGD(m.parameters(), lr=torch.tensor(0.1), fused=True),
    "Adagrad, fused": lambda m: Adagrad(m.parameters(), lr=0.1, eps=1e-4, fused=True),
    "Adagrad, groups": lambda m: Adagrad(
        [{"params": m.tables()[:1], "lr": 0.3}, {"params": m.tables()[1:], "maximize": True}], eps=1e-4
    ),
    "Adam, decay, maximize": lambda m: Adam(m.parameters(), 0.01, (0.5, 0.8), 1e-4, 0.1, maximize=True),
    "AdamW, fused": lambda m: AdamW(m.parameters(), lr=0.01, eps=1e-4, weight_decay=0.5, fused=True),
    "SparseAdam, maximize": lambda m: SparseAdam(m.tables(), betas=(0.5, 0.8), eps=1e-4, maximize=True),
}


class Clamping(SGD):
    def step(self):
        self.param_groups[0]["params"][0].grad.clamp_(-0.01, 0.01)
        super().step()
        self.param_groups[0]["params"][0].data.mul_(0.99)


class Renamed(AdamW):
    pass


class Warming(Renamed):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 1.1
        return Renamed.step(self, closure)


class Wrapping(Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.state = [inner], inner.state

    def step(self, closure=None):
        return self.inner[0].step(closure)


class Signs(SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(torch.from_numpy(p.grad.numpy()).tanh(), alpha=0.1)


VARIANTS |= {
    "SGD, momentum": lambda m: SGD(m.parameters(), lr=0.1, momentum=0.9, dampening=0.2, maximize=True),
    "SGD, Nesterov": lambda m: SGD(m.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "SGD, decay": lambda m: SGD(m.parameters(), lr=0.1, weight_decay=0.1),
    "Adagrad, decay": lambda m: Adagrad(m.parameters(), weight_decay=0.1, eps=1e-4),
    "Adagrad, no eps": lambda m: Adagrad(m.parameters(), eps=0, initial_accumulator_value=0.1),
    "Adam, amsgrad": lambda m: Adam(m.parameters(), lr=0.01, betas=(0.9, 0.5), eps=1e-4, amsgrad=True),
    "RMSprop": lambda m: RMSprop(m.parameters(), eps=1e-4, foreach=True),
    "RMSprop, centered": lambda m: RMSprop(m.parameters(), eps=1e-3, centered=True, weight_decay=0.1),
    "RMSprop, everything": lambda m: RMSprop(m.parameters(), 1e-3, 0.9, 1e-3, 0.1, 0.5, True, maximize=True),
    "a bare subclass": lambda m: Renamed(m.parameters(), lr=0.01, eps=1e-4),
    "a subclass's subclass": lambda m: Warming(m.parameters(), lr=0.01, eps=1e-4),
    "a wrapper": lambda m: Wrapping(Adagrad(m.parameters(), lr=0.1, eps=1e-4)),
}
FUSED_WITHOUT_CLOSURE = {"Clamping": lambda m: Clamping(m.parameters(), lr=0.1, momentum=0.5)}
UNFUSED = {
    "Adamax": lambda m: Adamax(m.parameters(), eps=1e-4, foreach=True),
    "Signs": lambda m: Signs(m.parameters(), lr=0.1),
}


@functools.cache
def _models(sparse, kernel, device):
    return twins(Recommender(sparse).to(device), kernel=kernel)


def train(name, loop, kernel="auto", device="cpu", sparse=False):
    """Train twins alike and compare all there is. The models are reused, to save compiling."""
    models, start, results = (
        _models(sparse or "Sparse" in name, kernel, device),
        Recommender().state_dict(),
        [],
    )
    for model in models:
        model.load_state_dict(start)
        model.zero_grad()
        optimizer = {**FUSED, **VARIANTS, **FUSED_WITHOUT_CLOSURE, **UNFUSED}[name](model)
        seen = [loop(model, optimizer, step) for step in range(4)]
        results.append((seen, model.state_dict(), optimizer.state_dict()["state"]))
    assert_close(results[1], results[0])
    assert not torch.equal(models[1].user.weight.cpu(), start["user.weight"])
    return tables(models[1])


def name_of(loop):
    return loop.__name__


@pytest.mark.parametrize(
    ("name", "loop"),
    [(n, loop) for n in FUSED for loop in STAY_FUSED if "Sparse" not in n or loop not in NEED_DENSE]
    + [(n, loop) for n in VARIANTS for loop in (plain_loop, zeros_kept, scaled, closure)]
    + [("Clamping", loop) for loop in (plain_loop, zeros_kept, clipping)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_loops_that_keep_the_update_fused(name, loop):
    assert [table["update_fused"] for table in train(name, loop).values()] == [True] * 3


@pytest.mark.parametrize("loop", FORM_THE_GRADIENT, ids=name_of)
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_loops_that_need_the_whole_gradient(name, loop):
    user = train(name, loop)["user"]
    assert user["fused"] and user["update_fused"] is False and user["update_reason"]


@pytest.mark.parametrize(
    "loop", [plain_loop, zeros_kept, accumulation, gradient_read, regularised], ids=name_of
)
def test_sparse_tables_under_sgd(loop):
    assert train("SGD", loop, sparse=True)["item"]["update_fused"]


@pytest.mark.parametrize("loop", [plain_loop, zeros_kept, clipping, scaled, regularised], ids=name_of)
@pytest.mark.parametrize("name", UNFUSED)
def test_other_optimizers_give_what_they_gave_and_the_report_says_why(name, loop):
    item = train(name, loop)["item"]
    assert item["fused"] and item["update_fused"] is False and name in item["update_reason"]


@pytest.mark.parametrize(
    ("name", "loop"),
    [
        ("SGD", clipping),
        ("SGD, fused", scaled),
        ("Adagrad", accumulation),
        ("SparseAdam", closure),
        ("Adam", scaled),
        ("RMSprop, everything", values_clipped),
        ("SGD, Nesterov", gradient_read),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_every_kernel(engine, name, loop):
    assert {table["kernel"] for table in train(name, loop, *engine).values()} == {engine[0]}


@pytest.mark.parametrize("threads", [1, 2])
def test_adam_moves_every_row_of_a_large_table(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    models = twins(nn.EmbeddingBag(5001, 37, mode="sum"))
    for model in models:
        torch.manual_seed(0)
        optimizer = AdamW(model.parameters(), lr=0.1, eps=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            ids = torch.cat([torch.randint(5001, (50, 4)), torch.tensor([[0, 5000, 5000, 1]])])
            loss_of(model(ids, None, torch.rand(51, 4))).backward()
            optimizer.step()
    assert_close(models[1].weight, models[0].weight)
    assert tables(models[1])[""]["update_fused"]


@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
def test_micro_batches_equal_one_large_batch(name):
    models, ids = twins(nn.EmbeddingBag(9, 4)), torch.randint(9, (2, 12, 3))
    for model, size in zip(models, (12, 4)):
        optimizer = FUSED[name](model)
        for step in ids:
            optimizer.zero_grad()
            for part in step.split(size):
                model(part).sin().sum().backward()
            optimizer.step()
    assert_close(models[1].weight, models[0].weight)
    assert tables(models[1])[""]["update_fused"]


def test_adam_still_refuses_sparse_tables():
    model = fxembed.transform(Recommender(sparse=True))
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        plain_loop(model, Adam(model.parameters()), 0)


def test_lbfgs_calls_its_closure_many_times():
    models = twins(Recommender())
    for model in models:
        closure(model, torch.optim.LBFGS(model.parameters(), max_iter=3), 0)
    assert_close(models[1].state_dict(), models[0].state_dict())


def test_an_optimizer_made_before_the_transform_and_state_from_the_plain_model():
    plain, model = Recommender(), Recommender()
    optimizers = [Adagrad(m.parameters(), lr=0.1, eps=1e-4) for m in (plain, model)]
    plain_loop(plain, optimizers[0], 0)
    fxembed.transform(model).load_state_dict(plain.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))

    plain_loop(plain, optimizers[0], 1)
    assert operators(plain_loop, model, optimizers[1], 1)["fxembed::update"] == 1
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("loop", [plain_loop, zeros_kept, accumulation, clipping, scaled], ids=name_of)
def test_nothing_of_a_tables_size_is_allocated(loop):
    model = Recommender()
    model.item = nn.Embedding(100_000, 16)
    optimizer = Adagrad(fxembed.transform(model).parameters())
    loop(model, optimizer, 0)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        loop(model, optimizer, 2)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


@pytest.mark.parametrize("sparse", [False, True])
def test_a_recompile_between_backward_and_step_keeps_the_gradient_in_rows(sparse):
    model = fxembed.transform(Recommender(sparse))
    for size in (8, 5, 1):
        model(*batch(size=size)).sum().backward()
    assert all(table.grad.lazy.materialized is None for table in model.tables())


def test_a_gradient_buffer_refilled_before_the_step():
    models = twins(nn.Embedding(9, 4))
    for model in models:
        buffer = torch.ones(3, 4)
        model(torch.arange(3)).backward(buffer)
        buffer.fill_(100)
        SGD(model.parameters(), lr=1).step()
    assert_close(models[1].weight, models[0].weight)


def test_a_fused_update_is_seen_by_autograds_check_for_stale_values():
    model = fxembed.transform(nn.Embedding(9, 4))
    stale = model.weight.square().sum()
    model(torch.arange(3)).sum().backward()
    SGD(model.parameters(), lr=1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_state_that_does_not_fit_is_left_to_torch_to_refuse():
    model = fxembed.transform(nn.Embedding(900, 4))
    optimizer = Adagrad(model.parameters())
    optimizer.load_state_dict(Adagrad(nn.Embedding(9, 4).parameters()).state_dict())
    model(torch.arange(900)).sum().backward()
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()


def test_sparse_adam_still_refuses_dense_tables():
    model = fxembed.transform(Recommender())
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        plain_loop(model, SparseAdam(model.tables()), 0)


@pytest.mark.parametrize(
    ("argument", "value", "error", "message"),
    [
        (0, -1, IndexError, "-1 is out of range for table 'item'"),
        (0, 400, IndexError, "400 is out of range for table 'item'"),
        (2, 99, ValueError, "offsets for table 'tags'.* is 99"),
    ],
)
def test_bad_input_raises_by_name_and_changes_no_table(engine, argument, value, error, message):
    kernel, device = engine
    model = _models(False, kernel, device)[1]
    optimizer, before = SGD(model.parameters(), lr=0.1), copy.deepcopy(model.tables())
    args = batch(device=device)
    args[argument].view(-1)[-1] = value
    with pytest.raises(error, match=message):
        for _ in range(2 if device.type == "cuda" else 1):
            optimizer.zero_grad()
            model(*args).sum().backward()
            optimizer.step()
    assert all(torch.equal(a, b) for a, b in zip(model.tables(), before))
    assert args[argument].view(-1)[-1] == value


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SparseAdam])
def test_a_gradient_that_torch_refuses_changes_no_table(kind):
    parts = {
        "a": nn.Embedding(9, 4, sparse=kind is torch.optim.Adam),
        "b": nn.Embedding(9, 4, sparse=kind is not torch.optim.Adam),
    }
    plain, fused = twins(Model(lambda self, ids: self.a(ids) * self.b(ids), **parts))
    fused(torch.arange(5)).sum().backward()
    with pytest.raises(RuntimeError, match="does not support"):
        kind([{"params": [p]} for p in fused.parameters()]).step()
    assert_close(fused.state_dict(), plain.state_dict())
    assert all(p.grad is not None for p in fused.parameters())


def test_a_gradient_of_zeros_that_has_no_memory():
    plain, fused = twins(Model(lambda self, ids: self.a(ids).sgn(), a=nn.Embedding(9, 4)))
    for _ in range(3):
        torch.full((32,), 1e30)  # so that fresh memory is not zero by chance
        assert_same(plain, fused, torch.arange(8))


def test_centered_rmsprop_where_a_square_is_too_small_for_float16(engine):
    kernel, device = engine
    plain = nn.Embedding(9, 4, dtype=torch.float16, device=device)
    fused = fxembed.transform(copy.deepcopy(plain), kernel=kernel)
    for model in (plain, fused):
        optimizer = RMSprop(model.parameters(), eps=0.05, centered=True)
        for row in range(3):
            optimizer.zero_grad()
            (model(torch.tensor([row], device=device)).sum() * 1e-3).backward()
            optimizer.step()
    assert_close(fused.state_dict(), plain.state_dict())
