"""The ranks that share a model, and the two kinds of message between them.

A notice is a few integers for each rank, on gloo. All notices have one size and say what they are for, so
ranks that have fallen out of step raise instead of misreading each other. A transfer is an all-to-all of
tensors whose sizes a notice has settled. Both run in the background, on groups that DDP does not use,
and are started only by the training thread, so their order is that of the program.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from ..kernels import buffers


class Topic(enum.Enum):
    """What a rank is doing when it posts a notice."""

    SIZES = "in a forward pass"
    CLAIM = "in the forward pass of a pipelined batch"
    EARLY = "fetching the pipeline's next batch"
    GRADIENTS = "in a backward pass"


_TOPICS = list(Topic)
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks] = weakref.WeakKeyDictionary()


class Ranks:
    @staticmethod
    def of(group: dist.ProcessGroup) -> Ranks:
        """A collective call the first time."""
        if group not in _known:
            _known[group] = Ranks(group)
            # Also at exit: a gloo thread that outlives the interpreter would abort the process.
            weakref.finalize(group, _known[group]._groups.clear)
        return _known[group]

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.members = dist.get_process_group_ranks(group)
        self.backend = str(dist.get_backend(group))
        if group is not dist.group.WORLD:
            counts = [0] * self.size
            dist.all_gather_object(counts, torch_internals.groups_joined(), group)
            if len(set(counts)) > 1:
                raise ValueError(
                    f"Ranks {self.members} are in {counts} process groups. Unless those numbers are equal, "
                    "torch cannot make further groups among them alone, which sharding over a sub-group "
                    "needs."
                )
        options: dict[str, Any] = {
            "timeout": torch_internals.timeout_of(group),
            "use_local_synchronization": group is not dist.group.WORLD,
        }
        data_backend = "cpu:gloo,cuda:nccl" if "nccl" in self.backend else "gloo"
        self._groups = [
            dist.new_group(self.members, backend=name, **options) for name in ("gloo", data_backend)
        ]
        self.capacity = 64  # of a notice, in integers; all ranks raise it together
        self.id_dtype = torch.int32
        self.bytes_sent = 0  # to other ranks, in transfers
        self.collectives = 0  # notices and transfers
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by number
        self.tables_numbered = 0

    @property
    def control(self) -> Any:
        return self._group(0)

    @property
    def data(self) -> Any:
        return self._group(1)

    def _group(self, index: int) -> Any:
        if not self._groups:
            raise RuntimeError("The process group that this model was transformed in has been destroyed.")
        return self._groups[index]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by pickling."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def raise_together(self, error: BaseException | None) -> None:
        """Raise on every rank if any has an error."""
        kinds = (IndexError, ValueError, TypeError, FileNotFoundError, FileExistsError, OSError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        reports = self.gather(None if error is None else (kind, str(error) or repr(error)))
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report:
                raise report[0](f"On rank {rank}: {report[1]}")

    def broadcast(self, tensor: Tensor, rank: int) -> None:
        _wait(dist.broadcast(tensor, self.members[rank], self.data, async_op=True))

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        _wait(dist.all_reduce(tensor, op, self.data, async_op=True))


class Alone(Ranks):
    """For a table that is pruned in one process, which needs no process group."""

    def __init__(self) -> None:
        self.rank, self.size, self.members, self.backend = 0, 1, [0], ""
        self.weights, self.tables_numbered, self.bytes_sent = weakref.WeakValueDictionary(), 0, 0

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, tensor: Tensor, rank: int) -> None:
        pass

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        pass


class Notice:
    def __init__(self, ranks: Ranks, topic: Topic, payloads: Sequence[Sequence[int]]) -> None:
        self._ranks, self._topic, self._payloads = ranks, topic, payloads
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
        self._ranks.collectives += 1

    def join(self) -> None:
        """Wait for what is under way. Unlike `result`, this starts nothing."""
        _wait(self._work)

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
    """`sent` has `sent_sizes[rank]` elements for each rank in turn, and so has the result from each."""

    def __init__(self, ranks: Ranks, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> None:
        self._received = buffers.empty((sum(received_sizes),), sent.dtype, sent.device)
        self._sent = sent  # it must outlive the work
        self._work = dist.all_to_all_single(
            self._received, sent, received_sizes, sent_sizes, ranks.data, async_op=True
        )
        ranks.bytes_sent += (len(sent) - sent_sizes[ranks.rank]) * sent.itemsize
        ranks.collectives += 1

    def result(self) -> Tensor:
        _wait(self._work)
        return self._received


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise RuntimeError(
            "Another rank has died, or did not join in time. With sharded tables, every rank must make "
            f"every forward and backward pass, if need be on an empty batch. ({error})"
        ) from error
