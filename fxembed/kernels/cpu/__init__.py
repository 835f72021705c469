"""The CPU back end: Numba kernels that read tables where they lie, on torch's threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import descriptors
from ..interface import BagGradients, Bags, Inputs, Layout, Rule, Target
from ..validation import validate
from . import lookup, sweep, update
from .runtime import address, launch
from .simd import ELEMENT, lanes_for


class Cpu:
    name, sweeps = "cpu", True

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
        records = descriptors.features(bags, tables, outputs)
        _launch_by_width(lookup.lookup, [ELEMENT[bags.layout.dtype]], records, "count")
        return outputs

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None]) -> BagGradients:
        result, matrices = BagGradients.empty(bags), descriptors.as_matrices(bags.layout, gradients)
        records = descriptors.features(bags, matrices=matrices, values=result.values)
        _launch_by_width(lookup.gather, [ELEMENT[bags.layout.dtype]], records, "bags")
        return result

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags = gradients.bags
        result = torch.empty_like(bags.ids, dtype=torch.float32)
        records = descriptors.features(bags, tables, values=gradients.values)
        records["weights"] = np.where(bags.weighted, result.data_ptr() + 4 * bags.id_starts[:-1], 0)
        _launch_by_width(lookup.weight_gradients, [ELEMENT[bags.layout.dtype]], records, "count")
        return result

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        weight, state = targets[0].weight, targets[0].state
        constants = [int(rule), ELEMENT[weight.dtype], ELEMENT[state[0].dtype if state else torch.float32]]
        records, pieces = descriptors.targets(targets)
        _launch_by_width(update.update, constants, records, "count", address(pieces))

    def sweep(self, rule: Rule, targets: Sequence[Target]) -> None:
        records, pieces = descriptors.targets(targets)
        launch(sweep.sweep(int(rule), ELEMENT[targets[0].weight.dtype]), records, "rows", address(pieces))


def _launch_by_width(
    kernel: Callable[..., Any], constants: list[Any], records: np.ndarray, rows: str, extra: int = 0
) -> None:
    """One launch for each number of lanes."""
    for lanes, chosen in _by_lanes(records["width"].tobytes()):
        launch(kernel(lanes, *constants), records if chosen is None else records[chosen], rows, extra)


@functools.lru_cache(256)
def _by_lanes(widths: bytes) -> list[tuple[int, Any]]:
    lanes = np.array([lanes_for(width) for width in np.frombuffer(widths, np.int64).tolist()])
    kinds = np.unique(lanes).tolist()
    return [(kind, lanes == kind if len(kinds) > 1 else None) for kind in kinds]


BACKEND = Cpu()
