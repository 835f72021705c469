"""`torch.distributed.checkpoint` on sharded and pruned models, beside the plain model in one process."""

import copy
import itertools
import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.optim import PartialRowWiseAdam
from fxembed.tables.weight import gather, is_wrapped, wrap_like
from fxembed.torch_internals import tree_leaves, tree_map_only
from fxembed.utils.traverse import tensors_in

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import KINDS
from .test_checkpoint import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "adagrad": lambda p: optim.Adagrad(p, 0.1, eps=1e-3),
    "adam": lambda p: optim.Adam(p, 0.1, eps=1e-3),
    "partial": lambda p: PartialRowWiseAdam(p, 0.1, eps=1e-3),
}


class Tables(nn.Module):
    """It has no `forward`, so nothing is compiled."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(61, 5) for _ in KINDS)
        self.top = nn.Linear(5, 1)


def build(shift=None, pruned=False, seed=0):
    """`shift`: which table has which kind of sharding. None leaves them whole."""
    torch.manual_seed(seed)
    model, plan = Tables(), None
    prune = {f"tables.{at}": fxembed.Prune(12, interval=2) for at in range(4)} if pruned else None
    if shift is not None:
        sharding = {f"tables.{at}": KINDS[(at + shift) % 4] for at in range(4)}
        plan = fxembed.plan(model, sharding=sharding, prune=prune)
    return fxembed.transform(model, plan=plan, prune=prune) if plan or prune else model


def train(model, optimizer, steps):
    """Every rank has the same batch, so that the mean gradient is one process's."""
    for step in steps:
        ids = torch.randint(61, (20,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        sum(model.top(table(ids)).sin().mean() for table in model.tables).backward()
        optimizer.step()


def trained(steps, name="adam", **options):
    model = build(**options)
    train(model, optimizer := OPTIMIZERS[name](model.parameters()), range(steps))
    return model, optimizer


def state_of(model, optimizer, **options):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=settings(options))))


def set_state(model, optimizer, state, **options):
    given = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    return set_state_dict(model, optimizer, **given, options=settings(options))


def settings(options):
    return StateDictOptions(**options)


def values(model, optimizer):
    """Whole copies, by a way that is not under test."""
    state = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()["state"]}
    return tree_map_only(torch.Tensor, gather, state)


def resume(path, model, optimizer, no_dist=False, **options):
    dcp.load(state := state_of(model, optimizer, **options), checkpoint_id=path, no_dist=no_dist)
    set_state(model, optimizer, state, **options)


def one_leg(rank, root, shift, steps):
    for name, flat in zip(OPTIMIZERS, itertools.cycle([False, True])):
        model, optimizer = trained(0, name, shift=shift, seed=1)
        wrapped = DistributedDataParallel(model)
        resume(root / f"{name}{steps.start}", wrapped, optimizer, flatten_optimizer_state_dict=flat)
        train(model, optimizer, steps)
        state = state_of(wrapped, optimizer, flatten_optimizer_state_dict=flat, cpu_offload=flat)
        dcp.save(state, checkpoint_id=root / f"{name}{steps.stop}")


def test_from_plain_to_two_ranks_to_three_and_back_equals_an_unbroken_run(tmp_path):
    flat = dict(zip(OPTIMIZERS, itertools.cycle([False, True])))
    for name in OPTIMIZERS:
        state = state_of(*trained(1, name), flatten_optimizer_state_dict=flat[name])
        dcp.save(state, checkpoint_id=tmp_path / f"{name}1")
    on_ranks(2, one_leg, tmp_path, 0, range(1, 3))
    on_ranks(3, one_leg, tmp_path, 1, range(3, 5))
    for name in OPTIMIZERS:
        model, optimizer = trained(0, name, seed=2)
        resume(tmp_path / f"{name}5", model, optimizer, flatten_optimizer_state_dict=flat[name])
        train(model, optimizer, [5])
        assert_close(values(model, optimizer), values(*trained(6, name)))


def pruned_legs(rank, root):
    for name in ("sgd", "adagrad", "partial"):
        model, optimizer = trained(3, name, shift=0, pruned=True)
        before = values(model, optimizer)
        dcp.save(state_of(model, optimizer), checkpoint_id=root / name)
        assert_equal(values(model, optimizer), before)  # torch's step for missing state does not count
        resume(root / name, *(other := trained(0, name, shift=1, pruned=True, seed=1)))
        assert_equal(values(*other), before)
        for each in ((model, optimizer), other):
            train(*each, range(3, 6))
        assert_close(values(*other), values(model, optimizer))
        if rank == 0:
            torch.save(before, root / f"{name}.pt")


def test_pruned_tables_keep_their_rows_and_their_place_in_the_interval(tmp_path):
    on_ranks(2, pruned_legs, tmp_path)
    resume(tmp_path / "partial", *(alone := trained(0, "partial", pruned=True, seed=2)))
    assert_equal(values(*alone), torch.load(tmp_path / "partial.pt"))
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .*\[12, 5\]"):
        dcp.load({"model": Tables().state_dict()}, checkpoint_id=tmp_path / "partial")


class HeldWriter(dcp.FileSystemWriter):
    """It writes nothing until it is told to."""

    go = threading.Event()

    def write_data(self, plan, planner):
        assert self.go.wait(60)
        return super().write_data(plan, planner)


