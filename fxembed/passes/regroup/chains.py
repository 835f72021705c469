"""Reducing a chain of cuts, views, casts and joins to which columns go where.

The chain's own operators are run on small tensors of column numbers, so every spelling means what torch says.
"""

import bisect
import heapq
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from ...kernels.interface import TABLE_DTYPES
from ...ops.lookup import TableBatchedLookup
from ...ops.regroup import permuted_columns
from ...torch_internals import is_fake, tree_leaves
from ..effects import Effects
from ..nodes import (
    CASTS,
    JOINS,
    RESHAPES,
    SHAPE_QUERIES,
    calls_of,
    example,
    joined_axis,
    name_of,
    reshaped_in_place,
)
from .fbgemm import CONSTANTS, constant_order, is_permute

CUTS = {
    "getitem", "slice", "select", "narrow", "split", "split_with_sizes", "tensor_split", "hsplit", "chunk",
    "unbind", "transpose", "permute",
}  # fmt: skip
_RESHAPES = RESHAPES | {"clone", "alias"}
_STEPS = CUTS | _RESHAPES | CASTS | JOINS
_REMOVABLE = _STEPS | CONSTANTS | SHAPE_QUERIES
_MOST_COLUMNS = 1 << 20


class Chain(NamedTuple):
    """How one fresh tensor comes about. In it and its sources, the first `lead` axes count as rows."""

    root: fx.Node
    lead: int
    columns: np.ndarray  # numbered as by `Chains.span`
    sources: list[fx.Node]  # all that its gradient reaches, even if it has none of their columns
    steps: list[fx.Node]  # what lies between, and the root


class _Traced(NamedTuple):
    """A tensor with 2 for each of its leading sizes, holding `column * rows + row`; or several of them."""

    numbers: Any
    inputs: list[fx.Node]  # empty for a source


