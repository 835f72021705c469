"""Copying batches to a device, and on a GPU doing so beside the work of the batch before."""

import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import is_plain, memory_of, tree_map
from ..utils.devices import runtime_of
from ..utils.traverse import tensors_in


class Copier:
    def __init__(self, device: torch.device | str | None) -> None:
        self._device = None if device is None else torch.device(device)
        self._runtime: Any = self._device and runtime_of(self._device)
        self.stream: Any = self._runtime and self._runtime.Stream(self._device)

    def aside(self) -> AbstractContextManager[Any]:
        """Within it, work goes to the side stream."""
        return nullcontext() if self.stream is None else self._runtime.stream(self.stream)

    def copy(self, batch: Any) -> tuple[Any, list[Tensor]]:
        """The batch on the device, and the tensors in it that are copies, which the loader cannot reach."""
        if self._device is None:
            return batch, []
        given, grad = [tensor for _, tensor in tensors_in(batch)], torch.is_grad_enabled()
        if self.stream is not None and (made_there := self._on_device(given)):
            self.stream.wait_stream(self._runtime.current_stream(self._device))
            for tensor in made_there:
                tensor.record_stream(self.stream)
        # A tensor made in inference mode has no version counter, which shows whether the loop writes to it.
        with self.aside(), torch.inference_mode(False), torch.set_grad_enabled(grad):
            batch = self._copy(batch)
        known = set(map(id, given))
        return batch, [tensor for _, tensor in tensors_in(batch) if id(tensor) not in known]

    def _copy(self, batch: Any) -> Any:
        return tree_map(self._copy_part, batch, is_leaf=lambda part: hasattr(part, "to"))

    def _copy_part(self, part: Any) -> Any:
        if hasattr(part, "to"):
            return part.to(self._device, non_blocking=self.stream is not None)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            fields = (field.name for field in dataclasses.fields(part) if field.init)
            return dataclasses.replace(part, **{name: self._copy(getattr(part, name)) for name in fields})
        return part

    def mark(self) -> Any:
        """An event that completes with what has been put aside so far."""
        return self.stream and self.stream.record_event()

    def wait(self, event: Any) -> None:
        """Until the side stream has read a batch, whose memory the loader may then use again."""
        if event is not None:
            event.synchronize()

    def take(self, event: Any, made: Iterable[Any]) -> None:
        """Let the current stream use what was made aside, and keep its memory from reuse until it has."""
        if event is not None:
            (current := self._runtime.current_stream(self._device)).wait_event(event)
            for tensor in self._on_device(made):
                tensor.record_stream(current)

    def _on_device(self, values: Iterable[Any]) -> list[Tensor]:
        assert self._device is not None
        plain = (value for value in values if isinstance(value, Tensor) and is_plain(value))
        return [part for t in plain if t.device.type == self._device.type for part in memory_of(t)]
