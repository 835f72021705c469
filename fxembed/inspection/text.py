"""A report as text that fits a terminal, however many tables it has."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterable, Sequence
from typing import Any

from . import findings, summary
from .words import counted, in_ms, named, place, printable

_TABLE_LINES, _FINDINGS, _WIDTH, _NARROWEST = 16, 6, 100, 80
_LONGEST_NAME, _INDENT = 60, 8


def render(data: dict[str, Any]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    width = max(min(shutil.get_terminal_size((_WIDTH, 0)).columns, _WIDTH), _NARROWEST)
    console = Console(file=(out := io.StringIO()), width=width, color_system=None, force_jupyter=False)

    def say(text: str, label: str = "") -> None:
        indent = _INDENT if label.startswith(" ") else len(label) + bool(label)
        for line in Text(printable(text)).wrap(console, width - indent):
            out.write(f"{label:{indent}}{line.plain}\n")
            label = ""

    def show(titles: Sequence[str], rows: Iterable[Sequence[str]], justify: Any = "left") -> None:
        grid = Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
        for column in grid.columns:
            column.overflow, column.justify = "fold", justify if column is not grid.columns[0] else "left"
        for row in rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print()
        console.print(grid)

    say(f"fxembed: {summary.headline(data)}")
    if lines := summary.table_lines(data["tables"], _TABLE_LINES):
        rows = [summary.COLUMNS, *([_cut(line.cells[0]), *line.cells[1:]] for line in lines[:_TABLE_LINES])]
        columns = list(zip(*rows))
        if sum(max(map(len, column)) + 2 for column in columns) > width:  # names come before empty columns
            columns = [column for column in columns if set(column[1:]) != {"-"}]
        titles, *cells = zip(*columns)
        show(titles, cells)
    if rest := sum(len(line.paths) for line in lines[_TABLE_LINES:]):
        say(f"And {counted(rest, 'more table')}, which to_dict() and save_html() list.")
    if data["step"]:
        show(("in a step", "before", "after"), summary.step_lines(data), "right")
    if data["world_size"] > 1:
        show(("on a rank", "least", "most"), _extremes(data["ranks"]), "right")
    console.print()
    for remark in summary.remarks(data):
        say(remark)

    if found := data["findings"]:
        console.print()
        say("Left alone, most costly first:")
    for number, finding in enumerate(found[:_FINDINGS], 1):
        who = f"{_cut(named(finding['tables'], 2))}: " if finding["tables"] else ""
        say(f"{who}{findings.title(finding)}", f"{number}.")
        if source := finding["source"]:
            say(_cut(place(source), width - _INDENT), "   at")
            if code := source["code"]:
                say(code if len(code) <= width - _INDENT else f"{code[: width - _INDENT - 3]}...", "     ")
        say(f"{finding['advice']}.", "   fix")
        if finding["cost_ms"]:
            say(f"roughly {in_ms(finding['cost_ms'])} a step", "   cost")
    if rest := len(found[_FINDINGS:]):
        say(f"And {rest:,} more, which to_dict() and save_html() list.")
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).rstrip()


def _cut(name: str, most: int = _LONGEST_NAME) -> str:
    """Long paths differ at their ends."""
    return name if len(name) <= most else f"...{name[3 - most :]}"


def _extremes(ranks: Sequence[dict[str, Any]]) -> Iterable[Sequence[str]]:
    for title, key, show in summary.RANK_FIGURES:
        if key in ranks[0]:
            yield title, *(show(end(rank[key] for rank in ranks)) for end in (min, max))
