"""A captured graph after each pass: as a real `fx.GraphModule`, as Python, and as a diff."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx

from ..compiler.history import History
from ..utils.format import near
from . import flow

_NOISE: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern, re.M), replacement)
    for pattern, replacement in [
        (r";  (\w+ = )+None$", ""),  # the freeing of each value after its last use
        (r"(?<=\w) : [\w.]+(?=[,)])", ""),  # the inputs' annotations
        (r"slice\(([-\w]+), ([-\w]+), None\)(?=[^=]*\]$)", lambda m: f"{m[1]}:{m[2]}".replace("None", "")),
        (r"(?<=\w)\[\(([^()]*:[^()]*)\)\]$", r"[\1]"),
        (r"\btorch\.nn\.functional\.|\btorch\._C\._nn\.", "F."),
        (r"\bfxembed_(?:\w+_lookups?|passes_read_features|jagged_(?:tensor|convert))_(?=\w+\()", ""),
    ]
]


class Graph(Mapping[str, fx.GraphModule]):
    """One captured graph: `graph["captured"]` is Dynamo's, and `graph[name]` is what that pass made of it.

    They are copies, so a change to one does not reach the model.
    """

    def __init__(self, history: History, ran: bool) -> None:
        self.method = history.method
        self.ran = ran  # in the last call
        self.seconds = dict(history.seconds)  # that each pass took
        self.snapshots = history.stages
        self._built: dict[str, fx.GraphModule] = {}

    def __getitem__(self, stage: str) -> fx.GraphModule:
        if stage not in self.snapshots:
            raise KeyError(f"This graph has no stage {stage!r}. {near(stage, self)}")
        if stage not in self._built:
            self._built[stage] = self.snapshots[stage].build()
        return self._built[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshots)

    def __len__(self) -> int:
        return len(self.snapshots)

    @property
    def last_pass(self) -> str:
        """The last stage that still shows the dense layers."""
        return next(stage for stage in reversed(self.snapshots) if stage != "inductor")

    def code(self, stage: str | None = None) -> str:
        """Readable Python, by default after the last pass."""
        return _code(self[self.last_pass if stage is None else stage], "forward")

    def diff(self, first: str | None = None, second: str | None = None, /) -> str:
        """A unified diff: of two stages; of what one pass did; or, with no name, of what all did."""
        if first is None:
            first, second = "captured", second or self.last_pass
        elif second is None:
            self[first]
            first, second = list(self)[max(list(self).index(first) - 1, 0)], first
        lines = (self.code(stage).splitlines() for stage in (first, second))
        return "\n".join(difflib.unified_diff(next(lines), next(lines), first, second, n=2, lineterm=""))

    def __str__(self) -> str:
        return self.code()

    def __repr__(self) -> str:
        return f"<graph of {self.method}: {', '.join(self)}>"


def _code(gm: fx.GraphModule, name: str) -> str:
    code = gm.code[gm.code.index("def forward(") :].replace("forward", name, 1).rstrip()
    for pattern, replacement in _NOISE:
        code = pattern.sub(replacement, code)
    parts = dict(gm.named_children())
    lines = []
    for line in code.splitlines():
        if (call := re.match(r"\s+\w+ = self\.(\w+)\(", line)) and (about := flow.about(parts.get(call[1]))):
            lines.append(f"    # {about}")
        lines.append(line)
    inner = [_code(part, path) for path, part in parts.items() if isinstance(part, fx.GraphModule)]
    return "\n\n".join(["\n".join(lines), *inner])
