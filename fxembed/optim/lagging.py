"""Rules that move every row, at the cost of the rows in the batch.

A step leaves the other rows behind. A lookup has its own rows catch up first. The weight and its state are
trapped meanwhile, so that any other use has all rows catch up, which ends the lag until the next step.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.id_map import Refill
from ..kernels.interface import Backend, Bags, Rule, Settings, Target, Targets
from ..kernels.lagging import Behind, CatchUp
from ..tables.memory import HostRows
from ..tables.table import TableStatus, table_of
from ..torch_internals import trapped_inputs, traps
from ..torch_internals.parallel import call_around
from ..torch_internals.traps import TRAPPED, materialize, raw_tensor, trap_of
from ..utils import devices
from ..utils.traverse import live_objects
from .idle_steps import ADAMS, IdleSteps

SMALLEST = 2**18  # values in a table
FEWEST_ROWS = 4  # to each id of a step
LONGEST_PAUSE = 63  # steps, after a lag that ended too soon to pay
_WORTHWHILE = 3  # steps
_lags: weakref.WeakSet[Lag] = weakref.WeakSet()
traps.all_objects = live_objects


class Lag:
    """One table's, from a step until all its rows have caught up."""

    def __init__(self, backend: Backend, target: Target, status: TableStatus, history: IdleSteps) -> None:
        self.backend, self.status, self.history = backend, status, history
        self.tensors = weight, *state = [traps.set_trap(t, self) for t in (target.weight, *target.state)]
        self._state = [weakref.ref(trap_of(tensor)) for tensor in target.state[:1]]
        self.device, rule = weight.device, history.rule
        moment, root, decaying = state[0] if state else None, None, []
        if rule in ADAMS:
            root, decaying = state[-1], [state[1]]
        elif rule in (Rule.RMSPROP, Rule.CENTERED_RMSPROP):
            decaying = list(state)
            moment = decaying.pop(1) if target.settings.momentum else None
        if weight.is_cpu:  # NumPy asks for huge pages
            last = torch.from_numpy(np.zeros(len(weight), np.int32))
        else:
            last = torch.zeros(len(weight), dtype=torch.int32, device=self.device)
        self._rows: Any = Behind(weight, moment, root, decaying, last, history.now)
        self._described = self._rows.described()
        history.members.add(self)
        _lags.add(self)
        _end_before_captures(self.device)

    def job(self, ids: Tensor | None, *options: Any) -> CatchUp:
        return CatchUp(self._rows, self._described, self.history.missed, ids, *options)

    def has_lost_its_optimizer(self) -> bool:
        """It would then keep the state's memory for good."""
        return any(trap() is None for trap in self._state)

    def before_use(self) -> None:
        self.status.is_in_cuda_graph |= devices.is_capturing(self.device)
        self.end()

    def end(self) -> None:
        if not self.tensors:
            return
        _run([self], [self.job(None)])
        if runtime := devices.runtime_of(self.device):  # any stream may read it next
            runtime.current_stream(self.device).synchronize()
        status, paid = self.status, self.history.now - self._rows.floor >= _WORTHWHILE
        status.lag_pause = status.lag_paused = 0 if paid else min(2 * status.lag_paused + 1, LONGEST_PAUSE)
        self.history.members.discard(self)
        vars(self).update(tensors=[], _rows=None, history=None)


def _lag_of(tensor: Tensor) -> Lag | None:
    return trap.owner if (trap := trap_of(tensor)) and trap.owner.tensors else None


def _run(lags: Sequence[Lag], jobs: Sequence[CatchUp]) -> None:
    """They share a device. Hold `traps.lock`."""
    if jobs and lags[0].device.type == "cpu":
        lags[0].backend.catch_up(jobs)
    elif jobs:
        with devices.in_order(lags[0].device):  # or another stream may have claimed a row, yet not moved it
            lags[0].backend.catch_up(jobs)


def read_rows(kernel: Callable[..., Any], backend: Backend, bags: Bags, tables: Sequence[Tensor]) -> Any:
    """`kernel(bags, tables)`, with the rows of these ids current and where it can reach them."""
    if not bags.ids.is_cpu and (kinds := [type(t) for t in tables if isinstance(t, HostRows)]):
        return kinds[0].read(kernel, backend, bags, tables)
    return kernel(bags, up_to_date(bags, tables))


