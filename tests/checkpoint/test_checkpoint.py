"""A run that is saved and loaded, under any plan, goes on as if uninterrupted."""

import copy
import errno
import json
import os
import pickle
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.checkpoint import chunks, folder
from fxembed.optim import LazyAdam, PartialRowWiseAdam, RowWiseAdagrad
from fxembed.tables.weight import TableWeight, local_of

from ..helpers import Model, assert_close
from ..ranks import on_ranks
from ..sharded import KINDS, Ranker, draw, loss, mixed

OPTIMIZERS = {
    "adagrad": lambda p: [optim.Adagrad(p, 0.1, eps=1e-3, lr_decay=0.1)],
    "row_wise": lambda p: [RowWiseAdagrad(p, 0.1, eps=1e-3)],
    "partial": lambda p: [PartialRowWiseAdam([{"params": p[:2], "lr": 0.03}, {"params": p[2:]}], eps=1e-3)],
    "adamw": lambda p: [optim.AdamW(p, 0.01, eps=1e-3, fused=True)],
    "two": lambda p: [LazyAdam(p[:3], 0.01, eps=1e-3), optim.SGD(p[3:], 0.1, momentum=0.9)],
}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def sharded(sharding, model=None, **options):
    model = model or Ranker()
    plan = fxembed.plan(model, options.pop("count", None), sharding=sharding)
    return fxembed.transform(model, plan=plan, **options)


def batch(seed):
    """Always of one shape, which is compiled once."""
    dense, ids, *_ = draw(seed)
    return dense, ids, ids.flatten() % 21, torch.arange(0, 24, 4), ids.flatten() / 30


def train(model, optimizers, steps, rank=0, count=1):
    """Each step has six batches, however many ranks share them, and lowers the learning rate."""
    for step in steps:
        model.zero_grad()
        for at in range(rank, 6, count):
            (loss(model(*batch(6 * step + at))) * count / 6).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.8


def one_leg(rank, root, sharding, steps):
    torch.manual_seed(0)
    start = Ranker().state_dict()
    model = DistributedDataParallel(sharded(sharding))
    with mock.patch.object(chunks, "CHUNK_BYTES", 100):
        for name, make in OPTIMIZERS.items():
            optimizers = make(list(model.parameters()))
            if steps.start:
                assert fxembed.load(root / name, model, optimizers) == {"step": steps.start}
            else:
                model.module.load_state_dict(start)
            train(model, optimizers, steps, rank, dist.get_world_size())
            fxembed.save(root / name, model, optimizers, extra={"step": steps.stop})


@pytest.mark.exhaustive
def test_resuming_on_two_then_three_then_one_rank_equals_an_unbroken_run(tmp_path):
    on_ranks(2, one_leg, tmp_path, mixed(0), range(2))
    on_ranks(3, one_leg, tmp_path, mixed(1), range(2, 4))
    model = fxembed.transform(Ranker())
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(0)
        unbroken = make(list((plain := Ranker()).parameters()))
        train(plain, unbroken, range(6))
        resumed = make(list(model.parameters()))
        assert fxembed.load(tmp_path / name, model, resumed) == {"step": 4}
        train(model, resumed, range(4, 6))
        assert_close(model.state_dict(), plain.state_dict())
        for ours, theirs in zip(resumed, unbroken):
            assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
            assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


def stepped(model, make=lambda p: PartialRowWiseAdam(p, 0.1)):
    """An optimizer with state, from a step on the tables alone, which compiles nothing."""
    optimizer = make(model.parameters())
    sum(table(torch.arange(len(table.weight))).sin().sum() for table in (model.user, model.item)).backward()
    optimizer.step()
    return optimizer


def parts(model, optimizer):
    """Copies of what this rank holds."""
    held = {"model": model.state_dict(), **optimizer.state_dict()["state"]}
    return {at: {k: copy.deepcopy(local_of(v)) for k, v in values.items()} for at, values in held.items()}


