"""Putting a model's tables where a plan says, and bringing them back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import torch_internals
from ..optim.hooks import install_store_hooks
from ..planner import Plan
from ..sharding import weight_functions
from ..sharding.ddp import watch_for_ddp
from ..sharding.group import ShardGroup
from ..sharding.store import shard_stores
from ..stores.dcp import adapt_dcp
from ..stores.pruned.install import pruned_store
from ..stores.pruned.options import Prune
from ..tables.discovery import TableSpec, find_tables
from ..tables.init import Init, on_meta
from ..tables.placement import Placement
from ..tables.store import PLAIN, Store
from ..tables.table import Table, set_table, store_of, unregister
from ..tables.weight import TableWeight, gather, is_wrapped, wrap_like, wrapped_weights
from ..torch_internals import own_weight
from ..torch_internals.parallel import is_fsdps, names_to_ignore
from ..utils.devices import runtime_of
from ..utils.methods import InstanceMethod
from .agreement import agree
from .contents import fit_optimizers, refill, require_no_step_in_backward
from .meta_init import MetaInitializer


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
    """Shard, prune and initialise. All ranks start from rank 0's values, or none changes a table."""
    seed = int(torch.randint(2**31, (), device="cpu")) if on_meta(model) else 0
    plan, seed = (None, seed) if group is None else agree(model, group, plan, prune, seed)
    gather_tables(model)  # from where an earlier `transform` put them
    if group is None and not prune and not on_meta(model):
        return
    device = _device(model, group) if device is None else torch.device(device)
    found = find_tables(model, prune)
    modules = {path: spec.modules[path] for path, spec in found.items()}
    specs = {
        path: found[path] for path, m in modules.items() if own_weight(m) is not None and not is_fsdps(m)
    }
    stores = _make_stores(model, specs, group, plan, prune, init)

    blank = [p for p in model.parameters() if p.is_meta]
    initializer, values, error = MetaInitializer(model, init, seed, device), {}, None
    try:
        for path, store in stores.items():
            require_no_step_in_backward(specs[path].weight, store)
        for path, spec in specs.items():
            if spec.weight.is_meta:
                store = stores.get(path) or Store(path, Placement("replicated", spec.shape))
                if (rows := store.first_rows(spec.weight, device)) is None:
                    rows = initializer.table(path, spec.modules[path], store.block)
                values[path] = rows
        if on_meta(model):
            initializer.fill_dense()
    except Exception as caught:
        if group is None:
            raise
        error = caught
    if group is not None:
        group.raise_together(error)

    for path, spec in specs.items():
        weight, local = spec.weight, values.pop(path, None)
        table = Table(path or type(model).__name__, stores.get(path, PLAIN), kernel, plan)
        table.status.sharding = plan.placements[path].kind if plan else None
        set_table(weight, table)
        is_each_ranks_own = path not in stores and f"{path}.weight".lstrip(".") in names_to_ignore(model)
        if local is None and group is not None and not is_each_ranks_own:
            group.broadcast(weight.detach(), 0)
        if path in stores:
            _wrap(spec, table, table.store.first_rows(weight, weight.device) if local is None else local)
        elif local is not None:
            refill(weight, local)
    if blank:
        fit_optimizers(blank)


def gather_tables(model: nn.Module) -> nn.Module:
    """Give every rank all the rows of each table again, in plain modules. All must call it."""
    stores = {m: store_of(own_weight(m)) for m in model.modules() if is_wrapped(own_weight(m))}
    for weight in wrapped_weights(model):
        if weight.store.maps_ids and weight.table.status.is_multiplied:
            warnings.warn(
                f"fxembed: the model multiplies by the weight of table {weight.table.name!r}, which from now "
                "on has only the rows that pruning has left, so those products are no longer by id. Rank "
                "with `fxembed.topk`, or load `fxembed.full_state_dict(model)` into a new model instead.",
                stacklevel=3,
            )
    for weight in wrapped_weights(model):
        whole = gather(weight)
        weight.store.detach()
        while weight.table.hooks:
            weight.table.hooks.pop().remove()
        refill(weight, whole)
        unregister(weight)
    plain: dict[nn.Module, nn.Module] = {}
    for table, store in stores.items():
        vars(table).pop(torch_internals.CONVERSION, None)
        plain[table] = store.plain_module(table)
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and plain.get(module, module) is not module:
            model.set_submodule(path, plain[module])
    return plain.get(model, model)


def _make_stores(
    model: nn.Module,
    specs: Mapping[str, TableSpec],
    group: ShardGroup | None,
    plan: Plan | None,
    prune: Mapping[str, Prune],
    init: Init | None,
) -> dict[str, Store]:
    """For the tables that are not to stay plain."""
    stores, rank = dict[str, Store](), group.rank if group else 0
    for path, spec in specs.items():
        name = path or type(model).__name__
        placement = plan.placements[path] if plan else Placement("replicated", spec.shape)
        if path in prune:
            stores[path] = pruned_store(spec, name, placement, rank, prune[path], init)
        elif placement.kind != "replicated":
            stores[path] = Store(name, placement, rank)
    return shard_stores(stores, group, plan.exchange_dtype) if group and plan else stores


def _wrap(spec: TableSpec, table: Table, local: Any) -> None:
    weight_functions.install()
    refill(spec.weight, TableWeight(local, table))
    first, *tied = dict.fromkeys([*spec.modules.values(), *spec.layers])
    table.store.attach(first)
    table.hooks += [module.register_load_state_dict_pre_hook(_load_tied) for module in tied]
    for module in (first, *tied):
        vars(module)[torch_internals.CONVERSION] = InstanceMethod(_convert, module)
    watch_for_ddp()
    install_store_hooks()
    adapt_dcp()


def _load_tied(module: Any, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any) -> None:
    """A pruned table's rows come with its mapping, under the name of its first module."""
    if is_wrapped(weight := module.weight):
        options["assign_to_params_buffers"] = False
        if weight.store.maps_ids and f"{prefix}weight" in state:
            state[f"{prefix}weight"] = weight.detach()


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
        if (local := function(weight.local)) is not weight.local:
            gradient = None if weight.grad is None else wrap_like(weight.grad, function(weight.grad.local))
            refill(weight, wrap_like(weight, local))
            weight.grad = gradient
            weight.store.note_new_memory()
    return module
