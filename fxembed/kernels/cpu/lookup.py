"""The kernels that walk bags: pack, lookup, gather and the gradient of per-sample weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..descriptors import FEATURE, SOURCE
from ..interface import NO_PADDING, Pooling
from .runtime import EXTRA, FAULTS, ITEMS, RECORDS, jit, kernel, share, tasks
from .simd import LANES, advance, first_of, load, pointer, prefetch, record, splat, store, total

_ONE = np.float32(1)


@kernel
def pack(table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            f = record(job[RECORDS], index, FEATURE)
            first, end = share(f.count, part, parts)
            ids, step = pointer(f.ids, np.int64), job[ITEMS]
            _copy_integers(record(job[EXTRA], index, SOURCE), ids, first, end)
            if f.weights:
                source = record(job[EXTRA], index + 2 * step, SOURCE)
                _copy_weights(source, pointer(f.weights, np.float32), first, end, table_type)
            well_formed = part > 0 or _pack_offsets(f, record(job[EXTRA], index + step, SOURCE))
            if not well_formed or _any_out_of_range(ids, first, end, f.rows):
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
    start = pointer(source.address, element_type)
    if source.columns == source.count and source.stride == 1:
        for position in range(first, end, LANES):
            store(out, position, end, load(start, position, end))
        return
    for position in range(first, end):
        row, column = divmod(position, source.columns)
        out[position] = total(load(advance(start, row * source.row_stride + column * source.stride), 0, 1))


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
        _copy_integers(source, offsets, 0, source.count)
    elif bags:
        size = f.count // bags
        for bag in range(bags):
            offsets[bag] = bag * size
    good = offsets[0] == 0 and offsets[bags] == f.count
    for bag in range(bags):
        good &= offsets[bag] <= offsets[bag + 1]
    return good


@kernel
def lookup(table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            f = record(job[RECORDS], index, FEATURE)
            first, end = share(f.bags, part, parts)
            _pool(
                f,
                pointer(f.weight, table_type),
                pointer(f.matrix, table_type),
                row_scratch(f.width),
                first,
                end,
            )

    return run


@jit
def _pool(f: Any, table: Any, matrix: Any, scratch: Any, first: int, end: int) -> None:
    sums = first_of(scratch)
    ids, offsets, weights = (
        pointer(f.ids, np.int64),
        pointer(f.offsets, np.int64),
        pointer(f.weights, np.float32),
    )
    width, weighted, mean, last = f.width, f.weights != 0, f.pooling == Pooling.MEAN.value, f.count - 1
    skipped = NO_PADDING if f.pooling == Pooling.NONE.value else f.padding
    run, stride, ahead = f.run, f.stride, rows_ahead(width)
    for bag in range(first, end):
        out, start, stop = advance(matrix, _place(bag, run, stride, width)), offsets[bag], offsets[bag + 1]
        prefetch(advance(matrix, _place(bag + 4, run, stride, width)), width)
        if stop - start == 1 and not weighted and ids[start] != skipped:
            prefetch(advance(table, ids[min(start + ahead, last)] * width), width)
            row = advance(table, ids[start] * width)
            for column in range(0, width, LANES):
                store(out, column, width, load(row, column, width))
            continue
        for column in range(0, width, LANES):
            store(sums, column, column + LANES, splat(0))
        size = 0
        for position in range(start, stop):
            prefetch(advance(table, ids[min(position + ahead, last)] * width), width)
            if ids[position] != skipped:
                add_row(
                    sums,
                    advance(table, ids[position] * width),
                    weights[position] if weighted else _ONE,
                    width,
                )
                size += 1
        scale = _ONE / np.float32(size) if mean and size else _ONE
        for column in range(0, width, LANES):
            store(out, column, width, load(sums, column, column + LANES) * scale)


@kernel
def gather(table_type: type) -> Callable[[Any], None]:
    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            f = record(job[RECORDS], index, FEATURE)
            if f.matrix:
                first, end = share(f.bags, part, parts)
                _gather(f, pointer(f.matrix, table_type), pointer(f.values, np.float32), first, end)

    return run


@jit
def _gather(f: Any, matrix: Any, values: Any, first: int, end: int) -> None:
    width, run, stride, mean = f.width, f.run, f.stride, f.pooling == Pooling.MEAN.value
    ahead = rows_ahead(width)
    for bag in range(first, end):
        prefetch(advance(matrix, _place(bag + ahead, run, stride, width)), width)
        row, out = advance(matrix, _place(bag, run, stride, width)), advance(values, bag * width)
        scale = _ONE / np.float32(max(_bag_size(f, bag), 1)) if mean else _ONE
        for column in range(0, width, LANES):
            store(out, column, width, load(row, column, width) * scale)


@jit
def _bag_size(f: Any, bag: int) -> int:
    ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
    size = offsets[bag + 1] - offsets[bag]
    if f.padding != NO_PADDING:
        for position in range(offsets[bag], offsets[bag + 1]):
            size -= ids[position] == f.padding
    return size


@kernel
def weight_gradients(table_type: type) -> Callable[[Any], None]:
    """Each record's `weights` says where its results go."""

    def run(job: Any) -> None:
        for index, part, parts in tasks(job):
            f = record(job[RECORDS], index, FEATURE)
            ids, offsets = pointer(f.ids, np.int64), pointer(f.offsets, np.int64)
            table, out, width = pointer(f.weight, table_type), pointer(f.weights, np.float32), f.width
            first, end = share(f.bags if f.weights else 0, part, parts)
            for bag in range(first, end):
                gradient = advance(pointer(f.values, np.float32), bag * width)
                for position in range(offsets[bag], offsets[bag + 1]):
                    prefetch(
                        advance(table, ids[min(position + rows_ahead(width), f.count - 1)] * width), width
                    )
                    row, products = advance(table, ids[position] * width), splat(0)
                    for column in range(0, width, LANES):
                        products += load(row, column, width) * load(gradient, column, width)
                    out[position] = 0 if ids[position] == f.padding else total(products)

    return run


@jit
def row_scratch(width: int) -> np.ndarray:
    return np.empty(width + LANES, np.float32)  # Numba aligns it to a vector


@jit
def add_row(sums: Any, row: Any, weight: np.float32, width: int) -> None:
    """`sums += weight * row`, where `sums` is padded to whole vectors."""
    for column in range(0, width, LANES):
        whole = column + LANES
        store(sums, column, whole, load(sums, column, whole) + weight * load(row, column, width))


@jit
def rows_ahead(width: int) -> int:
    """How far ahead to prefetch: enough cache lines to hide the latency of memory."""
    return max(2, min(24, 1024 // max(width, 1)))


@jit
def _place(bag: int, run: int, stride: int, width: int) -> int:
    return bag * stride if run == 1 else bag // run * stride + bag % run * width
