"""Putting a model's tables where a plan says, and bringing them back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..optim.hooks import install_store_hooks
from ..planner import Plan
from ..sharding import weight_functions
from ..sharding.ddp import watch_for_ddp
from ..sharding.group import ShardGroup, together
from ..sharding.store import shard_stores
from ..stores.dcp import adapt_dcp
from ..tables.discovery import TableSpec, find_tables
from ..tables.init import Init, on_meta
from ..tables.placement import Placement
from ..tables.store import PLAIN, Store
from ..tables.table import Table, set_table, store_of, unregister
from ..tables.weight import TableWeight, is_wrapped, wrap_like, wrapped_weights
from ..torch_internals import own_weight
from ..torch_internals.parallel import is_fsdps, names_to_ignore
from ..utils.devices import runtime_of
from ..utils.methods import InstanceMethod
from .agreement import agree
from .contents import fit_optimizers, gather_state, gather_to_restore, require_no_step_in_backward, swap_data
from .meta_init import MetaInitializer
from .stores import StoreOptions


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
    options: StoreOptions,
    kernel: str,
    init: Init | None,
    device: torch.device | str | None,
) -> None:
    """Give tables their stores, and initialise.

    All ranks start from rank 0's values, or none changes a table.
    """
    seed = int(torch.randint(2**31, (), device="cpu")) if on_meta(model) else 0
    if group is not None:
        plan, seed, options = agree(model, group, plan, options, seed)
    options, plan = options.with_plan(plan), plan if group else None
    gather_tables(model)  # from where an earlier `transform` put them
    if group is None and not options.paths and not on_meta(model):
        return
    device = _device(model, group) if device is None else torch.device(device)
    found = find_tables(model, options.prune)
    modules = {path: spec.modules[path] for path, spec in found.items()}
    specs = {
        path: found[path] for path, m in modules.items() if own_weight(m) is not None and not is_fsdps(m)
    }

    blank = [p for p in model.parameters() if p.is_meta]
    initializer, values = MetaInitializer(model, init, seed, device), dict[str, Any]()
    with together(group):
        stores = options.make(model, specs, plan, group.rank if group else 0, init)
        for path, store in stores.items():
            require_no_step_in_backward(specs[path].weight, store)
        for path, spec in specs.items():
            if spec.weight.is_meta:
                store = stores.get(path) or Store(path, Placement("replicated", spec.shape))
                if (rows := store.first_rows(spec.weight, device)) is None:
                    rows = initializer.table(path, spec.modules[path], store)
                values[path] = rows
        if on_meta(model):
            initializer.fill_dense()
    if group is not None and plan is not None:
        own = {f"{path}.weight".lstrip(".") for path in specs.keys() - stores} & names_to_ignore(model)
        for path, spec in specs.items():
            if path not in values and f"{path}.weight".lstrip(".") not in own:
                group.broadcast(spec.weight.detach(), 0)
    with together(group):
        for path in options.offload.keys() - values:  # a disk may be full
            values[path] = stores[path].first_rows(specs[path].weight, specs[path].weight.device)
    if group is not None and plan is not None:
        stores = shard_stores(stores, group, plan.exchange_dtype)

    for path, spec in specs.items():
        weight, local = spec.weight, values.pop(path, None)
        table = Table(path or type(model).__name__, stores.get(path, PLAIN), kernel, plan)
        table.status.sharding = plan.placements[path].kind if plan else None
        set_table(weight, table)
        if path in stores:
            _wrap(spec, table, table.store.first_rows(weight, weight.device) if local is None else local)
        elif local is not None:
            swap_data(weight, local)
    if blank:
        fit_optimizers(blank)


def gather_tables(model: nn.Module) -> nn.Module:
    """Give every rank all the rows of each table again, in plain modules. All must call it."""
    stores = {m: store_of(own_weight(m)) for m in model.modules() if is_wrapped(own_weight(m))}
    weights = [(weight, weight.store, len(weight.local)) for weight in wrapped_weights(model)]
    for weight, *_ in weights:
        whole = gather_to_restore(weight)
        weight.store.detach()
        while weight.table.hooks:
            weight.table.hooks.pop().remove()
        swap_data(weight, whole)
        unregister(weight)
    gather_state(weights)
    plain: dict[nn.Module, nn.Module] = {}
    for table, store in stores.items():
        vars(table).pop(torch_internals.CONVERSION, None)
        plain[table] = store.plain_module(table)
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and plain.get(module, module) is not module:
            model.set_submodule(path, plain[module])
    return plain.get(model, model)


def _wrap(spec: TableSpec, table: Table, local: Any) -> None:
    weight_functions.install()
    swap_data(spec.weight, TableWeight(local, table))
    first, *tied = dict.fromkeys([*spec.modules.values(), *spec.layers])
    table.store.attach(first, tied)
    for module in (first, *tied):
        table.hooks.append(module.register_load_state_dict_pre_hook(_load if module is first else _load_tied))
        vars(module)[torch_internals.CONVERSION] = InstanceMethod(_convert, module)
    watch_for_ddp()
    install_store_hooks()
    adapt_dcp()


def _load(module: Any, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any) -> None:
    """With `assign=True`, a plain tensor would take the weight's place, perhaps on this rank alone."""
    if is_wrapped(module.weight):
        options["assign_to_params_buffers"] = False


def _load_tied(module: Any, state: dict[str, Any], prefix: str, *more: Any) -> None:
    """Rows that are mapped come with their mapping, under the name of the table's first module."""
    _load(module, state, prefix, *more)
    if store_of(module.weight).maps_ids and f"{prefix}weight" in state:
        state[f"{prefix}weight"] = module.weight.detach()


def _device(model: nn.Module, group: ShardGroup | None) -> torch.device:
    if (real := next((p for p in model.parameters() if not p.is_meta), None)) is not None:
        return real.device
    for kind in group.device_kinds if group else ():
        if (runtime := runtime_of(torch.device(kind))) and runtime.is_available():
            return torch.device(kind, runtime.current_device())
    return torch.device("cpu")


def _convert(module: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """What `module.to()` and the like do to a wrapped weight. torch's own way fails once it has been run."""
    as_usual = getattr(type(module), torch_internals.CONVERSION)
    if not is_wrapped(weight := module.weight):  # in a copy of the model
        return as_usual(module, function, recurse)
    (parameters := torch_internals.own_parameters(module))["weight"] = None
    try:
        as_usual(module, function, recurse)  # for a store's buffers, and a tied layer's bias
    finally:
        parameters["weight"] = weight
    with torch.no_grad():
        if (local := weight.store.memory.convert(weight.local, function)) is not weight.local:
            gradient = None if weight.grad is None else wrap_like(weight.grad, function(weight.grad.local))
            swap_data(weight, wrap_like(weight, local))
            weight.grad = gradient
            weight.store.note_new_memory()
    return module
