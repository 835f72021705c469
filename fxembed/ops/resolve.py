"""From ids to rows, for the stores that map them; and a batched call that needs that but no other rank."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.interface import Bags
from ..tables.store import Ids, Store
from ..tables.table import store_of
from .autograd import pool_rows
from .lookup import Packed
from .spec import LookupPlan


def resolve(batch: Sequence[tuple[Any, Ids]]) -> list[Tensor]:
    """The rows of each weight's ids, sharded or not. A store sees all of its lookups at once."""
    by_store: dict[Store, list[int]] = defaultdict(list)
    for at, (weight, _) in enumerate(batch):
        by_store[weight.store].append(at)
    rows: dict[int, Tensor] = {}
    with torch_internals.profiled("fxembed::map_ids"):
        for store, places in by_store.items():
            rows.update(zip(places, store.resolve(batch[places[0]][0], [batch[at][1] for at in places])))
    return [rows[at] for at in range(len(batch))]


def map_ids(packed: Packed) -> Packed:
    """Put rows in place of the packed ids."""
    plan, bags, tables = packed[:3]
    if "mapped" not in bags.layout.cache:
        bags.layout.cache["mapped"] = _by_rows(plan, tables)
    plan, indices = bags.layout.cache["mapped"]
    mapped = Bags(plan.layout, bags.ids, bags.id_starts, bags.offsets, bags.weights, bags.weighted)
    starts, batch = bags.id_starts.tolist(), []
    for index in indices:
        weight: Any = tables[plan.layout.features[index].table]
        counted = weight.requires_grad and torch.is_grad_enabled() and weight.store.is_learning()
        ids = bags.ids[starts[index] : starts[index + 1]]
        batch.append((weight, Ids(ids, counted and packed.repeats[index] == index)))
    for index, (weight, given), rows in zip(indices, batch, resolve(batch)):
        if rows is not given.values:
            given.values.copy_(rows)
        weight.store.pin(mapped, index)
    return Packed(plan, mapped, *packed[2:])


def look_up_rows(packed: Packed) -> Sequence[Tensor]:
    with torch_internals.profiled("fxembed::lookup"):
        return pool_rows(packed.plan, packed.bags, packed.tables, packed.inputs.weights)


def _by_rows(plan: LookupPlan, tables: Sequence[Tensor]) -> tuple[LookupPlan, list[int]]:
    """The same call on rows, and the features whose ids are to be mapped."""
    features, indices = list(plan.layout.features), []
    for index, f in enumerate(features):
        if (store := store_of(tables[f.table])).maps_ids:
            features[index] = f._replace(rows=len(store.block.rows), padding=store.padding_row(f.padding))
            indices.append(index)
    layout = replace(plan.layout, features=tuple(features), cache={})
    return replace(plan, layout=layout, has_wrappers=True), indices
