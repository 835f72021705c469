"""From ids to rows, for the stores that map them; and a batched call that needs that but no other rank."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.id_map import Ids
from ..kernels.interface import Bags
from ..tables.store import Store
from ..tables.weight import is_wrapped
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
    features, cache = plan.layout.features, plan.layout.cache
    if "stored" not in cache:
        wrapped = [(index, f.table) for index, f in enumerate(features) if is_wrapped(tables[f.table])]
        cache["stored"], cache["mapped"] = wrapped, (None, _by_rows(plan, tables))
    weights: list[Any] = [tables[table] for _, table in cache["stored"]]
    starts = bags.id_starts.tolist()
    ids = (
        bags.ids.split_with_sizes(list(map(operator.sub, starts[1:], starts))) if features[1:] else [bags.ids]
    )
    batch, trains = [], torch.is_grad_enabled()
    with torch_internals.without_torch_function():
        for (index, _), weight in zip(cache["stored"], weights):
            if (store := weight.store).maps_ids:
                counted = trains and weight.requires_grad and store.is_learning()
                batch.append((weight, Ids(ids[index], counted and packed.repeats[index] == index)))
        if batch:
            resolve(batch)
    if cache["mapped"][0] != (sizes := [weight.local.shape[0] for weight in weights]):
        cache["mapped"] = sizes, _by_rows(plan, tables)
    plan = cache["mapped"][1]
    mapped = Bags(plan.layout, bags.ids, bags.id_starts, bags.offsets, bags.weights, bags.weighted)
    for (index, _), weight in zip(cache["stored"], weights):
        (store := weight.table.store).pin(mapped, index)
        store.memory.prefetch(weight.local, ids[index], False)
    return Packed(plan, mapped, *packed[2:])


def prefetch_rows(weight: Any, ids: Tensor) -> None:
    """Of an offloaded table, for a later batch. A bad id is left for that one's lookup to find."""
    store, ids = weight.store, ids.reshape(-1).long()
    count = store.shape[0] if store.maps_ids else len(weight.local)
    rows = ids.clone() if store.takes_any_id else ids.clamp(0, count - 1)
    if store.maps_ids:
        resolve([(weight, Ids(rows, False))])
        rows = (
            rows if store.takes_any_id else (rows - store.block.rows.start).clamp_(0, len(weight.local) - 1)
        )
    store.memory.prefetch(weight.local, rows, True)


def look_up_rows(packed: Packed) -> Sequence[Tensor]:
    with torch_internals.profiled("fxembed::lookup"):
        return pool_rows(packed.plan, packed.bags, packed.tables, packed.inputs.weights)


def _by_rows(plan: LookupPlan, tables: Sequence[Any]) -> LookupPlan:
    """The same call on rows."""
    features = list(plan.layout.features)
    for index, f in enumerate(features):
        if is_wrapped(table := tables[f.table]):
            features[index] = f._replace(rows=len(table.local), padding=table.store.padding_row(f.padding))
    layout = replace(plan.layout, features=tuple(features), cache={})
    return replace(plan, layout=layout, has_wrappers=True)
