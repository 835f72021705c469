"""The table-batched call that stands in a graph for many lookups."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels, torch_internals
from ..kernels.interface import ID_DTYPES, Bags, Inputs, Pooling
from ..optim.hooks import install_hooks
from ..tables.modules import why_not_weight
from ..tables.table import Table, dry_run, register
from ..torch_internals import guards
from ..torch_internals.graphs import GraphCall
from ..utils.reasons import Reason
from .autograd import pool_rows
from .delivery import recipients_of
from .spec import Lookup, LookupPlan, Output, lay_out
from .tally import counting

_PASS_PLAIN = "Pass plain tensors: flat ids, with offsets for bags"
_CALL_AS_DOCUMENTED = "Call the table as nn.EmbeddingBag's documentation says"
WEIGHTED_MEAN = Reason("torch takes per-sample weights only with mode='sum'", _CALL_AS_DOCUMENTED)


class TableBatchedLookup(GraphCall):
    """Called with the tables, then each lookup's ids, offsets and per-sample weights (or None)."""

    is_eager = False  # whether it serves one lookup outside the graphs

    def __init__(
        self, names: Sequence[str], lookups: Sequence[Lookup], outputs: Sequence[Output], kernel: str
    ) -> None:
        super().__init__()
        self.names, self.lookups, self.outputs, self.kernel = names, lookups, outputs, kernel
        self._plans: list[LookupPlan | None] = [None]  # in a list, since a module is slow to assign to

    def extra_repr(self) -> str:
        return f"tables={list(self.names)}, lookups={len(self.lookups)}, outputs={len(self.outputs)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plans": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_plans": [None]})

    def forward(
        self,
        tables: Sequence[Tensor],
        ids: Sequence[Tensor],
        offsets: Sequence[Tensor | None],
        weights: Sequence[Tensor | None],
    ) -> Sequence[Tensor]:
        with torch_internals.profiled("fxembed::lookup"):
            inputs = Inputs(ids, offsets, weights)
            plan = self.plan_for(tables, inputs)
            if (tally := counting.get()) is not None:
                tally.calls += 1
                for feature, its_ids in zip(plan.layout.features, ids):
                    tally.add(its_ids.numel(), feature.rows, feature.width)
            return pool_rows(plan, plan.backend.pack(plan.layout, inputs), tables, weights)

    def plan_for(self, tables: Sequence[Tensor], inputs: Inputs) -> LookupPlan:
        # The kernels trust addresses and sizes, so all that is checked below is compared. Dynamo's guards
        # may overlook a table whose `.data` was replaced, as by `module.to()`.
        last = plan if (plan := self._plans[0]) and plan.is_for(tables) else None
        if last is not None and last.takes(inputs):
            return last
        known = list(map(register, tables, self.names))
        names, statuses = [table.name for table in known], [table.status for table in known]
        for lookup, ids, offsets, weights in zip(self.lookups, *inputs):  # only Dynamo guards against these
            table = tables[lookup.table]
            problem: object = None if last else _why_not_table(table, tables[0])
            if problem := problem or why_not_inputs(lookup, table, ids, offsets, weights):
                raise ValueError(f"Cannot look up in table {names[lookup.table]!r}: {problem}.")
        choice = kernels.choose(self.kernel, tables[0].device, tables[0].dtype)
        explicit = {lookup.table for lookup in self.lookups if not lookup.implicit}
        for at, status in enumerate(statuses):
            status.note_call(None if self.is_eager else self, choice, at not in explicit)
        install_hooks()
        trained = [
            tables[lookup.table].requires_grad or (w is not None and w.requires_grad)
            for lookup, w in zip(self.lookups, inputs.weights)
        ]
        self._plans[0] = plan = LookupPlan(
            last.is_for if last else _guard(tables, known),
            _guard_inputs(inputs),
            choice.backend,
            lay_out(self.lookups, self.outputs, names, tables, inputs),
            statuses,
            {at for at, lookup in enumerate(self.lookups) if not lookup.sparse},
            {at for at, lookup in enumerate(self.lookups) if lookup.implicit},
            [at for at, output in enumerate(self.outputs) if not any(trained[i] for i in output.lookups)],
            [table.shape for table in tables],
            [at for at, weights in enumerate(inputs.weights) if weights is not None],
            last.recipients if last else recipients_of(self.lookups, tables, known, choice.backend),
        )
        return plan