def between_all_kinds(rank, root):
    torch.manual_seed(0)
    expected = parts(plain := Ranker(), optimizer := stepped(plain))
    fxembed.save(root / f"plain{rank}", plain, optimizer)  # each rank by itself
    for saved in KINDS:
        model = sharded({"*": saved})
        fxembed.load(root / "plain0", model, optimizer := PartialRowWiseAdam(model.parameters()))
        with mock.patch.object(chunks, "CHUNK_BYTES", 50):
            fxembed.save(root / saved, model, optimizer)
        for loaded in KINDS:
            model = sharded({"*": loaded})
            fxembed.load(root / saved, model, optimizer := PartialRowWiseAdam(model.parameters()))
            assert isinstance(optimizer.state[model.user.weight]["exp_avg_sq"], TableWeight) == (
                loaded != KINDS[3]
            )
            assert_equal(fxembed.full_state_dict(model), expected["model"])
            fxembed.save(root / "again", model, optimizer)
            fxembed.load(
                root / "again", plain := Ranker(), optimizer := PartialRowWiseAdam(plain.parameters())
            )
            assert_equal(parts(plain, optimizer), expected)


def test_every_kind_of_sharding_loads_every_other(tmp_path):
    on_ranks(2, between_all_kinds, tmp_path)
    tensors = dcp.FileSystemReader(current(tmp_path / "column_wise")).read_metadata().state_dict_metadata
    assert tensors["optimizer0/item.weight/exp_avg_sq"].size == (41,)
    assert max(chunk.sizes.numel() for chunk in tensors["item.weight"].chunks) * 4 <= 50
    torch.manual_seed(0)
    stepped(plain := Ranker())
    with pytest.warns(UserWarning, match="single process"):  # torch's own reader knows the names
        dcp.load(state := Ranker().state_dict(), checkpoint_id=current(tmp_path / "row_wise"))
    assert_equal(state, plain.state_dict())


def current(path):
    return path / folder.read_manifest(path).save


def whole_and_wrapped(rank, root):
    torch.manual_seed(0)
    plain, model = Ranker(), sharded(mixed())
    model.load_state_dict(plain.state_dict())
    model.top = torch.compile(model.top)
    wrapped = torch.compile(DistributedDataParallel(model))
    Ranker().load_state_dict(full := fxembed.full_state_dict(wrapped))
    assert_equal(full, plain.state_dict())
    assert {type(value) for value in full.values()} == {torch.Tensor}
    full["bottom.bias"].zero_()
    assert_equal(fxembed.full_state_dict(wrapped, rank=1), plain.state_dict() if rank == 1 else {})
    with pytest.raises(ValueError, match="rank=3 is not one of the 3"):
        fxembed.full_state_dict(wrapped, rank=3)
    fxembed.save(root / "wrapped", wrapped, optim.Adagrad(wrapped.named_parameters(), 0.5))
    other = DistributedDataParallel(Ranker())
    fxembed.load(root / "wrapped", other, optimizer := optim.Adagrad(other.module.named_parameters()))
    assert_equal(other.module.state_dict(), plain.state_dict())
    assert [optimizer.param_groups[0][key] for key in ("lr", "param_names")] == [0.5, list(full)]

    with torch.device("meta"):
        blank = Ranker()
    early = optim.Adagrad(blank.parameters(), initial_accumulator_value=2)
    with pytest.raises(ValueError, match=r"'user.weight' is on the meta device"):
        fxembed.load(root / "wrapped", blank, early)
    fxembed.save(root / "early", sharded(mixed(), blank), early)
    fxembed.load(root / "early", plain, optimizer := optim.Adagrad(plain.parameters()))
    assert_equal(optimizer.state[plain.user.weight]["sum"], torch.full((30, 5), 2.0))

    group = dist.new_group([1, 2])
    for kind in ("row_wise", "replicated") if rank else ():
        model = sharded({"*": kind}, count=2, process_group=group)
        fxembed.load(root / "wrapped", model)
        fxembed.save(root / "group", model)
        fxembed.load(root / "group", plain)
        assert_equal(plain.state_dict(), other.module.state_dict())


