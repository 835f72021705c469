"""Reading a model's table statuses and compile logs into a `Report`."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..compiler.backend import Options
from ..compiler.capture import UNCAPTURED, captured_methods
from ..compiler.history import CompileLog
from ..planner import Plan
from ..tables.discovery import like_computed
from ..tables.modules import table_modules, why_not_module
from ..tables.table import Table, check_ids, table_of, tables_of
from ..tables.weight import local_of
from ..torch_internals import own_weight
from ..utils.reasons import Reason
from ..utils.source import source_in
from . import findings, flow
from .findings import NEVER_LOOKED_UP, Subject
from .graphs import Graph
from .report import Report
from .step import count_step

_NOT_LOOKED_UP = Reason(
    "nothing has looked it up so far",
    "If the model does so elsewhere, train a step first, or pass that method to explain",
    cost_ms=0.0,
)


def compile_logs(model: nn.Module) -> list[CompileLog]:
    """Its captured methods'; or, if the "fxembed" backend serves it, those of its tables' last graphs."""
    served = {id(log): log for table in tables_of(model) if (log := table.status.log)}
    return [method.log for method in captured_methods(model, found=True)] or list(served.values())


def options_of(model: nn.Module) -> Options:
    """Those that it was transformed or compiled with, if any."""
    given = [method.options for method in captured_methods(model)]
    return next(iter(given or [h.options for log in compile_logs(model) for h in log.histories]), Options())


def report_on(
    model: nn.Module, what_if: bool = False, plan: Plan | None = None, caveat: str | None = None
) -> Report:
    """Without a `plan`, that which placed its tables."""
    logs = compile_logs(model)
    ran = [history for log in logs for history in (log.histories if log.ran is None else log.ran)]
    histories = dict.fromkeys([*ran, *(history for log in logs for history in log.histories)])
    graphs = {history: Graph(history, history in ran) for history in histories}
    flows = {
        history: tuple(flow.operations(history.stages[s]) for s in ("captured", graphs[history].last_pass))
        for history in dict.fromkeys(ran)
    }
    lookups = {name: trace for history in reversed(histories) for name, trace in history.lookups.items()}
    subjects = _subjects(model, lookups)
    notes = {note: trace for log in logs for note, trace in log.notes.items()}
    as_written = _note_small_work(subjects, logs, notes)

    calls: dict[object, int] = {}
    tables = {path: _describe(subject, calls) for path, subject in subjects.items()}
    check_ids(subject.table.status for subject in subjects.values() if not what_if)
    plan = plan or next((subject.table.plan for subject in subjects.values() if subject.table.plan), None)
    planned = plan and plan.to_dict()
    ranks = _ranks(plan, planned, subjects)
    regroups = [regroup for log in logs for regroup in log.regroups.values()]
    data = {
        "model": type(model).__name__,
        "world_size": len(ranks),
        "what_if": what_if,
        "caveat": caveat,
        "tables": tables,
        "calls": len(calls),
        "stepped": any(
            s.table.status.is_stepped or s.table.status.update_fused is not None for s in subjects.values()
        ),
        "step": count_step(model, [flows[h] for h in ran], logs, plan, ranks)  # type: ignore[misc]
        if histories and not as_written
        else None,
        "findings": findings.find(model, subjects, notes),
        "regroups": [{**vars(regroup), "widths": list(regroup.widths)} for regroup in regroups],
        "notes": list(map(str, notes)),
        "graphs": [{"method": g.method, "ran": g.ran, "stages": list(g)} for g in graphs.values()],
        "plan": planned,
        "ranks": ranks,
    }
    return Report(data, list(graphs.values()), plan)


def _note_small_work(subjects: dict[str, Subject], logs: list[CompileLog], notes: dict[Reason, Any]) -> bool:
    """Whether the tables' lookups are all torch's own by now. Where only some calls' are, a note says so."""
    statuses = [subject.table.status for subject in subjects.values()]
    trains = any(status.is_stepped for status in statuses)
    reason = next((log.as_written[trains] for log in logs if trains in log.as_written), None)
    for subject in subjects.values() if reason else ():
        if subject.reason in (None, UNCAPTURED):
            subject.reason = reason
    for log in logs:
        for other in set(log.as_written.values()) - {reason}:
            notes[replace(other, text=f"{log.method} runs as written: {other.text}")] = None
    return reason is not None


