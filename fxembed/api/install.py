"""Putting a model's tables where a plan says, and bringing them back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..planner import Plan
from ..sharding.ddp import retire_wrappers, watch_for_ddp
from ..sharding.group import ShardGroup, SingleProcess
from ..stores.pruned import install as pruning
from ..stores.pruned.options import Prune
from ..tables.init import Init, on_meta
from ..tables.modules import table_modules
from ..tables.placement import Block, Placement
from ..tables.store import Store
from ..tables.table import register
from ..tables.weight import TableWeight, cut, joined, sharded_weights
from ..torch_internals import own_weight
from .agreement import agree
from .meta_init import MetaInitializer, replace


def group_for(plan: Plan | None, process_group: dist.ProcessGroup | None) -> ShardGroup | None:
    """None where the model is this process's alone."""
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(
            f"plan= takes what `fxembed.plan` or `Plan.load` returns, but got {type(plan).__name__}."
        )
    shards = plan is not None and any(p.kind != "replicated" for p in plan.placements.values())
    if plan is not None and plan.world_size == 1 and not shards:
        return None
    if not torch_internals.is_distributed():
        if plan is not None:
            raise ValueError(
                f"The plan shards over {plan.world_size} ranks, but there is no process group. Start the "
                "script with torchrun, and call `torch.distributed.init_process_group` before `transform`."
            )
        return None
    process_group = process_group or dist.group.WORLD
    assert process_group is not None
    return ShardGroup.of(process_group) if plan is not None or process_group.size() > 1 else None


def place_tables(
    model: nn.Module,
    group: ShardGroup | None,
    plan: Plan | None,
    prune: Mapping[str, Prune],
    kernel: str,
    init: Init | None,
    device: torch.device | str | None,
) -> None:
    """Shard, prune and materialise. All ranks start from rank 0's values, or none changes a table."""
    seed = int(torch.randint(2**31, (), device="cpu")) if on_meta(model) else 0
    plan, seed = (None, seed) if group is None else agree(model, group, plan, prune, seed)
    gather_tables(model)  # from where an earlier `transform` put them
    if group is None and not prune and not on_meta(model):
        return
    group, device = (
        group or SingleProcess(),
        _device(model, group) if device is None else torch.device(device),
    )
    first = {id(own_weight(module)): path for path, module in reversed(list(table_modules(model)))}
    modules = {
        path: m
        for path, m in table_modules(model)
        if own_weight(m) is not None and first[id(m.weight)] == path
    }
    tables = _describe(model, group, plan, prune, kernel, init)

    initializer, values, error = MetaInitializer(model, init, seed, device), {}, None
    try:
        for path, module in modules.items():
            if module.weight.is_meta and path in prune:
                values[path] = pruning.first_rows(module.weight, tables[path], device)
            elif module.weight.is_meta:
                whole = Block(*map(range, module.weight.shape))
                values[path] = initializer.table(
                    path, module, tables[path].block if path in tables else whole
                )
        if on_meta(model):
            initializer.fill_dense()
    except Exception as caught:
        error = caught
    group.raise_together(error)

    for path, module in modules.items():
        weight: Any = module.weight
        if path not in values:
            group.broadcast(weight.detach(), 0)
        if (table := tables.get(path)) is None:
            if path in values:
                replace(weight, values.pop(path))
        else:
            if path in prune and path not in values:
                values[path] = pruning.first_rows(weight, table, weight.device)
            replace(weight, TableWeight(values.pop(path), table) if path in values else cut(weight, table))
            group.weights[table.number] = weight
        if path in prune:
            pruning.attach(module, weight)
        if plan is not None:
            record = register(weight, path or type(module).__name__)
            record.sharding, record.plan = plan.placements[path].kind, plan
    for _, module in table_modules(model):
        if isinstance(own_weight(module), TableWeight):
            torch_internals.convert_with(module, _convert)
            watch_for_ddp()


def gather_tables(model: nn.Module) -> nn.Module:
    """Give every rank the whole of each table again, and plain modules for pruned ones. All must call it."""
    maps = {}
    for _, module in table_modules(model):
        if isinstance(own_weight(module), TableWeight):
            torch_internals.convert_with(module, None)
    for weight in sharded_weights(model):
        retire_wrappers(weight.table)
        if weight.table.pruned:
            maps[id(weight)] = weight.table.pruned.pruner.row_of_each_id()
        del weight.table.group.weights[weight.table.number]
        replace(weight, joined(weight))
    plain: dict[nn.Module, nn.Module] = {}
    for _, table in table_modules(model):
        if id(own_weight(table)) in maps:
            plain[table] = pruning.as_plain_module(table, maps[id(table.weight)])
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in plain:
            model.set_submodule(path, plain[module])
    return plain.get(model, model)


def _describe(
    model: nn.Module,
    group: ShardGroup,
    plan: Plan | None,
    prune: Mapping[str, Prune],
    kernel: str,
    init: Init | None,
) -> dict[str, Store]:
    """The tables whose weights are to be `TableWeight`."""
    placements = (
        {} if plan is None else {path: p for path, p in plan.placements.items() if p.kind != "replicated"}
    )
    pruned = {path: pruning.make_rows(model, path, options, init) for path, options in prune.items()}
    for path, rows in pruned.items():
        shape = len(rows.pruner.row_counts), model.get_submodule(path).get_parameter("weight").shape[1]
        placements.setdefault(path, Placement("replicated", shape))
    numbers = range(group.tables_numbered, group.tables_numbered + len(placements))
    group.tables_numbered, dtype = numbers.stop, plan.exchange_dtype if plan else None
    tables = {
        path: Store(
            path or type(model).__name__,
            placements[path],
            group,
            number,
            kernel,
            dtype,
            numbers,
            pruned.get(path),
        )
        for path, number in zip(sorted(placements), numbers)
    }
    if any(table.shape[0] >= 2**31 for table in tables.values()):
        group.id_dtype = torch.int64
    return tables


def _device(model: nn.Module, group: ShardGroup | None) -> torch.device:
    if (real := next((p for p in model.parameters() if not p.is_meta), None)) is not None:
        return real.device
    if group is not None and "nccl" in group.backend and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _convert(module: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """What `module.to()` and the like do to a sharded table. torch's own way fails once it has been run."""
    weight = module.weight
    with torch.no_grad():
        if (local := function(weight.local)) is not weight.local:
            gradient = (
                None if weight.grad is None else TableWeight(function(weight.grad.local), weight.table, True)
            )
            replace(weight, TableWeight(local, weight.table))
            weight.grad = gradient
    return module
