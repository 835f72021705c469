"""What a backend can learn of the graph that Dynamo hands it, and the way on to Inductor."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

ASSERT, NO_MESSAGE = torch._assert_async, "assertion error"  # what Dynamo makes of an `assert` on a tensor


class Interruption(NamedTuple):
    """Why Dynamo broke a graph or gave up on a frame, and at which of the user's lines."""

    headline: str
    file: str | None = None
    line: int | None = None
    at_limit: bool = False  # of graphs for one function

    @classmethod
    def of(cls, message: str, file: str | None, line: int | None) -> Interruption:
        return cls(message.strip().partition("\n")[0], file, line)


class GraphCall(nn.Module):
    """A module that fxembed puts in a graph. It is no part of the model, so global module hooks skip it."""

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


def why_graph_ends(gm: fx.GraphModule) -> Interruption | None:
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    return Interruption.of(reason.reason, frame and frame.filename, frame and frame.lineno)


def checkpointed_regions(gm: fx.GraphModule) -> Iterator[tuple[fx.Node, str, Any]]:
    """Each call that Dynamo made of `torch.utils.checkpoint`, its body's attribute, and its `context_fn`."""
    for node in gm.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            name = node.args[0].target
            yield node, name, getattr(gm, name).meta.get("_checkpoint_context_fn")


def leave_modes(error: BaseException, forward: Any, grad_enabled: bool) -> None:
    """A graph has no `with`, so an error skips the nodes that end a mode. Its frame holds the open ones."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code is forward.__code__:
            for value in reversed(list(frame.f_locals.values())):
                if isinstance(value, torch.autocast | torch._C._InferenceMode):
                    value.__exit__(None, None, None)
    torch.set_grad_enabled(grad_enabled)


def call_directly(gm: fx.GraphModule) -> None:
    """Generate its code now, and keep global module hooks from it. Each graph has a class of its own."""
    gm.recompile()
    fx._lazy_graph_module._LazyGraphModule.force_recompile(gm)
    calls = {name: module for name, module in gm.named_children() if isinstance(module, GraphCall)}
    vars(gm).update(calls)  # where they are found without `__getattr__`
    type(gm)._call_impl = GraphCall._call_impl  # type: ignore[method-assign, assignment]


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
