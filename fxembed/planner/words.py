"""Pieces of messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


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
