"""An exported program's arguments and results, which may only be tensors in tuples, lists and dicts."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_internals
from ..jagged.convert import OptionalTensors, unpack_entries
from ..jagged.tensor import Jagged, KeyedJagged, has_one_batch_size, offsets_of
from ..utils.traverse import tensors_in

Rebuild = Callable[[Any], Any]


def taken_apart(value: Any) -> tuple[Any, Rebuild]:
    """Its plain form, as docs/serving.md lists them; and the way back from another such form."""
    if isinstance(value, Tensor) and (nested := torch_internals.jagged_parts(value)):
        values, offsets, lengths = nested
        if lengths is not None:
            [(values, offsets)] = unpack_entries([values], [offsets], [lengths], [None])
        return _Bags((values, offsets)), _rebuild_nested
    if isinstance(value, Tensor | str | int | float | None):
        return value, lambda given: given
    if hasattr(value, "weights_or_none"):
        weights = () if value.weights_or_none() is None else (value.weights(),)
        if not hasattr(value, "keys"):
            return _Bags((value.values(), value.offsets(), *weights)), lambda given: _rebuild_one(
                value, *given
            )
        if not isinstance(value, KeyedJagged) and not has_one_batch_size(value):
            raise ValueError("export needs the same batch size for every key of a KeyedJaggedTensor.")
        lengths = value.lengths().view(len(value.keys()), -1)
        return _Keyed((value.values(), lengths, *weights)), lambda given: _rebuild_keyed(value, *given)
    if isinstance(value, Mapping) or hasattr(value, "batch_dims"):
        forms, rebuild = taken_apart(tuple(value.values()))
        keys, kind = list(value.keys()), type(value) if isinstance(value, dict) else dict
        return dict(zip(keys, forms)), lambda given: _as_mapping(
            kind, zip(keys, rebuild([given[k] for k in keys]))
        )
    if isinstance(value, list | tuple):
        parts, make = list(map(taken_apart, value)), getattr(value, "_make", type(value))
        forms = (list if isinstance(value, list) else tuple)(form for form, _ in parts)
        return forms, lambda given: make(rebuild(each) for (_, rebuild), each in zip(parts, given))
    found = {id(tensor): (path, tensor) for path, tensor in reversed(tensors_in(value))}
    are_distinct = len({path[-1] for path, _ in found.values()}) == len(found)
    named = {
        ".".join(map(str, path[-1:] if are_distinct else path)): t for path, t in reversed(found.values())
    }
    return named, lambda given: copy.deepcopy(
        value, {id(tensor): given[name] for name, tensor in named.items()}
    )


class _Bags(tuple[Tensor, ...]):
    """Values, offsets and perhaps weights."""


class _Keyed(tuple[Tensor, ...]):
    """Values, lengths by key and sample, and perhaps weights."""


def plain(form: Any) -> Any:
    if isinstance(form, dict):
        return {key: plain(each) for key, each in form.items()}
    if isinstance(form, list | tuple):
        return (list if isinstance(form, list) else tuple)(map(plain, form))
    return form


def with_one_more(form: Any, size: int, spares: Callable[[Tensor], bool]) -> Any:
    """A batch of that size, with its first sample twice. That gives a bag whose offsets are plain no ids."""
    if isinstance(form, _Keyed):
        return form[0], F.pad(form[1], (1, 0)), *form[2:]
    if isinstance(form, _Bags):
        values, offsets, *weights = form
        return (
            _again(values, int(offsets[1])),
            F.pad(offsets + offsets[1], (1, 0)),
            *(_again(w, int(offsets[1])) for w in weights),
        )
    if isinstance(form, dict):
        return {key: with_one_more(each, size, spares) for key, each in form.items()}
    if isinstance(form, list | tuple):
        return type(form)(with_one_more(each, size, spares) for each in form)
    is_by_sample = (
        isinstance(form, Tensor) and form.dim() and len(form) in (size, size + 1) and not spares(form)
    )
    return _again(form, 1) if is_by_sample else form


def _again(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor[:count], tensor])


def _as_mapping(kind: Any, items: Any) -> Any:
    return kind(items) if kind.__module__ != "collections" else dict(items)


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

    def sum(self, dim: int, mode: str = "sum") -> Tensor:
        if dim % (self._values.dim() + 1) != 1:
            raise ValueError("export can reduce a nested tensor only along its jagged axis.")
        places = torch.arange(self._values.shape[0], device=self._values.device)
        return F.embedding_bag(
            places, self._values, self._offsets.long(), mode=mode, include_last_offset=True
        )

    def mean(self, dim: int) -> Tensor:
        return self.sum(dim, "mean")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (F.embedding, F.embedding_bag):
            raise ValueError(
                f"export cannot trace `{func.__name__}` on a nested tensor. Use its values and offsets."
            )
        given = inspect.signature(func).bind(*args, **kwargs or {}).arguments
        ids, given["input"] = given["input"], given["input"].values()
        if func is F.embedding:
            return cls(func(**given), ids.offsets())
        weights = given.get("per_sample_weights")
        given |= {"offsets": ids.offsets(), "per_sample_weights": weights and weights.values()}
        return func(**given | {"include_last_offset": True})


class WithoutOwnOperators(TorchFunctionMode):
    """Has torch's operators traced in the place of those for jagged features."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        instead = {"fxembed::select_key": _select_key, "fxembed::td_to_kjt": _join_entries}
        return instead.get(torch_internals.operator_name(func) or "", func)(*args, **kwargs or {})  # type: ignore[operator]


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
