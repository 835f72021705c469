"""FBGEMM's permute operators for pooled embeddings, known by their names. FBGEMM is never imported here."""

from typing import Any

import torch
from torch import Tensor, fx

from ...torch_internals import operator_name, was_written
from ..nodes import example, name_of

# The first argument of each is the tensor or tensors to regroup, and the others give the order.
_PERMUTES = {"fbgemm::permute_multi_embedding", "fbgemm::regroup_keyed_tensor"} | {
    f"fbgemm::permute{duplicate}_pooled_embs{grad}{split}"
    for duplicate in ("", "_duplicate")
    for grad in ("", "_auto_grad")
    for split in ("", "_split")
}
CONSTANTS = {"tensor", "pin_memory"}


def is_permute(node: Any) -> bool:
    return isinstance(node, fx.Node) and operator_name(node.target) in _PERMUTES and not node.kwargs


def constant_order(node: fx.Node) -> list[Any] | None:
    """The arguments that give the order, if the graph spells them out."""
    try:
        return list(fx.node.map_arg(node.args[1:], _constant))
    except LookupError:
        return None


def _constant(node: fx.Node) -> Any:
    name, value, args = name_of(node), example(node), node.args
    if isinstance(value, Tensor) and was_written(value):
        raise LookupError
    if node.target is torch.tensor and args and not node.all_input_nodes:
        return torch.tensor(args[0], dtype=value.dtype, device="cpu")
    if name in ("to", "pin_memory") and args:
        return _constant(node.all_input_nodes[0]).to(value.dtype)
    if name == "getitem" and isinstance(args[1], int):
        return _constant(node.all_input_nodes[0])[args[1]]
    if operator_name(node.target) == "fbgemm::kt_regroup_arguments" and len(node.all_input_nodes) == 1:
        return node.target(torch.empty(0, device="cpu"), *args[1:], **node.kwargs)  # type: ignore[operator]
    raise LookupError
