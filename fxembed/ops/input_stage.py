"""A graph's input stage, and what hands it the results that a pipeline has ready."""

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx, nn

from ..kernels.validation import lane
from ..tables.table import TableStatus, check_ids
from ..torch_internals import profiled
from ..torch_internals.graphs import GraphCall
from ..utils.reasons import Reason
from .prefetch import Prefetched, PrefetchPlan
from .resolve import prefetch_rows

_PATIENCE = 4  # batches in a row whose early results go unused, before that is reported
_NEW_GRAPH = 0.25  # what one counts for if another graph ran, as is usual while sizes are found to vary
IDS_FROM_THE_BATCH = "Work the ids out from the batch alone, at the start of forward, with no graph break"
_OUTSIDE = Reason(
    "its ids need a tensor that is not in the batch and changes from call to call, as after a graph break or "
    "when the model is given NumPy arrays",
    IDS_FROM_THE_BATCH,
)
_CHANGED = Reason(
    "the model's arguments keep differing from what the pipeline's `inputs` gave for the batch, or each "
    "batch runs another graph than the one before",
    "Have the pipeline's inputs= return the very tensors that the model is given",
)
_NOT_FIRST = Reason("a graph break, and another lookup, come before it", IDS_FROM_THE_BATCH)


class InputStage(GraphCall):
    """`reasons` has, for each of the graph's tables, why its ids are not made here; or None."""

    def __init__(
        self, graph: fx.GraphModule, reasons: list[tuple[TableStatus, Reason | None]], routes: bool
    ) -> None:
        super().__init__()
        self.graph, self.reasons = graph, reasons
        self.routes = routes  # whether its first result is a request to other ranks
        self.operations = sum(node.op.startswith("call") for node in graph.graph.nodes)

    def forward(self, *inputs: Any) -> Sequence[Any]:
        if (
            _running.prefetcher is not None
            and (outputs := _running.prefetcher.take(self, inputs)) is not None
        ):
            return outputs
        with profiled("fxembed::input_stage"):
            return self.graph(*inputs)


class PrefetchRows(GraphCall):
    """Takes the ids of an offloaded table. It acts only when a pipeline runs it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self._weight = weakref.ref(weight)

    def forward(self, ids: Tensor) -> None:
        if lane.get() == "prefetch":
            prefetch_rows(self._weight(), ids)


class Prefetcher:
    """Stands between a model and its pipelines. It serves the first forward pass after each batch."""

    def __init__(self) -> None:
        self.plans: dict[bool, PrefetchPlan | None] = {}  # in training and in evaluation
        self.work = 0  # of the latest input stage: its operations, times the values that it reads
        self._known: dict[bool, PrefetchPlan] = {}
        self._expected: tuple[Sequence[Any], Prefetched | None, Reason | None] | None = None
        self._call: tuple[Sequence[Any], bool] | None = None
        self._misses = 0.0

    def expect(self, batch: Sequence[Any], prefetched: Prefetched | None, why_not: Reason | None) -> None:
        """`why_not`: the pipeline's reason to prepare nothing."""
        self._expected = batch, prefetched, why_not

    def is_expecting(self) -> bool:
        return self._expected is not None

    def forget(self) -> None:
        self._expected = None

    @contextmanager
    def running(self, arguments: Sequence[Any], training: bool) -> Iterator[None]:
        self._call, _running.prefetcher = (arguments, training), self if self._expected else None
        try:
            yield
        finally:
            self._call = self._expected = _running.prefetcher = None

    def take(self, stage: InputStage, inputs: Sequence[Any]) -> Sequence[Any] | None:
        if self._expected is None:
            _report(stage, _NOT_FIRST)
            return None
        assert self._call is not None
        (batch, prefetched, why_not), (arguments, training), self._expected = self._expected, self._call, None
        if prefetched is not None and prefetched.fits(stage, inputs):
            self._misses = 0
            _report(stage, None)
            if stage.routes:  # an earlier bad id must not be raised amid the exchange
                check_ids(status for status, _ in stage.reasons)
            return prefetched.outputs
        self.work = stage.operations * max(
            (t.numel() for t in inputs if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)),
            default=0,
        )
        known = self._known.get(training)
        steady = known is None or known.stage is not stage or known.has_the_constants(inputs)
        self._known[training] = plan = PrefetchPlan(stage, inputs, batch, arguments)
        self.plans[training] = plan if steady else None
        before = self._misses
        if why_not is None and known is not None:
            self._misses += 1 if known.stage is stage else _NEW_GRAPH
        if self._misses >= _PATIENCE:
            why_not = _CHANGED if steady else _OUTSIDE
            if before < _PATIENCE and stage.routes:
                warnings.warn(f"fxembed: the pipeline hides no wait, since {why_not}.", stacklevel=2)
        _report(stage, why_not if steady else _OUTSIDE)
        return None


def _report(stage: InputStage, why_not: Reason | None) -> None:
    for status, reason in stage.reasons:
        status.overlap_reason = reason or why_not


class _ActivePrefetcher(threading.local):
    prefetcher: Prefetcher | None = None


_running = _ActivePrefetcher()
