"""What only a GPU can show: no waiting, few launches, late errors, streams and very large tables."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fxembed
from fxembed import kernels

from ..helpers import Model

pytestmark = pytest.mark.gpu

OPTIMIZERS = [
    torch.optim.SGD,
    torch.optim.Adagrad,
    torch.optim.SparseAdam,
    fxembed.optim.RowWiseAdagrad,
    fxembed.optim.LazyAdam,
    fxembed.optim.PartialRowWiseAdam,
]


class Bags(nn.Module):
    def __init__(self, widths, rows=1000, device="cuda", **options):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, width, mode="sum", device=device, **options) for width in widths
        )

    def forward(self, batch):
        return torch.cat([table(*inputs) for table, inputs in zip(self.tables, batch)], 1)

    def draw(self, bags=64, count=300):
        """Ragged bags for each table, drawn without waiting for the device."""
        device = self.tables[0].weight.device
        offsets = torch.randint(count, (bags,), device=device).sort().values
        offsets = offsets - offsets[:1]
        return [(torch.randint(t.num_embeddings, (count,), device=device), offsets) for t in self.tables]


def step(model, optimizer, batch):
    optimizer.zero_grad()
    output = model(batch)
    output.sin().sum().backward()
    optimizer.step()
    return output.detach()


def assert_trains_as_torch(plain, batches, tolerance=1e-4):
    fused = fxembed.transform(copy.deepcopy(plain), kernel="triton", strict=True)
    outputs = []
    for model in (plain, fused):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        outputs.append([step(model, optimizer, batch) for batch in batches])
    torch.testing.assert_close(*outputs, rtol=0, atol=tolerance)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=tolerance / 10)


def test_auto_chooses_triton():
    model = fxembed.transform(Bags([16, 16]))
    model(model.draw())
    assert {table["kernel"] for table in fxembed.explain(model).to_dict()["tables"].values()} == {"triton"}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_step_does_not_synchronise(make_optimizer):
    model = fxembed.transform(Bags([1, 16, 128], sparse=True), kernel="triton")
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    batches = [model.draw(count=count) for count in (300, 400, 500, 9000)]
    for batch in batches:
        step(model, optimizer, batch)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches:
            step(model, optimizer, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    # That mode misses some waits. With the device kept busy, the host must get through a whole step.
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    step(model, optimizer, batches[0])
    assert not busy.query()


def test_a_regroup_is_one_launch_each_way_and_does_not_synchronise():
    def forward(self, x):
        parts = x.split(16, 1)
        return torch.cat(parts[::-1], 1), torch.cat(parts[::3], 1)

    def run(model):
        outputs = model(x)
        return outputs, torch.autograd.grad(outputs, x, outputs)

    x = torch.randn(1001, 1600, device="cuda", requires_grad=True)
    fused = fxembed.transform(Model(forward))
    torch.testing.assert_close(run(fused), run(Model(forward)), rtol=0, atol=0)
    assert [entry["kernel"] for entry in fxembed.explain(fused).to_dict()["regroups"]] == ["triton"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run(fused)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events()].count("_regroup_kernel") == 2
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    run(fused)
    assert not busy.query()


def test_launches_do_not_grow_with_the_number_of_tables():
    def launches(tables):
        model = fxembed.transform(Bags([1, 128] * (tables // 2)), kernel="triton")
        optimizer = torch.optim.Adagrad(model.parameters())
        batch = model.draw(count=8000)
        step(model, optimizer, batch)
        gradient = torch.randn_like(model(batch))
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.zero_grad()
            model(batch).backward(gradient)
            optimizer.step()
            torch.cuda.synchronize()
        return [
            event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
        ]

    few, many = launches(2), launches(200)
    assert few.count("_lookup_kernel") == few.count("_apply_kernel") == 2
    assert len(many) == len(few), (few, many)


def test_changing_sizes_compile_no_new_kernels(monkeypatch):
    import triton

    model = fxembed.transform(Bags([1, 16, 128]), kernel="triton")
    optimizer = torch.optim.Adagrad(model.parameters())
    step(model, optimizer, model.draw())
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for bags, count in [(2, 1), (16, 16), (33, 1024), (4097, 70_001)]:
        step(model, optimizer, model.draw(bags, count))
    assert not compiled


@pytest.mark.parametrize("widths", [(1, 10, 16, 128), (1024, 1280, 2048), (5000,)], ids=str)
def test_large_batches(widths):
    model = Bags(widths, rows=3000)
    assert_trains_as_torch(model, [model.draw(bags=8200, count=30_000) for _ in range(2)])


def test_a_side_stream():
    model = Bags([16, 128])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fused = fxembed.transform(copy.deepcopy(model), kernel="triton")
        fused(model.draw())
        torch.cuda._sleep(10**9)  # a kernel on any other stream would run before the ids exist
        batch = model.draw()
        torch.testing.assert_close(fused(batch), model(batch))
        assert_trains_as_torch(model, [model.draw() for _ in range(3)])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tables_on_another_device_than_the_current_one():
    model = Bags([16, 128], device="cuda:1")
    assert_trains_as_torch(model, [model.draw() for _ in range(2)])


@pytest.mark.parametrize(("rows", "width"), [(2**24 + 64, 128), (2**31 + 64, 1)])
def test_a_table_of_more_than_two_billion_elements(rows, width):
    table = nn.Embedding.from_pretrained(torch.zeros(rows, width, device="cuda").half(), freeze=False)
    ids = torch.tensor([rows - 1, 5, rows - 64, rows - 1], device="cuda")
    model = fxembed.transform(nn.Sequential(table), kernel="triton", strict=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    (model(ids) * torch.tensor([[1], [2], [4], [8]], device="cuda")).sum().backward()
    optimizer.step()
    expected = torch.tensor([[-9], [-2], [-4], [-9]]).expand(4, width)
    assert torch.equal(model(ids).cpu(), expected) and torch.equal(table.weight[ids].cpu(), expected)
    assert table.weight.sum() == -15 * width


def test_a_hot_id_gives_the_same_bits_every_time():
    plain, results = Bags([128], rows=50_000), []
    batch = plain.draw(bags=50_000, count=1_000_000)
    batch[0][0][::2] = 7
    gradient = torch.randn(50_000, 128, device="cuda")
    for _ in range(3):
        model = fxembed.transform(copy.deepcopy(plain), kernel="triton")
        model(batch).backward(gradient)
        torch.optim.SGD(model.parameters(), lr=1).step()
        results.append(model.tables[0].weight.detach())
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    plain.double()(batch).backward(gradient.double())
    weight = plain.tables[0].weight
    errors = (results[0] - (weight - weight.grad)).norm(dim=1) / (
        weight.norm(dim=1) + weight.grad.norm(dim=1)
    )
    assert errors.max() < 1e-5


@pytest.mark.parametrize("device_is_behind", [False, True])
def test_a_bad_id_raises_by_the_next_step_and_changes_no_table(device_is_behind):
    model = fxembed.transform(Bags([16, 128]), kernel="triton")
    optimizer = torch.optim.Adagrad(model.parameters())
    good, bad = model.draw(), model.draw()
    bad[1][0][17] = 1000
    step(model, optimizer, good)
    before = [t.clone() for p in model.parameters() for t in (p, optimizer.state[p]["sum"])]
    torch.cuda._sleep(10**9 * device_is_behind)
    with pytest.raises(IndexError, match=r"1000 is out of range for table 'tables\.1'"):
        step(model, optimizer, bad)
        model(good)
    after = [t for p in model.parameters() for t in (p, optimizer.state[p]["sum"])]
    assert all(map(torch.equal, before, after))
    step(model, optimizer, good)
    kernels.load("triton").check()
    assert not any(map(torch.equal, before, after))


def test_a_bad_id_in_the_last_step_is_reported_at_exit():
    program = (
        "import fxembed, torch\n"
        "model = fxembed.transform(torch.nn.Sequential(torch.nn.Embedding(5, 16)).cuda())\n"
        "model(torch.tensor([1, 5]).cuda())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "Id 5 is out of range for table '0'" in result.stderr
