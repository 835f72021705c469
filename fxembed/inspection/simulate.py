"""What if: capturing a stand-in for the model, whose passes see the tables sharded, in one process.

The graphs run as they were captured, on whole tables. Those that have no values here are pages of zeros,
which take no memory until they are written to.
"""

from __future__ import annotations

import copy
import mmap
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import kernels, planner
from ..compiler.capture import capture, captured_methods
from ..compiler.dry_run import captured_afresh, contents, preserve_state
from ..compiler.history import CompileLog, Snapshot
from ..planner import Plan, hardware
from ..planner.planning import ShortOfMemoryError
from ..stores.pruned.options import Prune
from ..tables.modules import table_modules
from ..tables.store import Store
from ..tables.table import TableStatus, record_of, register
from ..tables.weight import TableWeight, sharded_weights
from ..torch_internals import own_weight, tree_map_only
from ..utils.format import in_bytes
from . import flow
from .facts import options_of, report_on
from .report import Report


def simulate(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], world_size: int | None, plan: Plan | None
) -> Report:
    """The report on a stand-in, whose records are made to say what the ranks would do."""
    if not (args or kwargs):
        raise ValueError("To show other ranks, explain needs one rank's batch. `fxembed.plan` needs none.")
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan= takes what `fxembed.plan` returns, but got {type(plan).__name__}.")
    if plan is not None and world_size not in (None, plan.world_size):
        raise ValueError(f"The plan is for {plan.world_size} ranks, but world_size={world_size!r}.")
    options, device = replace(options_of(model), strict=False), hardware.device_of(model)
    methods = sorted(
        {method.name for method in captured_methods(model) if method.model is model} or {"forward"}
    )
    caveat, pruned = None, _pruned_tables(model)
    prune = {path: Prune(table.placement.shape[0]) for path, (table, _) in pruned.items()}
    with preserve_state(model, args, kwargs):  # the stand-in shares its tables, and may share more
        with captured_afresh(model, None):
            stand_in = _copy(model)
        if plan is not None:
            plan.check(stand_in, prune)
        elif world_size is not None:
            plan, caveat = _plan(stand_in, args, kwargs, world_size=world_size, device=device, prune=prune)
        sharded = _shard(stand_in, plan, options.kernel, pruned) if plan else {}
        logs = [method.log for method in captured_methods(capture(stand_in, methods, options))]
        for log in logs:
            log.stand_ins = sharded
        args, kwargs = tree_map_only(Tensor, lambda t: _zeros(t) if t.is_meta else t, (args, kwargs))
        stand_in(*args, **kwargs)
    _record_calls(stand_in, logs, options.kernel, device)
    return report_on(stand_in, what_if=True, plan=plan, caveat=caveat)


def _pruned_tables(model: nn.Module) -> dict[str, tuple[Store, TableStatus]]:
    weights = {path: own_weight(module) for path, module in table_modules(model)}
    return {
        path: (weight.table, register(weight, path))
        for path, weight in weights.items()
        if isinstance(weight, TableWeight) and weight.table.pruned
    }


def _copy(model: nn.Module) -> nn.Module:
    tables = {id(own_weight(module)) for _, module in table_modules(model)}
    memo: dict[int, Any] = {}
    for value in contents(model):
        if isinstance(value, Optimizer) or not _can_be_copied(value):
            memo[id(value)] = value
        elif isinstance(value, Tensor) and (value.is_meta or id(value) in tables or not value.is_leaf):
            data = _zeros(value) if value.is_meta or isinstance(value, TableWeight) else value.detach()
            is_parameter = isinstance(value, nn.Parameter)
            memo[id(value)] = nn.Parameter(data, value.requires_grad) if is_parameter else data
    for table in (weight.table for weight in sharded_weights(model)):
        memo[id(table.group)] = None
        if table.pruned:
            memo[id(table.pruned.pruner)] = None
    return copy.deepcopy(model, memo)


def _can_be_copied(value: Any) -> bool:
    """A lock, an open file or a Python module cannot, so the stand-in shares it."""
    if isinstance(value, Tensor | nn.Module):
        return True
    try:
        copy.copy(value)
    except TypeError:
        return False
    return True


def _zeros(like: Tensor) -> Tensor:
    size = like.numel() * like.itemsize
    if size == 0 or sys.platform == "win32" or not (like.is_meta or like.is_cpu):
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu" if like.is_meta else like.device)
    unreserved = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | unreserved)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape).detach()


def plan_for_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Plan:
    """`fxembed.plan`, for an example that may have keyword arguments."""

    def add_kwargs(module: nn.Module, args: Any, given: Any) -> Any:
        return args, kwargs

    with model.register_forward_pre_hook(add_kwargs, with_kwargs=True) if kwargs else nullcontext():
        return planner.plan(model, example=args, **options)


def _plan(model: nn.Module, args: Any, kwargs: Any, **options: Any) -> tuple[Plan, str | None]:
    """The ranks may well be larger than this machine, so tables that do not fit here are no error."""
    try:
        return plan_for_call(model, args, kwargs, **options), None
    except ShortOfMemoryError as error:
        caveat = (
            f"Ranks like this machine would have too little memory, so the plan gives each "
            f"{in_bytes(error.enough)}. To choose, pass plan=fxembed.plan(model, ..., memory=...)"
        )
        return plan_for_call(model, args, kwargs, **options, memory=error.enough), caveat


def _shard(
    model: nn.Module, plan: Plan, kernel: str, pruned: dict[str, tuple[Store, TableStatus]]
) -> dict[int, Tensor]:
    """A `TableWeight` with no values for each table that is sharded or pruned, by the id of its weight."""
    group: Any = SimpleNamespace(rank=0, size=plan.world_size)
    sharded: dict[int, Tensor] = {}
    for number, (path, placement) in enumerate(plan.placements.items()):
        module: Any = model.get_submodule(path)
        if (weight := own_weight(module)) is None:
            continue
        record = register(weight, path or type(module).__name__)
        record.sharding, record.plan = placement.kind, plan
        rows = None
        if path in pruned:
            rows, record.pruning = pruned[path][0].pruned, pruned[path][1].pruning
        if placement.kind != "replicated" or rows:
            numbers = range(len(plan.placements))
            table = Store(record.name, placement, group, number, kernel, plan.exchange_dtype, numbers, rows)
            local = weight.new_empty(0, weight.shape[1])
            sharded[id(weight)] = nn.Parameter(TableWeight(local, table), weight.requires_grad)
    return sharded


def _record_calls(model: nn.Module, logs: list[CompileLog], kernel: str, device: torch.device) -> None:
    """What each batched call would note of its tables, if it ran."""
    weights = {name.removesuffix(".weight"): p for name, p in model.named_parameters()}
    weights |= {record.name: p for p in model.parameters() if (record := record_of(p))}
    last: list[Snapshot] = [next(reversed(h.stages.values())) for j in logs for h in j.histories]
    for op in (op for snapshot in last for op in flow.operations(snapshot)):
        call: Any = getattr(op.module, "call", op.module)
        for name in call.names if op.is_lookup and call else ():
            weight = weights.get(name, weights.get(name.removesuffix(".weight")))
            if weight is not None:
                backend, why = kernels.choose(kernel, device, weight.dtype)
                record = register(weight, name)
                record.call, record.kernel, record.kernel_reason = id(call), backend.name, why
