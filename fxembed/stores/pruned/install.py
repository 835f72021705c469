"""Checking `prune=`, and making the stores that it asks for."""

import warnings
from collections.abc import Mapping

import torch
from torch import nn

from ...tables.discovery import TableSpec, find_tables, names_by_path
from ...tables.init import Init
from ...tables.placement import Placement
from .options import Prune
from .pruner import MOST_IDS, Pruner
from .store import PrunedStore, sizes


def checked(model: nn.Module, prune: Mapping[str, Prune] | None) -> dict[str, Prune]:
    """The same options, each under its table's first path."""
    if prune is None:
        return {}
    if not isinstance(prune, Mapping) or not all(isinstance(options, Prune) for options in prune.values()):
        raise TypeError(
            f"prune= maps paths to `fxembed.Prune`, as in {{'item': Prune(0.25)}}, but got {prune!r}."
        )
    tables, result = find_tables(model, prune), dict[str, Prune]()
    for path, options in prune.items():
        table = tables[name := names_by_path(tables)[path]]
        ids, width = table.weight.shape
        paddings = {module.padding_idx for module in table.modules.values()} - {None}
        rows, counts, problem = options.rows_for(ids), options.counts, table.refusal
        if result.setdefault(name, options) != options:
            problem = f"it shares its weight with {name!r}, which has other options"
        elif len(paddings) > 1:
            problem = "the modules that share it differ in padding_idx"
        elif not 2 + len(paddings) <= rows <= min(ids, 2**31 - 1):
            problem = (
                f"rows= comes to {rows:,}, but must be from {2 + len(paddings)} to {min(ids, 2**31 - 1):,}"
            )
        elif ids > MOST_IDS:
            problem = "it has more than 2**32 ids"
        elif counts is not None and (len(counts) != ids or not (torch.as_tensor(counts) >= 0).all()):
            problem = f"counts= must have a number, not negative, for each of its {ids:,} ids"
        if problem:
            raise ValueError(f"Table {path!r} cannot be pruned: {problem}.")
        before, after = sizes(ids, rows, width * table.weight.itemsize)
        if after >= before:
            warnings.warn(
                f"fxembed: pruning saves no memory in table {path!r}: its weights take {before:,} bytes "
                f"whole, and {after:,} pruned, with the bookkeeping.",
                stacklevel=3,
            )
    return result


def pruned_store(
    spec: TableSpec, name: str, placement: Placement, rank: int, options: Prune, init: Init | None
) -> PrunedStore:
    padding = next((m.padding_idx for m in spec.modules.values() if m.padding_idx is not None), None)
    pruner = Pruner(options, len(spec.weight), padding, not spec.weight.is_meta)
    return PrunedStore(name, placement, rank, pruner, init)
