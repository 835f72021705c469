"""The CPU back end: Numba kernels that read tables where they lie, on torch's threads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import descriptors
from ..interface import BagGradients, Bags, Inputs, Layout, Rule, Target
from ..validation import validate
from . import lookup, update
from .runtime import address, launch
from .simd import ELEMENT


class Cpu:
    name = "cpu"

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None if device.type == "cpu" else f"needs tables on the CPU, but these are on {device}"

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        bags = Bags.empty(layout, inputs)
        records = descriptors.features(bags)
        sources, _copies = descriptors.sources(inputs)
        if launch(lookup.pack(ELEMENT[layout.dtype]), records, records["count"], address(sources)):
            validate(bags)
        return bags

    def check(self) -> None:
        """`pack` leaves no check running."""

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        outputs = bags.layout.empty_outputs()
        records = descriptors.features(bags, tables)
        descriptors.add_outputs(records, bags.layout, outputs)
        launch(lookup.lookup(ELEMENT[bags.layout.dtype]), records, _floats_read(records))
        return outputs

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None]) -> BagGradients:
        result = BagGradients.empty(bags)
        records = descriptors.pieces(result)
        _copies = descriptors.add_gradients(records, bags.layout, gradients)
        launch(lookup.gather(ELEMENT[bags.layout.dtype]), records, records["bags"] * records["width"])
        return result

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags = gradients.bags
        result = torch.empty_like(bags.ids, dtype=torch.float32)
        records = descriptors.pieces(gradients, tables)
        records["weights"] = np.where(bags.weighted, result.data_ptr() + 4 * bags.id_starts[:-1], 0)
        launch(lookup.weight_gradients(ELEMENT[bags.layout.dtype]), records, _floats_read(records))
        return result

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        weight, _, _, state, _ = targets[0]
        compiled = update.update(ELEMENT[weight.dtype], ELEMENT[state[0].dtype if state else torch.float32])
        records, pieces = descriptors.targets(targets)
        launch(compiled, records, _floats_read(records), address(pieces), rule)


def _floats_read(records: np.ndarray) -> np.ndarray:
    return records["count"] * (records["width"] + 16)  # a row costs at least a cache line


BACKEND = Cpu()
