"""The kernels that walk bags: pack, lookup, gather and the gradient of per-sample weights.

A task is one stripe of all features' bags, so the rows of a wide output are finished while they are cached.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..descriptors import FEATURE, SOURCE
from ..interface import ANY_ID, NO_PADDING, Pooling
from .compiling import jit, kernel
from .runtime import COUNT, EXTRA, FAULTS, RECORDS, share, tasks
from .simd import (
    REGISTER,
    advance,
    lanes_of,
    load,
    opaque,
    pointer,
    prefetch,
    record,
    store,
    total,
    width_served,
    zeros,
)

_ONE = np.float32(1)
SUM, MEAN = int(Pooling.SUM), int(Pooling.MEAN)


@jit
def _stripes(job: Any) -> Iterator[tuple[int, int, int]]:
    """As `tasks`, for each feature. Those that have few bags take turns to be in a stripe."""
    for _, part, parts in tasks(job):
        for index in range(job[COUNT]):
            turn = index if record(job[RECORDS], index, FEATURE).bags < parts else 0
            yield index, (part + turn) % parts, parts


@kernel
def pack(table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in _stripes(job):
            f = record(job[RECORDS], index, FEATURE)
            first, end = share(f.count, part, parts)
            ids, step = pointer(f.ids, np.int64), job[COUNT]
            _copy_integers(record(job[EXTRA], index, SOURCE), ids, first, end)
            if f.weights:
                source = record(job[EXTRA], index + 2 * step, SOURCE)
                _copy_weights(source, pointer(f.weights, np.float32), first, end, table_type)
            offsets = record(job[EXTRA], index + step, SOURCE)
            well_formed = part != index % parts or _pack_offsets(f, offsets)
            if not well_formed or (f.rows != ANY_ID and _any_out_of_range(ids, first, end, f.rows)):
                job[FAULTS] = 1

    return run


@jit
def _copy_integers(source: Any, out: Any, first: int, end: int) -> None:
    if source.itemsize == 4:
        _copy_strided(source, pointer(source.address, np.int32), out, first, end)
    else:
        _copy_strided(source, pointer(source.address, np.int64), out, first, end)


@jit
def _copy_strided(source: Any, start: Any, out: Any, first: int, end: int) -> None:
    columns, stride = source.columns, source.stride
    for row in range(first // columns, (end + columns - 1) // columns):
        line, base = advance(start, row * source.row_stride), row * columns
        for column in range(max(first - base, 0), min(end - base, columns)):
            out[base + column] = line[column * stride]


@jit
def _copy_weights(source: Any, out: Any, first: int, end: int, element_type: type) -> None:
    start, like = pointer(source.address, element_type), zeros(REGISTER)
    if source.columns >= source.count and source.stride == 1:
        for position in range(first, end, REGISTER):
            store(
                advance(out, position), end - position, load(advance(start, position), end - position, like)
            )
        return
    for position in range(first, end):
        row, column = divmod(position, source.columns)
        out[position] = total(load(advance(start, row * source.row_stride + column * source.stride), 1, like))


@jit
def _any_out_of_range(ids: Any, first: int, end: int, rows: int) -> bool:
    bad = False
    for position in range(first, end):
        bad |= (ids[position] < 0) | (ids[position] >= rows)
    return bad


@jit
def _pack_offsets(f: Any, source: Any) -> bool:
    """Write all of a feature's offsets, and say whether they are well formed."""
    offsets, bags = pointer(f.offsets, np.int64), f.bags
    offsets[bags] = f.count
    if source.address:
        _copy_integers(source, offsets, np.int64(0), source.count)
    elif bags:
        size = f.count // bags
        for bag in range(bags):
            offsets[bag] = bag * size
    good = offsets[0] == 0 and offsets[bags] == f.count
    for bag in range(bags):
        good &= offsets[bag] <= offsets[bag + 1]
    return good


