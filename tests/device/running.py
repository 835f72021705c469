"""Running a test on a GPU if there is one, and otherwise on the simulated device."""

import functools
import multiprocessing
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ..helpers import assert_close
from ..ranks import on_ranks

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "privateuseone", 0)
marks = [pytest.mark.gpu] if GPU else []
simulated_only = pytest.mark.skipif(GPU, reason="needs the simulated device")


def on_device(function, *args, ranks=0, backend="", timeout=240):
    """In processes of its own. Given `ranks`, it takes the rank first. Several share a GPU over gloo."""
    pytest.importorskip("triton")
    if backend == "":
        backend = "strict" if not GPU else "nccl" if ranks == 1 else "gloo"
    start = functools.partial(_start, backend if ranks else False)
    context = {"context": multiprocessing.get_context("spawn")} if GPU else {}
    run = function if ranks else functools.partial(_alone, function)
    on_ranks(ranks or 1, run, *args, start=start, timeout=timeout, **context)


def _start(backend, *args, **kwargs):
    if GPU:
        torch.cuda.set_device(DEVICE)
    else:
        from . import simulator

        simulator.install()
    if backend is not False:
        dist.init_process_group(backend, *args, **kwargs)


def _alone(function, rank, *args):
    function(*args)


def runtime():
    return torch.get_device_module(DEVICE)


def there(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), value)


def here(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)


def assert_matches(actual, expected):
    assert_close(here(actual), here(expected))


@contextmanager
def waits():
    """Gives a list that then has an entry for each time that the host waited. The device starts idle."""
    runtime().synchronize()
    found = []
    if GPU:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    else:
        from .simulator import streams

        streams.waits.clear()
        yield found
        found += streams.waits
