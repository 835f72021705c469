"""Finding the tensors in a batch or an output, whatever its class."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

KeyPath = tuple[Any, ...]
_DEPTH = 8


def tensors_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Through containers and attributes, with the way to each."""
    if isinstance(value, Tensor):
        yield path, value
    if len(path) < _DEPTH and not isinstance(value, nn.Module | type | nn.Parameter):
        for key, part in _parts(value).items():
            if not isinstance(part, str | int | float):
                yield from tensors_in(part, (*path, key))


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def follow(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = value[key] if isinstance(value, dict | list | tuple) else getattr(value, key)
    return value