class Chains(Effects):
    """The chains of one graph as it stood. They begin anew at the nodes in `opaque`."""

    def __init__(self, gm: fx.GraphModule, opaque: Collection[fx.Node]) -> None:
        self.calls = calls_of(gm, TableBatchedLookup)
        super().__init__(gm, {*self.calls, *filter(is_permute, gm.graph.nodes)})
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self._opaque, self._reshaped = opaque, reshaped_in_place(gm)
        self._traced: dict[Hashable, _Traced | None] = {}
        self._spans: dict[tuple[fx.Node, int], range] = {}
        self._columns = 0
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._watched: set[int] = set()
        for node in self.nodes:
            if node not in self.pure and node.op != "output":
                for place in self._touched(node) & self._written:
                    self._writes[place].append(self.position[node])
            if node.op == "output" or name_of(node) in ("register_hook", "retain_grad", "grad", "backward"):
                self._watched.update(id(example(n)) for n in node.all_input_nodes)
        self._idle: set[fx.Node] = set()  # what nothing needs even now
        for node in reversed(self.nodes):
            if self._idle.issuperset(node.users) and self._is_removable(node):
                self._idle.add(node)

    def describe(self, root: fx.Node) -> Chain | None:
        """The chain that ends in a join, or in a cast of one."""
        value = example(root)
        if self._blind_writes or not (lead := self._lead(root)) or not value.is_contiguous():
            return None
        if not self._fits(root, lead) or not (traced := self._step(root, lead, root)):
            return None
        sources: list[fx.Node] = []
        steps, waiting, seen = [root], list(traced.inputs), set()
        for node in waiting:
            if node not in seen:
                seen.add(node)
                inner = self._trace(node, lead, root)
                assert inner
                (steps if inner.inputs else sources).append(node)
                waiting += inner.inputs
        return Chain(root, lead, traced.numbers[(0,) * lead].flatten().numpy() >> lead, sources, steps)

    def span(self, source: fx.Node, lead: int) -> range:
        """The numbers of a source's columns."""
        if (source, lead) not in self._spans:
            first, self._columns = self._columns, self._columns + math.prod(row_shape(source, lead))
            self._spans[source, lead] = range(first, self._columns)
        return self._spans[source, lead]

    def is_written(self, node: fx.Node, after: fx.Node, before: fx.Node | None = None) -> bool:
        """Whether the node's memory may be written to between two others."""
        first, end = self.position[after], self.position[before or self.nodes[-1]]
        return any(
            bisect.bisect_right(writes := self._writes[place], first) < bisect.bisect_left(writes, end)
            for place in self._memory[node]
        )

    def is_watched(self, node: fx.Node) -> bool:
        """Whether its gradient can be seen, so that nothing may bypass it."""
        return id(example(node)) in self._watched

    def unneeded(self, chains: dict[fx.Node, Chain]) -> set[fx.Node]:
        """What nothing would need if these roots were made straight from their sources."""
        dead, seen = set(self._idle), set(chains)
        sources: set[fx.Node] = set()
        waiting = sorted(-self.position[root] for root in chains)  # a heap, with the last node on top
        while waiting:
            node = self.nodes[-heapq.heappop(waiting)]
            unused = node not in sources and all(user in dead or user in chains for user in node.users)
            if unused and self._is_removable(node):
                dead.add(node)
            elif node in chains:
                sources.update(chains[node].sources)
            else:
                continue
            for before in node.all_input_nodes:
                if before not in seen and before in self.position:
                    seen.add(before)
                    heapq.heappush(waiting, -self.position[before])
        return dead

    def erase(self, nodes: Collection[fx.Node]) -> None:
        self._idle.difference_update(nodes)
        for node in sorted(nodes, key=self.position.__getitem__, reverse=True):
            node.graph.erase_node(node)

    def _is_removable(self, node: fx.Node) -> bool:
        name = name_of(node)
        return (
            (node in self.pure and name in _REMOVABLE) or is_permute(node) or name == "kt_regroup_arguments"
        )

    def _lead(self, node: fx.Node) -> int:
        """How many axes come before the one that is joined. 0 if it is no join."""
        name, value = name_of(node), example(node)
        if node not in self.pure or not isinstance(value, Tensor):
            return 0
        if is_cast(node):
            inner = node.all_input_nodes[0]
            while name_of(inner) in _RESHAPES:
                inner = inner.all_input_nodes[0]
            return self._lead(inner)
        if name not in JOINS:
            return int(is_join(node))
        lead = joined_axis(node) or 0
        while lead > 1 and statically_known_true(value.shape[lead - 1] == 1):
            lead -= 1
        return lead

    def _fits(self, node: fx.Node, lead: int) -> bool:
        value = example(node)
        return (
            isinstance(value, Tensor)
            and is_fake(value)
            and id(value) not in self._reshaped
            and value.layout == torch.strided
            and value.dtype in TABLE_DTYPES
            and value.dim() >= lead
            and all(map(is_concrete_int, value.shape[lead:]))
            and 0 < math.prod(row_shape(node, lead)) <= _MOST_COLUMNS
        )

    def _trace(self, node: fx.Node, lead: int, root: fx.Node) -> _Traced | None:
        if (key := (node, lead, self.region[root], example(root).dtype)) not in self._traced:
            fits, traced = self._fits(node, lead), None
            may_be_step = fits or isinstance(example(node), list | tuple)
            if may_be_step and self._can_bypass(node, self.region[root]):
                traced = self._step(node, lead, root)
            if fits and not traced:
                span = self.span(node, lead)
                numbers = torch.arange(span.start, span.stop, device="cpu") << lead
                traced = _Traced((numbers + _rows(lead)).view((2,) * lead + row_shape(node, lead)), [])
            self._traced[key] = traced
        return self._traced[key]

    def _can_bypass(self, node: fx.Node, region: int) -> bool:
        if node in self._opaque or self.is_watched(node):
            return False
        if node not in self.pure or self.region[node] != region:
            return False
        inputs = node.all_input_nodes
        # A view shows its source as it is when read. A copy stands for its source only while neither changes.
        is_view = bool(inputs) and not is_join(node) and self._memory[node] <= self._memory[inputs[0]]
        return is_view or not any(self.is_written(tensor, node) for tensor in (node, *inputs))

    def _step(self, node: fx.Node, lead: int, root: fx.Node) -> _Traced | None:
        """The node's numbers from those of its inputs, if it only moves columns within each row."""
        name, value = name_of(node), example(node)
        if not (name in _STEPS or is_permute(node)):
            return None
        inputs = tree_leaves(node.args[0] if node.args else node.kwargs.get("tensors"))
        parts = [isinstance(n, fx.Node) and self._trace(n, lead, root) for n in inputs]
        traced = dict(zip(inputs, filter(None, parts)))
        if not parts or not all(parts):
            return None
        given = [tensor for n in traced for tensor in tree_leaves(example(n))[:1]]
        result = value if isinstance(value, Tensor) else value[0]
        if isinstance(example(inputs[0]), Tensor) and not all(same_rows(t, result, lead) for t in given):
            return None
        if result.dtype != example(root).dtype and any(tensor.dtype != result.dtype for tensor in given):
            return None  # two casts in a row are not one
        if name in _RESHAPES | CASTS:
            if name in _RESHAPES and given[0].dtype != value.dtype:  # `view(dtype)`
                return None
            numbers = traced[inputs[0]].numbers.reshape((2,) * lead + row_shape(node, lead))
        else:
            try:
                numbers = _run(node, inputs, traced, lead)
            except (IndexError, RuntimeError, ValueError):  # it cuts the rows, or at places that vary
                return None
        if isinstance(value, Tensor) and not (
            isinstance(numbers, Tensor)
            and numbers.shape == (2,) * lead + row_shape(node, lead)
            and same_rows(value, _origin(node, inputs), lead)
            and torch.equal(flat := numbers.reshape(2**lead, -1), (flat[:1] >> lead << lead) + _rows(lead))
        ):
            return None
        return _Traced(numbers, list(traced))