def _why_not_table(table: Tensor, first: Tensor) -> object:
    if (table.device, table.dtype) != (first.device, first.dtype):
        return "it has another device or dtype than the tables that it is batched with"
    return why_not_weight(table)


def _guard(weights: Sequence[Tensor], tables: Sequence[Table]) -> Callable[[Sequence[Tensor]], bool]:
    """A weight may get the `id` of one that died, but then that one's table has died too."""
    is_unchanged, alive = guards.unchanged(weights), list(map(weakref.ref, tables))
    return lambda given: all(map(operator.call, alive)) and is_unchanged(given)


def _guard_inputs(inputs: Inputs) -> Callable[[Inputs], bool]:
    """Only the number of ids in bags that have offsets may change, with that of their weights."""
    jagged, fixed = set[int](), set[int]()
    for ids, offsets, weights in zip(*inputs):
        (fixed if offsets is None else jagged).update((id(ids), id(weights)))
        fixed.add(id(offsets))
    are_alike = guards.alike((*inputs.ids, *inputs.offsets, *inputs.weights), jagged - fixed)
    weighted, is_dry = [at for at, w in enumerate(inputs.weights) if w is not None], dry_run.get()

    def takes(given: Inputs) -> bool:
        ids, offsets, weights = given
        if dry_run.get() != is_dry or not are_alike((*ids, *offsets, *weights)):
            return False
        return not weighted or all(ids[at].shape == weights[at].shape for at in weighted)  # type: ignore[union-attr]

    return takes


def why_not_inputs(
    lookup: Lookup, table: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> Reason | None:
    for what, tensor in (("ids", ids), ("offsets", offsets), ("per-sample weights", weights)):
        if tensor is None:
            continue
        if tensor.is_nested or tensor.layout != torch.strided:
            return Reason(f"its {what} are a nested or sparse tensor", _PASS_PLAIN)
        if not torch_internals.is_plain(tensor):
            return Reason(f"its {what} are a tensor subclass", _PASS_PLAIN)
        if tensor.device != table.device:
            text = f"it is on {table.device}, but its {what} are on {tensor.device}"
            return Reason(text, "Move the batch to the table's device")
        if tensor.dtype not in ((table.dtype,) if tensor is weights else ID_DTYPES):
            advice = "Pass ids and offsets as int32 or int64, and per-sample weights in the table's dtype"
            return Reason(f"its {what} have dtype {tensor.dtype}", advice)
    if offsets is not None and (ids.dim(), offsets.dim()) != (1, 1):
        return Reason("its ids and offsets are not both 1-D", _CALL_AS_DOCUMENTED)
    if offsets is None and lookup.pooling != Pooling.NONE and ids.dim() != 2:
        return Reason("its ids have no offsets, and are not 2-D", _CALL_AS_DOCUMENTED)
    if weights is not None and not torch_internals.is_fake(ids) and weights.shape != ids.shape:
        return Reason("its per-sample weights are not shaped as its ids", _CALL_AS_DOCUMENTED)
    return None


class Packed(NamedTuple):
    plan: LookupPlan
    bags: Bags
    tables: Sequence[Tensor]
    inputs: Inputs
    repeats: Sequence[int]  # for each lookup, the first one that is the very same


class CheckIds(GraphCall):
    """Takes a `TableBatchedLookup`'s arguments, and makes a checked copy of the ids. It reads no rows."""

    def __init__(self, call: TableBatchedLookup, repeats: Sequence[int]) -> None:
        super().__init__()
        self.call, self.repeats = call, repeats

    def forward(self, tables: Sequence[Tensor], *given: Any) -> Any:
        plan = self.call.plan_for(tables, inputs := Inputs(*given))
        return Packed(plan, plan.backend.pack(plan.layout, inputs), tables, inputs, self.repeats)
