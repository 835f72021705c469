"""What the ranks are taken to be, where the user does not say."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

MARGIN = 0.2  # of a rank's memory, for activations, exchange buffers and the process itself
RANKS_PER_HOST = 8

_CPU = {
    "intra_host_bandwidth": 2e9,
    "inter_host_bandwidth": 1e9,
    "memory_bandwidth": 8e9,
    "id_seconds": 20e-9,
    "latency": 250e-6,
}
_CUDA = {
    "intra_host_bandwidth": 150e9,
    "inter_host_bandwidth": 25e9,
    "memory_bandwidth": 1e12,
    "id_seconds": 0.2e-9,
    "latency": 30e-6,
}


def speeds(device: torch.device) -> dict[str, float]:
    return dict(_CUDA if device.type == "cuda" else _CPU)


def device_of(model: nn.Module) -> torch.device:
    """Where it will train. A model wholly on `meta` goes to a GPU if there is one."""
    devices = list({p.device: None for p in model.parameters() if not p.is_meta})
    if not devices:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return next((device for device in devices if device.type != "cpu"), devices[0])


def default_ranks_per_host(world_size: int) -> int:
    launched = os.environ.get("WORLD_SIZE") == str(world_size) and os.environ.get("LOCAL_WORLD_SIZE")
    return int(launched) if launched else min(world_size, RANKS_PER_HOST)


def usable_memory(device: torch.device, ranks_on_host: int) -> int:
    """One rank's bytes, less the margin."""
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).total_memory * (1 - MARGIN))
    if device.type == "cuda" or not hasattr(os, "sysconf"):
        raise ValueError(f"The memory of a {device.type} rank cannot be read here. Give memory=, in bytes.")
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit, if it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(total / ranks_on_host * (1 - MARGIN))
