"""Which columns go where. The backward of a regroup is another plan, so one kernel serves both ways."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...torch_internals import in_memory
from ..interface import starts

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False)
class RegroupPlan:
    """Sources and targets are matrices with the same rows, cut into pieces that are numbered throughout."""

    sources: Sequence[Sequence[int]]  # the widths of each one's pieces
    targets: Sequence[Sequence[int]]
    terms: Sequence[Sequence[int]]  # for each target piece, the source pieces that add up to it
    cache: dict[Any, Any] = field(default_factory=dict)  # for what kernels derive from the above

    @classmethod
    def of(cls, widths: Sequence[int], columns: Sequence[np.ndarray]) -> RegroupPlan:
        """From each target's columns, which are counted through sources of these widths, side by side."""
        edges = starts(widths)
        if not all(widths) or not all(len(c) and c.min() >= 0 and c.max() < edges[-1] for c in columns):
            raise ValueError(f"Every source and target needs columns, from 0 to {edges[-1] - 1}.")
        ends = [(c[:1], c[1:][jumps := np.diff(c) != 1], c[:-1][jumps] + 1, c[-1:] + 1) for c in columns]
        cuts = np.unique(np.concatenate([edges, *itertools.chain(*ends)]))
        sizes, firsts = np.diff(cuts), np.searchsorted(cuts, edges)
        pieces = [np.searchsorted(cuts, c[np.isin(c, cuts)]) for c in columns]
        return cls(
            [sizes[first:end].tolist() for first, end in itertools.pairwise(firsts)],
            [sizes[chosen].tolist() for chosen in pieces],
            [(piece,) for chosen in pieces for piece in chosen.tolist()],
        )

    def backward(self, given: Sequence[int], wanted: Sequence[int]) -> RegroupPlan:
        """From the gradients of the `given` targets to those of the `wanted` sources."""
        uses: list[list[int]] = [[] for source in self.sources for _ in source]
        for number, piece in enumerate(_pieces(self.targets, given)):
            for term in self.terms[piece]:
                uses[term].append(number)
        return RegroupPlan(
            [self.targets[at] for at in given],
            [self.sources[at] for at in wanted],
            [uses[piece] for piece in _pieces(self.sources, wanted)],
        )

    @cached_property
    def widths(self) -> list[int]:
        """Of the sources, then the targets."""
        return [sum(pieces) for pieces in (*self.sources, *self.targets)]

    @cached_property
    def segments(self) -> np.ndarray:
        """A row for each target piece: its width and number of terms, then pairs of a position in `widths`
        and a column, for the piece itself and each term. Rows are padded with zeros."""
        matrices = enumerate((*self.sources, *self.targets))
        places = [(at, column) for at, pieces in matrices for column in starts(pieces)[:-1].tolist()]
        result = np.zeros((len(self.terms), 4 + 2 * max(1, *map(len, self.terms))), np.int64)
        for row, width, place, terms in zip(
            result, itertools.chain(*self.targets), places[-len(self.terms) :], self.terms
        ):
            row[: 4 + 2 * len(terms)] = width, len(terms), *place, *(n for t in terms for n in places[t])
        return result


@dataclass(frozen=True)
class RegroupJob:
    """A plan at one batch size. A kernel's `prepare` turns it into a function from sources to targets."""

    plan: RegroupPlan
    shapes: Sequence[Sequence[int]]  # of the targets, which are fresh and contiguous
    device: torch.device
    source_dtype: torch.dtype
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        return math.prod(self.shapes[0]) // self.plan.widths[len(self.plan.sources)]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


def addressable(source: Tensor, rows: int, width: int) -> Tensor:
    """As a matrix in memory whose rows are dense, though there may be gaps between them."""
    matrix = in_memory(source).reshape(rows, width)
    return matrix if matrix.stride(1) == 1 else matrix.new_empty(rows, width).copy_(matrix)


def _pieces(matrices: Sequence[Sequence[int]], chosen: Sequence[int]) -> list[int]:
    firsts = starts([len(pieces) for pieces in matrices]).tolist()
    return [piece for at in chosen for piece in range(firsts[at], firsts[at + 1])]


Plan = RegroupPlan  # as the pickles of earlier releases name it
