"""`pipeline` hides the exchange of ids, and changes no result."""

import copy
import os
import random
import threading
import time
import warnings
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import fxembed
from benchmarks.third_party import MODELS
from fxembed.sharding.schedule import prefetched_rounds

from ..helpers import Model, assert_close, operators, tables
from ..integration.test_third_party import PACKAGES, SEVERAL_CALLS
from ..ranks import on_ranks
from ..sharded import Ranker, assert_trains_alike, draw, loss, mixed, pair, whole


def batches(count, first=0, last_size=6):
    sizes = [6] * (count - 1) + [last_size]
    return [draw(100 * dist.get_rank() + first + at, size) for at, size in enumerate(sizes)]


def step(model, optimizer, *arguments):
    optimizer.zero_grad()
    value = sum(loss(model(*each)) for each in arguments)
    value.backward()
    optimizer.step()
    return value.item()


def act(action, model, optimizer, batch, feed):
    """One turn of a loop as people write them. Ranks may differ in whether they change the batch."""
    if action == "evaluate":
        with torch.no_grad():
            seen = [model.module(*other).sum().item() for other in feed(batches(2, first=50))]
        return seen, step(model, optimizer, batch)
    if action == "twice":
        return step(model.module, optimizer, batch, batch)
    if action == "change" and dist.get_rank() == 0:
        batch[1].numpy()[0, 0] ^= 1  # unseen by the version counter
    if action == "raise":
        raise KeyError
    return None if action == "skip" else step(model, optimizer, batch)


def run(model, start, epochs, feed):
    model.module.load_state_dict(start)
    optimizer, seen = torch.optim.Adagrad(model.parameters(), 0.1), []
    for actions in epochs:
        with suppress(KeyError):
            for action, batch in zip(actions, feed(batches(max(len(actions), 3), last_size=4))):
                time.sleep(random.Random(len(seen) * 7 + dist.get_rank()).choice([0, 0, 0.01]))
                if action == "break":
                    break
                seen.append(act(action, model, optimizer, batch, feed))
    return seen, whole(model)


def any_loop(rank, schedules):
    plain, model = pair(mixed())
    threads, start = threading.active_count(), plain.state_dict()
    warnings.filterwarnings("ignore", "fxembed: the pipeline hides no wait")
    warnings.filterwarnings("ignore", "fxembed: the replicated tables")  # "twice" goes round DDP
    for epochs in schedules:
        expected = run(model, start, epochs, lambda loader: loader)
        actual = run(model, start, epochs, lambda loader: fxembed.pipeline(model, loader))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=str(epochs))
    model.module(*draw(0))
    ahead = prefetched_rounds(model.module.user.weight.store.group)
    assert (ahead.ready, ahead.upcoming, threading.active_count()) == (None, [], threads)


def test_any_loop_gives_the_same_results_bit_for_bit():
    schedules = [[["train"] * 6] * 2]
    actions = st.sampled_from(["train", "train", "evaluate", "twice", "change", "skip", "break", "raise"])

    @settings(max_examples=40)
    @given(st.lists(st.lists(actions, min_size=2, max_size=6), min_size=1, max_size=3))
    def collect(epochs):
        schedules.append(epochs)

    collect()
    on_ranks(2, any_loop, schedules)


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.tags = nn.Embedding(31, 4), nn.EmbeddingBag(17, 4)
        self.bottom, self.top = nn.Linear(2, 4), nn.Linear(12, 1)
        self.register_buffer("salt", torch.tensor(7))

    def forward(self, batch):
        dense = self.bottom(batch["dense"]).relu()
        tags = fxembed.td_to_kjt(batch, ["tags"])["tags"]
        user = (batch["user"].long() * 2654435761 + self.salt) % 31
        user.clamp_(max=29)
        rows = [dense, self.user(user), self.tags(tags.values() % 17, tags.offsets()[:-1])]
        return self.top(torch.cat(rows, 1)).squeeze(1)


def tensordict(seed):
    from tensordict import TensorDict

    dense, ids, tags, offsets, _ = draw(seed)
    jagged = torch.nested.nested_tensor_from_jagged(
        tags * 1000, torch.cat([offsets, torch.tensor([len(tags)])])
    )
    return TensorDict({"dense": dense, "user": ids[:, 0].float(), "tags": jagged}, [6])


