"""One run that is pruned, sharded, pipelined, compiled, and resumed on other numbers of ranks.

Its oracle is the untransformed model in one process, pruned by hand.
"""

import warnings
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed import Prune

from ..helpers import assert_close, operators, tables
from ..pruned import PrunedByHand, init
from ..ranks import on_ranks
from ..sharded import TABLES, Ranker, draw, loss, mixed

PRUNE = {"item": Prune(0.5, interval=2), "tags": Prune(8, interval=3)}
STEPS = 4  # in each leg, so that one table is saved in the middle of an interval


class Run(NamedTuple):
    dtype: torch.dtype
    compile: bool
    counts: tuple  # of ranks, in each leg
    shift: int  # of the kinds of sharding among the tables


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), 0.3, initial_accumulator_value=0.01)


def build():
    """Its values fit 16 bits, and are small enough for a step to show in them."""
    torch.manual_seed(0)
    model = Ranker().bfloat16()
    for name in TABLES:
        model.get_submodule(name).weight.data /= 8
    return model


def batches(step, rank, dtype):
    """The two that a rank accumulates in a step."""
    drawn = (draw(100 * step + 10 * rank + half) for half in range(2))
    return [[t.bfloat16().to(dtype) if t.is_floating_point() else t for t in batch] for batch in drawn]


def oracle(run, dtype):
    model = build().to(dtype)
    pruned = {name: PrunedByHand(model.get_submodule(name), options) for name, options in PRUNE.items()}
    optimizer = adagrad(model)
    for step in range(STEPS * len(run.counts)):
        optimizer.zero_grad()
        for joined in zip(*(batches(step, rank, dtype) for rank in range(run.counts[step // STEPS]))):
            for table in pruned.values():
                table.seen.clear()
            for batch in joined:
                model(*batch)
            for table in pruned.values():
                table.count(optimizer)
            (sum(loss(model(*batch)) for batch in joined) / len(joined)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for table in pruned.values():
            table.after_step(optimizer)
    state = model.state_dict()
    return state | {f"{name}.weight": state[f"{name}.weight"][t.places()] for name, t in pruned.items()}


def leg(rank, run, number, folder):
    warnings.filterwarnings("ignore", "fxembed: pruning saves no memory")
    with torch.device("meta" if number else "cpu"):
        model = build().to(run.dtype)
    plan = fxembed.plan(model, sharding=mixed(run.shift + number), prune=PRUNE)
    fxembed.transform(model, plan=plan, prune=PRUNE, init=init, compile=run.compile, strict=True)
    wrapped = DistributedDataParallel(model)
    optimizer = adagrad(model)
    first = fxembed.load(folder, wrapped, optimizer)["step"] if number else 0
    loader = [batch for step in range(first, first + STEPS) for batch in batches(step, rank, run.dtype)]
    for at, batch in enumerate(fxembed.pipeline(wrapped, loader)):
        with nullcontext() if at % 2 else wrapped.no_sync():
            loss(wrapped(*batch)).backward()
        if at % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if at == len(loader) - 1 or at == 3:  # also while the next batch's ids are under way
            fxembed.save(folder, wrapped, optimizer, extra={"step": first + (at + 1) // 2})
    for name, table in tables(model).items():
        assert table["fused"] and table["sharding"] == plan.placements[name].kind
        assert table["overlapped"] or not hasattr(model.get_submodule(name).weight, "local")
    assert any("CompiledFxGraph" in name for name in operators(model, *batch)) == run.compile


@pytest.mark.filterwarnings("ignore:fxembed. pruning saves no memory")
@pytest.mark.parametrize(
    "run",
    [Run(torch.float32, False, (2, 3), shift=1), Run(torch.bfloat16, True, (2, 1), shift=3)],
    ids=["float32", "bfloat16, compiled"],
)
@pytest.mark.sampled(every=2)
def test_everything_at_once(run, tmp_path):
    for number, count in enumerate(run.counts):
        on_ranks(count, leg, run, number, tmp_path)
    fxembed.load(tmp_path, model := fxembed.transform(build().to(run.dtype), prune=PRUNE))
    actual, exact = fxembed.full_state_dict(model), oracle(run, torch.float32)
    if run.dtype == torch.float32:
        assert_close(actual, exact)
        return
    # In 16 bits the order of sums shows, so torch's own distance from the exact result is the measure.
    rounded, start = oracle(run, run.dtype), build().state_dict()
    for name, value in exact.items():
        ours, torchs, moved = ((state[name] - value).norm() for state in (actual, rounded, start))
        one_rounding = value.norm() * torch.finfo(run.dtype).eps / 2
        assert ours < 2 * max(torchs, one_rounding) < moved / 5, name
