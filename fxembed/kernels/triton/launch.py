"""One launch for any number of tables: how work is cut into programs, and how they learn what is theirs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ..interface import starts
from .primitives import INTERPRETED

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

MIN_ROWS = 128 if INTERPRETED else 1  # the interpreter's time goes by the number of programs

# Marks a function that `run` launches. Its first argument is the plan, which may start at any word.
kernel = functools.partial(triton.jit, do_not_specialize_on_alignment=["plan"])


class Launch(NamedTuple):
    kernel: Any
    records: np.ndarray  # int64, a row for each feature or table
    items: np.ndarray  # how many bags or ids each record has; a program takes `arguments["ROWS"]` of them
    arguments: dict[str, Any]


class WidthClass(NamedTuple):
    """Records whose rows one compiled kernel can serve."""

    block: int  # the power of two that holds a row
    whole_vectors: bool  # a row is a multiple of 16 bytes
    members: np.ndarray

    def aligned(self, *byte_counts: np.ndarray) -> bool:
        """Whether all the members' rows start on 16 bytes, given their addresses and strides."""
        return self.whole_vectors and not any((counts[self.members] & 15).any() for counts in byte_counts)


class Tiling(NamedTuple):
    """How much of a class's rows one program holds."""

    warps: int
    elements: int  # to a thread, if it can load vectors

    def arguments(self, block: int, dtype: torch.dtype, aligned: bool) -> dict[str, Any]:
        # Without vectors a thread's elements lie in more rows, and each row costs it registers.
        elements = self.elements if aligned else self.elements // 4
        return {
            "ROWS": max(32 * self.warps * elements // block, min(MIN_ROWS, 2**16 // block), 1),
            "BLOCK": block,
            "DTYPE": DTYPES[dtype],
            "VECTOR": 16 // dtype.itemsize if aligned else 1,
            "num_warps": min(max(block // (32 * 8), self.warps), 16),
        }


def width_classes(widths: np.ndarray, dtype: torch.dtype) -> list[WidthClass]:
    return _width_classes(widths.tobytes(), dtype.itemsize)


@functools.lru_cache(maxsize=256)
def _width_classes(widths: bytes, itemsize: int) -> list[WidthClass]:
    classes: dict[tuple[int, bool], list[int]] = {}
    for index, width in enumerate(np.frombuffer(widths, np.int64).tolist()):
        if width:
            classes.setdefault((triton.next_power_of_2(width), width * itemsize % 16 == 0), []).append(index)
    return [WidthClass(*key, np.array(members)) for key, members in classes.items()]


def words(records: np.ndarray) -> np.ndarray:
    """Descriptors as a matrix of int64."""
    return records.view(np.int64).reshape(*records.shape, len(records.dtype))


def run(device: torch.device, launches: Sequence[Launch]) -> None:
    """Send the launches' plans in one copy, then start them in order on the device's current stream.

    A plan is: the number of records, the words in each, each record's first program and the total, and the
    records. `primitives.locate` reads it.
    """
    parts: list[Any] = []
    busy, size = [], 0
    for launch in launches:
        firsts = starts(-(-launch.items // launch.arguments["ROWS"]))
        if programs := int(firsts[-1]):
            parts += (launch.records.shape, firsts, launch.records.ravel())
            busy.append((launch, size, programs))
            size += 2 + firsts.size + launch.records.size
    if not busy:
        return
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        # torch's allocator does not hand pinned memory out again until the copy from it has run.
        plans = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        np.concatenate(parts, out=plans.numpy())
        plans = plans.to(device, non_blocking=True)
        for launch, start, programs in busy:
            launch.kernel[(programs,)](plans[start:], **launch.arguments)
