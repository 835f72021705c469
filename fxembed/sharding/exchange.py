"""One round of exchange: sizes, ids and rows, and later the gradients. Every rank joins every round.

The sizes spell out what each rank asks for, so the ranks need not be at the same lookups, or at any.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import buffers
from ..kernels.interface import TABLE_DTYPES
from ..tables.memory import ON_DEVICE
from ..torch_internals import profiled, without_autocast
from .collectives import AllToAll, MetadataAllToAll, Phase
from .group import ShardGroup
from .input_dist import InputDist, ShardRequest
from .local_lookup import LocalLookups, add_gradient


class RankStatus(NamedTuple):
    """What a rank says of itself in each round."""

    more: int = False  # it may have further lookups in this forward pass; or, in a pipeline, has a batch
    failed: int = False
    asks: int = False  # it wants this round's rows
    abandoned: int = False  # it has left a pipeline whose next batch is under way


class _Payload(NamedTuple):
    """What one of a round's all-to-alls carries."""

    tag: int
    to_holders: bool
    size: Callable[[ShardRequest], int]


_IDS = _Payload(1, True, lambda part: part.offsets + part.ids + part.weights)
_ROWS = _Payload(2, False, lambda part: part.size * part.answered)
_GRADIENTS = _Payload(3, True, lambda part: part.size * part.trained)
_PART, _STATUS = len(ShardRequest._fields), len(RankStatus._fields)
# How many rounds with gradients there have been since any were last sent. It is the same on every rank.
_since_backward: weakref.WeakKeyDictionary[ShardGroup, int] = weakref.WeakKeyDictionary()


