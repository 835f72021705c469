"""Putting a model's tables where a plan says, and bringing them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import planner, torch_internals
from ..materialise import Filler, Init, on_meta, replace
from ..planner import Plan
from ..tables import own_weight, register, table_modules
from .placement import Block
from .ranks import Ranks
from .tensor import Sharded, Table, cut, joined, sharded_weights


def ranks_for(plan: Plan | None, group: dist.ProcessGroup | None) -> Ranks | None:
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
    group = group or dist.group.WORLD
    assert group is not None
    return Ranks.of(group) if plan is not None or group.size() > 1 else None


def place_tables(
    model: nn.Module, ranks: Ranks | None, plan: Plan | None, kernel: str, init: Init | None, device: Any
) -> None:
    """Shard and materialise. All ranks start from rank 0's values; on an error, none changes a table."""
    if ranks is None and not on_meta(model):
        return
    seed = int(torch.randint(2**31, (), device="cpu")) if on_meta(model) else 0
    if ranks is not None:
        plan, seed = _agree(model, ranks, plan, seed)
    filler = Filler(model, init, seed, _device(model, ranks) if device is None else torch.device(device))
    modules = {
        id(own_weight(module)): (path, module) for path, module in reversed(list(table_modules(model)))
    }
    modules.pop(id(None), None)
    placements = plan.placements if plan and ranks else {}
    numbers = [path for path, placement in placements.items() if placement.kind != "replicated"]
    if ranks is not None:
        siblings = range(ranks.tables_numbered, ranks.tables_numbered + len(numbers))
        ranks.tables_numbered = siblings.stop
    tables = {
        path: Table(
            path or type(model).__name__,
            placements[path],
            ranks,
            number,
            kernel,
            plan.exchange_dtype,
            siblings,
        )
        for path, number in zip(numbers, siblings if numbers else ())
        if ranks and plan
    }

    values, error = {}, None
    try:
        for path, module in modules.values():
            if module.weight.is_meta:
                whole = Block(*map(range, module.weight.shape))
                values[path] = filler.table(path, module, tables[path].block if path in tables else whole)
        if on_meta(model):
            filler.fill_dense()
    except Exception as caught:
        if ranks is None:
            raise
        error = caught
    if ranks is not None:
        ranks.raise_together(error)

    for path, module in reversed(modules.values()):
        weight, table = module.weight, tables.get(path)
        if path in values:
            replace(weight, values.pop(path) if table is None else Sharded(values.pop(path), table))
        elif ranks is not None:
            ranks.broadcast(weight.detach(), 0)
            if table is not None:
                replace(weight, cut(weight, table))
        if path in placements:
            register(weight, path or type(module).__name__).sharding = placements[path].kind
        if table is not None:
            table.ranks.weights[table.number] = weight
            if table.placement.shape[0] >= 2**31:
                table.ranks.id_dtype = torch.int64
    for _, module in table_modules(model):
        if isinstance(own_weight(module), Sharded):
            vars(module)["_apply"] = functools.partial(_convert, module)
            _watch_for_ddp()


def gather_tables(model: nn.Module) -> None:
    """Give every rank the whole of each table again. All must call it."""
    for _, module in table_modules(model):
        if getattr(vars(module).get("_apply"), "func", None) is _convert:
            del vars(module)["_apply"]
    for weight in sharded_weights(model):
        del weight.table.ranks.weights[weight.table.number]
        replace(weight, joined(weight))


def _agree(model: nn.Module, ranks: Ranks, plan: Plan | None, seed: int) -> tuple[Plan, int]:
    """Rank 0's plan and seed, once it is sure that the ranks have the same model and no other plan."""
    given, error = plan is not None, None
    try:
        if plan is None and ranks.rank == 0:
            plan = planner.plan(model, ranks.size)
        if plan is not None:
            _check(model, ranks, plan)
    except Exception as caught:
        error = caught
    ranks.raise_together(error)
    facts = {
        name: f"a {list(p.shape)} {p.dtype} parameter{' on meta' * p.is_meta}"
        for name, p in model.named_parameters()
    }
    facts["The plan"] = f"given, with exchange_dtype={plan.exchange_dtype}" if plan and given else "not given"
    for path, placement in plan.placements.items() if plan and given else ():
        facts[f"The plan for {path!r}"] = (
            f"{placement.kind} on ranks {list(placement.ranks)}, cut at {list(placement.cuts)}"
        )
    first, plan, seed = ranks.gather((facts, plan, seed) if ranks.rank == 0 else None)[0]
    differing = [key for key in {**first, **facts} if first.get(key) != facts.get(key)]
    for key in differing[:1]:
        error = ValueError(
            f"The ranks must have the same model and plan. {key} is {first.get(key, 'absent')} on rank 0, "
            f"but {facts.get(key, 'absent')} on rank {ranks.rank}."
        )
    ranks.raise_together(error)
    assert plan is not None
    return plan, seed


def _check(model: nn.Module, ranks: Ranks, plan: Plan) -> None:
    if plan.world_size != ranks.size:
        raise ValueError(f"The plan is for {plan.world_size} ranks, but the process group has {ranks.size}.")
    plan.check(model)
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    for path, placement in plan.placements.items():
        weight = model.get_submodule(path).weight
        if placement.kind != "replicated" and (wrapped or torch_internals.holders(weight) > 2):  # type: ignore[arg-type]
            raise ValueError(
                f"Table {path!r} cannot be sharded while DistributedDataParallel or an autograd graph holds "
                "it. Call `transform` before the line that wraps the model."
            )


def _device(model: nn.Module, ranks: Ranks | None) -> torch.device:
    if (real := next((p for p in model.parameters() if not p.is_meta), None)) is not None:
        return real.device
    if ranks is not None and "nccl" in ranks.backend and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _convert(module: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """What `module.to()` and the like do to a sharded table. torch's own way fails once it has been run."""
    weight = module.weight
    with torch.no_grad():
        if (local := function(weight.local)) is not weight.local:
            gradient = (
                None if weight.grad is None else Sharded(function(weight.grad.local), weight.table, True)
            )
            replace(weight, Sharded(local, weight.table))
            weight.grad = gradient
    return module


@functools.cache
def _watch_for_ddp() -> None:
    """DDP reads a list of parameters to ignore only from the very module it wraps, which trainers choose."""

    def on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or module is None:
            return
        found = {n: p for n, p in module.named_parameters(remove_duplicate=False) if isinstance(p, Sharded)}
        for weight in found.values():
            if (members := dist.get_process_group_ranks(parent.process_group)) != weight.table.ranks.members:
                raise ValueError(
                    f"Table {weight.table.name!r} is sharded over ranks {weight.table.ranks.members}, but "
                    f"DistributedDataParallel spans {members}. Give `transform` the same `process_group`."
                )
        if found:
            torch_internals.keep_from_reducer(parent, set(found))

    register_module_module_registration_hook(on_submodule)
