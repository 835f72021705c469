"""Rows that have missed steps, as the kernels see them. The PyTorch here is the specification.

A row that has missed the steps from `s` on catches up by column `s` of `factors` and row `s` of `series`:

    w, m = a * w + b * m, c * w + d * m       `m` is the moment
    w = a * (w - m * p(sqrt(root)))           in place of that `w`, under Adam
    v = f * v                                 for each decaying state

where `p(r) = (T[0] - (1 - y) * (T[1] + T[2] * y + T[3] * y**2 + ...)) / (r + e)` and `y = (r - e) / (r + e)`.
"""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .interface import NO_PADDING

FACTORS = 5  # a, b, c, d, f
CENTRE, TERMS, SERIES = range(3)  # the places in a row of `series`: e, how many of T are needed, and T
MOST_TERMS = 32
ROW = SERIES + MOST_TERMS


class MissedSteps(NamedTuple):
    """Its tensors are in float64, on the tables' device."""

    now: int  # how many steps there have been
    factors: Tensor  # [FACTORS, at least `now`]
    series: Tensor  # [at least `now`, ROW], if the tables have a `root`


class Behind(NamedTuple):
    """A table in float32, and its state."""

    weight: Tensor
    moment: Tensor | None
    root: Tensor | None
    decaying: Sequence[Tensor]  # at most two
    last: Tensor  # int32: for each row, the steps that it has had, unless that is less than `floor`
    floor: int

    def described(self) -> tuple[int, ...]:
        tensors = self.weight, self.moment, self.root, *(*self.decaying, None, None)[:2], self.last
        return *self.weight.shape, *(0 if t is None else t.data_ptr() for t in tensors), self.floor


class CatchUp(NamedTuple):
    table: Behind
    described: tuple[int, ...]  # the table, which is slow to describe each time
    missed: MissedSteps
    ids: Tensor | None  # int64 and contiguous, or None for all rows. They may repeat, or lie out of range
    first: int = 0  # the id of row 0
    skipped: int = NO_PADDING  # a row
    steps: bool = False  # whether the rows are about to take the next step, and so count as having had it


_FIELDS = (
    "count ids first skipped steps now factors stride series "
    "rows width weight moment root decaying also_decaying last floor"
)
CATCH_UP = np.dtype([(name, np.int64) for name in _FIELDS.split()])


def records(jobs: Sequence[CatchUp]) -> np.ndarray:
    known, numbers = None, list[Sequence[Any]]()
    for _, described, missed, ids, *options in jobs:
        if missed is not known:
            known, (now, factors, series) = missed, missed
            history = now, factors.data_ptr(), factors.stride(0), series.data_ptr()
        chosen = (described[0], 0) if ids is None else (ids.numel(), ids.data_ptr())
        numbers += chosen, options, history, described
    return np.frombuffer(array("q", chain(*numbers)), CATCH_UP)


def catch_up(jobs: Sequence[CatchUp]) -> None:
    for (weight, moment, root, decaying, last, floor), _, missed, ids, first, skipped, steps in jobs:
        rows = torch.arange(len(weight), device=weight.device) if ids is None else ids.unique() - first
        rows = rows[(rows >= 0) & (rows < len(weight)) & (rows != skipped)]
        since = last[rows].clamp(min=floor)
        last[rows] = since.clamp(min=missed.now + steps)
        rows, since = rows[since < missed.now], since[since < missed.now]
        a, b, c, d, f = missed.factors[:, since, None]
        w, m = weight[rows], 0 if moment is None else moment[rows]
        if root is None:
            weight[rows] = (a * w + b * m).float()
        else:
            series, r = missed.series[since].T[..., None], root[rows].sqrt()
            y = 1 - 2 * series[CENTRE] / (r + series[CENTRE])
            rest = sum(series[SERIES + k] * y ** (k - 1) * (k < series[TERMS]) for k in range(1, MOST_TERMS))
            weight[rows] = (a * (w - m * (series[SERIES] - (1 - y) * rest) / (r + series[CENTRE]))).float()
        if moment is not None:
            moment[rows] = (c * w + d * m).float()
        for state in decaying:
            state[rows] = (f * state[rows]).float()
