"""Driving Dynamo. Its private settings, counters and logs are touched here and nowhere else."""

from __future__ import annotations

import inspect
import logging
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

_SETTINGS = {
    "recompile_limit": 64,  # train, eval, no_grad and batch size 1 alone reach the default of 8
    "accumulated_recompile_limit": 4096,
    "allow_rnn": True,
    "optimize_ddp": False,  # it would split the graph between lookups
    "skip_nnmodule_hook_guards": False,  # or a hook added after the first call would never fire
    "suppress_errors": True,  # a frame that Dynamo fails on runs as before, and raises what it did before
}


class Captured:
    """`torch.compile` of a function, under settings that hold for its calls alone.

    `on_fallback` is told whenever Dynamo gives up on some code, which then runs eagerly.
    """

    def __init__(
        self, function: Callable[..., Any], backend: Callable[..., Any], on_fallback: Callable[[str], None]
    ) -> None:
        from torch._dynamo import config, utils

        self._function, self._backend, self._on_fallback = function, backend, on_fallback
        self._utils, self._patch = utils, config._make_closure_patcher(**_SETTINGS)
        self._compiled = self._compile()
        for logger in ("convert_frame", "variables.tensor"):
            logging.getLogger(f"torch._dynamo.{logger}").addFilter(_outside_our_calls)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        failures, revert = self._failures(), self._patch()
        _calls.depth += 1
        try:
            result = self._compiled(*args, **kwargs)
        except BaseException:
            if self._failures() != failures:  # Dynamo would give up for good over one bad batch
                self._compiled = self._compile()
            raise
        finally:
            _calls.depth -= 1
            revert()
        if self._failures() > failures:
            self._on_fallback(self._last_failure())
        return result

    def _compile(self) -> Callable[..., Any]:
        # Dynamo keeps its graphs and verdicts by code object, so use ones that no other model shares.
        function = self._function
        if isinstance(function, types.MethodType) and isinstance(function.__func__, types.FunctionType):
            function = types.MethodType(_with_own_code(function.__func__), function.__self__)

        def call(*args: Any, **kwargs: Any) -> Any:  # torch's own modules are traced only from outside
            return function(*args, **kwargs)

        isolation: dict[str, Any] = {}
        if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
            isolation["isolate_recompiles"] = True
        return torch.compile(_with_own_code(call), backend=self._backend, **isolation)

    def _failures(self) -> int:
        frames = self._utils.counters["frames"]
        return frames["total"] - frames["ok"]

    def _last_failure(self) -> str:
        failed = (
            attempt for attempt in reversed(self._utils.get_compilation_metrics()) if attempt.fail_reason
        )
        if (last := next(failed, None)) is None:
            return "Dynamo gave up on a frame"
        return _located(last.fail_reason or "", last.fail_user_frame_filename, last.fail_user_frame_lineno)


def why_graph_ends(gm: fx.GraphModule) -> str | None:
    """The graph break that ended a captured graph, with the user's file and line."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    frame = reason.user_stack[-1] if reason.user_stack else None
    return _located(reason.reason, frame and frame.filename, frame and frame.lineno)


def checkpointed_regions(gm: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule, Any]]:
    """Each call that Dynamo made of `torch.utils.checkpoint`, the graph of its body, and its `context_fn`."""
    for node in gm.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            body = getattr(gm, node.args[0].target)
            yield node, body, body.meta.get("_checkpoint_context_fn")


def _located(reason: str, file: str | None, line: int | None) -> str:
    headline = reason.strip().partition("\n")[0]
    return f"{headline} ({file}:{line})" if file else headline


def _with_own_code(function: Any) -> types.FunctionType:
    parts = (function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy = types.FunctionType(function.__code__.replace(), *parts)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


class _Calls(threading.local):
    depth = 0


_calls = _Calls()


def _outside_our_calls(record: logging.LogRecord) -> bool:
    """Dynamo's warnings run to pages and advise settings that are ours. The report has their gist."""
    return not _calls.depth or record.levelno != logging.WARNING
