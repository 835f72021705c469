"""Pieces of text that the terminal and the page share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any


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
