"""A model's tables, and the user's names for them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..torch_internals import own_weight
from ..utils.format import near
from .modules import TableModule, why_not_module
from .placement import KINDS, Kind
from .table import store_of


class Pruning(Protocol):
    def rows_for(self, id_count: int, /) -> int: ...


@dataclass
class TableSpec:
    """One weight, and every module that looks it up."""

    modules: dict[str, TableModule]  # by path; the first names the table
    weight: Tensor  # if that is computed, a meta tensor like it
    shape: tuple[int, int]  # after pruning
    refusal: str | None = None  # why it can only be replicated
    maps_ids: bool = False
    layers: list[nn.Module] = field(default_factory=list)  # the `nn.Linear`s that are tied to it
    takes_any_id: bool = False

    @property
    def paddings(self) -> set[int]:
        return {module.padding_idx for module in self.modules.values() if module.padding_idx is not None}


def find_tables(model: nn.Module, prune: Mapping[str, Pruning] | None = None) -> dict[str, TableSpec]:
    by_weight: dict[int, TableSpec] = {}
    others: dict[int, str] = {}
    layers: dict[int, list[nn.Module]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TableModule):
            own = own_weight(module)
            weight = like_computed(module) if own is None else own
            fresh = TableSpec({}, weight, (len(weight), weight.shape[1:].numel()))
            fresh.takes_any_id = (store := store_of(weight)).takes_any_id
            if store.maps_ids and not store.takes_any_id:
                fresh.shape, fresh.maps_ids = store.placement.shape, True
            table = by_weight.setdefault(id(module if own is None else own), fresh)
            table.modules[path] = module
            if reason := why_not_module(module, hooks_count=False):  # the module is still called
                table.refusal = table.refusal or reason.text
        else:
            tied = own_weight(module) if type(module).forward is nn.Linear.forward else None
            layers[id(tied)].append(module)
            others.update(
                (id(p), n) for n, p in module.named_parameters(path, recurse=False) if p is not tied
            )
    for key in by_weight.keys() & layers.keys():
        by_weight[key].layers = list(dict.fromkeys(layers[key]))
    for key in by_weight.keys() & others.keys():
        by_weight[key].refusal = by_weight[key].refusal or f"its weight is also {others[key]!r}"
    tables = {next(iter(table.modules)): table for table in by_weight.values()}

    names = names_by_path(tables)
    for path, pruning in (prune or {}).items():
        if path not in names:
            raise ValueError(f"prune= names {path!r}, which is no table of this model. {near(path, names)}")
        if not hasattr(pruning, "rows_for"):
            raise TypeError(f"prune= needs a `fxembed.Prune` for {path!r}, but got {pruning!r}.")
        table = tables[names[path]]
        table.shape, table.maps_ids = (int(pruning.rows_for(len(table.weight))), table.shape[1]), True
    return tables


def names_by_path(tables: Mapping[str, TableSpec]) -> dict[str, str]:
    return {path: name for name, table in tables.items() for path in table.modules}


def by_table(
    tables: Mapping[str, TableSpec], option: str, given: Any, kind: Any, wanted: str
) -> dict[str, Any]:
    """An option that maps paths to values of that `kind`, by each table's first path."""
    if not isinstance(given := {} if given is None else given, Mapping) or not all(
        isinstance(value, kind) for value in given.values()
    ):
        raise TypeError(f"{option}= maps paths to {wanted}, but got {given!r}.")
    names, result = names_by_path(tables), dict[str, Any]()
    for path, value in given.items():
        if path not in names:
            raise ValueError(
                f"{option}= names {path!r}, which is no table of this model. {near(path, names)}"
            )
        if result.setdefault(name := names[path], value) != value:
            raise ValueError(
                f"Table {path!r} shares its weight with {name!r}, which has other options in {option}=."
            )
    return result


def resolve_overrides(tables: Mapping[str, TableSpec], sharding: Mapping[str, str]) -> dict[str, Kind]:
    """Each table's kind. An exact path wins over a pattern, and a later pattern over an earlier one."""
    if not isinstance(sharding, Mapping):
        raise TypeError(f"sharding= maps paths to kinds, as in {{'*': 'row_wise'}}, but got {sharding!r}.")
    names = names_by_path(tables)
    kinds: dict[str, Kind] = {}
    exact: dict[str, dict[Kind, str]] = defaultdict(dict)
    for key, kind in sharding.items():
        if kind not in KINDS:
            raise ValueError(f"sharding= gives {key!r} the unknown kind {kind!r}. {near(kind, KINDS)}")
        if key in names:
            exact[names[key]][kind] = key
        elif matches := [name for path, name in names.items() if fnmatchcase(path, str(key))]:
            kinds.update(dict.fromkeys(matches, kind))
        else:
            raise ValueError(f"sharding= names {key!r}, which is no table of this model. {near(key, names)}")
    for name, given in exact.items():
        if len(given) > 1:
            both = " and ".join(f"{path!r} {kind}" for kind, path in given.items())
            raise ValueError(f"sharding= makes {both}, but they share one weight.")
        (kinds[name],) = given
    return kinds


def require_shardable(name: str, table: TableSpec, kind: Kind) -> None:
    if table.refusal and kind != "replicated":
        raise ValueError(
            f"Table {name!r} cannot be {kind}: {table.refusal}. Use sharding={{{name!r}: 'replicated'}}."
        )


def like_computed(module: TableModule) -> Tensor:
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    trained = any(p.requires_grad for p in module.parameters())
    shape = module.num_embeddings, module.embedding_dim
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=trained)
