"""The simulated device shows the faults that a GPU would."""

import pytest
import torch
import torch.distributed as dist

from .running import DEVICE, on_device, runtime, simulated_only, waits

pytestmark = simulated_only


def shows_faults():
    x, side = torch.arange(4.0).to(DEVICE), runtime().Stream()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with waits() as seen:
        y = (x * 2).cumsum(0).sort().values[x.long()]
    assert not seen and y.tolist() == [0, 2, 6, 12]
    for use in (x.tolist, x.unique, x.nonzero, x[0].item, lambda: x[x > 1], lambda: x.new_tensor([1, 2])):
        with waits() as seen:
            use()
        assert seen

    with runtime().stream(side):
        early = x + 1
    assert early.clone().cpu().tolist() != [1, 2, 3, 4]  # no wait for the side stream
    for is_recorded in (False, True):
        with runtime().stream(side):
            made = x + 1
        runtime().current_stream().wait_stream(side)
        used = made * 1
        if is_recorded:
            made.record_stream(runtime().current_stream())
        del made
        with runtime().stream(side):
            torch.zeros_like(x).tolist()
        assert (used.tolist() == [1, 2, 3, 4]) == is_recorded

    with pytest.raises(RuntimeError, match="captured"), runtime().graph(runtime().CUDAGraph()):
        x.tolist()


def test_operands_waits_streams_and_graphs():
    on_device(shows_faults)


def keeps_the_rules(rank):
    x, other = torch.ones(2, device=DEVICE), dist.new_group()
    dist.all_reduce(x)
    assert x.tolist() == [2, 2]
    for bad in (torch.ones(2), torch.ones(2).to_sparse()):
        with pytest.raises(RuntimeError, match="dense, contiguous tensors on the device"):
            dist.all_reduce(bad)
    work = dist.all_to_all_single(received := torch.empty_like(x), x, async_op=True)
    assert received.isnan().all()
    with pytest.raises(RuntimeError, match="in flight"):
        dist.all_reduce(x, group=other)
    work.wait()
    assert received.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=f"but rank {1 - rank} starts"):
        dist.all_reduce(x, group=other if rank else None)


def test_collectives():
    on_device(keeps_the_rules, ranks=2)
