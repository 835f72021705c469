"""Which version of each shard a rank has, so that another can read the one that its own program is at.

All ranks write to a table at the same points of the program, and count those writes. A read names its count,
and waits for a holder that is behind. A holder that is ahead has kept what it overwrote. A step changes too
much for that, so where reads may come just before one, the holder first waits for the others to get there.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tables.callers import is_clipping
from ..tables.gradient import RowGradient, is_lazy
from ..tables.recipes import Recipe
from ..tables.weight import ShardedReadError, TableWeight, is_wrapped, local_of
from ..torch_internals import tree_map_only
from ..utils.devices import record_event, runtime_of
from .peers import POLL_SECONDS, Peers, flatten

_MOST_KEPT = 1 << 27  # bytes of overwritten values, between two exchanges
_CAREFUL_STEPS = 3  # which show whether the loop reads between backward and the step
_EDITS = 1 << 32  # that a gradient's version has room for, after each exchange
_UNLIKE_WRITES = (
    "the ranks wrote differently to it before DistributedDataParallel wrapped it, in a way that cannot be "
    "replaced with rank 0's values. Make the same writes on every rank"
)
WEIGHT, GRADIENT, BLANK = "weight", "gradient", "blank"


@dataclass
class Stored(Recipe):
    table: int
    what: Any  # one of the above; or for optimizer state, which optimizer, whether it was loaded, and the key
    version: int
    dtype: torch.dtype


class Version:
    count = 0
    reached = 0  # it is more than `count` once this rank is about to write
    is_changing = False


class ShardHistory:
    """One table's. It keeps the shard alive until the next exchange, since others may still read it."""

    def __init__(self, weight: TableWeight, number: int) -> None:
        self.table: Any = weight.table
        self.number, self.local = number, weight.local
        self.of_weight, self.of_gradient = Version(), Version()
        self.gradient: TableWeight | None = None
        self.was_lazy = False  # on a GPU: its gradient, at the point that reads wait for
        self.states: dict[
            int, tuple[weakref.ref[Optimizer], dict[str, Any]]
        ] = {}  # in the order of first steps
        self._optimizers = 0
        self.unconverted: Tensor | None = None  # the shard in its former dtype
        self.overwritten: dict[
            int, tuple[Tensor | None, Tensor]
        ] = {}  # by count: which rows, and their values
        # Until DDP wraps the model or it trains: a checksum of the writes, and on rank 0 how to repeat each.
        self.checksum, self.journal, self.was_read = 0, list[Any](), False
        self.is_new, self.is_stepping, self.origin = True, False, weight.origin

    def version_of(self, what: Any) -> Version:
        return self.of_gradient if what == GRADIENT else self.of_weight

    def note_form(self) -> None:
        self.was_lazy = self.gradient is not None and not self.local.is_cpu and is_lazy(self.gradient.local)

    def gradient_to_read(self) -> Tensor | None:
        """If the program has materialized it since that point, the device may still be at work on it."""
        local: Any = None if self.gradient is None else self.gradient.local
        if self.was_lazy and type(local) is RowGradient:
            return RowGradient.of(replace(local.lazy, materialized=None))
        return None if local is None else unshared(local)

    def note_optimizer(self, optimizer: Optimizer, weight: Tensor) -> None:
        number = next((n for n, (known, _) in self.states.items() if known() is optimizer), self._optimizers)
        self._optimizers = max(self._optimizers, number + 1)
        self.states[number] = weakref.ref(optimizer), dict(optimizer.state.get(weight, {}))

    def state(self, weight: Tensor | None) -> dict[Any, Any]:
        """By `Stored.what`: each optimizer's as its last step left it, and as it has been loaded since."""
        found = dict[Any, Any]()
        for number, (optimizer, state) in list(self.states.items()):
            found |= {(number, False, key): value for key, value in state.items()}
            if (alive := optimizer()) is not None and weight is not None:
                found |= {(number, True, key): value for key, value in alive.state.get(weight, {}).items()}
        return found

    def weight_at(self, count: int) -> Tensor | None:
        """None if that is lost."""
        later = range(count, self.of_weight.count)
        if not all(each in self.overwritten for each in later):
            return None
        local = self.local.clone() if later else self.local
        for rows, values in map(self.overwritten.__getitem__, reversed(later)):
            local[slice(None) if rows is None else rows] = values
        return local


