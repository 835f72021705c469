"""Tables in memory-mapped files, against the same in RAM."""

import copy
import errno
import gc
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn, optim

import fxembed
from fxembed.stores.offloaded.files import MappedFile
from fxembed.tables.weight import local_of
from fxembed.torch_internals.traps import raw_tensor

from .. import dynamic, sharded
from ..helpers import Recommender, assert_close, batch, largest_allocation, loss_of, tables
from ..lagging import always_lagging
from ..ranks import on_ranks
from .test_dynamic import OPTIMIZERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
TABLES = "user", "item", "tags"


def scratch(folder):
    return sorted(Path(folder).glob("*.scratch"))


def is_in(folder, tensor):
    address = raw_tensor(local_of(tensor)).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return str(folder) in line
    return False


def assert_all_in(folder, weights, optimizer):
    state = [t for w in weights for t in optimizer.state[w].values() if torch.is_tensor(t) and t.dim()]
    assert state and all(is_in(folder, tensor) for tensor in (*weights, *state))


def train(model, optimizer, batches):
    for args in batches:
        optimizer.zero_grad()
        loss_of(model(*args)).backward()
        optimizer.step()


def assert_equal(one, other):
    torch.testing.assert_close(*map(fxembed.full_state_dict, (one, other)), rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_numbers_are_exactly_the_same(tmp_path, name):
    plain = Recommender()
    models = [
        fxembed.transform(copy.deepcopy(plain), offload=o) for o in ({}, dict.fromkeys(TABLES, tmp_path))
    ]
    with always_lagging():
        for model in models:
            for seed in range(2):  # compiling would have the rows catch up
                model(*batch(seed))
            train(model, optimizer := OPTIMIZERS[name](model.parameters()), map(batch, range(5)))
    assert tables(model)["item"]["lags"] == (name in ("Adam", "AdamW", "SGD"))
    assert tables(model)["item"]["offload"] == {"to": str(tmp_path), "cached_rows": None, "hit_rate": 1}
    assert_all_in(tmp_path, model.tables(), optimizer)
    assert_equal(*models)


def test_it_is_built_trained_saved_and_loaded_without_being_in_ram(tmp_path):
    def build(**options):
        torch.manual_seed(0)
        model = fxembed.transform(nn.EmbeddingBag(2**18, 32, device="meta"), **options)
        return model, optim.Adam(model.parameters(), 0.1)

    def run():
        model, optimizer = build(offload={"": tmp_path / "scratch"})
        train(model, optimizer, batches[:2])
        fxembed.save(tmp_path / "saved", model, optimizer)
        resumed.extend(build(offload={"": tmp_path / "scratch"}))
        fxembed.load(tmp_path / "saved", *resumed)
        train(*resumed, batches[2:])

    batches, resumed = torch.randint(2**18, (4, 1, 16, 3)), []
    assert largest_allocation(run) < 2**23
    assert_all_in(tmp_path, [resumed[0].weight], resumed[1])
    train(*(expected := build()), batches)
    assert_close(resumed[0].weight.detach().local, expected[0].weight.detach())


@pytest.mark.parametrize(
    "options", [{"dynamic": dynamic.all_dynamic(admit=2)}, {"prune": {"item": fxembed.Prune(9, 2)}}]
)
def test_with_tables_that_map_ids(tmp_path, options):
    plain, draw = (dynamic.RawRanker(), dynamic.draw) if "dynamic" in options else (Recommender(), batch)
    models = [fxembed.transform(copy.deepcopy(plain), offload=o, **options) for o in ({}, {"item": tmp_path})]
    for model in models:
        batches = fxembed.pipeline(model, list(map(draw, range(6))))
        train(model, optimizer := OPTIMIZERS["Adam"](model.parameters()), batches)
    assert_all_in(tmp_path, [model.item.weight], optimizer)
    assert_equal(*models)
    gc.collect()
    assert len(scratch(tmp_path)) == 3


def asked_rows(model, batches):
    """For each step, the rows whose pages had been asked for before it began."""
    asked, seen = set(), []
    with (
        mock.patch.object(MappedFile, "share_in_memory", lambda *_: 0),
        mock.patch.object(MappedFile, "ask_for", lambda _, rows: asked.update(rows.tolist())),
    ):
        for ids in fxembed.pipeline(model, batches):
            seen.append(set(asked))
            model(ids).sum().backward()
    return seen


def test_the_pipeline_asks_for_the_next_batchs_pages(tmp_path):
    model = fxembed.transform(nn.Sequential(nn.EmbeddingBag(40, 4)), offload={"0": tmp_path})
    assert asked_rows(model, list(torch.arange(40).view(5, 4, 2)))[-1] == set(range(40))


def test_a_full_disk_raises_with_nothing_changed(tmp_path):
    full = mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    model = Recommender()
    with full, pytest.raises(OSError, match=r"'item' needs a further 25\.6 kB in .*No space left"):
        fxembed.transform(model, offload={"item": tmp_path})
    assert type(model.item.weight) is nn.Parameter and not scratch(tmp_path)

    model = fxembed.transform(nn.Embedding(4, 4), dynamic={"": fxembed.Dynamic()}, offload={"": tmp_path})
    train(model, optimizer := optim.Adam(model.parameters()), [[torch.arange(4)]])
    before = fxembed.full_state_dict(model)
    real, calls = os.posix_fallocate, []

    def room_for_two(*args):
        calls.append(args)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*args)

    with mock.patch("os.posix_fallocate", room_for_two), pytest.raises(OSError, match="No space"):
        model(dynamic.IDS)
    torch.testing.assert_close(fxembed.full_state_dict(model), before)
    train(model, optimizer, [[dynamic.IDS]])
    assert all(file.stat().st_blocks * 512 >= file.stat().st_size for file in scratch(tmp_path))


