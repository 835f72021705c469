"""The pipeline, whose copies and early work go to a side stream."""

import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim

import fxembed
from fxembed.utils import devices, traverse

from ..helpers import tables
from .models import Many, moved, step
from .running import DEVICE, assert_matches, here, marks, on_device, there, waits

pytestmark = marks


def build(plain):
    if not dist.is_initialized():
        return moved(plain)
    model = moved(plain, plan=fxembed.plan(plain, sharding={"*": "row_wise"}))
    return torch.nn.parallel.DistributedDataParallel(model)


def refilling(batches, buffer):
    for ids in batches:
        yield buffer.copy_(ids)


def loaders(rank=0):
    model = build(plain := Many(2, "mean", padding=2))
    own, its = optim.SGD(plain.parameters(), 0.5), optim.SGD(model.parameters(), 0.5)
    batches = [plain.draw(seed) for seed in range(4)]
    pinned = devices.pinned(batches[0].numel(), torch.int64).view_as(batches[0])
    for loader in (batches, refilling(batches, pinned), refilling(batches, there(batches[0]))):
        losses = [step(model, its, ids) for ids in fxembed.pipeline(model, loader, device=DEVICE)]
        assert_matches(losses, [step(plain, own, ids) for ids in batches])
    assert_matches(fxembed.full_state_dict(model), plain.state_dict())

    with torch.inference_mode():
        outputs = []
        for number, ids in enumerate(fxembed.pipeline(model, iter(batches), device=DEVICE)):
            outputs.append(model(ids.fill_(7) if number == 2 else ids))
        assert all(table["overlapped"] for table in tables(model).values()) or not dist.is_initialized()
        batches[2].fill_(7)
        assert_matches(outputs, list(map(plain, batches)))


def test_loaders_in_one_process():
    on_device(loaders)


def test_loaders_on_two_ranks():
    on_device(loaders, ranks=2)


def moved_in_the_loop(rank):
    model = build(plain := Many(2))
    batches = [plain.draw(seed) for seed in range(4)]
    for loader in (batches, [there(ids).short() for ids in batches]):
        with warnings.catch_warnings(action="ignore"):
            outputs = [model(there(ids).long()) for ids in fxembed.pipeline(model, loader)]
        assert_matches(outputs, list(map(plain, batches)))


def test_a_kernel_never_gets_the_loaders_own_device_or_dtype():
    on_device(moved_in_the_loop, ranks=1)


def early_bad_id(rank):
    model = build(plain := Many(1))
    own, its = optim.SGD(plain.parameters(), 0.5), optim.SGD(model.parameters(), 0.5)
    batches = [plain.draw(seed) for seed in range(7)]
    batches[5][0] = 60
    for number, ids in enumerate(fxembed.pipeline(model, batches, device=DEVICE)):
        with pytest.raises(IndexError, match="Id 60") if number == 5 else nullcontext():
            step(model, its, ids)
            step(plain, own, batches[number])
    assert_matches(fxembed.full_state_dict(model), plain.state_dict())


def test_a_bad_id_in_a_later_batch_cancels_no_update():
    on_device(early_bad_id, ranks=1)


def host_work(rank):
    visits = []
    for count in (2, 12):
        model = build(plain := Many(count))
        optimizer = optim.SGD(model.parameters())
        loop = iter(fxembed.pipeline(model, (plain.draw(seed) for seed in range(9)), device=DEVICE))
        for _ in range(3):
            step(model, optimizer, next(loop))
        with waits() as seen, mock.patch.object(traverse, "slots_of", wraps=traverse.slots_of) as opened:
            step(model, optimizer, next(loop))
        loop.close()
        assert len(seen) <= 1, seen
        visits.append(opened.call_count)
    assert visits[0] == visits[1] < 20


def test_the_hosts_work_does_not_grow_with_the_tables():
    on_device(host_work, ranks=1)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_sparse_tensors_memory_is_kept_for_the_stream(layout):
    from fxembed.pipelining.streams import Copier

    tensor, copier, kept = torch.eye(3).to_sparse(layout=layout), Copier("cpu"), []
    copier._runtime = mock.Mock()
    with mock.patch.object(torch.Tensor, "record_stream", lambda part, stream: kept.append(here(part))):
        copier.take(mock.Mock(), [tensor])
    assert {part.layout for part in kept} == {torch.strided} and kept[-1].tolist() == [1, 1, 1]
    assert len(kept) == (2 if layout == torch.sparse_coo else 3)
