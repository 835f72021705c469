"""Keeping `DistributedDataParallel` away from the tables that have stores."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..tables.modules import table_modules
from ..tables.store import Store, store_buffers
from ..tables.table import store_of
from ..tables.weight import is_wrapped
from ..torch_internals.parallel import keep_from_delay, keep_from_reducer, names_to_ignore
from .replicas import expect_drift

_wrappers: weakref.WeakKeyDictionary[nn.Module, set[Store]] = weakref.WeakKeyDictionary()
under_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the tables that a wrapper has been given


@functools.cache
def watch_for_ddp() -> None:
    """DDP reads a list of parameters to ignore only from the very module it wraps, which trainers choose."""
    register_module_module_registration_hook(_on_submodule)


def retire_wrappers(store: Store) -> None:
    """The table is to be whole again, so a wrapper that ignores it would let its copies drift apart."""
    for wrapper, stores in list(_wrappers.items()):
        if store in stores and store.group.size > 1:
            del _wrappers[wrapper]
            wrapper.register_forward_pre_hook(_refuse_training)


def stores_of(parameters: Iterable[Tensor], trained: bool = False) -> list[Store]:
    return [store_of(p) for p in parameters if is_wrapped(p) and (p.requires_grad or not trained)]


def refuse(stores: list[Store], why: str, remedy: str) -> None:
    """If there are any."""
    if stores:
        store = stores[0]
        plan = f"pass `plan=fxembed.plan(model, sharding={{{store.name!r}: 'replicated'}})` to `transform`"
        others = f" The same goes for {[other.name for other in stores[1:]]}." if stores[1:] else ""
        raise ValueError(
            f"Table {store.name!r} is {store.kind}, so {why}. {remedy}, or "
            f"{plan if store.kind.startswith('sharded') else f'do not make the table {store.kind}'}.{others}"
        )


def require_same_ranks(stores: Iterable[Store], process_group: Any) -> None:
    for store in stores:
        members = dist.get_process_group_ranks(process_group)
        its_members = store.group.members if store.group else [0]
        if members != its_members and len(members) + len(its_members) > 2:
            raise ValueError(
                f"Table {store.name!r} was transformed for ranks {its_members}, but "
                f"DistributedDataParallel spans {members}. Call `transform` after `init_process_group`, and "
                "give both the same `process_group`."
            )


def send_gradients_as(dtype: torch.dtype | None, model: nn.Module) -> None:
    for store in stores_of(model.parameters()):
        store.gradient_dtype = dtype


def _refuse_training(wrapper: nn.Module, args: Any) -> None:
    if wrapper.training and torch.is_grad_enabled():
        raise RuntimeError(
            "The model's tables have been restored or placed anew since DistributedDataParallel wrapped it. "
            "To train on, wrap it again."
        )


def _leave_to_each_rank(module: nn.Module) -> None:
    names = names_to_ignore(module)
    ignored = [p for name, p in module.named_parameters(remove_duplicate=False) if name in names]
    refuse(
        [store for store in stores_of(ignored, trained=True) if store.group and store.group.size > 1],
        "the ranks cannot each train their own, as `_ddp_params_and_buffers_to_ignore` asks",
        "Take it off that list",
    )
    expect_drift(ignored)


def _on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or module is None:
        return
    found = {n: store_of(p) for n, p in module.named_parameters(remove_duplicate=False) if is_wrapped(p)}
    require_same_ranks(found.values(), parent.process_group)
    _leave_to_each_rank(module)
    send_gradients_as(None, module)  # an earlier wrapper may have had a hook
    keep_from_delay(parent, is_wrapped)  # their gradients are averaged by the end of backward anyway
    under_ddp.update(table for _, table in table_modules(module))
    if found:
        _wrappers[parent] = set(found.values())
        if shared := [
            store for store in dict.fromkeys(found.values()) if store.group and store.group.size > 1
        ]:
            shared[0].group.histories.copy_first_ranks_writes([store.number for store in shared])  # type: ignore[attr-defined]
        keep_from_reducer(parent, {*found, *store_buffers(module)})
