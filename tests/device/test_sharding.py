"""Several ranks, with their tables on the device."""

import copy
import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import fxembed

from ..helpers import Model, tables
from ..sharded import Ranker, draw, mixed
from .models import Many, moved, step
from .running import DEVICE, assert_matches, marks, on_device, simulated_only, there, waits

pytestmark = marks
ADAGRAD = partial(optim.Adagrad, lr=0.1, eps=1e-3)


def sharded(plain, sharding, prune=None):
    plan = fxembed.plan(plain, sharding=sharding, prune=prune)
    return DistributedDataParallel(moved(plain, plan=plan, prune=prune))


def assert_trains_alike(plain, model, make, draw, steps=2, clip=False):
    own, its, count = make(plain.parameters()), make(model.parameters()), dist.get_world_size()
    for number in range(steps):
        batches = [draw(number * count + rank) for rank in range(count)]
        step(model, its, *there(batches[dist.get_rank()]), clip=clip)
        own.zero_grad()
        (sum((plain(*args) - 1).square().mean() for args in batches) / count).backward()
        if clip:
            nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        own.step()
    assert_matches(fxembed.full_state_dict(model), fxembed.full_state_dict(plain))
    return its


def training(rank, shift):
    model = sharded(plain := Ranker(), mixed(shift))
    assert_trains_alike(plain, model, ADAGRAD, draw, clip=True)
    optimizer = assert_trains_alike(plain, model, partial(fxembed.optim.PartialRowWiseAdam, eps=1e-3), draw)

    resumed = sharded(Ranker(), mixed(shift + 1))
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(path := [folder])
        fxembed.save(path[0], model, optimizer)
        fxembed.load(path[0], resumed, fxembed.optim.PartialRowWiseAdam(resumed.parameters()))
        assert_matches(fxembed.full_state_dict(resumed), plain.state_dict())


@pytest.mark.parametrize(("ranks", "shift"), [(1, 0), (2, 0), (2, 2)])
def test_training_and_checkpoints(ranks, shift):
    on_device(training, shift, ranks=ranks)


def pruning(rank):
    plain, kinds = Many(3, "mean", padding=2), ["row_wise", "table_wise", "replicated"]
    prune = {f"tables.{at}": fxembed.Prune(20, interval=2) for at in range(3)}
    model = sharded(plain, dict(zip(prune, kinds)), prune)
    alone = fxembed.transform(copy.deepcopy(plain), prune=prune, plan=fxembed.plan(plain, 1, prune=prune))
    own, its = ADAGRAD(alone.parameters()), ADAGRAD(model.parameters())
    for seed in range(3):
        step(alone, own, ids := plain.draw(seed, 8))
        step(model, its, there(ids.chunk(2)[rank]))
    assert_matches(fxembed.full_state_dict(model), fxembed.full_state_dict(alone))


def test_pruning():
    on_device(pruning, ranks=2)


def few_waits(rank, mode):
    """Twenty-six tables of every kind, of which some are pruned."""
    plain, kinds = Many(26, mode, padding=2), ["row_wise", "column_wise", "table_wise", "replicated"]
    sharding = {f"tables.{at}": kinds[at % 4] for at in range(26)}
    for prune, most in ((None, 1), ({f"tables.{at}": fxembed.Prune(20) for at in range(8)}, 2)):
        model, ids = sharded(plain, sharding, prune), there(plain.draw(rank))
        optimizer = fxembed.optim.RowWiseAdagrad(
            [p for n, p in model.named_parameters() if _is_sharded(n, sharding)]
        )
        step(model, optimizer, ids)
        step(model, optimizer, ids)
        with waits() as seen:
            step(model, optimizer, ids, clip=mode is None)
        assert len(seen) == most, seen


def _is_sharded(name, sharding):
    return sharding.get(name.removeprefix("module.").removesuffix(".weight")) != "replicated"


@simulated_only
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("mode", ["mean", None])
def test_a_step_waits_at_most_twice(mode):
    on_device(few_waits, mode, ranks=2)


