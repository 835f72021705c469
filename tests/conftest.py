import gc
import importlib.util
import math
import os
from collections import Counter
from importlib.metadata import packages_distributions

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.set_threshold(100_000, 20, 50)  # the compilers make many objects, which the default would keep scanning
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # more OpenMP threads than cores slow everything down tenfold
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _engine(kernel, device, needs=None):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if needs:
        marks.append(pytest.mark.skipif(importlib.util.find_spec(needs) is None, reason=f"needs {needs}"))
    return pytest.param(
        (kernel, torch.device(device, 0 if device == "cuda" else None)), marks=marks, id=f"{kernel}-{device}"
    )


def _has_cuda_fbgemm():
    return "fbgemm_gpu_cpu" not in str(packages_distributions().get("fbgemm_gpu")).replace("-", "_")


_GPU = torch.cuda.is_available()
ENGINES = [
    _engine("reference", "cpu"),
    _engine("cpu", "cpu"),
    _engine("triton", "cuda" if _GPU else "cpu", needs="triton"),
    _engine("fbgemm", "cuda" if _GPU and _has_cuda_fbgemm() else "cpu", needs="fbgemm_gpu"),
]


@pytest.fixture(params=ENGINES)
def engine(request):
    """Each kernel's name, with the device that it runs on here."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _always_fused(request, monkeypatch):
    """Most tests' models are so small that they would soon run as written."""
    if not request.node.get_closest_marker("as_shipped"):
        monkeypatch.setattr("fxembed.compiler.payoff.INTERVAL", math.inf)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.kwargs["every"]:
                item.add_marker("exhaustive")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _GPU:
        pytest.skip("needs a CUDA device")
