"""A call as one array of addresses and sizes, so that one launch serves any number of tables.

Every field is 8 bytes wide. Addresses are in bytes and strides in elements. The arrays own nothing:
the tensors that they describe must outlive the launch.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .interface import BagGradients, Bags, Feature, Inputs, Layout, Settings, Target, starts


def _record(integers: Sequence[str], floats: Sequence[str] = ()) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers] + [(name, np.float64) for name in floats])


# A `Feature`, and: its number of ids; the addresses of its packed ids, offsets and weights (0: none), of
# its table, of its first column in an output or an output's gradient (0: none) with the stride of that
# matrix's rows, and of its `BagGradients.values`.
FEATURE = _record(
    [*Feature._fields, "count", "ids", "offsets", "weights", "weight", "matrix", "stride", "values"]
)

# One of the caller's tensors (address 0: none). Element i is at
# `address + (i // columns * row_stride + i % columns * stride) * itemsize`.
SOURCE = _record(["address", "count", "itemsize", "columns", "row_stride", "stride"])

# A `Target`. Its pieces are a range of the FEATURE array that comes with it, and hold `count` ids.
TARGET = _record(
    ["weight", "rows", "width", "first_state", "second_state", "first_piece", "pieces", "count", "seed"],
    Settings._fields,
)

_pack_target = struct.Struct(
    "".join("d" if name in Settings._fields else "q" for name in TARGET.names or ())
).pack
_ABSENT: tuple[int, ...] = (0, 0, 0, 1, 0, 0)


def sources(inputs: Inputs) -> tuple[np.ndarray, list[Tensor]]:
    """SOURCE records, `[3, features]` for ids, offsets and weights; and copies made to describe them."""
    copies: list[Tensor] = []
    described = {id(None): _ABSENT}  # features often share their offsets
    fields: list[int] = []
    for tensor in (*inputs.ids, *inputs.offsets, *inputs.weights):
        if (source := described.get(id(tensor))) is None:
            source = described[id(tensor)] = _source(tensor, copies)
        fields += source
    return np.frombuffer(array("q", fields), SOURCE).reshape(3, -1), copies


def _source(tensor: Any, copies: list[Tensor]) -> tuple[int, ...]:
    count = tensor.numel()
    if tensor.is_contiguous():
        return tensor.data_ptr(), count, tensor.itemsize, count or 1, 0, 1
    if tensor.dim() == 1:
        return tensor.data_ptr(), count, tensor.itemsize, count, 0, tensor.stride(0)
    copies.append(matrix := tensor.detach().flatten(0, -2))
    return matrix.data_ptr(), count, matrix.itemsize, matrix.shape[1], *matrix.stride()


def features(bags: Bags, tables: Sequence[Tensor] = ()) -> np.ndarray:
    """FEATURE records that say where the packed inputs are, and the tables if they are given."""
    if bags.described is None:
        result, first = _template(bags.layout).copy().view(FEATURE), bags.id_starts[:-1]
        result["count"] = bags.id_starts[1:] - first
        result["ids"] = bags.ids.data_ptr() + 8 * first
        result["offsets"] += bags.offsets.data_ptr()
        if bags.weights is not None:
            result["weights"] = np.where(bags.weighted, bags.weights.data_ptr() + 4 * first, 0)
        bags.described = result.view(np.int64)
    result = bags.described.copy().view(FEATURE)
    if tables:
        result["weight"] = np.array([table.data_ptr() for table in tables])[result["table"]]
    return result


def add_outputs(records: np.ndarray, layout: Layout, outputs: Sequence[Tensor]) -> None:
    addresses = np.array([output.data_ptr() for output in outputs])
    records["matrix"] = addresses[records["output"]] + layout.dtype.itemsize * records["column"]


def add_gradients(records: np.ndarray, layout: Layout, gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """Point the records at the outputs' gradients. Returns the copies made of awkward ones."""
    places, copies = [], []
    for gradient, (rows, columns) in zip(gradients, layout.matrices):
        if gradient is None or gradient.is_contiguous():
            places.append((0 if gradient is None else gradient.data_ptr(), columns))
            continue
        matrix = gradient.reshape(rows, columns)
        copies.append(matrix := matrix if columns == 1 or matrix.stride(1) == 1 else matrix.contiguous())
        places.append((matrix.data_ptr(), matrix.stride(0)))
    addresses, records["stride"] = np.array(places)[records["output"]].T
    records["matrix"] = np.where(addresses, addresses + layout.dtype.itemsize * records["column"], 0)
    return copies


def pieces(gradients: BagGradients, tables: Sequence[Tensor] = ()) -> np.ndarray:
    """FEATURE records that also say where the values are."""
    result = features(gradients.bags, tables)
    result["values"] = gradients.values.data_ptr() + 4 * gradients.bags.layout.value_starts[:-1]
    return result


def targets(given: Sequence[Target]) -> tuple[np.ndarray, np.ndarray]:
    """TARGET records, and the FEATURE records of all their pieces."""
    seen: dict[BagGradients, int] = {}
    chosen: list[int] = []
    packed, parts, total = [], [np.empty(0, FEATURE)], 0
    for weight, its_pieces, settings, state, seed in given:
        first_state = state[0].data_ptr() if state else 0
        second_state = state[1].data_ptr() if len(state) > 1 else 0
        addresses = weight.data_ptr(), *weight.shape, first_state, second_state
        packed.append(_pack_target(*addresses, len(chosen), len(its_pieces), 0, seed, *settings))
        for gradients, index in its_pieces:
            if gradients not in seen:
                seen[gradients] = total
                parts.append(pieces(gradients))
                total += len(parts[-1])
            chosen.append(seen[gradients] + index)
    # As plain integers, since NumPy is slow to join and pick records.
    fields = np.concatenate([part.view(np.int64) for part in parts]).reshape(total, FEATURE.itemsize // 8)
    all_pieces = fields[chosen].reshape(-1).view(FEATURE)
    records = np.frombuffer(bytearray().join(packed), TARGET)
    ends = starts(all_pieces["count"])
    records["count"] = ends[records["first_piece"] + records["pieces"]] - ends[records["first_piece"]]
    return records, all_pieces


def _template(layout: Layout) -> np.ndarray:
    if "features" not in layout.cache:
        result = np.zeros(len(layout.features), FEATURE)
        for name, column in zip(Feature._fields, zip(*layout.features)):
            result[name] = column
        result["offsets"] = 8 * layout.offset_starts[:-1]
        result["stride"] = [layout.matrices[f.output][1] for f in layout.features]
        layout.cache["features"] = result.view(np.int64)  # NumPy is slow to copy records
    return layout.cache["features"]
