"""A segment copy in Triton. A program moves a tile of one segment, so a launch serves any number of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..triton import BACKEND, launch
from ..triton.primitives import load_float, locate, row_pointers, store_float, within
from .plan import RegroupJob, RegroupPlan, Run, addressable

_WIDEST = 256  # columns to a program
_TILING = launch.Tiling(warps=4, elements=16)


def why_unsupported(job: RegroupJob) -> str | None:
    reason = BACKEND.why_unsupported(job.device, job.source_dtype) or BACKEND.why_unsupported(
        job.device, job.dtype
    )
    return reason and reason.replace("tables", "tensors")


def prepare(job: RegroupJob) -> Run:
    plan, rows, segments = job.plan, job.rows, _narrow_segments(job.plan)
    narrowest = min(job.source_dtype, job.dtype, key=lambda dtype: dtype.itemsize)
    itemsizes = np.array([job.dtype.itemsize] + [job.source_dtype.itemsize] * (segments.shape[1] // 2 - 2))
    matrices, offsets = segments[:, 2::2], segments[:, 3::2] * itemsizes

    def run(sources: Sequence[Tensor]) -> list[Tensor]:
        targets = [torch.empty(shape, dtype=job.dtype, device=job.device) for shape in job.shapes]
        if not rows:
            return targets
        tensors = [addressable(t, rows, width) for t, width in zip((*sources, *targets), plan.widths)]
        places = np.array([(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize) for tensor in tensors])
        # As the segments, with an address and a stride in bytes for each pair; and the rows at the end.
        records = np.column_stack([segments, np.full(len(segments), rows)])
        records[:, 2:-1:2], records[:, 3:-1:2] = places[matrices, 0] + offsets, places[matrices, 1]
        launches = []
        for kind in launch.width_classes(records, 0, narrowest):
            arguments = _TILING.arguments(kind.block, narrowest, kind.aligned(*range(2, segments.shape[1])))
            arguments.update(SOURCE=launch.DTYPES[job.source_dtype], DTYPE=launch.DTYPES[job.dtype])
            launches.append(launch.Launch(_regroup_kernel, kind.records, kind.records[:, -1], arguments))
        launch.run(job.device, launches)
        return targets

    return run


def _narrow_segments(plan: RegroupPlan) -> np.ndarray:
    """The plan's segments, with the wide ones cut up."""
    if "triton" not in plan.cache:
        counts = -(-plan.segments[:, 0] // _WIDEST)
        result = plan.cache["triton"] = plan.segments.repeat(counts, 0)
        skipped = np.concatenate([np.arange(count) for count in counts]) * _WIDEST
        result[:, 0] = np.minimum(result[:, 0] - skipped, _WIDEST)
        result[:, 3::2] += skipped[:, None]
    return plan.cache["triton"]


@launch.kernel
def _regroup_kernel(
    plan: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SOURCE: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    segment, row = locate(plan, ROWS)
    rows = tl.load(segment + tl.load(plan + 1) - 1)
    mask = (row < rows)[:, None] & within(tl.load(segment), BLOCK, VECTOR)
    terms = tl.load(segment + 1).to(tl.int32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    term = terms * 0
    while term < terms:
        source = tl.load(segment + 4 + 2 * term) + row * tl.load(segment + 5 + 2 * term)
        value = load_float(row_pointers(source, BLOCK, SOURCE, VECTOR > 1), mask)
        if term == 0:
            total = value
        else:
            total += value
        term += 1
    target = tl.load(segment + 2) + row * tl.load(segment + 3)
    store_float(row_pointers(target, BLOCK, DTYPE, VECTOR > 1), total, mask)
