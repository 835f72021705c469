"""Device functions that the kernels share.

Two habits in the kernels are for the sake of Triton's interpreter. It cannot turn a tensor into a `range` in
every version, so loops are `while` loops. It mistypes a scalar comparison that is broadcast, so one enters a
mask through `tl.where`.
"""

from __future__ import annotations

from collections import namedtuple

import numpy as np
import triton
import triton.language as tl

from .. import descriptors

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def fields(record: np.dtype | None, extra: str = "") -> tl.constexpr:
    """Each field's position in a record that `extra` fields follow, as attributes that kernels can read."""
    names = [*getattr(record, "names", ()), *extra.split()]
    positions = {name: position for position, name in enumerate(names)}
    # The compiler looks for attributes in a constexpr's value, and the interpreter in the constexpr itself.
    result = tl.constexpr(namedtuple("positions", positions)(**positions))
    vars(result).update(positions)
    return result


FEATURE = fields(descriptors.FEATURE)


@triton.jit
def locate(plan: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's record, and the `ROWS` items of that record that are its share. See `launch.run`."""
    program = tl.program_id(0)
    count = tl.load(plan).to(tl.int32)
    firsts = plan + 2
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(firsts + middle) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    record = firsts + count + 1 + low * tl.load(plan + 1)
    return record, (program - tl.load(firsts + low)) * ROWS + tl.arange(0, ROWS)


@triton.jit
def row_pointers(
    address: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Pointers to `BLOCK` elements from each address on. `ALIGNED` promises multiples of 16 bytes."""
    first = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first[:, None] + tl.arange(0, BLOCK)[None, :]


@triton.jit
def within(width: tl.tensor, BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """The mask of a row's columns, in a form from which the compiler sees that it splits no vector."""
    return tl.arange(0, BLOCK)[None, :] < width.to(tl.int32) // VECTOR * VECTOR


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as float32, with 0 where masked."""
    x = tl.load(pointers, mask, 0.0)
    if INTERPRETED and x.dtype == tl.bfloat16:  # whose own conversion gets subnormals wrong
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def store_float(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values, rounded to the nearest."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # whose own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, x, mask)


@triton.jit
def bag_of(feature: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The bag that holds each of a feature's ids. Whatever the offsets hold, it is one of the bags."""
    offsets = tl.load(feature + FEATURE.offsets).to(tl.pointer_type(tl.int64))
    bags = tl.load(feature + FEATURE.bags)
    # The guess is right, and the search skipped, if the bags are all of one size.
    guess = tl.minimum(at // tl.maximum(tl.load(feature + FEATURE.count) // bags, 1), bags - 1)
    low = tl.where(live & (tl.load(offsets + guess) > at), 0, guess)
    high = tl.where(live & (tl.load(offsets + guess + 1) <= at), bags, guess + 1)
    longest = tl.max(high - low)
    while longest > 1:
        middle = (low + high) >> 1
        reached = tl.load(offsets + middle) <= at
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
        longest = (longest + 1) >> 1
    return low


@triton.jit
def first_at_least(keys: tl.tensor, count: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Where each key first occurs among the sorted ones, or would."""
    low, high, longest = key * 0, key * 0 + count, count
    while longest > 0:
        middle = (low + high) >> 1
        below = tl.load(keys + middle, low < high, 0) < tl.where(low < high, key, 0)
        low, high = tl.where(below, middle + 1, low), tl.where(below, high, middle)
        longest >>= 1
    return low
