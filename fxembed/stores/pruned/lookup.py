"""A batched call that has pruned tables and needs no other rank, as the steps that a graph shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals
from ...kernels.interface import Bags
from ...ops.autograd import pool_rows
from ...ops.lookup import Packed
from ...ops.spec import LookupPlan
from ...tables.weight import TableWeight
from .pruner import Ids


def map_ids(packed: Packed) -> Packed:
    """Put rows in place of the pruned tables' ids."""
    plan, bags, tables = packed[:3]
    if "mapped" not in bags.layout.cache:
        bags.layout.cache["mapped"] = _by_rows(plan, tables)
    plan, features = bags.layout.cache["mapped"]
    mapped = Bags(plan.layout, bags.ids, bags.id_starts, bags.offsets, bags.weights, bags.weighted)
    starts = bags.id_starts.tolist()
    for at, indices in features.items():
        weight: Any = tables[at]
        pruned = weight.table.pruned
        counted = weight.requires_grad and torch.is_grad_enabled() and pruned.counts_now()
        batch = [
            Ids(bags.ids[starts[index] : starts[index + 1]], counted and packed.repeats[index] == index)
            for index in indices
        ]
        for index, ids, rows in zip(indices, batch, pruned.map(weight, batch, in_place=True)):
            if rows is not ids.values:
                ids.values.copy_(rows)
            pruned.note_use(mapped, index)
    return Packed(plan, mapped, *packed[2:])


def look_up_rows(packed: Packed) -> Sequence[Tensor]:
    with torch_internals.profiled("fxembed::lookup"):
        return pool_rows(packed.plan, packed.bags, packed.tables, packed.inputs.weights)


def _by_rows(plan: LookupPlan, tables: Sequence[Tensor]) -> tuple[LookupPlan, dict[int, list[int]]]:
    """The same call on rows, and the features of each pruned table."""
    features, pruned = list(plan.layout.features), defaultdict(list)
    for index, f in enumerate(features):
        if isinstance(weight := tables[f.table], TableWeight) and (rows := weight.table.pruned):
            features[index] = f._replace(
                rows=len(weight.local), padding=rows.padding_row(f.padding, weight.table.name)
            )
            pruned[f.table].append(index)
    layout = replace(plan.layout, features=tuple(features), cache={})
    return replace(plan, layout=layout, has_wrappers=True), pruned
