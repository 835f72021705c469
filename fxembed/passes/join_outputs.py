import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ops.lookup import TableBatchedLookup
from ..ops.spec import Axis, Output
from .nodes import (
    JOINS,
    RESHAPES,
    calls_of,
    erase,
    example,
    hand_over,
    joined_axis,
    name_of,
    only_adds_axes,
    real_users,
    reshaped_in_place,
    stops_gradient,
)
from .outputs import add_output, drop_unread_outputs, lookup_behind

ON_THE_WAY = RESHAPES | {"getitem", "float", "to"}  # what may lie between a lookup and its join


class _JoinedLookup(NamedTuple):
    """A batched call's output, which reaches a join through reshapes that nothing else uses."""

    call: fx.Node
    lookup: int
    chain: list[fx.Node]  # from the join's argument back to the call's output


def join_outputs(gm: fx.GraphModule) -> fx.GraphModule:
    """Have a batched call write its results where `cat` or `stack` would copy them.

    Before:  a, b = batched_lookup(...); y = cat([a.unsqueeze(1), b.unsqueeze(1)], 1)
    After:   y, = batched_lookup(...)

    Other tensors may sit among them: the join then stays, with one argument for each stretch of
    lookups. Left alone: results that are also used elsewhere or reshaped under `no_grad`, and graphs that
    record no shapes.
    """
    reshaped = reshaped_in_place(gm)
    for node in list(gm.graph.nodes):
        if node.op == "call_function" and name_of(node) in JOINS and id(example(node)) not in reshaped:
            _fold(gm, node)
    for call in calls_of(gm, TableBatchedLookup):
        drop_unread_outputs(call)
    gm.recompile()
    return gm


def _fold(gm: fx.GraphModule, join: fx.Node) -> None:
    result, stacked = example(join), name_of(join) == "stack"
    items = join.args[0] if join.args else join.kwargs["tensors"]
    if not isinstance(result, Tensor) or not isinstance(items, list | tuple) or "out" in join.kwargs:
        return
    if result.is_nested or not result.is_contiguous() or (dim := joined_axis(join)) is None:
        return
    if any(example(item).dim() + stacked != result.dim() for item in items):
        return

    uses = Counter(items)
    parts = [_trace_back(join, item, dim) if uses[item] == 1 else None for item in items]
    pieces: list[tuple[fx.Node, bool]] = []  # the new join's arguments, and whether each is folded
    stale: list[fx.Node] = []
    for call, pairs in itertools.groupby(zip(items, parts), lambda pair: pair[1] and pair[1].call):
        stretch, its_parts = zip(*pairs)
        size = len(stretch) if stacked else sum(example(item).shape[dim] for item in stretch)
        shape = [*result.shape[:dim], size, *result.shape[dim + 1 :]]
        if call and len(stretch) > 1 and (joined := _join(its_parts, shape, dim)):
            with example(join).fake_mode:
                joined.meta["example_value"] = result.new_empty(shape, requires_grad=result.requires_grad)
            pieces.append((joined, True))
            stale += [node for part in its_parts for node in part.chain]
        else:
            pieces += [(item, False) for item in stretch]
    if not stale:
        return
    with gm.graph.inserting_before(join):
        nodes = [
            gm.graph.call_method("unsqueeze", (n, dim)) if stacked and not done else n for n, done in pieces
        ]
        new = nodes[0] if len(nodes) == 1 else gm.graph.call_function(torch.cat, (nodes, dim))
    hand_over(join, new)
    erase([join, *stale])


def _trace_back(join: fx.Node, item: fx.Node, dim: int) -> _JoinedLookup | None:
    result, value, chain = example(join), example(item), [item]
    # Under `no_grad`, or with a promotion, the join does more than copy.
    if value.dtype != result.dtype or (value.requires_grad and not result.requires_grad):
        return None
    while len(real_users(node := chain[-1])) == 1 and name_of(node) in ON_THE_WAY and node.args:
        source: Any = node.args[0]
        if (lookup := lookup_behind(node)) is not None:
            rows = example(node)
            line = math.prod(value.shape[dim:])  # what the item adds to each line of the joined matrix
            whole_rows = statically_known_true(line % rows.shape[-1] == 0)
            return (
                _JoinedLookup(source, lookup, chain)
                if whole_rows and rows.requires_grad == value.requires_grad
                else None
            )
        if not _keeps_elements(node, example(source)) or stops_gradient(node):
            return None
        chain.append(source)
    return None


def _keeps_elements(node: fx.Node, source: Any) -> bool:
    value = example(node)
    if not isinstance(source, Tensor) or (source.dtype, source.device) != (value.dtype, value.device):
        return False
    return only_adds_axes(node) if name_of(node) == "getitem" else value.is_contiguous()


def _join(parts: Sequence[_JoinedLookup], shape: list[Any], dim: int) -> fx.Node | None:
    """Make the parts one output of their call, if its shape can be told from the first part's."""
    first = example(parts[0].chain[-1]).shape
    sizes: list[int | Axis] = []
    for at, size in enumerate(shape):
        axes = [axis for axis, known in enumerate(first) if statically_known_true(known == size)]
        if isinstance(size, int):
            sizes.append(size)
        elif axes:
            sizes.append(Axis(axes[0]))
        elif at == dim and not any(isinstance(other, int) and other == 0 for other in shape):
            sizes.append(-1)
        else:
            return None
    return add_output(parts[0].call, Output(tuple(part.lookup for part in parts), tuple(sizes), dim))
