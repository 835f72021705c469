"""What if: capturing a stand-in for the model, whose passes see the tables sharded, in one process.

The graphs run as they were captured, on whole tables. Those that have no values here are pages of zeros,
which take no memory until they are written to.
"""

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
from ..compiler.capture import capture, captured_methods, method_names
from ..compiler.dry_run import captured_afresh, preserve_state
from ..compiler.history import CompileLog, Snapshot
from ..compiler.saved_state import contents
from ..planner import Plan, hardware
from ..planner.planning import ShortOfMemoryError
from ..sharding.store import shard_stores
from ..tables.modules import table_modules
from ..tables.store import Store, StoreState
from ..tables.table import Table, register, set_table, store_of, table_of
from ..tables.weight import is_wrapped
from ..torch_internals import own_weight, tree_map_only
from ..utils.format import in_bytes
from . import flow
from .call import ModelCall
from .facts import options_of, report_on
from .report import Report


def simulate(call: ModelCall, world_size: int | None, plan: Plan | None) -> Report:
    """The report on a stand-in, whose tables are made to say what the ranks would do."""
    model, method, args, kwargs = call
    if method is None:
        call.prepare("explain")
    if not (args or kwargs):
        raise ValueError("To show other ranks, explain needs one rank's batch. `fxembed.plan` needs none.")
    if plan is not None and not isinstance(plan, Plan):
        raise TypeError(f"plan= takes what `fxembed.plan` returns, but got {type(plan).__name__}.")
    if plan is not None and world_size not in (None, plan.world_size):
        raise ValueError(f"The plan is for {plan.world_size} ranks, but world_size={world_size!r}.")
    options, device = replace(options_of(model), strict=False), hardware.device_of(model)
    methods, caveat = [method] if method else method_names(model), None
    with preserve_state(model, args, kwargs):  # the stand-in shares its tables, and may share more
        with captured_afresh(model, None):
            stand_in = _copy(model)
        if plan is not None:
            plan.check(stand_in)
        elif world_size is not None:
            example = (None, {}) if method else (args, kwargs)  # the planner would call forward with it
            plan, caveat = _plan(stand_in, *example, world_size=world_size, device=device)
        if plan is not None:
            _shard(stand_in, plan)
        logs = [each.log for each in captured_methods(capture(stand_in, methods, options))]
        for log in logs:
            log.is_simulated = True
        args, kwargs = tree_map_only(Tensor, lambda t: _zeros(t) if t.is_meta else t, (args, kwargs))
        ModelCall(stand_in, method, args, kwargs).run()
    _record_calls(stand_in, logs, options.kernel, device)
    return report_on(stand_in, what_if=True, plan=plan, caveat=caveat)


def _copy(model: nn.Module) -> nn.Module:
    tables = {id(own_weight(module)) for _, module in table_modules(model)}
    memo: dict[int, Any] = {}
    for value in contents(model):
        if isinstance(value, Optimizer) or not _can_be_copied(value):
            memo[id(value)] = value
        elif isinstance(value, Tensor) and (value.is_meta or id(value) in tables or not value.is_leaf):
            data = _zeros(value) if value.is_meta or is_wrapped(value) else value.detach()
            is_parameter = isinstance(value, nn.Parameter)
            memo[id(value)] = nn.Parameter(data, value.requires_grad) if is_parameter else data
            if (store := store_of(value)).maps_ids:  # under any plan, it keeps the rows that it has
                store.require_whole("explaining it for other ranks")
                set_table(memo[id(value)], Table(store.name, store))
    memo |= {id(module): None for module in model.modules() if isinstance(module, StoreState)}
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


def _shard(model: nn.Module, plan: Plan) -> None:
    """Give the tables stores that hold no values. The weights stay plain, so only the passes notice."""
    group: Any = SimpleNamespace(rank=0, size=plan.world_size, tables_numbered=0)
    tables, shards = {}, {}
    for path, placement in plan.placements.items():
        if (weight := own_weight(module := model.get_submodule(path))) is not None:
            tables[path] = table = register(weight, path or type(module).__name__)
            table.plan, table.status.sharding = plan, placement.kind
            if table.store.maps_ids or placement.kind != "replicated":
                shards[path] = table.store if table.store.maps_ids else Store(table.name, placement)
    for path, store in shard_stores(shards, group, plan.exchange_dtype).items():
        tables[path].store = store


def _record_calls(model: nn.Module, logs: list[CompileLog], kernel: str, device: torch.device) -> None:
    """What each batched call would note of its tables, if it ran."""
    weights = {name.removesuffix(".weight"): p for name, p in model.named_parameters()}
    weights |= {table.name: p for p in model.parameters() if (table := table_of(p))}
    last: list[Snapshot] = [next(reversed(h.stages.values())) for log in logs for h in log.histories]
    for op in (op for snapshot in last for op in flow.operations(snapshot)):
        call: Any = getattr(op.module, "call", op.module)
        for name in call.names if op.is_lookup and call else ():
            weight = weights.get(name, weights.get(name.removesuffix(".weight")))
            if weight is not None:
                register(weight, name).status.note_call(call, kernels.choose(kernel, device, weight.dtype))
