from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple

import networkx as nx
import numpy as np
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ..kernels import regroup as kernels
from ..regrouping import Outcome, Permute, Regroup
from ..torch_internals import size_hint, tree_leaves
from . import regroup_lookups as lookups
from .context import Context, context_of
from .effects import example, name_of
from .regroup_chains import CUTS, Chain, Chains, is_cast, is_join, row_shape, same_rows
from .regroup_fbgemm import is_permute

# A node costs about as much as cutting or joining this many tensors. On large ones it also saves copying.
_FEWEST_SAVED, _FEWEST_SAVED_IF_LARGE, _LARGE = 16, 5, 1 << 18


def regroup(gm: fx.GraphModule, kernel: str = "auto") -> fx.GraphModule:
    """Take columns straight to their groups, where a model cuts tensors apart and joins the pieces anew.

    Before:  a, b, c = cat(batched_lookup(...), 1).split(4, 1); x = cat([c, a], 1); y = cat([b, c], 1)
    After:   x, y = batched_lookup(...)
    Or:      x, y = regroup_0(*batched_lookup(...)), if that is cheaper, or there are other tensors too

    `kernel` is the node's. Nothing bypasses a tensor that is hooked or returned, a copy that is written to,
    or a change of mode. Left alone: chains too short to pay for a node, joins along the first axis, widths
    that vary, and graphs that record no shapes.
    """
    if kernel not in kernels.NAMES:
        raise ValueError(f"kernel={kernel!r} is not one of {', '.join(map(repr, kernels.NAMES))}.")
    context = context_of(gm)
    settled: set[fx.Node] = set()  # roots that stay as they are
    opaque: set[fx.Node] = set()  # joins that stay, so that others had better read them than their parts
    while any(is_join(node) and node not in settled for node in gm.graph.nodes):
        chains, before = Chains(gm, opaque), len(settled) + len(opaque)
        rewrote = any(
            _rewrite(gm, context, chains, group, kernel, settled, opaque)
            for group in _groups(chains, settled)
        )
        if not rewrote and len(settled) + len(opaque) == before:
            break
    for node in list(gm.graph.nodes):
        if is_permute(node):
            _permute_by_arguments(gm, context, node, kernel)
        elif is_join(node) and _cuts_at_varying_places(node):
            context.note("A regroup runs as written, since its widths change from call to call", node)
    gm.recompile()
    return gm


def _groups(chains: Chains, settled: Collection[fx.Node]) -> Iterator[list[Chain]]:
    """Chains that share sources, and that could all be done where the first one ends."""
    described = {n: chain for n in chains.nodes if n not in settled and (chain := chains.describe(n))}
    unneeded = chains.unneeded(described)
    shared = nx.Graph(
        (root, (source, chain.lead, chains.region[root]))
        for root, chain in described.items()
        if root not in unneeded
        for source in chain.sources
    )
    for component in nx.connected_components(shared):
        first, *rest = (chain for root, chain in described.items() if root in component)
        yield [first, *(chain for chain in rest if _can_move(chains, chain, first))]


def _can_move(chains: Chains, chain: Chain, first: Chain) -> bool:
    return same_rows(example(chain.root), example(first.root), chain.lead) and all(
        (source.op == "placeholder" or chains.position[source] < chains.position[first.root])
        and not chains.is_written(source, first.root, chain.root)
        for source in chain.sources
    )


