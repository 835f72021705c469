"""Cutting nodes out of a graph, to be run by one call."""

from collections.abc import Callable, Sequence

from torch import fx, nn

from .nodes import results_of


def outline(
    gm: fx.GraphModule,
    nodes: Sequence[fx.Node],
    name: str,
    wrap: Callable[[fx.GraphModule, list[fx.Node]], nn.Module],
    before: fx.Node,
    first: Sequence[fx.Node] = (),
) -> fx.Node:
    """Replace the nodes with a call of `wrap(subgraph, inputs)`, and return the last node that this adds.

    `first` are the inputs and outputs that are to lead the others. If `wrap` raises, nothing has changed.
    """
    inside, graph = set(nodes), fx.Graph()
    sources = (source for node in nodes for source in node.all_input_nodes)
    inputs = [node for node in dict.fromkeys([*first, *sources]) if node not in inside]
    outputs = [n for n in dict.fromkeys([*first, *nodes]) if n in inside and not inside.issuperset(n.users)]
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta.update(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))

    gm.add_submodule(name, wrap(fx.GraphModule(gm, graph), inputs))
    with gm.graph.inserting_before(before):
        results = results_of(call := gm.graph.call_module(name, tuple(inputs)), len(outputs))
    for node, result in zip(outputs, results):
        node.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(nodes):
        gm.graph.erase_node(node)
    return [call, *results][-1]
