"""A graph as a flat list of operator calls, each in the input, sparse or dense stage."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..compiler.history import NodeRecord, Ref, Snapshot
from ..ops.lookup import TableBatchedLookup
from ..torch_internals import tree_leaves
from ..utils.format import counted

STAGES = ("input", "sparse", "dense")
_PREPARING = {"route_ids", "check_ids"}  # each stands for a batched call
LOOKUPS = {"embedding", "embedding_bag", "summed_embedding", "look_up_alone", "batched_lookup"} | _PREPARING
_ON_IDS_ALONE = _PREPARING | {"send_ids"}  # they are given tables, but read no values


@dataclass(eq=False)
class Op:
    kind: str  # "input", "parameter", "table", "call" or "output"
    name: str
    sources: list[Op]
    row: NodeRecord
    module: nn.Module | None = None
    stage: str = "dense"
    users: list[Op] = field(default_factory=list)

    @property
    def value(self) -> Any:
        return self.row.meta.get("example_value")

    @property
    def is_lookup(self) -> bool:
        return self.kind == "call" and self.name in LOOKUPS


def operations(snapshot: Snapshot) -> list[Op]:
    """Inner graphs are spelled out. Taking a result from a tuple is no call."""
    ops: list[Op] = []
    _add(snapshot, ops, None)
    for op in ops:
        for source in op.sources:
            source.users.append(op)
    for op in ops:
        if op.kind == "parameter" and any(user.is_lookup for user in op.users) and op.value.dim() == 2:
            op.kind = "table"
    _assign_stages(ops)
    return ops


def about(module: nn.Module | None) -> str | None:
    """What one of our batched calls holds."""
    call = getattr(module, "call", module)
    if not isinstance(call, TableBatchedLookup):
        return None
    sizes = (len(call.names), "table"), (len(call.lookups), "lookup"), (len(call.outputs), "output")
    return ", ".join(counted(*size) for size in sizes)


def _add(snapshot: Snapshot, ops: list[Op], given: Sequence[Any] | None) -> Any:
    """Returns the graph's result. A value is an `Op`, or a collection of values."""
    values: dict[str, Any] = {}
    inputs = iter(given or ())
    for row in snapshot.rows:
        args, kwargs = _resolved(row.arguments, values)
        part = snapshot.attributes.get(row.target) if row.op in ("call_module", "get_attr") else None
        sources = list(dict.fromkeys(leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Op)))
        if row.op == "output" and given is not None:
            return args[0]
        if row.op == "placeholder" and given is not None:
            values[row.name] = next(inputs, None)
        elif isinstance(part, Snapshot):
            values[row.name] = part if row.op == "get_attr" else _add(part, ops, args)
        elif args and isinstance(args[0], Snapshot) and "checkpoint" in _name(row, None):
            values[row.name] = _add(args[0], ops, args[1:])
        elif row.target is operator.getitem and _is_tuple(args[0]):
            values[row.name] = args[0] if isinstance(args[0], Op) else args[0][args[1]]
        else:
            module = part if isinstance(part, nn.Module) else None
            ops.append(Op(_kind(row), _name(row, module), sources, row, module))
            values[row.name] = ops[-1]
    return None


def _resolved(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, dict):
        return {key: _resolved(part, values) for key, part in argument.items()}
    if isinstance(argument, slice):
        argument = argument.start, argument.stop, argument.step
    if isinstance(argument, list | tuple):
        return [_resolved(part, values) for part in argument]
    return values[argument.name] if type(argument) is Ref else argument


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | list) and type(value) is not tuple:
        return [value]
    return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(part)]


def _is_tuple(value: Any) -> bool:
    return not isinstance(value.value, Tensor) if isinstance(value, Op) else isinstance(value, list)


def _kind(row: NodeRecord) -> str:
    if row.op not in ("placeholder", "get_attr"):
        return "output" if row.op == "output" else "call"
    if row.meta.get("is_table"):
        return "table"
    return "parameter" if isinstance(row.meta.get("example_value"), nn.Parameter) else "input"


def _name(row: NodeRecord, module: nn.Module | None) -> str:
    if row.op == "call_module":
        return str(row.target).rstrip("0123456789").rstrip("_")
    if row.op == "call_function":
        return getattr(row.target, "__name__", str(row.target)).split(".")[0]
    return row.meta.get("parameter") or (row.short_name if row.op == "placeholder" else str(row.target))


def _assign_stages(ops: list[Op]) -> None:
    weighty: set[Op] = set()  # whatever needs the values of a parameter
    for op in ops:
        read = [source for source in op.sources if source.kind != "table" or op.name not in _ON_IDS_ALONE]
        if (
            op.kind in ("table", "parameter")
            or op.name in ("wait_ids", "map_ids")
            or weighty.intersection(read)
        ):
            weighty.add(op)
    feeding: set[Op] = set()
    for op in reversed(ops):
        if op.is_lookup or op.name in _ON_IDS_ALONE or op in feeding:
            feeding.update((op, *op.sources))
    for op in ops:
        home = getattr(op.module or op.row.target, "__module__", None) or ""
        ours = op.kind == "call" and home.startswith("fxembed.") and op.name != "dense_stage"
        if op in feeding and op not in weighty:
            op.stage = "input"
        elif op.is_lookup or op.kind == "table" or (ours and op in weighty):
            op.stage = "sparse"


def has_tensors(op: Op) -> bool:
    """False only where it is known to give none, as a question about a size."""
    return op.value is None or any(isinstance(leaf, Tensor) for leaf in tree_leaves(op.value))
