"""A graph as boxes and arrows. Repeats share a box. Graphviz places the boxes, and sees no text."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
from torch import Tensor

from ..utils.format import named, place, printable
from ..utils.source import source_in
from . import findings, flow
from .flow import Op

_MOST_BOXES = 60
_LONGEST = 38  # characters in a line of a box
_TITLE, _DETAIL = 7.9, 6.7  # the widths of a character, in the page's fonts
_POINTS = 72  # to the inch, in which Graphviz takes sizes
_MARGIN, _LABEL = 12, 60  # around a stage's boxes, and on their left for its name


@dataclass
class Box:
    kind: str
    stage: str
    title: str
    count: int
    detail: str
    tip: str
    width: float
    height: float
    x: float = 0  # of its centre
    y: float = 0


@dataclass
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[str, str]]  # an SVG path, and the points of its head
    stages: list[tuple[str, float, float, float, float]]  # a name, with x, y, width and height


def draw(ops: Sequence[Op]) -> Drawing:
    import pygraphviz

    groups = _collapse([op for op in ops if _is_shown(op)])
    boxes = list(map(_box, groups))
    number = {op: at for at, group in enumerate(groups) for op in group}
    edges = {(number[source], at): None for op, at in number.items() for source in _drawn_from(op, number)}
    edges = {(a, b): None for a, b in edges if a != b}
    levels = _levels(boxes, list(edges))
    graph = pygraphviz.AGraph(directed=True, nodesep=0.2, ranksep=0.27)
    for at, box in enumerate(boxes):
        size = {"width": box.width / _POINTS, "height": box.height / _POINTS}
        graph.add_node(at, label="", shape="box", fixedsize=True, **size)
    for a, b in edges:
        graph.add_edge(a, b, arrowsize=0.6, constraint=levels[a] < levels[b])
    spine = [f"level {level}" for level in range(max(levels) + 1)]  # unseen, it keeps the levels in order
    graph.add_nodes_from(spine, label="", shape="point", width=0.01)
    graph.add_edges_from(list(itertools.pairwise(spine)), style="invis")
    for level, mark in enumerate(spine):
        graph.add_subgraph(
            [mark, *(at for at in range(len(boxes)) if levels[at] == level)], mark, rank="same"
        )
    layout = json.loads(graph.draw(format="json0", prog="dot"))

    *_, width, top = _numbers(layout["bb"])
    top += _MARGIN
    for item in layout["objects"]:
        if item["name"].isdecimal():
            box, (x, y) = boxes[int(item["name"])], _numbers(item["pos"])
            box.x, box.y = x + _LABEL, top - y
    arrows = [_arrow(edge["pos"], top) for edge in layout.get("edges", ()) if edge.get("style") != "invis"]
    width, stages = width + _LABEL + 2 * _MARGIN, []
    for stage in flow.STAGES:
        if ys := [box.y + side * box.height / 2 for box in boxes if box.stage == stage for side in (-1, 1)]:
            stages.append((stage, 0.0, min(ys) - _MARGIN, width, max(ys) - min(ys) + 2 * _MARGIN + 2))
    return Drawing(width, top + _MARGIN + 2, boxes, arrows, stages)


def _levels(boxes: Sequence[Box], edges: Sequence[tuple[int, int]]) -> list[int]:
    """Each box's row. The stages lie one below the other, with an empty row between."""
    levels, first = [0] * len(boxes), 0
    for stage in flow.STAGES:
        members = {at for at, box in enumerate(boxes) if box.stage == stage}
        graph = nx.DiGraph((a, b) for a, b in edges if a < b and {a, b} <= members)  # repeats make cycles
        graph.add_nodes_from(members)
        rows = list(nx.topological_generations(graph))
        for at in (at for row in reversed(rows) for at in row):  # as near to its users as it can be
            levels[at] = min((levels[user] for user in graph[at]), default=first + len(rows)) - 1
        first += len(rows) + bool(rows)
    return levels


