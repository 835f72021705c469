"""Raw pointers and vectors of floats, for Numba.

Rows come from memory as fast as the processor can look ahead, which it does best when a row takes
few instructions and no loop. So a kernel is compiled for a number of lanes, and holds that many of a
row's columns in registers. A few powers of two serve every width.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from . import halves

# Each takes a typing context first, which its callers do not pass.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

REGISTER = 8  # lanes
MOST_LANES = 128
# Numba has no 16-bit floats, so an integer type stands for each.
ELEMENT = {torch.float32: np.float32, torch.bfloat16: np.int16, torch.float16: np.uint16}

_I16, _I32, _I64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"fxembed_vector{lanes}")
        self.lanes = lanes

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.of(_FLOAT)))


def variant_for(width: int) -> tuple[int, bool]:
    """The lanes of the kernel that serves rows of this width, and whether such a row is just one vector."""
    lanes = min(max(1 << (width - 1).bit_length(), REGISTER), MOST_LANES)
    return lanes, width == lanes


@intrinsic
def width_served(_: Any, width: Any, like: Any, whole: Any) -> Any:
    """The width, as a constant if it is `whole`; or 0, if `variant_for` gives it to another kernel."""
    above = like.lanes // 2 if like.lanes > REGISTER else 0
    most = like.lanes if like.lanes < MOST_LANES else 2**62

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        is_whole = builder.icmp_signed("==", args[0], _I64(like.lanes))
        fits = builder.icmp_unsigned("<", builder.sub(args[0], _I64(above + 1)), _I64(most - above))
        serves = builder.and_(fits, builder.icmp_unsigned("==", is_whole, args[2]))
        return builder.select(serves, builder.select(args[2], _I64(like.lanes), args[0]), _I64(0))

    return types.int64(types.int64, like, types.boolean), emit


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.dtype)
    return result(types.int64, element), lambda c, b, _, args: b.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def record(_: Any, address: Any, index: Any, dtype: Any) -> Any:
    """One of the NumPy records that start at `address`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = builder.add(args[0], builder.mul(args[1], args[1].type(dtype.dtype.size)))
        return builder.inttoptr(start, context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, types.int64, dtype), emit


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    return start(start, types.int64), lambda _c, b, _, args: b.gep(args[0], [args[1]])


@intrinsic
def allocate(_: Any, size: Any) -> Any:
    """The address of so many bytes, or 0. A NumPy array would take longer to compile than most kernels."""
    return types.int64(types.int64), lambda _c, b, _, args: _call_c(b, "malloc", _I64, *args)


