"""Checking `prune=`, and making the stores that it asks for."""

import warnings

import torch

from ...tables.discovery import TableSpec
from ...tables.init import Init
from ...tables.placement import Placement
from .options import Prune
from .pruner import MOST_IDS, Pruner
from .store import PrunedStore, sizes


def check_pruning(path: str, table: TableSpec, options: Prune) -> None:
    (ids, width), paddings = table.weight.shape, table.paddings
    rows, counts, problem = options.rows_for(ids), options.counts, table.refusal
    if len(paddings) > 1:
        problem = "the modules that share it differ in padding_idx"
    elif not 2 + len(paddings) <= rows <= min(ids, 2**31 - 1):
        problem = f"rows= comes to {rows:,}, but must be from {2 + len(paddings)} to {min(ids, 2**31 - 1):,}"
    elif ids > MOST_IDS:
        problem = "it has more than 2**32 ids"
    elif counts is not None and (len(counts) != ids or not (torch.as_tensor(counts) >= 0).all()):
        problem = f"counts= must have a number, not negative, for each of its {ids:,} ids"
    if problem:
        raise ValueError(f"Table {path!r} cannot be pruned: {problem}.")
    before, after = sizes(ids, rows, width * table.weight.itemsize)
    if after >= before:
        warnings.warn(
            f"fxembed: pruning saves no memory in table {path!r}: its weights take {before:,} bytes whole, "
            "and "
            f"{after:,} pruned, with the bookkeeping.",
            stacklevel=4,
        )


def pruned_store(
    spec: TableSpec, name: str, placement: Placement, rank: int, options: Prune, init: Init | None
) -> PrunedStore:
    pruner = Pruner(options, len(spec.weight), min(spec.paddings, default=None), not spec.weight.is_meta)
    return PrunedStore(name, placement, rank, pruner, init)
