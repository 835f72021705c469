from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from .. import torch_internals
from ..ops.terms import STEPS, TOTALS, Term, defer, step_name
from ..tables.store import PLAIN
from ..tables.table import register, store_of, table_of
from ..tables.watch import note_whole_read
from ..torch_internals.graphs import GraphCall
from ..utils.source import Source, source_in
from .context import context_of
from .lookups import find_lookups
from .nodes import add_module, example, name_of, real_users, tensors_of


class Deferred(GraphCall):
    """One step of a regulariser. It gives a `Term` where it can."""

    def __init__(self, func: Any, source: Source | None) -> None:
        super().__init__()
        self.func, self.source = func, source

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch_internals.runs_for_real():
            return self.func(*args, **kwargs)
        if (result := defer(self.func, args, kwargs)) is None:
            weights = [a.formula.weight if type(a) is Term else a for a in args if isinstance(a, Tensor)]
            result = self.func(*args, **kwargs)
            for weight in weights:
                note_whole_read(weight, self.func.__name__, self.source)
        return result


def penalties(gm: fx.GraphModule) -> fx.GraphModule:
    """Keep a regulariser on a whole table from making anything of the table's size.

    Before:  sum(mul(c, square(w)))
    After:   sum(mul(c, square(w))), each a call that puts its work off until the sum

    Whatever else reads a whole weight is left alone, and is reported. This pass always runs.
    """
    context = context_of(gm)
    lookups = {found.node: found for found in find_lookups(gm, context)}
    for found in lookups.values():
        if found.reason and found.weight is not None and (table := table_of(found.weight)):
            table.status.read_whole = replace(found.reason, source=source_in(found.node.stack_trace))
    names = {id(weight): name for name, (weight, _) in context.lookups.items()}
    for node in gm.graph.find_nodes(op="placeholder"):
        weight = context.tensors.get(node)
        if not isinstance(weight, nn.Parameter) or store_of(weight) is not PLAIN:
            continue
        readers = [user for user in node.users if user not in lookups and _is_trained(user)]
        if not readers or not (table_of(weight) or id(weight) in names):
            continue
        register(weight, names.get(id(weight), node.name))
        for reader in readers:
            if (chain := _chain(reader)) is None:
                note_whole_read(weight, name_of(reader) or reader.name, source_in(reader.stack_trace))
            for step in (step for step in chain or () if step.op != "call_module"):
                func: Any = getattr(Tensor, str(step.target)) if step.op == "call_method" else step.target
                name = add_module(
                    gm, f"deferred_{step_name(name_of(step))}", Deferred(func, source_in(step.stack_trace))
                )
                step.op, step.target = "call_module", name
    gm.recompile()
    return gm


def _is_trained(node: fx.Node) -> bool:
    """Our batched calls have no example value."""
    return any(tensor.requires_grad for tensor in tensors_of(node)) and node.op != "output"


def _chain(node: fx.Node) -> list[fx.Node] | None:
    """The node and the steps that follow from it, if they all end in totals."""
    if node.op == "call_module":
        return [] if str(node.target).startswith(("deferred_", "scored_")) else None
    name = step_name(name_of(node))
    if name in TOTALS:
        return [node] if example(node).dim() == 0 else None
    chains = list(map(_chain, real_users(node))) if name in STEPS else [None]
    return None if None in chains else [node, *(step for chain in chains for step in chain or ())]
