"""The two kinds of all-to-all.

One carries metadata: a few integers for each rank, on gloo. It always has one size and names the sender's
phase, so ranks that have fallen out of step raise instead of misreading each other. The other carries tensors
whose sizes the metadata has settled. Both run in the background, and are started only by the training thread,
so their order is that of the program.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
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


_PHASES = list(Phase)
_HEAD = 4  # the phase, the longest payload's length, the count of writes to tables, and this payload's length
_BY_PAIRS = ("cpu",)  # on other devices an all-to-all is one collective


class MetadataAllToAll:
    def __init__(self, group: ShardGroup, phase: Phase, payloads: Sequence[Sequence[int]]) -> None:
        self._group, self._phase, self._payloads = group, phase, payloads
        self.number = group.metadata_sent
        self._post()

    def _post(self) -> None:
        capacity, longest = self._group.capacity, max(map(len, self._payloads))
        sent = np.zeros((self._group.size, _HEAD + capacity), np.int64)
        head = _PHASES.index(self._phase), longest, self._group.histories.writes
        sent[:, :_HEAD] = [(*head, len(payload)) for payload in self._payloads]
        for line, payload in zip(sent, self._payloads if longest <= capacity else ()):
            line[_HEAD : _HEAD + len(payload)] = payload
        self._received = np.empty_like(sent)
        into, out = torch.from_numpy(self._received), torch.from_numpy(sent)
        self._work = dist.all_to_all_single(into, out, group=self._group.control, async_op=True)
        self._group.metadata_sent += 1
        self._group.collectives += 1

    def join(self) -> None:
        """Wait for what is under way. Unlike `result`, this starts nothing."""
        wait(self._work)

    def result(self) -> list[list[int]]:
        """What each rank had for this one."""
        self.join()
        phases, longest, writes, lengths = self._received[:, :_HEAD].T.tolist()
        if len(set(phases)) > 1:
            doing = [f"rank {phases.index(t)} is {_PHASES[t].value}" for t in dict.fromkeys(phases)]
            raise RuntimeError(
                f"The ranks are out of step: {', but '.join(doing)}. With sharded tables, every rank must "
                "make every forward and backward pass, if need be on an empty batch."
            )
        if self._phase in (Phase.SIZES, Phase.CLAIM):
            self._group.histories.settle()
            if len(set(writes)) > 1:
                self._group.histories.require_equal_writes()
        if max(longest) > self._received.shape[1] - _HEAD:
            self._group.capacity = max(self._group.capacity, 1 << max(longest).bit_length())
            self._post()
            return self.result()
        return [line[_HEAD : _HEAD + length].tolist() for line, length in zip(self._received, lengths)]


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
        if device.type in _BY_PAIRS:
            group.under_way.add(self)
            self._shares = self._received.split(sizes)
            self._with_each_other(dist.irecv, self._shares)

    def send(self, sent: Tensor, sizes: list[int]) -> AllToAll:
        """`sent` has `sizes[rank]` elements for each rank in turn."""
        group, self._sent = self._group, sent  # it must outlive the work
        if sent.device.type in _BY_PAIRS:
            self._with_each_other(dist.isend, shares := sent.split(sizes))
            self._shares[group.rank].copy_(shares[group.rank])
        else:
            self._works.append(
                dist.all_to_all_single(self._received, sent, self._sizes, sizes, group.data, async_op=True)
            )
        group.bytes_sent += (len(sent) - sizes[group.rank]) * sent.itemsize
        group.collectives += 1
        return self

    def result(self) -> Tensor:
        while self._works:
            wait(self._works.pop(0))  # a second wait for the same work would never end
        self._group.under_way.discard(self)
        return self._received

    def _with_each_other(self, start: Callable[..., Any], shares: Sequence[Tensor]) -> None:
        group = self._group
        with among_ranks():
            for step in range(1, group.size):  # so that not all begin with the same rank
                if shares[rank := (group.rank + step) % group.size].numel():
                    self._works.append(start(shares[rank], group.members[rank], group.data, self._tag))