def timeline(rank, compile):
    plain, model = pair("row_wise", Hashed, compile=compile)
    assert_trains_alike(plain, model, draw=lambda seed, size: (tensordict(seed),))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = fxembed.pipeline(model, [(tensordict(10 * rank + at), at) for at in range(4)], lambda b: (b[0],))
    assert len(loader) == 4

    def epoch():
        for batch, _ in loader:
            with torch.profiler.record_function("forward"):
                value = loss(model(batch))
            with torch.profiler.record_function("backward"):
                value.backward()
            optimizer.step()

    epoch()
    with torch.profiler.profile() as profile:
        epoch()
    spans = {}
    for event in sorted(profile.events(), key=lambda event: event.time_range.start):
        spans.setdefault(event.name.removeprefix("fxembed::"), []).append(event.time_range)
    assert len(spans["input_stage"]) == len(spans["route_ids"]) == 4  # once for each batch
    sizes_then_ids = spans["exchange_ids"]
    for at, (forward, backward) in enumerate(zip(spans["forward"], spans["backward"][:3])):
        # Both rounds for the next batch have started, while this one's own are long over.
        assert sum(span.start < backward.start for span in sizes_then_ids) == 2 * (at + 2)
        assert spans["input_stage"][at + 1].end < forward.start
        for half, dense in (("rows", "aten::addmm"), ("gradients", "aten::mm")):
            sent = spans[f"exchange_{half}"][at].end
            awaited = next(span.start for span in spans[f"wait_{half}"] if span.start > sent)
            assert any(sent < span.start < awaited for span in spans[dense]), half
    assert [table["overlapped"] for table in tables(model.module).values()] == [True, True]
    report = fxembed.explain(model.module)
    assert len(report.graphs) <= 2 and not report.to_dict()["notes"]  # though the numbers of ids vary


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.sampled(every=2)
def test_the_next_batchs_exchange_starts_before_this_ones_backward_ends(compile):
    pytest.importorskip("tensordict")
    on_ranks(2, timeline, compile)


def held_back(rank):
    def forward(self, dense, ids, *rest):
        chosen = self.chosen(self.gate(dense).argmax(1))
        noisy = self.noisy(torch.where(torch.rand(len(ids)) < 2, ids[:, 1], 0))
        self.clock += 1
        return (chosen + noisy + self.free(ids[:, 0] % 9) + self.timed(ids[:, 2] + self.clock * 0)).sum(1)

    def build():
        parts = {name: nn.Embedding(30, 4) for name in ("chosen", "noisy", "free", "timed")}
        model = Model(forward, **parts, gate=nn.Linear(2, 5).requires_grad_(False), scale=nn.Linear(1, 1))
        model.register_buffer("clock", torch.tensor(0))
        model.gate.weight.requires_grad_(True)
        return model

    plain, model = pair("table_wise", build)
    loader = fxembed.pipeline(model, batches(5))
    for batch in loader:
        assert_close(model.module(*batch), plain(*batch))
    report = tables(model.module)
    assert [name for name, table in report.items() if table["overlapped"]] == ["free"]
    for name, words in {"chosen": "'gate.weight'", "noisy": "`rand`", "timed": "in place"}.items():
        assert (
            words in report[name]["overlap_reason"] and "test_pipeline.py:" in report[name]["overlap_reason"]
        )

    with pytest.warns(UserWarning, match="hides no wait"):
        for dense, ids, *_ in fxembed.pipeline(model, batches(8)):
            assert_close(model.module(dense, ids.flip(0)), plain(dense, ids.flip(0)))
    assert "keep differing" in tables(model.module)["free"]["overlap_reason"]
    for dense, ids, *_ in fxembed.pipeline(model, batches(4), lambda batch: (batch[0], batch[1].flip(0))):
        assert_close(model.module(dense, ids.flip(0)), plain(dense, ids.flip(0)))
    assert tables(model.module)["free"]["overlapped"]


def test_what_cannot_go_early_still_works_and_says_why():
    on_ranks(2, held_back)


