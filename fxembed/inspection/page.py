"""A report as HTML. Jinja escapes all text, and the page loads nothing."""

import base64
import functools
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

from ..utils import format
from . import findings, flow, summary
from .drawing import Drawing, draw
from .graphs import Graph

_TABLE_LINES, _MOST_GRAPHS, _MOST_BARS = 16, 8, 128
_REPEATS, _LONGEST_LINE = 3, 300  # more lines that differ only in their numbers, or characters, are folded


class Stage(NamedTuple):
    name: str
    calls: int
    ms: float
    drawing: Drawing | None  # None if the pass changed nothing
    runs: list[tuple[bool, list[str]]]  # of the diff's lines, each with whether it is folded


def render(data: dict[str, Any], graphs: Sequence[Graph], notebook: bool = False) -> str:
    """`notebook`: a fragment with no script, which leaves out the passes."""
    shown = graphs[: 1 if notebook else _MOST_GRAPHS]
    script = _asset("page.js")
    return _template().render(
        data=data,
        notebook=notebook,
        lines=summary.table_lines(data, _TABLE_LINES),
        every_table=[] if notebook else summary.table_lines(data, math.inf),
        graphs=[(g, _ends(g), [] if notebook else list(_stages(g))) for g in shown],
        more_graphs=len(graphs) - len(shown),
        charts=[
            _chart(data["ranks"], *figure) for figure in summary.RANK_FIGURES if figure[1] in data["ranks"][0]
        ],
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _ends(graph: Graph) -> list[tuple[str, int, Drawing]]:
    flows = (flow.operations(graph.snapshots[stage]) for stage in ("captured", graph.last_pass))
    return [(title, _calls(ops), draw(ops)) for title, ops in zip(("Before", "After"), flows)]


def _calls(ops: Sequence[flow.Op]) -> int:
    return sum(op.kind == "call" for op in ops)


def _stages(graph: Graph) -> Iterator[Stage]:
    for name, snapshot in graph.snapshots.items():
        if name == "captured":
            lines = [f" {line}" for line in graph.code(name).splitlines()]
        else:
            lines = graph.diff(name).splitlines()[3:]
        runs, ops = _fold(lines), flow.operations(snapshot)
        yield Stage(name, _calls(ops), graph.seconds[name] * 1e3, draw(ops) if runs else None, runs)


def _fold(lines: Sequence[str]) -> list[tuple[bool, list[str]]]:
    seen: Counter[str] = Counter()

    def is_repeat(line: str) -> bool:
        seen[form := re.sub(r"_?\d+", "", line)] += 1
        return seen[form] > _REPEATS

    runs = [(repeats, list(run)) for repeats, run in itertools.groupby(lines, is_repeat)]
    return [(repeats and len(run) > 2 * _REPEATS, run) for repeats, run in runs]


def _chart(ranks: Sequence[dict[str, Any]], title: str, key: str, show: Any) -> dict[str, Any]:
    """Where there are too many ranks for a bar each, a bar stands for the highest of several."""
    values = [rank[key] for rank in ranks]
    size, top, bars = math.ceil(len(values) / _MOST_BARS), max(values), []
    for start in range(0, len(values), size):
        part = values[start : start + size]
        name = f"ranks {start} to {start + len(part) - 1}: up to" if part[1:] else f"rank {start}:"
        bars.append((f"{name} {show(max(part))}", max(part) / (top or 1)))
    mean = sum(values) / len(values)
    return {"title": title, "bars": bars, "most": show(top), "mean": show(mean), "level": mean / (top or 1)}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


@functools.cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: round(value, 1) if isinstance(value, float) else value,
    )
    environment.globals.update(summary=summary, text=format, title=findings.title, in_bytes=format.in_bytes)
    environment.globals.update(LONGEST_LINE=_LONGEST_LINE)
    return environment.from_string(_asset("page.html"))