class ExchangeRound:
    """Each step does the earlier ones first if need be, and does nothing a second time."""

    def __init__(
        self, group: ShardGroup, request: InputDist | None, status: RankStatus, phase: Phase = Phase.SIZES
    ) -> None:
        self.group, self.request = group, request
        self._asked: list[list[ShardRequest]] = request.parts if request else [[]] * group.size
        self._counted = _counted(request)
        head = [*status._replace(asks=request is not None), -1, -1, -1]
        if request:
            store = request.weights[0].store
            trained = any(part.trained for parts in request.parts for part in parts)
            sent_back = store.gradient_dtype or store.exchange_dtype or torch.float32
            dtypes = store.exchange_dtype or request.dtype, sent_back
            head[_STATUS:] = (
                store.number,
                TABLE_DTYPES.index(dtypes[0]),
                TABLE_DTYPES.index(dtypes[1]) if trained else -1,
            )
        with profiled("fxembed::exchange_ids"):
            payloads = [
                [*head, *(field for part in parts for field in self._as_sent(part))] for parts in self._asked
            ]
            sizes = MetadataAllToAll(group, phase, payloads)
        self._sizes: MetadataAllToAll | None = sizes
        self._number = sizes.number
        self.statuses: list[RankStatus] = []
        self.before_sending: Callable[[], None] | None = None  # as when its ids were made on another stream
        self._claim: MetadataAllToAll | None = None
        self._mapped = False
        self._ids: AllToAll | None = None
        self._rows: AllToAll | None = None
        self._gradients: AllToAll | None = None
        self._lookups: LocalLookups | None = None
        self._answers: Tensor | None = None  # to the other ranks
        self._own_rows: Tensor | None = None
        self._kept: LocalLookups | None = None  # for backward

    @property
    def goes_ahead(self) -> bool:
        return any(rank.asks for rank in self.statuses) and not any(rank.failed for rank in self.statuses)

    @property
    def gradient_bytes(self) -> int:
        """What `send_gradients` sends to other ranks."""
        values = sum(self._sizes_of(_GRADIENTS, self._asked))
        return values * self.gradient_dtype.itemsize if self.gradient_dtype else 0

    @property
    def shares_with_ddp(self) -> bool:
        """Whether its tensors go through the user's process group."""
        return self._device.type in self.group.device_kinds

    @property
    def has_rivals(self) -> bool:
        """Whether a backward pass may yet turn out to take in other rounds as well."""
        return _since_backward.get(self.group, 0) > 1

    def still_stands_for(self, request: InputDist) -> bool:
        return request is self.request and _counted(request) == self._counted

    def claim(self, status: RankStatus) -> None:
        """Say whether a round that began a batch early is still wanted."""
        self._claim = MetadataAllToAll(self.group, Phase.CLAIM, [status] * self.group.size)

    def latest_statuses(self) -> list[RankStatus]:
        if self._claim is not None:
            with profiled("fxembed::wait_claims"):
                self.statuses, self._claim = (
                    [RankStatus(*metadata) for metadata in self._claim.result()],
                    None,
                )
        return self.statuses

    def send_ids(self) -> None:
        if self._sizes is None:
            return
        with profiled("fxembed::wait_ids"):
            sizes, self._sizes = self._sizes, None
            received = sizes.result()
        self.statuses = [RankStatus(*metadata[:_STATUS]) for metadata in received]
        if not self.goes_ahead:
            return
        tables, row_dtypes, gradient_dtypes = zip(*(metadata[_STATUS : _STATUS + 3] for metadata in received))
        self._device = self.group.weights[max(tables)].device
        self._row_dtype, self.gradient_dtype = _widest(row_dtypes), _widest(gradient_dtypes)
        self._given = [
            [ShardRequest(*metadata[at : at + _PART]) for at in range(_STATUS + 3, len(metadata), _PART)]
            for metadata in received
        ]
        with profiled("fxembed::exchange_ids"):
            if self.before_sending is not None:
                self.before_sending()
                self.before_sending = None
            nothing = torch.empty(0, dtype=self.group.id_dtype, device=self._device)
            message = self.request.message if self.request else nothing
            self._ids = self._send(_IDS, self._expect(_IDS, message.dtype), message)

    def prefetch(self) -> None:
        """For a round of the next batch, whose ids are under way."""
        parts = (part for parts in self._given for part in parts) if self._ids is not None else ()
        if self._ids and any(self.group.weights[part.table].store.memory is not ON_DEVICE for part in parts):
            LocalLookups(self.group.rank, self.group.weights, self._given, self._ids.result()).prefetch()

    def wait_ids(self) -> None:
        self.send_ids()
        if self._ids is not None:
            self._rows = self._expect(_ROWS, self._row_dtype)
            with profiled("fxembed::wait_ids"):
                message, self._ids = self._ids.result(), None
            self._lookups = LocalLookups(self.group.rank, self.group.weights, self._given, message)

    def map_ids(self) -> None:
        self.wait_ids()
        if self._lookups and not self._mapped:
            self._mapped = True
            if any(self.group.weights[part.table].store.maps_ids for parts in self._given for part in parts):
                statuses = self.latest_statuses()  # a batch that has since changed must not be counted
                self._lookups.map_ids([bool(status.asks) for status in statuses])

    def look_up(self) -> None:
        self.map_ids()
        if self._lookups and self._answers is None:
            with profiled("fxembed::lookup"):
                self._answers = self._answer(own=False)

    def send_rows(self) -> None:
        """This rank's own rows are looked up while the others' travel."""
        self.look_up()
        if self._answers is not None and self._rows is not None and self._own_rows is None:
            with profiled("fxembed::exchange_rows"):
                self._send(_ROWS, self._rows, self._answers)
            with profiled("fxembed::own_rows"):
                self._own_rows = self._answer(own=True)

    def take_rows(self) -> list[Tensor]:
        """The answer to each of this rank's parts. It ends the forward half, and frees its buffers."""
        self.send_rows()
        if self._rows is None or self._own_rows is None:
            return []
        with profiled("fxembed::wait_rows"):
            sources = [self._rows.result(), self._own_rows]
        if self.request:
            sources = [rows.to(self.request.dtype) for rows in sources]
        self.request = self._rows = self._answers = self._own_rows = None
        self._kept, self._lookups = self._lookups, None
        if self.gradient_dtype is not None:
            _since_backward[self.group] = _since_backward.get(self.group, 0) + 1
        blocks, starts = [], [rows.storage_offset() for rows in sources]
        for rank, parts in enumerate(self._asked):
            rows = sources[own := rank == self.group.rank]
            for part in parts:
                if part.answered:
                    blocks.append(rows.as_strided((part.bags, part.width), (part.width, 1), starts[own]))
                    starts[own] += part.size
                else:
                    blocks.append(rows.new_zeros(()).expand(part.bags, part.width))
        return blocks

    def join(self) -> None:
        """Wait for what is under way, and start nothing."""
        if self._sizes is not None:
            self._sizes.join()
        if self._ids is not None:
            self._ids.result()

    def release(self) -> None:
        self._kept = None

    def expect_gradients(self) -> AllToAll:
        """Once it is sure that `send_gradients` follows."""
        self._gradients = self._gradients or self._expect(_GRADIENTS, self.gradient_dtype)
        return self._gradients

    def send_gradients(self, gradients: Sequence[Tensor | None] | None, left: int) -> Callable[[], None]:
        """Takes those of `take_rows`' results, if any. Returns what waits and adds to each `.grad`.

        `left`: how many more rounds this backward pass has, or -1 if that is not known yet.
        """
        if (lookups := self._kept) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True first."
            )
        given, _since_backward[self.group] = iter(gradients or itertools.repeat(None)), 0
        by_rank = [list(zip(parts, given)) for parts in self._asked]
        with profiled("fxembed::exchange_gradients"), without_autocast():
            tables = sorted({part.table for pairs in by_rank for part, value in pairs if value is not None})
            head = self._number, left
            payloads = [[*head, *(value is not None for _, value in pairs), *tables] for pairs in by_rank]
            metadata, own_pairs = (
                MetadataAllToAll(self.group, Phase.GRADIENTS, payloads),
                by_rank.pop(self.group.rank),
            )
            message = self._average([pair for pairs in by_rank for pair in pairs])
            collective, self._gradients = self._send(_GRADIENTS, self.expect_gradients(), message), None
            own = self._average(own_pairs)

        def receive() -> None:
            with profiled("fxembed::wait_gradients"):
                received, others = self._of_this_round(metadata.result()), collective.result()
            pieces = lookups.pieces(own.float(), others.float(), received)
            for table in {
                table for parts, said in zip(self._given, received) for table in said[len(parts) :]
            }:
                if (weight := self.group.weights[table]).requires_grad:
                    add_gradient(weight, pieces[table])

        return receive

    def _of_this_round(self, received: list[list[int]]) -> list[list[int]]:
        """The gradients' metadata without its head. Another round's gradients would never come."""
        numbers, lefts = [said[0] for said in received], [said[1] for said in received]
        for said in (numbers, lefts):
            if len(known := set(said) - {-1}) > 1:
                ranks = sorted(map(said.index, known))
                tables = {part.table for parts in (*self._asked, *self._given) for part in parts}
                names = sorted(self.group.weights[table].store.name for table in tables)
                raise RuntimeError(
                    f"Ranks {ranks[0]} and {ranks[1]} are backpropagating different forward passes through "
                    f"the sharded tables {names}. All ranks' losses must come from the same passes. To leave "
                    "one out on a rank, multiply its loss by 0, or choose with `torch.where` or "
                    "`torch.maximum`."
                )
        return [said[2:] for said in received]

    def _answer(self, own: bool) -> Tensor:
        assert self._lookups is not None and self._row_dtype is not None
        with torch.no_grad(), without_autocast():
            return self._lookups.look_up(own, self._row_dtype, self._device)

    def _as_sent(self, part: ShardRequest) -> ShardRequest:
        return part._replace(counted=False) if part.counted and part.table not in self._counted else part

    def _average(self, pairs: Sequence[tuple[ShardRequest, Tensor | None]]) -> Tensor:
        """The message of gradients, each divided by the number of ranks as DDP's are."""
        assert self.gradient_dtype is not None
        sizes = [_GRADIENTS.size(part) for part, _ in pairs]
        message = buffers.empty((sum(sizes),), self.gradient_dtype, self._device)
        count = torch.scalar_tensor(self.group.size, dtype=torch.float32, device="cpu")  # made once for all
        for place, (_, gradient) in zip(message.split_with_sizes(sizes) if sizes else (), pairs):
            if gradient is None or gradient.numel() < place.numel():
                place = place.zero_()[: 0 if gradient is None else gradient.numel()]
            if gradient is not None:
                torch.div(gradient.float().flatten(), count, out=place)
        return message

    def _expect(self, payload: _Payload, dtype: torch.dtype | None) -> AllToAll:
        assert dtype is not None
        sizes = self._sizes_of(payload, self._given if payload.to_holders else self._asked)
        return AllToAll(self.group, 4 * self._number + payload.tag, sizes, dtype, self._device)

    def _send(self, payload: _Payload, collective: AllToAll, message: Tensor) -> AllToAll:
        sizes = self._sizes_of(payload, self._asked if payload.to_holders else self._given)
        return collective.send(message, sizes)

    def _sizes_of(self, payload: _Payload, by_rank: list[list[ShardRequest]]) -> list[int]:
        """Only ids go from a rank to itself."""
        skipped = None if payload is _IDS else self.group.rank
        return [0 if rank == skipped else sum(map(payload.size, parts)) for rank, parts in enumerate(by_rank)]


def _counted(request: InputDist | None) -> set[int]:
    """Its tables that learn from their ids now."""
    return {w.store.number for w in request.weights if w.store.is_learning()} if request else set()


def _widest(codes: Iterable[int]) -> torch.dtype | None:
    dtypes = [TABLE_DTYPES[code] for code in set(codes) if code >= 0]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else None
