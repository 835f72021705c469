"""`plan`: from a model and the user's options to a `Plan`."""

import math
import numbers
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..kernels import sweeps_on
from ..optim.rules import Group, class_named, rule_of
from ..stores.dynamic.options import Dynamic
from ..tables.discovery import Pruning, TableSpec, by_table, find_tables, require_shardable, resolve_overrides
from ..tables.placement import Kind
from ..torch_internals import is_distributed, unwrap
from ..utils.devices import with_own_collectives
from ..utils.format import in_bytes
from . import hardware
from .costs import Cluster, Costs, Demand, id_bytes
from .measure import expected_distinct, measure, traffic
from .offloading import Fixed, offload_the_coldest, offloaded
from .plans import Plan
from .search import Candidate, search
from .storage import Basis, check_exchange_dtype, check_world_size

_NO_SPARSE_SUM: tuple[Kind, str] = "table_wise", "NCCL cannot all-reduce its sparse gradient"


class ShortOfMemoryError(ValueError):
    enough: int  # a `memory=` with which the tables fit


def plan(
    model: nn.Module,
    world_size: int | None = None,
    *,
    sharding: Mapping[str, str] | None = None,
    example: tuple[Any, ...] | None = None,
    optimizer: str | type[Optimizer] | Optimizer = "Adam",
    memory: float | None = None,
    batch_size: int = 1024,
    device: torch.device | str | None = None,
    ranks_per_host: int | None = None,
    intra_host_bandwidth: float | None = None,
    inter_host_bandwidth: float | None = None,
    exchange_dtype: torch.dtype | None = None,
    prune: Mapping[str, Pruning] | None = None,
    dynamic: Mapping[str, Dynamic] | None = None,
    offload: Mapping[str, Any] | None = None,
) -> Plan:
    """Choose where each table lives. It needs no process group, and leaves the model as it was.

        print(fxembed.plan(model, world_size=8, example=(batch,), optimizer="Adagrad"))

    world_size: by default that of the default process group, or 1.
    sharding: "replicated", "table_wise", "row_wise" or "column_wise", by a table's path or a glob pattern.
    example: the model's arguments for one rank's batch, to count ids and see direct reads of a `.weight`.
    optimizer: the tables' optimizer, its class or its name. Adam is the cautious default.
    memory: each rank's bytes for tables. By default the device's, less the dense parameters and a margin.
    batch_size: one rank's samples, each with one id for every table that no example looks up.
    device: where the model will train, which sets the default memory and speeds.
    ranks_per_host: by default as torchrun says, or up to 8.
    intra_host_bandwidth, inter_host_bandwidth: one rank's bytes a second, within and between hosts.
    exchange_dtype: bfloat16 or float16, for rows and gradients to travel in.
    prune, dynamic, offload: as for `transform`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan takes an nn.Module, but got {type(model).__name__}.")
    model = unwrap(model)
    if world_size is None:
        world_size = torch.distributed.get_world_size() if is_distributed() else 1
    links = {"intra_host_bandwidth": intra_host_bandwidth, "inter_host_bandwidth": inter_host_bandwidth}
    _require_positive(
        numbers.Integral, world_size=world_size, batch_size=batch_size, ranks_per_host=ranks_per_host
    )
    _require_positive(numbers.Real, memory=memory, **links)
    check_world_size(world_size)
    check_exchange_dtype(exchange_dtype)
    world_size, tables, rules = int(world_size), find_tables(model, prune), _Optimizer(optimizer)
    overrides = resolve_overrides(tables, sharding or {})

    dynamic = by_table(tables, "dynamic", dynamic, Dynamic, "`fxembed.Dynamic`")
    offload = by_table(tables, "offload", offload, str | os.PathLike, '"cpu" or a folder')
    for name, options in dynamic.items():
        tables[name].takes_any_id, (rows, width) = True, tables[name].shape
        tables[name].shape = max(options.rows or rows, world_size), width

    measured, read = ({}, set()) if example is None else measure(model, tables, example)
    fixed: dict[str, tuple[Kind, str]] = {}
    for name, table in tables.items():
        if table.maps_ids and table.shape[0] > len(table.weight):
            raise ValueError(f"prune= gives table {name!r} more rows than its {len(table.weight):,} ids.")
        if name in read and not (table.takes_any_id or name in offload):
            table.refusal = table.refusal or "forward reads its weight directly"
        require_shardable(name, table, overrides.get(name, "replicated"))
        if table.refusal or name in overrides:
            fixed[name] = overrides.get(name, "replicated"), table.refusal or "set by sharding="
        elif world_size > 1 and table.takes_any_id:
            fixed[name] = "row_wise", "it is dynamic"
        elif world_size > 1 and name in offload:
            fixed[name] = "row_wise", "it is offloaded"

    device = hardware.device_of(model) if device is None else torch.device(device)
    ranks_per_host = int(min(ranks_per_host or hardware.default_ranks_per_host(world_size), world_size))
    if memory is None:
        memory = max(hardware.usable_memory(device, ranks_per_host) - _dense_memory(model, tables, rules), 0)
    speeds = hardware.speeds(device) | {key: float(speed) for key, speed in links.items() if speed}
    cluster = Cluster(world_size, ranks_per_host, int(memory), **speeds)

    demands = {
        name: _demand(table, rules, device, measured.get(name) or _assumed(table, int(batch_size)))
        for name, table in tables.items()
    }
    width = id_bytes([2**63 if t.takes_any_id else t.shape[0] for t in tables.values() if not t.refusal])
    value_bytes = exchange_dtype.itemsize if exchange_dtype else None
    costs = {name: Costs(tables[name].shape, d, cluster, value_bytes, width) for name, d in demands.items()}
    costs |= {name: offloaded(costs[name], device, to) for name, to in offload.items()}
    uses_nccl = world_size > 1 and (
        device.type != "cpu" or (is_distributed() and bool(with_own_collectives()))
    )

    def choose(costs: Mapping[str, Costs], fixed: Fixed) -> Candidate:
        outcome = search(costs, fixed, cluster)
        free = (name for name in tables if name not in fixed and uses_nccl)
        if sparse := [
            name for name in free if _is_sparse_for_ddp(tables[name], outcome.placements[name].kind)
        ]:
            return choose(costs, {**fixed, **dict.fromkeys(sparse, _NO_SPARSE_SUM)})
        return outcome

    outcome, cold = choose(costs, fixed), list[str]()
    if outcome.memory > cluster.memory:
        movable = [n for n, t in tables.items() if not (t.refusal or demands[n].queries or n in offload)]
        if (found := offload_the_coldest(costs, fixed, movable, device, outcome, choose)) is None:
            short = ShortOfMemoryError(_shortfall(outcome, costs, fixed, cluster, optimizer))
            short.enough = outcome.memory
            raise short
        outcome, costs, cold = found
    reasons = {name: (outcome.reasons[name], placement) for name, placement in outcome.placements.items()}
    basis = Basis.of(cluster, {name: each.demand for name, each in costs.items()}, reasons)
    on_host = frozenset([*cold, *(name for name, to in offload.items() if to == "cpu")])
    return Plan(world_size, outcome.placements, exchange_dtype, basis, on_host)


def _is_sparse_for_ddp(table: TableSpec, kind: Kind) -> bool:
    is_sparse = table.weight.requires_grad and any(module.sparse for module in table.modules.values())
    return is_sparse and kind == "replicated" and not table.maps_ids


def _require_positive(kind: Any, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < math.inf
        ):
            noun = "integer" if kind is numbers.Integral else "number"
            raise ValueError(f"{name}= takes a positive {noun}, but got {value!r}.")


def _assumed(table: TableSpec, batch_size: int) -> Counter[str]:
    """One id a sample, for each module; and one query, whose logits are needed whole, for a tied layer."""
    counts = Counter(queries=batch_size, gathered=1) if table.layers else Counter[str]()
    for module in table.modules.values():
        pooled = isinstance(module, nn.EmbeddingBag)
        ids = batch_size if pooled or table.takes_any_id else expected_distinct(batch_size, len(table.weight))
        counts.update(traffic(pooled, ids, batch_size))
    return counts


class _Optimizer:
    """What `optimizer=` tells of each parameter."""

    def __init__(self, given: Any) -> None:
        given = class_named(given) if isinstance(given, str) else given
        kind = given if isinstance(given, type) else type(given)
        if not issubclass(kind, Optimizer):
            raise TypeError(f"optimizer= takes an optimizer, its class or its name, but got {kind.__name__}.")
        self.rule = rule = rule_of(kind)
        groups = getattr(given, "param_groups", None) or [{}]
        self._groups = {id(p): group for group in groups for p in group.get("params", ())}
        self._costliest = max(groups, key=lambda g: (len(rule.kept(g)), rule.moves_all_rows(g)))

    def group_of(self, p: torch.Tensor) -> Group:
        """The optimizer may have been made for another copy of the model."""
        return self._groups.get(id(p), self._costliest)


def _demand(table: TableSpec, optimizer: _Optimizer, device: torch.device, counts: Counter[str]) -> Demand:
    weight, rule, group = table.weight, optimizer.rule, optimizer.group_of(table.weight)
    size, trained, state = weight.element_size(), weight.requires_grad, rule.kept(group)
    state_size = trained * (max(size, 4) if rule.updates_rows else size)
    per_row = sum(spec.per_row for spec in state) * state_size
    map_bytes = 4 * (len(weight) + table.shape[0]) * table.maps_ids
    all_rows = rule.moves_all_rows(group)
    is_dense = table.refusal or counts["queries"]
    fused = rule.kernel is not None and not is_dense and (not all_rows or sweeps_on(device))
    per_value, swept = len(state) * state_size - per_row, fused and all_rows
    measured: dict[str, Any] = {**counts, "gathered": bool(counts["gathered"]), "swept": swept}
    return Demand(
        size, trained, fused, per_value, per_row, map_bytes, takes_any_id=table.takes_any_id, **measured
    )


def _dense_memory(model: nn.Module, tables: Mapping[str, TableSpec], optimizer: _Optimizer) -> int:
    """The other parameters, each with its gradient, DDP's bucket and its state; and the buffers."""
    weights = {id(table.weight) for table in tables.values()}
    return sum(
        t.numel() * t.itemsize * (1 + t.requires_grad * (2 + len(optimizer.rule.kept(optimizer.group_of(t)))))
        for t in (*model.parameters(), *model.buffers())
        if id(t) not in weights and not nn.parameter.is_lazy(t)
    )