def _rewrite(
    gm: fx.GraphModule,
    context: Context,
    chains: Chains,
    group: list[Chain],
    kernel: str,
    settled: set[fx.Node],
    opaque: set[fx.Node],
) -> bool:
    """Rewrite the group; or else add to `settled` or `opaque`, for the next round. Says which."""
    if len({example(chain.root).dtype for chain in group}) > 1:
        if casts := [chain.root for chain in group if is_cast(chain.root)]:
            settled.update(casts)
            return False
        group = [chain for chain in group if example(chain.root).dtype == example(group[0].root).dtype]
    roots, lead = {chain.root: chain for chain in group}, group[0].lead
    unneeded = chains.unneeded(roots)
    steps = {step for chain in group for step in chain.steps[1:]}
    if staying := {step for step in steps if step not in unneeded and is_join(step)}:
        opaque.update(staying)
        return False

    sources = list(dict.fromkeys(source for chain in group for source in chain.sources))
    looked_up = [source for source in sources if lookups.call_of(chains, source, lead)]
    spent = [s for s in looked_up if all(user in unneeded or user in roots for user in s.users)]
    permutes = any(map(is_permute, (*roots, *steps)))
    taken = Counter(np.concatenate([chain.columns for chain in group]).tolist() if looked_up else ())
    shares = any(source not in spent or taken[chains.span(source, lead).start] > 1 for source in looked_up)
    if not (permutes or shares or any(map(_is_cut, steps))):  # plain joins, as `join_outputs` folds them
        settled.update(roots)
        return False

    pieces = len(_plan(chains, group, [[source] for source in sources]).terms)
    widths = tuple(len(chain.columns) for chain in group)
    layout = lookups.lay_out(chains, group, set(spent))
    if isinstance(layout, lookups.Layout):
        _record(context, Outcome(widths, pieces, "lookup"))
        results = lookups.write_layout(gm, group, layout)
    else:
        inputs = [*lookups.by_reach(group, spent), *([source] for source in sources if source not in spent)]
        saved = len(steps & unneeded.keys()) + len(spent) - len(inputs)
        large = sum(size_hint(example(root).numel()) or 0 for root in roots) >= _LARGE
        pays = permutes or saved >= (_FEWEST_SAVED_IF_LARGE if large else _FEWEST_SAVED)
        if pays and context.inductor and not (permutes or _feeds_on_lookups(chains, sources, group[0].root)):
            _record(context, Outcome(widths, pieces, None, "it is left to Inductor"))
            pays = False
        if not pays:
            settled.update(roots)
            return False
        module = Regroup(
            _plan(chains, group, inputs),
            [row_shape(root, lead) for root in roots],
            example(group[0].root).dtype,
            [{at for at, parts in enumerate(inputs) if parts[0] in chain.sources} for chain in group],
            lead,
            kernel,
            _record(context, Outcome(widths, pieces, "node", layout)),
        )
        nodes = [lookups.add_output(gm, parts, lead) if parts[0] in spent else parts[0] for parts in inputs]
        with gm.graph.inserting_before(group[0].root):
            call = gm.graph.call_module(_add(gm, module), tuple(nodes))
            results = [gm.graph.call_function(operator.getitem, (call, at)) for at in range(len(group))]
    for root, result in zip(roots, results):
        result.meta.update(root.meta)
        root.replace_all_uses_with(result)
    for node in sorted([*roots, *unneeded], key=chains.position.__getitem__, reverse=True):
        if node not in sources and not _is_result(chains, node):
            gm.graph.erase_node(node)
    lookups.drop_lookups(gm, spent)
    return True


def _plan(chains: Chains, group: Sequence[Chain], inputs: Sequence[Sequence[fx.Node]]) -> kernels.Plan:
    """For inputs that each hold some sources side by side."""
    spans = [[chains.span(source, group[0].lead) for source in parts] for parts in inputs]
    numbers = np.concatenate([np.arange(span.start, span.stop) for span in itertools.chain(*spans)])
    order = np.argsort(numbers)
    columns = [order[np.searchsorted(numbers, chain.columns, sorter=order)] for chain in group]
    return kernels.Plan.of([sum(map(len, parts)) for parts in spans], columns)


def _is_cut(node: fx.Node) -> bool:
    """Whether it has only some of its input's columns."""
    if name_of(node) not in CUTS:
        return False
    result, source = example(node), example(node.all_input_nodes[0])
    if not isinstance(result, Tensor) or not isinstance(source, Tensor):
        return True
    return size_hint(result.numel()) != size_hint(source.numel())


def _is_result(chains: Chains, node: fx.Node) -> bool:
    return node.target is operator.getitem and node.args[0] in chains.calls


def _feeds_on_lookups(chains: Chains, sources: Sequence[fx.Node], root: fx.Node) -> bool:
    """Whether a node could run beside the lookups, with no dense layer before it."""
    computed = [source for source in sources if source.op != "placeholder"]
    return bool(computed) and all(
        _is_result(chains, source) and chains.region[source] == chains.region[root] for source in computed
    )


def _cuts_at_varying_places(join: fx.Node) -> bool:
    cuts = [example(item) for item in join.all_input_nodes if name_of(item) in CUTS]
    varying = [v for v in cuts if isinstance(v, Tensor) and v.dim() > 1 and not is_concrete_int(v.shape[-1])]
    return len(varying) > 1 and len(cuts) >= _FEWEST_SAVED_IF_LARGE


def _permute_by_arguments(gm: fx.GraphModule, context: Context, node: fx.Node, kernel: str) -> None:
    """Replace an operator of FBGEMM's that no chain could see through."""
    tensors = [example(n) for n in tree_leaves(node.args[0])] + (results := tree_leaves(example(node)))
    if all(isinstance(t, Tensor) and t.dim() == 2 and size_hint(t.shape[1]) for t in tensors):
        widths = tuple(size_hint(result.shape[1]) or 0 for result in results)
        outcome = _record(context, Outcome(widths, 0, "node", "its order is in tensors, which may change"))
        node.op, node.target = "call_module", _add(gm, Permute(node.target, kernel, outcome))  # type: ignore[arg-type]


def _record(context: Context, outcome: Outcome) -> Outcome:
    """Graphs of one model, such as for training and inference, share the entry of a regroup."""
    return context.regroups.setdefault(astuple(outcome), outcome)


def _add(gm: fx.GraphModule, module: nn.Module) -> str:
    name = next(name for n in itertools.count() if not hasattr(gm, name := f"regroup_{n}"))
    gm.add_submodule(name, module)
    return name
