"""A batch as it was, for a loader that goes on to write the next one into the same objects.

`pickle` does the looking, since it knows what every class holds: containers, objects, NumPy arrays and data
frames. Tensors are copied beside it. What it cannot write is taken to stay as it is.
"""

import inspect
import io
import pickle
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .. import torch_internals

_USUAL = {int, float, bool, str, bytes, type(None), list, tuple, dict, pickle.PickleBuffer}
_VIEWS: dict[type, str] = {
    MappingProxyType: "",
    **{type(getattr({}, name)()): name for name in ("keys", "values", "items")},
}


class HeldBatch:
    def __init__(self, batch: Any, safe: Sequence[Tensor] = ()) -> None:
        """`safe`: tensors in it that the loader cannot reach."""
        self._batch, self._safe = batch, set(map(id, safe))
        self._pickler = _BatchPickler(batch, self._safe)
        others = (value for key, value in self._pickler.kept.items() if key not in self._safe)
        tensors = [t for t in others if type(t) is Tensor and t.is_leaf]
        self._copies = [(t, t.detach().clone().requires_grad_(t.requires_grad), _version(t)) for t in tensors]

    def has_changed(self) -> bool:
        """It may say so wrongly, as for a NaN. On a GPU it goes by version counters, and so need not wait."""
        return _BatchPickler(self._batch, self._safe).data != self._pickler.data or not all(
            _version(tensor) == version and (_are_equal(tensor, copy) if copy.is_cpu else version is not None)
            for tensor, copy, version in self._copies
        )

    def batch(self) -> Any:
        """A copy, as it was."""
        kept = self._pickler.kept | {id(tensor): copy for tensor, copy, _ in self._copies}
        return _BatchUnpickler(self._pickler.data, kept).load()


class _BatchPickler(pickle.Pickler):
    def __init__(self, batch: Any, safe: set[int]) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.kept: dict[int, Any] = {}  # what is not written, by its `id`
        self._batch, self._safe = batch, safe
        self.dump(batch)
        self.clear_memo()
        self.data = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _USUAL or type(value) in _VIEWS:
            return None
        if id(value) not in self._safe and _is_opened(value, value is self._batch):
            return None
        self.kept[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _VIEWS:
            return _rebuild_view, (
                _VIEWS[type(value)],
                dict(value if type(value) is MappingProxyType else value.mapping),
            )
        if hasattr(type(value), "__getattr__") and not hasattr(type(value), "__setstate__"):
            parts = (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), None, None, None)[:5]
            if type(parts[2]) is dict:  # asked for `__setstate__` while it is empty, it might recurse
                return *parts, _set_attributes
        return NotImplemented


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _rebuild_view(name: str, items: dict[Any, Any]) -> Any:
    return getattr(items, name)() if name else MappingProxyType(items)


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, kept: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._kept = kept

    def persistent_load(self, key: int) -> Any:
        return self._kept[key]


def _is_opened(value: Any, is_batch: bool) -> bool:
    if isinstance(value, Tensor):  # a sparse or a jagged one is made of plain ones
        return not value.requires_grad and (type(value) is not Tensor or value.layout != torch.strided)
    is_source = isinstance(value, Dataset | Iterator) and not is_batch  # a loader may yield itself
    if is_source or isinstance(value, type | nn.Module) or inspect.isroutine(value):
        return False
    try:
        return not isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
    except Exception:
        return False


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return all(map(torch.equal, a.unbind(), b.unbind())) if a.is_nested else torch.equal(a, b)


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_internals.version(tensor)
