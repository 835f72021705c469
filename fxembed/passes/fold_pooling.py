from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..kernels.interface import Pooling
from ..tables.table import store_of
from .context import context_of
from .effects import Effects
from .lookups import Found, find_lookups, summed_embedding
from .nodes import CASTS, erase, example, name_of, only_adds_axes, real_users, reshaped_in_place

_COPIES = {"expand", "expand_as", "repeat", "repeat_interleave", "tile"}
_NEGATIONS = {"invert", "logical_not", "bitwise_not"}


class _Pooled(NamedTuple):
    """How a lookup's rows are pooled by hand."""

    steps: list[fx.Node]  # from the lookup's only user to the reduction
    mask: fx.Node | None = None  # that the rows are multiplied by
    skipped: int | None = None  # the id whose rows are replaced with zeros
    tests: Sequence[fx.Node] = ()  # the nodes that find that id


def fold_pooling(gm: fx.GraphModule) -> fx.GraphModule:
    """Turn pooling that is written by hand into a pooled lookup, so that the rows are never stored.

    Before:  (embedding(ids, w) * mask[..., None]).sum(1) / (mask.sum(1, True) + 1e-8)
    After:   summed_embedding(ids, w, mask) / (mask.sum(1, True) + 1e-8)

    It takes `sum` and `mean` over the ids' last axis, with or without a mask; `bmm` or `matmul` with a
    mask; and `masked_fill` or `where` that zeroes one id's rows. A division stays as the user wrote it.
    Left alone: rows that are also used elsewhere, masks that are trained or depend on a lookup, and graphs
    that record no shapes. So is any other `masked_fill`: unlike a weight of zero, it stops a NaN.
    """
    covered = [found for found in find_lookups(gm, context_of(gm)) if found.reason is None]
    matches = [(found, pooled) for found in covered if (pooled := _match(found))]
    if matches:
        effects = Effects(gm, {found.node for found in covered})
        order, reshaped = effects.order(), reshaped_in_place(gm)
        order.add_edges_from(("lookups", found.node) for found in covered)
        late = nx.descendants(order, "lookups")  # to wait for one would keep a lookup out of the first call
        allowed = [
            (found, pooled)
            for found, pooled in matches
            if pooled.mask not in late and _keeps_the_meaning(found, pooled, effects, reshaped)
        ]
        for found, pooled in allowed:
            _replace(gm, found, pooled)
    gm.recompile()
    return gm


def _keeps_the_meaning(found: Found, pooled: _Pooled, effects: Effects, reshaped: set[int]) -> bool:
    *before, last = pooled.steps
    return (
        effects.region[last] == effects.region[found.node]
        and all(map(effects.is_stable, [found.node, *before, *pooled.tests]))
        and effects.reads_stable(last)
        and all(example(step).dtype == example(found.node).dtype for step in pooled.steps)
        and not any(id(example(step)) in reshaped for step in pooled.steps)
    )


def _match(found: Found) -> _Pooled | None:
    lookup, rows = found.node, example(found.node)
    if found.lookup.pooling != Pooling.NONE or found.lookup.summed or rows is None or rows.dim() < 2:
        return None
    if len(users := real_users(lookup)) != 1:
        return None
    if _reduces_bags(user := users[0], lookup):
        return _Pooled([user])
    if user.kwargs or len(others := [node for node in user.all_input_nodes if node is not lookup]) != 1:
        return None
    (mask,), name, shape = others, name_of(user), rows.shape
    if not isinstance(example(mask), Tensor) or example(mask).requires_grad:
        return None
    if name in ("bmm", "matmul") and user.args == (mask, lookup):
        return _Pooled([user], mask) if _has_shape(mask, (*shape[:-2], 1, shape[-2])) else None
    if len(users := real_users(user)) != 1 or not _reduces_bags(users[0], user):
        return None
    steps = [user, users[0]]
    if name in ("mul", "multiply") and len(user.args) == 2:
        return (
            _Pooled(steps, mask)
            if _has_shape(mask, (*shape[:-1], 1)) or _is_one_column(mask, shape)
            else None
        )
    if name == "masked_fill" and user.args == (lookup, mask, 0):
        return _skipping(found, steps, mask, negated=False)
    if user.target is torch.where and user.args in ((mask, 0, lookup), (mask, lookup, 0)):
        return _skipping(found, steps, mask, negated=user.args[1] is lookup)
    return None


