"""Copying and checking all features' ids, offsets and weights in one launch."""

from __future__ import annotations

import numpy as np
import triton
import triton.language as tl

from .. import descriptors, interface
from ..interface import Bags, Inputs, Layout
from .faults import monitor
from .launch import DTYPES, Launch, kernel, run, words
from .primitives import FEATURE, fields, load_float, locate

ANY_ID = tl.constexpr(interface.ANY_ID)
# A record is a FEATURE, then a SOURCE each for the ids, the offsets and the weights.
SOURCE = fields(descriptors.SOURCE)
IDS, OFFSETS, WEIGHTS = (tl.constexpr(len(FEATURE.value) + i * len(SOURCE.value)) for i in range(3))


def pack(layout: Layout, inputs: Inputs) -> Bags:
    bags = Bags.empty(layout, inputs)
    features = descriptors.features(bags)
    sources, _copies = descriptors.sources(layout, inputs)
    records = np.concatenate([words(features), *words(sources)], 1)
    items = np.maximum(features["count"], features["bags"] + 1)
    faults = monitor(bags.ids.device)
    arguments = {
        "flag": faults.flag,
        "host_flag": faults.host_flag,
        "ROWS": 512,
        "DTYPE": DTYPES[layout.dtype],
    }
    with faults.lock:
        faults.before_pack()
        run(layout.device, [Launch(_pack_kernel, records, items, arguments)])
        faults.after_pack(bags)
    return bags


@kernel
def _pack_kernel(
    plan: tl.tensor, flag: tl.tensor, host_flag: tl.tensor, ROWS: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    feature, at = locate(plan, ROWS)
    count = tl.load(feature + FEATURE.count)
    bags = tl.load(feature + FEATURE.bags)

    live = at < count
    ids = _read_integers(feature + IDS, at, 0)
    tl.store(tl.load(feature + FEATURE.ids).to(tl.pointer_type(tl.int64)) + at, ids, live)
    rows = tl.load(feature + FEATURE.rows)
    bad = (at < tl.where(rows == ANY_ID, 0, count)) & ((ids < 0) | (ids >= rows))

    weights = tl.load(feature + FEATURE.weights)
    if weights != 0:
        given = _addresses(feature + WEIGHTS, at).to(tl.pointer_type(DTYPE))
        tl.store(weights.to(tl.pointer_type(tl.float32)) + at, load_float(given, live), live)

    if tl.load(feature + OFFSETS + SOURCE.itemsize) != 0:
        start = _read_integers(feature + OFFSETS, at, count)
        bad |= (at < bags) & (start > _read_integers(feature + OFFSETS, at + 1, count))
    else:
        start = at * (count // tl.maximum(bags, 1))
    tl.store(tl.load(feature + FEATURE.offsets).to(tl.pointer_type(tl.int64)) + at, start, at <= bags)
    bad |= ((at == 0) & (start != 0)) | ((at == bags) & (start != count))

    if tl.max(bad.to(tl.int32)) != 0:
        tl.store(flag, 1)
        tl.store(host_flag, 1)


@triton.jit
def _addresses(source: tl.tensor, at: tl.tensor) -> tl.tensor:
    columns = tl.load(source + SOURCE.columns)
    stride = tl.load(source + SOURCE.stride)
    element = at * stride
    if columns < tl.load(source + SOURCE.count):
        element = at // columns * tl.load(source + SOURCE.row_stride) + at % columns * stride
    return tl.load(source + SOURCE.address) + element * tl.load(source + SOURCE.itemsize)


@triton.jit
def _read_integers(source: tl.tensor, at: tl.tensor, past_the_end: tl.tensor) -> tl.tensor:
    addresses = _addresses(source, at)
    live = at < tl.load(source + SOURCE.count)
    if tl.load(source + SOURCE.itemsize) == 4:
        values = tl.load(addresses.to(tl.pointer_type(tl.int32)), live).to(tl.int64)
    else:
        values = tl.load(addresses.to(tl.pointer_type(tl.int64)), live)
    return tl.where(live, values, past_the_end)
