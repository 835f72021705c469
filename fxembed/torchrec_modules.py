"""TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection` as parts of a model.

Dynamo cannot trace how they split a `KeyedJaggedTensor`, so while it traces they are given the same
features as a `KeyedJagged`. Their own code does the rest. TorchRec is never imported from here.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import dynamo
from .convert import td_to_kjt
from .jagged import KeyedJagged, key_order

_SEARCH_DEPTH = 3


def is_collection(module: nn.Module) -> bool:
    torchrec: Any = sys.modules.get("torchrec.modules.embedding_modules")
    kinds = (torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection) if torchrec else ()
    return any(type(module).forward is kind.forward for kind in kinds)


def recognise_conversion() -> None:
    """Trace `maybe_td_to_kjt` as `td_to_kjt`. Dynamo fails on its code once the batch size varies."""
    if module := sys.modules.get("torchrec.sparse.tensor_dict"):
        dynamo.substitute(module.maybe_td_to_kjt, _maybe_td_to_kjt)


def _maybe_td_to_kjt(features: Any, keys: list[str] | None = None) -> Any:
    if not _is_tensordict(features):
        return features
    return td_to_kjt(features, list(features.keys()) if keys is None else keys).to_torchrec()


def collection_forward(collection: Any, /, features: Any) -> Any:
    if torch.compiler.is_compiling():
        if _is_tensordict(features):
            features = td_to_kjt(
                features, list({key: None for keys in collection._feature_names for key in keys})
            )
        elif (
            _is_kjt(features)
            and not features.variable_stride_per_key()
            and features.inverse_indices_or_none() is None
        ):
            features = _from_kjt(features)
    return type(collection).forward(collection, features)


def _from_kjt(kjt: Any) -> KeyedJagged:
    order = getattr(kjt, "_fxembed_order", None)
    lengths = kjt.lengths_or_none()
    lengths = kjt.offsets_or_none().diff() if lengths is None else lengths
    features = KeyedJagged(
        kjt.keys() if order is None else order[0], kjt.values(), kjt.weights_or_none(), lengths
    )
    features._order = order
    return features


def note_key_orders(value: Any, depth: int = _SEARCH_DEPTH) -> None:
    """Put its keys' order on each `KeyedJaggedTensor` in a batch, so that no graph depends on that."""
    if _is_kjt(value):
        value._fxembed_order = key_order(tuple(value.keys()))
    elif depth and not isinstance(value, Tensor | str | nn.Module):
        if isinstance(value, dict):
            value = value.values()
        elif not isinstance(value, list | tuple):
            value = () if isinstance(value, Mapping) else getattr(value, "__dict__", {}).values()
        for part in value:
            note_key_orders(part, depth - 1)


def _is_tensordict(value: Any) -> bool:
    return hasattr(type(value), "batch_dims")


def _is_kjt(value: Any) -> bool:
    return hasattr(type(value), "variable_stride_per_key")
