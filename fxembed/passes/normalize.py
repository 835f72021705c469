"""Each tracer spells a lookup in its own way. This writes them all as `F.embedding` and `F.embedding_bag`."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ..tables.modules import TableModule, why_not_module
from ..torch_internals import own_weight
from ..utils.arguments import bound_arguments
from .context import Context
from .indexing import normalize_indexing
from .nodes import example, name_of

_MODES = ("sum", "mean", "max")


def normalize_lookups(gm: fx.GraphModule, context: Context) -> None:
    for node in list(gm.graph.nodes):
        with gm.graph.inserting_before(node):
            if node.op == "call_module" and isinstance(module := gm.get_submodule(node.target), TableModule):
                _from_module(node, module, context)
            elif node.target in (torch.embedding, torch.ops.aten.embedding.default):
                _from_operator(node)
            elif name_of(node) in ("embedding_bag", "_embedding_bag") and node.target is not F.embedding_bag:
                _from_bag_operator(node)
            elif node.target is F.embedding_bag:
                _from_nested_ids(node)
    normalize_indexing(gm, context)


def _from_module(node: fx.Node, module: TableModule, context: Context) -> None:
    if reason := why_not_module(module):
        return context.leave_alone(str(node.target), own_weight(module), reason)
    given = bound_arguments(type(module).forward, (module, *node.args), node.kwargs)
    options = (
        {key: given.get(key) for key in ("offsets", "per_sample_weights")}
        if isinstance(module, nn.EmbeddingBag)
        else {}
    )
    for key in ("padding_idx", "sparse", *(("mode", "include_last_offset") if options else ())):
        options[key] = getattr(module, key)
    weight = node.graph.get_attr(f"{node.target}.weight")
    node.op, node.target = "call_function", F.embedding_bag if "mode" in options else F.embedding
    node.args, node.kwargs = (given["input"], weight), options


def _named(node: fx.Node, *names: str) -> dict[str, Any]:
    return {**dict(zip(names, node.args)), **node.kwargs}


def _from_operator(node: fx.Node) -> None:
    given = _named(node, "weight", "indices", "padding_idx", "scale_grad_by_freq", "sparse")
    padding = given.pop("padding_idx", -1)
    node.target, node.args = F.embedding, (given.pop("indices"), given.pop("weight"))
    node.kwargs = {**given, "padding_idx": None if isinstance(padding, int) and padding < 0 else padding}


def _from_bag_operator(node: fx.Node) -> None:
    """The operator also returns what its backward needs, which no model reads."""
    results = [user for user in node.users if user.users]
    if len(results) != 1 or (results[0].target, results[0].args[1]) != (operator.getitem, 0):
        return
    names = ("weight", "indices", "offsets", "scale_grad_by_freq", "mode", "sparse", "per_sample_weights")
    given = _named(node, *names, "include_last_offset", "padding_idx")
    if name_of(node) == "_embedding_bag" and given.get("padding_idx") == -1:
        del given["padding_idx"]
    inputs = (given.pop("indices"), given.pop("weight"))
    bag = node.graph.call_function(F.embedding_bag, inputs, {**given, "mode": _MODES[given.get("mode", 0)]})
    results[0].replace_all_uses_with(bag, propagate_meta=True)
    for stale in (*node.users, node):
        node.graph.erase_node(stale)


def _from_nested_ids(node: fx.Node) -> None:
    """Take a jagged nested tensor apart, as `F.embedding_bag` would."""
    given = bound_arguments(F.embedding_bag, node.args, node.kwargs)
    ids, weights = given["input"], given.get("per_sample_weights")
    if not all(_is_jagged(example(part)) for part in (ids, weights) if part is not None):
        return

    def call(method: str, nested: fx.Node) -> fx.Node:
        result = node.graph.call_method(method, (nested,))
        with example(node).fake_mode:
            result.meta["example_value"] = getattr(example(nested), method)()
        return result

    given.update(input=call("values", ids), offsets=call("offsets", ids), include_last_offset=True)
    given["per_sample_weights"] = weights and call("values", weights)
    node.args, node.kwargs = (), given


def _is_jagged(value: Any) -> bool:
    return getattr(value, "layout", None) == torch.jagged and value.dim() == 2 and value.lengths() is None
