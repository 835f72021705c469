"""`td_to_kjt`: from a TensorDict or dict of features to a `KeyedJagged`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_internals
from ..kernels.interface import ID_DTYPES
from .tensor import Jagged, KeyedJagged, offsets_of

Key = str | tuple[str, ...]
# Values, offsets and lengths. With both of the last two, there may be gaps between the samples' values;
# with neither, the values have a row for each sample.
Entry = tuple[Tensor, Tensor | None, Tensor | None]
OptionalTensors = Sequence[Tensor | None]


def td_to_kjt(
    batch: Any, keys: Sequence[Key] | None = None, weights: Mapping[Key, Key] | None = None
) -> KeyedJagged:
    """Gather the sparse features of a TensorDict or a dict.

        features = td_to_kjt(batch, ["item", ("user", "history")], weights={"item": "item_scores"})

    A feature is a jagged nested tensor, a `JaggedTensor`, or a dense tensor with one id or one row of
    ids for each sample. A nested key is named with dots, as in "user.history".

    keys: the features to take. By default, every entry of int32 or int64, in the batch's order.
    weights: for a feature, the key of its per-sample weights. A `JaggedTensor` brings its own. If any
        feature has weights, those without get ones.
    """
    if isinstance(batch, fx.Proxy):
        return batch.tracer.create_proxy("call_function", td_to_kjt, (batch, keys, weights), {})  # type: ignore[return-value]
    names, entries, entry_weights = read_entries(batch, keys, weights)
    learned = any(w is not None and w.requires_grad for w in entry_weights)
    join: Any = join_entries if torch.compiler.is_compiling() and not learned else _join_entries
    values, lengths, *rest = join(*([entry[part] for entry in entries] for part in range(3)), entry_weights)
    return KeyedJagged(names, values, rest[0] if rest else None, lengths)


def read_entries(
    batch: Any, keys: Sequence[Key] | None, weights: Mapping[Key, Key] | None
) -> tuple[list[str], list[Entry], list[Tensor | None]]:
    """Each feature's name, tensors and weights, checked as far as shapes allow."""
    if not _is_container(batch):
        raise TypeError(f"td_to_kjt takes a TensorDict or a dict, but got {type(batch).__name__}.")
    if isinstance(keys, str):
        raise TypeError(f"keys is a list of keys. For one, write [{keys!r}].")
    found = _leaves(batch, "") if keys is None else [(_name(key), _get(batch, key)) for key in keys]
    weight_keys = {_name(key): weight_key for key, weight_key in (weights or {}).items()}
    names: list[str] = []
    entries, entry_weights, first_size = [], [], 0
    for name, value in found:
        entry = _entry(value)
        if (
            entry is None
            or entry[0].dtype not in ID_DTYPES
            or entry[0].dim() not in (1, 1 + _is_dense(entry))
        ):
            if keys is None:
                continue
            raise TypeError(f"Feature {name!r} is not a jagged, 1-D or 2-D tensor of int32 or int64 ids.")
        size = _batch_size(entry)
        if not names:
            first_size = size
        elif size != first_size:
            raise ValueError(f"Feature {name!r} has batch size {size}, but {names[0]!r} has {first_size}.")
        weight = None if isinstance(value, Tensor) else value.weights_or_none()
        if name in weight_keys:
            weight = _weights(name, _get(batch, weight_keys.pop(name)))
        if weight is not None and weight.shape != entry[0].shape:
            shapes = f"{list(entry[0].shape)}, but weights of shape {list(weight.shape)}"
            raise ValueError(f"Feature {name!r} has ids of shape {shapes}.")
        names.append(name)
        entries.append(entry)
        entry_weights.append(weight)
    if not names:
        raise ValueError("There is no feature to convert: no key was given, or no entry is int32 or int64.")
    if weight_keys:
        raise KeyError(f"weights names {list(weight_keys)}, which are not among the features {names}.")
    return names, entries, entry_weights


def _name(key: Key) -> str:
    return key if isinstance(key, str) else ".".join(key) if isinstance(key, (tuple, list)) else str(key)


def _is_container(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "items")


def _leaves(batch: Any, prefix: str) -> list[tuple[str, Any]]:
    leaves = []
    for key, value in batch.items():
        name = prefix + _name(key)
        if _is_container(value):
            leaves += _leaves(value, f"{name}.")
        else:
            leaves.append((name, value))
    return leaves


def _get(batch: Any, key: Key) -> Any:
    value = batch.get(key, None)
    if value is None and isinstance(key, (str, tuple, list)):
        value = batch
        for part in key.split(".") if isinstance(key, str) else key:
            value = value.get(part, None) if _is_container(value) else None
    if value is None:
        raise KeyError(f"The batch has no entry {_name(key)!r}.")
    return value


