"""The rounds of one forward pass, and their order in backward.

Ranks compile on their own, so one may make a single batched call where another looks up table by table, or
not at all. A rank that is done therefore goes on serving, until a round in which no rank has more to ask.
In backward all ranks exchange the gradients of all those rounds, the latest first.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..ops.delivery import require_plain_backward
from ..torch_internals import profiled
from ..torch_internals.hooks import hook_result
from ..utils.traverse import tensors_in
from .exchange import ExchangeRound, RankStatus
from .group import ShardGroup, open_passes
from .input_dist import InputDist


@dataclass
class PrefetchedRounds:
    """What pipelines have started. It changes only at points that are the same on every rank."""

    ready: ExchangeRound | None = None  # of the batch just yielded; the next pass takes it, wanted or not
    upcoming: list[ExchangeRound] = field(default_factory=list)  # these send ids once a pass has its rows
    sent: list[ExchangeRound] = field(default_factory=list)  # those that then have
    abandoned: bool = False  # on this rank, which tells the others


_ahead: weakref.WeakKeyDictionary[ShardGroup, PrefetchedRounds] = weakref.WeakKeyDictionary()
_backwards: weakref.WeakValueDictionary[int, _BackwardPass] = weakref.WeakValueDictionary()
_spent: list[weakref.ref[ExchangeRound]] = []  # by a backward pass that did not retain its graph
_clock = itertools.count(1)


def prefetched_rounds(group: ShardGroup) -> PrefetchedRounds:
    return _ahead.get(group) or _ahead.setdefault(group, PrefetchedRounds())


@contextmanager
def forward_pass(group: ShardGroup, is_optional: bool = False) -> Iterator[ForwardPass]:
    """Makes the lookups within one forward pass. If this rank raises before its last, all ranks do.

    `is_optional`: if it has no lookup, the other ranks may not be making it.
    """
    outer = open_passes.forwards.get(group)
    open_passes.forwards[group] = forward = ForwardPass(group)
    before = group.metadata_sent
    try:
        yield forward
    except Exception as error:
        if not is_optional or group.metadata_sent > before:
            forward.close(error)
        raise
    else:
        if not is_optional or group.metadata_sent > before:
            forward.close()
    finally:
        del open_passes.forwards[group]
        if outer:
            open_passes.forwards[group] = outer


def reads_alone(group: ShardGroup) -> bool:
    """Whether lookups are to ask nothing of the other ranks' programs, since those may not be evaluating."""
    return not torch.is_grad_enabled() and group.size > 1 and prefetched_rounds(group).ready is None