def at_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Its values, of which at least these rows are current. Hold `traps.lock`."""
    if (lag := _lag_of(tensor)) and len(rows):
        _run([lag], [lag.job(rows)])
    return raw_tensor(tensor)


def up_to_date(bags: Bags, tables: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors for a kernel to read these ids from."""
    if TRAPPED.keys().isdisjoint(map(type, tables)):
        return tables
    with traps.lock:
        lags, starts = list(map(_lag_of, tables)), bags.id_starts.tolist()
        for at, lag in enumerate(lags):
            if lag and lag.has_lost_its_optimizer():
                lags[at] = _lag_of(materialize(tables[at]))
        features = zip(bags.layout.features, starts, starts[1:])
        jobs = [
            lag.job(bags.ids[start:end])
            for f, start, end in features
            if (lag := lags[f.table]) and end > start
        ]
        _run(list(filter(None, lags)), jobs)
        return list(map(raw_tensor, tables))


def overwriting(refills: Sequence[Refill]) -> Sequence[Refill]:
    """The same, for a kernel to run."""
    with traps.lock:
        lagging = {
            (lag, id(r.change)): r for r in refills if (lag := _lag_of(r.target)) and len(r.change.rows)
        }
        _run(
            [lag for lag, _ in lagging], [lag.job(r.change.rows, r.first) for (lag, _), r in lagging.items()]
        )
        return [r._replace(target=raw_tensor(r.target)) if type(r.target) in TRAPPED else r for r in refills]


def sweep(backend: Backend, rule: Rule, targets: Sequence[Target], statuses: Sequence[TableStatus]) -> None:
    """As the back end's, but where a table can lag, only the rows that occur move now."""
    with traps.lock:
        given = list(targets)
        lags, steps = _choose(backend, rule, given, statuses)
        if len(lags) < len(given):
            backend.sweep(
                rule, _part(targets, [at for at in range(len(given)) if at not in lags]) if lags else targets
            )
        if not lags:
            return
        jobs = []
        for at, lag in lags.items():
            for gradients, index in given[at].pieces:
                bags = gradients.bags
                if len(ids := bags.ids[bags.id_starts.item(index) : bags.id_starts.item(index + 1)]):
                    jobs.append(lag.job(ids, 0, bags.layout.features[index].padding, True))
        _run(list(lags.values()), jobs)
        backend.update(rule, _part(targets, sorted(lags)))
        for history, settings, prepared in steps:
            history.advance(settings, prepared)


def _choose(
    backend: Backend, rule: Rule, targets: list[Target], statuses: Sequence[TableStatus]
) -> tuple[dict[int, Lag], list[tuple[IdleSteps, Settings, Any]]]:
    """The lags that go on or begin, by their targets' places; and what to add to their histories."""
    groups: dict[Any, dict[int, Lag]] = defaultdict(dict)
    others = []
    for at, (target, status) in enumerate(zip(targets, statuses)):
        why, lag = _why_not_in_this_step(rule, target, status), _lag_of(target.weight)
        tensors = target.weight, *target.state
        if why or lag is None or lag.history.rule is not rule or not _are_same(lag.tensors, tensors):
            for tensor in tensors:
                materialize(tensor)
            status.lag_reason = why or _why_not_begin(target, status)
            others += [] if status.lag_reason else [at]
        else:
            groups[lag.history, target.settings][at] = lag
    lags, steps, joinable = dict[int, Lag](), [], dict[Settings, IdleSteps]()
    for (history, settings), members in groups.items():
        if len(members) < len(history.members):
            history, shared = history.fork(), history
            for lag in members.values():
                shared.members.discard(lag)
                history.members.add(lag)
                lag.history = history
        if (prepared := history.prepare(settings)) is not None:
            lags |= members
            joinable.setdefault(settings, history)
            steps.append((history, settings, prepared))
            continue
        for at, lag in members.items():
            for tensor in (targets[at].weight, *targets[at].state):
                materialize(tensor)
            lag.status.lag_reason = "its history of steps was full, so all rows caught up"
    if others:
        traps.prepare()
    for at in others:
        if (history := joinable.get(settings := targets[at].settings)) is None:
            history = IdleSteps(rule, targets[at].weight.device)
            if (prepared := history.prepare(settings)) is None:
                statuses[at].lag_reason = _UNUSUAL
                continue
            steps.append((joinable.setdefault(settings, history), settings, prepared))
        lags[at] = Lag(backend, targets[at], statuses[at], history)
    for at, status in enumerate(statuses):
        status.lags = at in lags
    return lags, steps


