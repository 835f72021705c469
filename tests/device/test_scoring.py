"""Products with tables that are on the device."""

import functools

import torch

import fxembed

from ..passes.test_scoring import FUSED
from ..scoring import Scorer, assert_is_the_top, draw, use_small_tiles
from ..sharding.test_scoring import build, train
from .models import moved
from .running import assert_matches, here, marks, on_device, there, waits
from .test_sharding import sharded

pytestmark = marks
ADAM = functools.partial(torch.optim.Adam, lr=0.03, eps=1e-3)


def step(model, optimizer, *batch):
    optimizer.zero_grad()
    model(*batch).backward()
    optimizer.step()


def assert_ranks_alike(plain, model):
    queries, exclude = torch.randn(4, 8), torch.randint(100, (4, 30))
    found = fxembed.topk(model.item, there(queries), 50, exclude=there(exclude))
    assert_is_the_top(here(found), queries, fxembed.full_state_dict(plain)["item.weight"], exclude)


def alone():
    use_small_tiles()
    for prune in (None, {"item": fxembed.Prune(30)}):
        model = moved(plain := Scorer(FUSED["tied"]), prune=prune)
        fxembed.transform(plain, prune=prune)
        own, its = ADAM(plain.parameters()), ADAM(model.parameters())
        for number in range(3):
            step(plain, own, *draw(number))
            batch = there(draw(number))
            with waits() as seen:
                step(model, its, *batch)
        assert not seen
        assert_matches(fxembed.full_state_dict(model), fxembed.full_state_dict(plain))
        assert_ranks_alike(plain, model)


def test_in_one_process_with_no_wait():
    on_device(alone)


def on_two(rank):
    use_small_tiles()
    model = sharded(plain := build(FUSED["tied"])(), {"item": "row_wise"})
    train(plain, ADAM(plain.parameters()), (6, 6))
    optimizer = ADAM(model.parameters())
    for number in range(3):
        optimizer.zero_grad()
        model(*there(draw(2 * number + rank))).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    assert_matches(fxembed.full_state_dict(model), fxembed.full_state_dict(plain))
    assert_ranks_alike(plain, model.module)


def test_sharded():
    on_device(on_two, ranks=2)
