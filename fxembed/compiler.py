"""The Dynamo backend: runs the passes on each captured graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from . import torch_internals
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


def backend_for(model: nn.Module, options: Options) -> Callable[..., Any]:
    reference = weakref.ref(model)  # Dynamo keeps its backends for good

    def fxembed(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _compile(gm, inputs, reference(), options)

    return fxembed


def _compile(
    gm: fx.GraphModule, inputs: Sequence[Any], model: nn.Module | None, options: Options
) -> Callable[..., Any]:
    context = Context(model, options.kernel)
    context.tensors.update(
        (node, value)
        for node, value in zip(gm.graph.find_nodes(op="placeholder"), inputs)
        if isinstance(value, Tensor)
    )
    gm = _run_passes(gm, context, DEFAULT if options.passes is None else options.passes)
    if options.strict and (reasons := context.left_alone):

        def refuse(*args: Any) -> None:  # raised here, Dynamo would bury it in an error of its own
            raise NotFusedError(reasons)

        return refuse
    return gm.forward


def _run_passes(gm: fx.GraphModule, context: Context, passes: Sequence[Pass]) -> fx.GraphModule:
    for node, body in torch_internals.checkpointed_regions(gm):
        for inner, outer in zip(body.graph.find_nodes(op="placeholder"), node.args[1:]):
            if outer in context.tensors:
                context.tensors[inner] = context.tensors[outer]
        # Dynamo's operator is only a mark for AOTAutograd. Run as it is, it loses the random state.
        node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
        if context_fn := body.meta.get("_checkpoint_context_fn"):
            node.update_kwarg("context_fn", context_fn)
        setattr(gm, node.args[0].target, _run_passes(body, context, passes))
    for run in passes:
        gm.meta["fxembed"] = context
        gm = run(gm) or gm
    gm.meta.pop("fxembed", None)  # it holds the real tensors, which a cached graph must not keep alive
    gm.graph.lint()
    gm.recompile()
    return gm