def sources_of(group: Iterable[Chain]) -> list[fx.Node]:
    return list(dict.fromkeys(source for chain in group for source in chain.sources))


def is_join(node: fx.Node) -> bool:
    return name_of(node) in JOINS or is_permute(node.args[0] if node.target is operator.getitem else node)


def is_cast(node: fx.Node) -> bool:
    source = example(node.args[0]) if name_of(node) in CASTS and node.args else None
    return isinstance(source, Tensor) and source.dtype != getattr(example(node), "dtype", source.dtype)


def row_shape(node: fx.Node, lead: int) -> tuple[int, ...]:
    return tuple(map(int, example(node).shape[lead:]))


def same_rows(first: Tensor, second: Tensor, lead: int) -> bool:
    sizes = zip(first.shape[:lead], second.shape[:lead])
    return first.device == second.device and all(statically_known_true(a == b) for a, b in sizes)


def _rows(lead: int) -> Tensor:
    return torch.arange(2**lead, device="cpu")[:, None]


def _origin(node: fx.Node, inputs: list[fx.Node]) -> Tensor:
    """The tensor whose rows the node should have."""
    first = inputs[0]
    return example(first if isinstance(example(first), Tensor) else first.all_input_nodes[0])


def _run(node: fx.Node, inputs: list[fx.Node], traced: dict[fx.Node, _Traced], lead: int) -> Any:
    if is_permute(node):
        parts, single = [traced[n].numbers for n in inputs], isinstance(node.args[0], fx.Node)
        if (order := constant_order(node)) is None or lead != 1:
            raise ValueError
        columns = permuted_columns(node.target, [part.shape[1] for part in parts], single, order)  # type: ignore[arg-type]
        results = [torch.cat(parts, 1)[:, torch.from_numpy(chosen)] for chosen in columns]
        return results[0] if single else results

    def value_of(argument: fx.Node) -> Any:
        if argument in traced:
            return traced[argument].numbers
        if not isinstance(size := example(argument), int | torch.SymInt) or not is_concrete_int(size):
            raise ValueError
        return int(size)

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(*args, **kwargs)
