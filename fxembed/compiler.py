"""The Dynamo backend: runs the passes on each captured graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from . import dynamo
from .passes import DEFAULT, Pass
from .passes.context import Context


class NotFusedError(RuntimeError):
    """Under `strict=True`, a lookup was left alone."""

    def __init__(self, reasons: dict[str, str]) -> None:
        lines = [f"  {name}: {reason}" for name, reason in reasons.items()]
        super().__init__("\n".join(["strict=True, but these tables are not fused:", *lines]))


@dataclass(frozen=True)
class Options:
    kernel: str = "auto"
    passes: tuple[Pass, ...] | None = None
    strict: bool = False


def compile_graph(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    model: nn.Module | None,
    options: Options,
    notes: dict[str, None],
) -> Callable[..., Any]:
    """Adds to `notes`, an ordered set, whatever keeps the lookups from being one batched call."""
    context = Context(model, options.kernel, notes=notes)
    placeholders = gm.graph.find_nodes(op="placeholder")
    context.tensors.update(
        (node, value) for node, value in zip(placeholders, inputs) if isinstance(value, Tensor)
    )
    if reason := dynamo.why_graph_ends(gm):
        context.note(f"A graph break: {reason}")
    try:
        gm = _run_passes(gm, context, DEFAULT if options.passes is None else options.passes)
    except Exception as error:
        return _raising(error)
    return (
        _raising(NotFusedError(context.left_alone)) if options.strict and context.left_alone else gm.forward
    )


def _raising(error: Exception) -> Callable[..., Any]:
    """Raised during compilation, an error would be buried in one of Dynamo's, or be swallowed."""

    def run(*args: Any) -> None:
        raise error

    return run


def _run_passes(gm: fx.GraphModule, context: Context, passes: Sequence[Pass]) -> fx.GraphModule:
    for node, body, context_fn in dynamo.checkpointed_regions(gm):
        target, *operands = node.args
        for inner, outer in zip(body.graph.find_nodes(op="placeholder"), operands):
            if isinstance(outer, fx.Node) and outer in context.tensors:
                context.tensors[inner] = context.tensors[outer]
        # Dynamo's operator is only a mark for AOTAutograd. Run as it is, it loses the random state.
        node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
        if context_fn:
            gm.add_submodule(name := f"{node.name}_context_fn", _Calling(context_fn))
            with gm.graph.inserting_before(node):
                node.update_kwarg("context_fn", gm.graph.get_attr(name))
        setattr(gm, target.target, _run_passes(body, context, passes))  # type: ignore[union-attr, arg-type]
    for run in passes:
        gm.meta["fxembed"] = context
        gm = run(gm) or gm
    gm.meta.pop("fxembed", None)  # it holds the real tensors, which a cached graph must not keep alive
    gm.graph.lint()
    gm.recompile()
    return gm


class _Calling(nn.Module):
    """Lets a graph refer to a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function
