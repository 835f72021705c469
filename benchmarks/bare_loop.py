"""A floor that moves with the machine: `bare_loop.c`, built for one workload by the system's C compiler."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import Step
from torch import Tensor
from workloads import BATCHES, Bags, Workload

import fxembed

SOURCE = Path(__file__).with_suffix(".c")


class BareLoop:
    def __init__(self, w: Workload) -> None:
        sizes = [
            f"-D{name.upper()}={getattr(w, name)}" for name in ("tables", "rows", "width", "batch", "bag")
        ]
        with tempfile.TemporaryDirectory() as folder:
            flags = "-O3", "-march=native", "-ffast-math", "-fPIC"
            subprocess.run(["cc", *flags, *sizes, "-c", SOURCE, "-o", "loop.o"], cwd=folder, check=True)
            # Linked without -ffast-math, which would make the whole process flush subnormal numbers.
            subprocess.run(["cc", "-shared", "loop.o", "-o", "loop.so", "-lm"], cwd=folder, check=True)
            self._library = ctypes.CDLL(f"{folder}/loop.so")
        self.tables, self.states = _zeros(w.tables, w.rows, w.width).normal_(), _zeros(w.tables, w.rows)
        self.output = _zeros(w.batch, w.tables * w.width)

    def step(self, ids: Tensor, gradient: Tensor) -> None:
        """`ids` come from `padded`."""
        self._library.look_up(*_addresses(self.tables, ids, self.output))
        self._library.update(*_addresses(self.tables, self.states, ids, gradient))


def padded(ids: Tensor) -> Tensor:
    return torch.nn.functional.pad(ids.flatten(), (0, 32))


def _zeros(*shape: int) -> Tensor:
    """From NumPy, which asks for huge pages; and starting at a cache line."""
    values = np.zeros(np.prod(shape) + 16, np.float32)
    return torch.from_numpy(values[-values.ctypes.data % 64 // 4 :][: np.prod(shape)]).view(shape)


def _addresses(*tensors: Tensor) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def bare_step(w: Workload) -> Step:
    require_same_results(w._replace(tables=2))
    loop, batches = BareLoop(w), list(map(padded, w.draw()))
    gradient = _zeros(*loop.output.shape).normal_()
    return lambda number: loop.step(batches[number % BATCHES], gradient)


def require_same_results(w: Workload) -> None:
    loop, model = BareLoop(w), Bags(w)
    for bag, table in zip(model.bags, loop.tables):
        table.copy_(bag.weight.detach())
    optimizer, gradient = fxembed.optim.RowWiseAdagrad(model.parameters()), torch.randn_like(loop.output)
    for ids in w.draw()[:2]:
        loop.step(padded(ids), gradient)
        optimizer.zero_grad()
        (output := model(list(ids), torch.arange(w.batch) * w.bag)).backward(gradient)
        optimizer.step()
        torch.testing.assert_close(loop.output, output, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(list(loop.tables), [bag.weight for bag in model.bags], rtol=1e-4, atol=1e-4)
