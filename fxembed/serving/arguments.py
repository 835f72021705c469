"""An exported program's arguments and results, which may only be tensors in tuples, lists and dicts."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_internals
from ..jagged.convert import OptionalTensors, unpack_entries
from ..jagged.tensor import Jagged, KeyedJagged, has_one_batch_size, offsets_of
from ..stores.compact import WeightById
from ..utils.traverse import parts_of, walk

Rebuild = Callable[[Any], Any]


def taken_apart(value: Any) -> tuple[Any, Rebuild]:
    """Its plain form, as docs/serving.md lists them; and the way back from another such form."""
    if isinstance(value, Tensor) and (nested := torch_internals.jagged_parts(value)):
        values, offsets, lengths = nested
        if lengths is not None:
            [(values, offsets)] = unpack_entries([values], [offsets], [lengths], [None])
        return PlainJagged((values, offsets)), _rebuild_nested
    if isinstance(value, WeightById):
        return taken_apart(value[:])
    if isinstance(value, Tensor | str | int | float | None):
        return value, lambda given: given
    if isinstance(value, np.ndarray):
        raise TypeError("An exported program cannot take or return a NumPy array. Use a tensor.")
    if hasattr(value, "weights_or_none"):
        weights = () if value.weights_or_none() is None else (value.weights(),)
        if not hasattr(value, "keys"):
            return PlainJagged((value.values(), value.offsets(), *weights)), lambda given: _rebuild_one(
                value, *given
            )
        if not isinstance(value, KeyedJagged) and not has_one_batch_size(value):
            raise ValueError("export needs the same batch size for every key of a KeyedJaggedTensor.")
        lengths = value.lengths().view(len(value.keys()), -1)
        return Keyed((value.values(), lengths, *weights)), lambda given: _rebuild_keyed(value, *given)
    if isinstance(value, Mapping) or hasattr(value, "batch_dims"):
        forms, rebuild = taken_apart(tuple(value.values()))
        keys = list(value.keys())
        return dict(zip(keys, forms)), lambda given: _rebuild_mapping(
            value, dict(zip(keys, rebuild([given[key] for key in keys])))
        )
    if isinstance(value, list | tuple):
        parts, make = list(map(taken_apart, value)), getattr(value, "_make", type(value))
        forms = (list if isinstance(value, list) else tuple)(form for form, _ in parts)
        return forms, lambda given: make(rebuild(each) for (_, rebuild), each in zip(parts, given))
    inner = walk(value, lambda part: () if _is_field(part) else parts_of(part))
    found = {id(part): (path, part) for path, part in reversed(list(inner)) if _is_field(part)}
    are_distinct = len({path[-1] for path, _ in found.values()}) == len(found)
    fields = {
        ".".join(str(key).lstrip("_") for key in (path[-1:] if are_distinct else path)): part
        for path, part in reversed(found.values())
    }
    named, refill = taken_apart(fields)
    return named, lambda given: copy.deepcopy(
        value, {id(fields[name]): part for name, part in refill(given).items()}
    )


def _is_field(part: Any) -> bool:
    is_array = isinstance(part, Tensor | WeightById | np.ndarray)
    return is_array or hasattr(part, "weights_or_none") or hasattr(part, "batch_dims")


class PlainJagged(tuple[Tensor, ...]):
    """Values, offsets and perhaps weights."""


class Keyed(tuple[Tensor, ...]):
    """Values, lengths by key and sample, and perhaps weights."""


def plain(form: Any, convert: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """In plain tuples, lists and dicts. `convert` gets each tensor, and each `PlainJagged` or `Keyed`."""
    if isinstance(form, Tensor | PlainJagged | Keyed):
        form = convert(form)
        return form if isinstance(form, Tensor) else tuple(form)
    if isinstance(form, dict):
        return {key: plain(each, convert) for key, each in form.items()}
    if isinstance(form, list | tuple):
        return type(form)(plain(each, convert) for each in form)
    return form


def _rebuild_mapping(like: Any, items: dict[Any, Any]) -> Any:
    if not hasattr(like, "batch_dims"):
        return (
            type(like)(items) if isinstance(like, dict) and type(like).__module__ != "collections" else items
        )
    if torch_internals.is_exporting():
        return _TracedTensorDict(items)
    return type(like)(items, batch_size=_TracedTensorDict(items).batch_size[: like.batch_dims])


def _rebuild_nested(given: Any) -> Any:
    return (
        _TracedNested(*given)
        if torch_internals.is_exporting()
        else torch.nested.nested_tensor_from_jagged(*given)
    )


def _rebuild_one(like: Any, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Any:
    return type(like)(values=values, offsets=offsets, weights=weights)


def _rebuild_keyed(like: Any, values: Tensor, lengths: Tensor, weights: Tensor | None = None) -> Any:
    kind = KeyedJagged if torch_internals.is_exporting() else type(like)
    return kind(like.keys(), values, weights, lengths.flatten())


class _TracedNested(Jagged):
    """Stands for a nested tensor, which torch.export cannot trace, in lookups and their sums or means."""

    is_nested = True

    def sum(self, dim: int) -> Tensor:
        if dim % (self._values.dim() + 1) != 1:
            raise ValueError("export can reduce a nested tensor only along its jagged axis.")
        places = torch.arange(self._values.shape[0], device=self._values.device)
        return F.embedding_bag(
            places, self._values, self._offsets.long(), mode="sum", include_last_offset=True
        )

    def mean(self, dim: int) -> Tensor:
        return self.sum(dim) / self._offsets.diff()[:, None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sum, torch.mean):
            return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})
        if func not in (F.embedding, F.embedding_bag):
            raise ValueError(
                f"export cannot trace `{func.__name__}` on a nested tensor. Use its values and offsets."
            )
        return _look_up_jagged(func, args, kwargs, cls)


def _look_up_jagged(func: Any, args: Any, kwargs: Any, make: Callable[[Tensor, Tensor], Any]) -> Any:
    given = inspect.signature(func).bind(*args, **kwargs or {}).arguments
    ids, given["input"] = given["input"], given["input"].values()
    if func is F.embedding:
        return make(func(**given), ids.offsets())
    weights = given.get("per_sample_weights")
    given |= {"offsets": ids.offsets(), "per_sample_weights": None if weights is None else weights.values()}
    return func(**given | {"include_last_offset": True})


class _TracedTensorDict(dict[Any, Any]):
    """Stands for a TensorDict, which could hold no `_TracedNested`."""

    batch_dims = 1

    def __getitem__(self, key: Any) -> Any:
        return functools.reduce(dict.__getitem__, key if isinstance(key, tuple) else (key,), self)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def select(self, *keys: str) -> "_TracedTensorDict":
        return _TracedTensorDict({key: self[key] for key in keys})

    @property
    def batch_size(self) -> Any:
        first = next(iter(self.values()))
        return (first.offsets().shape[0] - 1,) if isinstance(first, Jagged) else first.shape[:1]

    shape = batch_size


class WithoutOwnOperators(TorchFunctionMode):
    """Has torch's operators traced in the place of those for jagged features."""

    def __init__(self) -> None:
        self._selected: dict[Any, Any] = {}  # by the ids of the arguments, which it keeps alive

    def _select_key(self, *args: Any) -> Any:
        """Once for each key, or torch could not tell that two reads have one size."""
        if (key := (*map(id, args[:3]), *args[4:])) not in self._selected:
            self._selected[key] = args, _select_key(*args)
        return [tensor.clone() for tensor in self._selected[key][1]]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (F.embedding, F.embedding_bag)
            and type(args[0]) is not _TracedNested
            and args[0].is_nested
        ):
            return _look_up_jagged(func, args, kwargs, torch.nested.nested_tensor_from_jagged)
        instead = {"fxembed::select_key": self._select_key, "fxembed::td_to_kjt": _join_entries}
        return instead.get(torch_internals.operator_name(func) or "", func)(*args, **kwargs or {})


def _select_key(values: Tensor, lengths: Tensor, weights: Tensor | None, _: None, keys: int, key: int) -> Any:
    by_key = lengths.view(keys, -1)
    places = by_key[:key].sum() + torch.arange(by_key[key].sum().item(), device=values.device)
    return [values[places], offsets_of(by_key[key]), *([] if weights is None else [weights[places]])]


def _join_entries(
    values: Sequence[Tensor], offsets: OptionalTensors, lengths: Any, weights: OptionalTensors
) -> Any:
    sizes = [
        torch.full(ids.shape[:1], ids.shape[1:].numel(), device=ids.device)
        if starts is None
        else starts.diff()
        for ids, starts in zip(values, offsets)
    ]
    joined = [torch.cat([ids.flatten() for ids in values]), torch.cat(sizes).long()]
    if (like := next((each for each in weights if each is not None), None)) is None:
        return joined
    scales = (torch.ones_like(ids, dtype=like.dtype) if w is None else w for ids, w in zip(values, weights))
    return [*joined, torch.cat([each.flatten() for each in scales])]
