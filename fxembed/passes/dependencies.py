"""Which nodes could run before the model is even called, and what holds back the others."""

from collections.abc import Hashable

import torch
from torch import fx

from ..torch_internals import tree_leaves
from ..utils.source import source_in
from .context import Context
from .effects import Effects
from .nodes import name_of, tensors_of
from .purity import draws_random_numbers


def why_late(effects: Effects, context: Context, routes: set[fx.Node]) -> dict[fx.Node, str]:
    """For each node that cannot, what it needs that is trained, random or has a side effect.

    `routes` read their tables' shapes, not their values.
    """
    late: dict[fx.Node, str] = {}
    spoiled = _changed_for_good(effects)  # also memory that is written to, once a late node has used it
    trained: set[str] = set()  # the reasons that name a trained input, and not yet how it is used
    barrier, autocasts = None, 0
    grad_mode = first_grad_mode = torch.is_grad_enabled()
    for before, node in zip([None, *effects.nodes], effects.nodes):
        name = name_of(node)
        if name == "_set_grad_enabled":
            grad_mode = bool(node.args[0])
        elif name.endswith("_autocast"):
            autocasts += 1 if "enter" in name else -1
        elif before is not None and effects.region[node] != effects.region[before]:
            barrier = barrier or f"what comes after {_located(node)}, which may change anything"
        sources = node.args[1:] if node in routes else node.all_input_nodes
        reasons = [
            *(late.get(source) for source in tree_leaves(sources) if isinstance(source, fx.Node)),
            *(spoiled.get(place) for place in effects.contested(node)),
            barrier,
        ]
        if node.op == "placeholder":
            if (tensor := context.tensors.get(node)) is not None and tensor.requires_grad:
                late[node] = f"{context.name(tensor, 'an argument')!r}, which is trained"
                trained.add(late[node])
        elif reason := next(filter(None, reasons), None):
            late[node] = (
                f"{reason} and reaches them through {_located(node)}" if reason in trained else reason
            )
        elif node in routes:
            if grad_mode != first_grad_mode:
                late[node] = "another grad mode than the model is called in"
        elif reason := _why_late_itself(effects, node, autocasts > 0):
            late[node] = reason
        if node in late and node.op != "placeholder":
            for place in effects.contested(node):
                spoiled.setdefault(place, late[node])
    return late


def _changed_for_good(effects: Effects) -> dict[Hashable, str]:
    """The caller's and the model's memory that the graph writes to."""
    places: dict[Hashable, str] = {}
    for node in effects.nodes:
        if node not in effects.pure and not effects.writes_own_memory(node):
            for place in effects.contested(node) & effects.outside:
                places.setdefault(place, f"a tensor that is changed in place by {_located(node)}")
    return places


def _why_late_itself(effects: Effects, node: fx.Node, under_autocast: bool) -> str | None:
    if node.op not in ("call_function", "call_method") or "embedding" in name_of(node):
        return "an earlier lookup"
    if node not in effects.pure and not effects.writes_own_memory(node):
        what = "draws random numbers" if draws_random_numbers(node) else "may have a side effect"
        return f"{_located(node)}, which {what}"
    if under_autocast and any(tensor.is_floating_point() for tensor in tensors_of(node)):
        return f"{_located(node)}, which runs under autocast"
    return None


def _located(node: fx.Node) -> str:
    source = source_in(node.stack_trace)
    return f"`{name_of(node) or node.name}`" + (f" ({source.file}:{source.line})" if source else "")
