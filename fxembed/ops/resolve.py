"""From ids to rows, for the stores that map them; and a batched call that needs that but no other rank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.id_map import Ids
from ..kernels.interface import Bags
from ..tables.store import Store
from ..tables.table import store_of
from .autograd import pool_rows
from .lookup import Packed
from .spec import LookupPlan


def resolve(batch: Sequence[tuple[Any, Ids]]) -> None:
    """Put rows in place of each weight's ids, sharded or not. Stores see all their lookups at once."""
    by_kind: dict[Any, dict[Store, tuple[Any, list[Ids]]]] = {}
    for weight, ids in batch:
        store = weight.store
        by_kind.setdefault(store.resolve, {}).setdefault(store, (weight, []))[1].append(ids)
    with torch_internals.profiled("fxembed::map_ids"):
        for function, by_store in by_kind.items():
            function(list(by_store.values()))


def map_ids(packed: Packed) -> Packed:
    """Put rows in place of the packed ids."""
    plan, bags, tables = packed[:3]
    if "mapped" not in bags.layout.cache:
        bags.layout.cache["mapped"] = _by_rows(plan, tables)
    plan, indices = bags.layout.cache["mapped"]
    mapped = Bags(plan.layout, bags.ids, bags.id_starts, bags.offsets, bags.weights, bags.weighted)
    starts, batch, trains = bags.id_starts.tolist(), [], torch.is_grad_enabled()
    with torch_internals.without_torch_function():
        for index in indices:
            weight: Any = tables[plan.layout.features[index].table]
            counted = trains and weight.requires_grad and weight.store.is_learning()
            ids = mapped.ids[starts[index] : starts[index + 1]]
            batch.append((weight, Ids(ids, counted and packed.repeats[index] == index)))
        resolve(batch)
    for index, (weight, _) in zip(indices, batch):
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
