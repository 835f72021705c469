"""Asking Linux to back trained tables with huge pages, where they lie.

Rows are read at random places, so with 4 KiB pages nearly each one misses the TLB. Addresses and values stay
as they are, and a kernel before 6.1 just refuses.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ...utils.memory import available_memory

_MADV_COLLAPSE = 25
_LEAST = 1 << 25  # bytes
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def prefer_huge_pages(tensors: Iterable[Tensor]) -> None:
    """It takes about a second for each GB, on a thread of its own."""
    spans = _spans(tensors)
    size = sum(end - start for start, end in spans)
    with suppress(OSError, ValueError):
        if size < _LEAST or "[never]" in _SETTING.read_text():
            return
        # Pages that are shared with forked workers get copied.
        if 2 * size < available_memory(torch.device("cpu"), int(os.environ.get("WORLD_SIZE", 1))):
            threading.Thread(target=_collapse, args=(spans,), name="fxembed huge pages", daemon=True).start()


def _spans(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """Of whole pages. Neighbours are joined, so that small tables can share a huge one."""
    spans: list[tuple[int, int]] = []
    for start, size in sorted((t.data_ptr(), t.nbytes) for t in tensors):
        start, end = start & -mmap.PAGESIZE, (start + size + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(spans.pop()[1], end)
        spans.append((start, end))
    return spans


def _collapse(spans: list[tuple[int, int]]) -> None:
    madvise = ctypes.CDLL(None).madvise
    for start, end in spans:
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
