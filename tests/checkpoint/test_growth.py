"""A checkpoint loads into tables with more rows."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim

import fxembed
from fxembed.optim import LazyAdam, RowWiseAdagrad
from fxembed.tables.weight import gather, is_wrapped

from ..helpers import assert_close
from ..passes.test_scoring import FUSED
from ..ranks import on_ranks
from ..scoring import ITEMS, Scorer, draw
from ..sharded import KINDS

OPTIMIZERS = [optim.Adam, partial(optim.Adagrad, initial_accumulator_value=0.5), RowWiseAdagrad, LazyAdam]


def build(make, items=ITEMS, kind=None, **options):
    model = Scorer(FUSED["tied"], items)
    del model.bias
    fxembed.transform(model, plan=kind and fxembed.plan(model, sharding={"item": kind}), **options)
    return model, make(model.parameters())


def step(model, optimizer):
    optimizer.zero_grad()
    model(*draw(0)).backward()
    optimizer.step()


def by_row(model, optimizer):
    weights = {"item": model.item.weight, "bias": model.head.bias}
    found = weights | {(n, k): v for n, w in weights.items() for k, v in optimizer.state[w].items()}
    rows = {key: value for key, value in found.items() if torch.is_tensor(value) and value.dim()}
    return {
        key: gather(value) if is_wrapped(value) else value.detach().clone() for key, value in rows.items()
    }


def grows(rank, folder, kinds):
    for number, make in enumerate(OPTIMIZERS):
        step(*(old := build(make, kind=kinds[number % len(kinds)])))
        fxembed.save(folder, *old)
        new = build(make, 250, kinds[(number + 1) % len(kinds)])
        if number % 2:  # its state is then read into
            step(*new)
        before = by_row(*new)
        fxembed.load(folder, *new, grow=True)
        after = by_row(*new)
        assert_close({key: value[:ITEMS] for key, value in after.items()}, by_row(*old))
        for key, value in after.items():
            fresh = before[key] if key in ("item", "bias") else torch.full_like(value, 0.5 * (number == 1))
            assert torch.equal(value[ITEMS:], fresh[ITEMS:]), key
        step(*new)
        if dist.is_initialized():
            dist.barrier()


def test_in_one_process(tmp_path):
    grows(0, tmp_path / "run", [None])


def test_under_any_plan(tmp_path):
    on_ranks(2, grows, tmp_path / "run", KINDS)


@pytest.mark.parametrize(
    ("items", "options", "grow", "message"),
    [
        (250, {}, False, "pass grow=True"),
        (ITEMS - 1, {}, True, "does not fit.*99"),
        (250, {"prune": {"item": fxembed.Prune(120)}}, True, "does not fit"),
    ],
)
def test_what_does_not_fit_changes_nothing(tmp_path, items, options, grow, message):
    fxembed.save(tmp_path / "run", *build(optim.Adagrad))
    before = by_row(*(new := build(optim.Adagrad, items, **options)))
    with pytest.raises(ValueError, match=message):
        fxembed.load(tmp_path / "run", *new, grow=grow)
    assert_close(by_row(*new), before)
