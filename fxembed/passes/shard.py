from __future__ import annotations

from typing import Any

from torch import fx

from ..lookup import TableBatchedLookup
from ..sharding import lookup as steps
from ..sharding.tensor import Sharded
from .context import context_of
from .lookups import arguments, find_lookups


def shard(gm: fx.GraphModule) -> fx.GraphModule:
    """Turn each batched call that has sharded tables into the steps of one exchange.

    Before:  outputs = batched_lookup(tables, ids, offsets, weights)
    After:   request = route_ids(tables, ids, offsets, weights)
             outputs = wait_rows(send_rows(look_up_shards(wait_ids(send_ids(request)))), tables)

    A sharded lookup that no call covers gets an exchange of its own. This pass always runs, after the rest.
    """
    context = context_of(gm)
    if not context.has_sharded_tables():
        return gm
    alone = {found.node: found for found in find_lookups(gm, context) if isinstance(found.weight, Sharded)}
    for node in list(gm.graph.nodes):
        call = gm.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(call, TableBatchedLookup):
            if any(isinstance(context.tensors.get(table), Sharded) for table in node.args[0]):
                _expand(gm, node, call)
        elif node in alone:
            given, lookup = arguments(node), alone[node].lookup
            inputs = (given.get(key) for key in ("weight", "input", "offsets", "per_sample_weights"))
            node.args, node.kwargs = ((0, int(lookup.pooling), *lookup[2:]), *inputs), {}
            node.target = steps.look_up_alone
    gm.recompile()
    return gm


def _expand(gm: fx.GraphModule, node: Any, call: TableBatchedLookup) -> None:
    first: dict[Any, int] = {}
    repeats = [first.setdefault(key, at) for at, key in enumerate(zip(call.lookups, *node.args[1:]))]
    name = node.target.replace("batched_lookup", "route_ids")
    delattr(gm, node.target)
    gm.add_submodule(name, steps.RouteIds(call, repeats))
    with gm.graph.inserting_before(node):
        step = gm.graph.call_function(steps.send_ids, (gm.graph.call_module(name, node.args), False))
        for function in (steps.wait_ids, steps.look_up_shards, steps.send_rows):
            step = gm.graph.call_function(function, (step,))
        node.replace_all_uses_with(gm.graph.call_function(steps.wait_rows, (step, node.args[0])))
    gm.graph.erase_node(node)