def _are_same(values: list[Tensor], tensors: Sequence[Tensor]) -> bool:
    return len(values) == len(tensors) and all(map(operator.is_, values, map(raw_tensor, tensors)))


_UNUSUAL = "the optimizer's settings are out of the usual range"


def _why_not_in_this_step(rule: Rule, target: Target, status: TableStatus) -> str | None:
    s = target.settings
    if target.dense is not None:
        return "its gradient is dense"
    if any(target.slopes):
        return "a regulariser gives every row a gradient"
    if status.is_in_cuda_graph:
        return "a CUDA graph uses it"
    if type(s.lr) is Tensor:
        return "the optimizer keeps its learning rate or step count on the GPU, as with fused=True"
    if rule in (Rule.SGD, Rule.MOMENTUM, Rule.NESTEROV):
        return None if abs(s.lr * s.l2) < 1 and abs(s.momentum) <= 1 else _UNUSUAL
    if s.l2:
        return "weight_decay gives every row a gradient, which AdamW's does not"
    is_usual = (
        s.eps > 1e-30 and s.lr >= 0 and 0.5 < s.shrink <= 1 and 0 < s.rate2 < 1 and abs(s.momentum) <= 1
    )
    return None if is_usual and (rule not in ADAMS or 0 <= 1 - s.rate1 < (1 - s.rate2) ** 0.5) else _UNUSUAL


def _why_not_begin(target: Target, status: TableStatus) -> str | None:
    weight = target.weight
    if weight.numel() < max(SMALLEST, 1):
        return "it is small"
    if weight.dtype is not torch.float32:
        return "torch rounds a 16-bit table in each step"
    if status.sharding == "replicated":
        return "it is replicated"
    starts = ((gradients.bags.id_starts, index) for gradients, index in target.pieces)
    if FEWEST_ROWS * sum(each[index + 1] - each[index] for each, index in starts) > len(weight):
        return "a batch has many of its rows"
    if status.lag_pause:
        status.lag_pause -= 1
        return "it, or its optimizer state, is used as a whole on most steps"
    trapped_inputs.install(table_of)
    if trapped_inputs.is_compiled_elsewhere(weight):
        return "code under another torch.compile reads it"
    if not all(map(traps.is_unshared, (weight, *target.state))):
        return "something shares its memory or that of its state, as a state_dict or a NumPy array does"
    return None


def _part(targets: Sequence[Target], chosen: list[int]) -> Sequence[Target]:
    """With the values behind any traps."""
    if not isinstance(targets, Targets):
        some = (targets[at] for at in chosen)
        return [t._replace(weight=raw_tensor(t.weight), state=tuple(map(raw_tensor, t.state))) for t in some]
    weights, *states = (
        [raw_tensor(column[at]) for at in chosen] for column in (targets.weights, *targets.states)
    )
    settings, places = ([column[at] for at in chosen] for column in (targets.settings, targets.places))
    parts = targets.cache.setdefault("parts", {})
    if len(parts) > 8:
        parts.clear()
    return Targets(weights, states, settings, targets.sources, places, parts.setdefault(tuple(chosen), {}))  # type: ignore[arg-type]


@functools.cache
def _end_before_captures(device: torch.device) -> None:
    """Within one, a catch-up would only be recorded."""

    def begin(original: Any, *args: Any, **kwargs: Any) -> Any:
        with traps.lock:
            for lag in list(_lags):
                if lag.device == device:
                    lag.end()
        return original(*args, **kwargs)

    if graphs := getattr(devices.runtime_of(device), "CUDAGraph", None):
        call_around(graphs, "capture_begin", begin)