def _shortfall(
    outcome: Candidate,
    costs: Mapping[str, Costs],
    fixed: Mapping[str, tuple[Kind, str]],
    cluster: Cluster,
    optimizer: object,
) -> str:
    name = (
        optimizer if isinstance(optimizer, str) else getattr(optimizer, "__name__", type(optimizer).__name__)
    )
    lines = [
        f"The tables do not fit at world_size={cluster.world_size}, "
        f"by {in_bytes(outcome.memory - cluster.memory)} a rank. "
        f"With {name}'s state, the fullest rank needs {in_bytes(outcome.memory)} "
        f"(memory={outcome.memory:_}), and has {in_bytes(cluster.memory)} for tables."
    ]
    whole = {
        path: costs[path].replicated_memory
        if kind == "replicated"
        else costs[path].memory(*costs[path].shape)
        for path, (kind, _) in fixed.items()
        if kind in ("replicated", "table_wise")
    }
    for path in sorted(whole, key=lambda path: -whole[path])[:3]:
        lines.append(
            f"Table {path!r} takes {in_bytes(whole[path])} and is {fixed[path][0]}: {fixed[path][1]}."
        )
    lines.append(
        "Use more ranks, or give fxembed.plan a larger memory= or an optimizer= with less state, "
        "such as fxembed.optim.RowWiseAdagrad. Or give it and transform a folder in offload=."
    )
    return "\n".join(lines)
