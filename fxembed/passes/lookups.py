"""Finding the lookups in a graph, and telling which of them the kernels cover."""

import operator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from .. import kernels
from ..kernels.interface import Pooling
from ..ops.lookup import WEIGHTED_MEAN, why_not_inputs
from ..ops.spec import Lookup
from ..tables.modules import COMPUTED, TableModule, why_not_options, why_not_weight
from ..torch_internals import is_fake
from ..utils.arguments import bound_arguments
from ..utils.reasons import Reason
from .context import Context
from .nodes import example
from .normalize import normalize_lookups


def summed_embedding(
    input: Tensor, weight: Tensor, per_sample_weights: Tensor | None, padding_idx: int | None, sparse: bool
) -> Tensor:
    """The sum of `F.embedding` over the ids' last axis. Unlike in a bag, the padding row counts."""
    rows = F.embedding(input, weight, padding_idx, sparse=sparse)
    return (rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(-1)).sum(-2)


_LOOKUPS = F.embedding, F.embedding_bag, summed_embedding


@dataclass
class Found:
    node: fx.Node
    name: str
    table: fx.Node
    weight: Tensor | None  # the real tensor, or a fake one for an exported graph's input; None if computed
    ids: fx.Node
    offsets: fx.Node | None
    weights: fx.Node | None
    lookup: Lookup  # with no table yet
    reason: Reason | None = None  # why it is not covered


def find_lookups(gm: fx.GraphModule, context: Context) -> list[Found]:
    """The graph's lookups. Those in another tracer's spelling are first rewritten as calls of `F`."""
    normalize_lookups(gm, context)
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [_describe(gm, context, node) for node in calls if node.target in _LOOKUPS]


def arguments(node: fx.Node) -> dict[str, Any]:
    """A lookup's arguments, by their names in `torch.nn.functional`."""
    return bound_arguments(node.target, node.args, node.kwargs)


def _describe(gm: fx.GraphModule, context: Context, node: fx.Node) -> Found:
    given = arguments(node)
    table, mode, offsets = given["weight"], given.get("mode"), given.get("offsets")
    weight = operator.attrgetter(table.target)(gm) if table.op == "get_attr" else context.tensors.get(table)
    if weight is None and table.op == "placeholder" and not context.tensors:
        weight = example(table)
    pooling = {None: Pooling.NONE, "sum": Pooling.SUM}.get(mode, Pooling.MEAN)
    last = offsets is not None and given["include_last_offset"]
    options = given["padding_idx"], last, given["sparse"], node.target is summed_embedding
    implicit = node.meta.get("implicit", False) or (context.is_implicit(node) and not given["sparse"])
    found = Found(
        node,
        _module_path(node) if weight is None else context.name(weight, _module_path(node)),
        table,
        weight,
        given["input"],
        offsets,
        given.get("per_sample_weights"),
        Lookup(-1, pooling, *options, implicit),
    )
    context.lookups.setdefault(found.name, (weight, node.stack_trace))
    context.has_bare_lookups |= not _is_by_a_module(node, context)
    scaling = given.get("max_norm"), given.get("scale_grad_by_freq", False)
    found.reason = why_not_options(*scaling, mode) or _why_not(found, context)
    return found


def _why_not(found: Found, context: Context) -> Reason | None:
    weight, lookup = found.weight, found.lookup
    if weight is None or not (isinstance(weight, nn.Parameter) or is_fake(weight)):
        return Reason("its weight is computed or passed in, not a parameter", COMPUTED.advice)
    if reason := context.why_not_owner(weight) or why_not_weight(weight):
        return reason
    if any(isinstance(option, fx.Node) for option in lookup):
        advice = "Keep the lookup's options, such as padding_idx, the same in every call"
        return Reason("its options change from call to call", advice)
    if lookup.padding_idx is not None and not -len(weight) <= lookup.padding_idx < len(weight):
        return Reason("its padding_idx is out of range", "Give padding_idx a row of the table")
    if found.weights is not None and lookup.pooling == Pooling.MEAN:
        return WEIGHTED_MEAN
    ids, offsets, weights = (example(node) for node in (found.ids, found.offsets, found.weights))
    known = ids is not None and (found.offsets is None or offsets is not None)
    if known and (reason := why_not_inputs(lookup, weight, ids, offsets, weights)):
        return reason
    if context.kernel == "auto":
        try:
            kernels.choose("auto", weight.device, weight.dtype)
        except kernels.UnsupportedError as error:
            return Reason(str(error).rstrip("."), "Run `fxembed doctor` to see what each kernel lacks")
    return None


def _module_path(node: fx.Node) -> str:
    """The best name that a graph has for a table which no model lists."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0].removeprefix("L['self'].") if stack else node.name


def _is_by_a_module(node: fx.Node, context: Context) -> bool:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    kind = stack[-1][1] if stack else type(context.model)
    is_in_its_frame = not stack and context.is_in_table_forward(node)  # after a graph break
    return is_in_its_frame or (isinstance(kind, type) and issubclass(kind, TableModule))
