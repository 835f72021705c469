"""`changed_rows`: a serving copy that follows the training."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import fxembed

from .. import dynamic, sharded
from ..lagging import always_lagging
from ..ranks import on_ranks


def follow(model, draw, make, all_ids):
    """Returns how many ids were removed."""
    copies, removals, optimizer = {}, 0, make(model.parameters())
    for number in range(7):
        for name, (ids, rows, removed, fallback) in fxembed.changed_rows(model).items():
            served = copies.setdefault(name, {})
            for id_ in removed.tolist():
                del served[id_]
            served.update(zip(ids.tolist(), rows))
            table = getattr(model, "module", model).get_submodule(name)
            ids = (
                all_ids if name in dynamic.RAW and all_ids is not None else torch.arange(table.num_embeddings)
            )
            expected = table.weight.detach()[ids]
            assert torch.equal(torch.stack([served.get(id_, fallback) for id_ in ids.tolist()]), expected)
            removals += len(removed)
        assert not any(len(each.ids) or len(each.removed) for each in fxembed.changed_rows(model).values())
        for seed in range(2):
            optimizer.zero_grad()
            sharded.loss(
                model(*draw(10 * number + 5 * seed + (dist.get_rank() if dist.is_initialized() else 0)))
            ).backward()
            optimizer.step()
    return removals


CASES = {
    "pruned": (
        sharded.Ranker,
        sharded.draw,
        {"prune": {"item": fxembed.Prune(9, 3), "tags": fxembed.Prune(6, 2)}},
        None,
    ),
    "dynamic": (
        dynamic.RawRanker,
        dynamic.draw,
        {"dynamic": dynamic.all_dynamic(rows=20)},
        torch.cat([dynamic.IDS, torch.arange(5)]),
    ),
}


@sharded.uncaptured
def _follow(rank, case):
    build, draw, options, ids = CASES[case]
    model = build()
    if rank is None:
        fxembed.transform(model, **options)
    else:
        plan = fxembed.plan(
            model, sharding=dict(zip(["item", "tags", "user", "clicks"], sharded.KINDS)), **options
        )
        model = nn.parallel.DistributedDataParallel(fxembed.transform(model, plan=plan, **options))
    with always_lagging():
        assert follow(model, draw, lambda p: optim.Adam(p, 0.05), ids)


@pytest.mark.parametrize("case", CASES)
def test_applying_the_changes_reproduces_the_tables(case):
    _follow(None, case)
    on_ranks(2, _follow, case)


def test_it_gives_just_the_rows_that_have_changed_in_any_way():
    model = fxembed.transform(nn.Sequential(nn.Embedding(50, 3)))
    optimizer = optim.SGD(model.parameters(), 0.1)
    first = fxembed.changed_rows(model)["0"]
    assert first.ids.tolist() == list(range(50)) and first.fallback is None
    model(torch.tensor([7, 3, 7])).sum().backward()
    optimizer.step()
    model[0].weight.data.numpy()[20, 1] *= -1
    model[0].weight.data[30] = model[0].weight.data[30].flip(0)
    assert fxembed.changed_rows(model)["0"].ids.tolist() == [3, 7, 20, 30]
