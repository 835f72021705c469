"""The Dynamo backend: runs the passes on each captured graph."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import kernels
from ..jagged.convert import unpack_entries
from ..ops.full_softmax import FullSoftmaxLoss
from ..ops.input_stage import InputStage
from ..ops.lookup import CheckIds, TableBatchedLookup
from ..ops.topk import TopK
from ..passes import DEFAULT, REQUIRED, Pass
from ..passes.context import Context, Refusal
from ..tables.table import dry_run, register, table_of
from ..torch_internals import dynamo, graphs, trapped_inputs
from ..utils.reasons import Reason
from ..utils.source import Source
from .finishing import run_as_written, separate_outputs
from .history import CompileLog, History
from .inductor import compile_dense_stage

_GRAPH_MS = 0.15  # to enter one more graph
_logger = logging.getLogger(__name__)


class NotFusedError(RuntimeError):
    """Under `strict=True`, a lookup was left alone."""

    @classmethod
    def of(cls, reasons: dict[str, Reason]) -> RuntimeError:
        lines = [f"  {name}: {reason}" for name, reason in reasons.items()]
        return cls("\n".join(["strict=True, but these tables are not fused:", *lines]))


@dataclass(frozen=True)
class Options:
    kernel: str = "auto"
    passes: Sequence[Pass] | None = None
    strict: bool = False
    inductor: dict[str, Any] | None = None  # its settings, if it is to compile the dense stage

    def check(self) -> None:
        if self.kernel not in kernels.NAMES:
            raise ValueError(f"kernel={self.kernel!r} is not one of {', '.join(map(repr, kernels.NAMES))}.")
        if self.kernel != "auto":
            kernels.load(self.kernel)

    def all_passes(self) -> list[Pass]:
        return [*(DEFAULT if self.passes is None else self.passes), *REQUIRED]


def backend(
    gm: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="fxembed")`. The `options` that are not `transform`'s are Inductor's."""
    settings = dict(options or {})
    ours = {name: settings.pop(name) for name in ("kernel", "passes", "strict") if name in settings}
    chosen = Options(**ours, inductor=graphs.inductor_settings(mode, settings))
    chosen.check()
    if graphs.splits_for_ddp():
        raise RuntimeError(
            "Dynamo is cutting the graph at DDP's buckets, which the fxembed backend cannot run. Wrap "
            "`fxembed.transform(model, compile=True)` in DDP, or set "
            "`torch._dynamo.config.optimize_ddp = False`."
        )
    return compile_graph(gm, inputs, None, chosen, CompileLog())


def compile_graph(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    model: nn.Module | None,
    options: Options,
    log: CompileLog,
    pipelined: bool = False,
    **questions: Any,
) -> Callable[..., Any]:
    """Adds to `log` the graph's history, and whatever keeps the lookups from being one batched call.

    `questions` are those of `Context` about a lookup's node, which only the capturing code can answer.
    """
    trapped_inputs.install(table_of)
    dynamo.claim_compilation()
    history = History(log.method, options)
    context = Context(model, options.kernel, notes=log.notes, regroups=log.regroups, **questions)
    context.inductor = options.inductor is not None
    placeholders = gm.graph.find_nodes(op="placeholder")
    context.tensors = {node: value for node, value in zip(placeholders, inputs) if isinstance(value, Tensor)}
    if model is not None and dynamo.is_whole_call(gm):
        context.whole_call, history.arguments = gm.graph, log.arguments
    if pipelined or context.has_sharded_tables():
        context.to_stage = gm.graph
    if graph_break := graphs.why_graph_ends(gm):
        context.note(reason_for("A graph break", graph_break))
    try:
        gm = _run_passes(gm, context, options.all_passes(), history)
    except Exception as error:
        if graphs.asks_for_retrace(error):
            raise
        return _raising(error)
    if options.strict and context.left_alone:
        return _raising(NotFusedError.of({name: reason for name, reason, *_ in context.left_alone}))
    for module in gm.modules():
        if isinstance(module, TableBatchedLookup):
            history.calls.add(id(module))
        history.scores |= isinstance(module, FullSoftmaxLoss | TopK)
    dynamo.forget_counts(_id_lists(gm))
    separate_outputs(gm)
    if options.inductor is not None and not log.is_simulated:
        try:
            compile_dense_stage(gm, context.tensors, options.inductor)
            history.keep("inductor", gm, context.describe)
        except Exception as error:
            if graphs.asks_for_retrace(error):
                raise
            cause = str(error).strip().splitlines()[0]
            note = f"Inductor failed, so the dense layers run eagerly: {cause}"
            context.note(
                Reason(
                    note,
                    "Run `fxembed doctor` to check the compiler, or drop compile=True",
                    cost_ms=_GRAPH_MS,
                )
            )
            warnings.warn(f"fxembed: {note}", stacklevel=2)
    _file(history, log, context)
    if log.is_simulated:
        gm = history.stages["captured"].build()
    run_as_written(gm)
    return _recording(gm.forward, context.left_alone, log, history)