def _entry(value: Any) -> Entry | None:
    if isinstance(value, Tensor):
        return torch_internals.jagged_parts(value) or (None if value.is_nested else (value, None, None))
    if not hasattr(value, "weights_or_none") or hasattr(value, "keys"):
        return None
    offsets = value.offsets() if isinstance(value, Jagged) else value.offsets_or_none()
    return value.values(), offsets, value.lengths() if offsets is None else None


def _weights(name: str, value: Any) -> Tensor:
    if (entry := _entry(value)) is None or not entry[0].is_floating_point():
        raise TypeError(f"The weights of feature {name!r} are not a jagged or dense tensor of floats.")
    return value.values() if getattr(value, "requires_grad", False) and not _is_dense(entry) else entry[0]


def _is_dense(entry: Entry) -> bool:
    return entry[1] is None and entry[2] is None


def _batch_size(entry: Entry) -> int:
    values, offsets, lengths = entry
    if lengths is not None:
        return lengths.shape[0]
    return values.shape[0] if offsets is None else offsets.shape[0] - 1


def unpack_entries(
    values: Sequence[Tensor], offsets: OptionalTensors, lengths: OptionalTensors, weights: OptionalTensors
) -> list[list[Tensor]]:
    """Each entry's ids with no gaps, its offsets, and weights if any entry has them. Copies are rare."""
    dtype = _id_dtype(values)
    plain = [
        at for at, entry in enumerate(zip(offsets, lengths)) if entry[0] is not None and entry[1] is None
    ]
    ends = {}
    if plain:  # one look at the device for all of them
        stacked = torch.stack([offsets[at] for at in plain])  # type: ignore[misc]
        ends = dict(zip(plain, stacked[:, [0, -1]].tolist()))
    weight_dtype = _weight_dtype(weights)
    results = []
    for at, (ids, starts, sizes, weight) in enumerate(zip(values, offsets, lengths, weights)):
        tensors = [ids if ids.dtype == dtype else ids.to(dtype)]
        if weight_dtype is not None:
            tensors.append(
                torch.ones_like(ids, dtype=weight_dtype) if weight is None else weight.to(weight_dtype)
            )
        if starts is None and sizes is None:
            starts = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1:].numel()
            tensors = [tensor.flatten() for tensor in tensors]
        elif sizes is not None:
            packed = offsets_of(sizes)
            if starts is not None:
                shifts = (starts[: len(sizes)] - packed[:-1]).repeat_interleave(sizes)
                kept = shifts + torch.arange(len(shifts), device=ids.device)
                tensors = [tensor[kept] for tensor in tensors]
            starts = packed
        elif starts is not None and ends[at] != [0, ids.shape[0]]:
            starts, tensors = starts - ends[at][0], [tensor[slice(*ends[at])] for tensor in tensors]
        assert starts is not None
        results.append([tensors[0], starts if starts.dtype == torch.int64 else starts.long(), *tensors[1:]])
    return results


def _join_entries(
    values: Sequence[Tensor], offsets: OptionalTensors, lengths: OptionalTensors, weights: OptionalTensors
) -> list[Tensor]:
    if all(o is not None and n is None and w is None for o, n, w in zip(offsets, lengths, weights)):
        stacked = torch.stack(offsets)  # type: ignore[arg-type]
        if stacked[:, [0, -1]].tolist() == [[0, ids.numel()] for ids in values]:  # the usual case: no gaps
            return [torch.cat(list(values)), stacked.diff().flatten().long()]
    ids, starts, *rest = zip(*unpack_entries(values, offsets, lengths, weights))
    return [torch.cat(ids), torch.stack(starts).diff().flatten(), *map(torch.cat, rest)]


def _id_dtype(values: Sequence[Tensor]) -> torch.dtype:
    return torch.int32 if all(ids.dtype == torch.int32 for ids in values) else torch.int64


def _weight_dtype(weights: OptionalTensors) -> torch.dtype | None:
    dtypes = {weight.dtype for weight in weights if weight is not None}
    return torch.float32 if len(dtypes) > 1 else next(iter(dtypes), None)


join_entries = torch.library.custom_op(
    "fxembed::td_to_kjt",
    _join_entries,
    mutates_args=(),
    schema="(Tensor[] values, Tensor?[] offsets, Tensor?[] lengths, Tensor?[] weights) -> Tensor[]",
)


@join_entries.register_fake
def _(
    values: Sequence[Tensor], offsets: OptionalTensors, lengths: OptionalTensors, weights: OptionalTensors
) -> list[Tensor]:
    first, count = values[0], torch_internals.unknown_size(values[0])
    bags = len(values) * _batch_size((first, offsets[0], lengths[0]))
    results = [first.new_empty(count, dtype=_id_dtype(values)), first.new_empty(bags, dtype=torch.int64)]
    dtype = _weight_dtype(weights)
    return results if dtype is None else [*results, first.new_empty(count, dtype=dtype)]
