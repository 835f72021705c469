"""How much memory a rank can still take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from .devices import runtime_of

RANKS_PER_HOST = 8


def available_memory(device: torch.device, ranks: int) -> int:
    """In bytes. The other ranks on its host may take as much at the same time."""
    if runtime := runtime_of(device):
        cached = runtime.memory_reserved(device) - runtime.memory_allocated(device)
        return runtime.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if it has one
        group = Path("/sys/fs/cgroup")
        used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free // min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", RANKS_PER_HOST)))
