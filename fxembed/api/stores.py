"""What `prune=`, `dynamic=` and `offload=` ask for, and the stores that provide it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..compiler.torchrec import init_functions
from ..planner import Plan
from ..stores.dynamic.fresh import FreshRows, scale_of
from ..stores.dynamic.options import Dynamic
from ..stores.pruned.install import check_pruning, pruned_store
from ..stores.pruned.options import Prune
from ..tables.discovery import TableSpec, by_table, find_tables
from ..tables.init import Init
from ..tables.placement import Placement
from ..tables.store import Store
from ..utils.files import user_path

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class StoreOptions:
    """Each is under its table's first path."""

    prune: dict[str, Prune]
    dynamic: dict[str, Dynamic]
    offload: dict[str, str]  # "cpu", or a folder
    # For each dynamic table's fresh rows: the seed and the scale. They may differ between the ranks at first.
    starts: dict[str, tuple[int, float]] = field(compare=False)

    @staticmethod
    def checked(model: nn.Module, prune: Any, dynamic: Any, offload: Any) -> StoreOptions:
        tables = find_tables(model)
        prune = by_table(tables, "prune", prune, Prune, "`fxembed.Prune`, as in {'item': Prune(0.25)}")
        dynamic = by_table(
            tables, "dynamic", dynamic, Dynamic, "`fxembed.Dynamic`, as in {'user': Dynamic()}"
        )
        offload = by_table(
            tables, "offload", offload, str | os.PathLike, "\"cpu\" or a folder, as in {'item': 'cpu'}"
        )
        for path, options in prune.items():
            check_pruning(path, tables[path], options)
        for path in dynamic:
            if path in prune:
                raise ValueError(
                    f"Table {path!r} cannot be both pruned and dynamic. Use `Dynamic(rows=...)`."
                )
            if len(tables[path].paddings) > 1:
                raise ValueError(
                    f"Table {path!r} cannot be dynamic: the modules that share it differ in padding_idx."
                )
            if tables[path].layers:
                raise ValueError(f"Table {path!r} cannot be dynamic: a linear layer is tied to it.")
        for kind, paths in (("dynamic", dynamic), ("offloaded", offload)):
            for path in paths:
                if refusal := tables[path].refusal:
                    raise ValueError(f"Table {path!r} cannot be {kind}: {refusal}.")
        seed = torch.initial_seed() % 2**32
        starts = {path: (seed, scale_of(tables[path].weight, tables[path].paddings)) for path in dynamic}
        return StoreOptions(prune, dynamic, {path: _place(path, to) for path, to in offload.items()}, starts)

    @property
    def paths(self) -> set[str]:
        return {*self.prune, *self.dynamic, *self.offload}

    def with_plan(self, plan: Plan | None) -> StoreOptions:
        return replace(self, offload=dict.fromkeys(plan.offloaded if plan else (), "cpu") | self.offload)

    def facts(self) -> dict[str, str]:
        """Those that all ranks must agree on. Each may have a folder of its own."""
        facts = {
            f"the options of dynamic table {path!r}": str(options) for path, options in self.dynamic.items()
        }
        for path, options in self.prune.items():
            counts = torch.as_tensor(() if options.counts is None else options.counts)
            checksum = zlib.crc32(counts.cpu().double().numpy().tobytes())
            facts[f"the pruning of {path!r}"] = f"{options}, with counts= whose checksum is {checksum:x},"
        return facts | {f"the offloading of {path!r}": "asked for" for path in self.offload}

    def make(
        self,
        model: nn.Module,
        specs: Mapping[str, TableSpec],
        plan: Plan | None,
        rank: int,
        init: Init | None,
    ) -> dict[str, Store]:
        """For this rank's part of each table that is not to stay plain."""
        stores = dict[str, Store]()
        if taken := self.paths - specs.keys():
            raise ValueError(f"Table {min(taken)!r} is FSDP's. Call `transform` before `fully_shard`.")
        for path, spec in specs.items():
            name = path or type(model).__name__
            placement = plan.placements[path] if plan else Placement("replicated", spec.shape)
            if path in self.prune:
                stores[path] = pruned_store(spec, name, placement, rank, self.prune[path], init)
            elif path in self.dynamic:
                from ..stores.dynamic.store import DynamicStore  # which imports Numba

                own = dict(init_functions(model)).get(spec.modules[path]) if spec.weight.is_meta else None
                rule = init or (own and (lambda _, rows, own=own: own(rows)))
                fresh = FreshRows(name, spec.shape[1], *self.starts[path], rule)
                padding = min(spec.paddings, default=None)
                stores[path] = DynamicStore(
                    placement, rank, len(spec.weight), self.dynamic[path], padding, fresh
                )
            elif placement.kind != "replicated" or path in self.offload:
                stores[path] = Store(name, placement, rank)
            if (to := self.offload.get(path)) is not None:
                _offload(stores[path], to, rank)
        return stores


def _place(path: str, to: Place) -> str:
    if isinstance(to, str) and to.partition(":")[0].lower() in ("cpu", "cuda", "gpu", "disk", "host"):
        if to != "cpu":
            raise ValueError(
                f"offload= takes \"cpu\" or a folder for {path!r}. If {to!r} is one, write './{to}'."
            )
        return to
    return os.path.abspath(user_path(to, f'Offloading table {path!r} needs "cpu" or a folder'))


def _offload(store: Store, to: str, rank: int) -> None:
    from ..stores.offloaded.files import Folder
    from ..stores.offloaded.memory import Offloaded

    store.memory = Offloaded(store.name, None if to == "cpu" else Folder.at(to, rank))
    if not store.maps_ids and not store.placement.ranks:
        store.kind, store.remedy = "offloaded", "To have a plain weight, leave it out of `offload=`"
