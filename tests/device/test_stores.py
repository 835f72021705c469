"""Dynamic and offloaded tables on the device."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.stores.offloaded.tensor import CachedRows

from .. import dynamic, sharded
from ..helpers import tables
from ..lagging import always_lagging
from ..stores.test_dynamic import OPTIMIZERS
from .models import Many, assert_trains_alike, moved, step
from .running import DEVICE, assert_matches, marks, on_device, there, waits

pytestmark = marks


def raw_ids(rank, offload):
    plain, options = dynamic.RawRanker(), {"dynamic": dynamic.all_dynamic(rows=24, admit=2)}
    torch.manual_seed(0)
    alone = fxembed.transform(copy.deepcopy(plain), plan=fxembed.plan(plain, 1), **options)
    model = DistributedDataParallel(
        moved(plain, offload=dict.fromkeys(dynamic.RAW[1:3] * offload, "cpu"), **options)
    )
    own, its, count = (
        OPTIMIZERS["Adam"](alone.parameters()),
        OPTIMIZERS["Adam"](model.parameters()),
        dist.get_world_size(),
    )
    for seed in range(4):
        ids, tags, _, weights = dynamic.draw(seed, 12)
        tags, weights = tags[:12], weights[:12]
        step(alone, own, ids, tags, torch.arange(12), weights)
        ids, tags, weights = (each.chunk(count)[rank] for each in (ids, tags, weights))
        step(model, its, *there((ids, tags, torch.arange(len(ids)), weights)))
    assert tables(alone)["item"]["dynamic"]["reassigned"]
    assert_matches(dynamic.vectors(model), dynamic.vectors(alone))


@pytest.mark.parametrize(("ranks", "offload"), [(1, False), (2, True)])
def test_dynamic_tables(ranks, offload):
    on_device(raw_ids, offload, ranks=ranks)


def dynamic_waits():
    counts = []
    for count in (1, 4):
        model = moved(
            plain := Many(count), dynamic={f"tables.{at}": fxembed.Dynamic() for at in range(count)}
        )
        optimizer = optim.Adagrad(model.parameters())
        for seed in range(3):
            ids = there(plain.draw(seed) << 20)
            with waits() as seen:
                step(model, optimizer, ids)
        counts.append(len(seen))
    assert counts[0] == counts[1] <= 2


def test_dynamic_tables_share_one_wait():
    on_device(dynamic_waits)


def cached(name):
    plain = Many(2, "mean", padding=2, rows=200)
    with tempfile.TemporaryDirectory() as folder:
        offload = {"tables.0": "cpu", "tables.1": folder}
        model = fxembed.transform(copy.deepcopy(plain), offload=offload).to(DEVICE)
        assert type(model.tables[0].weight.local) is CachedRows
        batches = [
            (plain.draw(seed, 12 if seed == 3 else 4) % (200 if seed % 2 else 15),) for seed in range(6)
        ]
        with always_lagging():
            optimizer = assert_trains_alike(plain, model, OPTIMIZERS[name], batches, clip=True)
        report = tables(model)["tables.0"]
        assert report["lags"] == (name in ("AdamW", "SGD")) and 0 <= report["offload"]["hit_rate"] < 1
        assert report["update_fused"] == (name != "Adadelta")
        fxembed.save(f"{folder}/saved", model, optimizer)
        resumed = moved(Many(2, "mean", padding=2, rows=200), offload=offload)
        fxembed.load(f"{folder}/saved", resumed, its := OPTIMIZERS[name](resumed.parameters()))
        assert all(
            type(t.local) is CachedRows
            for t in its.state[resumed.tables[0].weight].values()
            if hasattr(t, "local")
        )
        for each, its_optimizer in ((model, optimizer), (resumed, its)):
            step(each, its_optimizer, there(batches[1][0]))
        assert_matches(fxembed.full_state_dict(resumed), fxembed.full_state_dict(model))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RowWiseAdagrad", "Adagrad", "Adadelta", "LazyAdam"])
def test_offloaded_tables_train_alike(name):
    on_device(cached, name)


def never_stale():
    plain = Many(1, None, rows=400)
    model = moved(plain, offload={"tables.0": "cpu"})
    own, its = (OPTIMIZERS["Adam"](each.parameters()) for each in (plain, model))
    batches = [plain.draw(seed) for seed in range(8)]
    for number, (ids, ids_there) in enumerate(zip(batches, fxembed.pipeline(model, batches, device=DEVICE))):
        assert_matches(step(model, its, ids_there), step(plain, own, ids))
        rows = batches[(number + 1) % 8][:, 0, 0]  # which are in the cache already
        for weight in (plain.tables[0].weight, model.tables[0].weight) if number > 4 else ():
            weight.data[rows.to(weight.device)] += 1
            if number == 6:
                weight.data.mul_(0.5)
        assert_matches(model.tables[0].weight.data[there(rows)], plain.tables[0].weight.data[rows])
        if number == 4:
            assert tables(model)["tables.0"]["offload"] == {
                "to": "cpu",
                "cached_rows": 40,
                "hit_rate": pytest.approx(0.6),
            }
    with pytest.raises(IndexError, match=r"Id 400 is out of range for table 'tables.0'"):
        model(there(torch.full((2, 1, 3), 400)))
    queries = torch.randn(2, 4)
    assert_matches(
        fxembed.topk(model.tables[0], there(queries), 3), fxembed.topk(plain.tables[0], queries, 3)
    )
    assert_matches(fxembed.changed_rows(model)["tables.0"].rows, plain.tables[0].weight)


def test_the_pipeline_fills_the_cache_and_no_row_is_stale():
    on_device(never_stale)


def planned(rank):
    torch.manual_seed(0)
    plain = sharded.Ranker()
    plan = fxembed.plan(plain, device=DEVICE, memory=2500, sharding={"tags": "replicated"})
    assert plan.offloaded and len(plan.offloaded) < len(sharded.TABLES)
    model = DistributedDataParallel(moved(plain, plan=plan))
    assert {name for name, table in tables(model).items() if table["offload"]} == plan.offloaded
    own, its = (OPTIMIZERS["Adam"](each.parameters()) for each in (plain, model))
    batches = [sharded.draw(2 * number + rank) for number in range(3)]
    for number, args in enumerate(fxembed.pipeline(model, batches, device=DEVICE)):
        step(model, its, *args)
        own.zero_grad()
        sum((plain(*sharded.draw(2 * number + at)) - 1).square().mean() / 2 for at in range(2)).backward()
        own.step()
    assert_matches(fxembed.full_state_dict(model), plain.state_dict())


def test_a_plan_that_offloads_on_two_ranks():
    on_device(planned, ranks=2)


def exported():
    plain = Many(2, "mean", padding=2)
    model = moved(plain, offload={"tables.0": "cpu"})
    with tempfile.TemporaryDirectory() as folder:
        result = fxembed.export(
            model, f"{folder}/model.pt2", (there(plain.draw(0)),), dtype={"tables.1": "int8"}
        )
    assert 0 < result.difference < 0.02 and result.bytes_after < result.bytes_before


def test_export():
    on_device(exported)
