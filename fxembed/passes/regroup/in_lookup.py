"""Having a batched call write a regroup's outputs, or else a regroup node's inputs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from ...ops.regroup import tie
from ...ops.spec import Axis, Output
from ...torch_internals import size_hint
from ..nodes import example, results_of
from ..outputs import add_output, lookup_behind, repeat_lookups
from .chains import Chain, Chains, row_shape, sources_of

# Looking an id up once more costs as much as a node takes to copy this many rows, roughly.
_COPIES_PER_ID = 4
_UNKNOWN_BAG = 4  # ids, where only the data tells


class OutputLayout(NamedTuple):
    """What a call must write for a regroup to disappear."""

    outputs: list[list[fx.Node]]  # the lookups in each root, then in outputs that nothing reads
    reach: list[set[fx.Node]]  # for each, those that get a gradient whenever it does


def call_of(chains: Chains, source: fx.Node, lead: int) -> Any:
    """The batched call, if the source is one lookup's result, and could as well be written elsewhere."""
    if lookup_behind(source) is None or example(source).dim() <= lead:
        return None
    return None if chains.is_watched(source) or chains.is_written(source, source) else source.args[0]


def lay_out(chains: Chains, group: Sequence[Chain], spent: Collection[fx.Node]) -> OutputLayout | str:
    """The layout, or why there is none. `spent` are the sources that only these chains use."""
    lead, root = group[0].lead, group[0].root
    sources = sources_of(group)
    call, *others = {call_of(chains, source, lead) for source in sources}
    if call is None or others:
        return "its columns do not all come straight from one batched call"
    if chains.region[call] != chains.region[root]:
        return "a change of mode, such as no_grad or autocast, comes after the lookup"
    if example(sources[0]).dtype != example(root).dtype:
        return "it casts"
    outputs, starting = [], {chains.span(source, lead).start: source for source in sources}
    for chain in group:
        parts = [
            starting[column] for column in chain.columns[np.isin(chain.columns, list(starting))].tolist()
        ]
        if not np.array_equal(chain.columns, [c for source in parts for c in chains.span(source, lead)]):
            return "it cuts through a lookup's rows"
        if example(chain.root).requires_grad != any(example(source).requires_grad for source in parts):
            return "a group has frozen tables alone"
        outputs.append(parts)

    uses = Counter(source for parts in outputs for source in parts)
    again = sum((count - (s in spent)) * _work(chains, s, lead) for s, count in uses.items())
    if again * _COPIES_PER_ID > sum(len(chain.columns) for chain in group):
        return "copying the features that are used more than once is cheaper than looking them up again"

    reach = [set(chain.sources) for chain in group]
    unused = [source for source in sources if source not in uses]
    outputs += by_reach(group, unused)
    reach += [set(parts) for parts in outputs[len(reach) :]]
    # Only Dynamo has a graph of its own for inference.
    if "example_value" in root.meta and not any(example(chain.root).requires_grad for chain in group):
        return OutputLayout(outputs, [set(parts) for parts in outputs])
    if any(
        reached != {s for parts in outputs if reached.issuperset(parts) for s in parts} for reached in reach
    ):
        return "its groups draw on different joins, whose tables get their gradients together"
    return OutputLayout(outputs, reach)


def write_layout(gm: fx.GraphModule, group: Sequence[Chain], layout: OutputLayout) -> list[fx.Node]:
    """Add the layout to its call, and return what stands for each root."""
    lead, (outputs, reach) = group[0].lead, layout
    shapes = [row_shape(chain.root, lead) for chain in group]
    results = [side_by_side(parts, lead, shape) for parts, shape in zip(outputs, shapes)]
    results += [side_by_side(parts, lead) for parts in outputs[len(group) :]]
    if all(reached == set(parts) for parts, reached in zip(outputs, reach)):
        return results[: len(group)]
    bit = {source: 1 << at for at, source in enumerate(dict.fromkeys(s for parts in outputs for s in parts))}
    holds, reached = ([sum(bit[s] for s in set(sources)) for sources in sets] for sets in layout)
    with gm.graph.inserting_before(results[0].next):  # each later one went in before it
        return results_of(gm.graph.call_function(tie, (results, holds, reached)), len(group))


def by_reach(group: Sequence[Chain], sources: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Lookups in sets that can be one output: those of one call that get their gradients together."""
    reach, sets = [set(chain.sources) for chain in group], defaultdict(list)
    for source in sources:
        sets[source.args[0], *(source in reached for reached in reach)].append(source)
    return list(sets.values())


def side_by_side(sources: Sequence[fx.Node], lead: int, shape: Sequence[int] | None = None) -> fx.Node:
    """A new output of the sources' call, which has each of them looked up once more."""
    call = sources[0].args[0]
    shape = shape or [sum(math.prod(row_shape(source, lead)) for source in sources)]
    repeats = repeat_lookups(call, list(map(lookup_behind, sources)))
    result = add_output(call, Output(repeats, (*map(Axis, range(lead)), *shape), lead))
    like, trained = example(sources[0]), any(example(source).requires_grad for source in sources)
    with like.fake_mode:
        result.meta["example_value"] = like.new_empty([*like.shape[:lead], *shape], requires_grad=trained)
    return result


def _work(chains: Chains, source: fx.Node, lead: int) -> float:
    """The elements that a lookup reads for each row of the batch."""
    call: Any = source.args[0]
    ids = example(call.args[1][lookup_behind(source)])
    count, bags = size_hint(ids.numel()), size_hint(math.prod(example(source).shape[:-1]))
    return len(chains.span(source, lead)) * (
        max(count / bags, 1) if count is not None and bags else _UNKNOWN_BAG
    )
