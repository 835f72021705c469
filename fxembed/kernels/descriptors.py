"""A call as one array of addresses and sizes, so that one launch serves any number of tables.

Every field is 8 bytes wide. Addresses are in bytes and strides in elements. The arrays own nothing:
the tensors that they describe must outlive the launch. What stays the same from step to step is
worked out once, and kept in the `cache` of a `Layout` or of `Targets`.
"""

import operator
import struct
from array import array
from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor

from ..torch_internals import address_to_read, in_memory
from ..utils.traverse import picker
from .interface import BagGradients, Bags, Feature, Inputs, Layout, Settings, Target, Targets, starts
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
# `on_device` has a bit for each field, by its position, that holds a float64's address in place of its value.
_TARGET_FLOATS = (*Settings._fields, "slope0", "slope1", "slope2", "slope3")
_STATES = "first_state", "second_state", "third_state"
TARGET = _record(
    ["weight", "rows", "width", *_STATES, "dense", "first_piece", "pieces", "count", "seed", "on_device"],
    _TARGET_FLOATS,
)

_AT = {name: at for at, name in enumerate(FEATURE.names or ())}
_COUNT, _SETTINGS = (TARGET.names.index(name) for name in ("count", Settings._fields[0]))  # type: ignore[union-attr]
_pack_target = struct.Struct(
    "".join("d" if name in _TARGET_FLOATS else "q" for name in TARGET.names or ())
).pack
_pack_source = struct.Struct("q" * (SOURCE.itemsize // 8)).pack
_ABSENT = _pack_source(0, 0, 0, 1, 0, 0)
_lr = operator.itemgetter(0)
_ONE_ROW = 2**62  # columns
_IDS, _OFFSETS, _WEIGHTS, _VALUES, _TABLES = range(
    1, 6
)  # places among the numbers that `features` picks from


def sources(layout: Layout, inputs: Inputs) -> tuple[np.ndarray, list[Tensor]]:
    """SOURCE records, `[3, features]` for ids, offsets and weights; and copies made to describe them."""
    given = (*inputs.ids, *inputs.offsets, *inputs.weights)
    if known := layout.cache.get("sources"):  # only addresses and counts change
        distinct, picks, rest = known
        addresses, counts = (
            list(map(address_to_read, tensors := distinct(given))),
            list(map(Tensor.numel, tensors)),
        )
        if all(addresses) or all(compress(addresses, counts)):
            return np.ndarray(
                (3, len(inputs.ids)), SOURCE, _picked([0, *addresses, *counts], picks, rest)
            ), []
    copies: list[Tensor] = []
    places = {id(tensor): at for at, tensor in enumerate(given) if tensor is not None}
    packed = {key: _source(given[at], copies) for key, at in places.items()}
    records = np.ndarray(
        (3, len(inputs.ids)), SOURCE, bytearray().join([packed.get(id(t), _ABSENT) for t in given])
    )
    if layout.has_one_form and not copies:
        numbers = {key: number for number, key in enumerate(places, 1)}
        rest = records.view(np.int64).reshape(len(given), -1).copy()
        picks, rest[:, :2] = np.zeros_like(rest), 0
        picks[:, 0] = [numbers.get(id(tensor), 0) for tensor in given]
        picks[:, 1] = np.where(picks[:, 0], picks[:, 0] + len(places), 0)
        layout.cache["sources"] = picker(list(places.values())), picks, rest
    return records, copies


def _source(tensor: Any, copies: list[Tensor]) -> bytes:
    count = tensor.numel()
    if tensor.is_neg() or (count and not address_to_read(tensor)):
        copies.append(tensor := in_memory(tensor))
    if tensor.dim() == 1 or tensor.is_contiguous():
        stride = tensor.stride(0) if tensor.dim() == 1 else 1
        return _pack_source(address_to_read(tensor), count, tensor.itemsize, _ONE_ROW, 0, stride)
    if tensor.dim() > 2:
        copies.append(tensor := tensor.detach().flatten(0, -2))
    return _pack_source(address_to_read(tensor), count, tensor.itemsize, tensor.shape[1], *tensor.stride())


def _picked(numbers: list[int], picks: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """NumPy's time goes by the number of its calls, so all fields that change are picked from one list."""
    return np.add(np.frombuffer(array("q", numbers), np.int64).take(picks), rest)


def features(
    bags: Bags,
    tables: Sequence[Tensor] = (),
    matrices: Sequence[Tensor | None] = (),
    values: Tensor | None = None,
) -> np.ndarray:
    """FEATURE records that say where the packed inputs are, and whatever else is given.

    `matrices` are the outputs, or what `as_matrices` made of their gradients. `values` are `BagGradients`'.
    """
    layout, weights, lacks_some = bags.layout, bags.weights, False
    numbers = [0, bags.ids.data_ptr(), bags.offsets.data_ptr(), 0 if weights is None else weights.data_ptr()]
    numbers.append(0 if values is None else values.data_ptr())
    if tables:
        numbers += (of_tables := list(map(address_to_read, tables)))
        if not all(of_tables):
            require_memory(layout.names, tables)
    for matrix, (_, columns) in zip(matrices, layout.matrices):
        if matrix is None:
            numbers, lacks_some = [*numbers, 0, 0], True
        else:
            numbers += matrix.data_ptr(), columns if matrix.is_contiguous() else matrix.stride(0)
    key = len(tables), len(matrices), values is None, weights is None or tuple(bags.weighted)
    if (known := layout.cache.get(key)) is None or known[0] is not bags.id_starts:
        fixed = known[1] if known else _fixed(bags, len(tables), bool(matrices), values is not None)
        known = layout.cache[key] = bags.id_starts, fixed, fixed[1] + _counted(bags)
    result = np.ndarray(len(layout.features), FEATURE, _picked(numbers, known[1][0], known[2]))
    if lacks_some:
        result["matrix"] *= np.array([matrix is not None for matrix in matrices])[result["output"]]
    return result


def _counted(bags: Bags) -> np.ndarray:
    """What follows from the numbers of ids. As plain integers, since NumPy is slow with records."""
    if (known := bags.layout.cache.get("counted")) is None or known[0] is not bags.id_starts:
        first, fields = bags.id_starts[:-1], np.zeros((len(bags.layout.features), len(_AT)), np.int64)
        fields[:, _AT["count"]], fields[:, _AT["ids"]] = bags.id_starts[1:] - first, 8 * first
        if bags.weights is not None:
            fields[:, _AT["weights"]] = np.where(bags.weighted, 4 * first, 0)
        known = bags.layout.cache["counted"] = bags.id_starts, fields
    return known[1]


def _fixed(bags: Bags, tables: int, matrices: bool, values: bool) -> np.ndarray:
    """For each field: which of `features`' numbers it takes, and what is added to that in every batch."""
    layout = bags.layout
    picks, shifts = result = np.zeros((2, len(layout.features), len(_AT)), np.int64)
    if (given := layout.cache.get("features")) is None:
        given = layout.cache["features"] = np.array(list(chain(*layout.features))).reshape(len(picks), -1)
    shifts[:, : len(Feature._fields)] = given
    picks[:, _AT["ids"]], picks[:, _AT["offsets"]] = _IDS, _OFFSETS
    shifts[:, _AT["offsets"]] = 8 * layout.offset_starts[:-1]
    if bags.weights is not None:
        picks[:, _AT["weights"]] = np.where(bags.weighted, _WEIGHTS, 0)
    if values:
        picks[:, _AT["values"]], shifts[:, _AT["values"]] = _VALUES, 4 * layout.value_starts[:-1]
    if tables:
        picks[:, _AT["weight"]] = _TABLES + given[:, _AT["table"]]
    if matrices:
        picks[:, _AT["matrix"]] = _TABLES + tables + 2 * given[:, _AT["output"]]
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
    is_repeated = isinstance(given, Targets) and Tensor not in map(type, map(_lr, given.settings))
    cache = given.cache if isinstance(given, Targets) and is_repeated else {}
    if isinstance(given, Targets) and (known := cache.get("targets")):  # only counts and settings change
        (records, fields, chosen, ends), all_sources = known, given.sources
        each = given.settings
        if (settings := each[:1] if each.count(each[0]) == len(each) else each) != cache.get("settings"):
            cache["settings"] = fields.view(np.float64)[:, _SETTINGS : _SETTINGS + len(each[0])] = settings
    else:
        records, all_sources, chosen = _describe_targets(given)
        fields = records.view(np.int64).reshape(len(records), -1)
        ends = None if (records["pieces"] == 1).all() else starts(records["pieces"].tolist())
        if isinstance(given, Targets) and list(given.sources) == all_sources:
            cache["targets"] = records, fields, chosen, ends
    parts = [
        features(g.bags, (), m) if (m := g.matrices) else features(g.bags, values=g.values)
        for g in all_sources
    ]
    if chosen is None:
        pieces = parts[0]
    else:
        pieces = np.concatenate([np.empty(0, np.int64), *(part.view(np.int64) for part in parts)])
        pieces = pieces.reshape(-1, len(_AT)).take(chosen, 0).reshape(-1).view(FEATURE)
    if ends is None:
        fields[:, _COUNT] = pieces["count"]
    else:
        before = starts(pieces["count"].tolist()).take(ends)
        fields[:, _COUNT] = before[1:] - before[:-1]
    return records, pieces


def _describe_targets(given: Sequence[Target]) -> tuple[np.ndarray, list[BagGradients], np.ndarray | None]:
    """Records without counts; the pieces' sources; and which of their features those are, unless all."""
    seen: dict[BagGradients, int] = {}
    chosen: list[int] = []
    packed, total = [], 0
    for weight, its_pieces, settings, state, seed, dense, slopes in given:
        for gradients, index in its_pieces:
            if (start := seen.get(gradients)) is None:
                start = seen[gradients] = total
                total += len(gradients.bags.layout.features)
            chosen.append(start + index)
        states = (*map(Tensor.data_ptr, state), 0, 0, 0)[:3]
        gradient = 0 if dense is None else dense.data_ptr(), len(chosen) - len(its_pieces), len(its_pieces), 0
        numbers = _by_address(settings) if type(settings.lr) is Tensor else (0, *settings)
        packed.append(
            _pack_target(weight.data_ptr(), *weight.shape, *states, *gradient, seed, *numbers, *slopes)
        )
    are_all = len(seen) == 1 and chosen == list(range(total))
    records = np.ndarray(len(packed), TARGET, bytearray().join(packed))
    return records, list(seen), None if are_all else np.array(chosen, np.int64)


def _by_address(settings: Settings) -> tuple[Any, ...]:
    """`on_device`, then the settings, where an address has its bits taken for a float's."""
    numbers: list[Any] = list(settings)
    places = [at for at, number in enumerate(numbers) if type(number) is Tensor]
    for at in places:
        (numbers[at],) = struct.unpack("d", struct.pack("q", numbers[at].data_ptr()))
    return sum(1 << _SETTINGS + at for at in places), *numbers