def test_the_files_are_scratch_and_one_jobs_alone(tmp_path):
    (tmp_path / "fxembed-rank0-0.scratch").write_text("of a job that was killed")
    (tmp_path / "notes.txt").write_text("the user's")
    model = fxembed.transform(nn.Embedding(40, 4), offload={"": tmp_path})
    assert "no checkpoint" in (tmp_path / "fxembed-rank0.lock").read_text()
    on_ranks(1, _is_refused, tmp_path)
    assert len(scratch(tmp_path)) == 1
    del model
    gc.collect()
    assert not scratch(tmp_path) and (tmp_path / "notes.txt").exists()
    fxembed.transform(nn.Embedding(40, 4), offload={"": tmp_path})


def _is_refused(rank, folder):
    with pytest.raises(FileExistsError, match="Another job has tables in"):
        fxembed.transform(nn.Embedding(40, 4), offload={"": folder})


def test_a_forked_worker_cannot_write_to_the_table(tmp_path):
    model = fxembed.transform(nn.Embedding(40, 4), offload={"": tmp_path})
    before = model.weight.local.clone()
    (worker := multiprocessing.get_context("fork").Process(target=model.weight.local.zero_)).start()
    worker.join(60)
    assert worker.exitcode == 0 and torch.equal(model.weight.local, before) and len(scratch(tmp_path)) == 1


def test_conversions_and_the_ways_out(tmp_path):
    plain = Recommender()
    model = fxembed.transform(copy.deepcopy(plain), offload={"item": tmp_path, "user": "cpu"})
    assert is_in(tmp_path, model.bfloat16().float().item.weight)
    model.load_state_dict(plain.state_dict(), assign=True)
    assert is_in(tmp_path, model.item.weight) and "offloaded to scratch files" in str(fxembed.explain(model))
    fxembed.verify(model, *batch())
    assert_close(copy.deepcopy(model)(*batch()), plain(*batch()))
    assert not is_in(tmp_path, fxembed.restore(model).item.weight)
    assert_equal(model, plain)


@pytest.mark.parametrize(
    ("offload", "message"),
    [
        ({"item": "cuda:0"}, "or a folder"),
        ({"item": ""}, "empty"),
        ({"item": 3}, "maps paths"),
        ({"x": "cpu"}, "no table"),
    ],
)
def test_bad_options_are_named(offload, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fxembed.transform(Recommender(), offload=offload)


def _sharded(rank, folder):
    plain, model = sharded.pair(sharded.mixed(), offload=dict.fromkeys(sharded.TABLES, folder / "scratch"))
    sharded.assert_trains_alike(plain, model, OPTIMIZERS["Adam"])
    assert is_in(folder, model.module.user.weight) and is_in(folder, model.module.clicks.weight)
    fxembed.save(folder / "saved", model)
    fxembed.load(folder / "saved", other := sharded.Ranker())
    assert_close(other.state_dict(), plain.state_dict())

    model = fxembed.transform(nn.Sequential(nn.EmbeddingBag(40, 4)), offload={"0": folder / "scratch"})
    assert tables(model)["0"]["sharding"] == "row_wise"
    assert asked_rows(model, list(torch.arange(40).view(4, 10).T.reshape(5, 4, 2)))[-1] == set(range(20))


def test_on_two_ranks(tmp_path):
    on_ranks(2, _sharded, tmp_path)


def test_a_background_save_copies_no_folder_into_memory(tmp_path):
    model = fxembed.transform(nn.Embedding(50, 4), offload={"": tmp_path / "rows"})
    future = fxembed.save(tmp_path / "saved", model, background=True)
    fxembed.load(tmp_path / "saved", plain := nn.Embedding(50, 4))  # so it is whole already
    future.result()
    assert_close(plain.weight.data, model.weight.data + 0)
