"""Whatever was left alone: why, at which of the user's lines, what to change, and roughly what it costs."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..history import Source, source_in
from ..planner import hardware
from ..sharding.tensor import local_of
from ..tables import Record

# The first pattern that a reason matches gives its advice.
_ADVICE = {
    "max_norm": "Drop max_norm, and renormalise the rows after optimizer.step() if you need to",
    "scale_grad_by_freq": "Drop scale_grad_by_freq; Adagrad also slows down frequent rows",
    "mode='max'": "Use mode='sum' or 'mean', or look rows up with nn.Embedding and take amax of those",
    "it has a hook": "Remove the hook, or move it to the module that calls the table",
    "subclass with its own forward": "Keep a plain table as a submodule, and do the extra work around it",
    "gradient hook": "Remove the hook from the weight, and make the weight a plain parameter",
    "weight is computed": "Look up the parameter itself, and apply the computation to the rows that you get",
    "weight is a tensor subclass": "Give the table a plain nn.Parameter",
    "its dtype": "Convert the table with .float(), .bfloat16() or .half()",
    "contiguous matrix": "Set weight.data = weight.data.contiguous()",
    "it is empty": "Remove the table, or give it rows and columns",
    "options change": "Keep the lookup's options, such as padding_idx, the same in every call",
    "padding_idx is out": "Give padding_idx a row of the table",
    "nested or sparse|are a tensor subclass": "Pass plain tensors: flat ids, with offsets for bags",
    "have dtype": "Pass ids and offsets as int32 or int64, and per-sample weights in the table's dtype",
    "it is on .*, but its": "Move the batch to the table's device",
    "per-sample weights|1-D|2-D": "Call the table as nn.EmbeddingBag's documentation says",
    "No fast kernel|kernel (cannot|needs|runs|takes)": "Run `fxembed doctor` to see what each kernel lacks",
    "outside the captured": "Mend what makes its caller run eagerly, or look it up elsewhere",
    "no captured method": "If another method looks it up, name that in transform(methods=...)",
    "LazyAdam does not": "Use fxembed.optim.LazyAdam if absent rows may stand still, or Adagrad",
    "also moves the rows": "Put the tables in a parameter group without momentum and weight_decay",
    "is not one of torch's": "Give the tables to SGD, Adagrad, Adam or an optimizer of fxembed.optim",
    "Adam with": "Drop that option from the tables' parameter group",
    "eps=0": "Give Adagrad an eps above 0",
    "SparseAdam refuses": "Make the tables with sparse=True, or use fxembed.optim.LazyAdam",
    "full gradient already|weight directly|dense gradient being added|came from outside": (
        "Regularise the rows that a lookup returns, not the whole weight; let zero_grad() set grads to None"
    ),
    "DistributedDataParallel": "If the table is large, shard it, with fxembed.plan(model, sharding=...)",
    "column-wise parts": "Shard the table row_wise, with fxembed.plan(model, sharding=...)",
    "autograd.grad": "Call a plain loss.backward()",
    "formed in full": "Leave its .grad alone between backward() and step(), but for clipping the norm",
    "lists a parameter twice": "List each parameter once, and drop differentiable=True",
    "another shape, dtype or device": "Move the model before making the optimizer",
    "yet to make the state": "Nothing: the next step is fused",
    "recompile limit": "Keep Python values that change, such as a step count, out of forward",
    "A graph break|runs eagerly:": "Rewrite this in code that Dynamo traces, or move it out of forward",
    "a change of mode": "Look all tables up under one mode, and detach() a result that needs no gradient",
    "depend on an earlier lookup": "If the ids need no rows, work them out before the first lookup",
    "the first call is for": "Give all tables one dtype and device",
    "widths change": "Split by Python integers that stay the same in every call",
    "Inductor failed": "Run `fxembed doctor` to check the compiler, or drop compile=True",
    "no pipeline has fed": "Loop over fxembed.pipeline(model, batches)",
    "arguments keep differing": "Have the pipeline's inputs= return the very tensors that the model is given",
    "only one exchange": "Make all lookups independent, and give all tables one dtype",
}
_OTHERWISE = {
    "lookup": "Use a plain nn.Embedding or nn.EmbeddingBag, with mode='sum' or 'mean'",
    "update": "Use SGD, Adagrad or an optimizer of fxembed.optim, after a plain backward()",
    "overlap": "Work the ids out from the batch alone, at the start of forward, with no graph break",
    "graph": "Make the lookups first, in plain tensor code",
}
_TITLES = {"lookup": "Lookup not fused: ", "update": "Update not fused: ", "overlap": "Not overlapped: "}
_CALL_MS = 0.05  # an operator's call, with its backward
_GRAPH_MS = 0.15  # the entry to one more graph
_PASSES = {"lookup": 10, "update": 8}  # over the whole table, in a step that forms its gradient
_LOCATED = re.compile(r"(.*) \((.+):(\d+)\)", re.S)


@dataclass
class Subject:
    """A table, as the report found it."""

    weight: Tensor
    module: nn.Module | None
    record: Record
    looked_up_at: Source | None
    read_at: Source | None = None  # where a graph also reads the weight as a whole


def find(
    model: nn.Module,
    tables: Mapping[str, dict[str, Any]],
    subjects: Mapping[str, Subject],
    notes: Mapping[str, str | None],
) -> list[dict[str, Any]]:
    """Most costly first. Tables with the same trouble at the same line share a finding."""
    found: dict[tuple[str, str, Source | None], dict[str, Any]] = {}

    def add(topic: str, reason: str, source: Source | None, ms: float, paths: Iterable[str]) -> None:
        finding = found.get(key := (topic, reason, source))
        if finding is None:
            advice = next((v for k, v in _ADVICE.items() if re.search(k, reason)), _OTHERWISE[topic])
            finding = found[key] = {"topic": topic, "tables": [], "reason": reason, "advice": advice}
            finding.update(source=described(source), cost_ms=0.0)
        finding["tables"] += paths
        finding["cost_ms"] = ms if topic == "overlap" else finding["cost_ms"] + ms  # all share one wait

    for path, table in tables.items():
        subject = subjects[path]
        for topic, reason, source in _troubles(table, subject):
            if reason == Record.overlap_reason:  # no lookup is to blame
                source = _definition(model, "")
            source = source or subject.looked_up_at or _definition(model, path)
            add(topic, reason, source, _cost(topic, reason, subject), [path])
    for note, stack_trace in notes.items():
        source = source_in(stack_trace)
        if located := _LOCATED.fullmatch(note):
            note, source = located[1], Source(located[2], int(located[3]))
        ms = _CALL_MS if "further batched call" in note or "regroup" in note else _GRAPH_MS
        add("graph", note, source or _definition(model, ""), ms, [])
    return sorted(found.values(), key=lambda finding: -finding["cost_ms"])


def title(finding: Mapping[str, Any]) -> str:
    return f"{_TITLES.get(finding['topic'], '')}{finding['reason'].rstrip('.')}."


def described(source: Source | None) -> dict[str, Any] | None:
    return source and {"file": source.file, "line": source.line, "code": linecache.getline(*source).strip()}


def _troubles(table: dict[str, Any], subject: Subject) -> Iterator[tuple[str, str, Source | None]]:
    record, why = subject.record, table["update_reason"]
    if not table["fused"]:
        yield "lookup", table["reason"], source_in(record.eager_at)
        return
    if subject.read_at and not table["update_fused"] and why in (None, record.dense_because):
        yield (
            "update",
            "forward also reads its weight directly, which makes its gradient dense",
            subject.read_at,
        )
    elif why:
        yield "update", why, source_in(record.stepped_at)
    if table["sharding"] not in (None, "replicated") and not table["overlapped"]:
        yield "overlap", table["overlap_reason"], None


def _cost(topic: str, reason: str, subject: Subject) -> float:
    """Milliseconds a step, from the planner's round figures. It serves to rank findings."""
    weight, speeds = subject.weight, hardware.speeds(subject.weight.device)
    if "no captured method" in reason:
        return 0.0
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
