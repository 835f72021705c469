"""A batched call as the passes describe it, whatever the batch size; and its plan for one batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import ANY_ID, NO_PADDING, Backend, Feature, Inputs, Layout, Pooling
from ..tables.recipients import Recipients
from ..tables.table import TableStatus, store_of
from ..tables.weight import local_of


class Lookup(NamedTuple):
    table: int  # position among the call's tables
    pooling: Pooling
    padding_idx: int | None = None
    include_last_offset: bool = False
    sparse: bool = False
    summed: bool = False  # with `Pooling.NONE`: the rows are added up along the ids' last axis
    # Whether it is one that `fxembed.optim` is not to notice: its weight does not become a table for that,
    # and its rows count as present only if their gradient is not zero.
    implicit: bool = False


@dataclass(frozen=True)
class Axis:
    """The size that an output's first lookup has along this axis of its result."""

    index: int


class Output(NamedTuple):
    """One lookup's result as it is; or, given a `shape`, those of several concatenated along `dim`."""

    lookups: tuple[int, ...]
    shape: tuple[int | Axis, ...] | None = None  # -1 at `dim` stands for whatever the parts add up to
    dim: int = 0


def lay_out(
    lookups: Sequence[Lookup],
    outputs: Sequence[Output],
    names: Sequence[str],
    tables: Sequence[Tensor],
    inputs: Inputs,
) -> Layout:
    results = [
        (*_bag_shape(lookup, ids, offsets), tables[lookup.table].shape[1])
        for lookup, ids, offsets in zip(lookups, inputs.ids, inputs.offsets)
    ]
    features: dict[int, Feature] = {}
    shapes, matrices = [], []
    for position, output in enumerate(outputs):
        first = results[output.lookups[0]]
        shape = [first[size.index] if isinstance(size, Axis) else size for size in output.shape or first]
        dim = len(shape) - 1 if output.shape is None else output.dim
        lines, column = math.prod(shape[:dim]), 0
        for index in output.lookups:
            lookup, (rows, width) = lookups[index], tables[lookups[index].table].shape
            bags = math.prod(results[index][:-1])
            run = max(bags // max(lines, 1), 1)
            padding = NO_PADDING if lookup.padding_idx is None else lookup.padding_idx % rows
            rows = ANY_ID if store_of(tables[lookup.table]).takes_any_id else rows
            features[index] = Feature(
                lookup.table, rows, width, lookup.pooling, padding, bags, position, column, run
            )
            column += run * width if bags else 0
        if shape[dim] == -1:
            shape[dim] = column // math.prod(shape[dim + 1 :])
        if (column != math.prod(shape[dim:]) and lines) or any(
            features[i].bags not in (0, lines * features[i].run) for i in output.lookups
        ):
            joined = [names[lookups[index].table] for index in output.lookups]
            raise ValueError(
                f"The lookups in {joined} no longer have the shapes that their graph was traced with."
            )
        shapes.append(torch.Size(shape))
        matrices.append((lines, math.prod(shape[dim:])))
    ordered = tuple(features[index] for index in range(len(lookups)))
    like = tables[0].device, tables[0].dtype
    return Layout(tuple(names), ordered, tuple(shapes), tuple(matrices), *like, has_one_form=True)


def _bag_shape(lookup: Lookup, ids: Tensor, offsets: Tensor | None) -> Sequence[int]:
    if offsets is not None:
        return (len(offsets) - lookup.include_last_offset,)
    return ids.shape if lookup.pooling == Pooling.NONE and not lookup.summed else ids.shape[:-1]


@dataclass(frozen=True)
class LookupPlan:
    """A call made ready for certain tables, and for inputs of a certain form and batch size."""

    is_for: Callable[[Sequence[Tensor]], bool]
    takes: Callable[[Inputs], bool]
    backend: Backend
    layout: Layout
    statuses: list[TableStatus]
    dense: set[int]  # the lookups that do not ask for a sparse gradient
    implicit: set[int]  # lookups, too
    frozen_outputs: list[int]
    shapes: list[torch.Size]  # of the tables
    weighted: list[int]  # the lookups that have per-sample weights
    recipients: Recipients | None  # if gradients can be given to the tables all at once
    # The last "tables" may be rows fetched from other ranks. For each: whether row i is simply bag i.
    fetched: Sequence[bool] = ()
    has_wrappers: bool = False  # whether some tables are `TableWeight`s, around the rows that are read

    def rows_of(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(local_of, tables)) if self.has_wrappers else tables
