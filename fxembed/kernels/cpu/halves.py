"""Vectors of float16, given by their bits, to and from float32.

Where x86 lacks the instructions, LLVM would call functions that Numba does not link, and abort the process.
"""

from typing import Any

from llvmlite import ir

_SHIFT, _REBIAS = 13, 112 << 23  # between the two formats' mantissas, and their exponents


def _is_native(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


def _types(like: Any) -> list[Any]:
    elements = ir.HalfType(), ir.IntType(16), ir.FloatType(), ir.IntType(32)
    return [ir.VectorType(element, like.type.count) for element in elements]


def to_floats(context: Any, b: Any, value: Any) -> Any:
    halves, _, floats, ints = _types(value)
    if _is_native(context):
        return b.fpext(b.bitcast(value, halves), floats)
    bits = b.zext(value, ints)
    size = b.and_(bits, ints(0x7FFF))
    moved = b.shl(size, ints(_SHIFT))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, floats), floats(2.0**-24)), ints)
    result = b.select(b.icmp_unsigned("<", size, ints(0x0400)), subnormal, b.add(moved, ints(_REBIAS)))
    result = b.select(b.icmp_unsigned("<", size, ints(0x7C00)), result, b.or_(moved, ints(0x7F800000)))
    return b.bitcast(b.or_(result, b.shl(b.xor(bits, size), ints(16))), floats)


def from_floats(context: Any, b: Any, value: Any) -> Any:
    """To the nearest, ties to even."""
    halves, shorts, floats, ints = _types(value)
    if _is_native(context):
        return b.bitcast(b.fptrunc(value, halves), shorts)
    bits = b.bitcast(value, ints)
    size = b.and_(bits, ints(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, ints(_SHIFT)), ints(1))
    result = b.lshr(b.add(b.add(size, ints(0xFFF - _REBIAS)), odd), ints(_SHIFT))
    # The floats above 0.5 are spaced as float16's subnormals are, so this sum rounds as those do.
    subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, floats), floats(0.5)), ints), ints(0x3F000000))
    result = b.select(b.icmp_unsigned("<", size, ints(0x38800000)), subnormal, result)
    result = b.select(b.icmp_unsigned("<", size, ints(0x47800000)), result, ints(0x7C00))
    result = b.select(b.icmp_unsigned(">", size, ints(0x7F800000)), ints(0x7E00), result)
    return b.trunc(b.or_(result, b.lshr(b.xor(bits, size), ints(16))), shorts)
