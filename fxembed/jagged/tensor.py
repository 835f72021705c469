"""`KeyedJagged`: a batch of sparse features, laid out as TorchRec's `KeyedJaggedTensor` is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_internals

# Keys in sorted order, and the position of each among the features. As a tensor, the positions can
# change from call to call with no need for a new graph.
KeyOrder = tuple[tuple[str, ...], Tensor]


class Jagged:
    """One feature: each sample's ids end to end, with `offsets` from 0 to their number."""

    def __init__(self, values: Tensor, offsets: Tensor, weights: Tensor | None = None) -> None:
        self._values, self._offsets, self._weights = values, offsets, weights

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        return self._offsets

    def lengths(self) -> Tensor:
        return self._offsets.diff()

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def weights(self) -> Tensor:
        if self._weights is None:
            raise ValueError("These features have no weights.")
        return self._weights


class KeyedJagged:
    """The ids of all keys end to end: the first key's for every sample, then the second's, and so on.

        values, lengths = torch.tensor([7, 8, 1, 2, 3]), torch.tensor([1, 1, 3, 0])
        batch = KeyedJagged(["user", "tags"], values, lengths=lengths)
        batch["tags"].values()  # [1, 2, 3], all of the first sample

    Give `lengths`, one for each key and sample, or `offsets`, which has one entry more. TorchRec's
    collections take it as it is.
    """

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        self._keys, self._values, self._weights = list(keys), values, weights
        self._lengths, self._offsets = lengths, offsets
        self._order = _order_of(self._keys)
        if isinstance(keys, str) or len(set(keys)) < len(keys):
            raise ValueError(f"Keys must be a list of distinct names, but got {keys!r}.")
        if lengths is None and offsets is None:
            raise ValueError("KeyedJagged needs lengths= or offsets=.")
        for name, given in (("values", values), ("lengths", lengths), ("offsets", offsets)):
            if given is not None and not (isinstance(given, Tensor) and given.dim() == 1):
                raise TypeError(f"KeyedJagged needs its {name} as a 1-D tensor.")
        if self._bags() != self.stride() * len(keys):
            raise ValueError(f"{self._bags()} lengths do not divide among the {len(keys)} keys {self._keys}.")
        if weights is not None and weights.shape != values.shape:
            raise ValueError(f"There are {len(values)} values, but weights of shape {list(weights.shape)}.")

    @classmethod
    def from_torchrec(cls, kjt: Any) -> KeyedJagged:
        """Shares its tensors with the `KeyedJaggedTensor`."""
        if not has_one_batch_size(kjt):
            raise ValueError("KeyedJagged needs the same batch size for every key.")
        return cls(
            kjt.keys(), kjt.values(), kjt.weights_or_none(), kjt.lengths_or_none(), kjt.offsets_or_none()
        )

    def to_torchrec(self) -> Any:
        """A `KeyedJaggedTensor` that shares these tensors."""
        from torchrec import KeyedJaggedTensor

        return KeyedJaggedTensor(self.keys(), *self._tensors())

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self.offsets().diff() if self._lengths is None else self._lengths

    def offsets(self) -> Tensor:
        return offsets_of(self.lengths()) if self._offsets is None else self._offsets

    weights, weights_or_none = Jagged.weights, Jagged.weights_or_none

    def inverse_indices_or_none(self) -> None:
        """TorchRec's collections ask. Every key has the whole batch."""

    def stride(self) -> int:
        """The batch size."""
        return self._bags() // max(len(self._known_keys()), 1)

    def __contains__(self, key: str) -> bool:
        return key in self._known_keys()

    def __getitem__(self, key: str) -> Jagged:
        """A copy of one feature."""
        keys, positions = self._known_keys(), None if self._order is None else self._order[1]
        if key not in keys:
            raise KeyError(f"There is no feature {key!r}, only {self._keys}.")
        inputs = (self._values, self.lengths(), self._weights, positions, len(keys), keys.index(key))
        learned = self._weights is not None and self._weights.requires_grad
        select: Any = select_key if torch.compiler.is_compiling() and not learned else _select_key
        return Jagged(*select(*inputs))

    def to_dict(self) -> dict[str, Jagged]:
        """Every feature, in the sorted order of the keys."""
        return {key: self[key] for key in sorted(self._known_keys())}

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> KeyedJagged:
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> KeyedJagged:
        return self._map(Tensor.pin_memory)

    def __repr__(self) -> str:
        return f"KeyedJagged(keys={self._keys}, batch={self.stride()}, ids={len(self._values)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedJagged, (self._keys, *self._tensors())

    def _known_keys(self) -> Sequence[str]:
        """In an order that a graph may depend on."""
        return self._keys if self._order is None else self._order[0]

    def _tensors(self) -> list[Any]:
        return [self._values, self._weights, self._lengths, self._offsets]

    def _bags(self) -> int:
        return self.offsets().shape[0] - 1 if self._lengths is None else self._lengths.shape[0]

    def _map(self, function: Callable[[Tensor], Tensor]) -> KeyedJagged:
        return KeyedJagged(self._keys, *(None if t is None else function(t) for t in self._tensors()))  # type: ignore[arg-type]


