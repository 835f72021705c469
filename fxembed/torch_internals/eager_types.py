"""What Dynamo may trace on a tensor of the `EAGER_TYPES`: lookups, and on trial, the start of a product.

Anything else breaks the graph.
"""

import operator
from typing import Any

import torch
from torch import fx

from . import tree_leaves
from .dynamo import EAGER_TYPES, running
from .graph_breaks import break_graph
from .parallel import call_around

_LOOKUPS_AND_FACTS = {"embedding", "embedding_bag", "detach", "_get_data_attr", "size", "dim", "numel"}
# "numpy_T" is `.T` from torch 2.14 on.
TRANSPOSES = {"t", "T", "numpy_T", "mT", "transpose", "swapaxes", "swapdims", "permute"}
_ON_TRIAL = "fxembed_place"


def install() -> None:
    from torch._dynamo.output_graph import SubgraphTracer

    call_around(SubgraphTracer, "create_proxy", _create_proxy)


def end_trial(gm: fx.GraphModule) -> None:
    """If any node that is on trial is left, have the frame traced again, with a graph break in its place."""
    left = {node.meta[_ON_TRIAL] for node in gm.graph.nodes if _ON_TRIAL in node.meta}
    if left and (captured := running()):
        captured.untraced |= left
        raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the only one that a backend may raise


def _create_proxy(
    create: Any, graph: Any, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any
) -> Any:
    place = None
    if (captured := running()) and kind.startswith("call") and _is_a_read(target, args, kwargs):
        tx, place = graph.output_graph.current_tx, tuple[Any, ...]()
        while tx is not None:
            tx, place = tx.parent, (*place, tx.f_code, tx.instruction_pointer)
        if place in captured.untraced or not _may_start_a_product(target, args):
            break_graph("it reads a sharded, pruned, dynamic or offloaded weight")
    proxy = create(graph, kind, target, args, kwargs, *more, **options)
    if place:
        proxy.node.meta[_ON_TRIAL] = place
    return proxy


def _is_eager(leaf: Any) -> bool:
    return isinstance(leaf, fx.Proxy) and type(leaf.node.meta.get("example_value")) in EAGER_TYPES


def _is_a_read(target: Any, args: Any, kwargs: Any) -> bool:
    if getattr(target, "__name__", target) in _LOOKUPS_AND_FACTS:
        return False
    if isinstance(target, torch._ops.HigherOrderOperator):
        return False
    if target is getattr and args[1] not in ("T", "mT", "H", "mH"):
        return False
    return any(map(_is_eager, tree_leaves((args, kwargs))))


def _may_start_a_product(target: Any, args: Any) -> bool:
    name = args[1] if target is getattr else getattr(target, "__name__", target)
    if target is operator.getitem:
        return isinstance(args[1][0] if isinstance(args[1], tuple) and args[1] else args[1], slice)
    return name in TRANSPOSES or (name == "linear" and not _is_eager(args[0]))