def _skipping(found: Found, steps: list[fx.Node], mask: Any, negated: bool) -> _Pooled | None:
    """If the mask is `(ids == id)[..., None]`, a bag can leave that id out as its padding."""
    ids, tests = example(found.ids), [mask]
    if ids.dim() != 2 or not statically_known_true(ids.shape[1] > 0) or not _has_shape(mask, (*ids.shape, 1)):
        return None
    while (name := name_of(mask)) in (*_NEGATIONS, "unsqueeze") or (
        name == "getitem" and only_adds_axes(mask)
    ):
        negated ^= name in _NEGATIONS
        tests.append(mask := mask.all_input_nodes[0])
    if name != ("ne" if negated else "eq") or len(mask.args) != 2 or mask.args[0] is not found.ids:
        return None
    skipped, padding, rows = mask.args[1], found.lookup.padding_idx, example(found.table).shape[0]
    if type(skipped) is not int or not isinstance(rows, int) or not 0 <= skipped < rows:
        return None
    if padding is None and found.weight is not None and store_of(found.weight).maps_ids:
        return None  # only the table's own padding id has a row to itself
    # A bag has one padding id, and a sparse gradient does not list it.
    fits = not found.lookup.sparse if padding is None else padding % rows == skipped
    return _Pooled(steps, None, skipped, tests) if fits else None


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
    while name_of(mask) in CASTS | {"type_as"} and _has_shape(mask, shape):
        mask = mask.args[0]
    return name_of(mask) in _COPIES and _has_shape(mask, shape) and _has_shape(mask.args[0], (*shape[:-1], 1))


def _replace(gm: fx.GraphModule, found: Found, pooled: _Pooled) -> None:
    graph, last, rows, lookup = gm.graph, pooled.steps[-1], example(found.node), found.lookup
    # Under `no_grad`, or a checkpoint around the model would be handed these fake tensors to save.
    with graph.inserting_before(last), rows.fake_mode, torch.no_grad():

        def call(function: Any, *args: Any, **kwargs: Any) -> fx.Node:
            is_method = isinstance(function, str)
            node = graph.create_node("call_method" if is_method else "call_function", function, args, kwargs)
            run = getattr(Tensor, function) if is_method else function
            node.meta["example_value"] = run(*fx.node.map_arg(args, example), **kwargs)
            return node

        ids, weights = found.ids, None
        if pooled.mask is not None:
            weights = call(
                "to", call("select", pooled.mask, -2 if len(pooled.steps) == 1 else -1, 0), rows.dtype
            )
        if pooled.skipped is None:
            result = call(summed_embedding, ids, found.table, weights, lookup.padding_idx, lookup.sparse)
        else:
            result = call(
                F.embedding_bag,
                ids,
                found.table,
                mode="sum",
                sparse=lookup.sparse,
                padding_idx=pooled.skipped,
            )
        result.meta.update({**found.node.meta, **result.meta})
        if name_of(last) == "mean":
            result = call(torch.div, result, call("size", ids, -1))
        # Later nodes are views of the old result's memory, so the new one must pass for it.
        result.meta["example_value"] = example(last)
        if example(last).dim() == rows.dim():
            result.meta["example_value"] = example(last).squeeze(-2)
            (result := graph.call_method("unsqueeze", (result, -2))).meta.update(last.meta)
    last.replace_all_uses_with(result)
    erase(reversed([found.node, *pooled.steps]))