def reason_for(what: str, interruption: graphs.Interruption) -> Reason:
    headline, file, line, at_limit = interruption
    advice = "Rewrite this in code that Dynamo traces, or move it out of forward"
    if at_limit:
        advice = "Keep Python values that change, such as a step count, out of forward"
    return Reason(f"{what}: {headline}", advice, Source(file, line or 0) if file else None, _GRAPH_MS)


def _file(history: History, log: CompileLog, context: Context) -> None:
    history.close()
    history.has_bare_lookups = context.has_bare_lookups
    log.histories.append(history)
    for name, (weight, stack_trace) in context.lookups.items():
        history.lookups[name] = stack_trace
        if context.model is None and isinstance(weight, nn.Parameter):  # the report has no other way to it
            register(weight, name).status.log = log
    seconds, tables = sum(history.seconds.values()), len(history.lookups)
    _logger.info("%s: compiled a graph with %d tables in %.2f s", log.method, tables, seconds)
    for name, reason, *_ in context.left_alone:
        _logger.info("%s: table %r is not fused: %s", log.method, name, reason)


def _recording(
    forward: Callable[..., Any], left_alone: list[Refusal], log: CompileLog, history: History
) -> Callable[..., Any]:
    """Report what was left alone only once it has run, since torch may refuse it as a bad batch."""

    def run(*args: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()
        try:
            results = forward(*args)
        except BaseException as error:
            graphs.leave_modes(error, forward, grad_enabled)
            raise
        for _, reason, status, key in left_alone:
            if status is not None:
                status.left_alone[key] = reason
                status.is_looked_up |= not dry_run.get()
        if log.ran is not None:
            log.ran.append(history)
        return results

    return run


def _id_lists(gm: fx.GraphModule) -> list[fx.Node]:
    """The inputs that are lists of ids with offsets and no weights, and that only our own calls read."""
    lists = set()
    for node in gm.graph.nodes:
        if node.target is unpack_entries or node.target is torch.ops.fxembed.td_to_kjt.default:
            ids, offsets, _, weights = node.args
        elif node.op == "call_module" and isinstance(module := gm.get_submodule(node.target), InputStage):
            outer = dict(zip(module.graph.graph.find_nodes(op="placeholder", sort=True), node.args))
            lists |= {outer[inner] for inner in _id_lists(module.graph)}
            continue
        elif node.op == "call_module" and isinstance(module, TableBatchedLookup | CheckIds):
            _, ids, offsets, weights = node.args
        else:
            continue
        others = {i for i, o, w in zip(ids, offsets, weights) if o is None or w is not None}
        lists |= set(ids) - others
    return [node for node in lists if node.op == "placeholder" and len(node.users) == 1]


def _raising(error: Exception) -> Callable[..., Any]:
    """Raised during compilation, an error would be buried in one of Dynamo's, or be swallowed."""

    def run(*args: Any) -> None:
        raise error

    return run


def _run_passes(
    gm: fx.GraphModule, context: Context, passes: Sequence[Pass], history: History | None = None
) -> fx.GraphModule:
    def keep(name: str) -> None:
        if history is not None:
            history.keep(name, gm, context.describe)

    keep("captured")
    for node, name, _ in graphs.checkpointed_regions(gm):
        for inner, outer in zip(getattr(gm, name).graph.find_nodes(op="placeholder"), node.args[1:]):
            if isinstance(outer, fx.Node) and outer in context.tensors:
                context.tensors[inner] = context.tensors[outer]
        setattr(gm, name, _run_passes(getattr(gm, name), context, passes))
        keep("checkpointed_region")
    for run in passes:
        gm.meta["fxembed"] = context
        gm = run(gm) or gm
        keep(name_of_pass(run))
    gm.meta.pop("fxembed", None)  # it holds the real tensors, which a cached graph must not keep alive
    gm.graph.lint()
    return gm


def name_of_pass(run: Pass) -> str:
    return getattr(getattr(run, "func", run), "__name__", type(run).__name__)
