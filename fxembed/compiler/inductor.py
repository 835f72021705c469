"""Inductor for a graph's dense stage. Lookups stay out: AOTAutograd would make their gradients dense."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx, nn

from ..ops.full_softmax import FullSoftmaxLoss
from ..ops.input_stage import InputStage
from ..ops.lookup import TableBatchedLookup
from ..ops.regroup import Permute, Regroup
from ..ops.topk import TopK
from ..passes.effects import Effects
from ..passes.nodes import calls_of, example, name_of, reshaped_in_place
from ..passes.penalties import Deferred
from ..passes.subgraph import outline
from ..sharding.lookup import wait_rows
from ..torch_internals.graphs import GraphCall, run_inductor
from ..torch_internals.traps import materialize


def compile_dense_stage(
    gm: fx.GraphModule, tensors: Mapping[fx.Node, Tensor], settings: dict[str, Any]
) -> None:
    """Replace all that need not run before the last lookup with one call of compiled code.

    What is scheduled to run while rows travel gets a call of its own. `tensors` has the real tensors
    behind the graph's inputs. If Inductor raises, what it was given is as it was.
    """
    early, plain = _sparse_stage(gm)
    for node in (late := _after_scoring(gm, early)):
        gm.graph.output_node().prepend(node)
    nodes = list(gm.graph.nodes)[: -len(late) or None]  # up to the one that the stage comes before
    dense = [node for node in nodes[:-1] if node not in early and node.op != "placeholder"]
    sizes = [n for n in gm.graph.find_nodes(op="placeholder") if isinstance(example(n), torch.SymInt)]

    def compiled(subgraph: fx.GraphModule, inputs: list[fx.Node]) -> nn.Module:
        function = run_inductor(subgraph, given := [tensors.get(n, example(n)) for n in inputs], settings)
        matrices = [
            at for at, value in enumerate(given) if isinstance(value, nn.Parameter) and value.dim() == 2
        ]

        def run(*args: Any) -> Any:
            for at in matrices:  # the generated code reads their memory with no operator
                materialize(args[at])
            return function(*args)

        return Calling(run)

    stages = [("dense_stage", dense, nodes[-1])]
    if plain and (waits := gm.graph.find_nodes(op="call_function", target=wait_rows)):
        count = len(set(dense).intersection(nodes[: nodes.index(waits[-1])]))
        stages = [("overlapped_stage", dense[:count], waits[-1]), ("dense_stage", dense[count:], nodes[-1])]
    for name, chosen, before in stages:
        if not set(chosen).issuperset(user for node in chosen for user in node.users):
            outline(gm, chosen, name, compiled, before, sizes)


class Calling(GraphCall):
    """Lets a graph refer to a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["forward"] = function


def _sparse_stage(gm: fx.GraphModule) -> tuple[set[fx.Node], bool]:
    """Our own calls, what must run before them, and the taking apart of their results.

    Also whether the rest may be cut in two, which a change of mode or a write in place rules out.
    """
    ours = {node for node in gm.graph.nodes if is_ours(gm, node)}
    effects = Effects(gm, ours)
    order = effects.order()
    order.add_edges_from((node, "lookups") for node in ours)
    early = nx.ancestors(order, "lookups") if ours else set()
    # Inductor's update of running statistics would spoil the copy that an eager call saved for backward,
    # and it would take an input that is reshaped in place for its final shape.
    statistics = {node.args[1] for node in early if name_of(node) == "batch_norm"}
    reshaped = reshaped_in_place(gm)
    for node in effects.nodes:
        if (name_of(node) == "batch_norm" and node.args[1] in statistics) or id(example(node)) in reshaped:
            early |= {node, *nx.ancestors(order, node)}
    if any(effects.region[node] for node in early):  # a mode that begins here must also end here
        last = effects.region[effects.nodes[-1]]
        closing = next(node for node in effects.nodes if effects.region[node] == last)
        early |= {closing, *nx.ancestors(order, closing)}
    for node in effects.nodes:
        source = node.args[0] if node.target is operator.getitem else None
        if source in early and not isinstance(example(source), Tensor):
            early.add(node)
    return early, not any(effects.region[node] or effects.contested(node) for node in effects.nodes)


def _after_scoring(gm: fx.GraphModule, early: set[fx.Node]) -> list[fx.Node]:
    """The products with whole tables and all that must follow them, in order. These stay out as well."""
    if not (late := set(calls_of(gm, FullSoftmaxLoss | TopK)) - early):
        return []
    effects = Effects(gm, late)
    if any(effects.region[node] for node in late):  # a mode that ends here must also begin here
        late |= {node for node in effects.nodes if effects.region[node]}
    order = effects.order()
    late = late.union(*(nx.descendants(order, node) for node in late)) - early
    return [node for node in effects.nodes[:-1] if node in late and node.op != "placeholder"]


def is_ours(gm: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_function":
        if getattr(node.target, "__module__", "").startswith("fxembed."):
            return True
        node = next(iter(node.all_input_nodes), node)  # a checkpointed region's body comes first
        if node.op != "get_attr":
            return False
    elif node.op != "call_module":
        return False
    target = operator.attrgetter(str(node.target))(gm)
    return isinstance(target, nn.Module) and any(
        isinstance(m, TableBatchedLookup | Regroup | Permute | InputStage | Deferred)
        or (m is not target and isinstance(m, FullSoftmaxLoss | TopK))
        for m in target.modules()
    )
