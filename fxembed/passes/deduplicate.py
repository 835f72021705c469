from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import fx

from .context import context_of
from .effects import Effects
from .join_outputs import ON_THE_WAY
from .lookups import find_lookups
from .nodes import JOINS, is_hooked, name_of, tensors_of


def deduplicate(gm: fx.GraphModule) -> fx.GraphModule:
    """Do a repeated lookup once, along with the work on its ids and the joining of its result.

    Before:  a = embedding(x[:, 0], w); b = embedding(x[:, 0], w)
    After:   a = b = embedding(x[:, 0], w)

    Left alone: results that the graph returns, anything that is hooked or written to, repeats under
    another mode, such as `no_grad`, and those that lead to outputs which could each have their own backward.
    """
    lookups = {found.node for found in find_lookups(gm, context_of(gm)) if found.reason is None}
    effects = Effects(gm, lookups)
    upstream, downstream = set(lookups), set(lookups)
    trains: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # the outputs whose backward comes by a node
    for node in reversed(effects.nodes):
        if any(tensor.requires_grad for tensor in tensors_of(node)) or not tensors_of(node):
            trains[node].update(*({node} if user.op == "output" else trains[user] for user in node.users))
        if node in upstream:
            upstream.update(node.all_input_nodes)
    for node in effects.nodes:
        if name_of(node) in ON_THE_WAY | JOINS and downstream.intersection(node.all_input_nodes):
            downstream.add(node)

    first: dict[Hashable, fx.Node] = {}
    for node in effects.nodes:
        related = node.op != "placeholder" and (node in upstream or node in downstream)
        if related and not is_hooked(node) and effects.is_stable(node) and not effects.escapes(node):
            key = (effects.region[node], node.op, node.target, _key(node.args), _key(node.kwargs))
            kept = first.setdefault(key, node)
            if kept is not node and (trains[node] <= trains[kept] or trains[kept] <= trains[node]):
                trains[kept] |= trains[node]
                node.replace_all_uses_with(kept)
                gm.graph.erase_node(node)
    gm.recompile()
    return gm


def _key(argument: Any) -> Hashable:
    if isinstance(argument, dict):
        return tuple((name, _key(value)) for name, value in argument.items())
    if isinstance(argument, slice):
        return (slice, _key([argument.start, argument.stop, argument.step]))
    if isinstance(argument, list | tuple):
        return (isinstance(argument, tuple), *map(_key, argument))  # `x[0, 1]` is not `x[[0, 1]]`
    plain = isinstance(argument, int | float | complex | str)
    return repr(argument) if plain else id(argument)  # 1, 1.0 and True differ, as do 0.0 and -0.0
