"""A regulariser on a whole table keeps its value, and its gradient stays a formula."""

import copy

import pytest
import torch
from torch import nn

import fxembed
from fxembed.optim import LazyAdam, RowWiseAdagrad

from ..helpers import (
    assert_close,
    assert_trains_alike,
    descending,
    largest_allocation,
    loss_of,
    operators,
    tables,
    twins,
)

PENALTIES = {
    "L2": lambda w: torch.sum(0.01 * torch.square(w)),
    "L1": lambda w: w.abs().sum() / 100,
    "norm": lambda w: w.norm(2),
    "norm cubed": lambda w: torch.norm(w, p=3) ** 3 * 0.01,
    "1-norm": lambda w: torch.linalg.vector_norm(w, 1) / 50,
    "Frobenius": lambda w: torch.linalg.norm(w) ** 2 / 50,
    "product": lambda w: (w * w).mean(),
    "elastic net": lambda w: (abs(w) / 70 + torch.tensor(0.02) * w**2).sum(),
    "fourth power": lambda w: (0.5 * w).pow(4).mean(),
}
NEAR_MISSES = {
    "odd power": lambda w: (w**3).mean(),
    "spectral norm": lambda w: torch.linalg.norm(w, 2),
    "by row": lambda w: w.norm(dim=1).mean(),
    "shifted": lambda w: (w - 1).square().mean(),
    "fifth power": lambda w: w.abs().pow(5).mean(),
    "weighted": lambda w: (w.square() * torch.arange(w.shape[1])).mean(),
    "in place": lambda w: w.square().mul_(2).mean(),
}


class Ranker(nn.Module):
    def __init__(self, penalty=PENALTIES["L2"], rows=50, width=6):
        super().__init__()
        self.item, self.top, self.penalty = (
            nn.Embedding(rows, width, padding_idx=0),
            nn.Linear(width, 1),
            penalty,
        )

    def forward(self, regularised=False):
        loss = loss_of(self.top(self.item(torch.randint(len(self.item.weight), (8,)))))
        return loss + self.penalty(self.item.weight) if regularised else loss

    def loss(self):
        return loss_of(self.item(torch.arange(4))) + self() + self.penalty(self.item.weight)


def in_the_loop(model):
    return model() + sum(model.penalty(p) for p in model.parameters() if p.dim() == 2)


PLACES = {"forward": lambda model: model(True), "method": lambda model: model.loss(), "loop": in_the_loop}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_keeps_the_update_fused(name, place):
    models, step = twins(Ranker(PENALTIES[name])), descending(PLACES[place])
    assert assert_trains_alike(models, step, steps=1) == assert_trains_alike(models, step) == {"item": True}
    assert torch.equal(models[1].item.weight[0], torch.zeros(6))  # where `abs` and `norm` have no slope


@pytest.mark.parametrize("place", ["forward", "loop"])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_any_other_reader_makes_the_gradient_dense_and_is_named(name, place):
    models = twins(Ranker(NEAR_MISSES[name]))
    assert assert_trains_alike(models, descending(PLACES[place])) == {"item": False}
    (finding,) = fxembed.explain(models[1]).to_dict()["findings"]
    assert "reads its whole weight" in finding["reason"] and name in finding["source"]["code"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ["L2", "norm", "elastic net"])
