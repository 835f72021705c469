"""Copying batches to a device, and on CUDA doing so beside the work of the batch before."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..torch_internals import is_plain, tree_map
from ..utils.traverse import tensors_in


class Copier:
    def __init__(self, device: torch.device | str | None) -> None:
        self._device = None if device is None else torch.device(device)
        self.stream = (
            torch.cuda.Stream(self._device) if self._device and self._device.type == "cuda" else None
        )

    def aside(self) -> AbstractContextManager[Any]:
        """Within it, work goes to the side stream."""
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def follow(self, batch: Any) -> None:
        """If the loader made the batch on the device, have the side stream wait for that."""
        if self.stream is not None and any(tensor.is_cuda for _, tensor in tensors_in(batch)):
            self.stream.wait_stream(torch.cuda.current_stream(self._device))
            for _, tensor in tensors_in(batch):
                if tensor.is_cuda and is_plain(tensor):
                    tensor.record_stream(self.stream)

    def copy(self, batch: Any) -> Any:
        if self._device is None:
            return batch
        return tree_map(self._copy, batch, is_leaf=lambda part: hasattr(part, "to"))

    def _copy(self, part: Any) -> Any:
        if hasattr(part, "to"):
            return part.to(self._device, non_blocking=self.stream is not None)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            fields = (field.name for field in dataclasses.fields(part) if field.init)
            return dataclasses.replace(part, **{name: self.copy(getattr(part, name)) for name in fields})
        return part

    def mark(self) -> Any:
        """An event that completes with what has been put aside so far."""
        return self.stream and self.stream.record_event()

    def wait(self, event: Any) -> None:
        """Until the side stream has read a batch, whose memory the loader may then use again."""
        if event is not None:
            event.synchronize()

    def take(self, event: Any, made: Any) -> None:
        """Let the current stream use what was made aside, and keep its memory from reuse until it has."""
        if event is not None:
            current = torch.cuda.current_stream(self._device)
            current.wait_event(event)
            for _, tensor in tensors_in(made):
                if tensor.is_cuda and is_plain(tensor):
                    tensor.record_stream(current)
