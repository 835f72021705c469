"""Products with a whole table: finding them, and putting one call in the place of each with its loss."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from ...tables.modules import why_not_weight
from ...tables.table import register, table_of
from ...torch_internals import eager_types
from ...utils.reasons import Reason
from ..context import context_of
from ..lookups import find_lookups
from ..nodes import erase, example, name_of, real_users
from .logits import PRODUCTS, Rewrite, UsedElsewhereError, permutation


def scoring(gm: fx.GraphModule) -> fx.GraphModule:
    """Fuse a product with a whole table and its loss or its top k, so that the logits never exist.

    Before:  cross_entropy(((h @ w[:n].T + b) / t).view(-1, n), y)
    After:   scored_loss(w, (h / t).reshape(-1, d), b / t, y)

    If the logits have any other use, the product is left alone, and is reported. This pass always runs.
    """
    context = context_of(gm)
    find_lookups(gm, context)
    names = {id(weight): name for name, (weight, _) in context.lookups.items()}
    for table in gm.graph.find_nodes(op="placeholder"):
        weight = context.tensors.get(table)
        if not isinstance(weight, nn.Parameter) or not (table_of(weight) or id(weight) in names):
            continue
        views: list[fx.Node] = []
        for product, ids in [] if why_not_weight(weight) else list(_products(table, views)):
            name = register(weight, names.get(id(weight), table.name)).name
            try:
                Rewrite(gm, table, ids, product).run()
            except UsedElsewhereError as error:
                text = f"The product with table {name!r} makes all its logits: {error}"
                context.note(Reason(text, error.advice), error.node if error.node.stack_trace else product)
                continue
            for view in reversed(list(views)):
                if not real_users(view):
                    erase([views.pop(views.index(view))])
    eager_types.end_trial(gm)
    gm.recompile()
    return gm


def _products(
    view: fx.Node, views: list[fx.Node], ids: range | None = None, is_transposed: bool = False
) -> Iterator[tuple[fx.Node, range]]:
    """Those of queries with a view of a table's rows, each with the ids of those. It adds to `views`."""
    ids = range(len(example(view))) if ids is None else ids
    for user in view.users:
        name, first = name_of(user), user.args[0] if user.args else None
        if name.strip("_") in PRODUCTS or name == "linear":
            is_right = first is not view and user.args[1:2] == (view,) and user.kwargs.keys() <= {"bias"}
            if is_right and is_transposed != (name == "linear") and _is_dense(example(first)):
                yield user, ids
        elif first is view and isinstance(example(user), Tensor):
            turns = permutation(user)
            if (
                rows := ids if turns or name == "contiguous" else _rows(user, ids, is_transposed)
            ) is not None:
                views.append(user)
                yield from _products(user, views, rows, is_transposed != (turns == [1, 0]))


def _is_dense(queries: Any) -> bool:
    return isinstance(queries, Tensor) and not (queries.is_sparse or queries.is_nested or table_of(queries))


def _rows(node: fx.Node, ids: range, is_transposed: bool) -> range | None:
    """For `view[start:stop]`."""
    if node.target is not operator.getitem or is_transposed:
        return None
    rows, *rest = node.args[1] if isinstance(node.args[1], tuple) and node.args[1] else (node.args[1],)
    if not isinstance(rows, slice) or rest not in ([], [slice(None)], [...]) or node.all_input_nodes[1:]:
        return None
    return ids[rows] if ids[rows] and ids[rows].step == 1 else None