def test_nothing_of_the_tables_size_is_made_and_the_value_is_torchs(name, place):
    plain, model = twins(Ranker(PENALTIES[name], 100_000, 16))
    assert_trains_alike((plain, model), step := descending(PLACES[place]), steps=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def clipped():
        optimizer.zero_grad()
        PLACES[place](model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    assert largest_allocation(clipped) < model.item.weight.nbytes / 8
    assert operators(step, model, optimizer, 0)["fxembed::update"] == 1


def frozen_view(w):
    with torch.no_grad():
        view = w.t()
    return view.square().mean() + w.abs().mean()


def frozen_step(w):
    squares = w.square()
    with torch.no_grad():
        doubled = squares * 2
    return doubled.mean() + squares.mean()


def written_step(w):
    squares = w.square()
    squares[3] = 0
    return squares.mean()


@pytest.mark.parametrize("penalty", [frozen_view, frozen_step, written_step])
def test_a_step_under_no_grad_or_a_write_to_one_counts(penalty):
    assert_trains_alike(twins(Ranker(penalty)), descending(PLACES["forward"]))


def test_with_inductor():
    models = twins(Ranker(), compile=True)
    step = descending(lambda model: model(True))
    with torch._inductor.config.patch(fallback_random=True):
        assert assert_trains_alike(models, step) == {"item": True}


def accumulated(model, optimizer, number):
    optimizer.zero_grad(set_to_none=number % 2)
    for _ in range(3):
        in_the_loop(model).backward()
    optimizer.step()


def clipped(model, optimizer, number):
    optimizer.zero_grad()
    in_the_loop(model).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, [2, 1, "inf", 2][number], foreach=number == 3)
    optimizer.step()
    return norm


def scaled(model, optimizer, number):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer.zero_grad()
    scaler.scale(model() + model.penalty(model.item.weight) * (torch.inf if number == 1 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


def before_forward(model, optimizer, number):
    return descending(lambda m: m.penalty(m.item.weight) + m())(model, optimizer, number)


def in_a_second_backward(model, optimizer, number):
    optimizer.zero_grad()
    model().backward()
    model.penalty(model.item.weight).backward()
    optimizer.step()


def written_between_steps(model, optimizer, number):
    model.item.weight.data.mul_(2)
    return descending(in_the_loop)(model, optimizer, number)


def with_an_alias_held(model, optimizer, number):
    alias = model.item.weight.detach().numpy()
    optimizer.zero_grad()
    in_the_loop(model).backward()
    alias *= 0.5 if number < 3 else 1
    optimizer.step()


def sharpness_aware(model, optimizer, number):
    optimizer.zero_grad()
    in_the_loop(model).backward()
    climbs = [p.grad * 0.5 for p in model.parameters()]
    for p, climb in zip(model.parameters(), climbs):
        p.data.add_(climb)
    optimizer.zero_grad()
    in_the_loop(model).backward()
    for p, climb in zip(model.parameters(), climbs):
        p.data.sub_(climb)
    optimizer.step()


def never_zeroed(model, optimizer, number):
    in_the_loop(model).backward()
    optimizer.step()


def read_after_the_step(model, optimizer, number):
    descending(in_the_loop)(model, optimizer, number)
    return model.item.weight.grad.norm(), model.item.weight.grad.clone()


def values_clipped(model, optimizer, number):
    optimizer.zero_grad()
    in_the_loop(model).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()


def differentiated_twice(model, optimizer, number):
    def loss(model):
        (slope,) = torch.autograd.grad(value := in_the_loop(model), model.item.weight, create_graph=True)
        return value + slope.square().sum()

    return descending(loss)(model, optimizer, number)


FUSED = accumulated, clipped, scaled, before_forward, in_a_second_backward, written_between_steps
FUSED += with_an_alias_held, read_after_the_step
DENSE = sharpness_aware, never_zeroed, values_clipped, differentiated_twice
OPTIMIZERS = {
    "Adam": lambda m: torch.optim.Adam(m.parameters(), 0.05, eps=1e-3, weight_decay=0.1, maximize=True),
    "Adagrad": lambda m: torch.optim.Adagrad(m.parameters(), 0.05, eps=1e-3),
    "LazyAdam": lambda m: LazyAdam(m.parameters(), 0.05, eps=1e-3),
    "RowWiseAdagrad": lambda m: RowWiseAdagrad(m.parameters(), 0.05, eps=1e-3, weight_decay=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("step", FUSED + DENSE, ids=lambda step: step.__name__)
@pytest.mark.sampled(every=3)
def test_loops(step, optimizer):
    models = twins(
        Ranker(PENALTIES["elastic net"], rows=3000)
    )  # too large to be copied as a matter of course
    assert assert_trains_alike(models, step, OPTIMIZERS[optimizer]) == {"item": step in FUSED}


def test_a_gradient_that_is_first_read_after_a_later_step_warns_and_is_exact_from_then_on():
    plain, model = twins(Ranker(rows=3000))
    assert_trains_alike((plain, model), descending(in_the_loop))
    with pytest.warns(UserWarning, match="was used after the optimizer's step"):
        model.item.weight.grad.norm()
    assert_trains_alike((plain, model), read_after_the_step)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_sixteen_bits(dtype):
    models, losses = twins(Ranker().to(dtype)), []
    for model in models:
        torch.manual_seed(0)
        losses.append(descending(in_the_loop)(model, torch.optim.SGD(model.parameters(), 0.5, 0.9), 0))
    assert torch.equal(*losses) and tables(models[1])["item"]["update_fused"]
    torch.testing.assert_close(
        models[1].item.weight, models[0].item.weight, rtol=2 * torch.finfo(dtype).eps, atol=1e-3
    )


def test_a_step_that_is_put_off_is_still_a_tensor():
    class Doubled(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x * 2), staticmethod(lambda _, g: g * 2)

    def step(model, optimizer, number):
        optimizer.zero_grad()
        loss, weight = model(), model.item.weight
        kept, squares = weight * 3, weight.square()
        assert kept.shape == weight.shape and kept.requires_grad and isinstance(kept, torch.Tensor)
        (
            loss + Doubled.apply(squares).mean() + squares.sum() / 99 + (weight.abs() @ weight[0]).mean()
        ).backward()
        optimizer.step()
        return kept.tolist(), copy.deepcopy(kept.detach())  # as it was before the step

    assert_trains_alike(twins(Ranker()), step)


def test_a_table_that_is_only_regularised_and_one_that_is_sparse():
    model = Ranker()
    model.item.sparse, model.unused = True, nn.Embedding(9, 4)
    assert assert_trains_alike(twins(model), descending(in_the_loop), OPTIMIZERS["Adagrad"]) == {
        "item": True,
        "unused": True,
    }


def test_the_weights_memory_is_its_own_again_after_the_step():
    model = fxembed.transform(Ranker(rows=3000))
    optimizer, addresses = torch.optim.SGD(model.parameters()), []
    for number in range(4):
        descending(in_the_loop)(model, optimizer, number)
        addresses.append(model.item.weight.data_ptr())
    assert len(set(addresses)) == 1
    in_the_loop(model)
    assert_close(model.item.weight.detach().resize_(4000, 6)[:3000], model.item.weight)


def test_a_step_between_a_penalty_and_its_backward():
    def step(model, optimizer, number):
        loss, later = model(), (model.item.weight * 0.5).square().sum()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        optimizer.zero_grad(), later.backward(), optimizer.step()

    assert_trains_alike(twins(Ranker()), step)


def test_moving_and_restoring_a_trained_model_read_no_past_gradient():
    plain, model = twins(Ranker(rows=3000))
    assert_trains_alike((plain, model), descending(in_the_loop))
    assert_close(
        fxembed.restore(model.cpu().float()).state_dict(), plain.state_dict()
    )  # a warning would raise


def test_a_penalty_in_a_function_that_the_user_compiles():
    penalty = torch.compile(lambda w: w.square().sum(), backend="eager")
    assert_trains_alike(twins(Ranker()), descending(lambda m: m() + penalty(m.item.weight)))