def _is_shown(op: Op) -> bool:
    """A layer's parameters are named in its own box."""
    if op.kind == "call":
        return flow.has_tensors(op)
    return op.kind == "output" or (op.kind != "parameter" and isinstance(op.value, Tensor) and bool(op.users))


def _drawn_from(op: Op, shown: dict[Op, Any]) -> list[Op]:
    return [s for s in op.sources if s in shown and not (s.kind == "table" and op.stage == "input")]


def _collapse(ops: Sequence[Op]) -> list[list[Op]]:
    """As finely as fits: the same call on alike inputs; the same call at the same line; the same call."""
    keys: list[Callable[[Op, frozenset[int]], Hashable]] = [
        lambda op, sources: (_line(op), sources),
        lambda op, sources: sources,
        lambda op, sources: _line(op),
        lambda op, sources: None,
    ]
    for key in keys:
        number: dict[Op, int] = {}
        numbers: dict[Hashable, int] = {}
        groups = defaultdict(list)
        for op in ops:
            if op.kind == "call":
                name = op.name, flow.about(op.module)
                identity: Hashable = (
                    name,
                    key(op, frozenset(number[source] for source in _drawn_from(op, number))),
                )
            else:
                users = frozenset((user.name, key(user, frozenset())) for user in op.users)
                identity = op.kind, users
            number[op] = numbers.setdefault((op.stage, identity), len(numbers))
            groups[number[op]].append(op)
        if len(groups) <= _MOST_BOXES:
            break
    return list(groups.values())


def _line(op: Op) -> str | None:
    return op.row.meta.get("stack_trace")


def _box(group: Sequence[Op]) -> Box:
    first, names = group[0], list(dict.fromkeys(op.name for op in group))
    layers = [
        s.name.rpartition(".")[0] or s.name for op in group for s in op.sources if s.kind == "parameter"
    ]
    shapes = list(dict.fromkeys(_shape(op.value) for op in group if isinstance(op.value, Tensor)))
    shape = shapes[0] + ", …" * (len(shapes) > 1) if shapes else ""
    title = _cut(names[0] + ", …" * (len(names) > 1))
    layer = named(list(dict.fromkeys(layers)))
    detail = _cut(flow.about(first.module) or " → ".join(filter(None, (layer, shape))))
    tip = [named(names, 12), layer, "; ".join(shapes[:6])]
    if first.kind == "call" and (source := findings.described(source_in(_line(first)))):
        tip += [place(source), source["code"]]
    count = len(f" x{len(group):,}") * (len(group) > 1)
    width = 20 + max((len(title) + count) * _TITLE, len(detail) * _DETAIL)
    kind = "ours" if flow.about(first.module) or (first.stage == "sparse" and not first.is_lookup) else "call"
    kind = "ours" if first.name == "send_ids" else kind
    kind = kind if first.kind == "call" else first.kind
    text = "\n".join(map(printable, filter(None, tip)))
    return Box(kind, first.stage, title, len(group), detail, text, width, 40 if detail else 26)


def _shape(value: Tensor) -> str:
    sizes = (f"{size:,}" if isinstance(size, int) else "n" for size in value.shape)
    return " x ".join(sizes) or "scalar"


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST else f"…{text[1 - _LONGEST :]}"


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?[\d.]+(?:e[-+]?\d+)?", text)]


def _arrow(spline: str, top: float) -> tuple[str, str]:
    """Graphviz gives the head's tip, then the curve's control points, with y upwards."""
    numbers = _numbers(spline)
    tip, *curve = [(x + _LABEL, top - y) for x, y in zip(numbers[::2], numbers[1::2])]
    (x, y), angle = curve[-1], math.atan2(tip[1] - curve[-1][1], tip[0] - curve[-1][0])
    dx, dy = -3 * math.sin(angle), 3 * math.cos(angle)
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in curve)
    head = " ".join(f"{x:.1f},{y:.1f}" for x, y in (tip, (x + dx, y + dy), (x - dx, y - dy)))
    return f"M{start} C{' '.join(rest)}", head
