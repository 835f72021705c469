"""Turning what `pack` finds on the device into an exception, without making the host wait for it."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from typing import Any, NoReturn

import torch

from ...torch_internals import assert_on_device
from ...utils import devices
from ..interface import Bags
from ..validation import lane, validate

MAX_PENDING = 16  # how many calls the host may be ahead of the checks; each keeps its ids alive


class Monitor:
    """One device's fault flags, and the calls whose checks may still be running.

    A kernel that finds a fault sets both flags, and they stay set until it is raised. The one on the device
    stops updates. The other is in pinned memory, so the host reads it with no copy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._runtime = device, devices.runtime_of(device)
        devices.refuse_capture(device, "the model must have run before, as in the usual warm-up steps")
        with torch.inference_mode(False):
            self.flag = torch.zeros(1, dtype=torch.int32, device="cpu")
            self.host_flag = devices.pinned(1, torch.int32).zero_() if self._runtime else self.flag.clone()
            self.flag = self.flag.to(device)  # a blocking copy, so that any stream may use it
        self.updated = False  # since the last `pack`
        self._seen = self.host_flag.numpy()
        self._pending: deque[tuple[Any, Bags]] = deque()
        self.lock = threading.RLock()

    def before_pack(self) -> None:
        """Raise what has been found so far, which after an update includes all of the steps before."""
        updated, self.updated = self.updated, False
        self.settle(keep=0 if updated else MAX_PENDING - 1)

    def after_pack(self, bags: Bags) -> None:
        if devices.is_capturing(self.device):  # no Python runs in a replay, so it fails as torch's would
            names = ", ".join(map(repr, bags.layout.names))
            assert_on_device(self.flag == 0, f"A bad id or offset, in table {names}"[:250])
        elif (event := self._record_event()) is not None:
            self._pending.append((event, bags))
        elif self._seen[0]:
            self._raise([bags])

    def settle(self, keep: int = 0) -> None:
        """Wait until at most `keep` checks are running, and raise what the finished ones found."""
        if not self._pending or devices.is_capturing(self.device):
            return
        with self.lock:
            finished = 0
            if (late := len(self._pending) - keep) > 0:  # the last first, since it mostly implies the others
                self._pending[late - 1][0].synchronize()
            for event, _ in self._pending:
                if not event.query():
                    if finished >= late:
                        break
                    event.synchronize()
                finished += 1
            if self._seen[0]:
                for event, _ in self._pending:
                    event.synchronize()
                self._raise([bags for _, bags in self._pending])
            for _ in range(finished):
                self._pending.popleft()

    def _record_event(self) -> Any:
        return devices.record_event(self.device)

    def _raise(self, suspects: list[Bags]) -> NoReturn:
        if self._runtime and lane.get() is None:
            self._runtime.synchronize(
                self.device
            )  # updates queued on any stream must still find the flag set
        self._pending.clear()
        self.flag.copy_(self.host_flag.zero_())
        for bags in suspects:
            validate(bags)
        raise IndexError(
            f"A lookup on {self.device} had a bad id or offset, which has since been overwritten."
        )


_monitors: dict[tuple[torch.device, str | None], Monitor] = {}


def monitor(device: torch.device) -> Monitor:
    """The monitor of a tensor's device."""
    return _monitors.get(key := (device, lane.get())) or _monitors.setdefault(key, Monitor(device))


@atexit.register  # or a fault in a program's last step would go unreported
def check() -> None:
    """Wait for all checks, and raise what they found."""
    for (_, its_lane), each in list(_monitors.items()):
        if its_lane == lane.get():
            each.settle()
