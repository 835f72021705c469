"""The CPU back end: Numba kernels that read tables where they lie, on torch's threads."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import descriptors, lagging
from ..interface import ROW_RULES, BagGradients, Bags, Inputs, Layout, Rule, Target, Targets
from ..validation import validate
from . import catching_up, lookup, sweep, update
from .pages import prefer_huge_pages
from .runtime import LINE, address, launch, launch_each
from .simd import ELEMENT, variant_for

_STRIPE, _CACHED = 256, 1 << 20  # bags; and the floats in outputs that need no stripes


class Cpu:
    name, sweeps = "cpu", True

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None if device.type == "cpu" else f"needs tables on the CPU, but these are on {device}"

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        bags = Bags.empty(layout, inputs)
        sources, _copies = descriptors.sources(layout, inputs)
        work = 2 * (bags.ids.numel() + layout.sizes[0])
        if launch(lookup.pack(ELEMENT[layout.dtype]), descriptors.features(bags), work, address(sources)):
            validate(bags)
        return bags

    def check(self) -> None:
        """`pack` leaves no check running."""

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        outputs = bags.layout.empty_outputs()
        _walk_bags(lookup.lookup, bags.layout, descriptors.features(bags, tables, outputs), bags.ids.numel())
        return outputs

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None], owned: bool = False) -> BagGradients:
        matrices = descriptors.as_matrices(bags.layout, gradients)
        return (
            _Uncopied(bags, matrices)
            if owned and bags.layout.dtype is torch.float32
            else _copy(bags, matrices)
        )

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags = gradients.bags
        result = torch.empty_like(bags.ids, dtype=torch.float32)
        records = descriptors.features(bags, tables, values=gradients.values)
        records["weights"] = np.where(bags.weighted, result.data_ptr() + 4 * bags.id_starts[:-1], 0)
        _walk_bags(lookup.weight_gradients, bags.layout, records, bags.ids.numel())
        return result

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        if rule not in ROW_RULES:
            return self.sweep(rule, targets, all_rows=False)
        weight, _, _, state, *_ = targets[0]
        constants = int(rule), ELEMENT[weight.dtype], ELEMENT[state[0].dtype if state else torch.float32]
        records, pieces = descriptors.targets(targets)
        counts, variants = records["count"].tolist(), _variants_of(records["width"].tobytes())
        work = sum(counts) * (variants[-1][0] + LINE)
        for lanes, whole in variants:
            compiled = update.update(lanes, whole, update.can_hash(max(counts), lanes), *constants)
            launch_each(compiled, records, "count", work, address(pieces))
        if isinstance(targets, Targets) and "huge pages" not in targets.cache:  # a step that is repeated
            targets.cache["huge pages"] = True
            prefer_huge_pages(chain(targets.weights, *targets.states))

    def sweep(self, rule: Rule, targets: Sequence[Target], all_rows: bool = True) -> None:
        records, pieces = descriptors.targets(targets)
        compiled, rows = (
            sweep.sweep(int(rule), ELEMENT[targets[0].weight.dtype], all_rows),
            "rows" if all_rows else "count",
        )
        launch_each(compiled, records, rows, int(records[rows] @ records["width"]), address(pieces))

    def catch_up(self, jobs: Sequence[lagging.CatchUp]) -> None:
        records = lagging.records(jobs)
        each = 1 if jobs[0].steps else 3 * (records["width"] + LINE)  # before a step, few rows are behind
        launch(catching_up.catch_up(), records, int((records["count"] * each).sum()))


class _Uncopied(BagGradients):
    """Updates read the outputs' gradients where they lie. Only other uses need `values`."""

    def __init__(self, bags: Bags, matrices: Sequence[Tensor | None]) -> None:
        self.bags, self.matrices = bags, matrices

    @functools.cached_property
    def values(self) -> Tensor:  # type: ignore[override]
        values, self.matrices = _copy(self.bags, self.matrices).values, ()
        return values


def _copy(bags: Bags, matrices: Sequence[Tensor | None]) -> BagGradients:
    result = BagGradients.empty(bags)
    records = descriptors.features(bags, (), matrices, result.values)
    _walk_bags(lookup.gather, bags.layout, records, bags.layout.sizes[0])
    return result


def _walk_bags(kernel: Callable[..., Any], layout: Layout, records: np.ndarray, rows: int) -> None:
    """One launch for each variant. `rows`: how many they read in all."""
    if (known := layout.cache.get(kernel)) is None:
        bags, floats = layout.sizes
        stripes = max(f.bags for f in layout.features) // _STRIPE if floats > _CACHED else 1
        variants = [
            kernel(*variant, ELEMENT[layout.dtype]) for variant in _variants_of(records["width"].tobytes())
        ]
        known = layout.cache[kernel] = variants, floats // bags + LINE, max(stripes, 1)
    for compiled in known[0]:
        launch(compiled, records, rows * known[1], 0, known[2])


@functools.lru_cache(256)
def _variants_of(widths: bytes) -> list[tuple[int, bool]]:
    return sorted(set(map(variant_for, np.frombuffer(widths, np.int64).tolist())))


BACKEND = Cpu()
