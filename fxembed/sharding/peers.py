"""Requests that one rank makes of others, which answer from threads, whatever their programs are doing.

A rank whose program has ended goes on answering until the others' have too, or until one waits for it.
"""

import datetime
import io
import linecache
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..kernels.validation import lane
from ..tables.store import answering_peers

Request = Callable[[Any], Any]  # it is pickled, and called with the other rank's `owner`
FOREVER = datetime.timedelta(days=3650)  # the timeout that its process group needs
POLL_SECONDS = 0.1
_STUCK_SECONDS = 3.0
_REQUESTS, _REPLIES = 0, 1
_COLLECTIVES = (
    "torch.distributed.",
    "torch.nn.parallel.",
    "torch.autograd.graph",
    "fxembed.sharding.group",
    "fxembed.sharding.sockets",
)


class Peers:
    def __init__(self, process_group: Any, owner: Any, timeout: datetime.timedelta) -> None:
        self._group, self._owner, self._timeout = process_group, owner, timeout
        self._present = set(range(process_group.size())) - {process_group.rank()}
        self._asking, self._process = threading.Lock(), os.getpid()
        self._place: tuple[Any, float] = None, 0.0  # where the program was last seen waiting, and since when
        self._servers = [threading.Thread(target=self._serve, args=(r,), daemon=True) for r in self._present]
        for thread in (*self._servers, threading.Thread(target=self._leave, name=__name__, daemon=False)):
            thread.start()

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """The results, by rank. What a request raises there is raised here."""
        if os.getpid() != self._process:
            raise RuntimeError("A forked process, such as a loader's worker, cannot reach the other ranks.")
        with self._asking:
            try:
                if gone := requests.keys() - self._present:
                    raise RuntimeError(f"Rank {min(gone)} has exited")
                for rank, request in requests.items():
                    self._send(request, rank, _REQUESTS)
                replies = {rank: self._receive(rank, _REPLIES, self._timeout) for rank in requests}
            except RuntimeError as error:
                raise UnreachableError(
                    f"Another rank has died, or did not answer in time. ({error})"
                ) from None
        for _, failure in replies.values():
            if failure is not None:
                raise failure
        return {rank: result for rank, (result, _) in replies.items()}

    def is_stuck(self) -> bool:
        """Whether this rank's program has ended, or has been in one collective for a while."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if not threading.main_thread().is_alive() or frame is None:
            return True
        waits = ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        is_inside = frame.f_globals.get("__name__", "").startswith(_COLLECTIVES)
        place = frame if is_inside or waits else None
        if place is None or place is not self._place[0]:
            self._place = place, time.monotonic()
        return time.monotonic() - self._place[1] > _STUCK_SECONDS

    def _serve(self, rank: int) -> None:
        answering_peers.set(True)
        lane.set("serving")
        with suppress(RuntimeError):  # that rank has died
            while (request := self._receive(rank, _REQUESTS, FOREVER)) is not None:
                try:
                    with torch.no_grad():
                        reply: Any = request(self._owner), None
                except Exception as error:
                    reply = None, error
                self._send(reply, rank, _REPLIES)
                del request, reply
            self._hang_up(rank)
        self._present.discard(rank)

    def _leave(self) -> None:
        while running := _program_threads():
            running[0].join()
        busy = set() if hasattr(sys, "last_value") else set(self._present)  # an error ends the job
        with suppress(UnreachableError):
            while busy := busy & self._present:
                states = self.ask(dict.fromkeys(busy, _state))
                busy = set() if "stuck" in states.values() else {r for r in busy if states[r] == "running"}
        for rank in list(self._present):
            with suppress(RuntimeError):
                self._hang_up(rank)
        for server in self._servers:
            server.join(_STUCK_SECONDS)
        self._group = None  # a gloo thread that outlives the interpreter would abort the process

    def _hang_up(self, rank: int) -> None:
        with self._asking:
            if rank in self._present:
                self._present.discard(rank)
                self._send(None, rank, _REQUESTS)

    def _send(self, value: Any, rank: int, tag: int) -> None:
        text, tensors = flatten(value)
        parts = [
            torch.tensor([len(text)], device="cpu"),
            torch.frombuffer(bytearray(text), dtype=torch.uint8),
        ]
        for work in [self._group.send([part], rank, tag) for part in (*parts, *tensors)]:
            work.wait(self._timeout)

    def _receive(self, rank: int, tag: int, timeout: datetime.timedelta) -> Any:
        def take(shape: Any, dtype: torch.dtype) -> Tensor:
            if (tensor := torch.empty(shape, dtype=dtype, device="cpu")).numel():
                self._group.recv([tensor], rank, tag).wait(timeout)
            return tensor

        unpickler = _MessageUnpickler(
            io.BytesIO(take(int(take(1, torch.int64)), torch.uint8).numpy().tobytes())
        )
        unpickler.take = take
        return unpickler.load()


class UnreachableError(RuntimeError):
    pass


def flatten(value: Any) -> tuple[bytes, list[Tensor]]:
    """A pickle, and apart from it the tensors in it, contiguous and on the CPU."""
    pickler = _MessagePickler(text := io.BytesIO())
    pickler.tensors = []
    pickler.dump(value)
    return text.getvalue(), pickler.tensors


def to_bytes(value: Any) -> Tensor:
    text, tensors = flatten(value)
    head = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
    return torch.cat([head, *(tensor.view(-1).view(torch.uint8) for tensor in tensors)])


def from_bytes(message: Tensor) -> Any:
    stream = io.BytesIO(message.numpy().data)

    def take(shape: Any, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    unpickler = _MessageUnpickler(io.BytesIO(stream.read(int.from_bytes(stream.read(8), "little"))))
    unpickler.take = take
    return unpickler.load()


class _MessagePickler(pickle.Pickler):
    tensors: list[Tensor]

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.numel():
            self.tensors.append(value.detach().to_dense().cpu().resolve_neg().contiguous())
        return tuple(value.shape), value.dtype


class _MessageUnpickler(pickle.Unpickler):
    take: Callable[..., Tensor]

    def persistent_load(self, facts: Any) -> Tensor:
        return self.take(*facts)


def _state(owner: Any) -> str:
    for thread in _program_threads()[:1]:
        thread.join(POLL_SECONDS)
    is_stuck = threading.main_thread().is_alive() and owner.is_stuck()
    return "stuck" if is_stuck else "running" if _program_threads() else "ended"


def _program_threads() -> list[threading.Thread]:
    """Those that Python waits for before it exits."""
    return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t.name != __name__]