def test_wrappers_whole_states_meta_and_a_subgroup(tmp_path):
    on_ranks(3, whole_and_wrapped, tmp_path)


def dies_saving(rank, path, victim, where):
    model = sharded(mixed())
    fxembed.load(path, model, optimizer := PartialRowWiseAdam(model.parameters()))
    model.load_state_dict(Ranker().state_dict())
    owner, name, calls = {"chunks": (torch, "save", 4), "switch": (os, "replace", 1)}[where]
    original, seen = getattr(owner, name), []

    def dying(*args):
        seen.append(args)
        if rank == victim and len(seen) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    with mock.patch.object(owner, name, dying), pytest.raises(RuntimeError):
        fxembed.save(path, model, optimizer)


def test_a_killed_save_leaves_the_previous_checkpoint(tmp_path):
    expected = parts(model := Ranker(), optimizer := stepped(model))
    fxembed.save(tmp_path, model, optimizer)
    for victim, where in [(1, "chunks"), (0, "chunks"), (0, "switch")]:
        on_ranks(2, dies_saving, tmp_path, victim, where, killed=[victim], timeout=60)
        assert len(list(tmp_path.glob("save-*"))) == (1 if victim else 2)  # rank 0 tidies, if it lives
        fxembed.load(tmp_path, model := Ranker(), optimizer := PartialRowWiseAdam(model.parameters()))
        assert_equal(parts(model, optimizer), expected)
    fxembed.save(tmp_path, model)
    assert list(tmp_path.glob("save-*")) == [current(tmp_path)]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")], ids=repr)
def test_a_save_that_fails_at_any_sync_leaves_one_checkpoint_or_the_other(tmp_path, error):
    model, loaded = nn.Embedding(3, 2), []
    fxembed.save(tmp_path, model, extra={"value": model.weight})
    for good in range(8):
        old, new = fxembed.load(tmp_path, model)["value"], nn.Embedding(3, 2)
        with mock.patch.object(os, "fsync", side_effect=[None] * good + [error]), pytest.raises(type(error)):
            fxembed.save(tmp_path, new, extra={"value": new.weight})
        assert_equal(fxembed.load(tmp_path, model)["value"], model.weight)
        loaded.append([torch.equal(model.weight, weight) for weight in (old, new.weight)].index(True))
        assert len(list(tmp_path.glob("save-*"))) == 1
    assert loaded == [0] * 6 + [1] * 2


def test_a_file_system_that_cannot_sync_folders(tmp_path):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch.object(os, "fsync", fsync):
        fxembed.save(tmp_path, model := Ranker(), extra={"step": 1})
    assert fxembed.load(tmp_path, model) == {"step": 1}


