"""Noticing that nothing averages a replicated table.

Before a few of an optimizer's first steps, each rank leaves a checksum in the process group's key-value store
and looks at those that its neighbours have left. No rank waits for another, so one may also train alone.
"""

import functools
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..optim.rules import parameters_of
from ..tables.modules import table_modules
from ..tables.table import Table, dry_run, table_of
from ..torch_internals import is_plain, own_weight
from .group import ShardGroup

_CHECKED_STEPS = (2, 3, 4, 10, 100)


@dataclass
class _Replica:
    group: ShardGroup
    key: str  # the same on every rank
    # By the optimizer's class, since one that is within another may have the table on one rank alone.
    checksums: dict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))


_replicas: weakref.WeakKeyDictionary[Table, _Replica] = weakref.WeakKeyDictionary()
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_models: Counter[tuple[int, ...]] = Counter()  # by the ranks that share them


def watch_replicas(model: nn.Module, group: ShardGroup) -> None:
    """Every rank must call it."""
    _watch_steps()
    _models[members := tuple(group.members)] += 1
    for _, module in table_modules(model):
        weight = own_weight(module)
        # With `max_norm`, each rank rescales the rows that it looks up, also under DDP.
        if (
            weight is not None
            and is_plain(weight)
            and module.max_norm is None
            and (table := table_of(weight))
        ):
            _replicas[table] = _Replica(group, f"fxembed/{_models[members]}/{table.name}")


def expect_drift(parameters: Iterable[Tensor]) -> None:
    for table in filter(None, map(table_of, parameters)):
        _replicas.pop(table, None)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or dry_run.get():
        return
    _steps[optimizer] = step = _steps.get(optimizer, 0) + 1
    if step not in _CHECKED_STEPS:
        return
    drifted = {}
    for p in parameters_of(optimizer):
        if p.requires_grad and (table := table_of(p)) and (replica := _replicas.get(table)):
            with suppress(RuntimeError):  # the group is gone, or the rank that kept its store
                if _differs(replica, type(optimizer).__name__, _checksum(p)):
                    drifted[table.name] = p
    if drifted:
        expect_drift(drifted.values())
        warnings.warn(
            f"fxembed: the replicated tables {list(drifted)} differ between the ranks, so nothing is "
            "averaging their gradients. Wrap the whole model in DistributedDataParallel and call that "
            "wrapper. If each rank is to have a model of its own, pass "
            "`plan=fxembed.plan(model, world_size=1)` to `transform`.",
            stacklevel=3,
        )


def _differs(replica: _Replica, kind: str, checksum: bytes) -> bool:
    """Now, or at an earlier step that a neighbour has reached since."""
    group, own = replica.group, replica.checksums[kind]
    store, prefix = group.control.get_group_store(), f"{replica.key}/{kind}"
    store.set(f"{prefix}/{len(own)}/{group.rank}", checksum)
    own.append(checksum)
    return any(
        store.check([key := f"{prefix}/{at}/{rank}"]) and store.get(key) != own[at]
        for rank in {(group.rank + 1) % group.size, (group.rank - 1) % group.size}
        for at in range(len(own))[-2:]
    )


def _checksum(weight: Tensor) -> bytes:
    """Of its bits, since a sum of floats would depend on the number of threads."""
    bits = weight.detach().reshape(-1).view(torch.int16)
    return str(int(sum(part.sum() for part in bits.split(1 << 20)))).encode()
