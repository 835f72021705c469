"""The `regroup` pass. `chains` finds what goes where, and then `in_lookup` or `as_node` takes it there."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import networkx as nx
import numpy as np
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ...kernels import regroup as kernels
from ...ops.regroup import RegroupOutcome
from ...torch_internals import size_hint
from ...utils.reasons import Reason
from ..context import context_of
from ..nodes import example, hand_over, name_of
from ..outputs import drop_unread_outputs
from . import as_node, in_lookup
from .chains import CUTS, Chain, Chains, is_cast, is_join, same_rows, sources_of
from .fbgemm import is_permute

# A node costs about as much as cutting or joining this many tensors. On large ones it also saves copying.
_FEWEST_SAVED, _FEWEST_SAVED_IF_LARGE, _LARGE = 16, 5, 1 << 18
_VARYING = Reason(
    "A regroup runs as written, since its widths change from call to call",
    "Split by Python integers that stay the same in every call",
)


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
    rewriter = _Rewriter(gm, kernel)
    while rewriter.run_round():
        pass
    for node in list(gm.graph.nodes):
        if is_permute(node):
            as_node.replace_permute(gm, rewriter.context, node, kernel)
        elif is_join(node) and _cuts_at_varying_places(node):
            rewriter.context.note(_VARYING, node)
    gm.recompile()
    return gm


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, kernel: str) -> None:
        self.gm, self.kernel, self.context = gm, kernel, context_of(gm)
        self.settled: set[fx.Node] = set()  # roots that stay as they are
        self.opaque: set[fx.Node] = set()  # joins that stay, so others had better read them than their parts

    def run_round(self) -> bool:
        """Decide on each group that no other's rewrite has touched. Says whether anything was decided."""
        if not any(is_join(node) and node not in self.settled for node in self.gm.graph.nodes):
            return False
        chains, before = Chains(self.gm, self.opaque), len(self.settled) + len(self.opaque)
        touched: set[fx.Node] = set()
        for group in _groups(chains, self.settled):
            if touched.isdisjoint(node for chain in group for node in (*chain.steps, *chain.sources)):
                touched.update(self._decide(chains, group))
        for call in chains.calls if touched else ():
            drop_unread_outputs(call)
        return bool(touched) or len(self.settled) + len(self.opaque) > before

    def _decide(self, chains: Chains, group: list[Chain]) -> Collection[fx.Node]:
        """Rewrite the group, and return the nodes that this touched; or add to `settled` or `opaque`."""
        if len({example(chain.root).dtype for chain in group}) > 1:
            if casts := [chain.root for chain in group if is_cast(chain.root)]:
                self.settled.update(casts)
                return ()
            group = [chain for chain in group if example(chain.root).dtype == example(group[0].root).dtype]
        roots = {chain.root: chain for chain in group}
        unneeded = chains.unneeded(roots)
        if staying := {s for chain in group for s in chain.steps[1:] if s not in unneeded and is_join(s)}:
            self.opaque.update(staying)
            return ()

        sources = sources_of(group)
        looked_up = [source for source in sources if in_lookup.call_of(chains, source, group[0].lead)]
        spent = [s for s in looked_up if all(user in unneeded or user in roots for user in s.users)]
        results = _regroups(chains, group, looked_up, spent) and self._build(chains, group, spent, unneeded)
        if not results:
            self.settled.update(roots)
            return ()
        for root, result in zip(roots, results):
            hand_over(root, result)
        stale = {node for node in (*roots, *unneeded) if not _is_result(chains, node)}.difference(sources)
        chains.erase([*stale, *spent])
        return {*stale, *sources}

    def _build(
        self, chains: Chains, group: list[Chain], spent: list[fx.Node], unneeded: Collection[fx.Node]
    ) -> list[fx.Node] | None:
        """What is to stand for each root, if anything pays. `spent`: the lookups that only they use."""
        sources, note = sources_of(group), functools.partial(self.context.note_regroup, group[0].root)
        pieces = len(as_node.plan(chains, group, [[source] for source in sources]).terms)
        widths = tuple(len(chain.columns) for chain in group)
        layout = in_lookup.lay_out(chains, group, set(spent))
        if isinstance(layout, in_lookup.OutputLayout):
            note(RegroupOutcome(widths, pieces, "lookup"))
            return in_lookup.write_layout(self.gm, group, layout)

        others = dict.fromkeys(sources).keys() - spent
        inputs = [*in_lookup.by_reach(group, spent), *([source] for source in sources if source in others)]
        steps = {step for chain in group for step in chain.steps[1:]}
        if not _permutes(group):
            saved = sum(step in unneeded for step in steps) + len(spent) - len(inputs)
            large = sum(size_hint(example(chain.root).numel()) or 0 for chain in group) >= _LARGE
            if saved < (_FEWEST_SAVED_IF_LARGE if large else _FEWEST_SAVED):
                return None
            if self.context.inductor and not _feeds_on_lookups(chains, sources, group[0].root):
                note(RegroupOutcome(widths, pieces, None, "it is left to Inductor"))
                return None
        outcome = note(RegroupOutcome(widths, pieces, "node", layout))
        return as_node.insert(self.gm, chains, group, inputs, set(spent), self.kernel, outcome)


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
        roots = sorted(filter(described.__contains__, component), key=chains.position.__getitem__)
        first, *rest = (described[root] for root in roots)
        yield [first, *(chain for chain in rest if _can_move(chains, chain, first))]


def _can_move(chains: Chains, chain: Chain, first: Chain) -> bool:
    return same_rows(example(chain.root), example(first.root), chain.lead) and all(
        (source.op == "placeholder" or chains.position[source] < chains.position[first.root])
        and not chains.is_written(source, first.root, chain.root)
        for source in chain.sources
    )


def _regroups(
    chains: Chains, group: Sequence[Chain], looked_up: Sequence[fx.Node], spent: Sequence[fx.Node]
) -> bool:
    """Whether the chains do more than plain joins, which `join_outputs` folds."""
    taken = Counter(np.concatenate([chain.columns for chain in group]).tolist() if looked_up else ())
    repeats = any(taken[chains.span(source, group[0].lead).start] > 1 for source in looked_up)
    cuts = any(_is_cut(step) for chain in group for step in chain.steps[1:])
    return repeats or len(spent) < len(looked_up) or cuts or _permutes(group)


def _permutes(group: Sequence[Chain]) -> bool:
    return any(is_permute(step) for chain in group for step in chain.steps)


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
