"""Raw pointers and vectors of eight floats, for Numba.

LLVM vectorises a loop over a row well only when it knows the width, and compiling for each width
would cost seconds apiece. With explicit vectors, one compilation serves every width.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Each takes a typing context first, which its callers do not pass.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

LANES = 8
# Numba has no 16-bit floats, so an integer type stands for each.
ELEMENT = {torch.float32: np.float32, torch.bfloat16: np.int16, torch.float16: np.uint16}

_I32, _FLOAT = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS, _SHORTS, _HALVES = (
    ir.VectorType(element, LANES) for element in (_FLOAT, _I32, ir.IntType(16), ir.HalfType())
)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("fxembed_vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _FLOATS))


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
def first_of(_: Any, array: Any) -> Any:
    """A pointer into an array. Numba frees an array at its last use, so take one that the caller holds."""
    result = types.CPointer(array.dtype)
    return result(array), lambda c, b, _, args: c.make_array(array)(c, b, args[0]).data


@intrinsic
def fetch_and_add(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda _c, b, _, args: b.atomic_rmw("add", *args, "monotonic")


@intrinsic
def prefetch(_: Any, start: Any, count: Any) -> Any:
    """Start to fetch every cache line under `count` elements."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        long = ir.IntType(64)
        first = builder.and_(builder.ptrtoint(args[0], long), long(-64))
        end = builder.ptrtoint(builder.gep(args[0], [args[1]]), long)
        with cgutils.for_range_slice(builder, first, end, long(64)) as (address, _):
            line = builder.inttoptr(address, cgutils.voidptr_t)
            _call(builder, "prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(start, types.int64), emit


@intrinsic
def load(_: Any, row: Any, column: Any, width: Any) -> Any:
    """`row[column : column + LANES]` as floats. Those past `width` are not read, and are zero."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        raw = _FLOATS if row.dtype == types.float32 else _SHORTS
        slot = cgutils.alloca_once(builder, raw)
        address, whole, mask = _locate(builder, raw, *args)
        with builder.if_else(whole, likely=True) as (full, partial):
            with full:
                builder.store(builder.load(address, align=1), slot)
            with partial:
                name = f"masked.load.{_suffix(raw)}.p0"
                builder.store(_call(builder, name, raw, address, _I32(1), mask, raw(None)), slot)
        value = builder.load(slot)
        if row.dtype == types.int16:
            return builder.bitcast(builder.shl(builder.zext(value, _INTS), _ints(16)), _FLOATS)
        return builder.fpext(builder.bitcast(value, _HALVES), _FLOATS) if row.dtype == types.uint16 else value

    return VECTOR(row, types.int64, types.int64), emit


@intrinsic
def store(_: Any, row: Any, column: Any, width: Any, vector: Any) -> Any:
    """The reverse of `load`, rounding to the nearest, ties to even."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        value = args[3]
        if row.dtype == types.uint16:
            value = builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
        elif row.dtype == types.int16:
            bits = builder.bitcast(value, _INTS)
            odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))
            rounded = builder.lshr(builder.add(bits, builder.add(odd, _ints(0x7FFF))), _ints(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            value = builder.trunc(builder.select(is_nan, _ints(0x7FC0), rounded), _SHORTS)
        address, whole, mask = _locate(builder, value.type, *args[:3])
        with builder.if_else(whole, likely=True) as (full, partial):
            with full:
                builder.store(value, address, align=1)
            with partial:
                name = f"masked.store.{_suffix(value.type)}.p0"
                _call(builder, name, ir.VoidType(), value, address, _I32(1), mask)

    return types.void(row, types.int64, types.int64, VECTOR), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return VECTOR(types.float32), lambda _c, b, _, args: _broadcast(b, args[0])


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return VECTOR(VECTOR), lambda _c, b, _, args: _call(b, f"sqrt.{_suffix(_FLOATS)}", _FLOATS, args[0])


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = _call(builder, f"vector.reduce.fadd.{_suffix(_FLOATS)}", _FLOAT, _FLOAT(-0.0), args[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(VECTOR), emit


def _arithmetic(functions: tuple[Callable[..., Any], ...], instruction: str) -> None:
    """Give vectors an operator, with another vector or a number on either side."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            operands = (x if x.type == _FLOATS else _broadcast(builder, x) for x in args)
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return VECTOR(*(side if side == VECTOR else types.float32 for side in (left, right))), emit

    for function in functions:
        overload(function)(lambda x, y: (lambda x, y: apply(x, y)) if VECTOR in (x, y) else None)


_arithmetic((operator.add, operator.iadd), "fadd")
_arithmetic((operator.sub,), "fsub")
_arithmetic((operator.mul,), "fmul")
_arithmetic((operator.truediv,), "fdiv")


def _locate(builder: Any, vector_type: Any, row: Any, column: Any, width: Any) -> tuple[Any, Any, Any]:
    """A vector's address, whether all of it lies inside the row, and which lanes do."""
    left = builder.sub(width, column)
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), _broadcast(builder, builder.trunc(left, _I32)))
    address = builder.bitcast(builder.gep(row, [column]), vector_type.as_pointer())
    return address, builder.icmp_signed(">=", left, left.type(LANES)), mask


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _I32(0)), empty, _INTS(None))


def _ints(number: int) -> Any:
    return _INTS([number] * LANES)


def _suffix(vector_type: Any) -> str:
    return f"v{LANES}{vector_type.element.intrinsic_name}"


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)
