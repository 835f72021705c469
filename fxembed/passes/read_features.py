import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from ..jagged.convert import read_entries, td_to_kjt, unpack_entries
from ..jagged.tensor import Jagged, split_keys
from .effects import Effects
from .nodes import name_of
from .purity import is_check


def read_features(gm: fx.GraphModule) -> fx.GraphModule:
    """Read each feature where it lies, instead of joining all of them and copying each back out.

    Before:  kjt = td_to_kjt(entries); a = select_key(kjt, 0); b = select_key(kjt, 1)
    After:   a, b = unpack_entries(entries)

    The features of a `KeyedJagged` that came ready-made become views, from one `split_keys`. Left
    alone: features that are written to or returned, since those must be copies.
    """
    if not any(_is_operator(node, "select_key") or node.target is td_to_kjt for node in gm.graph.nodes):
        return gm
    effects = Effects(gm)
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in effects.nodes:
        if _is_operator(node, "select_key") and effects.is_stable(node) and not effects.escapes(node):
            values, lengths, weights, positions, keys, _ = node.args
            groups[values, _origin(lengths), weights, positions, keys].append(node)
        elif node.target is td_to_kjt and effects.is_stable(node):
            _read_symbolic(gm, node)
    for (values, *_), selections in groups.items():
        with gm.graph.inserting_before(selections[0]):
            _replace(gm, selections, _joined_from(selections[0], effects))
        _erase_unused(values, effects)
    gm.recompile()
    return gm


def _is_operator(node: Any, name: str) -> bool:
    return isinstance(node, fx.Node) and node.target in (op := getattr(torch.ops.fxembed, name), op.default)


def _origin(lengths: Any) -> Any:
    """Lengths are worked out anew for each key of a batch that has only offsets."""
    return ("diff", lengths.args) if name_of(lengths) == "diff" and not lengths.kwargs else lengths


def _joined_from(selection: fx.Node, effects: Effects) -> fx.Node | None:
    """The `td_to_kjt` whose results, just as they are, a selection reads."""
    values, lengths, weights, positions = selection.args[:4]
    parts: list[Any] = [part for part in (values, lengths, weights) if part is not None]
    source: Any = parts[0].args[0] if parts[0].target is operator.getitem else None
    if positions is not None or not _is_operator(source, "td_to_kjt") or not effects.is_stable(source):
        return None
    weighted = any(weight is not None for weight in source.args[3])
    as_made = all(
        part.target is operator.getitem and part.args == (source, at) for at, part in enumerate(parts)
    )
    return source if as_made and weighted == (weights is not None) else None


def _replace(gm: fx.GraphModule, selections: list[fx.Node], joined: fx.Node | None) -> None:
    places = [node.args[5] for node in selections]
    if joined is None:
        call = gm.graph.call_function(split_keys, (*selections[0].args[:5], places))
        places = list(range(len(places)))
    else:
        call = gm.graph.call_function(unpack_entries, joined.args)
    for node, place in zip(selections, places):
        stale = node.args[1]
        node.target, node.args = operator.getitem, (call, place)
        if isinstance(stale, fx.Node) and stale.op != "placeholder" and not stale.users:
            gm.graph.erase_node(stale)


def _erase_unused(values: Any, effects: Effects) -> None:
    """Drop the `td_to_kjt` that made these values, if nothing reads it any more."""
    source: Any = values.args[0] if values.target is operator.getitem else None
    if not _is_operator(source, "td_to_kjt"):
        return
    unused = {source: None}  # tracers add assertions about the size of its results
    for node in source.graph.nodes:
        if any(before in unused for before in node.all_input_nodes):
            if node not in effects.pure and not is_check(node):
                return
            unused[node] = None
    for node in reversed(unused):
        node.graph.erase_node(node)


def _read_symbolic(gm: fx.GraphModule, node: fx.Node) -> None:
    """The same for `symbolic_trace`, which records `td_to_kjt(batch)[key]` as it is written."""
    if node.users and all(
        user.target is operator.getitem and isinstance(user.args[1], str) for user in node.users
    ):
        node.target = features_by_key


def features_by_key(batch: Any, keys: Any, weights: Any) -> dict[str, Jagged]:
    names, entries, entry_weights = read_entries(batch, keys, weights)
    values, offsets, lengths = zip(*entries)
    return {
        name: Jagged(*parts)
        for name, parts in zip(names, unpack_entries(values, offsets, lengths, entry_weights))
    }
