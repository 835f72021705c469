"""The two kinds of message between ranks.

A notice is a few integers for each rank, on gloo. All notices have one size and say what they are for, so
ranks that have fallen out of step raise instead of misreading each other. A transfer is an all-to-all of
tensors whose sizes a notice has settled. Both run in the background, and are started only by the training
thread, so their order is that of the program.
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
from .ranks import Ranks, among_ranks, wait


class Topic(enum.Enum):
    """What a rank is doing when it posts a notice."""

    SIZES = "in a forward pass"
    CLAIM = "in the forward pass of a pipelined batch"
    EARLY = "fetching the pipeline's next batch"
    GRADIENTS = "in a backward pass"


_TOPICS = list(Topic)
_BY_PAIRS = ("cpu",)  # on other devices a transfer is one collective


class Notice:
    def __init__(self, ranks: Ranks, topic: Topic, payloads: Sequence[Sequence[int]]) -> None:
        self._ranks, self._topic, self._payloads = ranks, topic, payloads
        self.number = ranks.notices
        self._post()

    def _post(self) -> None:
        capacity, longest = self._ranks.capacity, max(map(len, self._payloads))
        sent = np.zeros((self._ranks.size, 3 + capacity), np.int64)
        sent[:, :3] = [(_TOPICS.index(self._topic), longest, len(payload)) for payload in self._payloads]
        for line, payload in zip(sent, self._payloads if longest <= capacity else ()):
            line[3 : 3 + len(payload)] = payload
        self._received = np.empty_like(sent)
        into, out = torch.from_numpy(self._received), torch.from_numpy(sent)
        self._work = dist.all_to_all_single(into, out, group=self._ranks.control, async_op=True)
        self._ranks.notices += 1
        self._ranks.collectives += 1

    def join(self) -> None:
        """Wait for what is under way. Unlike `result`, this starts nothing."""
        wait(self._work)

    def result(self) -> list[list[int]]:
        """What each rank had for this one."""
        self.join()
        topics, longest, lengths = self._received[:, :3].T.tolist()
        if len(set(topics)) > 1:
            doing = [f"rank {topics.index(t)} is {_TOPICS[t].value}" for t in dict.fromkeys(topics)]
            raise RuntimeError(
                f"The ranks are out of step: {', but '.join(doing)}. With sharded tables, every rank must "
                "make every forward and backward pass, if need be on an empty batch."
            )
        if max(longest) > self._received.shape[1] - 3:
            self._ranks.capacity = max(self._ranks.capacity, 1 << max(longest).bit_length())
            self._post()
            return self.result()
        return [line[3 : 3 + length].tolist() for line, length in zip(self._received, lengths)]


class Transfer:
    """Receives `sizes[rank]` elements from each rank in turn. All ranks give it the same `tag`.

    gloo sends nothing until it has heard that the receiver is ready, which costs a trip over the network.
    So on the CPU a transfer says that as soon as it is made, which may be long before `send`.
    """

    def __init__(
        self, ranks: Ranks, tag: int, sizes: list[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._ranks, self._tag, self._sizes = ranks, tag % 2**31, sizes
        self._received = buffers.empty((sum(sizes),), dtype, device)
        self._works: list[Any] = []
        if device.type in _BY_PAIRS:
            ranks.under_way.add(self)
            self._shares = self._received.split(sizes)
            self._with_each_other(dist.irecv, self._shares)

    def send(self, sent: Tensor, sizes: list[int]) -> Transfer:
        """`sent` has `sizes[rank]` elements for each rank in turn."""
        ranks, self._sent = self._ranks, sent  # it must outlive the work
        if sent.device.type in _BY_PAIRS:
            self._with_each_other(dist.isend, shares := sent.split(sizes))
            self._shares[ranks.rank].copy_(shares[ranks.rank])
        else:
            self._works.append(
                dist.all_to_all_single(self._received, sent, self._sizes, sizes, ranks.data, async_op=True)
            )
        ranks.bytes_sent += (len(sent) - sizes[ranks.rank]) * sent.itemsize
        ranks.collectives += 1
        return self

    def result(self) -> Tensor:
        while self._works:
            wait(self._works.pop(0))  # a second wait for the same work would never end
        self._ranks.under_way.discard(self)
        return self._received

    def _with_each_other(self, start: Callable[..., Any], shares: Sequence[Tensor]) -> None:
        ranks, group = self._ranks, self._ranks.data
        with among_ranks():
            for step in range(1, ranks.size):  # so that not all begin with the same rank
                if shares[rank := (ranks.rank + step) % ranks.size].numel():
                    self._works.append(start(shares[rank], ranks.members[rank], group, self._tag))
