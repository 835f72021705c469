"""The ranks that share a model, and their process groups.

What is on the CPU goes through gloo groups of our own. What is on a GPU goes through the user's group, beside
DDP's buckets, since two of NCCL's communicators may deadlock if both have work in flight.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from ..utils.devices import with_own_collectives
from .history import ShardHistories, ShardHistory
from .peers import FOREVER, Peers
from .sockets import Sockets, connect

_known: weakref.WeakKeyDictionary[dist.ProcessGroup, ShardGroup] = weakref.WeakKeyDictionary()


class _OpenPasses(threading.local):
    def __init__(self) -> None:
        self.forwards: dict[ShardGroup, Any] = {}


open_passes = _OpenPasses()


class ShardGroup:
    sockets: Sockets | None  # if all the ranks are on this host

    @staticmethod
    def of(process_group: dist.ProcessGroup) -> ShardGroup:
        """A collective call the first time."""
        if process_group not in _known:
            _known[process_group] = ShardGroup(process_group)
            # Also at exit: a gloo thread that outlives the interpreter would abort the process.
            weakref.finalize(process_group, _known[process_group]._close)
        return _known[process_group]

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self.members = dist.get_process_group_ranks(process_group)
        self.device_kinds, self._given = with_own_collectives(process_group), weakref.ref(process_group)
        if process_group is not dist.group.WORLD:
            counts = [0] * self.size
            dist.all_gather_object(counts, torch_internals.groups_joined(), process_group)
            if len(set(counts)) > 1:
                raise ValueError(
                    f"Ranks {self.members} are in {counts} process groups. Unless those numbers are equal, "
                    "torch cannot make further groups among them alone, which sharding over a sub-group "
                    "needs."
                )
        options: dict[str, Any] = {
            "timeout": torch_internals.timeout_of(process_group),
            "use_local_synchronization": process_group is not dist.group.WORLD,
        }
        self._groups = [dist.new_group(self.members, backend="gloo", **options) for _ in ("control", "data")]
        self._timeout, options["timeout"] = options["timeout"], FOREVER
        self._groups.append(dist.new_group(self.members, backend="gloo", **options))  # for reads by one rank
        self.others = [
            (self.rank + step) % self.size for step in range(1, self.size)
        ]  # each begins with its own
        self.sockets = connect(self.rank, self.gather, self._timeout.total_seconds()) if self.others else None
        self.histories = ShardHistories(self)
        self.capacity = 64  # of the metadata, in integers; all ranks raise it together
        self.metadata_sent = 0  # such all-to-alls so far, which is the same on every rank
        self.under_way: set[object] = set()  # all-to-alls, since one that gloo loses would block all others
        self.id_dtype = torch.int32
        self.bytes_sent = 0  # to other ranks, metadata aside
        self.collectives = 0
        self.weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by number
        self.tables_numbered = 0

    def _close(self) -> None:
        self._groups.clear()
        if self.sockets is not None:
            self.sockets.close()
            self.sockets = None

    @property
    def control(self) -> Any:
        return self._group(0)

    def data(self, device: torch.device) -> Any:
        """The group for tensors on that device."""
        own = self._group(1)
        return self._given() if device.type in self.device_kinds else own

    def _group(self, index: int) -> Any:
        if not self._groups:
            raise RuntimeError("The process group that this model was transformed in has been destroyed.")
        return self._groups[index]

    def open_forward(self) -> Any:
        """The `ForwardPass` that this thread is in, if it may have further rounds."""
        forward = open_passes.forwards.get(self)
        return None if forward is None or forward.closed else forward

    def track(self, weight: Any, number: int) -> ShardHistory:
        """Let the other ranks read this one's part of a table."""
        if not hasattr(self.histories, "peers"):
            self.histories.peers = Peers(self._group(2), self.histories, self._timeout)
        self.histories.settle()
        self.histories.tables[number] = history = ShardHistory(weight, number)
        self.histories.mark_streams(weight.device)
        return history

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

    def receive(self, rank: int, tag: int) -> bytearray:
        """What that rank has sent by `sockets`."""
        self._group(0)  # which raises if they have been closed
        assert self.sockets is not None
        with among_ranks():
            return self.sockets.receive(rank, tag)

    def broadcast(self, tensor: Tensor, rank: int) -> None:
        wait(dist.broadcast(tensor, self.members[rank], self.data(tensor.device), async_op=True))

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        wait(dist.all_reduce(tensor, op, self.data(tensor.device), async_op=True))


@contextmanager
def together(group: ShardGroup | None) -> Iterator[None]:
    """All ranks wait at the end of the block, and raise if one did. It must hold no collective."""
    try:
        yield
    except Exception as error:
        if group is not None:
            group.raise_together(error)
        raise
    if group is not None:
        group.raise_together(None)


def wait(work: Any) -> None:
    with among_ranks():
        work.wait()


@contextmanager
def among_ranks() -> Iterator[None]:
    """Explains a failure to reach the others."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "Another rank has died, or did not join in time. With sharded tables, every rank must make "
            f"every forward and backward pass, if need be on an empty batch. ({error})"
        ) from error
