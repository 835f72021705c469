"""The two kinds of all-to-all.

One carries metadata: a few integers for each rank, on the CPU. It always has one size and names the sender's
phase, so ranks that have fallen out of step raise instead of misreading each other. The other carries tensors
whose sizes the metadata has settled. Both run in the background, and are started only by the training thread,
so their order is that of the program. Among the ranks of one host, small messages go by `sockets`.
"""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..kernels import buffers
from .group import ShardGroup, among_ranks, wait


class Phase(enum.Enum):
    """What a rank is doing when it sends metadata."""

    SIZES = "in a forward pass"
    CLAIM = "in the forward pass of a pipelined batch"
    EARLY = "fetching the pipeline's next batch"
    GRADIENTS = "in a backward pass"
    WEIGHT = "in the backward pass of a read of a sharded weight"
    SCORES = "in a softmax over a sharded table"


_PHASES = list(Phase)
_HEAD = 4  # the phase, the longest payload's length, the count of writes to tables, and this payload's length
_BY_PAIRS = ("cpu",)  # on other devices an all-to-all is one collective


class MetadataAllToAll:
    def __init__(self, group: ShardGroup, phase: Phase, payloads: Sequence[Sequence[int]]) -> None:
        self._group, self._phase, self._payloads = group, phase, payloads
        self.number = group.metadata_sent
        self._post()

    def _post(self) -> None:
        group, longest = self._group, max(map(len, self._payloads))
        head, self._capacity = (_PHASES.index(self._phase), longest, group.histories.writes), group.capacity
        self._lines = [array("q", (*head, len(payload), *payload)) for payload in self._payloads]
        self._tag, self._work = -1 - group.metadata_sent, None
        if group.sockets is not None:  # where a message may have any size
            self._capacity, self._awaited = 2**63, group.others[:]
            with among_ranks():
                for rank in group.others:
                    group.sockets.send(rank, self._tag, self._lines[rank].tobytes())
        else:
            size = 8 * (_HEAD + self._capacity)
            sent = bytearray().join([line.tobytes()[:size].ljust(size, b"\0") for line in self._lines])
            self._received, self._awaited = bytearray(len(sent)), []
            into, out = (torch.frombuffer(data, dtype=torch.int64) for data in (self._received, sent))
            self._work = dist.all_to_all_single(into, out, group=group.control, async_op=True)
        group.metadata_sent += 1
        group.collectives += 1

    def join(self) -> None:
        """Wait for what is under way. Unlike `result`, this starts nothing."""
        if self._work is not None:
            wait(self._work)
            numbers, size = array("q", self._received), _HEAD + self._capacity
            self._lines = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        while self._awaited:
            self._lines[self._awaited[-1]] = array("q", self._group.receive(self._awaited[-1], self._tag))
            self._awaited.pop()

    def result(self) -> list[list[int]]:
        """What each rank had for this one."""
        self.join()
        phases, longest, writes, lengths = zip(*[line[:_HEAD] for line in self._lines])
        if len(set(phases)) > 1:
            doing = [f"rank {phases.index(t)} is {_PHASES[t].value}" for t in dict.fromkeys(phases)]
            raise RuntimeError(
                f"The ranks are out of step: {', but '.join(doing)}. With sharded tables, every rank must "
                "make every forward and backward pass, if need be on an empty batch."
                + " If the loss is fused on one rank, it must be on all."
                * (_PHASES.index(Phase.SCORES) in phases)
            )
        if self._phase in (Phase.SIZES, Phase.CLAIM):
            self._group.histories.settle()
            if len(set(writes)) > 1:
                self._group.histories.require_equal_writes()
        if max(longest) > self._capacity:
            self._group.capacity = max(self._group.capacity, 1 << max(longest).bit_length())
            self._post()
            return self.result()
        return [line[_HEAD : _HEAD + length].tolist() for line, length in zip(self._lines, lengths)]


class AllToAll:
    """Receives `sizes[rank]` elements from each rank in turn. All ranks give it the same `tag`.

    gloo sends nothing until it has heard that the receiver is ready, which costs a trip over the network.
    So on the CPU the receives are posted as soon as this is made, which may be long before `send`.
    """

    def __init__(
        self, group: ShardGroup, tag: int, sizes: list[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._group, self._tag, self._sizes = group, tag % 2**31, sizes
        self._received = buffers.empty((sum(sizes),), dtype, device)
        self._works: list[Any] = []
        self._awaited: list[tuple[int, int, int]] = []  # by socket: from which rank, and where it goes
        if device.type in _BY_PAIRS:
            for rank, start, end in self._shares(sizes):
                if self._is_small(end - start):
                    self._awaited.append((rank, start, end))
                else:
                    self._start(dist.irecv, self._received[start:end], rank)

    def send(self, sent: Tensor, sizes: list[int]) -> AllToAll:
        """`sent` has `sizes[rank]` elements for each rank in turn."""
        group, self._sent = self._group, sent  # it must outlive the work
        if sent.device.type in _BY_PAIRS:
            for rank, start, end in self._shares(sizes):
                if group.sockets is not None and self._is_small(end - start):
                    with among_ranks():
                        group.sockets.send(rank, self._tag, _bytes_of(sent, start, end))
                else:
                    self._start(dist.isend, sent[start:end], rank)
            if own := sizes[group.rank]:
                to, start = sum(self._sizes[: group.rank]), sum(sizes[: group.rank])
                self._received[to : to + own] = sent[start : start + own]
        else:
            self._works.append(
                dist.all_to_all_single(
                    self._received, sent, self._sizes, sizes, group.data(sent.device), async_op=True
                )
            )
        group.bytes_sent += (sum(sizes) - sizes[group.rank]) * sent.itemsize
        group.collectives += 1
        return self

    def result(self) -> Tensor:
        while self._awaited:
            rank, start, end = self._awaited.pop()
            _bytes_of(self._received, start, end)[:] = self._group.receive(rank, self._tag)
        while self._works:
            wait(self._works.pop(0))  # a second wait for the same work would never end
        self._group.under_way.discard(self)
        return self._received

    def _shares(self, sizes: list[int]) -> list[tuple[int, int, int]]:
        """Those of the other ranks that are not empty: whose it is, and where it starts and ends."""
        ends = list(accumulate(sizes))
        return [(rank, ends[rank] - sizes[rank], ends[rank]) for rank in self._group.others if sizes[rank]]

    def _is_small(self, count: int) -> bool:
        sockets = self._group.sockets
        return sockets is not None and count * self._received.itemsize <= sockets.largest

    def _start(self, start: Callable[..., Any], share: Tensor, rank: int) -> None:
        group = self._group
        group.under_way.add(self)
        with among_ranks():
            self._works.append(start(share, group.members[rank], group.data(share.device), self._tag))


def _bytes_of(message: Tensor, start: int, end: int) -> memoryview:
    return message.view(torch.uint8).numpy().data[start * message.itemsize : end * message.itemsize]
