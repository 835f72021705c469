"""Dynamic tables on several ranks, against one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import ShardedReadError

from ..dynamic import IDS, RAW, RankerByHand, RawRanker, all_dynamic, draw, vectors
from ..helpers import assert_close, tables
from ..ranks import on_ranks
from ..sharded import KINDS, loss, uncaptured
from ..stores.test_dynamic import OPTIMIZERS


def sharded(kinds, plain=None, **options):
    torch.manual_seed(0)
    model, dynamic = copy.deepcopy(plain or RawRanker()), options.pop("dynamic")
    plan = kinds and fxembed.plan(model, sharding=dict(zip(RAW, kinds)), dynamic=dynamic)
    return DistributedDataParallel(fxembed.transform(model, plan=plan, dynamic=dynamic, **options))


def alone(plain, dynamic):
    torch.manual_seed(0)
    return fxembed.transform(copy.deepcopy(plain), plan=fxembed.plan(plain, 1), dynamic=dynamic)


def joined(batches):
    ids, tags, offsets, weights = zip(*batches)
    starts = torch.tensor([0, *map(len, tags)]).cumsum(0)
    return (
        torch.cat(ids),
        torch.cat(tags),
        torch.cat(list(map(torch.add, offsets, starts))),
        torch.cat(weights),
    )


def train(model, optimizer, steps, first=0, piped=False):
    """On the same six batches a step, however many ranks share them."""
    count, rank = (dist.get_world_size(), dist.get_rank()) if hasattr(model, "module") else (1, 0)
    batches = [
        joined([draw(6 * step + at, 2) for at in range(rank, 6, count)])
        for step in range(first, first + steps)
    ]
    for batch in fxembed.pipeline(model, batches) if piped else batches:
        optimizer.zero_grad()
        output = model(batch)[0] if isinstance(model, RankerByHand) else model(*batch)
        (loss(output) * count).backward()
        optimizer.step()


def _every_plan(rank):
    plans = [None, KINDS, ["row_wise", "replicated", "row_wise", "column_wise"], KINDS[::-1]]
    for kinds, name, admit in zip(plans, ["LazyAdam", "Adam", "RowWiseAdagrad", "Adagrad"], [3, 1, 2, 2]):
        model = sharded(kinds, plain := RawRanker(), dynamic=all_dynamic(admit=admit))
        by_hand = RankerByHand(plain, model, admit)
        train(by_hand, OPTIMIZERS[name](plain.parameters()), 5)
        train(model, OPTIMIZERS[name](model.parameters()), 5, piped=kinds is None)
        assert_close(vectors(model), by_hand.vectors())
        if rank:  # alone
            with torch.no_grad():
                assert_close(model.module(*draw(99)), plain(*draw(99)))
        held, count = (
            torch.tensor(tables(model)["clicks"]["dynamic"]["ids"]),
            len(by_hand.tables["clicks"].rows),
        )
        if kinds is None:
            assert tables(model)["clicks"]["sharding"] == "row_wise" and 0 < held < count
            dist.all_reduce(held)
            assert held == count


def test_every_plan_trains_as_a_dict_would():
    on_ranks(2, _every_plan)


@uncaptured
def _resume(rank, folder, first, options, kinds):
    torch.manual_seed(3)
    plain, dynamic = RawRanker(), all_dynamic(**options)
    one = alone(plain, dynamic)
    train(one, OPTIMIZERS["Adam"](one.parameters()), first + 5)
    model = sharded(kinds, RawRanker() if first else plain, dynamic=dynamic)
    optimizer = OPTIMIZERS["Adam"](model.parameters())
    if first:
        fxembed.load(folder, model, optimizer)
    train(model, optimizer, 5, first)
    assert_close(vectors(model), vectors(one))
    fxembed.save(folder, model, optimizer)
    fxembed.load(folder, other := alone(RawRanker(), dynamic))
    assert_close(vectors(other), vectors(one))
    assert "rows" not in options or tables(one)["item"]["dynamic"]["reassigned"]


@pytest.mark.parametrize("options", [{"admit": 2}, {"rows": 20}], ids=["admit", "cap"])
def test_results_and_checkpoints_do_not_depend_on_the_ranks(tmp_path, options):
    on_ranks(2, _resume, tmp_path, 0, options, KINDS)
    on_ranks(3, _resume, tmp_path, 5, options, None)


@uncaptured
def _whole(rank):
    plain, dynamic = RawRanker(), all_dynamic(admit=2)
    model, one = (
        sharded(["row_wise", "row_wise", "table_wise", "column_wise"], plain, dynamic=dynamic),
        alone(plain, dynamic),
    )
    for each in (model, one):
        optimizer, bare = OPTIMIZERS["Adam"](each.parameters()), getattr(each, "module", each)
        bare.item.weight.data[IDS[20:30]] = 0.25
        train(each, optimizer, 3)
        (bare.item.weight.square().sum() + bare.user.weight.norm()).backward()
        torch.nn.utils.clip_grad_norm_([bare.item.weight, bare.user.weight], 1)
        optimizer.step()
    assert_close(vectors(model), vectors(one))
    queries = torch.randn(2, 6)
    assert_close(
        *(
            fxembed.topk(each.item, queries, 4, exclude=IDS[None, :5].repeat(2, 1))
            for each in (model.module, one)
        )
    )
    for other in (alone(RawRanker(), dynamic), sharded(None, dynamic=dynamic).module):
        other.load_state_dict(fxembed.full_state_dict(model))
        assert_close(vectors(other), vectors(one))
    with pytest.raises(ShardedReadError, match=r"'user' is dynamic.*fxembed\.save"):
        torch.save(model.state_dict(), io.BytesIO())
    assert_close(vectors(fxembed.restore(model.module)), vectors(one))


def test_its_weight_and_the_ways_out():
    on_ranks(2, _whole)
