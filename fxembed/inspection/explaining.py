"""`explain`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch import nn

from ..capture import entries
from ..materialise import on_meta
from ..planner import Plan
from ..torch_internals import unwrap
from ..undo import captured_afresh, unchanged
from .facts import journals_of, options_of, report_on, require_forward
from .rehearsal import rehearse
from .report import Report


def explain(
    model: nn.Module, /, *args: Any, world_size: int | None = None, plan: Plan | None = None, **kwargs: Any
) -> Report:
    """Report what is done with each table, or why not. Given arguments, first run the model on them.

        print(fxembed.explain(model, *batch))

    The model need not be transformed, and is left as it was. With no arguments, it reports on the calls and
    optimizer steps made so far. With sharded tables, every rank must make a call that has arguments.

    world_size: show the graph and the plan that so many ranks would have, from this one process.
    plan: the same, for a plan of your own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes an nn.Module, but got {type(model).__name__}.")
    model = unwrap(model)
    if args or kwargs:
        require_forward(model, "explain")
    if world_size is not None or plan is not None or (on_meta(model) and (args or kwargs)):
        return rehearse(model, args, kwargs, world_size, plan)
    if not (args or kwargs):
        if not journals_of(model):
            raise ValueError("This model is not transformed. Transform it, or give explain a batch to try.")
        return report_on(model)
    with nullcontext() if entries(model) else captured_afresh(model, options_of(model)):
        with unchanged(model, args, kwargs):
            model(*args, **kwargs)
        return report_on(model)