@intrinsic
def free(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _c, b, _, args: _call_c(b, "free", ir.VoidType(), *args) and None


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        to, start = (builder.inttoptr(at, cgutils.voidptr_t) for at in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def bit_length(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.sub(_I64(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), emit


@intrinsic
def fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda _c, b, _, args: b.atomic_rmw("add", *args, "monotonic")


@intrinsic
def exchange(_: Any, place: Any, value: Any) -> Any:
    return types.int64(place, types.int64), lambda _c, b, _, args: b.atomic_rmw("xchg", *args, "acq_rel")


@intrinsic
def opaque(_: Any, number: Any) -> Any:
    """The number, hidden from LLVM, which then does not unroll a short loop that counts through it."""
    return types.int64(types.int64), lambda _c, b, _, args: _opaque(b, *args)


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    """A vector of a constant number of lanes. The functions below take one as `like`, for its size."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    result = Vector(lanes.literal_value)
    return result(lanes), lambda *_: result.of(_FLOAT)(None)


@intrinsic
def lanes_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: _I64(like.lanes)


@intrinsic
def prefetch(_: Any, start: Any, count: Any, like: Any) -> Any:
    """Start to fetch what `load` would read."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def fetch(address: Any) -> None:
            line = builder.inttoptr(address, cgutils.voidptr_t)
            _call(builder, "prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

        first, size = builder.ptrtoint(args[0], _I64), start.dtype.bitwidth // 8
        with builder.if_else(_is_whole(builder, args[1], like), likely=True) as (whole, partial):
            with whole:
                for offset in range(0, like.lanes * size, 64):
                    fetch(builder.add(first, _I64(offset)))
            with partial:
                last = builder.sub(builder.mul(args[1], _I64(size)), _I64(1))
                fetch(builder.add(first, last))
                if like.lanes * size <= 64:
                    fetch(first)
                else:
                    with _counting(builder, last, 64) as offset:
                        fetch(builder.add(first, offset))

    return types.void(start, types.int64, like), emit


@intrinsic
def load(_: Any, start: Any, count: Any, like: Any) -> Any:
    """A vector of floats from `start`. Lanes past `count` are not read, and are zero."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        raw = like.of(_FLOAT if start.dtype == types.float32 else _I16)
        result, buffer = cgutils.alloca_once(builder, raw), cgutils.alloca_once(builder, raw)
        with builder.if_else(_is_whole(builder, args[1], like), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(builder.bitcast(args[0], raw.as_pointer()), align=1), result)
            with partial:
                builder.store(raw(None), buffer)
                with _by_register(builder, raw, args[0], args[1], buffer) as (small, memory, slot, mask):
                    name = f"masked.load.{_suffix(small)}.p0"
                    builder.store(_call(builder, name, small, memory, _I32(1), mask, small(None)), slot)
                builder.store(builder.load(buffer), result)
        value, floats, ints = builder.load(result), like.of(_FLOAT), like.of(_I32)
        if start.dtype == types.int16:
            return builder.bitcast(builder.shl(builder.zext(value, ints), ints(16)), floats)
        if start.dtype == types.uint16:
            return halves.to_floats(context, builder, value)
        return value

    return like(start, types.int64, like), emit


@intrinsic
def store(_: Any, start: Any, count: Any, vector: Any) -> Any:
    """The reverse of `load`, rounding to the nearest, ties to even."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        value, ints = args[2], vector.of(_I32)
        if start.dtype == types.uint16:
            value = halves.from_floats(context, builder, value)
        elif start.dtype == types.int16:
            bits = builder.bitcast(value, ints)
            odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))
            rounded = builder.lshr(builder.add(bits, builder.add(odd, ints(0x7FFF))), ints(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            value = builder.trunc(builder.select(is_nan, ints(0x7FC0), rounded), vector.of(_I16))
        buffer = cgutils.alloca_once(builder, value.type)
        with builder.if_else(_is_whole(builder, args[1], vector), likely=True) as (whole, partial):
            with whole:
                builder.store(value, builder.bitcast(args[0], value.type.as_pointer()), align=1)
            with partial:
                builder.store(value, buffer)
                registers = _by_register(builder, value.type, args[0], args[1], buffer)
                with registers as (small, memory, slot, mask):
                    name = f"masked.store.{_suffix(small)}.p0"
                    _call(builder, name, ir.VoidType(), builder.load(slot), memory, _I32(1), mask)

    return types.void(start, types.int64, vector), emit


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    floats = vector.of(_FLOAT)
    return vector(vector), lambda _c, b, _, args: _call(b, f"sqrt.{_suffix(floats)}", floats, args[0])


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    floats = vector.of(_FLOAT)
    return vector(vector), lambda _c, b, _, args: _call(b, f"fabs.{_suffix(floats)}", floats, args[0])


@intrinsic
def sign(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        floats = vector.of(_FLOAT)
        sides = (builder.uitofp(builder.fcmp_ordered(side, args[0], floats(None)), floats) for side in "><")
        return builder.fsub(*sides)

    return vector(vector), emit


@intrinsic
def maximum(_: Any, new: Any, old: Any) -> Any:
    """`new` where either is NaN."""
    return new(new, old), lambda _c, b, _, args: b.select(b.fcmp_unordered(">", *args), *args)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = _call(builder, f"vector.reduce.fadd.{_suffix(args[0].type)}", _FLOAT, _FLOAT(-0.0), args[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(vector), emit


def _arithmetic(functions: tuple[Callable[..., Any], ...], instruction: str) -> None:
    """Give vectors an operator, with another vector or a number on either side."""

    def result(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right
        return vector if isinstance(vector, Vector) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = (
            x
            if isinstance(kind, Vector)
            else _broadcast(
                builder, context.cast(builder, x, kind, types.float32), signature.return_type.lanes
            )
            for x, kind in zip(args, signature.args)
        )
        return getattr(builder, instruction)(*operands, flags=("contract",))

    for function in functions:
        type_callable(function)(lambda _: result)
        for sides in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *sides)(emit)


_arithmetic((operator.add, operator.iadd), "fadd")
_arithmetic((operator.sub,), "fsub")
_arithmetic((operator.mul,), "fmul")
_arithmetic((operator.truediv,), "fdiv")


def _is_whole(builder: Any, count: Any, vector: Vector) -> Any:
    return builder.icmp_signed(">=", count, _I64(vector.lanes))


@contextmanager
def _by_register(builder: Any, raw: Any, start: Any, count: Any, buffer: Any) -> Iterator[tuple[Any, ...]]:
    """A loop over `count` elements. Gives a step's type, its places in memory and buffer, and a mask."""
    step = raw.count if raw.count <= 2 * REGISTER else REGISTER
    small, lanes = ir.VectorType(raw.element, step), ir.VectorType(_I32, step)(list(range(step)))
    with _counting(builder, count, step) if step < raw.count else nullcontext(_I64(0)) as column:
        left = _broadcast(builder, builder.trunc(builder.sub(count, column), _I32), step)
        places = (
            builder.gep(builder.bitcast(base, raw.element.as_pointer()), [column]) for base in (start, buffer)
        )
        memory, slot = (builder.bitcast(place, small.as_pointer()) for place in places)
        yield small, memory, slot, builder.icmp_signed("<", lanes, left)


@contextmanager
def _counting(builder: Any, end: Any, step: int) -> Iterator[Any]:
    """A loop that LLVM does not unroll, which would take long and gain nothing."""
    with cgutils.for_range_slice(builder, _I64(0), _opaque(builder, end), _opaque(builder, _I64(step))) as (
        at,
        _,
    ):
        yield at


def _opaque(builder: Any, number: Any) -> Any:
    return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [number], False)


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_I32, lanes)(None))


def _suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def _call_c(builder: Any, name: str, result: Any, argument: Any) -> Any:
    signature = ir.FunctionType(result, [_I64])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [argument])
