"""What an optimizer adds to its `state_dict`, in whatever form: counters, say, or copies of the weights.

Its tensors are stored as all others are, so that a table's copy is cut as the table is. A mark takes the
place of each, and of each parameter, which may be a key.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..tables.memory import ON_DEVICE
from ..tables.table import store_of, table_of
from ..tables.weight import is_wrapped, local_of, stored_shape, wrap_like
from ..utils.traverse import KeyPath
from .weights import has_parts, is_chunked

_TENSOR, _PARAMETER = "fxembed.tensor", "fxembed.parameter"
Places = dict[str, tuple[str, bool, bool]]  # a parameter; whether it is cut alike, and on that one's device


class OwnState:
    def __init__(self, prefix: str, parameters: Mapping[str, Tensor]) -> None:
        self._prefix, self._parameters = prefix, parameters

    def take_apart(self, state: Any, stored: Mapping[str, Tensor]) -> tuple[Any, Places, dict[str, Tensor]]:
        """The state with marks, and its tensors but for those that are `stored` already."""
        marks = {id(tensor): (_TENSOR, name) for name, tensor in stored.items()}
        marks |= {id(p): (_PARAMETER, name) for name, p in self._parameters.items()}
        places: Places = {}
        tensors: dict[str, Tensor] = {}

        def mark(value: Any, path: KeyPath) -> Any:
            if id(value) not in marks and is_chunked(name := f"{self._prefix}/{len(tensors)}", value):
                owner = self._owner(value, path)
                near = owner or next(iter(self._parameters))
                places[name] = near, owner is not None, value.device == self._parameters[near].device
                tensors[name], marks[id(value)] = value, (_TENSOR, name)
            return marks.get(id(value), value)

        return _mapped(mark, state), places, tensors

    def allocate(self, places: Places, outlines: Mapping[str, Tensor]) -> dict[str, Tensor]:
        room = {}
        for stored, (name, cut, beside) in places.items():
            p, wanted = self._parameters[name], outlines[stored]
            if cut and has_parts(local_of(p)):
                room[stored] = torch.empty_like(p, dtype=wanted.dtype)
                continue
            shape = local_of(p).shape[: wanted.dim()] if cut else wanted.shape
            memory = store_of(p).memory if cut else ON_DEVICE
            local = memory.full(shape, None, wanted.dtype, p.device if beside else torch.device("cpu"))
            room[stored] = wrap_like(p, local) if cut else local
        return room

    def put_together(self, marked: Any, tensors: Mapping[str, Tensor]) -> Any:
        def unmark(value: Any, _: KeyPath) -> Any:
            match value:
                case (str(kind), str(name)) if kind in (_TENSOR, _PARAMETER):
                    return (tensors if kind == _TENSOR else self._parameters)[name]
            return value

        return _mapped(unmark, marked)

    def _owner(self, tensor: Tensor, path: KeyPath) -> str | None:
        """The parameter that it has a value for each value of. Among several, its keys must say which."""
        if is_wrapped(tensor):
            return next((n for n, p in self._parameters.items() if table_of(p) is table_of(tensor)), None)
        keys, spread = {id(key) if isinstance(key, Tensor) else key for key in path}, has_parts(tensor)
        alike = {
            name: not keys.isdisjoint((at, name, id(p)))
            for at, (name, p) in enumerate(self._parameters.items())
            if stored_shape(p) == p.shape == tensor.shape
            and (spread or tensor.dim() > 1)
            and has_parts(local_of(p)) == spread
        }
        named = next((name for name, is_named in alike.items() if is_named), None)
        return named or next((name for name in alike if spread or len(alike) == 1), None)


def _mapped(convert: Callable[[Any, KeyPath], Any], value: Any, path: KeyPath = ()) -> Any:
    """A copy of nested containers, with their keys and items converted."""
    if (converted := convert(value, path)) is not value:
        return converted
    if isinstance(value, dict):
        (result := copy.copy(value)).clear()
        result.update({convert(k, path): _mapped(convert, v, (*path, k)) for k, v in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_mapped(convert, item, (*path, at)) for at, item in enumerate(value))
    return value
