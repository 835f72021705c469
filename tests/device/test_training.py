"""One process on a device that runs ahead of the host."""

import copy
import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

import fxembed
from fxembed import kernels
from fxembed.kernels import remap
from fxembed.kernels.id_map import FREE_BELOW, IdMap, Ids
from fxembed.stores.pruned.pruner import Pruner

from ..helpers import Model, Recommender, batch, tables
from .models import Many, assert_trains_alike, moved, step
from .running import DEVICE, assert_matches, here, marks, on_device, runtime, there, waits

pytestmark = marks
ADAGRAD = partial(optim.Adagrad, lr=0.1, eps=1e-3)


def training():
    plain, batches = Recommender(), [batch(seed) for seed in range(3)]
    model = moved(plain, strict=True)
    for make in (
        ADAGRAD,
        partial(optim.SGD, lr=0.1, momentum=0.9),
        partial(optim.AdamW, eps=1e-3),
        partial(fxembed.optim.RowWiseAdagrad, eps=1e-3),
    ):
        assert_trains_alike(plain, model, make, batches, clip=True)
        assert {(t["kernel"], t["update_fused"]) for t in tables(model).values()} == {("triton", True)}


def test_training():
    on_device(training)


def regrouping():
    def forward(self, x):
        parts = x.split(4, 1)
        return torch.cat(parts[::-1], 1), torch.cat(parts[::3], 1)

    def run(model, x):
        outputs = model(x)
        return outputs, torch.autograd.grad(outputs, x, outputs)

    model, x = fxembed.transform(Model(forward)), torch.randn(9, 80)
    run(model, given := there(x).requires_grad_())
    with waits() as seen:
        results = run(model, given)
    assert_matches(results, run(Model(forward), x.requires_grad_()))
    assert not seen and [each["kernel"] for each in fxembed.explain(model).to_dict()["regroups"]] == [
        "triton"
    ]


def test_regrouping():
    on_device(regrouping)


def never_waits(case):
    plain = Many(26 if case == "everything" else 3, "mean", padding=2)
    prune = {f"tables.{at}": fxembed.Prune(20) for at in range(0, len(plain.tables), 2)}
    model = moved(plain, prune=prune if case == "everything" else None)
    rate = torch.tensor(0.01, device=DEVICE)
    makers = [partial(optim.AdamW, lr=rate, capturable=True), optim.Adam, fxembed.optim.LazyAdam]
    for make in [ADAGRAD] if case == "everything" else makers:
        optimizer, ids = make(model.parameters()), there(plain.draw(0))
        step(model, optimizer, ids)
        with waits() as seen:
            step(model, optimizer, ids, clip=True)
        assert not seen


@pytest.mark.parametrize("case", ["everything", "optimizers"])
def test_a_step_never_waits(case):
    on_device(never_waits, case)


def pruned(plain, device, **options):
    prune = {"tables.0": fxembed.Prune(14, interval=2), "tables.1": fxembed.Prune(33, interval=3)}
    return fxembed.transform(copy.deepcopy(plain).to(device), prune=prune, **options)


def pruning():
    plain = Many(2, "mean", padding=2)
    on_cpu, model = pruned(plain, "cpu", kernel="reference"), pruned(plain, "cpu").to(DEVICE)
    assert {value.device for value in model.state_dict().values()} == {DEVICE}
    optimizer = assert_trains_alike(on_cpu, model, ADAGRAD, [(plain.draw(seed),) for seed in range(7)])
    assert tables(model)["tables.0"]["pruning"] == tables(on_cpu)["tables.0"]["pruning"]

    # It resumes within an interval, and goes on alike on the CPU.
    resumed = pruned(plain, DEVICE)
    step(resumed, its := ADAGRAD(resumed.parameters()), there(plain.draw(0)))
    with tempfile.TemporaryDirectory() as folder:
        fxembed.save(folder, model, optimizer)
        fxembed.load(folder, resumed, its)
    model.cpu()
    for each in (on_cpu, model, resumed):
        ids = plain.draw(9).to(each.top.weight.device)
        step(each, optim.SGD(each.parameters(), 0.1), ids)
    for each in (model, resumed):
        assert_matches(fxembed.full_state_dict(each), fxembed.full_state_dict(on_cpu))
        assert_matches(each.tables[0].pruner.state_dict(), on_cpu.tables[0].pruner.state_dict())


def test_pruning():
    on_device(pruning)


