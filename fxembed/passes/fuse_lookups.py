from collections import defaultdict
from typing import Any

import networkx as nx
from torch import fx

from ..ops.input_stage import IDS_FROM_THE_BATCH
from ..ops.lookup import TableBatchedLookup
from ..ops.spec import Output
from ..utils.reasons import Reason
from .context import context_of
from .dependencies import why_late
from .effects import Effects
from .lookups import Found, arguments, find_lookups
from .nodes import add_module, hand_over, name_of, results_of
from .purity import draws_random_numbers


def fuse_lookups(gm: fx.GraphModule) -> fx.GraphModule:
    """Replace lookups that do not depend on each other, and share a device and dtype, with one call.

    Before:  a = embedding(i, user); b = embedding_bag(j, item, offsets)
    After:   a, b = batched_lookup([user, item], [i, j], [None, offsets], [None, None])

    Other nodes move only as far as needed, and never past a write to what they read, a change of
    mode, or (if they draw random numbers) each other. What is not covered stays, and is reported.
    """
    context, covered = context_of(gm), {}
    for found in find_lookups(gm, context):
        if found.reason is None:
            covered[found.node] = found
        else:
            context.leave_alone(found.name, found.weight, found.reason)
    effects = Effects(gm, covered)
    order = effects.order()

    # Ids that can be sent a batch early must not wait for those that cannot.
    late = why_late(effects, context, set()) if context.has_sharded_tables() else {}
    depth: dict[fx.Node, int] = {}  # the most lookups on any path to a node, itself included
    groups: dict[Any, list[Found]] = defaultdict(list)
    for node in effects.nodes:
        depth[node] = max((depth[before] for before in order.predecessors(node)), default=0)
        if (lookup := covered.get(node)) and (weight := lookup.weight) is not None:
            depth[node] += 1
            waits = any(source in late for source in (lookup.ids, lookup.offsets, lookup.weights))
            groups[depth[node], effects.region[node], weight.device, weight.dtype, waits].append(lookup)

    for group in list(groups.values())[1:]:
        why, advice = _why_apart(found := group[0], groups, depth, effects)
        context.note(Reason(f"{found.name} is in a further batched call: {why}", advice), found.node)

    # Let each group's first node stand for it, and run everything as early in the program as it may.
    leader = {found.node: group[0].node for group in groups.values() for found in group}
    merged = nx.DiGraph((leader.get(a, a), leader.get(b, b)) for a, b in order.edges)
    position = {node: at for at, node in enumerate(effects.nodes)}
    for node in nx.lexicographical_topological_sort(merged, key=position.get):
        if node.op != "output":
            effects.nodes[-1].prepend(node)
    for group in groups.values():
        _replace(gm, group, context.kernel)
    gm.recompile()
    return gm


def _why_apart(
    found: Found, groups: dict[Any, list[Found]], depth: dict[fx.Node, int], effects: Effects
) -> tuple[str, str]:
    """With the advice."""
    _, region, device, dtype, _ = next(iter(groups))
    if effects.region[found.node] != region:
        advice = "Look all tables up under one mode, and detach() a result that needs no gradient"
        return "a change of mode, such as no_grad or autocast, comes between", advice
    if depth[found.node] > 1:
        sources = nx.ancestors(
            nx.DiGraph((s, n) for n in effects.nodes for s in n.all_input_nodes), found.node
        )
        waited_for = [
            n for n in effects.nodes[: effects.nodes.index(found.node)] if depth[n] and n not in effects.pure
        ]
        advice = "If the ids need no rows, work them out before the first lookup"
        if not waited_for or any(other.node in sources for group in groups.values() for other in group):
            return "its ids depend on an earlier lookup", advice
        what = "draws random numbers" if draws_random_numbers(waited_for[0]) else "may have a side effect"
        return f"it must wait for `{name_of(waited_for[0])}`, which takes earlier rows and {what}", advice
    if found.weight is not None and (found.weight.device, found.weight.dtype) == (device, dtype):
        return "of the two calls' ids, only one's can be sent a batch early", IDS_FROM_THE_BATCH
    return f"the first call is for {dtype} tables on {device}", "Give all tables one dtype and device"


def _replace(gm: fx.GraphModule, group: list[Found], kernel: str) -> None:
    tables = {id(found.weight): found for found in group}
    index = {key: at for at, key in enumerate(tables)}
    module = TableBatchedLookup(
        [found.name for found in tables.values()],
        [found.lookup._replace(table=index[id(found.weight)]) for found in group],
        [Output((at,)) for at in range(len(group))],
        kernel,
    )
    name = add_module(gm, "batched_lookup", module)
    # Read afresh, since a lookup's ids may be the result of a group that has been replaced by now.
    current = [arguments(found.node) for found in group]
    with gm.graph.inserting_before(group[0].node):
        inputs = ([given.get(key) for given in current] for key in ("input", "offsets", "per_sample_weights"))
        call = gm.graph.call_module(name, ([found.table for found in tables.values()], *inputs))
        results = results_of(call, len(group))
    for found, result in zip(group, results):
        hand_over(found.node, result)
        gm.graph.erase_node(found.node)
