"""One launch for any number of tables: how work is cut into programs, and how they learn what is theirs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...utils.devices import runtime_of
from . import uploads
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


class WidthClass:
    """Records whose rows one compiled kernel can serve. Fields are given by their positions."""

    def __init__(self, records: np.ndarray, block: int, width: int, dtype: torch.dtype) -> None:
        self.records, self.block, self._width, self._itemsize = records, block, width, dtype.itemsize
        self._bits = np.bitwise_or.reduce(records).tolist()

    def aligned(self, *addresses: int, stride: int | None = None) -> bool:
        """Whether all rows at these addresses, dense or with this stride, start on 16 bytes."""
        bits = (self._bits[self._width] | (0 if stride is None else self._bits[stride])) * self._itemsize
        for address in addresses:
            bits |= self._bits[address]
        return bits % 16 == 0


class Tiling(NamedTuple):
    """How much of a class's rows one program holds."""

    warps: int
    elements: int  # to a thread, where rows are wide and can be loaded as vectors

    def arguments(self, block: int, dtype: torch.dtype, aligned: bool) -> dict[str, Any]:
        # Elsewhere a thread's elements lie in more rows, and each row costs it registers.
        elements = min(self.elements, max(block // 2, 8)) if aligned else min(self.elements // 4, 2 * block)
        warps = self.warps * (1 if block >= 32 else 2)
        rows = max(32 * warps * elements // block, min(MIN_ROWS, 2**16 // block), 1)
        warps = min(max(block // (32 * 8), warps), 16)
        arguments = {
            "ROWS": rows,
            "BLOCK": block,
            "DTYPE": DTYPES[dtype],
            "VECTOR": 16 // dtype.itemsize if aligned else 1,
            "num_warps": warps,
        }
        if not (aligned and dtype.itemsize == 4) and _is_for_nvidia():
            # Given no limit, ptxas sets itself a low one for these small tiles, and spills to keep to it.
            arguments["maxnreg"] = min(2048 // warps, 255)
        return arguments


@functools.cache
def _is_for_nvidia() -> bool:
    return not INTERPRETED and triton.runtime.driver.active.get_current_target().backend == "cuda"


def width_classes(records: np.ndarray, width: int, dtype: torch.dtype) -> list[WidthClass]:
    """Group records by the power of two that holds a row, and by whether a row is whole vectors."""
    groups = _groups(records[:, width].tobytes(), dtype.itemsize)
    return [WidthClass(records.take(members, 0), block, width, dtype) for block, members in groups]


@functools.lru_cache(maxsize=256)
def _groups(widths: bytes, itemsize: int) -> list[tuple[int, np.ndarray]]:
    groups: dict[tuple[int, bool], list[int]] = {}
    for index, width in enumerate(np.frombuffer(widths, np.int64).tolist()):
        if width:
            groups.setdefault((triton.next_power_of_2(width), width * itemsize % 16 == 0), []).append(index)
    return [(block, np.array(members)) for (block, _), members in groups.items()]


def words(records: np.ndarray) -> np.ndarray:
    """Descriptors as a matrix of int64."""
    return records.view(np.int64).reshape(*records.shape, records.itemsize // 8)


def run(device: torch.device, launches: Sequence[Launch]) -> None:
    """Send the launches' plans in one copy, then start them in order on the device's current stream.

    A plan is: the number of records, the words in each, each record's first program and the total, and the
    records. `primitives.locate` reads it.
    """
    parts: list[Any] = []
    busy, size = [], 0
    for function, records, items, arguments in launches:
        ends = np.add.accumulate((items + (arguments["ROWS"] - 1)) // arguments["ROWS"])
        if len(ends) and (programs := int(ends[-1])):
            parts += ((*records.shape, 0), ends, records.ravel())
            busy.append((function[(programs,)], size, arguments))
            size += 3 + ends.size + records.size
    if not busy:
        return
    runtime = runtime_of(device)
    with (
        runtime.device(device.index)
        if runtime and runtime.current_device() != device.index
        else nullcontext()
    ):
        plans = uploads.on_device(np.concatenate(parts), device)
        for start, offset, arguments in busy:
            start(plans[offset:] if offset else plans, **arguments, enable_fp_fusion=True)
