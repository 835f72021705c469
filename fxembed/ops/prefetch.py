"""Running a graph's input stage on a batch before the model is called with it.

Nothing of the model is entered early. A `PrefetchPlan` notes where the stage's inputs were in one batch,
and looks in the same places in the next. That is a guess, so its results are used only if the same graph then
runs on equal inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..kernels.validation import lane
from ..tables.weight import is_wrapped
from ..utils.traverse import KeyPath, follow, tensors_in

_SMALL = 1 << 16  # values


class Observed:
    """A value as it was at one time. A version counter would miss a write through NumPy or `.data`."""

    def __init__(self, value: Any, from_batch: bool) -> None:
        self.value, self._copy, self._version, self._is_blind = value, None, None, False
        if isinstance(value, Tensor) and not (is_wrapped(value) or value.requires_grad):
            is_plain = value.is_cpu and type(value) is Tensor and value.layout == torch.strided
            if is_plain and (from_batch or value.numel() <= _SMALL):
                self._copy = value.clone(memory_format=torch.contiguous_format)
            elif not value.is_inference():
                self._version = torch_internals.version(value)
            elif from_batch:  # nothing would show a write to it
                self._is_blind = True

    def equals(self, other: Any) -> bool:
        value = self.value
        if not isinstance(value, Tensor):
            return type(other) is type(value) and other == value
        if self._copy is None:
            unwritten = self._version is None or self._version == torch_internals.version(value)
            return other is value and unwritten and not self._is_blind
        alike = other is value or (
            other.is_cpu and other.stride() == value.stride() and self._has_values(other)
        )
        return alike and self._has_values(value)

    def _has_values(self, tensor: Tensor) -> bool:
        copy = self._copy
        assert copy is not None
        if tensor.dtype != copy.dtype or tensor.requires_grad:
            return False
        if copy.is_floating_point():  # by their bits, since a NaN equals nothing
            bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[copy.itemsize]
            return torch.equal(tensor.view(bits), copy.view(bits))
        return torch.equal(tensor, copy)


@dataclasses.dataclass
class Prefetched:
    plan: PrefetchPlan
    inputs: list[Observed]
    outputs: Sequence[Any]

    def fits(self, stage: Callable[..., Any], inputs: Sequence[Any]) -> bool:
        return stage is self.plan.stage and all(map(Observed.equals, self.inputs, inputs))


class PrefetchPlan:
    """`batches`: tuples of arguments in which to look for the inputs. The rest are taken as constant."""

    def __init__(self, stage: Any, inputs: Sequence[Any], *batches: Sequence[Any]) -> None:
        places: dict[int, KeyPath] = {}
        for batch in batches:
            for path, tensor in tensors_in(batch):
                places.setdefault(id(tensor), path)
        self.stage = stage
        self._sources = [places.get(id(value)) or Observed(value, False) for value in inputs]
        self._grad = torch.is_grad_enabled()
        kinds = {value.device.type for value in inputs if isinstance(value, Tensor)} - {"meta"} | {"cpu"}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)
        ]

    def has_the_constants(self, inputs: Sequence[Any]) -> bool:
        return all(
            source.equals(value)
            for source, value in zip(self._sources, inputs)
            if isinstance(source, Observed)
        )

    def prefetch(self, batch: Sequence[Any]) -> Prefetched | None:
        """None if it fails. Should the batch be at fault, its own forward pass will raise."""
        token = lane.set("prefetch")
        try:
            inputs = [Observed(follow(batch, s), True) if isinstance(s, tuple) else s for s in self._sources]
            with ExitStack() as modes, torch_internals.profiled("fxembed::input_stage"):
                modes.enter_context(torch.set_grad_enabled(self._grad))
                for kind, dtype in self._autocast:
                    modes.enter_context(torch.autocast(kind, dtype))
                return Prefetched(self, inputs, self.stage.graph(*(seen.value for seen in inputs)))
        except Exception:
            return None
        finally:
            lane.reset(token)
