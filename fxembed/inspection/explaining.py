"""`explain`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from ..compiler.capture import captured_methods
from ..compiler.dry_run import captured_afresh, preserve_state
from ..planner import Plan
from ..tables.init import on_meta
from .call import ModelCall
from .facts import compile_logs, options_of, report_on
from .report import Report
from .simulate import simulate


def explain(
    model: nn.Module | Callable[..., Any],
    /,
    *args: Any,
    world_size: int | None = None,
    plan: Plan | None = None,
    **kwargs: Any,
) -> Report:
    """Report what is done with each table, or why not. Given arguments, first run the model on them.

        print(fxembed.explain(model, *batch))
        print(fxembed.explain(model.loss, *batch))

    The model need not be transformed, and is left as it was. With no arguments, it reports on the calls and
    optimizer steps made so far. With sharded tables, every rank must make a call that has arguments.

    world_size: show the graph and the plan that so many ranks would have, from this one process.
    plan: the same, for a plan of your own.
    """
    call = ModelCall.of(model, args, kwargs, "explain")
    model, runs = call.model, bool(args or kwargs or call.method)
    if world_size is not None or plan is not None or (on_meta(model) and runs):
        return simulate(call, world_size, plan)
    if not runs:
        if not compile_logs(model):
            raise ValueError("This model is not transformed. Transform it, or give explain a batch to try.")
        return report_on(model)
    call.prepare("explain")
    captured = (
        nullcontext() if captured_methods(model) else captured_afresh(model, options_of(model), call.method)
    )
    with captured, preserve_state(model, args, kwargs):
        call.run()
        return report_on(model)
