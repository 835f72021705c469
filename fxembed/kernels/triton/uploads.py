"""Getting launches' plans to the device.

A steady step gets the same addresses from torch's allocator as an earlier one, and so has the same plans.
They are kept on the device, and found again by their contents.
"""

import functools
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils import devices

_SPARE = 1 << 18  # words


class _ForGraphs:
    """Pinned memory that is never freed, since a CUDA graph copies from it in every replay."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._used = _SPARE

    def prepare(self) -> None:
        """Ahead of a capture, in which CUDA may refuse to pin memory."""
        if 2 * self._used > _SPARE:
            self._add(_SPARE)

    def take(self, size: int) -> Tensor:
        if self._used + size > _SPARE:
            self._add(max(size, _SPARE))
        self._used += size
        return self._blocks[-1][self._used - size : self._used]

    def _add(self, size: int) -> None:
        self._blocks.append(devices.pinned(size, torch.int64))
        self._used = 0


_for_graphs = _ForGraphs()


class _Recent:
    """One stream's. Tensors of their own would take memory from the step, and so shift its addresses."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._memory = torch.empty(_SPARE, dtype=torch.int64, device=device)
        self._places: dict[bytes, Tensor] = {}
        self._used, self._lock = 0, threading.Lock()

    def find(self, plans: np.ndarray) -> Tensor:
        if (place := self._places.get(key := plans.tobytes())) is None:
            # torch's allocator does not hand pinned memory out again until the copy from it has run.
            staging = _filled(devices.pinned(size := len(plans), torch.int64), plans)
            if 8 * size > _SPARE:
                return staging.to(self._memory.device, non_blocking=True)
            with self._lock:
                if self._used + size > _SPARE:
                    self._places, self._used = {}, 0
                place = self._memory[self._used : self._used + size].copy_(staging, non_blocking=True)
                self._places[key], self._used = place, self._used + size
        return place


@functools.lru_cache(64)
def _recent(device: torch.device, stream: Any) -> _Recent:
    return _Recent(device)


def on_device(plans: np.ndarray, device: torch.device) -> Tensor:
    """For the current stream to read."""
    if (runtime := devices.runtime_of(device)) is None:
        return torch.from_numpy(plans)
    if runtime.is_current_stream_capturing():
        return _filled(_for_graphs.take(len(plans)), plans).to(device, non_blocking=True)
    _for_graphs.prepare()
    return _recent(device, runtime.current_stream(device)).find(plans)


def _filled(staging: Tensor, plans: np.ndarray) -> Tensor:
    staging.numpy()[:] = plans
    return staging
