"""What a backend can learn of the graph that Dynamo hands it, and the way on to Inductor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx


def why_graph_ends(gm: fx.GraphModule) -> str | None:
    """The graph break that ended a captured graph, with the user's file and line."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    return located(reason.reason, frame and frame.filename, frame and frame.lineno)


def checkpointed_regions(gm: fx.GraphModule) -> Iterator[tuple[fx.Node, str, Any]]:
    """Each call that Dynamo made of `torch.utils.checkpoint`, its body's attribute, and its `context_fn`."""
    for node in gm.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            name = node.args[0].target
            yield node, name, getattr(gm, name).meta.get("_checkpoint_context_fn")


def splits_for_ddp() -> bool:
    """Whether the graph being compiled is one piece of several, which Dynamo will run on fake tensors."""
    return getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False)


def asks_for_retrace(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def inductor_settings(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def run_inductor(gm: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, inputs, config_patches=settings)  # type: ignore[return-value]


def located(reason: str, file: str | None, line: int | None) -> str:
    headline = reason.strip().partition("\n")[0]
    return f"{headline} ({file}:{line})" if file else headline
