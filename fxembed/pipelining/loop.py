"""`pipeline`: the user's batches, with the next one's ids always under way."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from ..capture import entries
from ..sharding.forward import ahead_of
from ..sharding.messages import Topic
from ..sharding.rounds import Round, Status
from ..tables import own_weight, register, table_modules
from ..torchrec_modules import note_key_orders
from ..walk import tensors_in
from .recipe import Prepared, Seen
from .stage import Feeder
from .streams import Copier

Batch = TypeVar("Batch")
_WORTH_A_THREAD = 1 << 20  # operations times values: about a millisecond
_MOST_COUNTED = 1000  # batches left in a loader that has no length, and may have no end
_NO_GAIN = "in one process its ids need no exchange, and making them early would not pay"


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

    It reads one batch ahead, and can be looped over again if `batches` can. Every rank must loop over it,
    and all stop when the first runs out.

    model: the transformed model, or anything that wraps it.
    inputs: from a batch to the tuple of the model's arguments. By default they are looked for in the batch.
    device: where to copy the batches. On CUDA that happens on a side stream.
    """
    if not isinstance(model, nn.Module) or not entries(model):
        raise ValueError("pipeline needs a transformed model: call `fxembed.transform(model)` first.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"pipeline takes an iterable of batches, but got {type(batches).__name__}.")
    return Pipeline(model, batches, inputs, device)


@dataclass
class _Coming:
    """One turn of the loop."""

    batch: Any = None
    arguments: Sequence[Any] | None = None  # None: there is no batch
    error: Exception | None = None  # of the loader. It is raised in its turn
    prepared: Prepared | Future[Prepared | None] | None = None
    why_not: str | None = None
    round: Round | None = None
    copied: Any = None  # an event


class Pipeline(Generic[Batch]):
    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch],
        inputs: Callable[[Batch], Sequence[Any]] | None,
        device: torch.device | str | None,
    ) -> None:
        self._model, self._batches, self._inputs, self._copier = model, batches, inputs, Copier(device)
        found = entries(model)
        self._entry, self._ranks = found[0], next((e.ranks for e in found if e.ranks), None)
        self._feeder = next((entry.feeder for entry in found if entry.feeder), Feeder())
        for entry in found:
            entry.feed_from(self._feeder)
        for path, module in table_modules(self._entry.model):
            weight = own_weight(module)
            if weight is not None and not self._feeder.recipes:
                register(
                    weight, path or type(module).__name__
                ).overlap_reason = "no batched call has looked it up"

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        source = itertools.chain(self._batches)  # which puts off an error in `iter` to the first batch
        with ExitStack() as stack:
            worker = stack.enter_context(ThreadPoolExecutor(1, "fxembed"))  # its thread starts on first use
            current = coming = self._fetch(source, worker)
            try:
                for count in itertools.count():
                    if not self._all_have(coming, source, count):
                        break
                    first = [] if count else [Seen(tensor, True) for _, tensor in tensors_in(coming.batch)]
                    current, coming = coming, self._fetch(source, worker)
                    if not all(seen.equals(seen.value) for seen in first):
                        raise ValueError(
                            "The loader wrote the next batch over the one before. A pipeline holds two at a "
                            "time, so have the loader yield copies."
                        )
                    self._hand_over(current)
                    yield current.batch
            finally:
                self._leave(current, coming)

    def _fetch(self, source: Iterator[Batch], worker: ThreadPoolExecutor) -> _Coming:
        coming, request = _Coming(), None
        try:
            self._copier.follow(batch := next(source))
            with self._copier.aside():
                coming.batch = self._copier.copy(batch)
                coming.arguments = self._arguments(coming.batch)
        except StopIteration:
            pass
        except Exception as error:
            coming.error = error
        with self._copier.aside():
            if coming.arguments is not None:
                self._prepare(coming, coming.arguments, worker)
            if isinstance(prepared := coming.prepared, Prepared) and prepared.recipe.stage.routes:
                request = prepared.outputs[0]
            coming.copied = self._copier.mark()
        if self._ranks is not None:
            status = Status(more=coming.arguments is not None, failed=coming.error is not None)
            coming.round = Round(self._ranks, request, status, Topic.EARLY)
            coming.round.before_sending = functools.partial(self._copier.take, coming.copied, request)
            ahead_of(self._ranks).coming.append(coming.round)
        return coming

    def _arguments(self, batch: Batch) -> Sequence[Any]:
        if self._inputs is None:
            return batch if isinstance(batch, tuple | list) else (batch,)
        if not isinstance(arguments := self._inputs(batch), tuple | list):
            kind = type(arguments).__name__
            raise TypeError(
                f"inputs= must return a tuple of the model's arguments, as `(x,)`, but returned {kind}."
            )
        return arguments

    def _prepare(self, coming: _Coming, arguments: Sequence[Any], worker: ThreadPoolExecutor) -> None:
        inline = self._ranks is not None or self._copier.stream is not None
        cores_to_spare = 2 * torch.get_num_threads() <= (os.cpu_count() or 1)
        if not (inline or (cores_to_spare and self._feeder.work >= _WORTH_A_THREAD)):
            coming.why_not = _NO_GAIN
        elif recipe := self._feeder.recipes.get(self._entry.model.training):
            note_key_orders(arguments)
            coming.prepared = (
                recipe.prepare(arguments) if inline else worker.submit(recipe.prepare, arguments)
            )

    def _all_have(self, coming: _Coming, source: Iterator[Batch], count: int) -> bool:
        """Whether every rank has this batch. If none of them is to go on, this says why."""
        ranks, agreed = self._ranks, coming.round
        if ranks is None or agreed is None:
            if coming.error is not None:
                raise coming.error
            return coming.arguments is not None
        ahead = ahead_of(ranks)
        ahead.coming = [other for other in ahead.coming if other is not agreed]
        agreed.send_ids()
        if ahead.ready is not None:  # its batch was skipped
            ahead.ready.join()
            ahead.ready = None
        if any(status.failed for status in agreed.statuses):
            ranks.raise_together(coming.error)
        having = [status.more for status in agreed.statuses]
        if any(having) and not all(having):
            counts = ranks.gather(self._count_left(source, count) if having[ranks.rank] else None)
            left = ", ".join(f"{count} on rank {rank}" for rank, count in enumerate(counts) if count)
            warnings.warn(
                f"fxembed: all ranks stop after {count} batches, since rank {having.index(False)} has no "
                "more. "
                f"Batches left: {left}.",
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

    def _hand_over(self, current: _Coming) -> None:
        prepared = current.prepared.result() if isinstance(current.prepared, Future) else current.prepared
        self._copier.take(current.copied, (current.batch, current.arguments, prepared and prepared.outputs))
        self._feeder.expect(current.arguments or (), prepared, current.why_not)
        if self._ranks is not None and current.round is not None and current.round.goes_ahead:
            ahead_of(self._ranks).ready = current.round

    def _leave(self, *turns: _Coming) -> None:
        """Ranks may get here at different times, so this only waits. The next forward pass tidies up."""
        self._feeder.forget()
        for turn in turns:
            if self._ranks is not None and turn.round is not None:
                ahead = ahead_of(self._ranks)
                ahead.abandoned |= turn.round in ahead.coming
                with suppress(RuntimeError):  # a rank has died, which was raised already or will be
                    turn.round.join()
