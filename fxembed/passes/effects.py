"""Which nodes may be moved or merged, and which must stay in order."""

from collections import defaultdict
from collections.abc import Collection, Hashable

import networkx as nx
from torch import Tensor, fx, nn

from ..torch_internals import storage_of, was_written
from .nodes import tensors_of
from .purity import changed_by, is_pure, may_switch_modes, only_writes

_INPUTS = "the caller's tensors, which may overlap"


class Effects:
    """A view of one graph as it stood. Build it anew after a rewrite.

    `harmless` are nodes that are pure although their names do not show it, such as covered lookups.
    """

    def __init__(self, gm: fx.GraphModule, harmless: Collection[fx.Node] = ()) -> None:
        self.nodes = list(gm.graph.nodes)
        self.pure = {node for node in self.nodes if node in harmless or is_pure(node)}
        tensors = {node: tensors_of(node) for node in self.nodes}
        self._inputs = {
            storage_of(tensor)
            for node in gm.graph.find_nodes(op="placeholder")
            for tensor in tensors[node]
            if not isinstance(tensor, nn.Parameter) and tensor.dim()
        }
        self._memory = {node: set(map(self._place, tensors[node])) for node in self.nodes}
        self.outside = set().union(
            *(self._memory[n] for n in self.nodes if n.op in ("placeholder", "get_attr"))
        )
        self._escaping = self._touched(self.nodes[-1]) - {_INPUTS}

        self._changed = {node: changed_by(gm, node) for node in self.nodes}
        self._written = {self._place(t) for node in self.nodes for t in tensors[node] if was_written(t)}
        self._written.update(*(self._memory[n] for changed in self._changed.values() for n in changed))
        self._barriers = set(filter(self._is_barrier, self.nodes))
        self._blind_writes = any(self._changed[node] and not self._touched(node) for node in self._barriers)
        self.region, count = {}, 0  # how many barriers have come by each node
        for node in self.nodes:
            self.region[node] = count = count + (node in self._barriers)

    def is_stable(self, node: fx.Node) -> bool:
        """Whether nothing in the graph writes to what the node reads or returns."""
        return node in self.pure and not self._blind_writes and not self._touched(node) & self._written

    def reads_stable(self, node: fx.Node) -> bool:
        """Whether nothing in the graph writes to what the node reads."""
        return not any(self._memory[source] & self._written for source in node.all_input_nodes)

    def contested(self, node: fx.Node) -> set[Hashable]:
        """The memory that the node reads or returns, and that something in the graph writes to."""
        return self._touched(node) & self._written

    def writes_own_memory(self, node: fx.Node) -> bool:
        """Whether all that makes it impure is a write to a tensor that the graph itself has made."""
        written = [self._memory[target] for target in self._changed[node]]
        return only_writes(node) and all(memory and not memory & self.outside for memory in written)

    def escapes(self, node: fx.Node) -> bool:
        """Whether the graph returns the node's memory, which its caller might then write to."""
        if self._memory[node]:
            return bool(self._memory[node] & self._escaping)
        return any(user.op == "output" for user in node.users)

    def order(self) -> nx.DiGraph:
        """An edge from each node to those that must run after it."""
        edges: list[tuple[fx.Node | None, fx.Node]] = []
        last_effect = last_barrier = None
        since_barrier: list[fx.Node] = []
        writer: dict[Hashable, fx.Node] = {}
        readers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in self.nodes:
            edges += [(before, node) for before in (*node.all_input_nodes, last_barrier)]
            if node not in self.pure:
                edges.append((last_effect, node))
                last_effect = node
            for place in self._touched(node) & self._written:
                edges.append((writer.get(place), node))
                if node in self.pure:
                    readers[place].append(node)
                else:
                    edges += [(reader, node) for reader in readers.pop(place, ())]
                    writer[place] = node
            if node in self._barriers or node.op == "output":
                edges += [(before, node) for before in since_barrier]
                last_barrier, since_barrier = node, []
            else:
                since_barrier.append(node)
        graph = nx.DiGraph(edge for edge in edges if edge[0] is not None)
        graph.add_nodes_from(self.nodes)
        return graph

    def _is_barrier(self, node: fx.Node) -> bool:
        """Whether nothing may move past it, since it switches modes or writes who knows where."""
        if not all(self._memory[target] for target in self._changed[node]):
            return True
        return node not in self.pure and not self._touched(node) and may_switch_modes(node)

    def _touched(self, node: fx.Node) -> set[Hashable]:
        return self._memory[node].union(*(self._memory[source] for source in node.all_input_nodes))

    def _place(self, tensor: Tensor) -> Hashable:
        return _INPUTS if storage_of(tensor) in self._inputs else storage_of(tensor)
