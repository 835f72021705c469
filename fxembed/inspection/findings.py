"""Whatever was left alone: why, at which of the user's lines, what to change, and roughly what it costs."""

import inspect
import linecache
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..compiler.capture import UNCAPTURED
from ..planner import hardware
from ..tables.table import DENSE_ELSEWHERE, NO_PIPELINE, Table
from ..tables.weight import local_of
from ..utils.reasons import Reason
from ..utils.source import Source, source_in

_TITLES = {"lookup": "Lookup not fused: ", "update": "Update not fused: ", "overlap": "Not overlapped: "}
_TITLES["weight"] = "Weight gathered: "
NEVER_LOOKED_UP = Reason("it is never looked up, only read as a whole", "")
_CALL_MS = 0.05  # an operator's call, with its backward
_PASSES = {"lookup": 10, "update": 8, "weight": 8}  # over the whole table, in a step that forms its gradient


@dataclass
class Subject:
    """A table, as the report found it."""

    weight: Tensor
    module: nn.Module | None
    table: Table
    reason: Reason | None  # why its lookups are not fused
    looked_up_at: Source | None


def find(
    model: nn.Module, subjects: Mapping[str, Subject], notes: Mapping[Reason, str | None]
) -> list[dict[str, Any]]:
    """Most costly first. Tables with the same trouble at the same line share a finding."""
    found: dict[tuple[str, Reason, Source | None], dict[str, Any]] = {}

    def add(topic: str, reason: Reason, source: Source | None, ms: float, paths: Iterable[str]) -> None:
        if (key := (topic, reason, source)) not in found:
            found[key] = {"topic": topic, "tables": [], "reason": reason.text, "advice": reason.advice}
            found[key].update(source=described(source), cost_ms=0.0)
        finding = found[key]
        finding["tables"] += paths
        ms = ms if reason.cost_ms is None else reason.cost_ms
        finding["cost_ms"] = ms if topic == "overlap" else finding["cost_ms"] + ms  # all share one wait

    for path, subject in subjects.items():
        for topic, reason, source in _troubles(subject):
            if reason is NO_PIPELINE:  # no lookup is to blame
                source = _definition(model, "")
            source = source or subject.looked_up_at or _definition(model, path)
            add(topic, reason, source, _cost(topic, subject), [path])
    for note, stack_trace in notes.items():
        add("graph", note, note.source or source_in(stack_trace) or _definition(model, ""), _CALL_MS, [])
    return sorted(found.values(), key=lambda finding: -finding["cost_ms"])


def title(finding: Mapping[str, Any]) -> str:
    return f"{_TITLES.get(finding['topic'], '')}{finding['reason'].rstrip('.')}."


def described(source: Source | None) -> dict[str, Any] | None:
    return source and {"file": source.file, "line": source.line, "code": linecache.getline(*source).strip()}


def why_no_row_updates(subject: Subject) -> Reason | None:
    """In its last step; or before the first, as far as can be told."""
    status = subject.table.status
    if status.update_reason is DENSE_ELSEWHERE and subject.reason and subject.reason.cost_ms is None:
        return subject.reason
    return status.read_whole if status.update_fused is None else status.update_reason


def _troubles(subject: Subject) -> Iterator[tuple[str, Reason, Source | None]]:
    status, why = subject.table.status, why_no_row_updates(subject)
    if subject.reason and subject.reason is not NEVER_LOOKED_UP:
        yield "lookup", subject.reason, source_in(status.eager_at)
        if subject.reason.cost_ms is None:  # torch does its lookups, so the rest follows
            return
    elif status.eager_at and status.sharding in (None, "replicated"):  # besides its batched lookups
        yield "lookup", UNCAPTURED, source_in(status.eager_at)
    if why:
        yield "update", replace(why, source=None), why.source or source_in(status.stepped_at)
    if status.gathered:
        yield "weight", replace(status.gathered, source=None), status.gathered.source
    if not subject.reason and status.sharding not in (None, "replicated") and status.overlap_reason:
        yield "overlap", status.overlap_reason, None


def _cost(topic: str, subject: Subject) -> float:
    """Milliseconds a step, from the planner's round figures. It serves to rank findings."""
    weight, speeds = subject.weight, hardware.speeds(subject.weight.device)
    if topic == "overlap":
        return 2e3 * speeds["latency"]  # of the sizes, then of the ids
    dense = weight.requires_grad and not getattr(subject.module, "sparse", False)
    return _CALL_MS + dense * 1e3 * _PASSES[topic] * local_of(weight).nbytes / speeds["memory_bandwidth"]


def _definition(model: nn.Module, path: str) -> Source | None:
    """Where there is no line to blame: the nearest `forward` of the user's, above the table."""
    while True:
        path = path.rpartition(".")[0]
        code = getattr(inspect.unwrap(type(model.get_submodule(path)).forward), "__code__", None)
        source = code and source_in(f'File "{code.co_filename}", line {code.co_firstlineno}')
        if source or not path:
            return source
