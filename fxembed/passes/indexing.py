"""Lookups that are spelled as indexing, written as `F.embedding`. What is not covered stays as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .. import kernels
from ..ops.eager import INDEXED, are_indices, from_the_start, indexed_by
from ..ops.lookup import why_not_inputs
from ..tables.modules import why_not_options, why_not_weight
from ..tables.store import PLAIN
from ..tables.table import store_of
from ..utils.arguments import bound_arguments
from .context import Context
from .effects import Effects
from .nodes import erase, example, name_of, real_users


def normalize_indexing(gm: fx.GraphModule, context: Context) -> None:
    """Before:  w[i]; w.index_select(0, j); embedding(arange(len(w)), w)[k]
    After:   embedding(from_the_start(i), w); embedding(j, w); embedding(from_the_start(k), w)
    """
    for node in list(gm.graph.nodes):
        if (indexing := _indexing(node)) and _is_covered(context, *indexing):
            table, ids = indexing
            _become_lookup(node, table, ids, len(context.tensors[table]), None)
    for node in gm.graph.find_nodes(op="call_function", target=F.embedding):
        _index_the_ids(gm, context, node)


def _indexing(node: fx.Node) -> tuple[Any, Any] | None:
    found = indexed_by(name := name_of(node), node.args, node.kwargs)
    return found if found and isinstance(found[1], fx.Node) and are_indices(name, example(found[1])) else None


def _is_covered(context: Context, table: Any, ids: fx.Node) -> bool:
    weight = context.tensors.get(table) if isinstance(table, fx.Node) else None
    if not isinstance(weight, nn.Parameter) or not weight.requires_grad or store_of(weight) is not PLAIN:
        return False
    if context.why_not_owner(weight) or why_not_weight(weight):
        return False
    if kernels.backend_or_none(context.kernel, weight) is None:
        return False
    return why_not_inputs(INDEXED, weight, example(ids), None, None) is None


def _become_lookup(node: fx.Node, table: fx.Node, ids: fx.Node, rows: Any, padding: int | None) -> None:
    """`rows`: how many there are to index, or the node that has their ids."""
    function: Any = from_the_start if isinstance(rows, int) else _ids_at
    if name_of(node) != "index_select" or function is _ids_at:
        with node.graph.inserting_before(node), example(ids).fake_mode:
            given, ids = ids, node.graph.call_function(function, (ids, rows))
            ids.meta.update(node.meta, example_value=function(example(given), example(rows)))
    node.op, node.target, node.args, node.kwargs = "call_function", F.embedding, (ids, table, padding), {}
    node.meta["implicit"] = True


def _ids_at(indices: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return ids[indices]


def _index_the_ids(gm: fx.GraphModule, context: Context, lookup: fx.Node) -> None:
    """For a lookup of all of a table's rows, whose result is only indexed."""
    users = {user: _indexing(user) for user in real_users(lookup)}
    if not users or not all(indexing and indexing[0] is lookup for indexing in users.values()):
        return
    given = bound_arguments(F.embedding, lookup.args, lookup.kwargs)
    all_ids, table, padding = given["input"], given["weight"], given["padding_idx"]
    if given["sparse"] or why_not_options(given["max_norm"], given["scale_grad_by_freq"], None):
        return
    if not all(
        _is_covered(context, table, ids)
        for ids in (all_ids, *(found[1] for found in users.values() if found))
    ):
        return
    rows = len(context.tensors[table])
    is_range = all_ids.target is torch.arange and all_ids.args in ((rows,), (0, rows))
    is_range &= all_ids.kwargs.keys().isdisjoint(("start", "end", "step"))
    if not is_range and [size for size in example(all_ids).shape if isinstance(size, int)] != [rows]:
        return
    effects = Effects(gm, {lookup})
    if example(all_ids).dim() != 1 or not effects.is_stable(lookup):
        return
    if any(effects.region[user] != effects.region[lookup] for user in users):
        return
    for user, indexing in users.items():
        _become_lookup(user, table, indexing[1], rows if is_range else all_ids, padding)  # type: ignore[index]
    erase([lookup, all_ids] if is_range and real_users(all_ids) == [lookup] else [lookup])
