"""The lookup and its gradients. Bad ids are masked and bad offsets clamped; `pack` reports them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import descriptors
from ..interface import BagGradients, Bags, Pooling
from .launch import Launch, Tiling, kernel, run, width_classes, words
from .primitives import FEATURE, bag_of, load_float, locate, row_pointers, store_float, within

LOOKUP = Tiling(warps=1, elements=32)
GATHER = Tiling(warps=4, elements=16)

UNPOOLED, MEAN = tl.constexpr(Pooling.NONE.value), tl.constexpr(Pooling.MEAN.value)


def lookup(bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
    layout = bags.layout
    outputs = layout.empty_outputs()
    features = descriptors.features(bags, tables, outputs)
    launches = []
    for c in width_classes(words(features), FEATURE.width, layout.dtype):
        arguments = LOOKUP.arguments(c.block, layout.dtype, c.aligned(FEATURE.weight))
        # A narrow neighbour can shift these columns of an output; the tables' loads stay wide all the same.
        arguments["OUTPUT_ALIGNED"] = c.aligned(FEATURE.matrix, stride=FEATURE.stride)
        launches.append(Launch(_lookup_kernel, c.records, c.records[:, FEATURE.bags], arguments))
    run(layout.device, launches)
    return outputs


def gather(bags: Bags, gradients: Sequence[Tensor | None], owned: bool = False) -> BagGradients:
    layout, result = bags.layout, BagGradients.empty(bags)
    matrices = descriptors.as_matrices(layout, gradients)
    features = descriptors.features(bags, matrices=matrices, values=result.values)
    launches = []
    for c in width_classes(words(features), FEATURE.width, layout.dtype):
        arguments = GATHER.arguments(c.block, layout.dtype, c.aligned(FEATURE.matrix, stride=FEATURE.stride))
        items = np.where(c.records[:, FEATURE.matrix], c.records[:, FEATURE.bags], 0)
        launches.append(Launch(_gather_kernel, c.records, items, arguments))
    run(layout.device, launches)
    return result


def weight_gradients(gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
    layout = gradients.bags.layout
    result = torch.empty_like(gradients.bags.ids, dtype=torch.float32)
    features = descriptors.features(gradients.bags, tables, values=gradients.values)
    features["matrix"] = result.data_ptr() + 4 * gradients.bags.id_starts[:-1]
    features["count"] *= (features["weights"] != 0) & (features["bags"] > 0)
    launches = []
    for c in width_classes(words(features), FEATURE.width, layout.dtype):
        arguments = GATHER.arguments(c.block, layout.dtype, c.aligned(FEATURE.weight, FEATURE.values))
        launches.append(Launch(_weight_gradients_kernel, c.records, c.records[:, FEATURE.count], arguments))
    run(layout.device, launches)
    return result


@kernel
def _lookup_kernel(
    plan: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
    OUTPUT_ALIGNED: tl.constexpr,
) -> None:
    """Pool `ROWS` bags side by side: each turn of the loop adds every bag's next row."""
    feature, bag = locate(plan, ROWS)
    live = bag < tl.load(feature + FEATURE.bags)
    at, end = _bounds(feature, bag, live)
    ids = tl.load(feature + FEATURE.ids).to(tl.pointer_type(tl.int64))
    weights = tl.load(feature + FEATURE.weights)
    table = tl.load(feature + FEATURE.weight)
    rows = tl.load(feature + FEATURE.rows)
    width = tl.load(feature + FEATURE.width)
    pooling = tl.load(feature + FEATURE.pooling)
    padding = tl.where(pooling == UNPOOLED, -1, tl.load(feature + FEATURE.padding))
    columns = within(width, BLOCK, VECTOR)
    row_bytes = width * (DTYPE.primitive_bitwidth // 8)

    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    size = tl.full((ROWS,), 0, tl.int32)
    row = tl.load(ids + at, at < end, -1)
    turns = tl.max(end - at)
    while turns > 0:
        kept = (row >= 0) & (row < rows) & (row != padding)
        pointers = row_pointers(table + row * row_bytes, BLOCK, DTYPE, VECTOR > 1)
        scale = tl.load(weights.to(tl.pointer_type(tl.float32)) + at, tl.where(kept, weights, 0) != 0, 1.0)
        at += 1
        row = tl.load(ids + at, at < end, -1)  # a turn early, so that it arrives with these rows
        total += scale[:, None] * load_float(pointers, kept[:, None] & columns)
        size += kept.to(tl.int32)
        turns -= 1
    if pooling == MEAN:
        total /= tl.maximum(size, 1).to(tl.float32)[:, None]
    pointers = row_pointers(_places(feature, bag, DTYPE), BLOCK, DTYPE, OUTPUT_ALIGNED)
    store_float(pointers, total, live[:, None] & columns)


@kernel
def _gather_kernel(
    plan: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, VECTOR: tl.constexpr
) -> None:
    feature, bag = locate(plan, ROWS)
    live = bag < tl.load(feature + FEATURE.bags)
    width = tl.load(feature + FEATURE.width)
    mask = live[:, None] & within(width, BLOCK, VECTOR)
    gradient = load_float(row_pointers(_places(feature, bag, DTYPE), BLOCK, DTYPE, VECTOR > 1), mask)
    if tl.load(feature + FEATURE.pooling) == MEAN:
        at, end = _bounds(feature, bag, live)
        size = end - at
        padding = tl.load(feature + FEATURE.padding)
        if padding >= 0:
            ids = tl.load(feature + FEATURE.ids).to(tl.pointer_type(tl.int64))
            turns = tl.max(size)
            while turns > 0:
                size -= (tl.load(ids + at, at < end, -1) == padding).to(tl.int64)
                at += 1
                turns -= 1
        gradient /= tl.maximum(size, 1).to(tl.float32)[:, None]
    values = tl.load(feature + FEATURE.values) + bag * width * 4
    tl.store(row_pointers(values, BLOCK, tl.float32, VECTOR > 1), gradient, mask)


@kernel
def _weight_gradients_kernel(
    plan: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, VECTOR: tl.constexpr
) -> None:
    """Each id's row times its bag's gradient. The record's `matrix` is where the results go."""
    feature, at = locate(plan, ROWS)
    live = at < tl.load(feature + FEATURE.count)
    width = tl.load(feature + FEATURE.width)
    row = tl.load(tl.load(feature + FEATURE.ids).to(tl.pointer_type(tl.int64)) + at, live, -1)
    kept = (row >= 0) & (row < tl.load(feature + FEATURE.rows)) & (row != tl.load(feature + FEATURE.padding))
    mask = kept[:, None] & within(width, BLOCK, VECTOR)
    table = tl.load(feature + FEATURE.weight) + row * width * (DTYPE.primitive_bitwidth // 8)
    values = tl.load(feature + FEATURE.values) + bag_of(feature, at, live) * width * 4
    products = load_float(row_pointers(table, BLOCK, DTYPE, VECTOR > 1), mask)
    products *= tl.load(row_pointers(values, BLOCK, tl.float32, VECTOR > 1), mask, 0.0)
    tl.store(
        tl.load(feature + FEATURE.matrix).to(tl.pointer_type(tl.float32)) + at, tl.sum(products, 1), live
    )


@triton.jit
def _bounds(feature: tl.tensor, bag: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each bag starts and ends among the feature's ids."""
    offsets = tl.load(feature + FEATURE.offsets).to(tl.pointer_type(tl.int64)) + bag
    count = tl.load(feature + FEATURE.count)
    start = tl.minimum(tl.maximum(tl.load(offsets, live, 0), 0), count)
    return start, tl.minimum(tl.maximum(tl.load(offsets + 1, live, 0), start), count)


@triton.jit
def _places(feature: tl.tensor, bag: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Each bag's address in an output, or in that output's gradient."""
    run = tl.load(feature + FEATURE.run)
    stride = tl.load(feature + FEATURE.stride)
    element = bag * stride
    if run > 1:
        element = bag // run * stride + bag % run * tl.load(feature + FEATURE.width)
    return tl.load(feature + FEATURE.matrix) + element * (DTYPE.primitive_bitwidth // 8)