@kernel
def lookup(lanes: int, whole: bool, table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        zero = zeros(lanes)
        for index, part, parts in _stripes(job):
            f = record(job[RECORDS], index, FEATURE)
            (first, end), width = share(f.bags, part, parts), width_served(f.width, zero, whole)
            for column in range(0, width, lanes):
                table = advance(pointer(f.weight, table_type), column)
                matrix = advance(pointer(f.matrix, table_type), column)
                columns = np.int64(lanes) if whole else min(width - column, lanes)
                if f.weights:  # each case gets a loop with no such test in it
                    _pool(f, table, matrix, first, end, columns, np.bool_(True), zero)
                else:
                    _pool(f, table, matrix, first, end, columns, np.bool_(False), zero)

    return run


@jit
def _pool(
    f: Any, table: Any, matrix: Any, first: int, end: int, columns: int, weighted: bool, zero: Any
) -> None:
    ids, offsets, weights = (
        pointer(f.ids, np.int64),
        pointer(f.offsets, np.int64),
        pointer(f.weights, np.float32),
    )
    width, run, stride, mean, last = f.width, f.run, f.stride, f.pooling == MEAN, f.count - 1
    skipped, ahead = f.padding if f.pooling in (SUM, MEAN) else NO_PADDING, rows_ahead(lanes_of(zero))
    position, at, coming = (
        offsets[first],
        place_of(first, run, stride, width),
        4 * (stride if run == 1 else width),
    )
    for early in range(position, min(position + ahead, last + 1)):
        prefetch(advance(table, ids[early] * width), columns, zero)
    for bag in range(first, end):
        prefetch(advance(matrix, at[0] + coming), columns, zero)
        pooled, size, stop = zero, 0, offsets[bag + 1]
        while position < stop:
            prefetch(advance(table, ids[min(position + ahead, last)] * width), columns, zero)
            if ids[position] != skipped:
                row = load(advance(table, ids[position] * width), columns, zero)
                pooled += weights[position] * row if weighted else row
                size += 1
            position = opaque(position + 1)
        if mean and size > 1:
            pooled = pooled / np.float32(size)
        store(advance(matrix, at[0]), columns, pooled)
        at = next_place(at, run, stride, width)


@kernel
def gather(lanes: int, whole: bool, table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        like = zeros(lanes)
        for index, part, parts in _stripes(job):
            f = record(job[RECORDS], index, FEATURE)
            matrix, values = pointer(f.matrix, table_type), pointer(f.values, np.float32)
            width, run, stride, mean = f.width, f.run, f.stride, f.pooling == MEAN
            first, end = share(f.bags, part, parts)
            if not (f.matrix and width_served(width, like, whole)):
                continue
            width = lanes if whole else width
            at, coming = (
                place_of(first, run, stride, width),
                place_of(first + rows_ahead(lanes), run, stride, width),
            )
            for bag in range(first, end):
                row, out = advance(matrix, at[0]), advance(values, bag * width)
                scale = share_of_each(f, bag) if mean else _ONE
                for c in range(0, width, lanes):
                    prefetch(advance(matrix, coming[0] + c), width - c, like)
                    store(advance(out, c), width - c, load(advance(row, c), width - c, like) * scale)
                at, coming = next_place(at, run, stride, width), next_place(coming, run, stride, width)

    return run


@jit
def share_of_each(f: Any, bag: int) -> np.float32:
    """Of a bag's rows in their mean."""
    ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
    size = offsets[bag + 1] - offsets[bag]
    if f.padding != NO_PADDING:
        for position in range(offsets[bag], offsets[bag + 1]):
            size -= ids[position] == f.padding
    return _ONE / np.float32(max(size, 1))


@kernel
def weight_gradients(lanes: int, whole: bool, table_type: type) -> Callable[[Any], None]:
    """Each record's `weights` says where its results go."""

    def run(job: Any) -> None:
        zero = zeros(lanes)
        for index, part, parts in _stripes(job):
            f = record(job[RECORDS], index, FEATURE)
            ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
            table, out, width = pointer(f.weight, table_type), pointer(f.weights, np.float32), f.width
            first, end = share(f.bags if f.weights and width_served(width, zero, whole) else 0, part, parts)
            for bag in range(first, end):
                gradient = advance(pointer(f.values, np.float32), bag * width)
                for position in range(offsets[bag], offsets[bag + 1]):
                    row, products = advance(table, ids[position] * width), zero
                    coming = advance(table, ids[min(position + rows_ahead(lanes), f.count - 1)] * width)
                    for c in range(0, width, lanes):
                        prefetch(advance(coming, c), width - c, zero)
                        products += load(advance(row, c), width - c, zero) * load(
                            advance(gradient, c), width - c, zero
                        )
                    out[position] = 0 if ids[position] == f.padding else total(products)

    return run


@jit
def rows_ahead(lanes: int) -> int:
    """How far ahead to prefetch: enough cache lines to hide the latency of memory."""
    return min(24, 1024 // lanes)


@jit
def place_of(bag: int, run: int, stride: int, width: int) -> tuple[int, int]:
    """Where a bag is in its output, from its feature's first column; and how many more its run has."""
    return bag // run * stride + bag % run * width, run - 1 - bag % run


@jit
def next_place(at: tuple[int, int], run: int, stride: int, width: int) -> tuple[int, int]:
    element, left = at
    return (element + width, left - 1) if left else (element + stride - (run - 1) * width, run - 1)
