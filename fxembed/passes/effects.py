"""Which nodes may be moved or merged, and which must stay in order."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx, nn

from ..torch_internals import is_random, storage_of, tree_leaves, was_written

_IN_PLACE = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"} | {
    "iand", "ior", "ixor", "ilshift", "irshift",
}  # fmt: skip
# Harmless methods that have no operator of their name.
_PURE = {
    "getattr",
    "long",
    "int",
    "float",
    "double",
    "half",
    "bfloat16",
    "bool",
    "type",
    "cpu",
    "cuda",
    "tensor",
    "array",
    "offsets",
    "lengths",
    "weights",
}
_CHECKS = ("_check", "_assert", "sym_constrain", "_log_api_usage")
_RESHAPES_IN_PLACE = {
    "squeeze_",
    "unsqueeze_",
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "resize_",
    "resize_as_",
    "as_strided_",
}
_SHAPE_QUERIES = {"size", "dim", "numel", "sym_size"}
_INPUTS = "the caller's tensors, which may overlap"


def example(node: Any) -> Any:
    """The fake value that a tracer recorded for a node, if any."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def name_of(node: fx.Node) -> str:
    """The called function's or method's bare name, such as "cat" for `torch.cat` and `aten.cat.default`."""
    if node.op == "call_function":
        return getattr(node.target, "__name__", "").split(".")[0]
    return str(node.target) if node.op == "call_method" else ""


def is_check(node: fx.Node) -> bool:
    return name_of(node).startswith(_CHECKS)


def real_users(node: fx.Node) -> list[fx.Node]:
    """Its users, but for the questions about its shape that Dynamo leaves behind with no use."""
    return [user for user in node.users if user.users or name_of(user) not in _SHAPE_QUERIES]


def reshaped_in_place(gm: fx.GraphModule) -> set[int]:
    """The ids of the example values that show a tensor's shape at the graph's end, not at its node."""
    return {id(example(node)) for node in gm.graph.nodes if name_of(node) in _RESHAPES_IN_PLACE}


class Effects:
    """A view of one graph as it stood. Build it anew after a rewrite."""

    def __init__(self, gm: fx.GraphModule, lookups: set[fx.Node]) -> None:
        self.nodes = list(gm.graph.nodes)
        self._inputs = {
            storage_of(tensor)
            for node in gm.graph.find_nodes(op="placeholder")
            for tensor in _tensors(node)
            if not isinstance(tensor, nn.Parameter) and tensor.dim()
        }
        self._memory = {node: {self._place(tensor) for tensor in _tensors(node)} for node in self.nodes}
        self.pure = {node for node in self.nodes if node in lookups or _is_pure(node)}
        self._written = {self._place(t) for node in self.nodes for t in _tensors(node) if was_written(t)}
        self._barriers = set()  # nothing moves past these: they switch modes, or write who knows where
        for node in self.nodes:
            changed = _changed_by(gm, node)
            self._written.update(*(self._memory[target] for target in changed))
            switches = node not in self.pure and node.op != "call_module" and not self._touched(node)
            if (switches and _is_switch(node)) or not all(self._memory[target] for target in changed):
                self._barriers.add(node)
        self._gm = gm
        self.outside = set().union(
            *(self._memory[node] for node in self.nodes if node.op in ("placeholder", "get_attr"))
        )
        self._escaping = self._touched(self.nodes[-1])
        self._blind_writes = any(not self._touched(node) and _changed_by(gm, node) for node in self._barriers)
        self.region, count = {}, 0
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
        name, changed = name_of(node), _changed_by(self._gm, node)
        plain = name in _IN_PLACE or (
            _is_in_place(name) and hasattr(torch.ops.aten, name) and not is_random(name)
        )
        return plain and all(self._memory[n] and not self._memory[n] & self.outside for n in changed)

    def escapes(self, node: fx.Node) -> bool:
        """Whether the graph returns the node's memory, which its caller might then write to."""
        if self._memory[node]:
            return bool(self._memory[node] & self._escaping - {_INPUTS})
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

    def _touched(self, node: fx.Node) -> set[Hashable]:
        return self._memory[node].union(*(self._memory[source] for source in node.all_input_nodes))

    def _place(self, tensor: Tensor) -> Hashable:
        return _INPUTS if storage_of(tensor) in self._inputs else storage_of(tensor)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def _is_switch(node: fx.Node) -> bool:
    """Of a call that has effects and no known tensors: whether it may change a mode, such as autocast."""
    name = name_of(node)
    takes_values = node.all_input_nodes and "exit" not in name
    return node.op == "call_function" and not is_check(node) and not takes_values


def _changed_by(gm: fx.GraphModule, node: fx.Node) -> list[fx.Node]:
    """The arguments that a call writes to by its very name or options."""
    name = name_of(node).removeprefix("wrapped_")
    module = gm.get_submodule(str(node.target)) if node.op == "call_module" else None
    targets = node.kwargs.get("out")
    if _is_in_place(name) or node.kwargs.get("inplace") or getattr(module, "inplace", False):
        targets = node.args[:1]
    elif name in ("embedding", "embedding_bag"):  # unless it is a covered lookup, it may have `max_norm`
        targets = (
            node.args[1:2] if len(node.args) > 3 and node.args[3] is not None and _is_python(node) else ()
        )
    nodes = [target for target in tree_leaves(targets) if isinstance(target, fx.Node)]
    return [target for target in nodes if example(target) is None or _tensors(target)]


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (
        name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    )


def _is_python(node: fx.Node) -> bool:
    return inspect.isfunction(node.target)


def _is_pure(node: fx.Node) -> bool:
    """Whether a node surely writes nothing and draws no random numbers."""
    if node.op in ("placeholder", "get_attr"):
        return True
    name = name_of(node).removeprefix("wrapped_")  # as Dynamo names NumPy's functions
    if (
        not name
        or _is_in_place(name)
        or "out" in node.kwargs
        or name.endswith("_norm")
        or "embedding" in name
    ):
        return False
    home = "torch" if node.op == "call_method" else (getattr(node.target, "__module__", None) or "torch")
    if home in ("_operator", "math") or home.startswith("fxembed.") or home.endswith(".fxembed"):
        return True
    if _is_python(node) and "inplace" in inspect.signature(node.target).parameters:  # type: ignore[arg-type]
        return False
    if home.split(".")[0] not in ("torch", "builtins"):
        return False
    if getattr(node.target, "namespace", "aten") != "aten" or is_check(node):
        return False
    return name in _PURE or name.endswith("Tensor") or (hasattr(torch.ops.aten, name) and not is_random(name))
