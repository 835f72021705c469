from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from ..ops.lookup import TableBatchedLookup
from ..sharding import lookup as steps
from ..tables.store import PLAIN, Store
from ..tables.table import store_of
from .context import Context, context_of
from .lookups import arguments, find_lookups
from .nodes import calls_of


def shard(gm: fx.GraphModule) -> fx.GraphModule:
    """Turn each batched call that has sharded tables into the steps of one exchange.

    Before:  outputs = batched_lookup(tables, ids, offsets, weights)
    After:   request = route_ids(tables, ids, offsets, weights)
             outputs = wait_rows(send_rows(look_up_shards(wait_ids(send_ids(request)))), tables)

    With pruned tables, `map_ids` follows `wait_ids`.
    A sharded lookup that no call covers gets an exchange of its own. This pass always runs, after the rest.
    """
    context = context_of(gm)
    if all(store_of(tensor) is PLAIN for tensor in context.tensors.values()):
        return gm
    for node, stores in calls_with_stores(gm, context):
        mapping = [(steps.map_ids,)] if any(store.maps_ids for store in stores) else []
        start = [(steps.send_ids, False), (steps.wait_ids,), *mapping]
        rest = [(steps.look_up_shards,), (steps.send_rows,), (steps.wait_rows, node.args[0])]
        expand(gm, node, "route_ids", steps.RouteIds, [*start, *rest])
    for found in find_lookups(gm, context):
        if found.weight is not None and store_of(found.weight) is not PLAIN:
            node, given, lookup = found.node, arguments(found.node), found.lookup
            inputs = (given.get(key) for key in ("weight", "input", "offsets", "per_sample_weights"))
            node.args, node.kwargs = ((0, int(lookup.pooling), *lookup[2:]), *inputs), {}
            node.target = steps.look_up_alone
    gm.recompile()
    return gm


def calls_with_stores(gm: fx.GraphModule, context: Context) -> Iterator[tuple[Any, list[Store]]]:
    """The batched calls in which some table is not plain, each with its tables' stores."""
    for node in calls_of(gm, TableBatchedLookup):
        stores = [store_of(context.tensors[table]) for table in node.args[0] if table in context.tensors]
        if any(store is not PLAIN for store in stores):
            yield node, stores


def expand(
    gm: fx.GraphModule, node: Any, name: str, first: Callable[..., nn.Module], rest: list[Any]
) -> None:
    """Replace a batched call with a module that takes its arguments, then a chain of functions.

    Each of `rest` is a function, and the arguments that it takes after the result of the one before.
    """
    call: Any = gm.get_submodule(node.target)
    seen: dict[Any, int] = {}
    repeats = [seen.setdefault(key, at) for at, key in enumerate(zip(call.lookups, *node.args[1:]))]
    delattr(gm, node.target)
    gm.add_submodule(name := node.target.replace("batched_lookup", name), first(call, repeats))
    with gm.graph.inserting_before(node):
        step = gm.graph.call_module(name, node.args)
        for function, *others in rest:
            step = gm.graph.call_function(function, (step, *others))
    node.replace_all_uses_with(step)
    gm.graph.erase_node(node)
