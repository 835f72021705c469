"""With FSDP2 on the dense layers, training is that of one process. Tables that nothing averages are named."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import is_wrapped

from ..helpers import assert_close, lookups
from ..ranks import on_ranks
from ..sharded import uncaptured, whole


class Net(nn.Module):
    def __init__(self, rows=40, sparse=False):
        super().__init__()
        self.big, self.small = nn.Embedding(rows, 4), nn.Embedding(10, 4, sparse=sparse)
        self.unused = nn.Embedding(10, 4)
        self.top, self.out = nn.Sequential(nn.Linear(8, 4), nn.Tanh()), nn.Linear(4, 2)

    def forward(self, ids):
        small = self.small(ids % 10) if len(ids) > 2 else torch.ones(len(ids), 4)
        return self.out(self.top(torch.cat([self.big(ids), small], 1))).square().mean()


def transform(model):
    return fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": "replicated", "big": "row_wise"}))


def shard(*modules, **options):
    for module in modules:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)


def ids_of(step, rank, sizes=(6, 6)):
    return torch.randint(40, (sizes[rank],), generator=torch.Generator().manual_seed(2 * step + rank))


def adam(model):
    return [torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)]


def clip(model, limit):
    if isinstance(model.small.weight, DTensor) or not isinstance(model.top[0].weight, DTensor):
        return nn.utils.clip_grad_norm_(model.parameters(), limit)
    # torch cannot scale a plain gradient by a DTensor.
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).full_tensor()
    nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm)
    return norm


def train(model, ranks, make=adam, sizes=(6, 6)):
    """Two passes a step."""
    optimizers = make(model)
    for step in range(4):
        for rank in ranks:
            (model(ids_of(step, rank, sizes)) / len(ranks)).backward()
        if step % 2 and make is adam:
            assert clip(model, 0.01) > 0.01
        for optimizer in optimizers * (step % 2):
            optimizer.step()
            optimizer.zero_grad()


def assert_trains_as_one_process(rank, *steps, sparse=False, **options):
    torch.manual_seed(0)
    model = copy.deepcopy(plain := Net(sparse=sparse))
    for step in steps:
        step(model)
    train(plain, [0, 1], **options)
    train(model, [rank], **options)
    found = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in whole(model).items()}
    assert_close(found, plain.state_dict())
    return model


def dense(model):
    shard(model.top, model.out)


def root(model):
    shard(model.top, model)


def root_without_tables(model):
    shard(model, ignored_params={model.big.weight, model.small.weight, model.unused.weight})


def in_either_order(rank):
    for fsdp in (dense, root, root_without_tables):
        for steps in ((transform, fsdp), (fsdp, fxembed.transform if fsdp is root else transform)):
            model = assert_trains_as_one_process(rank, *steps)
            assert is_wrapped(model.big.weight) == (steps[0] is not root)
            assert lookups(model, ids_of(0, rank))[1] == 0


def test_fsdp_before_or_after_transform():
    on_ranks(2, in_either_order)


@uncaptured
def unusual(rank):
    def sparse_adam(model):
        others = [p for p in model.parameters() if p is not model.small.weight]
        return [torch.optim.SparseAdam([model.small.weight], 0.05, eps=1e-3), torch.optim.SGD(others, 0.1)]

    def row_wise(model):
        return [fxembed.optim.RowWiseAdagrad(model.parameters(), 0.1, eps=1e-3)]

    def lazy_adam(model):
        return [fxembed.optim.LazyAdam(model.parameters(), 0.1, eps=1e-3)]

    assert_trains_as_one_process(rank, transform, dense, sizes=(6, 2))  # rank 1 never looks up `small`
    assert_trains_as_one_process(rank, transform, dense, sparse=True, make=sparse_adam)
    assert_trains_as_one_process(rank, transform, root_without_tables, make=lazy_adam)
    with pytest.raises(ValueError, match=r"table of shape \[10, 4\] that FSDP has taken"):
        assert_trains_as_one_process(rank, transform, root, make=row_wise)
    model = assert_trains_as_one_process(rank, transform, dense, make=row_wise)
    fxembed.restore(model)
    if rank == 0:  # which would wait if it were still averaged
        model.small(torch.tensor([1])).sum().backward()

    with pytest.raises(ValueError, match=r"'big' is sharded .* torch.bfloat16. .* `ignored_params`"):
        shard(transform(Net()), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with torch.device("meta"):
        model = Net()
    dense(model)
    with pytest.raises(ValueError, match=r"'top.0.weight', which is on `meta` and FSDP's"):
        transform(model)
    shard(model := Net(500_000))
    with pytest.warns(UserWarning, match=r"tables \['big'\] are left to FSDP"):
        fxembed.transform(model)


def test_unusual_uses_of_fsdp():
    on_ranks(2, unusual)


@uncaptured
def drifting(rank):
    def warned(wrap, make=torch.optim.SGD, steps=3):
        call, said = wrap(model := transform(Net())), []
        model.unused.requires_grad_(False)
        optimizer = make([model.small.weight, model.out.weight], lr=0.1)
        for step in range(steps):
            optimizer.zero_grad()
            call(ids_of(step, rank)).backward()
            with warnings.catch_warnings(record=True, action="always") as caught:
                optimizer.step()
            said += [str(each.message) for each in caught if "differ" in str(each.message)]
        return said

    def ddp(model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    def only_the_top(model):
        model.top = DistributedDataParallel(model.top)
        return model

    for wrap in (lambda model: model, only_the_top):
        (message,) = warned(wrap)
        assert "replicated tables ['small'] differ" in message
    assert warned(ddp, steps=11) == []
    assert warned(ddp, lambda p, lr: ZeroRedundancyOptimizer(p, torch.optim.SGD, lr=lr), steps=4) == []

    model = fxembed.transform(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4 * rank):  # a rank that trains alone waits for no other
        model(ids_of(step, rank)).backward()
        optimizer.step()
    dist.barrier()


def test_replicas_that_nothing_averages_are_named():
    on_ranks(2, drifting)
