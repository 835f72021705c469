"""Huge tables, threads, long runs, and nowhere to cache."""

import gc
import mmap
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import fxembed
from fxembed.kernels.cpu import compiling, lookup

from ..helpers import Recommender, assert_close, batch, loss_of, tables, twins


def train(model, seeds, optimizer=None):
    optimizer = optimizer or torch.optim.Adagrad(model.parameters(), lr=0.1)
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model(*batch(seed, size=4 + seed % 5))).backward()
        optimizer.step()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is only committed when touched")
@pytest.mark.parametrize(
    ("rows", "width", "kind"),
    [(2**24 + 9, 128, fxembed.optim.RowWiseAdagrad), (2**32 + 9, 1, torch.optim.SGD)],
)
def test_a_table_of_more_than_2_to_the_31_elements(rows, width, kind):
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, 4 * rows * width, mmap.MAP_PRIVATE | no_reserve)
    weight = torch.frombuffer(memory, dtype=torch.float32).view(rows, width)
    used = torch.tensor([0, 8, rows // 2, rows - 10, rows - 9, rows - 1])
    weight[used] = torch.randn(len(used), width)
    small = nn.EmbeddingBag.from_pretrained(weight[used], freeze=False)
    huge = fxembed.transform(nn.EmbeddingBag.from_pretrained(weight, freeze=False), strict=True)
    places, outputs = torch.randint(len(used), (7, 3)), []
    for model, ids in ((small, places), (huge, used[places])):
        outputs.append(model(ids))
        loss_of(outputs[-1]).backward()
        kind(model.parameters(), lr=0.1).step()
    assert_close((outputs[1], weight[used]), (outputs[0], small.weight))
    assert [table["update_fused"] for table in tables(huge).values()] == [True]
    with pytest.raises(IndexError, match=f"Id {rows} is out of range"):
        huge(used[places].fill_(rows))


def test_two_models_in_two_threads():
    pairs = [twins(Recommender(), strict=True) for _ in range(2)]
    config, compiling, stepped = torch._dynamo.config, threading.Event(), threading.Event()
    before = config.recompile_limit

    def wait_for_the_other(gm):
        compiling.set()
        assert stepped.wait(60)

    def step_meanwhile():
        try:
            assert compiling.wait(60)
            train(pairs[0][1], range(3))
        finally:
            stepped.set()
        train(pairs[0][1], range(30))

    train(pairs[0][1], range(3))
    fxembed.transform(pairs[1][1], strict=True, passes=[*fxembed.passes.DEFAULT, wait_for_the_other])
    with ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(step_meanwhile), pool.submit(train, pairs[1][1], range(30))]:
            job.result()
    for steps in (3, 3, 30):
        train(pairs[0][0], range(steps))
    train(pairs[1][0], range(30))
    for plain, fused in pairs:
        assert_close(fused.state_dict(), plain.state_dict())
        assert all(table["update_fused"] for table in tables(fused).values())
        assert "inductor" not in fxembed.explain(fused).graphs
    assert config.recompile_limit == before


def test_steps_leave_nothing_behind():
    model = fxembed.transform(Recommender())
    optimizer = torch.optim.Adagrad(model.parameters())

    def blocks_after(rounds):
        train(model, [*range(50)] * rounds, optimizer)
        gc.collect()
        return sys.getallocatedblocks()

    start = blocks_after(8)
    assert blocks_after(16) - start < 400  # one object a step would be 800


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # how Numba tries a folder; root may write to any
    compiling._warn_of_no_cache.cache_clear()
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        compiled = lookup.pack.__wrapped__(np.float32)
    monkeypatch.setattr(lookup, "pack", lambda _: compiled)
    plain, fused = twins(nn.EmbeddingBag(9, 4))
    ids = torch.randint(9, (3, 2))
    assert_close(fused(ids), plain(ids))
