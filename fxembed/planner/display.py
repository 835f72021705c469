"""A plan as text that fits a terminal, however many tables and ranks it has."""

import math
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ..utils.format import grid, grouped, in_bytes, in_shape, named, printable

_TABLE_ROWS, _RANK_ROWS, _WIDTH = 30, 8, 120
_LONG_STEM = 20  # characters that all paths start with; more are printed only once
_TABLE_TITLES = "table", "shape", "kind", "ranks", "ms", "if replicated", "why"  # the last three: predicted
_RANK_TITLES = ("rank", "memory", "load, ms", "sends", "all-reduces")
Fields = dict[str, Any]


def render(data: dict[str, Any]) -> str:
    """Of `Plan.to_dict()`."""
    tables, ranks = data["tables"], data.get("ranks")
    sharded = sum(table["kind"] != "replicated" for table in tables.values())
    travel = f"; rows travel in {data['exchange_dtype']}" if data["exchange_dtype"] else ""
    lines = [
        f"fxembed: {sharded:,} of {len(tables):,} tables sharded, world size {data['world_size']:,}{travel}",
        "",
    ]
    stem = os.path.commonprefix(list(tables)).rpartition(".")[0]  # noqa: RUF071
    if len(stem) > _LONG_STEM:
        lines.append(f"In {printable(stem)}:")
        tables = {path.removeprefix(f"{stem}."): table for path, table in tables.items()}
    groups = _group_tables(tables)
    titles = _TABLE_TITLES if ranks else _TABLE_TITLES[:4]
    rows = (_table_row(paths, tables) for paths in groups[:_TABLE_ROWS])
    lines += grid(titles, rows, _WIDTH, unbroken=_TABLE_TITLES[1:-1])
    if rest := sum(map(len, groups[_TABLE_ROWS:])):
        lines.append(f"And {rest:,} more tables, which to_dict() lists.")
    if offloaded := [path for path, table in tables.items() if "offload" in table or "offload_ms" in table]:
        cost = sum(tables[path].get("offload_ms", 0) for path in offloaded)
        lines.append(
            f"Offloaded: {printable(named(offloaded, 3))}" + f", at {_ms(cost)} ms a step" * bool(ranks) + "."
        )
    if ranks:
        lines += ["", *grid(_RANK_TITLES, (_rank_row(g, ranks) for g in _group_ranks(ranks)), _WIDTH), ""]
        lines.append(
            f"Each rank has {in_bytes(data['memory'])} for tables. The figures are predicted, for a step."
        )
    return "\n".join(lines)


def _group_tables(tables: dict[str, Fields]) -> list[list[str]]:
    """By shape, or by the order of magnitude of their size."""
    groups = grouped(
        tables,
        lambda path: (tables[path]["kind"], tables[path].get("reason")),
        [lambda path: tuple(tables[path]["shape"]), lambda path: len(str(math.prod(tables[path]["shape"])))],
        _TABLE_ROWS,
    )
    if len(groups) == len(tables):
        return groups
    return sorted(groups, key=lambda paths: -max(math.prod(tables[path]["shape"]) for path in paths))


def _table_row(paths: list[str], tables: dict[str, Fields]) -> list[str]:
    group = [tables[path] for path in paths]
    shapes = {tuple(table["shape"]) for table in group}
    shape = in_shape(*shapes) if len(shapes) == 1 else "up to " + in_shape(max(shapes, key=math.prod))
    holders = sorted({rank for table in group for rank in table["ranks"]})
    row = [named(paths), shape, group[0]["kind"], _ranks(holders) or "all"]
    if "ms" in group[0]:
        row += [_ms(sum(table[key] for table in group)) for key in ("ms", "replicated_ms")]
        row.append(group[0]["reason"])
    return row


def _group_ranks(ranks: list[Fields]) -> list[range]:
    size = math.ceil(len(ranks) / _RANK_ROWS)
    return [range(len(ranks))[start : start + size] for start in range(0, len(ranks), size)]


def _rank_row(members: range, ranks: list[Fields]) -> list[str]:
    row = [_ranks(members)]
    for key, show in (
        ("memory", in_bytes),
        ("ms", _ms),
        ("bytes_sent", in_bytes),
        ("bytes_all_reduced", in_bytes),
    ):
        low, high = (show(end(ranks[rank][key] for rank in members)) for end in (min, max))
        row.append(low if low == high else f"{low} to {high}")
    return row


def _ranks(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return text if len(text) <= 11 else f"{len(ranks):,} ranks"


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
