"""`pipeline`: the user's batches, with the next one's ids always under way."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from ..compiler.capture import captured_methods
from ..compiler.torchrec import note_key_orders
from ..ops.input_stage import IDS_FROM_THE_BATCH, Prefetcher
from ..ops.prefetch import Prefetched
from ..sharding.collectives import Phase
from ..sharding.exchange import ExchangeRound, RankStatus
from ..sharding.input_dist import InputDist
from ..sharding.schedule import prefetched_rounds
from ..tables.memory import ON_DEVICE
from ..tables.modules import own_weights
from ..tables.table import register, tables_of
from ..torch_internals import tree_leaves
from ..utils.reasons import Reason
from ..utils.traverse import tensors_in
from .held import HeldBatch
from .lightning import warn_of_lost_sampler
from .streams import Copier

Batch = TypeVar("Batch")
_WORTH_A_THREAD = 1 << 20  # operations times values: about a millisecond
_MOST_COUNTED = 1000  # batches left in a loader that has no length, and may have no end
_NO_GAIN = Reason("in one process its ids need no exchange, and making them early would not pay", "Nothing")
_UNSEEN = Reason("no batched call has looked it up", IDS_FROM_THE_BATCH)


def pipeline(
    model: nn.Module,
    batches: Iterable[Batch],
    inputs: Callable[[Batch], Sequence[Any]] | None = None,
    *,
    device: torch.device | str | None = None,
) -> Pipeline[Batch]:
    """Yield the same batches, while the next one's ids are prepared and sent to their tables' ranks.

        for x, y in fxembed.pipeline(model, loader, inputs=lambda batch: (batch[0],)):
            optimizer.zero_grad(); loss_fn(model(x), y).backward(); optimizer.step()

    It reads one batch ahead where that pays, and then yields copies if the loader refills its batches. It can
    be looped over again if `batches` can. Every rank must loop over it, and all stop when the first runs out.

    model: the transformed model, or anything that wraps it.
    inputs: from a batch to the tuple of the model's arguments. By default they are looked for in the batch.
    device: where to copy the batches. On a GPU that happens on a side stream.
    """
    if not isinstance(model, nn.Module) or not captured_methods(model):
        raise ValueError("pipeline needs a transformed model: call `fxembed.transform(model)` first.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"pipeline takes an iterable of batches, but got {type(batches).__name__}.")
    return Pipeline(model, batches, inputs, device)


@dataclass
class _Upcoming:
    """One turn of the loop."""

    batch: Any = None
    arguments: Sequence[Any] | None = None  # None: there is no batch
    error: Exception | None = None  # of the loader. It is raised in its turn
    prefetched: Prefetched | Future[Prefetched | None] | None = None
    why_not: Reason | None = None
    round: ExchangeRound | None = None
    copies: list[Any] = field(default_factory=list)  # the batch's tensors that `device=` has made
    copied: Any = None  # an event
    is_safe: bool = False  # from the loader


class Pipeline(Generic[Batch]):
    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        inputs: Callable[[Batch], Sequence[Any]] | None,
        device: torch.device | str | None,
    ) -> None:
        self._model, self._batches, self._inputs, self._copier = model, batches, inputs, Copier(device)
        self._refills = False  # whether the loader was seen to change a batch that it had given
        self._has_offloaded = any(table.store.memory is not ON_DEVICE for table in tables_of(model))
        found = captured_methods(model)
        self._method, self._group = found[0], next((m.group for m in found if m.group), None)
        self._prefetcher = next((method.prefetcher for method in found if method.prefetcher), Prefetcher())
        for method in found:
            method.prefetch_with(self._prefetcher)
        for name, weight in () if self._prefetcher.plans else own_weights(self._method.owner).items():
            register(weight, name).status.overlap_reason = _UNSEEN

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    @property
    def sampler(self) -> Any:
        """The loader's, where trainers look for it to call `set_epoch`."""
        return getattr(self._batches, "sampler", None)

    @property
    def batch_sampler(self) -> Any:
        return getattr(self._batches, "batch_sampler", None)

    def __iter__(self) -> Iterator[Batch]:
        warn_of_lost_sampler(self._batches, sys._getframe(1))
        source = itertools.chain(self._batches)  # which puts off an error in `iter` to the first batch
        with ExitStack() as stack:
            worker = stack.enter_context(ThreadPoolExecutor(1, "fxembed"))  # its thread starts on first use
            current = upcoming = self._fetch(source, worker)
            try:
                for count in itertools.count():
                    if not self._all_have(upcoming, source, count):
                        break
                    current, ahead = upcoming, self._pays()
                    if ahead:
                        upcoming = self._fetch_after(current, source, worker)
                    self._hand_over(current)
                    yield current.batch
                    if not ahead:
                        self._prefetcher.forget()
                        upcoming = self._fetch(source, worker)
            finally:
                self._leave(current, upcoming)

    def _is_inline(self) -> bool:
        return self._group is not None or self._copier.stream is not None

    def _pays(self) -> bool:
        """Whether to work ahead."""
        if self._is_inline() or self._has_offloaded:
            return True
        return self._prefetcher.work >= _WORTH_A_THREAD and 2 * torch.get_num_threads() <= (
            os.cpu_count() or 1
        )

    def _fetch_after(
        self, current: _Upcoming, source: Iterator[Batch], worker: ThreadPoolExecutor
    ) -> _Upcoming:
        """The next turn. If the loader writes it over the current one's batch, that gives way to a copy."""
        if current.is_safe:
            return self._fetch(source, worker)
        self._copier.wait(current.copied)
        held = HeldBatch(current.batch, current.copies)
        upcoming = self._fetch(source, worker)
        if held.has_changed():
            self._refills, current.batch = True, held.batch()
            current.arguments = self._arguments(current.batch)
        return upcoming

    def _fetch(self, source: Iterator[Batch], worker: ThreadPoolExecutor) -> _Upcoming:
        upcoming, request = _Upcoming(is_safe=self._refills or type(self._batches) in (list, tuple)), None
        try:
            batch = HeldBatch(next(source)).batch() if self._refills else next(source)
            upcoming.batch, upcoming.copies = self._copier.copy(batch)
            with self._copier.aside():
                upcoming.arguments = self._arguments(upcoming.batch)
        except StopIteration:
            pass
        except Exception as error:
            upcoming.error = error
        with self._copier.aside():
            if upcoming.arguments is not None:
                self._prefetch(upcoming, upcoming.arguments, worker)
            if isinstance(prefetched := upcoming.prefetched, Prefetched) and prefetched.plan.stage.routes:
                request = prefetched.outputs[0]
            upcoming.copied = self._copier.mark()
        if self._group is not None:
            status = RankStatus(more=upcoming.arguments is not None, failed=upcoming.error is not None)
            upcoming.round = ExchangeRound(self._group, request, status, Phase.EARLY)
            message = request and request.message
            upcoming.round.before_sending = functools.partial(self._copier.take, upcoming.copied, [message])
            prefetched_rounds(self._group).upcoming.append(upcoming.round)
        return upcoming

    def _arguments(self, batch: Batch) -> Sequence[Any]:
        if self._inputs is None:
            return batch if isinstance(batch, tuple | list) else (batch,)
        if not isinstance(arguments := self._inputs(batch), tuple | list):
            kind = type(arguments).__name__
            raise TypeError(
                f"inputs= must return a tuple of the model's arguments, as `(x,)`, but returned {kind}."
            )
        return arguments

    def _prefetch(self, upcoming: _Upcoming, arguments: Sequence[Any], worker: ThreadPoolExecutor) -> None:
        if not self._pays():
            upcoming.why_not = _NO_GAIN
        elif plan := self._prefetcher.plans.get(self._method.owner.training):
            note_key_orders(arguments)
            run = plan.prefetch
            upcoming.prefetched = run(arguments) if self._is_inline() else worker.submit(run, arguments)

    def _all_have(self, upcoming: _Upcoming, source: Iterator[Batch], count: int) -> bool:
        """Whether every rank has this batch. If none of them is to go on, this says why."""
        group, agreed = self._group, upcoming.round
        if group is None or agreed is None:
            if upcoming.error is not None:
                raise upcoming.error
            return upcoming.arguments is not None
        ahead = prefetched_rounds(group)
        ahead.upcoming = [other for other in ahead.upcoming if other is not agreed]
        agreed.send_ids()
        if ahead.ready is not None:  # its batch was skipped
            ahead.ready.join()
            ahead.ready = None
        if any(status.failed for status in agreed.statuses):
            group.raise_together(upcoming.error)
        having = [status.more for status in agreed.statuses]
        if any(having) and not all(having):
            counts = group.gather(self._count_left(source, count) if having[group.rank] else None)
            left = ", ".join(f"{count} on rank {rank}" for rank, count in enumerate(counts) if count)
            warnings.warn(
                f"fxembed: all ranks stop after {count} batches, since rank {having.index(False)} has no "
                f"more. Batches left: {left}.",
                stacklevel=3,
            )
        return all(having)

    def _count_left(self, source: Iterator[Batch], count: int) -> str:
        with suppress(TypeError):
            return str(len(self) - count)
        left = 1
        with suppress(Exception):
            for _ in itertools.islice(source, _MOST_COUNTED - 1):
                left += 1
        return f"{left} or more" if left == _MOST_COUNTED else str(left)

    def _hand_over(self, current: _Upcoming) -> None:
        ready = current.prefetched.result() if isinstance(current.prefetched, Future) else current.prefetched
        if current.copied is not None:
            made = [part for _, part in tensors_in(current.arguments)] + current.copies
            for output in tree_leaves(ready.outputs if ready else ()):
                made += (
                    output.tensors() if isinstance(output, InputDist) else [t for _, t in tensors_in(output)]
                )
            self._copier.take(current.copied, made)
        self._prefetcher.expect(current.arguments or (), ready, current.why_not)
        if self._group is not None and current.round is not None and current.round.goes_ahead:
            prefetched_rounds(self._group).ready = current.round

    def _leave(self, *turns: _Upcoming) -> None:
        """Ranks may get here at different times, so this only waits. The next forward pass tidies up."""
        self._prefetcher.forget()
        for turn in turns:
            if self._group is not None and turn.round is not None:
                ahead = prefetched_rounds(self._group)
                ahead.abandoned |= turn.round in ahead.upcoming
                with suppress(RuntimeError):  # a rank has died, which was raised already or will be
                    turn.round.join()