def maps_as_specified():
    def run(device, pruners, batches):
        given = [
            [
                Ids(ids.to(device, copy=True), counted, None if n is None else n.to(device))
                for ids, counted, n in each
            ]
            for each in batches
        ]
        maps = [
            IdMap(p.entries, p.row_counts, p.progress, p.padding, bool(p.progress[FREE_BELOW]), each)
            for p, each in zip(pruners, given)
        ]
        changes = [here(change) for change in remap.remap(maps, device == "cpu")]
        changes = [
            sorted(c for c in zip(*map(torch.Tensor.tolist, each or ())) if c[0] >= 0) for each in changes
        ]
        return (
            changes,
            here([[ids.values for ids in each] for each in given]),
            here([p.state_dict() for p in pruners]),
        )

    shapes = [(3000, 1300, None, True), (50, 9, 3, False), (2000, 700, 1999, False), (40, 30, 0, True)]
    pruners = [Pruner(fxembed.Prune(rows), ids, padding, lent) for ids, rows, padding, lent in shapes]
    pruners[3].row_counts[1] = 2**31 - 300
    copies = [copy.deepcopy(pruner).to(DEVICE) for pruner in pruners]
    for size in (5, 0, 600, 900):
        batches = [
            [
                (torch.randint(ids, (size,)), True, None),
                (torch.randint(ids, (20,)), False, None),
                (torch.randperm(ids)[: size // 9], True, torch.randint(1, 4, (min(size // 9, ids),))),
            ]
            for ids, *_ in shapes
        ]
        torch.testing.assert_close(run(DEVICE, copies, batches), run("cpu", pruners, batches), rtol=0, atol=0)


def test_the_id_mapping_is_the_specified_one():
    on_device(maps_as_specified)


def bad_id_in_a_pruned_table():
    model = pruned(plain := Many(2), DEVICE)
    optimizer, good, bad = ADAGRAD(model.parameters()), there(plain.draw(0)), plain.draw(1)
    step(model, optimizer, good)
    step(model, optimizer, good)
    before, bad[2, 1, 1] = here([fxembed.full_state_dict(model), model.tables[0].pruner.row_counts]), 60
    with pytest.raises(IndexError, match=r"Id 60 is out of range for table 'tables\.1'"):
        model(there(bad)).sum().backward()
        kernels.load("triton").check()
    assert_matches([fxembed.full_state_dict(model), model.tables[0].pruner.row_counts], before)


def test_a_bad_id_changes_no_count():
    on_device(bad_id_in_a_pruned_table)


def bad_id_at_the_end_of_an_interval():
    model = pruned(plain := Many(2), DEVICE)
    step(model, optimizer := ADAGRAD(model.parameters()), there(plain.draw(0)))
    before, bad = model.tables[0].weight.local.cpu(), there(plain.draw(1).fill_(60))
    with pytest.raises(IndexError):
        step(model, optimizer, bad)
    assert torch.equal(model.tables[0].weight.local.cpu(), before)
    with pytest.raises(IndexError), tempfile.TemporaryDirectory() as folder:
        model(bad)
        fxembed.save(folder, model)


def test_a_bad_id_moves_no_row_and_is_not_saved():
    on_device(bad_id_at_the_end_of_an_interval)


def options_on_the_device():
    model = moved(plain := Many(1))
    for kind, fixed, options in (
        (optim.Adam, {"capturable": True}, {"weight_decay": 0.1}),
        (optim.RMSprop, {"capturable": True}, {"eps": 0.01}),
        (optim.SGD, {}, {"momentum": 0.9}),
    ):
        tensors = {
            name: torch.tensor(value, device=DEVICE) for name, value in (options | {"lr": 0.05}).items()
        }
        own, its = kind(plain.parameters(), lr=0.05, **options), kind(model.parameters(), **fixed, **tensors)
        for seed in range(2):
            assert_matches(step(model, its, there(plain.draw(seed))), step(plain, own, plain.draw(seed)))
        assert_matches(model.state_dict(), plain.state_dict())


def test_options_that_are_tensors():
    on_device(options_on_the_device)


def checkpoints():
    def build():
        parts = {"table": nn.EmbeddingBag(60, 4), "temperature": nn.Parameter(torch.tensor(2.0))}
        return fxembed.transform(
            Model(lambda self, ids: self.table(ids) * self.temperature, **parts).to(DEVICE)
        )

    from torch.distributed.checkpoint import filesystem

    ids = there(torch.randint(60, (4, 3)))
    for make in (ADAGRAD, fxembed.optim.RowWiseAdagrad, fxembed.optim.LazyAdam):
        model, resumed = build(), build()
        step(model, optimizer := make(model.parameters()), ids)
        # That loader waits only for the current device.
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(filesystem, "_OverlappingCpuLoader", None),
        ):
            fxembed.save(folder, model, optimizer, background=make is ADAGRAD)
            step(model, optimizer, ids)
            fxembed.load(folder, resumed, its := make(resumed.parameters()))
        step(resumed, its, ids)
        assert_matches(resumed.state_dict(), model.state_dict())
        assert_matches(its.state_dict()["state"], optimizer.state_dict()["state"])


def test_checkpoints():
    on_device(checkpoints)


def on_a_side_stream():
    model = moved(plain := Many(2))
    runtime().synchronize()
    with runtime().stream(runtime().Stream()):
        assert_trains_alike(plain, model, ADAGRAD, [(plain.draw(seed),) for seed in range(2)])


def test_a_side_stream():
    on_device(on_a_side_stream)
