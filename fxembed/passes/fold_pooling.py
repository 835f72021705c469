from __future__ import annotations

from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..kernels.interface import Pooling
from .context import context_of
from .effects import Effects, example, name_of, real_users, reshaped_in_place
from .lookups import Found, find_lookups, summed_embedding

_COPIES = {"expand", "expand_as", "repeat", "repeat_interleave", "tile"}
_CASTS = {"float", "to", "type", "type_as", "half", "bfloat16"}


def fold_pooling(gm: fx.GraphModule) -> fx.GraphModule:
    """Turn pooling that is written by hand into a pooled lookup, so that the rows are never stored.

    Before:  (embedding(ids, w) * mask[..., None]).sum(1) / (mask.sum(1, True) + 1e-8)
    After:   summed_embedding(ids, w, mask) / (mask.sum(1, True) + 1e-8)

    It takes `sum` and `mean` over the ids' last axis, with or without a mask, and `bmm` or `matmul`
    with a mask. A division stays as the user wrote it. Left alone: rows that are also used elsewhere,
    masks that are trained or depend on a lookup, and graphs that record no shapes.
    """
    covered = [found for found in find_lookups(gm, context_of(gm)) if found.reason is None]
    effects = Effects(gm, {found.node for found in covered})
    order, reshaped = effects.order(), reshaped_in_place(gm)
    order.add_edges_from(("lookups", found.node) for found in covered)
    late = nx.descendants(order, "lookups") if covered else set()
    for found in covered:
        rows = example(found.node)
        unpooled = found.lookup.pooling == Pooling.NONE and not found.lookup.summed
        if unpooled and rows is not None and rows.dim() > 1 and (match := _match(found.node)):
            steps, mask = match
            same_mode = effects.region[steps[-1]] == effects.region[found.node]
            unchanged = all(map(effects.is_stable, [found.node, *steps[:-1]])) and effects.reads_stable(
                steps[-1]
            )
            plain = all(
                example(step).dtype == rows.dtype and id(example(step)) not in reshaped for step in steps
            )
            if same_mode and unchanged and plain and (mask is None or _is_early(mask, late)):
                _replace(gm, found, steps, mask)
    gm.recompile()
    return gm


def _match(lookup: fx.Node) -> tuple[list[fx.Node], fx.Node | None] | None:
    """The nodes from a lookup's only user to the reduction, and the mask if there is one."""
    if len(users := real_users(lookup)) != 1:
        return None
    (user,), shape = users, example(lookup).shape
    if _reduces_bags(user, lookup):
        return [user], None
    if len(user.args) != 2 or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    other: Any = next(node for node in user.all_input_nodes if node is not lookup)
    if name_of(user) in ("bmm", "matmul") and user.args[1] is lookup:
        return ([user], other) if _has_shape(other, (*shape[:-2], 1, shape[-2])) else None
    if (
        name_of(user) in ("mul", "multiply")
        and len(users := real_users(user)) == 1
        and _reduces_bags(users[0], user)
    ):
        if not _has_shape(other, (*shape[:-1], 1)) and not _is_one_column(other, shape):
            return None
        return [user, users[0]], other
    return None


def _reduces_bags(node: fx.Node, rows: fx.Node) -> bool:
    if name_of(node) not in ("sum", "mean") or node.args[:1] != (rows,) or node.kwargs.get("dtype"):
        return False
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    return isinstance(dim, int) and dim % example(rows).dim() == example(rows).dim() - 2


def _has_shape(node: fx.Node, shape: Any) -> bool:
    value = example(node)
    if not isinstance(value, Tensor) or value.is_nested or value.dim() != len(shape):
        return False
    return all(statically_known_true(size == wanted) for size, wanted in zip(value.shape, shape))


def _is_one_column(mask: Any, shape: Any) -> bool:
    """Whether a mask as wide as the rows is one column, copied."""
    while name_of(mask) in _CASTS and _has_shape(mask, shape):
        mask = mask.args[0]
    return name_of(mask) in _COPIES and _has_shape(mask, shape) and _has_shape(mask.args[0], (*shape[:-1], 1))


def _is_early(mask: fx.Node, late: set[fx.Node]) -> bool:
    """Whether waiting for the mask keeps the lookup in the first batched call."""
    return not example(mask).requires_grad and mask not in late


def _replace(gm: fx.GraphModule, found: Found, steps: list[fx.Node], mask: fx.Node | None) -> None:
    graph, last, rows = gm.graph, steps[-1], example(found.node)
    # Under `no_grad`, or a checkpoint around the model would be handed these fake tensors to save.
    with graph.inserting_before(last), rows.fake_mode, torch.no_grad():

        def call(function: Any, *args: Any) -> fx.Node:
            node = (
                graph.call_method(function, args)
                if isinstance(function, str)
                else graph.call_function(function, args)
            )
            run = getattr(Tensor, function) if isinstance(function, str) else function
            node.meta["example_value"] = run(*fx.node.map_arg(args, example))
            return node

        weights = None
        if mask is not None:
            weights = call("to", call("select", mask, -2 if len(steps) == 1 else -1, 0), rows.dtype)
        lookup = found.lookup
        result = call(summed_embedding, found.ids, found.table, weights, lookup.padding_idx, lookup.sparse)
        result.meta.update({**found.node.meta, **result.meta})
        if name_of(last) == "mean":
            result = call(torch.div, result, call("size", found.ids, -1))
        # Later nodes are views of the old result's memory, so the new one must pass for it.
        result.meta["example_value"] = example(last)
        if example(last).dim() == rows.dim():
            result.meta["example_value"] = example(last).squeeze(-2)
            (result := graph.call_method("unsqueeze", (result, -2))).meta.update(last.meta)
    last.replace_all_uses_with(result)
    for node in reversed([found.node, *steps]):
        for query in list(node.users):
            graph.erase_node(query)
        graph.erase_node(node)
