"""Keeping `DistributedDataParallel` away from the tables that have stores."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals
from ..tables.store import Store, store_buffers
from ..tables.table import store_of
from ..tables.weight import is_wrapped

_wrappers: weakref.WeakKeyDictionary[nn.Module, set[Store]] = weakref.WeakKeyDictionary()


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


def _refuse_training(wrapper: nn.Module, args: Any) -> None:
    if wrapper.training and torch.is_grad_enabled():
        raise RuntimeError(
            "The model's tables have been restored or placed anew since DistributedDataParallel wrapped it. "
            "To train on, wrap it again."
        )


def _on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or module is None:
        return
    found = {n: store_of(p) for n, p in module.named_parameters(remove_duplicate=False) if is_wrapped(p)}
    members = dist.get_process_group_ranks(parent.process_group)
    for store in found.values():
        its_members = store.group.members if store.group else [0]
        if members != its_members and len(members) + len(its_members) > 2:
            raise ValueError(
                f"Table {store.name!r} was transformed for ranks {its_members}, but "
                f"DistributedDataParallel spans {members}. Call `transform` after `init_process_group`, and "
                "give both the same `process_group`."
            )
    if found:
        _wrappers[parent] = set(found.values())
        if shared := [
            store for store in dict.fromkeys(found.values()) if store.group and store.group.size > 1
        ]:
            shared[0].group.histories.copy_first_ranks_writes([store.number for store in shared])  # type: ignore[attr-defined]
        torch_internals.keep_from_reducer(parent, {*found, *store_buffers(module)})