def saves_in_the_background(rank, root):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # where torch's saving processes meet
    group, shared = dist.new_group(backend="gloo"), DefaultStager(StagingOptions(False, True, False, False))
    process = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    ways = [
        lambda path: {"checkpoint_id": path},
        lambda path: {"storage_writer": HeldWriter(path)},  # which stages by itself
        lambda path: {"storage_writer": HeldWriter(path), "async_stager": shared},
        lambda path: {"checkpoint_id": path, **process},
        lambda path: {"storage_writer": dcp.FileSystemWriter(path), **process},
    ]
    for pruned in (False, True):
        model, optimizer = trained(1, shift=0, pruned=pruned)
        if torch.__version__ < "2.13":  # whose `async_save` closes the stager
            shared = DefaultStager(StagingOptions(False, True, False, False))
        for step, way in enumerate(ways, 1):
            expected, path = values(model, optimizer), root / f"{pruned}{step}"
            HeldWriter.go.clear()
            future = dcp.async_save(state_of(model, optimizer), process_group=group, **way(path))
            train(model, optimizer, [step])
            HeldWriter.go.set()
            future.result()
            other = trained(0, shift=1 if pruned else None, pruned=pruned, seed=1)
            resume(path, *other)
            assert_equal(values(*other), expected)
    dcp._async_process_executor._CHECKPOINT_PROCESS = None  # which ends it


def test_async_save_writes_the_values_at_the_call(tmp_path):
    on_ranks(2, saves_in_the_background, tmp_path, timeout=120)


def whole_states(rank):
    for pruned, offload, flat in itertools.product([False, True], repeat=3):
        options = {"full_state_dict": True, "cpu_offload": offload, "flatten_optimizer_state_dict": flat}
        name = "partial" if offload and not flat else "adam"
        model, optimizer = trained(3, name, shift=0, pruned=pruned)
        state = state_of(DistributedDataParallel(model), optimizer, **options)
        assert not any(map(is_wrapped, tree_leaves(state)))
        if offload and rank:
            assert state == {"model": {}, "optimizer": {}}
        elif not pruned:
            expected = state_of(*trained(3, name), flatten_optimizer_state_dict=flat)
            assert_close(dict(tensors_in(state)), dict(tensors_in(expected)))
        if flat:  # torch cannot load a state that is both flat and whole, into any model
            continue
        for shift in (1,) if pruned else (1, None):
            other, given = trained(0, name, shift=shift, pruned=pruned, seed=1), copy.deepcopy(state)
            if offload:  # `set_state_dict` would skip the model on the ranks that have nothing
                load = settings({**options, "broadcast_from_rank0": True})
                dcp.state_dict.set_optimizer_state_dict(*other, given["optimizer"], options=load)
                set_model_state_dict(other[0], given["model"], options=load)
            else:
                set_state(*other, given, **options)
            assert_equal(values(*other), values(model, optimizer))
            train(*other, [3])
            assert_close(
                values(*other), values(*trained(4, name, shift=0 if pruned else None, pruned=pruned))
            )

    for broadcast in (False, True):
        model, given = build(0, seed=1), build().state_dict()
        expected = {**given, "tables.0.weight": gather(model.tables[0].weight)}
        del given["tables.0.weight"]
        options = {"full_state_dict": broadcast, "broadcast_from_rank0": broadcast}
        given = {} if rank and broadcast else given
        with pytest.raises(RuntimeError, match=r"Missing key.*tables.0.weight"):
            set_model_state_dict(build(0), dict(given), options=settings(options))
        set_model_state_dict(model, given, options=settings({**options, "strict": False}))
        assert_equal(dict(fxembed.full_state_dict(model)), expected)


def test_whole_states_are_plain_and_load_from_one_rank_or_all():
    on_ranks(2, whole_states)


def parts_alone(rank, root):
    state = get_model_state_dict(build(0))
    with pytest.raises(ValueError, match=r"by itself, but has only \[3., 5\] of a \[61, 5\]"):
        dcp.save(state, checkpoint_id=root / f"alone{rank}", no_dist=True)
    dcp.save(state, checkpoint_id=root / "each", use_collectives=False)
    dist.barrier()
    dcp.load((same := build(0, seed=1)).state_dict(), checkpoint_id=root / "each")
    assert_equal(fxembed.full_state_dict(same), build().state_dict())
    with pytest.raises(dcp.CheckpointException, match="lacks some of this rank's part"):
        dcp.load({"tables.0.weight": build(1).tables[0].weight}, checkpoint_id=root / "each")


def sparse_momentum(rank, path):
    model = nn.Sequential(nn.Embedding(6, 2, sparse=True))
    fxembed.transform(model, plan=fxembed.plan(model, sharding={"0": "row_wise"}))
    optimizer, local = optim.SGD(model.parameters(), 0.1, 0.9), torch.ones(3, 2).to_sparse()
    optimizer.state[model[0].weight]["momentum_buffer"] = wrap_like(model[0].weight, local)
    dcp.save(state_of(model, optimizer), checkpoint_id=path)
    local.mul_(2)
    resume(path, model, optimizer)
    assert_equal(values(model, optimizer)["optimizer"][0]["momentum_buffer"], torch.ones(6, 2))


def test_sparse_state_is_read_into(tmp_path):
    on_ranks(2, sparse_momentum, tmp_path)


def test_a_part_is_never_taken_for_the_whole(tmp_path):
    on_ranks(2, parts_alone, tmp_path)
