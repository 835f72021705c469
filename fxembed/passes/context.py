"""What the passes know beyond the graph, and where they say what they left alone."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from ..ops.regroup import RegroupOutcome
from ..tables.modules import table_modules, why_not_module
from ..tables.table import TableStatus, register, store_of
from ..torch_internals import own_weight
from ..utils.reasons import Reason

_logger = logging.getLogger(__name__)


class Refusal(NamedTuple):
    """Why a lookup is left alone."""

    name: str  # of its table
    reason: Reason
    status: TableStatus | None = None  # that is to be told, once the graph has run
    key: Any = None  # in `TableStatus.left_alone`


@dataclass
class Context:
    model: nn.Module | None = None  # gives tables their names
    kernel: str = "auto"
    tensors: dict[fx.Node, Tensor] = field(default_factory=dict)  # the real tensors behind placeholders
    left_alone: list[Refusal] = field(default_factory=list)
    notes: dict[Reason, str | None] = field(default_factory=dict)  # for the report, each with a stack trace
    # By a table's name: its weight, and the stack trace of its first lookup.
    lookups: dict[str, tuple[Tensor | None, str | None]] = field(default_factory=dict)
    regroups: dict[Any, RegroupOutcome] = field(default_factory=dict)  # for the report
    has_bare_lookups: bool = False  # that no table module makes
    inductor: bool = False  # whether it will compile the dense stage
    is_implicit: Callable[[fx.Node], bool] = lambda lookup: False  # see `Lookup.implicit`
    is_in_table_forward: Callable[[fx.Node], bool] = lambda lookup: False
    # Graphs, since the passes also run on the bodies of checkpoints within them.
    to_stage: fx.Graph | None = None  # the one whose input stage is to be split off
    whole_call: fx.Graph | None = None  # the one that is all that the model's method does

    def __post_init__(self) -> None:
        self._names: dict[int, str] = {}
        self._refusals: dict[int, Reason] = {}
        self._tables: set[int] = set()
        self._alike: Counter[Any] = Counter()
        if self.model is not None:
            named = [*self.model.named_buffers(), *self.model.named_parameters()]
            self._names = {id(tensor): name for name, tensor in named}
            for path, module in reversed(list(table_modules(self.model))):
                weight = own_weight(module)
                self._names[id(weight)] = path or type(module).__name__
                self._tables.add(id(weight))
                if reason := why_not_module(module):
                    self._refusals[id(weight)] = reason

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a graph has other nodes and tensors, so it starts afresh."""

    def has_sharded_tables(self) -> bool:
        return any(store_of(tensor).group for tensor in self.tensors.values())

    def name(self, weight: Tensor, default: str) -> str:
        return self._names.get(id(weight), default)

    def describe(self, node: fx.Node) -> dict[str, Any]:
        """What the report should know of an input that is the model's."""
        key = id(self.tensors.get(node, node))
        return {"parameter": self._names[key], "is_table": key in self._tables} if key in self._names else {}

    def why_not_owner(self, weight: Tensor) -> Reason | None:
        """Why a module that has this weight is not covered."""
        return self._refusals.get(id(weight))

    def note(self, reason: Reason, node: fx.Node | None = None) -> None:
        if reason not in self.notes:
            _logger.info("%s", reason)
        self.notes[reason] = None if node is None else node.stack_trace

    def note_regroup(self, node: fx.Node, outcome: RegroupOutcome) -> RegroupOutcome:
        """Graphs of one model, such as for training and inference, share the entry of a regroup."""
        self._alike[key := (astuple(outcome), node.stack_trace)] += 1  # as in a loop over towers
        return self.regroups.setdefault((*key, self._alike[key]), outcome)

    def leave_alone(self, name: str, weight: Tensor | None, reason: Reason) -> None:
        if weight is None or self.why_not_owner(weight):  # the report asks the owner afresh
            self.left_alone.append(Refusal(name, reason))
        else:
            status = register(weight, name).status
            self.left_alone.append(Refusal(name, reason, status, (weight.device, weight.dtype)))


def context_of(gm: fx.GraphModule) -> Context:
    """The context that capture attached to the graph; or, for a pass run alone, one of the graph's own."""
    return gm.meta.get("fxembed") or Context(gm)
