"""Small messages among ranks that are all on one Linux host, over Unix sockets.

gloo passes each message through two threads on either side, after a handshake, which takes far longer than
copying a small one. Here the training thread writes it into the kernel's buffer, and the receiver's reads it.
"""

from __future__ import annotations

import secrets
import select
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

_LARGEST = 1 << 18  # bytes in a message. gloo moves larger ones while the ranks compute
_IN_FLIGHT = 4  # messages that the kernel must have room for, so that a step's sends never wait
_HEAD, _GREETING = struct.Struct("qq"), struct.Struct("16sq")  # a tag and a size; a secret and a rank


def connect(rank: int, gather: Callable[[Any], list[Any]], timeout: float) -> Sockets | None:
    """A collective call. None, on every rank, unless each can reach all others."""
    with ExitStack() as cleanup:
        address, secret, peers = f"\0fxembed-{secrets.token_hex(16)}", secrets.token_bytes(16), {}
        listener = None
        with suppress(OSError):
            if sys.platform == "linux":  # such an address is seen only within a network namespace
                listener = cleanup.enter_context(socket.create_server(address, family=socket.AF_UNIX))
                listener.settimeout(timeout)
        ranks = gather(listener and (address, secret))
        with suppress(OSError):
            for other, (its_address, its_secret) in enumerate(ranks[:rank] if all(ranks) else ()):
                (peer := cleanup.enter_context(socket.socket(socket.AF_UNIX))).settimeout(timeout)
                peer.connect(its_address)
                peer.sendall(_GREETING.pack(its_secret, rank))
                peers[other] = peer
        if not all(gather(listener is not None and len(peers) == rank)) or listener is None:
            return None
        while len(peers) < len(ranks) - 1:  # all greetings have been sent, so any other caller is a stranger
            (peer := cleanup.enter_context(listener.accept()[0])).setblocking(False)
            with suppress(OSError, struct.error):
                given, other = _GREETING.unpack(peer.recv(_GREETING.size))
                if secrets.compare_digest(given, secret):
                    peers[other] = peer
        sockets = Sockets({other: peer.dup() for other, peer in peers.items()}, timeout)
    sockets.largest = min(gather(sockets.largest))
    return sockets


class Sockets:
    """A rank's messages of one tag arrive in order. Failures are `RuntimeError`s, as gloo's are."""

    def __init__(self, peers: dict[int, socket.socket], timeout: float) -> None:
        self._peers, self._timeout, self._poll = peers, timeout, select.poll()
        self._ranks = {peer.fileno(): rank for rank, peer in peers.items()}  # of those that are still there
        self._unread = {rank: bytearray() for rank in peers}  # the start of its next message
        self._arrived: dict[tuple[int, int], deque[bytearray]] = {}  # by rank and tag
        self._buffer, self.largest = memoryview(bytearray(2 * _LARGEST)), _LARGEST
        for peer in peers.values():
            peer.setblocking(False)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _IN_FLIGHT * _LARGEST)
            self.largest = min(
                self.largest, peer.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // _IN_FLIGHT
            )
            self._poll.register(peer, select.POLLIN)

    def send(self, rank: int, tag: int, message: Any) -> None:
        peer, left = self._peers[rank], memoryview(_HEAD.pack(tag, len(message)) + message)
        while left:
            try:
                left = left[peer.send(left, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:  # that rank may be just as stuck, so take in what it has sent
                self._wait(rank, select.POLLOUT)
            except OSError as error:
                raise RuntimeError(f"Rank {rank} has closed its connection") from error

    def receive(self, rank: int, tag: int) -> bytearray:
        while (messages := self._arrived.get((rank, tag))) is None:
            self._wait(rank, 0)
        if len(messages) == 1:
            del self._arrived[rank, tag]
        return messages.popleft()

    def close(self) -> None:
        self._ranks.clear()
        for peer in self._peers.values():
            peer.close()

    def _wait(self, rank: int, events: int) -> None:
        """Until there is anything to read, which is then read; or until these events for that rank."""
        if (number := self._peers[rank].fileno()) not in self._ranks:
            raise RuntimeError(f"Rank {rank} has closed its connection")
        self._poll.modify(number, select.POLLIN | events)
        ready = self._poll.poll(min(self._timeout * 1e3, 2**31 - 1))
        self._poll.modify(number, select.POLLIN)
        if not ready:
            raise RuntimeError(f"Timed out after {self._timeout:g} s, waiting for rank {rank}")
        for number, happened in ready:
            if happened != select.POLLOUT:
                self._read(number)

    def _read(self, number: int) -> None:
        rank, size = self._ranks[number], 0
        with suppress(ConnectionError):
            size = self._peers[rank].recv_into(self._buffer)
        if not size:
            del self._ranks[number]
            self._poll.unregister(number)
        unread = self._unread[rank]
        unread += self._buffer[:size]
        while len(unread) >= _HEAD.size:
            tag, length = _HEAD.unpack_from(unread)
            if len(unread) < (end := _HEAD.size + length):
                break
            self._arrived.setdefault((rank, tag), deque()).append(unread[_HEAD.size : end])
            del unread[:end]
