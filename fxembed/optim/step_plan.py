"""`StepPlan`: an optimizer's row updates, decided in one step and replayed in those after it.

A step judges each table by itself, and notes those whose gradients were plain rows. Later steps only check,
for all of those at once, that nothing has changed on which that rested. The step still judges the others.
"""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_internals
from ..kernels.interface import BagGradients, Targets
from ..tables.gradient import RowGradient, gradients_of
from ..tables.lazy_gradient import CallGradient, LazyGradient
from ..tables.memory import HostRows
from ..tables.weight import is_wrapped, local_of
from ..torch_internals import guards
from ..torch_internals.traps import raw_tensor
from . import lagging
from .apply import note_fused, overlap
from .rules import Group, OptimizerRule, State

Numbered = list[tuple[int, Any]]  # a group's parameters, each with its position among the optimizer's
_plans: weakref.WeakKeyDictionary[Optimizer, StepPlan] = weakref.WeakKeyDictionary()
_kind_of_gradient = operator.attrgetter("status", "backend", "shape", "dtype", "device", "sparse")
_is_fused = operator.attrgetter("update_fused")
_UNREPEATABLE = "differentiable", "stochastic_rounding"


class Replay(NamedTuple):
    """The part of this step that a plan has taken on. It may be none."""

    rest: list[Numbered]  # by group
    launches: Sequence[tuple[_Batch, list[Tensor], list[State], Targets]] = ()

    def run(self, optimizer: Optimizer) -> None:
        for launch, _, states, targets in self.launches:
            launch.run(optimizer.param_groups, states, targets)

    def updated(self) -> tuple[list[Tensor], list[Tensor]]:
        """Its tables, and their gradients."""
        return [*chain(*[each[0].tables for each in self.launches])], [
            *chain(*[each[1] for each in self.launches])
        ]


def replay_for(optimizer: Optimizer) -> Replay:
    """It changes nothing yet."""
    if (plan := _plans.get(optimizer)) is not None:
        if (replay := plan.replay(optimizer)) is not None:
            return replay
        del _plans[optimizer]
    return no_replay(optimizer)


def no_replay(optimizer: Optimizer) -> Replay:
    return Replay(_numbered(optimizer))


def plan_next_step(
    optimizer: Optimizer, rule: OptimizerRule, replay: Replay, judged: Iterable[Tensor]
) -> None:
    """After a step. `judged`: the tables beyond the replay's that a kernel has updated."""
    direct = (p for p in judged if not isinstance(local_of(p), HostRows))
    found = {id(p) for p in direct if _as_rows(rule, local_of(p.grad)) is not None}
    if found and not ((last := _plans.get(optimizer)) and found <= last.considered):
        _plans[optimizer] = StepPlan(optimizer, rule, found.union(map(id, replay.updated()[0])))


