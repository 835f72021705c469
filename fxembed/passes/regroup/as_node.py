"""Having a node of its own do a regroup."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor, fx

from ...kernels.regroup import RegroupPlan
from ...ops.regroup import Permute, Regroup, RegroupOutcome
from ...torch_internals import size_hint, tree_leaves
from ..context import Context
from ..nodes import add_module, example, results_of
from .chains import Chain, Chains, row_shape
from .in_lookup import side_by_side


def plan(chains: Chains, group: Sequence[Chain], inputs: Sequence[Sequence[fx.Node]]) -> RegroupPlan:
    """For inputs that each hold some sources side by side."""
    spans = [[chains.span(source, group[0].lead) for source in parts] for parts in inputs]
    numbers = np.concatenate([np.arange(span.start, span.stop) for span in itertools.chain(*spans)])
    order = np.argsort(numbers)
    columns = [order[np.searchsorted(numbers, chain.columns, sorter=order)] for chain in group]
    return RegroupPlan.of([sum(map(len, parts)) for parts in spans], columns)


def insert(
    gm: fx.GraphModule,
    chains: Chains,
    group: Sequence[Chain],
    inputs: Sequence[Sequence[fx.Node]],
    spent: Collection[fx.Node],
    kernel: str,
    outcome: RegroupOutcome,
) -> list[fx.Node]:
    """Add the node, and return what stands for each root. The `spent` lookups are written side by side."""
    first, lead = group[0].root, group[0].lead
    reach = [set(chain.sources) for chain in group]
    module = Regroup(
        plan(chains, group, inputs),
        [row_shape(chain.root, lead) for chain in group],
        example(first).dtype,
        [{at for at, parts in enumerate(inputs) if parts[0] in reached} for reached in reach],
        lead,
        kernel,
        outcome,
    )
    nodes = tuple(side_by_side(parts, lead) if parts[0] in spent else parts[0] for parts in inputs)
    with gm.graph.inserting_before(first):
        return results_of(gm.graph.call_module(add_module(gm, "regroup", module), nodes), len(group))


def replace_permute(gm: fx.GraphModule, context: Context, node: fx.Node, kernel: str) -> None:
    """Replace an operator of FBGEMM's that no chain could see through."""
    tensors = [example(n) for n in tree_leaves(node.args[0])] + (results := tree_leaves(example(node)))
    if all(isinstance(t, Tensor) and t.dim() == 2 and size_hint(t.shape[1]) for t in tensors):
        widths = tuple(size_hint(result.shape[1]) or 0 for result in results)
        outcome = context.note_regroup(
            node, RegroupOutcome(widths, 0, "node", "its order is in tensors, which may change")
        )
        module = Permute(node.target, kernel, outcome)  # type: ignore[arg-type]
        node.op, node.target = "call_module", add_module(gm, "regroup", module)