def has_one_batch_size(kjt: Any) -> bool:
    return not kjt.variable_stride_per_key() and kjt.inverse_indices_or_none() is None


@functools.lru_cache(256)
def key_order(keys: tuple[str, ...]) -> KeyOrder:
    positions = sorted(range(len(keys)), key=keys.__getitem__)
    with torch.inference_mode(False):
        return tuple(sorted(keys)), torch.tensor(positions, dtype=torch.int64, device="cpu")


def _order_of(keys: Sequence[str]) -> KeyOrder | None:
    """Features that are made within a graph have their order fixed by it."""
    return None if torch.compiler.is_compiling() else key_order(tuple(keys))


def offsets_of(lengths: Tensor) -> Tensor:
    dtype = torch.int32 if lengths.dtype == torch.int32 else torch.int64  # a shorter one would overflow
    return F.pad(lengths.cumsum(-1, dtype=dtype), (1, 0))


def split_keys(
    values: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    positions: Tensor | None,
    keys: int,
    chosen: Sequence[int],
) -> list[list[Tensor]]:
    """Views of the chosen keys' values, offsets and any weights. `positions` maps a choice to its place."""
    offsets = offsets_of(lengths.reshape(keys, len(lengths) // keys))
    counts = _checked(offsets[:, -1].tolist(), values)
    parts = [values.split_with_sizes(counts), offsets.unbind()]
    parts += [] if weights is None else [weights.split_with_sizes(counts)]
    places = range(keys) if positions is None else positions.tolist()
    return [[part[places[choice]] for part in parts] for choice in chosen]


def _select_key(
    values: Tensor, lengths: Tensor, weights: Tensor | None, positions: Tensor | None, keys: int, choice: int
) -> list[Tensor]:
    by_key = lengths.reshape(keys, len(lengths) // keys)
    place = choice if positions is None else int(positions[choice])
    counts = _checked(by_key.sum(1).tolist(), values)
    span = slice(start := sum(counts[:place]), start + counts[place])
    return [
        values[span].clone(),
        offsets_of(by_key[place]),
        *([] if weights is None else [weights[span].clone()]),
    ]


def _checked(counts: list[int], values: Tensor) -> list[int]:
    """Each key's number of ids."""
    if min(counts) < 0:
        raise ValueError("The features' lengths must not be negative.")
    if sum(counts) != len(values):
        raise ValueError(
            f"The features' lengths add up to {sum(counts)}, but there are {len(values)} values."
        )
    return counts


select_key = torch.library.custom_op("fxembed::select_key", _select_key, mutates_args=())


@select_key.register_fake
def _(
    values: Tensor, lengths: Tensor, weights: Tensor | None, positions: Tensor | None, keys: int, choice: int
) -> list[Tensor]:
    count = torch_internals.unknown_size(values)
    offsets = offsets_of(lengths.new_empty(lengths.shape[0] // keys))
    return [values.new_empty(count), offsets, *([] if weights is None else [weights.new_empty(count)])]


def _unflatten(tensors: Any, keys: Any) -> KeyedJagged:
    """With no checks, since tree functions put other things than tensors in a tree."""
    result = object.__new__(KeyedJagged)
    given = dict(zip(keys[1], tensors))
    result._keys, result._order = list(keys[0]), _order_of(keys[0])
    result._values, result._weights, result._lengths, result._offsets = map(given.get, _FIELDS)  # type: ignore[assignment]
    return result


def _flatten(batch: KeyedJagged) -> tuple[list[Tensor], Any]:
    present = {name: tensor for name, tensor in zip(_FIELDS, batch._tensors()) if tensor is not None}
    return list(present.values()), [batch._keys, list(present)]


_FIELDS = ("_values", "_weights", "_lengths", "_offsets")
torch_internals.register_tree(KeyedJagged, _flatten, _unflatten, attributes=lambda context: context[1])