class StepPlan:
    """It holds neither gradients nor state, which the optimizer may drop at any time."""

    def __init__(self, optimizer: Optimizer, rule: OptimizerRule, chosen: set[int]) -> None:
        groups, self.considered = optimizer.param_groups, chosen
        self._rule, self._kinds = rule, [_kind_of_group(rule, group) for group in groups]
        self._parameters = [list(group["params"]) for group in groups]
        batches: dict[Any, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for at, (kind, parameters) in enumerate(zip(self._kinds, self._parameters)):
            for p in parameters if kind else ():
                if id(p) in chosen and (lazy := _as_rows(rule, local_of(p.grad))) is not None:
                    state_dtypes = tuple(optimizer.state[p][name].dtype for name in kind[2])
                    batches[kind, lazy.backend, lazy.device, lazy.dtype, state_dtypes, type(p)][at].append(p)
        launches = (_Batch(optimizer, rule, key[0], by_group) for key, by_group in batches.items())
        self._launches = [launch for launch in launches if not launch.would_race]
        planned = {id(p) for launch in self._launches for p in launch.tables}
        self._rest = [
            [each for each in group if id(each[1]) not in planned] for group in _numbered(optimizer)
        ]

    def replay(self, optimizer: Optimizer) -> Replay | None:
        """None if the step must be judged afresh."""
        if len(groups := optimizer.param_groups) != len(self._kinds):
            return None
        for group, kind, parameters in zip(groups, self._kinds, self._parameters):
            given = group["params"]
            if len(given) != len(parameters) or not all(map(operator.is_, given, parameters)):
                return None
            if _kind_of_group(self._rule, group) != kind:
                return None
        launches: Any = [launch.prepare(optimizer) for launch in self._launches]
        return None if None in launches else Replay(self._rest, launches)


class _Batch:
    """Tables that one call of a kernel updates."""

    def __init__(
        self, optimizer: Optimizer, rule: OptimizerRule, kind: Any, by_group: dict[int, list[Tensor]]
    ) -> None:
        self._rule, (self._kernel, self._sweeps, self._names) = rule, kind
        self.tables = list(chain(*by_group.values()))
        ends = pairwise(accumulate(map(len, by_group.values()), initial=0))
        self._groups = [(at, slice(*span)) for at, span in zip(by_group, ends)]
        self._is_wrapped = is_wrapped(self.tables[0])
        lazies: Any = [_as_rows(rule, local_of(p.grad)) for p in self.tables]
        self._gradient_kinds = list(map(_kind_of_gradient, lazies))
        self._backend, self._statuses = lazies[0].backend, [lazy.status for lazy in lazies]
        tensors = self._values(self._tensors(optimizer)[1])
        self._are_alike, self._addresses = guards.alike(tensors), list(map(Tensor.data_ptr, tensors))
        self.would_race = overlap(tuple(self._addresses), tuple(tensor.nbytes for tensor in tensors))
        # The last step's pieces; and if its gradients may be used again, their `id`s and what they share.
        self._places: Any = None
        self._cache: dict[Any, Any] = {}
        self._reused: tuple[list[int], list[weakref.ref[CallGradient]]] | None = None

    @torch_internals.outside_dynamo
    def prepare(self, optimizer: Optimizer) -> Any:
        with torch_internals.without_torch_function():
            gradients = list(gradients_of(self.tables))
            if (sources := self._sources(gradients)) is None:
                return None
            try:
                states, columns = self._tensors(optimizer)
            except (KeyError, TypeError):  # some state is gone
                return None
            tensors = self._values(columns)
            if not self._are_alike(tensors) or list(map(Tensor.data_ptr, tensors)) != self._addresses:
                return None
        return (
            self,
            gradients,
            states,
            Targets(columns[0], columns[1:], (), sources, self._places, self._cache),
        )

    @torch_internals.outside_dynamo
    def run(self, groups: list[Group], states: list[State], targets: Targets) -> None:
        targets.settings = settings = []
        for at, span in self._groups:
            settings += self._rule.advance(groups[at], self.tables[span], states[span])
        if not all(map(_is_fused, self._statuses)):
            note_fused(self._statuses)
        with torch_internals.profiled("fxembed::update"):
            if self._sweeps:
                lagging.sweep(self._backend, self._kernel, targets, self._statuses)
            else:
                self._backend.update(self._kernel, targets)
        torch.autograd.graph.increment_version(list(chain(targets.weights, *targets.states)))

    def _values(self, columns: list[list[Tensor]]) -> list[Tensor]:
        return list(map(raw_tensor, chain(*columns)) if self._sweeps else chain(*columns))

    def _tensors(self, optimizer: Optimizer) -> tuple[list[Any], list[list[Tensor]]]:
        """The tables' states; and the tensors to write to: the weights, then each kind of state."""
        states: list[Any] = list(map(optimizer.state.get, self.tables)) if self._names else []
        columns = [self.tables, *[list(map(operator.itemgetter(name), states)) for name in self._names]]
        return states, [list(map(local_of, column)) for column in columns] if self._is_wrapped else columns

    def _sources(self, gradients: list[Any]) -> list[BagGradients] | None:
        if self._reused is not None and list(map(id, gradients)) == self._reused[0]:
            all_shared: Any = [shared() for shared in self._reused[1]]
            if None not in all_shared and None not in [shared.spares() for shared in all_shared]:
                return [shared.gradients for shared in all_shared]
        self._reused = None
        sources: dict[BagGradients, int] = {}
        places, sharing = [], dict[Any, None]()
        for gradient, kind in zip(map(local_of, gradients), self._gradient_kinds):
            if (lazy := _as_rows(self._rule, gradient)) is None or _kind_of_gradient(lazy) != kind:
                return None
            sharing[shared := gradient.shared] = None
            pieces: Any = lazy.pieces if shared is None else [(shared.gradients, i) for i in lazy.pieces]
            places.append([(sources.setdefault(source, len(sources)), index) for source, index in pieces])
        sizes = [len(source.bags.layout.features) for source in sources]
        if places != self._places or sizes != self._cache.get("sizes"):
            self._places, self._cache = places, {"sizes": sizes}
        if None not in sharing and len(sharing) == len(sources):
            self._reused = list(map(id, gradients)), list(map(weakref.ref, sharing))
        return list(sources)


def _as_rows(rule: OptimizerRule, gradient: Any) -> LazyGradient | None:
    """What describes the gradient, if it is nothing but pieces. It may be a blank."""
    if type(gradient) is not RowGradient:
        return None
    lazy = gradient.lazy if gradient.shared is None else gradient.shared.blanks[gradient.place]
    is_special = lazy.penalty is not None or (rule.updates_rows and lazy.listed is not None)
    return lazy if lazy.is_lazy() and not is_special else None


def _kind_of_group(rule: OptimizerRule, group: Group) -> Any:
    """None if its tables are to be judged in every step."""
    if any(map(group.get, _UNREPEATABLE)):
        return None
    return rule.kernel_for(group), rule.moves_all_rows(group), tuple([spec.name for spec in rule.kept(group)])


def _numbered(optimizer: Optimizer) -> list[Numbered]:
    parameters = [group["params"] for group in optimizer.param_groups]
    return [
        list(enumerate(each, first))
        for each, first in zip(parameters, accumulate(map(len, parameters), initial=1))
    ]
