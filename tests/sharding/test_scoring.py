"""Products with sharded tables."""

import functools
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxembed
from fxembed.kernels import scoring

from ..helpers import assert_close, largest_allocation, tables
from ..passes.test_scoring import FUSED, LEFT, notes, scored
from ..ranks import on_ranks
from ..scoring import ITEMS, Scorer, assert_is_the_top, draw, use_small_tiles
from ..sharded import assert_trains_alike, pair


def build(end, items=ITEMS):
    def with_every_parameter(m, h, y):
        result = end(m, h, y)
        loss = result[0].sum() if isinstance(result, tuple) else result.sum()
        return loss + 0 * (m.bias.sum() + m.head.bias.sum() + m.temperature.sum())

    return functools.partial(Scorer, with_every_parameter, items)


def train(model, optimizer, sizes=(6, 9, 4)):
    count = dist.get_world_size()
    for step in range(3):
        batches = [draw(step * count + rank, sizes[rank]) for rank in range(count)]
        optimizer.zero_grad()
        if hasattr(model, "module"):
            model(*batches[dist.get_rank()]).backward()
        else:
            (sum(model(*batch) for batch in batches) / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()


def training(rank, kind, names):
    if "penalised" in names:  # the regulariser, which follows the loss
        warnings.filterwarnings("ignore", "fxembed: part of .* runs eagerly")
    use_small_tiles()
    for name in names:
        plain, model = pair(kind, build(FUSED[name]))
        assert_trains_alike(plain, model, functools.partial(torch.optim.Adam, lr=0.03, eps=1e-3), train)
        with torch.no_grad():
            if rank == 1:
                assert_close(model.module(*draw(0)), plain(*draw(0)))
                assert scored(model.module, *draw(0))
        if kind != "column_wise" and name != "penalised":
            assert not notes(model) and "gathered" not in str(fxembed.explain(model))
            assert tables(model)["item"]["update_fused"] or kind == "table_wise"


@pytest.mark.parametrize(
    ("ranks", "kind", "names"),
    [
        (2, "row_wise", ["tied", "temperature", "twice", "penalised"]),
        (3, "row_wise", ["leading_rows", "later rows"]),
        (2, "table_wise", ["tied"]),
        (2, "column_wise", ["tied"]),
    ],
)
def test_training(ranks, kind, names):
    on_ranks(ranks, training, kind, names)


def traffic(rank):
    scoring._MOST_ROWS = 2048
    plain, model = pair("row_wise", build(FUSED["plain"], 50_000))
    model(*draw(rank)).backward()
    group, weight = model.module.item.weight.store.group, model.module.item.weight
    before = group.bytes_sent
    assert (
        largest_allocation(lambda: model(*draw(rank)).backward()) < weight.nbytes / 3
    )  # DDP has a bucket of a quarter
    assert group.bytes_sent - before < 5000

    ids, targets = draw(rank)
    targets[1] = 50_000 * rank
    with pytest.raises(IndexError, match="Target 50000 is out of bounds"):
        model(ids, targets)
    assert_trains_alike(plain, model, loop=functools.partial(train, sizes=(3, 5)))

    for batch in fxembed.pipeline(model, [draw(rank + step) for step in range(3)]):
        assert_close(loss := model(*batch), plain(*batch))
        loss.backward()
    assert tables(model)["item"]["overlapped"]

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        fxembed.save(f"{folder[0]}/run", model)
        fxembed.load(f"{folder[0]}/run", other := pair("column_wise", build(FUSED["plain"], 50_000))[1])
        assert_close(fxembed.full_state_dict(other), plain.state_dict())
        dist.barrier()


def test_only_queries_travel_and_bad_targets_raise_everywhere():
    on_ranks(2, traffic)


def unfused(rank):
    warnings.filterwarnings("ignore", "fxembed: part of .* runs eagerly")
    plain, model = pair("row_wise", build(LEFT["`tanh` reads"]))
    assert_trains_alike(plain, model, loop=train)
    assert "`tanh` reads them" in notes(model)
    plain, model = pair("row_wise", build(lambda m, h, y: m.head(h)))
    for size, mode in [(2, torch.no_grad), (2, torch.inference_mode), (30, torch.no_grad)]:
        with mode():
            queries = torch.randn(size, 8)
            for product in (lambda m: m.head(queries), lambda m: queries @ m.item.weight[:90].T):  # noqa: B023
                assert_close(product(model.module), product(plain))
        assert ("gathered" in str(fxembed.explain(model))) == (size == 30)


def test_an_unfused_product_gathers_the_logits_or_the_table():
    on_ranks(2, unfused)


def ranking(rank):
    use_small_tiles()
    for kind in ("row_wise", "column_wise", "table_wise", "replicated"):
        for prune in (None, {"item": fxembed.Prune(30)}):
            torch.manual_seed(0)
            plan = fxembed.plan(model := Scorer(FUSED["tied"]), sharding={"item": kind}, prune=prune)
            fxembed.transform(model, plan=plan, prune=prune).eval()
            (plain := Scorer(FUSED["tied"])).load_state_dict(fxembed.full_state_dict(model))
            queries, exclude = torch.randn(5, 8), torch.randint(-20, ITEMS, (5, 40)).clamp(min=-1)
            if rank == 0:
                found = fxembed.topk(model.item, queries, 60, exclude=exclude)
                assert_is_the_top(found, queries, plain.item.weight, exclude)
            if prune:
                assert_close(loss := model(*draw(rank)), plain(*draw(rank)))
                loss.backward()
                (plain(*draw(0)) + plain(*draw(1))).backward()
                rows, store = model.item.pruner.row_of_each_id(), model.item.weight.store
                expected = torch.zeros(30, 8).index_add(0, rows, plain.item.weight.grad / 2)
                assert_close(model.item.weight.grad.local.to_dense(), store.block.of(expected))


def test_topk_and_pruned_tables():
    on_ranks(2, ranking)
