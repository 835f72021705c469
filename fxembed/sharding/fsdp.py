"""Keeping FSDP2 away from the tables that have stores, and averaging the replicated ones that it lacks.

They are averaged at the end of each backward pass. What earlier passes added is the same on all ranks, so
taking the mean of the whole `.grad` is right under accumulation too.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..tables.gradient import ALL_REDUCED, RowGradient
from ..tables.modules import table_modules
from ..tables.weight import is_wrapped
from ..torch_internals.parallel import is_fsdps, listen_to_fsdp
from ..utils.traverse import tensors_in
from .ddp import refuse, stores_of, under_ddp
from .group import ShardGroup

_averagers: weakref.WeakKeyDictionary[nn.Module, "_Averager"] = weakref.WeakKeyDictionary()


@functools.cache
def watch_for_fsdp() -> None:
    listen_to_fsdp(is_wrapped, _on_sharding)


def average_beside_fsdp(model: nn.Module, group: ShardGroup) -> None:
    """From now on if a part of the model is FSDP's, and otherwise once one is."""
    _averagers[model] = averager = _Averager(model, group)
    if any(map(is_fsdps, model.modules())):
        averager.start(model)


def stop_averaging(model: nn.Module) -> None:
    for module in model.modules():
        if averager := _averagers.pop(module, None):
            averager.stop()


def _on_sharding(modules: Iterable[nn.Module], left: list[Tensor], dtype: torch.dtype | None) -> None:
    refuse(
        stores_of(weight for weight in left if dtype not in (None, weight.dtype)),
        f"`fully_shard` cannot convert it to {dtype}",
        "Give that `mp_policy` to the dense layers alone, or put the weight in `ignored_params`",
    )
    inside = {inner for module in modules for inner in module.modules()}
    for model, averager in list(_averagers.items()):
        if not inside.isdisjoint(model.modules()):
            averager.start(model)


class _Averager:
    def __init__(self, model: nn.Module, group: ShardGroup) -> None:
        self._model, self._group = weakref.ref(model), group
        self._handles: list[Any] = []
        self._queued_in = -1  # the backward pass

    def start(self, model: nn.Module) -> None:
        """The outputs are watched for a rank that looks up no table, and the tables for other methods."""
        self.stop()
        self._handles = [model.register_forward_hook(self._watch)]
        for weight in self._weights():
            self._handles.append(weight.register_post_accumulate_grad_hook(self._queue))

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _weights(self) -> dict[Tensor, bool]:
        """Those that nothing else averages, and whether each one's lookups are sparse."""
        model = self._model()
        return {
            p: module.sparse
            for _, module in (() if model is None else table_modules(model))
            if not is_fsdps(module) and module not in under_ddp
            for p in module.parameters()
            if p.requires_grad and not is_wrapped(p)
        }

    @torch_internals.outside_dynamo
    def _watch(self, model: nn.Module, args: Any, outputs: Any) -> None:
        for _, output in tensors_in(outputs):
            if output.grad_fn is not None:
                output.register_hook(self._queue)

    def _queue(self, _: Tensor) -> None:
        number = torch_internals.backward_number()
        if number != self._queued_in and torch_internals.backward_fills_every_grad():
            self._queued_in = number
            torch_internals.run_after_backward(self._average)

    @torch_internals.outside_dynamo
    @torch.no_grad()
    def _average(self) -> None:
        weights = self._weights()
        for kind in dict.fromkeys((weight.device, weight.dtype) for weight in weights):
            alike = [weight for weight in weights if (weight.device, weight.dtype) == kind]
            parts = [part for weight in alike for part in _as_sent(weight, weights[weight])]
            message = torch.cat([part.flatten() for part in parts]).div_(self._group.size)
            self._group.all_reduce(message)
            received = iter(message.split([part.numel() for part in parts]))
            for weight, mean, marks in zip(alike, received, received):
                if marks[0]:
                    weight.grad = mean.view_as(weight).clone()
                elif (rows := marks[1:].nonzero().T).numel():
                    values = mean.view_as(weight)[rows[0]]
                    weight.grad = torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False)


def _as_sent(weight: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
    """Its gradient as a dense one; and marks for whether it was dense, and for each row of a sparse one."""
    gradient, marks = weight.grad, weight.new_zeros(1 + sparse * len(weight))
    if gradient is None:
        return torch.zeros_like(weight), marks
    if isinstance(gradient, RowGradient):
        gradient = gradient.lazy.materialize(ALL_REDUCED)
    if sparse and gradient.is_sparse:
        marks[1 + torch_internals.sparse_parts(gradient)[0][0]] = 1
    else:
        marks[0] = 1
    return gradient.to_dense(), marks