def assert_refused(path, model, optimizer, match, kind=ValueError):
    before, groups = parts(model, optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(kind, match=match):
        fxembed.load(path, model, optimizer)
    assert_equal(parts(model, optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


def flip(file, at=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    file.write_bytes(data)


def one_rank_fails(rank, root):
    model, path = sharded(mixed()), root / "run"
    fxembed.save(path, model, optimizer := stepped(model))
    kept, expected = current(path), parts(model, optimizer)
    optimizer.step()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for unlucky in (0, 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if rank == unlucky else limits)
        with pytest.raises(OSError, match="File too large"):
            fxembed.save(path, model, optimizer)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="same path, on a file system that they share"):
        fxembed.save(root / "elsewhere" if rank else path, model, optimizer)
    with pytest.raises(ValueError, match=r"'optimizer0/user.weight/exp_avg' is absent on rank 1"):
        fxembed.save(path, model, None if rank else optimizer)
    with pytest.raises(FileExistsError, match="holds 'run'"):
        fxembed.save(root, model)
    dist.barrier()
    assert list(path.glob("save-*")) == [kept]

    assert_refused(root / "absent" if rank else path, model, optimizer, "no checkpoint", FileNotFoundError)
    assert_refused(path, model, optim.Adam(model.parameters()) if rank else optimizer, "optimizer is Adam")
    fxembed.save(root / "other", model, optimizer)
    assert_refused(root / "other" if rank else path, model, optimizer, "not the checkpoint that rank 0")
    for name in ("__0_0.distcp", "__1_0.distcp"):
        if rank == 0:
            flip(kept / name)
        assert_refused(path, model, optimizer, f"{name} fails its checksum")
        if rank == 0:
            flip(kept / name)
    fxembed.load(path, model, optimizer)
    assert_equal(parts(model, optimizer), expected)


def test_an_error_on_one_rank_raises_on_all(tmp_path):
    on_ranks(2, one_rank_fails, tmp_path, timeout=60)


def test_damage_is_refused_before_anything_is_unpickled(tmp_path):
    fxembed.save(tmp_path, model := Ranker(), stepped(model))
    optimizer, manifest = stepped(model := Ranker()), tmp_path / folder.MANIFEST
    files = [manifest, *current(tmp_path).iterdir()]
    assert len(files) == 4
    with mock.patch.object(pickle, "load", None), mock.patch.object(torch, "load", None):
        for file in files:
            whole = file.read_bytes()
            for damage in (flip, lambda f: os.truncate(f, 100), lambda f: os.truncate(f, 0), Path.unlink):
                damage(file)
                if manifest.exists():
                    assert_refused(tmp_path, model, optimizer, f"damaged: .*{file.name}")
                file.write_bytes(whole)
        fields = json.loads(manifest.read_text())
        del fields["files"]["__0_0.distcp"]
        manifest.write_text(json.dumps(fields))
        assert_refused(tmp_path, model, optimizer, "damaged")
    fxembed.save(tmp_path, model)  # over the damaged one
    assert fxembed.load(tmp_path, model) == {} and len(list(tmp_path.glob("save-*"))) == 1

    manifest.write_text('{"format": 2}')
    assert_refused(tmp_path, model, optimizer, "has format 2.*Upgrade")
    with pytest.raises(ValueError, match="has format 2"):
        fxembed.save(tmp_path, model)
    assert len(list(tmp_path.glob("save-*/*"))) == 3


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda m: m.add_module("more", nn.Linear(1, 1)), "'more.weight' is .* in the model, but absent in"),
        (lambda m: delattr(m, "wide"), "'wide.weight' is absent in the model"),
        (lambda m: setattr(m, "tags", nn.Embedding(22, 3)), r"'tags.weight' is a \[22, 3\] .* \[21, 3\]"),
        (lambda m: m.bfloat16(), "bfloat16 tensor in the model.*and 8 more"),
        (lambda m: LazyAdam(m.parameters()), "state of PartialRowWiseAdam, but the optimizer is LazyAdam"),
        (lambda m: PartialRowWiseAdam(m.top.parameters()), "'user.weight' is absent in PartialRowWiseAdam"),
        (lambda m: PartialRowWiseAdam({"params": p} for p in m.parameters()), "1 parameter groups, but"),
        (lambda m: PartialRowWiseAdam([nn.Parameter(torch.ones(7))]), r"\[7\] parameter that is not the"),
    ],
)
def test_a_mismatch_is_refused(tmp_path, change, match):
    fxembed.save(tmp_path, model := Ranker(), stepped(model))
    changed = change(model := Ranker())
    assert_refused(
        tmp_path, model, changed if isinstance(changed, optim.Optimizer) else stepped(model), match
    )


def test_bad_arguments(tmp_path):
    fxembed.save(tmp_path, model := Ranker())
    assert_refused(tmp_path, model, optimizer := stepped(model), "saved with no optimizer")
    with pytest.raises(TypeError, match="Expected the model"):
        fxembed.save(tmp_path, model.state_dict())
    with pytest.raises(TypeError, match="goes in `extra=`"):
        fxembed.save(tmp_path, model, [optimizer, optim.lr_scheduler.StepLR(optimizer, 1)])
    with pytest.raises(TypeError, match="takes a dict"):
        fxembed.save(tmp_path, model, extra=3)
    with pytest.raises(TypeError, match="'weight' is a UninitializedParameter"):
        fxembed.save(tmp_path, nn.LazyLinear(2))
    with pytest.raises(ValueError, match="on a file system"):
        fxembed.save("memory://run", model)


