"""What compiling and running leave behind for the report: each graph after each pass, and the last call.

A graph is kept as rows of plain tuples, which its stages share, and which hold no input or weight.
"""

import copy
import logging
import operator
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from ..utils.reasons import Reason

_logger = logging.getLogger(__name__)
_KEPT_META = ("example_value", "stack_trace", "nn_module_stack")


@dataclass(frozen=True, slots=True)
class Ref:
    name: str


def _ref(node: fx.Node) -> Any:
    return Ref(node.name)


class NodeRecord(NamedTuple):
    name: str
    op: str
    target: Any
    arguments: Any
    meta: dict[str, Any]

    @property
    def short_name(self) -> str:
        """Dynamo names an input by its whole way from the frame's locals."""
        if "parameter" in self.meta:
            return self.meta["parameter"] + ("_weight" if self.meta["is_table"] else "")
        name = self.meta.get("argument", self.name)
        return re.sub(r"^l_(kwargs_)?|_+$", "", name) if self.op == "placeholder" else name


class Snapshot(NamedTuple):
    rows: list[NodeRecord]
    attributes: dict[str, Any]

    def build(self) -> fx.GraphModule:
        graph, nodes = fx.Graph(), {}
        for row in self.rows:
            name, op, target, arguments, meta = row
            args, kwargs = fx.node.map_aggregate(arguments, lambda a: nodes[a.name] if type(a) is Ref else a)
            node = nodes[name] = graph.create_node(op, target, args, kwargs, row.short_name)
            node.meta.update(meta)
            if op == "placeholder":
                node.target = node.name
        parts = {name: a.build() if isinstance(a, Snapshot) else a for name, a in self.attributes.items()}
        return fx.GraphModule(parts, graph)


class History:
    """One captured graph, after each pass."""

    def __init__(self, method: str, options: Any) -> None:
        self.method, self.options = method, options
        self.stages: dict[str, Snapshot] = {}
        self.seconds: dict[str, float] = {}
        self.lookups: dict[str, str | None] = {}  # the stack trace of each table's first, by its name
        self.arguments: Sequence[str] = ()  # their names, if the graph is the whole method
        self.calls: set[int] = set()  # the `id` of each of its batched calls
        self.has_bare_lookups = False  # that no table module makes
        self.scores = False  # whether it has a fused product with a whole table
        self._inputs: dict[str, dict[str, Any]] = {}
        self._seen: dict[fx.Node, tuple[Any, Any, Any, NodeRecord]] = {}
        self._since = time.perf_counter()

    def keep(self, name: str, gm: fx.GraphModule, describe: Callable[[fx.Node], dict[str, Any]]) -> None:
        """`describe` gives what else to remember of an input."""
        seconds, label, repeat = time.perf_counter() - self._since, name, 1
        while label in self.stages:
            label = f"{name}_{(repeat := repeat + 1)}"
        self.stages[label], self.seconds[label] = self._snapshot(gm, describe), seconds
        _logger.debug("%s: %s, %d nodes, %.0f ms", self.method, label, len(gm.graph.nodes), seconds * 1e3)
        self._since = time.perf_counter()

    def close(self) -> None:
        self._seen.clear()

    def _argument(self, node: fx.Node) -> dict[str, Any]:
        found = re.fullmatch(r"l_args_(\d+)(_.*)", node.name)
        known = found and int(found[1]) < len(self.arguments)
        return {"argument": self.arguments[int(found[1])] + found[2]} if found and known else {}

    def _snapshot(self, gm: fx.GraphModule, describe: Callable[[fx.Node], dict[str, Any]]) -> Snapshot:
        rows, attributes = [], {}
        for node in gm.graph.nodes:
            seen = self._seen.get(node)
            now = node.target, node.args, node.kwargs
            if seen is None or not all(map(operator.is_, seen, now)):
                meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
                if node.op == "placeholder":  # an inner graph's are named as the outer one's
                    meta.update(self._inputs.setdefault(node.name, describe(node) or self._argument(node)))
                arguments = fx.map_arg(now[1:], _ref)
                seen = self._seen[node] = (*now, NodeRecord(node.name, node.op, node.target, arguments, meta))
            rows.append(seen[3])
            if node.op in ("call_module", "get_attr"):
                part = operator.attrgetter(node.target)(gm)
                if isinstance(getattr(part, "graph", None), fx.GraphModule):  # an input stage
                    part = part.graph
                if isinstance(part, fx.GraphModule):
                    part = self._snapshot(part, describe)
                elif isinstance(part, nn.Module):
                    part = copy.copy(part)  # later passes assign to its attributes
                attributes[node.target] = part
        return Snapshot(rows, attributes)


@dataclass
class CompileLog:
    """One captured method's."""

    method: str = "forward"
    arguments: Sequence[str] = ()  # the names of its positional ones
    notes: dict[Reason, str | None] = field(default_factory=dict)  # each with a stack trace, if it has one
    regroups: dict[Any, Any] = field(default_factory=dict)
    histories: list[History] = field(default_factory=list)
    ran: list[History] | None = None  # in the last call, if calls can be told apart
    eager_lookups: int = 0  # likewise
    exchanged: tuple[int, int] | None = None  # the last call's collectives and bytes, with its backward's
    as_written: dict[bool, Reason] = field(default_factory=dict)  # why, by whether gradients are on
    is_found: bool = False  # whether nobody named the method
    is_simulated: bool = False  # the passes see stores that hold nothing, so each graph runs as captured