def _subjects(model: nn.Module, lookups: dict[str, str | None]) -> dict[str, Subject]:
    weights: dict[str, tuple[Tensor, Any]] = {}
    for path, module in table_modules(model):
        weight = own_weight(module)
        weights[path] = (like_computed(module) if weight is None else weight, module)
    owned = {id(weight) for weight, _ in weights.values()}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) not in owned and table_of(tensor):
            weights[path] = (tensor, None)
    subjects = {}
    for path, (weight, owner) in weights.items():
        table = table_of(weight) or Table(path)
        status = table.status
        # A graph knows a computed weight only by the end of its module's path.
        trace = lookups.get(table.name) or (None if table_of(weight) else _by_ending(lookups, path))
        at = source_in(trace or status.eager_at)
        reason = None if owner is None else why_not_module(owner)
        reason = reason or status.left_alone.get((weight.device, weight.dtype))
        if reason is None and status.call is None:
            reason = (
                UNCAPTURED if status.eager_at else NEVER_LOOKED_UP if status.read_whole else _NOT_LOOKED_UP
            )
        subjects[path] = Subject(weight, owner, table, reason, at)
    return subjects


def _by_ending(lookups: dict[str, str | None], path: str) -> str | None:
    return next((trace for name, trace in lookups.items() if name.endswith(f".{path}")), None)


def _describe(subject: Subject, calls: dict[object, int]) -> dict[str, Any]:
    weight, status, reason = subject.weight, subject.table.status, subject.reason
    fused = reason is None
    update_reason, has_kernel = findings.why_no_row_updates(subject), fused or reason is UNCAPTURED
    return {
        "shape": list(weight.shape),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "fused": fused,
        "reason": reason and reason.text,
        "source": findings.described(subject.looked_up_at),
        "call": calls.setdefault(status.call, len(calls) + 1) if fused else None,
        "kernel": status.kernel if has_kernel else None,
        "kernel_reason": status.kernel_reason if has_kernel else None,
        "trained": weight.requires_grad,
        "update_fused": status.update_fused and not status.trains_as_written,
        "update_reason": update_reason.text if update_reason and status.update_fused is False else None,
        "lags": status.lags,
        "lag_reason": None if status.lags else status.lag_reason,
        "sharding": status.sharding,
        "overlapped": status.overlap_reason is None,
        "overlap_reason": status.overlap_reason and status.overlap_reason.text,
        "pruning": None,
        "dynamic": None,
        "offload": subject.table.store.memory.figures(local_of(weight)),
        **subject.table.store.figures(weight),
    }


def _ranks(plan: Plan | None, planned: Any, subjects: dict[str, Subject]) -> list[dict[str, Any]]:
    """Each one's bytes of table weights, with the plan's predictions if it has any."""
    everywhere, parts = 0, [0] * (plan.world_size if plan else 1)
    for path, weight in {id(s.weight): (path, s.weight) for path, s in reversed(subjects.items())}.values():
        placement = plan.placements.get(path) if plan else None
        if placement is None or placement.kind == "replicated":
            shape = placement.shape if placement else local_of(weight).shape  # after pruning
            everywhere += math.prod(shape) * weight.itemsize
        for rank, (rows, columns) in placement.blocks.items() if placement else ():
            parts[rank] += len(rows) * len(columns) * weight.itemsize
    predicted = (planned or {}).get("ranks") or [{}] * len(parts)
    return [{"weights": everywhere + part, **figures} for part, figures in zip(parts, predicted)]
