"""The processes that save or load a model together."""

import copy
import sys
import weakref
from contextlib import AbstractContextManager
from typing import Any, Self

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import torch_internals
from ..compiler.capture import captured_methods
from ..sharding.group import ShardGroup, together
from ..tables.table import tables_of
from ..torch_internals.parallel import is_dtensor


class CheckpointGroup:
    """The ranks that `transform` spanned, or else those of DDP or the `DTensor`s, or else this process."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected the model, an nn.Module, but got {type(model).__name__}.")
        spans = [t.store.group for t in tables_of(model)] + [m.group for m in captured_methods(model)]
        found = [group for group in spans if group is not None and group.size > 1] or [
            ShardGroup.of(module.process_group)
            for module in model.modules()
            if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1
        ]
        _reshard(model)
        found = found or [ShardGroup.of(group) for group in _groups_of_dtensors(model)]
        if len(groups := {tuple(group.members) for group in found}) > 1:
            raise ValueError(
                f"Parts of the model span different ranks, {sorted(groups)}. Pass each by itself."
            )
        self._group = found[0] if found else None
        self.rank: int = found[0].rank if found else 0
        self.size: int = found[0].size if found else 1

    def for_background(self) -> Self:
        """The same ranks, for a thread to talk with while training goes on. A collective call."""
        other = copy.copy(self)
        if self._group is not None:
            if self._group.control not in _side_groups:
                _side_groups[self._group.control] = _SideGroup(self._group)
            other._group = _side_groups[self._group.control]
        return other

    def together(self) -> AbstractContextManager[None]:
        return together(self._group)

    def from_first(self, value: Any) -> Any:
        """Rank 0's value."""
        return value if self._group is None else self._group.gather(None if self.rank else value)[0]

    def to_first(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value. Elsewhere, nothing."""
        if self._group is None:
            return [value]
        values: list[Any] = [] if self.rank else [None] * self.size
        dist.gather_object(value, values or None, self._group.members[0], self._group.control)
        return values

    def to_each(self, values: list[Any]) -> Any:
        """This rank's among rank 0's values."""
        if self._group is None:
            return values[0]
        own = [None]
        dist.scatter_object_list(own, values or None, self._group.members[0], self._group.control)
        return own[0]


class _SideGroup(ShardGroup):
    """It has only a `control` group, which is its own."""

    def __init__(self, main: ShardGroup) -> None:
        self.rank, self.size, self.members = main.rank, main.size, main.members
        is_subgroup = self.size < dist.get_world_size()
        if is_subgroup and len(set(counts := main.gather(torch_internals.groups_joined()))) > 1:
            raise ValueError(
                f"Ranks {self.members} are in {counts} process groups. Unless those numbers are equal, torch "
                "cannot make a further group among them alone, which saving in the background needs."
            )
        timeout = torch_internals.timeout_of(main.control)
        self._groups = [dist.new_group(self.members, timeout, "gloo", use_local_synchronization=is_subgroup)]
        weakref.finalize(main.control, self._groups.clear)


_side_groups: weakref.WeakKeyDictionary[Any, _SideGroup] = weakref.WeakKeyDictionary()


def _reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2's modules may still hold whole stand-ins."""
    kind: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in model.modules():
        if isinstance(module, kind):
            module.reshard()


def _groups_of_dtensors(model: nn.Module) -> list[Any]:
    """What is left over, a mesh of several dimensions on only some ranks, has no one group."""
    meshes = dict.fromkeys(p.device_mesh for p in model.parameters() if is_dtensor(p))  # type: ignore[attr-defined]
    if any(1 < mesh.size() == dist.get_world_size() for mesh in meshes):
        return [dist.group.WORLD]
    return [mesh.get_group() for mesh in meshes if mesh.ndim == 1 and mesh.size() > 1]
