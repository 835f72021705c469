"""A report as text that fits a terminal, however many tables it has."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from ..utils.format import counted, grid, in_ms, named, place, printable
from . import findings, summary
from .summary import Data

_TABLE_LINES, _FINDINGS, _WIDTH, _NARROWEST = 16, 6, 100, 80
_LONGEST_NAME, _INDENT = 60, 8


def render(data: Data) -> str:
    width = max(min(shutil.get_terminal_size((_WIDTH, 0)).columns, _WIDTH), _NARROWEST)
    parts = [_wrapped(f"fxembed: {summary.headline(data)}", width), list(_tables(data, width))]
    if data["step"]:
        parts.append(grid(("in a step", "before", "after"), summary.step_lines(data), width, justify="right"))
    if data["world_size"] > 1:
        parts.append(grid(("on a rank", "least", "most"), _extremes(data["ranks"]), width, justify="right"))
    parts.append([line for remark in summary.remarks(data) for line in _wrapped(remark, width)])
    parts.append(list(_findings(data["findings"], width)))
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _tables(data: Data, width: int) -> Iterator[str]:
    if lines := summary.table_lines(data, _TABLE_LINES):
        rows = [summary.COLUMNS, *([_cut(line.cells[0]), *line.cells[1:]] for line in lines[:_TABLE_LINES])]
        columns = list(zip(*rows))
        if sum(max(map(len, column)) + 2 for column in columns) > width:  # names come before empty columns
            columns = [column for column in columns if set(column[1:]) != {"-"}]
        titles, *cells = zip(*columns)
        yield from grid(titles, cells, width)
    if rest := sum(len(line.paths) for line in lines[_TABLE_LINES:]):
        yield f"And {counted(rest, 'more table')}, which to_dict() and save_html() list."


def _extremes(ranks: Sequence[Data]) -> Iterator[Sequence[str]]:
    for title, key, show in summary.RANK_FIGURES:
        if key in ranks[0]:
            yield title, *(show(end(rank[key] for rank in ranks)) for end in (min, max))


def _findings(found: Sequence[Data], width: int) -> Iterator[str]:
    if found:
        yield "Left alone, most costly first:"
    for number, finding in enumerate(found[:_FINDINGS], 1):
        who = f"{_cut(named(finding['tables'], 2))}: " if finding["tables"] else ""
        yield from _wrapped(f"{who}{findings.title(finding)}", width, f"{number}. ")
        for label, text in _details(finding, width - _INDENT):
            yield from _wrapped(text, width, f"   {label}".ljust(_INDENT))
    if rest := len(found[_FINDINGS:]):
        yield f"And {rest:,} more, which to_dict() and save_html() list."


def _details(finding: Data, width: int) -> Iterator[tuple[str, str]]:
    if source := finding["source"]:
        yield "at", _cut(place(source), width)
        yield "", code if len(code := source["code"]) <= width else f"{code[: width - 3]}..."
    yield "fix", f"{finding['advice']}."
    if finding["cost_ms"]:
        yield "cost", f"roughly {in_ms(finding['cost_ms'])} a step"


def _wrapped(text: str, width: int, label: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )


def _cut(name: str, most: int = _LONGEST_NAME) -> str:
    """Long paths differ at their ends."""
    return name if len(name) <= most else f"...{name[3 - most :]}"
