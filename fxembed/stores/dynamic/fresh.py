"""The values that an id's row starts from."""

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels.hashing import mixed
from ...tables.init import Init, seeded

_DRAWN = 4096  # rows


@dataclass(frozen=True)
class FreshRows:
    """Some rows are drawn once. For each column, an id's hash picks one of them."""

    name: str
    width: int
    seed: int
    scale: float  # their standard deviation, unless there is an `init`
    init: Init | None

    def of(self, ids: np.ndarray, columns: range) -> Tensor:
        factors = torch.from_numpy(mixed(np.arange(columns.start, columns.stop) + 1) | 1)
        picks = (torch.from_numpy(mixed(ids))[:, None] * factors).bitwise_right_shift_(52)
        return self._drawn[:, columns.start : columns.stop].gather(0, picks.bitwise_and_(_DRAWN - 1))

    @functools.cached_property
    def _drawn(self) -> Tensor:
        drawn = torch.zeros(_DRAWN, self.width, dtype=torch.float32, device="cpu")
        with seeded(self.name, self.seed):
            if self.init is None:
                return nn.init.normal_(drawn) * self.scale
            self.init(self.name, drawn)
        return drawn


def scale_of(weight: Tensor, paddings: Collection[int]) -> float:
    """The power of ten that is nearest to the size of its values, or 0."""
    rows = [row for row in range(0, len(weight), len(weight) // _DRAWN + 1) if row not in paddings]
    if weight.is_meta or not rows:
        return 1.0
    size = float(weight.detach()[rows].double().square().mean().sqrt())
    return 10.0 ** round(math.log10(size)) if 0 < size < math.inf else 0.0
