"""Ranks that differ either still agree with one process, or all raise. Each case runs under a timeout."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxembed

from ..helpers import Model, assert_close, lookups
from ..ranks import on_ranks
from ..sharded import Ranker, assert_trains_alike, backward, draw, mixed, pair, whole


def uneven(rank):
    plain, model = pair(mixed() | {"user": "table_wise", "wide": "table_wise", "item": "row_wise"})
    assert_trains_alike(plain, model, sizes=[7, 1, 0])
    assert_trains_alike(
        plain, model, sizes=[7, 1, 0], make=lambda p: torch.optim.Adam(p, eps=1e-3, fused=True)
    )


def test_local_batches_of_n_one_and_none():
    on_ranks(3, uneven)


def with_nothing(rank):
    plain, model = pair(
        dict.fromkeys(["user", "item", "tags", "clicks"], "replicated") | {"wide": "table_wise"}
    )
    assert sorted(model.module.wide.weight.store.group.gather(len(model.module.wide.weight.local))) == [0, 30]
    assert_trains_alike(plain, model)


def test_a_rank_that_owns_no_table():
    on_ranks(2, with_nothing)


def slow_or_eager(rank):
    plain, model = pair(mixed())
    model.register_forward_pre_hook(lambda *_: time.sleep(0.2 * rank))
    assert_trains_alike(plain, model, steps=2)
    if rank:
        torch._dynamo.reset()  # it alone compiles again
    assert_trains_alike(plain, model, steps=2)
    with torch.compiler.set_stance("force_eager" if rank else "default"):
        assert_trains_alike(plain, model, steps=2)
        # One round for each of the eager rank's sharded lookups, and a call for its replicated table.
        assert lookups(model.module, *draw(0))[0] == 5 + rank


def test_one_rank_slow_recompiling_or_eager():
    on_ranks(2, slow_or_eager)


def branching(rank):
    def forward(self, dense, ids, *rest):
        result = self.top(dense)
        for table in [self.user, self.item][: len(ids) - 1]:
            result = result + table(ids[:, 0])
        return result.sum(1)

    def build():
        return Model(forward, user=nn.Embedding(30, 4), item=nn.Embedding(30, 4), top=nn.Linear(2, 4))

    plain, model = pair("row_wise", build)
    for sizes in ([1, 3], [2, 1], [1, 1]):
        assert_trains_alike(
            plain, model, lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3), sizes=sizes, steps=2
        )


def test_ranks_that_look_up_different_tables_or_none():
    on_ranks(2, branching)


def sub_groups(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    if rank < 2:
        with pytest.raises(ValueError, match="process groups"):
            fxembed.transform(Ranker(), process_group=groups[0])
    groups.append(dist.new_group([0, 2]))
    if rank:
        torch.manual_seed(0)
        plain, model = nn.Embedding(30, 4), nn.Embedding(30, 4)
        model.load_state_dict(plain.state_dict())
        fxembed.transform(
            model, plan=fxembed.plan(model, 2, sharding={"": "row_wise"}), process_group=groups[1]
        )
        assert_close(model(torch.tensor([rank, 29])), plain(torch.tensor([rank, 29])))
    dist.barrier()


def test_sub_groups():
    on_ranks(3, sub_groups)


def bad_ids(rank):
    plain, model = pair(mixed())
    optimizer, before = torch.optim.Adagrad(model.parameters()), whole(model)
    for column, stance in ((0, "default"), (3, "default"), (3, "force_eager")):
        dense, ids, *rest = draw(rank)
        ids[2, column] += 99 * rank
        with (
            torch.compiler.set_stance(stance if rank else "default"),
            pytest.raises(IndexError, match=f"out of range for table '{'item' if column else 'user'}'"),
        ):
            model(dense, ids, *rest).sum().backward()
        optimizer.step()
    torch.testing.assert_close(whole(model), before, rtol=0, atol=0)
    assert_trains_alike(plain, model)


def test_a_bad_id_on_one_rank_raises_on_all():
    on_ranks(2, bad_ids)


def mismatched(rank):
    model = Ranker()
    sharding = {"item": ["row_wise", "column_wise"][rank]}
    with pytest.raises(ValueError, match=r"plan for 'item' is row_wise .* on rank 0, but column_wise"):
        fxembed.transform(model, plan=fxembed.plan(model, sharding=sharding))
    with pytest.raises(ValueError, match="plan is for 3 ranks"):
        fxembed.transform(model, plan=fxembed.plan(model, 2 + rank))
    with pytest.raises(ValueError, match=r"pruning of 'item' is .* checksum"):
        fxembed.transform(model, prune={"item": fxembed.Prune(5, counts=torch.arange(41) + rank)})
    model.user = nn.Embedding(30 + rank, 5)
    with pytest.raises(ValueError, match=r"user.weight is a \[30, 5\] .* on rank 0, but a \[31, 5\]"):
        fxembed.transform(model)
    assert {type(p) for p in model.parameters()} == {nn.Parameter} and "forward" not in vars(model)


def test_different_models_or_plans_are_refused_on_all_ranks():
    on_ranks(2, mismatched)


def killed(rank):
    _, model = pair(mixed())
    backward(model, 0)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="Another rank has died"):
        model.module(*draw(1))


def test_a_killed_rank():
    on_ranks(2, killed, killed=[1])


def evaluating(rank):
    plain, model = pair(mixed())
    with torch.no_grad():
        batch = draw(3, 0 if rank else 6)
        assert_close(model.module(*batch), plain(*batch))
    output = model.module(*draw(0))
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 0 is in a backward pass, but rank 1 is in a forward"):
            output.sum().backward()
    else:
        with pytest.raises(RuntimeError, match="out of step"):
            model.module(*draw(0))
    dist.barrier()


def test_evaluation_on_one_rank_and_a_skipped_backward():
    on_ranks(2, evaluating)
