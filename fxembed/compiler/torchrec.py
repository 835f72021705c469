"""TorchRec's collections, and its regrouping of a `KeyedTensor`, as parts of a model.

Dynamo cannot trace how a collection splits a `KeyedJaggedTensor`, so while it traces they are given the same
features as a `KeyedJagged`. Their own code does the rest. A regroup is spelled out by key, as a split and
cats for the `regroup` pass to find. TorchRec is never imported from here.
"""

import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..jagged.convert import td_to_kjt
from ..jagged.tensor import KeyedJagged, has_one_batch_size, key_order
from ..torch_internals import dynamo
from ..utils.traverse import Parts, parts_of, walk

_SEARCH_DEPTH = 3


def is_collection(module: nn.Module) -> bool:
    torchrec: Any = sys.modules.get("torchrec.modules.embedding_modules")
    kinds = (torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection) if torchrec else ()
    return any(type(module).forward is kind.forward for kind in kinds)


def is_regroup(module: nn.Module) -> bool:
    torchrec: Any = sys.modules.get("torchrec.modules.regroup")
    return torchrec is not None and type(module).forward is torchrec.KTRegroupAsDict.forward


def managed_collisions(model: nn.Module, group: Any) -> dict[str, nn.Module]:
    """By path, those that learn which id has which row, if several ranks share the model."""
    torchrec: Any = sys.modules.get("torchrec.modules.mc_modules")
    if torchrec is None or group is None or group.size == 1:
        return {}
    found = {path: m for path, m in model.named_modules() if isinstance(m, torchrec.ManagedCollisionModule)}
    return {path: module for path, module in found.items() if list(module.buffers())}


def require_fixed_mappings(collisions: dict[str, nn.Module]) -> None:
    for path, module in collisions.items():
        if module.training:
            raise ValueError(
                f"TorchRec's managed collisions in {path!r} cannot train on several ranks: each would give "
                "the same rows to other ids. Look the raw ids up in a plain table, and pass "
                "`dynamic={name: fxembed.Dynamic()}` to `transform`. To keep the mapping as it is, call "
                "`.eval()` on that module first."
            )


def init_functions(model: Any) -> Iterator[tuple[nn.Module, Any]]:
    """A collection has its own rule for each table's first values."""
    for each in filter(is_collection, model.modules()):
        bags = hasattr(each, "embedding_bags")
        for config in each.embedding_bag_configs() if bags else each.embedding_configs():
            yield (each.embedding_bags if bags else each.embeddings)[config.name], config.init_fn


def recognise_functions() -> None:
    """Have Dynamo trace functions of ours for some of TorchRec's."""
    if module := sys.modules.get("torchrec.sparse.jagged_tensor"):
        dynamo.substitute(module.KeyedTensor.regroup, _regroup)
    if module := sys.modules.get("torchrec.sparse.tensor_dict"):  # Dynamo fails there as batch sizes vary
        dynamo.substitute(module.maybe_td_to_kjt, _maybe_td_to_kjt)


def _maybe_td_to_kjt(features: Any, keys: list[str] | None = None) -> Any:
    if not _is_tensordict(features):
        return features
    return td_to_kjt(features, list(features.keys()) if keys is None else keys).to_torchrec()


def collection_forward(collection: Any, /, features: Any) -> Any:
    if torch.compiler.is_compiling():
        if _is_tensordict(features):
            keys = {key: None for names in collection._feature_names for key in names}
            features = td_to_kjt(features, list(keys))
        elif _is_kjt(features) and has_one_batch_size(features):
            features = _from_kjt(features)
    return type(collection).forward(collection, features)


def regroup_forward(module: Any, /, keyed_tensors: Any) -> Any:
    """`KTRegroupAsDict.forward`, but without its cache of where each key was in the first batch."""
    if isinstance(keyed_tensors, fx.Proxy) or any(isinstance(keyed, fx.Proxy) for keyed in keyed_tensors):
        return type(module).forward(module, keyed_tensors)
    dtype = module._emb_dtype
    if dtype is not None:
        from torchrec.modules.embedding_configs import data_type_to_dtype

        dtype = data_type_to_dtype(dtype)
    return dict(zip(module._keys, _regroup(keyed_tensors, module._groups, dtype)))


def _regroup(
    keyed_tensors: Sequence[Any], groups: Sequence[Sequence[str]], dtype: torch.dtype | None = None
) -> list[Tensor]:
    dim, values = keyed_tensors[0].key_dim(), [keyed.values() for keyed in keyed_tensors]
    # Joined first since, as in TorchRec, every input gets a gradient whenever any group does.
    joined = torch.cat(values, dim) if len(values) > 1 else values[0]
    joined = joined if dtype is None else joined.to(dtype)
    # `index` keeps Dynamo from making a width symbolic once it has seen the keys in another order.
    widths = [operator.index(width) for keyed in keyed_tensors for width in keyed.length_per_key()]
    pieces = dict(zip([key for keyed in keyed_tensors for key in keyed.keys()], joined.split(widths, dim)))  # noqa: SIM118
    return [torch.cat([pieces[key] for key in group] or [joined.narrow(dim, 0, 0)], dim) for group in groups]


def _from_kjt(kjt: Any) -> KeyedJagged:
    order = getattr(kjt, "_fxembed_order", None)
    lengths = kjt.lengths_or_none()
    lengths = kjt.offsets_or_none().diff() if lengths is None else lengths
    features = KeyedJagged(
        kjt.keys() if order is None else order[0], kjt.values(), kjt.weights_or_none(), lengths
    )
    features._order = order
    return features


def note_key_orders(batch: Any) -> None:
    """Put its keys' order on each `KeyedJaggedTensor` in a batch, so that no graph depends on that."""
    for _, value in walk(batch, _parts, _SEARCH_DEPTH):
        if _is_kjt(value):
            value._fxembed_order = key_order(tuple(value.keys()))


def _parts(value: Any) -> Parts:
    return () if isinstance(value, Tensor) or _is_kjt(value) or _is_tensordict(value) else parts_of(value)


def _is_tensordict(value: Any) -> bool:
    return hasattr(type(value), "batch_dims")


def _is_kjt(value: Any) -> bool:
    return hasattr(type(value), "variable_stride_per_key")
