"""A segment copy in Numba, on torch's threads. It goes through the batch a few rows at a time.

Segments are read out of order, which memory serves at half its speed. So while it copies one block of rows,
it prefetches the next one in order.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import buffers
from ..cpu.compiling import jit, kernel
from ..cpu.runtime import EXTRA, ITEMS, address, launch, share, tasks
from ..cpu.simd import ELEMENT, advance, lanes_of, load, pointer, prefetch, store, zeros
from .plan import RegroupJob, Run, addressable

_BLOCK = 4  # rows, at most
_SERIAL = 1 << 17  # elements; below this, `launch` costs more than a second thread saves
_POOLED = 1 << 18  # elements; smaller targets come faster from the C allocator
_ONE_TASK = [int(field in (ITEMS, EXTRA + 1)) for field in range(EXTRA + 2)]  # a job, as `launch` makes them
_FIELDS = len(_ONE_TASK)


def why_unsupported(job: RegroupJob) -> str | None:
    if job.device.type != "cpu":
        return f"needs tensors on the CPU, but these are on {job.device}"
    return None if {job.source_dtype, job.dtype} <= ELEMENT.keys() else "needs float32, bfloat16 or float16"


def prepare(job: RegroupJob) -> Run:
    plan, rows, dtype, device = job.plan, job.rows, job.dtype, job.device
    compiled = regroup(ELEMENT[job.source_dtype], ELEMENT[dtype])
    call, serial = compiled.call, job.elements < _SERIAL or torch.get_num_threads() == 1
    row = sum(plan.widths[: len(plan.sources)]) * job.source_dtype.itemsize
    block = _BLOCK if row <= 1 << 16 else 2 if row <= 1 << 17 else 1  # two of them should fit a core's cache
    # After the job: these numbers, then the address and row stride of each source and target.
    template = array(
        "q", [*_ONE_TASK, rows, block, len(plan.sources), address(plan.segments), *plan.segments.shape]
    )
    first = len(template)
    template.extend(number for width in plan.widths for number in (0, width))
    makers = [_maker(shape, dtype, device) for shape in job.shapes]

    def run(sources: Sequence[Tensor]) -> list[Tensor]:
        targets = [make() for make in makers]
        if not rows:
            return targets
        arguments, at, copies = template[:], first, []
        for tensor in (*sources, *targets):
            if tensor.is_neg() or not (tensor.is_contiguous() and (start := tensor.data_ptr())):
                copies.append(tensor := addressable(tensor, rows, arguments[at + 1]))
                start, arguments[at + 1] = tensor.data_ptr(), tensor.stride(0)
            arguments[at] = start
            at += 2
        if serial:
            call(arguments.buffer_info()[0])
        else:
            launch(compiled, plan.segments, job.elements, arguments.buffer_info()[0])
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
        rows, block, sources = arguments[0], arguments[1], arguments[2]
        segments, count, fields = pointer(arguments[3], np.int64), arguments[4], arguments[5]
        matrices, types = advance(arguments, 6), (source_type, target_type)
        for _, part, parts in tasks(job):
            first, end = share(rows, part, parts)
            for top in range(first, end, block):
                size, source, left, coming = min(block, end - top), 0, 0, pointer(0, source_type)
                for number in range(count):
                    if left <= 0 and source < sources:
                        start, stride = pointer(matrices[2 * source], source_type), matrices[2 * source + 1]
                        source, left, coming = (
                            source + 1,
                            block * stride,
                            advance(start, (top + size) * stride),
                        )
                    segment = advance(segments, number * fields)
                    done = np.int64(0)
                    if segment[0] >= 16:
                        done = _move(segment, matrices, top, size, done, coming, types, zeros(16))
                    if done + 4 <= segment[0]:
                        done = _move(segment, matrices, top, size, done, coming, types, zeros(4))
                    if done < segment[0]:
                        _move(segment, matrices, top, size, done, coming, types, zeros(1))
                    read = size * segment[0] * segment[1]
                    left, coming = left - read, advance(coming, read)

    return run


@jit
def _move(
    segment: Any, matrices: Any, top: int, rows: int, column: int, coming: Any, types: Any, zero: Any
) -> int:
    """Write a block of a segment from `column` on, while whole vectors fit. Returns where it stopped.

    It prefetches as many elements as it reads, from `coming` on.
    """
    lanes, width, terms = lanes_of(zero), segment[0], segment[1]
    target, target_stride = _start(matrices, segment, 2, top, types[1]), matrices[2 * segment[2] + 1]
    source, source_stride = _start(matrices, segment, 4, top, types[0]), matrices[2 * segment[4] + 1]
    while column + lanes <= width:
        for row in range(_BLOCK):  # a constant, so that it is unrolled
            if row < rows:
                place, ahead = (
                    advance(target, row * target_stride + column),
                    advance(coming, (column * rows + row * lanes) * terms),
                )
                if lanes == 16 or row == 0:
                    prefetch(ahead, lanes, zero)
                if lanes == 16:
                    prefetch(advance(place, max(width, 64)), lanes, zero)
                total = load(advance(source, row * source_stride + column), lanes, zero) if terms else zero
                term = 1
                while term < terms:
                    prefetch(advance(ahead, term * lanes), lanes, zero)
                    other = _start(matrices, segment, 4 + 2 * term, top + row, types[0])
                    total += load(advance(other, column), lanes, zero)
                    term += 1
                store(place, lanes, total)
        column += lanes
    return column


@jit
def _start(matrices: Any, segment: Any, field: int, row: int, element_type: type) -> Any:
    matrix = advance(matrices, 2 * segment[field])
    return advance(pointer(matrix[0], element_type), row * matrix[1] + segment[field + 1])
