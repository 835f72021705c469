"""Tables of text that fit a terminal, for reports and plans."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from .format import printable

GroupKey = Callable[[str], Hashable]


def grid(
    titles: Sequence[str],
    rows: Iterable[Sequence[str]],
    width: int,
    *,
    justify: Any = "left",
    unbroken: Collection[str] = (),
) -> list[str]:
    """Its lines. `justify` is for all columns but the first, and `unbroken` names those that never fold."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*titles, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
    for at, (column, title) in enumerate(zip(table.columns, titles)):
        column.overflow, column.no_wrap, column.justify = "fold", title in unbroken, justify if at else "left"
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=(out := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in out.getvalue().splitlines()]


def grouped(
    paths: Collection[str], alike: GroupKey, keys: Iterable[GroupKey], most: float
) -> list[list[str]]:
    """As finely as fits `most` lines: singly, or by `alike` and each key in turn, or by `alike` alone."""
    groups = [[path] for path in paths]
    for key in (*keys, alike):
        if len(groups) <= most:
            break
        by_key = defaultdict(list)
        for path in paths:
            by_key[alike(path), key(path)].append(path)
        groups = list(by_key.values())
    return groups
