"""`Reason`: why something runs as before, or more slowly than it might."""

from dataclasses import dataclass

from .source import Source


@dataclass(frozen=True)
class Reason:
    """Made where the decision is, and shown by the report. Neither sentence has its full stop."""

    text: str
    advice: str
    source: Source | None = None  # the user's line, where no lookup or node tells it
    cost_ms: float | None = None  # in a step, where that does not follow from a table's size

    def __str__(self) -> str:
        return f"{self.text} ({self.source.file}:{self.source.line})" if self.source else self.text
