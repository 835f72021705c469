"""A call as one array of addresses and sizes, so that one launch serves any number of tables.

Every field is 8 bytes wide. Addresses are in bytes and strides in elements. The arrays own nothing:
the tensors that they describe must outlive the launch.
"""

import struct
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..torch_internals import address_to_read, in_memory
from .interface import BagGradients, Bags, Feature, Inputs, Layout, Settings, Target
from .validation import require_memory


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
_TARGET_FLOATS = (*Settings._fields, "slope0", "slope1", "slope2", "slope3")
_STATES = "first_state", "second_state", "third_state"
TARGET = _record(
    ["weight", "rows", "width", *_STATES, "dense", "first_piece", "pieces", "count", "seed"], _TARGET_FLOATS
)

_AT = {name: at for at, name in enumerate(FEATURE.names or ())}
_pack_target = struct.Struct(
    "".join("d" if name in _TARGET_FLOATS else "q" for name in TARGET.names or ())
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
    if tensor.is_neg() or not address_to_read(tensor):
        copies.append(tensor := in_memory(tensor))
    if tensor.is_contiguous():
        return _pack_source(tensor.data_ptr(), count, tensor.itemsize, count or 1, 0, 1)
    if tensor.dim() == 1:
        return _pack_source(tensor.data_ptr(), count, tensor.itemsize, count, 0, tensor.stride(0))
    copies.append(matrix := tensor.detach().flatten(0, -2))
    return _pack_source(matrix.data_ptr(), count, matrix.itemsize, matrix.shape[1], *matrix.stride())


def features(
    bags: Bags,
    tables: Sequence[Tensor] = (),
    matrices: Sequence[Tensor | None] = (),
    values: Tensor | None = None,
) -> np.ndarray:
    """FEATURE records that say where the packed inputs are, and whatever else is given.

    `matrices` are the outputs, or what `as_matrices` made of their gradients. `values` are `BagGradients`'.
    """
    layout = bags.layout
    if bags.described is None:
        bags.described = _describe(bags)
    if not (tables or matrices or values is not None):
        return np.ndarray(len(layout.features), FEATURE, bags.described.copy())
    # NumPy's time goes by the number of its calls, so all fields are picked from one list.
    numbers = [0, 0 if values is None else values.data_ptr(), *map(address_to_read, tables)]
    if not all(numbers[2:]):
        require_memory(layout.names, tables)
    for matrix, (_, columns) in zip(matrices, layout.matrices):
        if matrix is None:
            numbers += 0, 0
        else:
            numbers += matrix.data_ptr(), columns if matrix.is_contiguous() else matrix.stride(0)
    picks, shifts = _picks(layout, len(tables), bool(matrices), values is not None)
    result = np.ndarray(
        len(layout.features), FEATURE, np.array(numbers).take(picks) + shifts + bags.described
    )
    if any(matrix is None for matrix in matrices):
        result["matrix"] *= np.array([matrix is not None for matrix in matrices])[result["output"]]
    return result


def _describe(bags: Bags) -> np.ndarray:
    """As plain integers, since NumPy is slow with records."""
    layout, first = bags.layout, bags.id_starts[:-1]
    if (template := layout.cache.get("features")) is None:
        template = layout.cache["features"] = np.zeros((len(layout.features), len(_AT)), np.int64)
        template[:, : len(Feature._fields)] = layout.features
        template[:, _AT["offsets"]] = 8 * layout.offset_starts[:-1]
    fields = template.copy()
    fields[:, _AT["count"]] = bags.id_starts[1:] - first
    fields[:, _AT["ids"]] = bags.ids.data_ptr() + 8 * first
    fields[:, _AT["offsets"]] += bags.offsets.data_ptr()
    if bags.weights is not None:
        fields[:, _AT["weights"]] = np.where(bags.weighted, bags.weights.data_ptr() + 4 * first, 0)
    return fields


def _picks(layout: Layout, tables: int, matrices: bool, values: bool) -> tuple[np.ndarray, ...]:
    """For each field: which of `features`' numbers it takes, and what is added to that."""
    if (result := layout.cache.get(key := ("picks", tables, matrices, values))) is None:
        given = layout.cache["features"]
        picks, shifts = result = layout.cache[key] = tuple(np.zeros((2, *given.shape), np.int64))
        if values:
            picks[:, _AT["values"]], shifts[:, _AT["values"]] = 1, 4 * layout.value_starts[:-1]
        if tables:
            picks[:, _AT["weight"]] = 2 + given[:, _AT["table"]]
        if matrices:
            picks[:, _AT["matrix"]] = 2 + tables + 2 * given[:, _AT["output"]]
            picks[:, _AT["stride"]] = picks[:, _AT["matrix"]] + 1
            shifts[:, _AT["matrix"]] = layout.dtype.itemsize * given[:, _AT["column"]]
    return result


def as_matrices(layout: Layout, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The outputs' gradients, each contiguous or else a matrix whose rows are."""
    results = []
    for gradient, (rows, columns) in zip(gradients, layout.matrices):
        if gradient is not None and not gradient.is_contiguous():
            gradient = gradient.reshape(rows, columns)
            gradient = gradient if columns == 1 or gradient.stride(1) == 1 else gradient.contiguous()
        results.append(gradient)
    return results


def targets(given: Sequence[Target]) -> tuple[np.ndarray, np.ndarray]:
    """TARGET records, and the FEATURE records of all their pieces."""
    seen: dict[BagGradients, int] = {}
    chosen: list[int] = []
    counts: list[int] = []
    packed, parts = [], []
    for weight, its_pieces, settings, state, seed, dense, slopes in given:
        first, count = len(chosen), 0
        for gradients, index in its_pieces:
            if (start := seen.get(gradients)) is None:
                start = seen[gradients] = len(counts)
                parts.append(features(gradients.bags, values=gradients.values))
                counts += parts[-1]["count"].tolist()
            chosen.append(start + index)
            count += counts[start + index]
        states = (*map(Tensor.data_ptr, state), 0, 0, 0)[:3]
        gradient = 0 if dense is None else dense.data_ptr(), first, len(its_pieces), count
        packed.append(
            _pack_target(weight.data_ptr(), *weight.shape, *states, *gradient, seed, *settings, *slopes)
        )
    records = np.ndarray(len(packed), TARGET, bytearray().join(packed))
    if len(parts) == 1 and chosen == list(range(len(counts))):
        return records, parts[0]
    fields = np.concatenate([np.empty(0, np.int64), *(part.view(np.int64) for part in parts)])
    return records, fields.reshape(-1, len(_AT))[chosen].reshape(-1).view(FEATURE)
