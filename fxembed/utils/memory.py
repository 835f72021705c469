"""How much memory a rank can still take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from .devices import runtime_of

RANKS_PER_HOST = 8
_GROUP = Path("/sys/fs/cgroup")


def available_memory(device: torch.device, ranks: int) -> int:
    """In bytes. The other ranks on its host may take as much at the same time."""
    if runtime := runtime_of(device):
        cached = runtime.memory_reserved(device) - runtime.memory_allocated(device)
        return runtime.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if it has one
        used = dict(map(str.split, (_GROUP / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((_GROUP / "memory.max").read_text()) - int(used))
    return _share(free, ranks)


def total_memory(device: torch.device, ranks: int) -> int:
    """The same if nothing were in use, which does not vary from moment to moment."""
    if runtime := runtime_of(device):
        return runtime.mem_get_info(device)[1]
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_GROUP / "memory.max").read_text()))
    return _share(total, ranks)


def _share(size: int, ranks: int) -> int:
    return size // min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", RANKS_PER_HOST)))
