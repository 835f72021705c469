"""Pieces of messages, reports and plans: words, numbers, and grids that fit a terminal."""

import difflib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

GroupKey = Callable[[str], Hashable]


def near(word: object, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of the known words, or lists a few."""
    known = list(known)
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"Choose from {some(known)}." if known else "There are none."


def some(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def in_shape(shape: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in shape)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def named(paths: Sequence[str], most: int = 1) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(path or "(the model)" for path in paths[:most]) + more


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def in_ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.2g} ms"


def place(source: dict[str, Any]) -> str:
    """`file:line`, from the working directory or the package's top if it lies below one."""
    file = source["file"].rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{file}:{source['line']}"


def differences(
    ours: Mapping[str, str],
    here: str,
    theirs: Mapping[str, str],
    there: str,
    named: Callable[[str], str] = repr,
) -> str:
    """The first few, in words. Empty if there are none."""
    found = [
        f"{named(key)} is {ours.get(key, 'absent')} {here}, but {theirs.get(key, 'absent')} {there}"
        for key in {**ours, **theirs}
        if ours.get(key) != theirs.get(key)
    ]
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")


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
