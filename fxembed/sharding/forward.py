"""The rounds of one forward pass, and their order in backward.

Ranks compile on their own, so one may make a single batched call where another looks up table by table, or
not at all. A rank that is done therefore goes on serving, until a round in which no rank has more to ask.
In backward all ranks exchange the gradients of all those rounds, the latest first.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals
from ..torch_internals import profiled
from ..walk import tensors_in
from .gradients import require_plain_backward
from .ranks import Ranks
from .rounds import Round, Status
from .routing import Request


@dataclass
class Ahead:
    """What pipelines have started. It changes only at points that are the same on every rank."""

    ready: Round | None = None  # for the batch just yielded; the next forward pass takes it, wanted or not
    coming: list[Round] = field(default_factory=list)  # their ids are sent once a forward pass has its rows
    abandoned: bool = False  # on this rank, which tells the others


class _Running(threading.local):
    def __init__(self) -> None:
        self.forwards: dict[Ranks, Forward] = {}


_running = _Running()
_ahead: weakref.WeakKeyDictionary[Ranks, Ahead] = weakref.WeakKeyDictionary()
_backwards: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
_spent: list[weakref.ref[Round]] = []  # by a backward pass that did not retain its graph
_clock = itertools.count()


def ahead_of(ranks: Ranks) -> Ahead:
    return _ahead.get(ranks) or _ahead.setdefault(ranks, Ahead())


@contextmanager
def forward_pass(ranks: Ranks) -> Iterator[Forward]:
    """Makes the lookups within one forward pass. If this rank raises before its last, all ranks do."""
    outer = _running.forwards.get(ranks)
    _running.forwards[ranks] = forward = Forward(ranks)
    try:
        yield forward
    except Exception as error:
        forward.close(error)
        raise
    else:
        forward.close()
    finally:
        del _running.forwards[ranks]
        if outer:
            _running.forwards[ranks] = outer


def open_forward(ranks: Ranks) -> Forward | None:
    forward = _running.forwards.get(ranks)
    return None if forward is None or forward.closed else forward


class Forward:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.closed = ranks, False
        self.trained: dict[int, Round] = {}  # the rounds that have gradients, by when they ended
        self._round: Round | None = None  # under way
        self._last = False
        # A loss that is kept, as in a running total, must not keep its ids. Until now, another of the pass's
        # outputs might have had a backward pass of its own.
        while _spent:
            if spent := _spent.pop()():
                spent.release()
        self._before = [ranks.collectives, ranks.bytes_sent]

    def start(self, request: Request, last: bool) -> Round:
        """`last`: this rank surely has no later lookup."""
        self._last = last
        return self._start(request, Status(more=not last))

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
            self._start(None, Status(failed=error is not None), error)
            self._end(next(_clock))

    def exchanged(self) -> tuple[int, int]:
        """The collectives so far and this rank's bytes in them, with those that backward will add."""
        sent = self.ranks.bytes_sent + sum(round.gradient_bytes for round in self.trained.values())
        return self.ranks.collectives + 2 * len(self.trained) - self._before[0], sent - self._before[1]

    def watch(self, outputs: Any) -> None:
        """A rank must exchange gradients even if its loss uses none of its lookups."""
        for _, output in tensors_in(outputs) if self.trained else ():
            if output.grad_fn is not None:
                output.register_hook(self._joins_backward)

    def _joins_backward(self, gradient: Tensor) -> None:
        if torch_internals.backward_fills_every_grad():
            _Backward.of(self)

    def _start(self, request: Request | None, status: Status, error: Exception | None = None) -> Round:
        ahead = ahead_of(self.ranks)
        status = status._replace(abandoned=ahead.abandoned)
        with self._closing_on_error():
            if (early := ahead.ready) is not None:
                # The rows go at once, beside a notice that says whether the batch is still the one prepared.
                ahead.ready, self._round = None, early
                self._before[0] -= 1  # its sizes were posted before this pass began
                wanted = request is not None and early.still_stands_for(request)
                claim = status._replace(asks=True) if wanted else Status(more=True, abandoned=ahead.abandoned)
                early.claim(claim)
                if wanted:
                    return early
                self._end(next(_clock))
            self._round = started = Round(self.ranks, request, status)
            started.send_ids()
            if any(other.failed for other in started.statuses):
                self.ranks.raise_together(error)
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
                self.closed, ahead = True, ahead_of(self.ranks)
                for coming in () if any(status.abandoned for status in statuses) else ahead.coming:
                    coming.send_ids()
                ahead.coming, ahead.abandoned = [], False
            return blocks

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An error of the exchange itself has reached all ranks, or cannot."""
        try:
            yield
        except BaseException:
            self.closed, self._round = True, None
            raise


class _Backward:
    """The gradient exchanges of one backward pass. They start as early as they may, and end with it."""

    @staticmethod
    def of(forward: Forward) -> _Backward:
        if (backward := _backwards.get(number := torch_internals.backward_number())) is None:
            backward = _backwards[number] = _Backward()
            torch_internals.run_after_backward(backward._finish)
        if forward not in backward._forwards:
            backward._forwards.append(forward)
            backward._waiting.update(forward.trained)
            for waiting in forward.trained.values():
                waiting.expect_gradients()
        return backward

    def __init__(self) -> None:
        self._forwards: list[Forward] = []
        self._waiting: dict[int, Round] = {}
        self._gradients: dict[int, Sequence[Tensor | None]] = {}
        self._receivers: list[Callable[[], None]] = []
        self._retains = torch_internals.backward_keeps_the_graph()

    def add(self, forward: Forward, time: int, gradients: Sequence[Tensor | None]) -> None:
        if time not in self._waiting:
            raise RuntimeError("Backward reached the sharded lookups of two forward passes out of order.")
        self._gradients[time] = gradients
        # Where the ranks' graphs may differ, only the end is the same point in DDP's order on all of them.
        if len(forward.trained) == 1 and all(status.asks for status in forward.trained[time].statuses):
            self._send_since(time)

    def _send_since(self, earliest: int) -> None:
        for time in sorted((time for time in self._waiting if time >= earliest), reverse=True):
            self._receivers.append(self._waiting.pop(time).send_gradients(self._gradients.pop(time, None)))

    @torch_internals.outside_dynamo
    @torch.no_grad()
    def _finish(self) -> None:
        self._send_since(0)
        while self._receivers:
            self._receivers.pop(0)()
        if not self._retains:
            _spent.extend(
                weakref.ref(done) for forward in self._forwards for done in forward.trained.values()
            )


class _Fetched(torch.autograd.Function):
    """Ties the rows that came from other ranks to the sharded weights."""

    @staticmethod
    def forward(
        ctx: Any, forward: Forward, time: int, blocks: list[Tensor], request: Request, *_: Tensor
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
        _Backward.of(ctx.forward_pass).add(ctx.forward_pass, ctx.time, gradients)
        return (None,) * len(ctx.needs_input_grad)
