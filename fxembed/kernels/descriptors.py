"""A call as one array of addresses and sizes, so that one launch serves any number of tables.

Every field is 8 bytes wide. Addresses are in bytes and strides in elements. The arrays own nothing:
the tensors that they describe must outlive the launch.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..torch_internals import address_for_reading
from .interface import BagGradients, Bags, Feature, Inputs, Layout, Settings, Target


def _record(integers: Sequence[str], floats: Sequence[str] = ()) -> np.dtype:
    return np.dtype([(name, np.int64) for name in integers] + [(name, np.float64) for name in floats])


# A `Feature`, and: its number of ids; the addresses of its packed ids, offsets and weights (0: none), of
# its table, of its first column in an output or an output's gradient (0: none) with the stride of that
# matrix's rows, and of its `BagGradients.values` (0: the CPU update reads that matrix instead).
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
_pack_source = struct.Struct("q" * (SOURCE.itemsize // 8)).pack
_ABSENT = _pack_source(0, 0, 0, 1, 0, 0)


def sources(inputs: Inputs) -> tuple[np.ndarray, list[Tensor]]:
    """SOURCE records, `[3, features]` for ids, offsets and weights; and copies made to describe them."""
    copies: list[Tensor] = []
    packed, last, source = [], None, _ABSENT
    for tensor in (*inputs.ids, *inputs.offsets, *inputs.weights):
        if tensor is not last:  # neighbours often share their offsets
            last, source = tensor, _ABSENT if tensor is None else _source(tensor, copies)
        packed.append(source)
    return np.ndarray((3, len(inputs.ids)), SOURCE, bytearray().join(packed)), copies


def _source(tensor: Tensor, copies: list[Tensor]) -> bytes:
    count = tensor.numel()
    if tensor.is_contiguous():
        return _pack_source(tensor.data_ptr(), count, tensor.itemsize, count or 1, 0, 1)
    if tensor.dim() == 1:
        return _pack_source(tensor.data_ptr(), count, tensor.itemsize, count, 0, tensor.stride(0))
    copies.append(matrix := tensor.detach().flatten(0, -2))
    return _pack_source(matrix.data_ptr(), count, matrix.itemsize, matrix.shape[1], *matrix.stride())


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
        result["weight"] = np.fromiter(map(Tensor.data_ptr, tables), np.int64, len(tables))[result["table"]]
    return result


def add_outputs(records: np.ndarray, layout: Layout, outputs: Sequence[Tensor]) -> None:
    addresses = np.array([output.data_ptr() for output in outputs])
    records["matrix"] = addresses[records["output"]] + layout.dtype.itemsize * records["column"]


def as_matrices(layout: Layout, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The outputs' gradients, each contiguous or else a matrix whose rows are."""
    results = []
    for gradient, (rows, columns) in zip(gradients, layout.matrices):
        if gradient is not None and not gradient.is_contiguous():
            gradient = gradient.reshape(rows, columns)
            gradient = gradient if columns == 1 or gradient.stride(1) == 1 else gradient.contiguous()
        results.append(gradient)
    return results


def add_gradients(records: np.ndarray, layout: Layout, matrices: Sequence[Tensor | None]) -> None:
    """Point the records at what `as_matrices` returned."""
    places = [
        (0, 0) if m is None else (address_for_reading(m), columns if m.is_contiguous() else m.stride(0))
        for m, (_, columns) in zip(matrices, layout.matrices)
    ]
    addresses, records["stride"] = np.array(places)[records["output"]].T
    records["matrix"] = addresses + (addresses != 0) * layout.dtype.itemsize * records["column"]


def pieces(gradients: BagGradients, tables: Sequence[Tensor] = ()) -> np.ndarray:
    """FEATURE records that also say where the values are."""
    result = features(gradients.bags, tables)
    result["values"] = gradients.values.data_ptr() + 4 * gradients.bags.layout.value_starts[:-1]
    return result


def targets(
    given: Sequence[Target], describe: Callable[[BagGradients], np.ndarray] = pieces
) -> tuple[np.ndarray, np.ndarray]:
    """TARGET records, and the FEATURE records of all their pieces."""
    seen: dict[BagGradients, int] = {}
    chosen: list[int] = []
    counts: list[int] = []
    packed, parts = [], []
    for weight, its_pieces, settings, state, seed in given:
        first, count = len(chosen), 0
        for gradients, index in its_pieces:
            if (start := seen.get(gradients)) is None:
                start = seen[gradients] = len(counts)
                parts.append(describe(gradients))
                counts += parts[-1]["count"].tolist()
            chosen.append(start + index)
            count += counts[start + index]
        first_state = state[0].data_ptr() if state else 0
        second_state = state[1].data_ptr() if len(state) > 1 else 0
        packed.append(
            _pack_target(
                weight.data_ptr(),
                *weight.shape,
                first_state,
                second_state,
                first,
                len(its_pieces),
                count,
                seed,
                *settings,
            )
        )
    records = np.ndarray(len(packed), TARGET, bytearray().join(packed))
    if len(parts) == 1 and chosen == list(range(len(counts))):
        return records, parts[0]
    # As plain integers, since NumPy is slow to join and pick records.
    fields = np.concatenate([np.empty(0, np.int64), *(part.view(np.int64) for part in parts)])
    return records, fields.reshape(-1, FEATURE.itemsize // 8)[chosen].reshape(-1).view(FEATURE)


def _template(layout: Layout) -> np.ndarray:
    if "features" not in layout.cache:
        result = np.zeros(len(layout.features), FEATURE)
        for name, column in zip(Feature._fields, zip(*layout.features)):
            result[name] = column
        result["offsets"] = 8 * layout.offset_starts[:-1]
        result["stride"] = [layout.matrices[f.output][1] for f in layout.features]
        layout.cache["features"] = result.view(np.int64)  # NumPy is slow to copy records
    return layout.cache["features"]