class ForwardPass:
    def __init__(self, group: ShardGroup) -> None:
        self.group, self.closed = group, False
        self.trained: dict[int, ExchangeRound] = {}  # the rounds that have gradients, by when they ended
        self._round: ExchangeRound | None = None  # under way
        self._last = False
        # A loss that is kept, as in a running total, must not keep its ids. Until now, another of the pass's
        # outputs might have had a backward pass of its own.
        while _spent:
            if spent := _spent.pop()():
                spent.release()
        self._before = [group.collectives, group.bytes_sent]

    def start(self, request: InputDist, last: bool) -> ExchangeRound:
        """`last`: this rank surely has no later lookup."""
        self._last = last
        return self._start(request, RankStatus(more=not last))

    def finish(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs of the call that was started."""
        assert self._round is not None and self._round.request is not None
        request, time = self._round.request, next(_clock)
        blocks = self._end(time)
        if self._last:
            self.close()
        with profiled("fxembed::assemble"), torch_internals.without_autocast():
            if time in self.trained and torch.is_grad_enabled():
                blocks = _Fetched.apply(self, time, blocks, request, *request.weights)
            return request.finish(blocks, tables)

    def close(self, error: Exception | None = None) -> None:
        if self._round is not None:
            self._end(next(_clock))
        while not self.closed:
            self._start(None, RankStatus(failed=error is not None), error)
            self._end(next(_clock))

    def exchanged(self) -> tuple[int, int]:
        """The collectives so far and this rank's bytes in them, with those that backward will add."""
        sent = self.group.bytes_sent + sum(round.gradient_bytes for round in self.trained.values())
        return self.group.collectives + 2 * len(self.trained) - self._before[0], sent - self._before[1]

    def watch(self, outputs: Any) -> None:
        """A rank must exchange gradients even if its loss uses none of its lookups."""
        for _, output in tensors_in(outputs) if self.trained else ():
            if output.grad_fn is not None:
                hook_result(output, self._joins_backward)

    def _joins_backward(self, gradient: Tensor) -> None:
        if torch_internals.backward_fills_every_grad():
            _BackwardPass.of(self)

    def _start(
        self, request: InputDist | None, status: RankStatus, error: Exception | None = None
    ) -> ExchangeRound:
        ahead = prefetched_rounds(self.group)
        status = status._replace(abandoned=ahead.abandoned)
        with self._closing_on_error():
            if (early := ahead.ready) is not None:
                # The rows go at once, beside metadata that says whether the batch is still the one prepared.
                ahead.ready, self._round = None, early
                self._before[0] -= 1  # its sizes were posted before this pass began
                wanted = request is not None and early.still_stands_for(request)
                unwanted = RankStatus(more=True, abandoned=ahead.abandoned)
                early.claim(status._replace(asks=True) if wanted else unwanted)
                if wanted:
                    return early
                self._end(next(_clock))
            self._round = started = ExchangeRound(self.group, request, status)
            started.send_ids()
            if any(other.failed for other in started.statuses):
                self.group.raise_together(error)
            return started

    def _end(self, time: int) -> list[Tensor]:
        ended, self._round = self._round, None
        assert ended is not None
        with self._closing_on_error():
            statuses = ended.latest_statuses()
            if not any(status.asks for status in statuses):
                ended.join()
                blocks = []
            else:
                blocks = ended.take_rows()
                if ended.gradient_dtype is not None:
                    self.trained[time] = ended
            if not any(status.more for status in statuses):
                self.closed, ahead = True, prefetched_rounds(self.group)
                ahead.sent = [] if any(status.abandoned for status in statuses) else ahead.upcoming
                for upcoming in ahead.sent:
                    upcoming.send_ids()
                ahead.upcoming, ahead.abandoned = [], False
                self.group.histories.mark_streams()
            return blocks

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An error of the exchange itself has reached all ranks, or cannot."""
        try:
            yield
        except BaseException:
            self.closed, self._round = True, None
            raise


class _BackwardPass:
    """The gradient exchanges of one backward pass. They start as early as they may, and end with it."""

    @staticmethod
    def of(forward: ForwardPass) -> _BackwardPass:
        if (backward := _backwards.get(number := torch_internals.backward_number())) is None:
            backward = _backwards[number] = _BackwardPass()
            # It is to come after the callbacks of DDP and FSDP, in whichever order those were queued.
            torch_internals.run_after_backward(lambda: torch_internals.run_after_backward(backward._finish))
        if forward not in backward._forwards:
            backward._forwards.append(forward)
            backward._waiting.update(forward.trained)
            for waiting in forward.trained.values():
                waiting.expect_gradients()
        return backward

    def __init__(self) -> None:
        self._forwards: list[ForwardPass] = []
        self._waiting: dict[int, ExchangeRound] = {}
        self._gradients: dict[int, Sequence[Tensor | None]] = {}
        self._receivers: list[Callable[[], None]] = []
        self._retains = torch_internals.backward_keeps_the_graph()

    def add(self, forward: ForwardPass, time: int, gradients: Sequence[Tensor | None]) -> None:
        if time not in self._waiting:
            raise RuntimeError("Backward reached the sharded lookups of two forward passes out of order.")
        self._gradients[time] = gradients
        # Only the end is sure to be the same point among DDP's buckets on all ranks, as NCCL needs.
        due = forward.trained[time]
        alone = len(forward.trained) == 1 and not (due.has_rivals or due.shares_with_ddp)
        if alone and all(status.asks for status in due.statuses):
            self._send_since(time)

    def _send_since(self, earliest: int) -> None:
        for time in sorted((time for time in self._waiting if time >= earliest), reverse=True):
            due = self._waiting.pop(time)
            left = -1 if earliest else sum(other.group is due.group for other in self._waiting.values())
            self._receivers.append(due.send_gradients(self._gradients.pop(time, None), left))

    @torch_internals.outside_dynamo
    @torch.no_grad()
    def _finish(self) -> None:
        self._send_since(0)
        while self._receivers:
            self._receivers.pop(0)()
        for ahead in (prefetched_rounds(forward.group) for forward in self._forwards):
            while ahead.sent:
                ahead.sent.pop().prefetch()
        if not self._retains:
            _spent.extend(weakref.ref(done) for each in self._forwards for done in each.trained.values())


class _Fetched(torch.autograd.Function):
    """Ties the rows that came from other ranks to the sharded weights."""

    @staticmethod
    def forward(
        ctx: Any, forward: ForwardPass, time: int, blocks: list[Tensor], request: InputDist, *_: Tensor
    ) -> Any:
        ctx.forward_pass, ctx.time, ctx.weights = forward, time, request.weights
        ctx.set_materialize_grads(False)
        parts = (part for parts in request.parts for part in parts)
        ctx.mark_non_differentiable(*(block for block, part in zip(blocks, parts) if not part.trained))
        return tuple(blocks)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        require_plain_backward(ctx.weights)
        _BackwardPass.of(ctx.forward_pass).add(ctx.forward_pass, ctx.time, gradients)
        return (None,) * len(ctx.needs_input_grad)
