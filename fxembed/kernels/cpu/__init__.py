"""The CPU back end: Numba kernels that read tables where they lie, on torch's threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...torch_internals import snapshot
from .. import descriptors
from ..interface import BagGradients, Bags, Inputs, Layout, Rule, Target
from ..validation import validate
from . import lookup, sweep, update
from .runtime import address, launch
from .simd import ELEMENT, lanes_for

_SWEEP_LANES = 16
_WORTH_NO_COPY = 1 << 18  # elements; fewer are quick to copy


class Cpu:
    name = "cpu"

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None if device.type == "cpu" else f"needs tables on the CPU, but these are on {device}"

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        bags = Bags.empty(layout, inputs)
        records = descriptors.features(bags)
        sources, _copies = descriptors.sources(inputs)
        if launch(lookup.pack(ELEMENT[layout.dtype]), records, "count", address(sources)):
            validate(bags)
        return bags

    def check(self) -> None:
        """`pack` leaves no check running."""

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        outputs = bags.layout.empty_outputs()
        records = descriptors.features(bags, tables)
        descriptors.add_outputs(records, bags.layout, outputs)
        _launch_by_width(lookup.lookup, [ELEMENT[bags.layout.dtype]], records, "count")
        return outputs

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None]) -> BagGradients:
        return _Uncopied.attempt(bags, gradients) or _gather(bags, gradients)

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags = gradients.bags
        result = torch.empty_like(bags.ids, dtype=torch.float32)
        records = descriptors.pieces(gradients, tables)
        records["weights"] = np.where(bags.weighted, result.data_ptr() + 4 * bags.id_starts[:-1], 0)
        _launch_by_width(lookup.weight_gradients, [ELEMENT[bags.layout.dtype]], records, "count")
        return result

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        weight, _, _, state, _ = targets[0]
        constants = [int(rule), ELEMENT[weight.dtype], ELEMENT[state[0].dtype if state else torch.float32]]
        records, pieces = descriptors.targets(targets, _pieces)
        _launch_by_width(update.update, constants, records, "count", address(pieces))

    def sweep_adam(self, targets: Sequence[Target]) -> None:
        """`Rule.ADAM` for all rows of float32 tables, with a gradient of 0 where a row does not occur."""
        records, pieces = descriptors.targets(targets, _pieces)
        launch(sweep.sweep(_SWEEP_LANES), records, "rows", address(pieces))


class _Uncopied(BagGradients):
    """Gradients that the update reads where they lie. They are gathered if anything else wants them."""

    def __init__(self, bags: Bags, snapshots: Sequence[Tensor | None]) -> None:
        self.bags, self.snapshots = bags, snapshots

    @classmethod
    def attempt(cls, bags: Bags, gradients: Sequence[Tensor | None]) -> _Uncopied | None:
        layout = bags.layout
        if layout.value_starts[-1] < _WORTH_NO_COPY or layout.dtype != torch.float32 or layout.has_means:
            return None
        snapshots = [None if g is None else snapshot(g) for g in descriptors.as_matrices(layout, gradients)]
        return (
            cls(bags, snapshots)
            if all((s is None) == (g is None) for s, g in zip(snapshots, gradients))
            else None
        )

    @functools.cached_property
    def values(self) -> Tensor:  # type: ignore[override]
        values, self.snapshots = _gather(self.bags, self.snapshots).values, ()
        return values


def _gather(bags: Bags, gradients: Sequence[Tensor | None]) -> BagGradients:
    result, matrices = BagGradients.empty(bags), descriptors.as_matrices(bags.layout, gradients)
    records = descriptors.pieces(result)
    descriptors.add_gradients(records, bags.layout, matrices)
    _launch_by_width(lookup.gather, [ELEMENT[bags.layout.dtype]], records, "bags")
    return result


def _pieces(gradients: BagGradients) -> np.ndarray:
    if not (isinstance(gradients, _Uncopied) and gradients.snapshots):
        return descriptors.pieces(gradients)
    records = descriptors.features(gradients.bags)
    descriptors.add_gradients(records, gradients.bags.layout, gradients.snapshots)
    return records


def _launch_by_width(
    kernel: Callable[..., Any], constants: list[Any], records: np.ndarray, rows: str, extra: int = 0
) -> None:
    """One launch for each number of lanes."""
    for lanes, chosen in _by_lanes(records["width"].tobytes()):
        launch(kernel(lanes, *constants), records[chosen], rows, extra)


@functools.lru_cache(256)
def _by_lanes(widths: bytes) -> list[tuple[int, Any]]:
    lanes = np.array([lanes_for(width) for width in np.frombuffer(widths, np.int64).tolist()])
    kinds = np.unique(lanes).tolist()
    return [(kind, lanes == kind if len(kinds) > 1 else slice(None)) for kind in kinds]


BACKEND = Cpu()
