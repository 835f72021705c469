from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ..ops.input_stage import IDS_FROM_THE_BATCH, InputStage, PrefetchRows
from ..ops.lookup import CheckIds, TableBatchedLookup
from ..sharding.lookup import RouteIds
from ..tables.memory import ON_DEVICE
from ..tables.table import TableStatus, register
from ..utils.reasons import Reason
from .context import context_of
from .dependencies import why_late
from .effects import Effects
from .nodes import add_module, calls_of, example
from .schedule import exchanges
from .subgraph import outline

_IN_ANOTHER = Reason(
    "only one exchange of a forward pass goes early, and it is in another",
    "Make all lookups independent, and give all tables one dtype",
)


def stage(gm: fx.GraphModule) -> fx.GraphModule:
    """Move all that the ids need into one node at the graph's start, which a pipeline can run a batch early.

    Before:  h = bottom(x); i = hash(ids) % rows; request = route_ids(tables, [i]); ...
    After:   request, = input_stage(tables, ids); h = bottom(x); ...

    Left where they are: nodes that need a trained tensor, draw random numbers or have side effects, and the
    routing for any exchange but one. It runs on models that are sharded or have a pipeline.
    """
    context = context_of(gm)
    if context.to_stage is not gm.graph:
        return gm
    calls = calls_of(gm, TableBatchedLookup | CheckIds)
    if not calls:
        return gm
    routes = {node for node, module in calls.items() if isinstance(module, RouteIds)}
    effects = Effects(gm, calls)
    late, units = why_late(effects, context, routes), exchanges(gm)
    free = (unit for unit in units if unit[0] in routes and unit[0] not in late)
    first: Any = next((unit for unit in free if unit is units[0] or not effects.region[unit[0]]), [None])

    wanted = {first[0]}
    reasons: dict[TableStatus, Reason | None] = {}
    offloaded = []
    for node, module in calls.items():
        call = module if isinstance(module, TableBatchedLookup) else module.call
        for lookup, *inputs in zip(call.lookups, *node.args[1:]):
            need = next((late[source] for source in (*inputs, *routes & {node}) if source in late), None)
            reason = Reason(f"its ids need {need}", IDS_FROM_THE_BATCH) if need else None
            if node in routes and node is not first[0]:
                reason = reason or _IN_ANOTHER
            wanted.update(source for source in inputs if source not in late)
            table = register(weight := context.tensors[node.args[0][lookup.table]], call.names[lookup.table])
            if table.store.memory is not ON_DEVICE and node not in routes and inputs[0] not in late:
                offloaded.append((weight, inputs[0]))
            status = table.status
            reasons[status] = reason or reasons.get(status)

    early = _needed_by(wanted, effects, late)
    with gm.graph.inserting_before(effects.nodes[-1]):
        for weight, ids in offloaded:
            early.append(gm.graph.call_module(add_module(gm, "prefetch_rows", PrefetchRows(weight)), (ids,)))
    last = _extract(gm, early, first[0], list(reasons.items()))
    if units and first is not units[0]:
        for node in reversed(first[1:]):
            last.append(node)
    gm.recompile()
    return gm


def _needed_by(wanted: set[Any], effects: Effects, late: dict[fx.Node, str]) -> list[fx.Node]:
    """In order, with the earlier nodes that have to do with any memory that is written in place."""
    early = []
    places: set[Hashable] = set()
    for node in reversed(effects.nodes):
        is_free = node.op != "placeholder" and node not in late
        if is_free and (node in wanted or effects.contested(node) & places):
            early.append(node)
            wanted.update(node.all_input_nodes)
            places |= effects.contested(node)
    return early[::-1]


def _extract(gm: fx.GraphModule, early: list[fx.Node], route: fx.Node | None, reasons: list[Any]) -> fx.Node:
    """Returns the last of the nodes that take their place."""
    given, sizes = list(gm.graph.find_nodes(op="placeholder")), []
    start = next(node for node in gm.graph.nodes if node.op != "placeholder")
    read = list(dict.fromkeys(s for node in early for s in node.all_input_nodes if s.op == "placeholder"))
    for source in read:
        if size := next(_sizes_equal_to(source, [*read, *given]), None):
            with gm.graph.inserting_before(start):
                sizes.append(gm.graph.call_method("size", size))
            source.replace_all_uses_with(sizes[-1], early.__contains__)
    routes = [route] if route else []
    last = outline(
        gm, sizes + early, "input_stage", lambda g, _: InputStage(g, reasons, bool(route)), start, routes
    )
    if route is not None:
        delattr(gm, str(route.target))
    return last


def _sizes_equal_to(node: fx.Node, tensors: list[fx.Node]) -> Iterator[tuple[fx.Node, int]]:
    """Dynamo passes a size that varies as an input of its own, which no batch has a place for."""
    if isinstance(size := example(node), torch.SymInt):
        for tensor in tensors:
            shape = value.shape if isinstance(value := example(tensor), Tensor) else ()
            yield from ((tensor, axis) for axis, other in enumerate(shape) if str(other) == str(size))
