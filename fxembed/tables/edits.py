"""Operators that work element by element, run on a gradient's rows and on one row of zeros for the rest."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import TABLE_DTYPES
from ..torch_internals import operators
from .lazy_gradient import LazyGradient, Rows

aten = torch.ops.aten
_UNTAGGED = {aten.copy_, aten.masked_fill_, aten.true_divide_, operators.convert}
_EXTREMES = {aten.any, aten.all, aten.max, aten.min, aten.amax, aten.amin}
_SUMS = {aten.sum, aten.mean, aten.count_nonzero}
_METHODS = {
    *("float", "double", "isfinite", "__invert__", "__neg__", "__abs__", "__rsub__", "__rpow__"),
    *(f"__{side}{name}__" for side in ("", "r", "i") for name in ("mul", "and", "or", "pow", "truediv")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "div")),
}


def is_editable(lazy: LazyGradient) -> bool:
    return lazy.materialized is None and not lazy.sparse and lazy.penalty is None


@torch_internals.outside_dynamo
@functools.cache
def may_stay_on_rows(name: str) -> bool:
    """Of a function or method, by its name. A copy is expected to be a real tensor."""
    if name in _METHODS or name == "clone" or not torch_internals.is_operator(name):
        return name in _METHODS
    packet = getattr(aten, name)
    return packet in _EXTREMES | _SUMS or any(_by_element(getattr(packet, o)) for o in packet.overloads())


def on_rows(func: Any, args: Any, kwargs: Any) -> LazyGradient | Tensor | None:
    """The result, for arguments among which `LazyGradient`s stand for tensors. None: nothing was done."""
    gradients = [value for value in (*args, *kwargs.values()) if isinstance(value, LazyGradient)]
    writes, packet = torch_internals.writes_to_arguments(func), func.overloadpacket
    if not gradients or not all(map(is_editable, gradients)) or {"out", "device"} & kwargs.keys():
        return None
    first = gradients[0]
    if func is aten.mul.Tensor and args[1] is first:
        args = args[::-1]
    if packet in _EXTREMES | _SUMS and len(args) == 1:
        return _reduce(func, first, kwargs)
    if not _by_element(func) or (writes and args[0] is not first):
        return None
    has_matrix = _keeps_zeros_with_a_matrix(packet, first, args)
    if not has_matrix and any(_differs_by_row(value) for value in (*args, *kwargs.values())):
        return None
    ids, stored = first.rows()
    if any(other.rows().ids is not ids for other in gradients):
        return None
    if has_matrix:
        args = (args[0], torch.cat([args[1][ids], args[1][:1]]), *args[2:])

    def compact(value: Any) -> Any:
        return value.rows().values.to(value.dtype, copy=writes) if isinstance(value, LazyGradient) else value

    values = func(*map(compact, args), **{name: compact(value) for name, value in kwargs.items()})
    if not isinstance(values, Tensor) or values.shape != stored.shape:
        return None
    is_filled = values.dtype not in TABLE_DTYPES or bool(values[-1].any())
    if writes and is_filled and not first.is_filled:
        return None
    if writes:
        stored.copy_(values)
        return first
    dtype, values = values.dtype, values if is_filled else values.float()
    pieces = [] if is_filled else [first.piece(ids, values[:-1])]
    return replace(
        first, dtype=dtype, pieces=pieces, listed=[], summed=Rows(ids, values), is_filled=is_filled
    )


def _by_element(func: Any) -> bool:
    packet = func.overloadpacket
    return packet in _UNTAGGED or (torch.Tag.pointwise in func.tags and packet is not aten.clone)


def _differs_by_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and (value.dim() > 2 or len(value) != 1)


def _keeps_zeros_with_a_matrix(packet: Any, first: LazyGradient, args: Any) -> bool:
    """Whether it masks or scales the gradient by a real tensor that has a row for each of the table's."""
    if first.is_filled or args[0] is not first or len(args) < 2 or not isinstance(other := args[1], Tensor):
        return False
    if other.dim() != 2 or len(other) != first.shape[0] or other.layout != torch.strided:
        return False
    if packet in (aten.masked_fill, aten.masked_fill_):
        return bool(args[2] == 0)
    return packet in (aten.mul, aten.mul_) and (not other.is_floating_point() or bool(other.sum().isfinite()))


def _reduce(func: Any, lazy: LazyGradient, kwargs: Any) -> Tensor | None:
    ids, values = lazy.rows()
    values = (values[:-1] if len(ids) == lazy.shape[0] else values).to(lazy.dtype)
    if func.overloadpacket in _EXTREMES:
        return func(values, **kwargs)
    if len(values) > len(ids) and values[-1].any():
        return None
    result = func(values, **kwargs)
    return result * (len(values) / lazy.shape[0]) if func.overloadpacket is aten.mean else result
