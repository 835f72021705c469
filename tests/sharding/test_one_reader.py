"""One rank alone may read a sharded model, whatever the others are doing."""

import copy
import io
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.operators import rows
from fxembed.tables.weight import is_wrapped

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import KINDS, TABLES, Ranker, backward, draw, pair, train, whole

SHARDING = {name: KINDS[at % 3] for at, name in enumerate(TABLES)}


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def as_safetensors(model):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(model.state_dict()))


READS = [
    lambda model, optimizer: torch.no_grad()(model)(*draw(99)),
    lambda model, optimizer: torch.inference_mode()(model.item)(torch.arange(41)),
    lambda model, optimizer: reloaded(model.state_dict()),
    lambda model, optimizer: as_safetensors(model),
    lambda model, optimizer: reloaded(optimizer.state_dict())["state"],
    lambda model, optimizer: [p.detach().cpu().numpy().copy() for p in model.parameters()],
    lambda model, optimizer: [(p.norm(), (p**2).sum(), p.data.abs().max()) for p in model.parameters()],
    lambda model, optimizer: [p.grad.norm() for p in model.parameters()],
    lambda model, optimizer: copy.deepcopy(model).state_dict(),
    lambda model, optimizer: pickle.loads(pickle.dumps(model)).state_dict(),
]


def _reads(rank, others_wait, before_step):
    results = []
    for model in pair(SHARDING):
        module, optimizer, seen = (
            getattr(model, "module", model),
            torch.optim.Adam(model.parameters(), eps=1e-3),
            [],
        )
        best = None
        for step, read in enumerate(READS):
            optimizer.zero_grad()
            backward(model, step)
            time.sleep(0.02 * (step % 2 == rank))  # either may be ahead
            if not before_step:
                optimizer.step()
            if rank == 0:
                seen.append(read(module, optimizer))
                best = best or {name: value.clone() for name, value in module.state_dict().items()}
            if others_wait:
                dist.barrier()
            if before_step:
                optimizer.step()
        results.append((seen, reloaded(best) or {}, whole(model)))
    assert_close(results[1], results[0])


def _all_reads(rank):
    for others_wait, before_step in ((False, False), (True, False), (False, True)):
        _reads(rank, others_wait, before_step)


def test_reads_on_one_rank_see_their_own_step():
    on_ranks(2, _all_reads)


def _holder_exits(rank):
    plain, model = pair(SHARDING)
    for each in (plain, model):
        train(each, optimizer := torch.optim.Adagrad(each.parameters(), 0.1, eps=1e-3))
    dist.destroy_process_group()
    if rank == 0:
        time.sleep(1)
        assert_close(reloaded(model.module.state_dict()), plain.state_dict())
        assert reloaded(optimizer.state_dict())["state"][0]["sum"].shape == (30, 5)


def test_a_holder_whose_program_has_ended_still_answers():
    on_ranks(3, _holder_exits)


def _holder_quits(rank):
    model, start = pair(SHARDING)[1], time.monotonic()
    if rank == 0:
        with pytest.raises(RuntimeError):
            model(*draw(0))
        assert time.monotonic() - start < 60


def test_a_holder_that_has_ended_does_not_keep_a_collective_waiting():
    on_ranks(2, _holder_quits)


def _writes(rank):
    plain, model = pair(SHARDING)
    train(model, torch.optim.SGD(model.parameters(), 0.0), steps=5)
    weight = model.module.user.weight
    if rank == 0:
        time.sleep(0.3)
        assert_close(weight.detach().clone(), plain.user.weight)  # the other rank has long overwritten it
    weight.data[3].zero_(), weight.data.mul_(2)
    if rank == 1:
        weight.data.mul_(2)
    dist.barrier()
    with pytest.raises(RuntimeError, match="Rank 1 wrote to table 'user'"):
        model.module(*draw(0))


def _before_ddp(rank):
    def load(model):
        if rank == 0:
            model.load_state_dict(Ranker().state_dict(), assign=True)
            model.item.weight.data[5] = 3.0

    def draw_on_each(model):
        for name in TABLES:
            nn.init.normal_(getattr(model, name).weight)

    for prepare in (load, draw_on_each):
        results = []
        for is_sharded in (False, True):
            torch.manual_seed(0)
            model = Ranker()
            if is_sharded:
                fxembed.transform(model, plan=fxembed.plan(model, sharding=SHARDING))
            torch.manual_seed(1 + rank)
            prepare(model)
            train(model := DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1))
            results.append(whole(model))
        assert_close(results[1], results[0])


def _too_large(rank):
    model = pair(SHARDING)[1].module
    rows.available_memory = rows.total_memory = lambda *_: 1000
    with pytest.raises(RuntimeError, match=r"'item'.*do not fit.*fxembed\.save"):
        pickle.dumps(model.item.weight)
    assert is_wrapped(model.item.weight.detach().clone()) and model.item.weight[3].shape == (8,)
    nn.init.normal_(model.item.weight)
    assert len(whole(model)["item.weight"].unique()) == 41 * 8


def _writes_and_limits(rank):
    _writes(rank), _before_ddp(rank), _too_large(rank)


def test_writes_on_one_rank_and_reads_that_do_not_fit():
    on_ranks(2, _writes_and_limits)
