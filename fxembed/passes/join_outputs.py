from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..call import Axis, Output
from ..lookup import TableBatchedLookup
from .effects import example, name_of, real_users, reshaped_in_place

RESHAPES = {
    "unsqueeze",
    "squeeze",
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "contiguous",
    "getitem",
    "float",
    "to",
}
JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}


class _Part(NamedTuple):
    """A batched call's output, which reaches a join through reshapes that nothing else uses."""

    call: fx.Node
    chain: list[fx.Node]  # from the join's argument back to the call's output

    @property
    def output(self) -> int:
        return self.chain[-1].args[1]  # type: ignore[return-value]


def join_outputs(gm: fx.GraphModule) -> fx.GraphModule:
    """Have a batched call write its results where `cat` or `stack` would copy them.

    Before:  a, b = batched_lookup(...); y = cat([a.unsqueeze(1), b.unsqueeze(1)], 1)
    After:   y, = batched_lookup(...)

    Other tensors may sit among them: the join then stays, with one argument for each stretch of
    lookups. Left alone: results that are also used elsewhere, and graphs that record no shapes.
    """
    reshaped = reshaped_in_place(gm)
    for node in list(gm.graph.nodes):
        known = isinstance(example(node), Tensor) and id(example(node)) not in reshaped
        if node.op == "call_function" and name_of(node) in JOINS and known:
            _fold(gm, node)
    for node in gm.graph.find_nodes(op="call_module"):
        if isinstance(module := gm.get_submodule(node.target), TableBatchedLookup):
            kept = [at for at, output in enumerate(module.outputs) if output.lookups]
            module.outputs = [module.outputs[at] for at in kept]
            renumbered = {old: new for new, old in enumerate(kept)}
            for user in list(node.users):
                user.update_arg(1, renumbered[user.args[1]])
    gm.recompile()
    return gm


def _fold(gm: fx.GraphModule, join: fx.Node) -> None:
    result, name = example(join), name_of(join)
    items = join.args[0] if join.args else join.kwargs["tensors"]
    stacked = name == "stack"
    if (
        not isinstance(items, list | tuple)
        or "out" in join.kwargs
        or result.is_nested
        or not result.is_contiguous()
    ):
        return
    dim = join.args[1] if len(join.args) > 1 else join.kwargs.get("dim", join.kwargs.get("axis", 0))
    dim = min(1, result.dim() - 1) if name == "hstack" else dim
    if not isinstance(dim, int) or any(example(item).dim() + stacked != result.dim() for item in items):
        return
    dim %= result.dim()

    parts = [_trace_back(gm, join, item, dim) if items.count(item) == 1 else None for item in items]
    pieces: list[tuple[fx.Node, bool]] = []  # the new join's arguments, and whether each is folded
    stale: list[fx.Node] = []
    for call, pairs in itertools.groupby(zip(items, parts), lambda pair: pair[1] and pair[1].call):
        stretch, its_parts = zip(*pairs)
        size = len(stretch) if stacked else sum(example(item).shape[dim] for item in stretch)
        shape = [*result.shape[:dim], size, *result.shape[dim + 1 :]]
        if call and len(stretch) > 1 and (joined := _join(gm, its_parts, shape, dim)):
            with result.fake_mode:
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
    new.meta.update(join.meta)
    join.replace_all_uses_with(new)
    for node in (join, *stale):
        for query in list(node.users):
            gm.graph.erase_node(query)
        gm.graph.erase_node(node)


def _trace_back(gm: fx.GraphModule, join: fx.Node, item: fx.Node, dim: int) -> _Part | None:
    result, value, chain = example(join), example(item), [item]
    # Under `no_grad`, or with a promotion, the join does more than copy.
    if value.dtype != result.dtype or (value.requires_grad and not result.requires_grad):
        return None
    while len(real_users(node := chain[-1])) == 1 and name_of(node) in RESHAPES and node.args:
        source: Any = node.args[0]
        if source.op == "call_module" and isinstance(
            module := gm.get_submodule(source.target), TableBatchedLookup
        ):
            rows = example(node)
            line = math.prod(value.shape[dim:])  # what the item adds to each line of the joined matrix
            whole_rows = statically_known_true(line % rows.shape[-1] == 0)
            plain = (
                module.outputs[_Part(source, chain).output].shape is None
                and rows.requires_grad == value.requires_grad
            )
            return _Part(source, chain) if plain and whole_rows else None
        if not _keeps_elements(node, example(source)):
            return None
        chain.append(source)
    return None


def _keeps_elements(node: fx.Node, source: Any) -> bool:
    if not isinstance(source, Tensor) or (source.dtype, source.device) != (
        example(node).dtype,
        example(node).device,
    ):
        return False
    if name_of(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(item is None or item is ... or item == slice(None) for item in index)
    return example(node).is_contiguous()


def _join(gm: fx.GraphModule, parts: Sequence[_Part], shape: list[Any], dim: int) -> fx.Node | None:
    """Make the parts one output of their call, if its shape can be told from the first part's."""
    first, module = example(parts[0].chain[-1]).shape, gm.get_submodule(str(parts[0].call.target))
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
    assert isinstance(module, TableBatchedLookup)
    outputs = list(module.outputs)
    outputs.append(Output(tuple(outputs[part.output].lookups[0] for part in parts), tuple(sizes), dim))
    for part in parts:
        outputs[part.output] = Output(())
    module.outputs = outputs
    with gm.graph.inserting_after(parts[0].call):
        return gm.graph.call_function(operator.getitem, (parts[0].call, len(outputs) - 1))
