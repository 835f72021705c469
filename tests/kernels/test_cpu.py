"""What is particular to the CPU back end: threads, forks and the disk cache."""

import copy
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fxembed
from fxembed.kernels.cpu import BACKEND, pages, runtime, update
from fxembed.kernels.interface import Pooling, Rule, Settings, Target

from .cases import Case, Spec
from .test_conformance import check


def big_case():
    torch.manual_seed(0)
    specs = [
        Spec(0, Pooling.SUM, size=20, hot=True, weighted=True),
        Spec(0, Pooling.NONE),
        Spec(1, Pooling.MEAN),
    ]
    return Case([(50_000, 24), (40, 3)], specs, torch.device("cpu"), batch=5000, joined=True)


def step(case):
    tables = [table.clone() for table in case.tables]
    targets = [
        Target(table, pieces, Settings(0.1, 1e-8), (torch.zeros(len(table)),))
        for table, pieces in zip(tables, case.backward(BACKEND))
    ]
    BACKEND.update(Rule.ROW_WISE_ADAGRAD, targets)
    return BACKEND.lookup(BACKEND.pack(case.layout, case.inputs), tables)[0]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("openmp", [True, False])
def test_the_same_bits_on_any_number_of_threads(threads, monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(runtime, "_openmp_parallel", None)
    case, results = big_case(), []
    for count in (1, 2, 7):
        threads(count)
        results.append(step(case))
        assert torch.get_num_threads() == count
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    check(BACKEND, case, scale=1000)


def test_hashing_and_sorting_give_the_same_bits(monkeypatch):
    specs = [Spec(0, Pooling.SUM, size=3, hot=True, weighted=True), Spec(0, Pooling.MEAN, padding=4), Spec(1)]
    case = Case([(300, 24), (40, 3)], specs, torch.device("cpu"), batch=200, joined=True)
    assert update.can_hash(2000, 32)
    hashed = step(case)
    monkeypatch.setattr(update, "can_hash", lambda *_: False)
    assert torch.equal(step(case), hashed)


def test_one_table_is_shared_among_as_many_threads_as_torch_has(threads, monkeypatch):
    teams = []
    monkeypatch.setattr(runtime, "_openmp_parallel", None)
    monkeypatch.setattr(
        runtime, "ThreadPoolExecutor", lambda count: teams.append(count) or ThreadPoolExecutor(count)
    )
    case = Case([(50_000, 24)], [Spec(size=20)], torch.device("cpu"), batch=5000)
    threads(1)
    step(case)
    assert not teams
    threads(3)
    step(case)
    assert set(teams) == {3} and len(teams) == 6


def test_calls_from_several_threads_at_once():
    case = big_case()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(result, step(case)) for result in list(pool.map(step, [case] * 6)))


@pytest.mark.timeout(120)
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_in_and_beside_forked_data_loader_workers(threads):
    threads(2)
    expected = step(case := big_case())
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=lambda _: step(case), timeout=60, multiprocessing_context="fork"
    )
    assert [torch.equal(result, expected) and torch.equal(step(case), expected) for result in loader] == [
        True
    ] * 4


def test_a_large_output_is_reused_only_once_nothing_refers_to_it():
    model = fxembed.transform(torch.nn.Embedding(9, 64))
    ids = torch.randint(9, (2000,))
    first = model(ids).relu_()
    address, alias = first.data_ptr(), first.detach()[1:].numpy()
    expected = alias.copy()
    del first
    second = model(ids.flip(0))
    assert second.data_ptr() != address and (alias == expected).all()
    del alias
    assert model(ids).data_ptr() == address


@pytest.mark.exhaustive
def test_compiled_kernels_are_cached_on_disk(tmp_path):
    code = "import numpy, fxembed.kernels.cpu.lookup as k; print(k.gather(8, True, numpy.float32).cache_hits)"
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [
        subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=200) for _ in range(2)
    ]
    assert list(map(int, hits)) == [0, 1]


def huge_bytes(tensor):
    """Of the mappings that it lies in."""
    total, first, last = 0, tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^AnonHugePages: +(\d+)"
    for start, end, size in re.findall(pattern, Path("/proc/self/smaps").read_text()):
        total += 1024 * int(size) * (int(start, 16) < last and first < int(end, 16))
    return total


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are Linux's")
def test_a_trained_table_moves_to_huge_pages_and_keeps_its_address_and_values():
    plain, control = torch.nn.Embedding(200_000, 64, sparse=True), torch.ones(1 << 24)
    pages._collapse(pages._spans([control]))
    if not huge_bytes(control):
        pytest.skip("this system gives none")
    del control
    fused = fxembed.transform(copy.deepcopy(plain), strict=True)
    before, batches = fused.weight.data_ptr(), torch.randint(200_000, (50, 512))
    for model in (plain, fused):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in batches:
            optimizer.zero_grad()
            model(ids).square().sum().backward()
            optimizer.step()
    for thread in threading.enumerate():
        if thread.name.startswith("fxembed huge"):
            thread.join()
    assert huge_bytes(fused.weight) > fused.weight.nbytes / 2 and fused.weight.data_ptr() == before
    torch.testing.assert_close(fused.weight, plain.weight)


def test_float16_on_a_processor_without_its_instructions():
    program = """
import torch, fxembed
from torch import nn

values = torch.arange(-2**15, 2**15).short().view(torch.float16).view(-1, 8)
model = fxembed.transform(nn.EmbeddingBag.from_pretrained(values, mode="sum"), kernel="cpu")
ids = torch.arange(len(values))[:, None]
for factor in (1, 0.5, 0.3, 1.5, 1.001, 1e-3, 3):
    weights = torch.full(ids.shape, factor).half()
    expected = (values.float() * weights.float()).half()
    torch.testing.assert_close(model(ids, None, weights), expected, rtol=0, atol=0, equal_nan=True)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=environment, check=True
    )