class ShardHistories:
    """Those of a group's tables."""

    def __init__(self, group: Any) -> None:
        self.group, self.tables = group, dict[int, ShardHistory]()
        self.peers: Peers
        self.changed = threading.Condition()  # a read holds it, so that no write begins
        self.writes = 0  # to weights. The ranks compare it at each exchange
        self.has_read = False  # from others, since they were last known to be as far as this rank
        self._careful_steps: float = _CAREFUL_STEPS
        self._awaits_step = self._was_stale = False
        self._kept = self._open = 0  # bytes, and writes
        self._events: dict[torch.device, Any] = {}  # for each GPU that has tables: after their latest change

    # In the program's own thread

    def settle(self) -> None:
        """All ranks have got to this point, so none can ask for anything earlier."""
        with self.changed:
            self._kept, self.has_read = 0, False
            for number, history in list(self.tables.items()):
                history.overwritten, history.unconverted = {}, None
                history.of_weight.is_changing = history.is_stepping = False  # a step may have raised
                if (weight := self.group.weights.get(number)) is None:
                    vars(self.tables.pop(number)).update(local=None, gradient=None, states={}, table=None)
                elif history.gradient is not None:
                    history.gradient = weight.grad
                    history.note_form()
                    history.states = {
                        n: entry for n, entry in history.states.items() if entry[0]() is not None
                    }

    def mark_streams(self, device: torch.device | None = None) -> None:
        """Reads are to come after the work queued so far, but not after a collective that is queued later."""
        for each in list(self._events) if device is None else [device] if runtime_of(device) else ():
            self._events[each] = record_event(each)

    def note_gradient(self, history: ShardHistory, gradient: Any) -> None:
        with self.changed:
            version, history.gradient, self._awaits_step = history.of_gradient, gradient, True
            version.count = version.reached = max(self.group.metadata_sent * _EDITS, version.count + 1)
            history.is_new, history.journal = False, []
            history.note_form()
            self.mark_streams(history.local.device)
            self.changed.notify_all()

    @contextmanager
    def writing(self, history: ShardHistory, what: str, rows: Tensor | None, redo: Any) -> Iterator[None]:
        """`rows`: the local ones, if not all. `redo(weight)` would do the same on another rank."""
        # Clipping has just met the other ranks; and one wait serves all the tensors of an operator.
        is_careful = what == GRADIENT and self._careful_steps > 0 and not (self._open or is_clipping())
        size = history.local.nbytes if rows is None else len(rows) * history.local[:1].nbytes
        can_keep = what == WEIGHT and self._kept + size <= _MOST_KEPT
        self.begin(history, what, self.has_read or is_careful or (what == WEIGHT and not can_keep))
        self._open += 1
        try:
            if can_keep:
                self._kept += size + 1024  # for the objects
                values = history.local.clone() if rows is None else history.local[rows]
                history.overwritten[history.of_weight.count] = rows, values
            if what == WEIGHT and history.is_new:
                self._enter_in_journal(history, redo)
            yield
        finally:
            self._open -= 1
            self.end(history, what)

    @contextmanager
    def writing_state(self, history: ShardHistory) -> Iterator[None]:
        self.begin(history, WEIGHT, True)
        try:
            yield
        finally:
            self.end(history, WEIGHT)

    def note_read(self, leaves: list[Stored]) -> None:
        self.has_read = True
        for history in (self.tables[leaf.table] for leaf in leaves):
            history.was_read = history.is_new and bool(history.checksum)

    def begin_step(self, history: ShardHistory, is_first: bool) -> None:
        self.begin(history, WEIGHT, is_first and (self.has_read or self._careful_steps > 0))
        history.is_stepping = True
        self._careful_steps, self._awaits_step = self._careful_steps - is_first, False

    def begin(self, history: ShardHistory, what: str, waits: bool) -> None:
        version = history.version_of(what)
        with self.changed:
            version.reached = version.count + 1
            self.changed.notify_all()
        if waits:
            request = functools.partial(
                _reach, history.number, what, version.reached, self.group.metadata_sent
            )
            self.peers.ask({rank: request for rank in range(self.group.size) if rank != self.group.rank})
            self.has_read = False
        with self.changed:
            version.is_changing = True

    def end(self, history: ShardHistory, what: str) -> None:
        version = history.version_of(what)
        with self.changed:
            version.count, version.is_changing = version.reached, False
            self.writes += what == WEIGHT
            history.note_form()
            self.mark_streams(history.local.device)
            self.changed.notify_all()

    def _enter_in_journal(self, history: ShardHistory, redo: Any) -> None:
        if getattr(redo, "replaces_all", False):
            history.checksum, history.journal = 0, []
        history.checksum = checksum(redo, history.checksum)
        if self.group.rank == 0:
            size = sum(tensor.nbytes for tensor in flatten(redo)[1])
            history.journal.append(copy.deepcopy(redo) if size <= _MOST_KEPT else redo)  # buffers get reused

    def require_equal_writes(self) -> None:
        """All ranks call it, once they have seen that their `writes` differ."""
        ranks = self.group.gather({n: h.of_weight.count for n, h in self.tables.items()})
        self.writes, uneven = 0, {}
        for number, history in self.tables.items():
            counts = [each.get(number, history.of_weight.count) for each in ranks]
            history.of_weight.count = history.of_weight.reached = max(counts)
            if len(set(counts)) > 1:
                uneven[history.table.name] = counts
        for name, counts in uneven.items():
            raise RuntimeError(
                f"Rank {counts.index(max(counts))} wrote to table {name!r}, or took a step, and rank "
                f"{counts.index(min(counts))} did not. The table is sharded, so that reached only a part "
                "of it. Make the write on every rank."
            )

    def copy_first_ranks_writes(self, numbers: list[int]) -> None:
        """As DDP broadcasts rank 0's parameters. All ranks call it, for the tables that DDP is to wrap."""
        new = [history for history in map(self.tables.__getitem__, numbers) if history.is_new]
        ranks = self.group.gather(
            [(h.of_weight.count, h.checksum, _can_repeat(h.journal), h.was_read) for h in new]
        )
        for history, facts in zip(new, zip(*ranks)):
            counts, checksums, (starts_afresh, *_), were_read = zip(*facts)
            # Once the ranks have read each other's parts, later writes may depend on those, so they stay.
            if len(set(counts)) > 1 or (len(set(checksums)) > 1 and not any(were_read)):
                weight = self.group.weights[history.number].detach()
                if starts_afresh is None or (any(counts[1:]) and not starts_afresh):
                    weight.refuse(_UNLIKE_WRITES)
                torch.distributed.broadcast_object_list(
                    box := [history.journal], self.group.members[0], self.group.control
                )
                history.is_new, self.has_read = False, False
                for redo in box[0] if self.group.rank else ():
                    redo(weight)
                self.writes += max(counts) + len(box[0]) - history.of_weight.count
                history.of_weight.count = history.of_weight.reached = max(counts) + len(box[0])
            history.is_new, history.journal = False, []
        self.settle()

    # In the threads that answer other ranks

    def is_stuck(self) -> bool:
        return self.peers.is_stuck()

    def wait_for(self, is_there: Callable[[], bool], exchanges: int) -> bool:
        """Hold `changed`. It gives up if this rank has gone past the asker, or cannot go on without it."""
        while not is_there():
            if self.group.metadata_sent > exchanges or self.is_stuck():
                return False
            self.changed.wait(POLL_SECONDS)
        return True

    def answer(
        self, recipes: list[Recipe], leaves: list[Stored], exchanges: int, task: Any
    ) -> tuple[Any, bool]:
        """`task` of this rank's parts of some tensors, and whether it had only later versions of them."""

        def is_there(leaf: Stored) -> bool:
            version = (history := self.tables.get(leaf.table)) and history.version_of(leaf.what)
            return bool(version and version.count >= leaf.version and not version.is_changing)

        with self.changed:
            if not self.wait_for(lambda: all(map(is_there, leaves)), exchanges):
                raise ShardedReadError(f"this rank has written to it, and rank {self.group.rank} has not")
            self._was_stale = False
            with ExitStack() as streams:  # the program's may be held up by a collective that awaits the asker
                for device, event in list(self._events.items()):
                    (stream := _stream_for_reads(device)).wait_event(event)
                    streams.enter_context(runtime_of(device).stream(stream))
                parts = [recipe.follow(self._find) for recipe in recipes]
                if self._was_stale or self._awaits_step or any(leaf.what == GRADIENT for leaf in leaves):
                    self._careful_steps = torch.inf
                return tree_map_only(Tensor, Tensor.cpu, task(*parts)), self._was_stale

    def _find(self, leaf: Stored) -> TableWeight:
        history, found = self.tables[leaf.table], None
        is_later = history.version_of(leaf.what).count > leaf.version
        if leaf.what == BLANK:
            found, is_later = history.local, False
        elif leaf.what == WEIGHT:
            old = history.weight_at(leaf.version)
            if (
                history.unconverted is not None
                and history.unconverted.dtype == leaf.dtype != history.local.dtype
            ):
                old = None if is_later else history.unconverted
            found, is_later = history.local if old is None else old, old is None
        elif leaf.what == GRADIENT:
            found = history.gradient_to_read()
        else:
            found = history.table.store.find_state(lambda what, _: what == leaf.what)[1]
            is_later = is_later and not all(
                c in history.overwritten for c in range(leaf.version, history.of_weight.count)
            )
            if found is not None and not is_wrapped(found):  # it was loaded whole
                found = history.table.store.block.of(found)
        if found is None:
            raise ShardedReadError(f"rank {self.group.rank} has no such gradient or optimizer state")
        self._was_stale |= is_later
        local = local_of(found)
        return TableWeight(local if local.dtype == leaf.dtype else local.to(leaf.dtype), history.table)


@functools.cache
def _stream_for_reads(device: torch.device) -> Any:
    return runtime_of(device).Stream(device)


def checksum(value: Any, start: int) -> int:
    text, tensors = flatten(value)
    parts: list[Any] = [text, *(tensor.view(-1).view(torch.uint8).numpy() for tensor in tensors)]
    return functools.reduce(lambda total, part: zlib.crc32(part, total), parts, start)


def unshared(local: Tensor) -> Tensor:
    """One that a read may materialize, while the gradient itself stays on its rows."""
    return RowGradient.of(replace(local.lazy)) if is_lazy(local) else local  # type: ignore[attr-defined]


def _can_repeat(journal: list[Any]) -> bool | None:
    """None if not. Otherwise, whether that would also undo any other writes."""
    return (
        None
        if not all(map(callable, journal))
        else bool(journal)
        and (getattr(journal[0], "replaces_all", False) or all(hasattr(write, "ids") for write in journal))
    )


def _reach(number: int, what: str, count: int, exchanges: int, histories: ShardHistories) -> None:
    def is_there() -> bool:
        return number in histories.tables and histories.tables[number].version_of(what).reached >= count

    with histories.changed:
        histories.wait_for(is_there, exchanges)