def one_order(rank):
    """Rank 1 reaches the table's gradient at another place among DDP's buckets, or never."""

    def forward(self, x, ids):
        hidden, rows = self.bottom(x), self.table(ids)
        return self.top(hidden), (rows * hidden[:, :4]).sum(1)

    plain = Model(forward, bottom=nn.Linear(8, 8), table=nn.EmbeddingBag(60, 4), top=nn.Linear(8, 8))
    plan = fxembed.plan(plain, sharding={"table": "row_wise"})
    model = DistributedDataParallel(moved(plain, plan=plan), bucket_cap_mb=1e-5)
    x, ids = torch.randn(4, 8), torch.randint(60, (4, 3))
    for _ in range(3):
        for each in (plain, model):
            each.zero_grad()
        main, auxiliary = model(*there((x, ids)))
        (main.sum() if rank else main.sum() + auxiliary.sum()).backward()
    main, auxiliary = plain(x, ids)
    (main.sum() + auxiliary.sum() / 2).backward()
    assert_matches([p.grad.clone() for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_all_ranks_issue_collectives_in_one_order():
    on_device(one_order, ranks=2)


def by_default(rank):
    from .simulator import collectives

    with torch.device("meta"):
        model = Many(2, rows=5000)
    dist.group.WORLD.bound_device_id = DEVICE
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as made:
        fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": "row_wise"}))
    assert {call.kwargs["backend"] for call in made.call_args_list} == {"gloo"}
    model(there(model.draw(rank))).sum().backward()
    assert collectives.log[-3:] == ["all_to_all on group 0"] * 3


@simulated_only
def test_with_no_backend_named_rows_go_over_the_devices_own():
    on_device(by_default, ranks=2, backend=None)


def sub_group(rank):
    group = dist.new_group([0, 1])
    if rank < 2:  # rank 2 takes no part, so a new communicator that is split from the default would hang
        plan = fxembed.plan(plain := Many(2), 2, sharding={"*": "row_wise"})
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as made:
            model = moved(plain, plan=plan, process_group=group)
        assert {call.kwargs["backend"] for call in made.call_args_list} == {"gloo"}
        assert_matches(model(there(plain.draw(rank))), plain(plain.draw(rank)))
    dist.barrier()


def test_a_sub_group():
    on_device(sub_group, ranks=3)


def sparse_tables(rank):
    plain = Ranker(sparse=True)
    model = DistributedDataParallel(moved(plain))
    assert {table["sharding"] for table in tables(model).values()} == {"table_wise"}
    assert_trains_alike(plain, model, ADAGRAD, draw, steps=1)


def test_the_default_plan_replicates_no_sparse_table():
    on_device(sparse_tables, ranks=2)


def one_reader(rank):
    model = sharded(plain := Many(2), {"*": "row_wise"})
    assert_trains_alike(plain, model, ADAGRAD, lambda seed: (plain.draw(seed),), steps=1)
    step(model, optim.SGD(model.parameters(), 1.0), there(plain.draw(0)))
    step(plain, optim.SGD(plain.parameters(), 1.0), plain.draw(0))
    if rank == 0:
        with torch.no_grad():
            assert_matches(model.module(there(plain.draw(5))), plain(plain.draw(5)))
        assert_matches(model.module.tables[0].weight.clone(), plain.tables[0].weight)
    dist.barrier()


def test_one_rank_reads_while_the_other_is_at_a_barrier():
    on_device(one_reader, ranks=2, timeout=90)


def summed_on_one_holder(rank):
    """Holders sum their pieces at different times, since that depends on what else each has."""
    model = sharded(plain := Many(1, padding=2), {"*": "column_wise"})
    own, its = (fxembed.optim.RowWiseAdagrad(each.parameters(), eps=1e-3) for each in (plain, model))
    for each, ids in ((plain, plain.draw(0)), (model, there(plain.draw(0)))):
        each(ids).sum().backward()
    if rank:
        model.module.tables[0].weight.grad.local.lazy.rows()
    own.step()
    its.step()
    assert_matches(fxembed.full_state_dict(model), plain.state_dict())


def test_a_row_wise_rule_on_columns():
    on_device(summed_on_one_holder, ranks=2)
