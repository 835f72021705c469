"""Devices that run ahead of the host, as CUDA's do: their streams, and copies that make no one wait."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_latest: dict[torch.device, tuple[Any, Any]] = {}  # the stream of the last block `in_order`, and its event


@functools.cache
def runtime_of(device: torch.device) -> Any:
    """The module that has its streams, such as `torch.cuda`; or None."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    return module if hasattr(module, "is_current_stream_capturing") else None


def is_capturing(device: torch.device) -> bool:
    """Whether its work now goes into a CUDA graph."""
    return (runtime := runtime_of(device)) is not None and runtime.is_current_stream_capturing()


def refuse_capture(device: torch.device, why: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"This step cannot be captured in a CUDA graph: {why}.")


def record_event(device: torch.device) -> Any:
    """One that completes with the current stream's work so far. None if that is done already."""
    runtime = runtime_of(device)
    return runtime and runtime.current_stream(device).record_event()


@contextmanager
def in_order(device: torch.device) -> Iterator[None]:
    """Its work follows that of the last such block, even on another stream. Hold a lock."""
    if (runtime := runtime_of(device)) is None:
        yield
        return
    stream = runtime.current_stream(device)
    earlier, event = _latest.get(device, (stream, None))
    if earlier != stream:
        stream.wait_event(event)
    try:
        yield
    finally:
        _latest[device] = stream, stream.record_event()


def pinned(size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)


def send(values: Tensor, device: torch.device) -> Tensor:
    """As `to`, which would wait for the device."""
    if runtime_of(device) is not None:
        values = pinned(values.numel(), values.dtype).view(values.shape).copy_(values)
    return values.to(device, non_blocking=True)


def upload(numbers: Sequence[Any], device: torch.device) -> Tensor:
    return send(torch.tensor(numbers, dtype=torch.int64, device="cpu"), device)


def repeated(values: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor:
    both = upload([values, counts], device)
    return both[0].repeat_interleave(both[1], output_size=sum(counts))


def with_own_collectives(process_group: Any = None) -> set[str]:
    """The kinds of device, but for the CPU, that it serves otherwise than by gloo, as CUDA by NCCL."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(process_group).split(","))
    return {kind for kind, backend in pairs if kind != "cpu" and backend != "gloo"}
