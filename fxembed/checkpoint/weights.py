"""A model's state under the names that it has without `torch.compile` and DDP around it, or its parts."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..stores.refilling import shard_of
from ..tables.memory import HostRows
from ..tables.store import store_buffers
from ..tables.weight import is_wrapped, local_of, read, stored_shape
from ..torch_internals.loading import module_facts, set_module_facts
from ..torch_internals.parallel import is_dtensor
from .group import CheckpointGroup


def full_state_dict(model: nn.Module, *, rank: int | None = None) -> dict[str, Any]:
    """A copy of the whole model's state on the CPU, which the untransformed model loads strictly.

    With sharded tables or parameters every rank must call it. A pruned table comes at its full size.
    A dynamic one comes with its mapping, for a model in which it is dynamic too.

    rank: the one rank, among those that share the model, to get it. The others get an empty dict.
    """
    if rank is not None and rank not in range((group := CheckpointGroup(model)).size):
        raise ValueError(f"rank={rank!r} is not one of the {group.size} that share the model.")
    device = torch.device("cpu" if rank is None or rank == group.rank else "meta")
    state, full = model.state_dict(), OrderedDict()
    skipped = store_buffers(model)
    for key, value in state.items():
        if is_wrapped(value) and value.store.takes_any_id:
            state[key], mapping = shard_of(value).gather_state(value, device)
            state.update(
                (k, tensor)
                for k, tensor in zip(mapping.keys(key.removesuffix("weight")), mapping)
                if k in state
            )
            value = state[key]
        if key not in skipped:
            value = value.full_tensor() if is_dtensor(value) else value
            full[original_name(model, key)] = read(value, device) if isinstance(value, Tensor) else value
    set_module_facts(full, facts_of(model, state))
    return full if device.type == "cpu" else {}


def facts_of(model: nn.Module, state: Any) -> dict[str, dict[str, Any]]:
    """Each module's version. A wrapper's gives way to that of the module inside."""
    return {original_name(model, path): facts for path, facts in module_facts(state).items()}


def original_name(model: nn.Module, key: str) -> str:
    kept, owner = [], model
    for part in key.split("."):
        if part != torch_internals.wrapped_as(owner):
            kept.append(part)
        owner = torch_internals.child(owner, part)
    return ".".join(kept)


def wrapped_name(model: nn.Module, name: str) -> str:
    """The inverse of `original_name`, also for an entry that the model no longer has."""
    parts, owner = [], model
    for part in name.split("."):
        while inside := torch_internals.wrapped_as(owner):
            parts.append(inside)
            owner = torch_internals.child(owner, inside)
        parts.append(part)
        owner = torch_internals.child(owner, part)
    return ".".join(parts)


def is_chunked(name: str, value: Any) -> bool:
    """Whether it is stored as a tensor, and read in place. Anything else is pickled from rank 0."""
    if not isinstance(value, Tensor) or torch_internals.is_extra_state(name):
        return False
    if not (
        torch_internals.is_plain(local := local_of(value)) or has_parts(local) or isinstance(local, HostRows)
    ):
        raise TypeError(f"{name!r} is a {type(local).__name__}, which a checkpoint cannot hold.")
    if local.is_meta:
        raise ValueError(
            f"{name!r} is on the meta device. Call `fxembed.transform` first, to give it memory."
        )
    return value.layout == torch.strided and not value.is_quantized


def has_parts(value: Any) -> bool:
    """Whether it follows DCP's protocol for a tensor that is spread over ranks."""
    return hasattr(value, "__create_chunk_list__")


def outline(tensor: Tensor) -> str:
    """What two tensors must have in common for one to stand in for the other."""
    return f"a {list(stored_shape(tensor))} {tensor.dtype} tensor"
