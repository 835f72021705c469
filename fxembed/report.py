"""`explain`: what was done with each table, or why not."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels
from .capture import capture, entries, release
from .compiler import Options
from .regrouping import Outcome
from .tables import Record, counting, own_weight, record_of, table_modules, why_not_module


class Report:
    """Print it, or read `to_dict()`."""

    def __init__(self, tables: dict[str, dict[str, Any]], notes: list[str], regroups: list[Outcome]) -> None:
        self._tables, self._notes, self._regroups = tables, notes, list(map(copy.copy, regroups))

    def to_dict(self) -> dict[str, Any]:
        """Plain data: "tables" by path, the number of batched "calls", "regroups", and "notes"."""
        calls = {table["call"] for table in self._tables.values()} - {None}
        regroups = [{**vars(regroup), "widths": list(regroup.widths)} for regroup in self._regroups]
        return {
            "tables": copy.deepcopy(self._tables),
            "calls": len(calls),
            "regroups": regroups,
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        grid = Table("table", "shape", "lookup", "kernel", "update", box=box.SIMPLE_HEAD, show_edge=False)
        grid.columns[0].overflow = "fold"
        notes: dict[str, list[str]] = {}
        for path, table in self._tables.items():
            lookup = f"batched call {table['call']}" if table["fused"] else "as before"
            update = {True: "fused", False: "as before", None: "no step yet"}[table["update_fused"]]
            shape = " x ".join(f"{size:,}" for size in table["shape"])
            grid.add_row(*map(Text, (path or "(the model)", shape, lookup, table["kernel"] or "", update)))
            for topic, why in (("Lookup", table["reason"]), ("Update", table["update_reason"])):
                if why and (topic == "Lookup" or why != table["reason"]):
                    notes.setdefault(f"{topic} not fused: {why}.", []).append(path)
        chosen = {
            table["kernel"]: table["kernel_reason"] for table in self._tables.values() if table["kernel"]
        }
        fused, calls = sum(table["fused"] for table in self._tables.values()), self.to_dict()["calls"]

        console = Console(
            file=(text := io.StringIO()), width=100, markup=False, emoji=False, color_system=None
        )
        plural = "" if calls == 1 else "s"
        console.print(
            f"fxembed: {fused} of {len(self._tables)} tables fused, in {calls} batched call{plural}"
        )
        console.print(grid)
        for kernel, why in chosen.items():
            console.print(f"Kernel {kernel!r}: {why}.")
        for note, paths in notes.items():
            more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
            console.print(f"{', '.join(paths[:4])}{more}: {note}")
        for note in (*map(str, self._regroups), *self._notes):
            console.print(f"{note}.")
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Report on each table. Given arguments, first run the model on them, leaving it as it was.

    With no arguments, it reports on the calls and optimizer steps made so far.
    """
    model = getattr(model, "_orig_mod", model)  # behind `torch.compile`
    transformed = bool(entries(model))
    if not (transformed or args or kwargs):
        if not any(record and record.call for record in map(record_of, model.parameters())):
            raise ValueError("This model is not transformed. Transform it, or give explain a batch to try.")
        return _report(model, [], [])  # the "fxembed" backend has served it
    its_entries = entries(model if transformed else capture(model, ["forward"], Options()))
    try:
        if args or kwargs:
            with _unchanged(model):
                model(*args, **kwargs)
        notes = list({note: None for entry in its_entries for note in entry.notes})
        return _report(
            model, notes, [regroup for entry in its_entries for regroup in entry.regroups.values()]
        )
    finally:
        if not transformed:
            release(model)


def _report(model: nn.Module, notes: list[str], regroups: list[Outcome]) -> Report:
    weights: dict[str, tuple[Tensor, str | None]] = {}
    for path, module in table_modules(model):
        weight = own_weight(module)
        weights[path] = (module.weight if weight is None else weight, why_not_module(module))
    owned = {id(weight) for weight, _ in weights.values()}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if id(tensor) not in owned and record_of(tensor):
            weights[path] = (tensor, None)
    calls: dict[object, int] = {}
    tables = {path: _describe(weight, refusal, calls) for path, (weight, refusal) in weights.items()}
    for kernel in {table["kernel"] for table in tables.values()} - {None}:
        kernels.load(kernel).check()  # a GPU may not have told of a bad id yet
    return Report(tables, notes, regroups)


def _describe(weight: Tensor, refusal: str | None, calls: dict[object, int]) -> dict[str, Any]:
    record = record_of(weight) or Record("")
    reason = refusal or record.left_alone.get((weight.device, weight.dtype))
    if reason is None and record.call is None:
        reason = "no captured method has looked it up so far"
    fused = reason is None
    return {
        "shape": list(weight.shape),
        "dtype": str(weight.dtype).removeprefix("torch."),
        "fused": fused,
        "reason": reason,
        "call": calls.setdefault(record.call, len(calls) + 1) if fused else None,
        "kernel": record.kernel if fused else None,
        "kernel_reason": record.kernel_reason if fused else None,
        "update_fused": record.update_fused,
        "update_reason": reason if record.update_fused is False and reason else record.update_reason,
        "sharding": record.sharding,
        "overlapped": record.overlap_reason is None,
        "overlap_reason": record.overlap_reason,
        "pruning": record.pruning and record.pruning(),
    }


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Put back what a forward pass changes: buffers, rows under `max_norm`, and the random state."""
    rescaled = [module.weight for _, module in table_modules(model) if module.max_norm is not None]
    modules = [m for m in model.modules() if not getattr(m, "keeps_state_in_explain", False)]
    buffers = [(m, name, tensor) for m in modules for name, tensor in m.named_buffers(recurse=False)]
    saved = [(tensor, tensor.detach().clone()) for tensor in (*(b for *_, b in buffers), *rescaled)]
    devices = list({p.device for p in model.parameters() if p.is_cuda})
    try:
        with torch.random.fork_rng(devices), counting.paused():
            yield
    finally:
        for module, name, tensor in buffers:
            setattr(module, name, tensor)
        for tensor, value in saved:
            tensor.data.copy_(value)
