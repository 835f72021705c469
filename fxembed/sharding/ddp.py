"""Keeping `DistributedDataParallel` away from sharded and pruned tables."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals
from ..stores.pruned.pruner import Pruner
from ..tables.store import Store
from ..tables.weight import TableWeight

_wrappers: weakref.WeakKeyDictionary[nn.Module, set[Store]] = weakref.WeakKeyDictionary()


@functools.cache
def watch_for_ddp() -> None:
    """DDP reads a list of parameters to ignore only from the very module it wraps, which trainers choose."""
    register_module_module_registration_hook(_on_submodule)


def retire_wrappers(table: Store) -> None:
    """The table is to be whole again, so a wrapper that ignores it would let its copies drift apart."""
    for wrapper, tables in list(_wrappers.items()):
        if table in tables and table.group.size > 1:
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
    found = {n: p for n, p in module.named_parameters(remove_duplicate=False) if isinstance(p, TableWeight)}
    members = dist.get_process_group_ranks(parent.process_group)
    for table in (weight.table for weight in found.values()):
        if members != table.group.members and len(members) + table.group.size > 2:
            raise ValueError(
                f"Table {table.name!r} was transformed for ranks {table.group.members}, but "
                f"DistributedDataParallel spans {members}. Call `transform` after `init_process_group`, and "
                "give both the same `process_group`."
            )
    pruners = ((path, m) for path, m in module.named_modules(remove_duplicate=False) if isinstance(m, Pruner))
    buffers = {name for path, pruner in pruners for name, _ in pruner.named_buffers(path)}
    if found:
        _wrappers[parent] = {weight.table for weight in found.values()}
        torch_internals.keep_from_reducer(parent, {*found, *buffers})