def ends(rank, sharding):
    plain, model = pair(sharding)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loader in (batches(3 + 2 * rank), iter(batches(3 + 2 * rank))):
        with pytest.warns(UserWarning, match="after 3 batches, since rank 0 .* left: 2 on rank 1"):
            assert len([step(model, optimizer, batch) for batch in fxembed.pipeline(model, loader)]) == 3
    assert list(fxembed.pipeline(model, [])) == []

    def failing():
        yield from batches(2)
        if rank:
            raise ValueError("a torn file")
        yield draw(0)

    done = []
    with pytest.raises(ValueError, match="a torn file"):
        done.extend(step(model, optimizer, batch) for batch in fxembed.pipeline(model, failing()))
    assert len(done) == 2
    if sharding != "replicated":
        loader = batches(4)
        loader[2][1][0, 0] = 99 * rank
        with pytest.raises(IndexError, match="Id 99 is out of range for table 'user'"):
            done.extend(step(model, optimizer, batch) for batch in fxembed.pipeline(model, loader))
        assert len(done) == 4  # it is raised at its own batch
    assert_trains_alike(plain, model)


@pytest.mark.parametrize("sharding", [mixed(), "replicated"], ids=["sharded", "replicated"])
@pytest.mark.sampled(every=2)
def test_ranks_stop_together(sharding):
    on_ranks(2, ends, sharding)


def one_rank_eager(rank):
    plain, model = pair(mixed())
    with torch.compiler.set_stance("force_eager" if rank else "default"):
        expected = run(model, plain.state_dict(), [["train"] * 5], lambda loader: loader)
        actual = run(
            model, plain.state_dict(), [["train"] * 5], lambda loader: fxembed.pipeline(model, loader)
        )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_with_one_rank_eager():
    on_ranks(2, one_rank_eager)


def zoo(rank, names):
    """With all tables sharded, on one rank, but for those whose weights the model reads directly."""
    warnings.simplefilter("ignore")
    for name in names:
        (plain, batch), (model, _) = MODELS[name](), MODELS[name]()
        sharding = {}
        for path in fxembed.plan(model, 1).placements:
            with suppress(ValueError):
                fxembed.plan(model, 1, example=batch(7), sharding={path: "table_wise"})
                sharding[path] = "table_wise"
        fxembed.transform(model, plan=fxembed.plan(model, 1, sharding=sharding or {"*": "replicated"}))
        for arguments in fxembed.pipeline(model, [batch(7)] * 3):
            results = []
            for each in (plain, model):
                torch.manual_seed(0)
                counts = operators(lambda: results.append(tree_leaves(each(*arguments))))  # noqa: B023
            assert_close(results[1], results[0])
        if sharding:
            assert (counts["fxembed::lookup"], counts["fxembed::input_stage"]) == (1, 0), name
            assert all(table["overlapped"] for table in tables(model).values() if table["fused"]), name


@pytest.mark.exhaustive
def test_third_party_models_overlap():
    """A few of each library; `ZOO=all` takes every one that makes one batched call."""
    names = [name for name in MODELS if name not in SEVERAL_CALLS]
    for package in PACKAGES.values():
        pytest.importorskip(package)
    on_ranks(1, zoo, names if os.environ.get("ZOO") == "all" else names[::-7], timeout=500)


def test_in_one_process_it_only_yields_the_batches():
    model = fxembed.transform(copy.deepcopy(plain := Ranker()))
    loader = [draw(seed) for seed in range(3)]
    for batch, given_batch in zip(fxembed.pipeline(model, loader), loader, strict=True):
        assert batch is given_batch
        assert_close(model(*batch), plain(*batch))
    assert "would not pay" in tables(model)["user"]["overlap_reason"]
    copied = next(iter(fxembed.pipeline(model, [{"x": (torch.ones(2), "text")}], device="meta")))
    assert copied["x"][0].is_meta and copied["x"][1] == "text"


def test_in_one_process_much_work_on_ids_goes_to_a_thread(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    plain = Model(lambda self, ids: self.table((ids * 31 + 7) % 11), table=nn.EmbeddingBag(11, 2))
    model, threads = fxembed.transform(copy.deepcopy(plain)), threading.active_count()
    for ids in fxembed.pipeline(model, [torch.randint(99, (20, 20_000)) for _ in range(4)]):
        counts = operators(lambda ids=ids: assert_close(model(ids), plain(ids)))
    assert not counts["fxembed::input_stage"] and tables(model)["table"]["overlapped"]
    assert threading.active_count() == threads


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="needs a transformed model"):
        fxembed.pipeline(Ranker(), [])
    model = fxembed.transform(Ranker())
    with pytest.raises(TypeError, match="must return a tuple"):
        list(fxembed.pipeline(model, [draw(0)], inputs=lambda batch: batch[0]))
    assert len(list(fxembed.pipeline(model, (row.add_(1) for row in torch.zeros(3, 2))))) == 3
