"""A segment copy in Numba, on torch's threads. It goes through the batch a few rows at a time."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import buffers
from ..cpu.runtime import EXTRA, ITEMS, address, jit, kernel, launch, share, tasks
from ..cpu.simd import ELEMENT, advance, lanes_of, load, pointer, store, zeros
from .plan import Job, Run, addressable

_BLOCK = 16  # rows
_SERIAL = 1 << 17  # elements; below this, `launch` costs more than a second thread saves
_POOLED = 1 << 18  # elements; smaller targets come faster from the C allocator
_ONE_TASK = [int(field in (ITEMS, EXTRA + 1)) for field in range(EXTRA + 2)]  # a job, as `launch` makes them
_FIELDS = len(_ONE_TASK)
_SIZE = np.dtype([("rows", np.int64), ("width", np.int64)])


def why_unsupported(job: Job) -> str | None:
    if job.device.type != "cpu":
        return f"needs tensors on the CPU, but these are on {job.device}"
    return None if {job.source_dtype, job.dtype} <= ELEMENT.keys() else "needs float32, bfloat16 or float16"


def prepare(job: Job) -> Run:
    plan, rows, dtype, device = job.plan, job.rows, job.dtype, job.device
    compiled = regroup(ELEMENT[job.source_dtype], ELEMENT[dtype])
    call, serial = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address), job.elements < _SERIAL
    size = np.array([(rows, job.elements // max(rows, 1))], _SIZE)
    # After the job: the rows and segments, then the address and row stride of each source and target.
    template = array("q", [*_ONE_TASK, rows, address(plan.segments), *plan.segments.shape])
    first = len(template)
    template.extend(number for width in plan.widths for number in (0, width))
    makers = [_maker(shape, dtype, device) for shape in job.shapes]

    def run(sources: Sequence[Tensor]) -> list[Tensor]:
        targets = [make() for make in makers]
        if not rows:
            return targets
        arguments, at, copies = template[:], first, []
        for tensor in (*sources, *targets):
            if not (tensor.is_contiguous() and (start := tensor.data_ptr())):
                copies.append(tensor := addressable(tensor, rows, arguments[at + 1]))
                start, arguments[at + 1] = tensor.data_ptr(), tensor.stride(0)
            arguments[at] = start
            at += 2
        if serial:
            call(arguments.buffer_info()[0])
        else:
            launch(compiled, size, "rows", arguments.buffer_info()[0])
        return targets

    vars(run)["plan"] = plan  # whose segments must outlive it
    return run


def _maker(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    if np.prod(shape) >= _POOLED:
        return functools.partial(buffers.empty, shape, dtype, device)
    like = torch.empty((), dtype=dtype, device=device).expand(shape)  # `empty` is slower to parse its options
    return functools.partial(torch.empty_like, like)


@kernel
def regroup(source_type: type, target_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        arguments = advance(pointer(job[EXTRA], np.int64) if job[EXTRA] else job, _FIELDS)
        rows, segments, count, fields = (
            arguments[0],
            pointer(arguments[1], np.int64),
            arguments[2],
            arguments[3],
        )
        matrices = advance(arguments, 4)
        for _, part, parts in tasks(job):
            first, end = share(rows, part, parts)
            for top in range(first, end, _BLOCK):
                for number in range(count):
                    segment = advance(segments, number * fields)
                    _move(segment, matrices, top, min(top + _BLOCK, end), source_type, target_type)

    return run


@jit
def _move(segment: Any, matrices: Any, top: int, end: int, source_type: type, target_type: type) -> None:
    width, terms = segment[0], segment[1]
    target, source = (
        _start(matrices, segment, 2, top, target_type),
        _start(matrices, segment, 4, top, source_type),
    )
    target_stride, source_stride = matrices[2 * segment[2] + 1], matrices[2 * segment[4] + 1]
    for row in range(top, end):
        column = 0
        if terms == 1:
            while column + 16 <= width:
                store(advance(target, column), 16, load(advance(source, column), 16, zeros(16)))
                column += 16
            while column + 4 <= width:
                store(advance(target, column), 4, load(advance(source, column), 4, zeros(4)))
                column += 4
        else:
            column = _add(segment, matrices, row, column, target, source_type, zeros(16))
            column = _add(segment, matrices, row, column, target, source_type, zeros(4))
        _add(segment, matrices, row, column, target, source_type, zeros(1))
        target, source = advance(target, target_stride), advance(source, source_stride)


@jit
def _add(
    segment: Any, matrices: Any, row: int, column: int, target: Any, source_type: type, zero: Any
) -> int:
    """Write the sum of the terms from `column` on, while whole vectors fit. Returns where it stopped."""
    lanes = lanes_of(zero)
    while column + lanes <= segment[0]:
        total = zero
        for term in range(segment[1]):
            value = load(
                advance(_start(matrices, segment, 4 + 2 * term, row, source_type), column), lanes, zero
            )
            total = total + value if term else value  # which keeps -0.0
        store(advance(target, column), lanes, total)
        column += lanes
    return column


@jit
def _start(matrices: Any, segment: Any, field: int, row: int, element_type: type) -> Any:
    matrix = advance(matrices, 2 * segment[field])
    return advance(pointer(matrix[0], element_type), row * matrix[1] + segment[field + 1])