def test_only_our_own_files_are_removed(tmp_path):
    fxembed.save(tmp_path, model := Ranker())
    (note := current(tmp_path) / "note").write_text("mine")
    fxembed.save(tmp_path, model)
    assert list(note.parent.iterdir()) == [note]
    shutil.copy(note, tmp_path)
    for path in (tmp_path, note):
        with pytest.raises(FileExistsError):
            fxembed.save(path, model)
    assert note.read_text() == (tmp_path / "note").read_text() == "mine"


def test_jobs_that_share_a_folder_take_turns(tmp_path):
    def job(value):
        nn.init.constant_((model := nn.Embedding(50, 4)).weight, value)
        for _ in range(10):
            fxembed.save(tmp_path, model, extra={"value": value})
            loaded = fxembed.load(tmp_path, other := nn.Embedding(50, 4))
            assert other.weight.eq(loaded["value"]).all()

    with ThreadPoolExecutor() as pool:
        list(pool.map(job, range(3)))


class Odd(nn.Module):
    """A 16-bit, a tied and a sparse table, other strides, empty and sparse buffers, and extra state."""

    def __init__(self):
        super().__init__()
        self.short = nn.Embedding(9, 4, dtype=torch.bfloat16)
        self.tied, self.sparse = self.short, nn.Embedding(9, 4, sparse=True)
        self.turned, self.norm = nn.Parameter(torch.randn(3, 4).T), nn.BatchNorm1d(3)
        self.register_buffer("nothing", torch.empty(0, 2))
        self.register_buffer("mask", torch.rand(5) > 0.5)
        self.register_buffer("links", torch.rand(2, 2).to_sparse())
        self.calls = []

    def forward(self, ids):
        self.calls.append(len(ids))
        return self.norm((self.tied(ids) + self.sparse(ids)) @ self.turned).sin().sum()

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = state.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda m: [RowWiseAdagrad(m.parameters(), 0.1, stochastic_rounding=True)],
        lambda m: [optim.SGD(m.parameters(), torch.tensor(0.1), momentum=0.9)],
        lambda m: [optim.NAdam(m.short.parameters(), 0.1), optim.SparseAdam(m.sparse.parameters())],
        lambda m: [optim.Adam([m.turned], 0.1, fused=True), optim.Adafactor(m.short.parameters())],
    ],
)
def test_unusual_state_resumes_exactly(tmp_path, make):
    def start(seed):
        torch.manual_seed(seed)
        optimizers = make(model := Odd())
        return model, optimizers, optim.lr_scheduler.CosineAnnealingLR(optimizers[0], 9)

    def run(model, optimizers, scheduler, steps):
        for step in steps:
            model.zero_grad()
            model(torch.arange(step, step + 3)).backward()
            for each in (*optimizers, scheduler):
                each.step()

    run(*(first := start(0)), range(3))
    fxembed.save(tmp_path, *first[:2], extra={"scheduler": first[2].state_dict()})
    model, optimizers, scheduler = start(1)
    model.register_load_state_dict_post_hook(hook := mock.Mock(return_value=None))
    scheduler.load_state_dict(fxembed.load(tmp_path, model, optimizers)["scheduler"])
    hook.assert_called_once()
    for each in (first, (model, optimizers, scheduler)):
        run(*each, range(3, 6))
    assert_equal(model.state_dict(), first[0].state_dict())


@pytest.mark.parametrize("make", [optim.Adagrad, RowWiseAdagrad])
def test_nothing_larger_than_a_chunk_is_allocated(tmp_path, make):
    model = Model(None, user=nn.Embedding(4096, 16), item=nn.Embedding(4096, 16))
    optimizer = stepped(model, make)
    with (
        mock.patch.object(chunks, "CHUNK_BYTES", 8192),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        fxembed.save(tmp_path, model, optimizer)
        fxembed.load(tmp_path, model, optimizer)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 8192
