"""A batch as it was, for a loader that goes on to write the next one into the same objects.

`pickle` does the looking, since it knows what every class holds: containers, objects, NumPy arrays and data
frames. Tensors are copied beside it. What it cannot write is taken to stay as it is.
"""

import inspect
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from .. import torch_internals

_USUAL = {int, float, bool, str, bytes, type(None), list, tuple, dict, pickle.PickleBuffer}


class HeldBatch:
    def __init__(self, batch: Any) -> None:
        self._batch, self._pickler = batch, _Pickler(batch)
        tensors = [t for t in self._pickler.kept.values() if type(t) is Tensor and not t.requires_grad]
        self._copies = [(tensor, tensor.clone(), _version(tensor)) for tensor in tensors]

    def has_changed(self) -> bool:
        """It may say so wrongly, as for a NaN. On a GPU it goes by version counters, and so need not wait."""
        return _Pickler(self._batch).data != self._pickler.data or not all(
            _version(tensor) == version
            and (torch.equal(tensor, copy) if copy.is_cpu else version is not None)
            for tensor, copy, version in self._copies
        )

    def batch(self) -> Any:
        """A copy, as it was."""
        kept = self._pickler.kept | {id(tensor): copy for tensor, copy, _ in self._copies}
        return _Unpickler(self._pickler.data, kept).load()


class _Pickler(pickle.Pickler):
    def __init__(self, batch: Any) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.kept: dict[int, Any] = {}  # what is not written, by its `id`
        self.dump(batch)
        self.clear_memo()
        self.data = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _USUAL or _is_opened(value):
            return None
        self.kept[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, kept: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._kept = kept

    def persistent_load(self, key: int) -> Any:
        return self._kept[key]


def _is_opened(value: Any) -> bool:
    if isinstance(value, Tensor):  # a sparse or a jagged one is made of plain ones
        return not value.requires_grad and (type(value) is not Tensor or value.layout != torch.strided)
    if isinstance(value, type | nn.Module | Dataset | Iterator) or inspect.isroutine(value):
        return False
    try:
        return not isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str)
    except Exception:
        return False


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_internals.version(tensor)
