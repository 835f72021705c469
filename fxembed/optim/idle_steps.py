"""What an optimizer's steps would have done to a row with no gradient, from each step on until now.

Under momentum, weight decay and RMSprop that is a linear map. Under Adam, with `r = sqrt(v)` at the start,

    w = a * (w - m * sum(c / (r + e)))

over the steps, where `c >= 0` and `e > 0` depend on the settings alone. With a centre `e0`, and
`y = (r - e0) / (r + e0)` and `z = (e - e0) / (e + e0)`, which both lie within ±1,

    1 / (r + e) = (1 - (1 - y) * (z + z**2 * y + z**3 * y**2 + ...)) / (r + e0)

So the sums `T[k] = sum(c * z**k)` serve every row, and each step adds to them. `z` is small wherever `c` is
not, so a few are enough, and the first that is left out bounds the error.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Rule, Settings
from ..kernels.lagging import CENTRE, FACTORS, MOST_TERMS, ROW, SERIES, TERMS, MissedSteps
from ..utils import devices

MOST_STEPS = 8192  # then all rows catch up, and the history starts afresh
ADAMS = Rule.ADAM, Rule.AMSGRAD
_NEGLIGIBLE = 1e-10  # what is left of a moment, over its root, when it has stopped moving its row
_LEAST_LEFT = 1e-12  # of a weight, while it is still moving
# Of `T[0]`: where a series ends, and the most that it may then lack. The error is under a third of that.
_ENOUGH, _TOLERATED = 1e-7, 5e-6


class IdleSteps:
    """For the tables whose steps have had the same settings."""

    def __init__(self, rule: Rule, device: torch.device) -> None:
        self.rule, self.device, self.now = rule, device, 0
        self.members: weakref.WeakSet[Any] = weakref.WeakSet()
        self._factors = np.zeros((FACTORS, 0))
        self._series = np.zeros((0, ROW))
        self._open = 0  # the first step whose series still grows
        self._sums = np.zeros((MOST_TERMS + 1, 0))  # `T` for the steps from that on
        self._on_device: Tensor | None = None
        self._grow()
        self._publish(0)

    def fork(self) -> IdleSteps:
        """With no members."""
        other = copy.copy(self)
        other.members, other._factors, other._series = (
            weakref.WeakSet(),
            self._factors.copy(),
            self._series.copy(),
        )
        other._on_device = None
        other._publish(0)
        return other

    def prepare(self, s: Settings) -> np.ndarray | None:
        """What `advance` needs for this step. None if it cannot be added."""
        if (now := self.now) == MOST_STEPS:
            return None
        if now == self._factors.shape[1]:
            self._grow()
            self._publish(0)
        self._factors[:, now] = 1, 0, 0, 1, 1
        if self.rule not in ADAMS:
            return self._sums
        a, _, _, d, f = self._factors[:, self._open : now + 1]
        if a[0] < _LEAST_LEFT:  # a decay that outruns the moment's would take the sums out of float32's range
            return None
        decay = 1 - s.rate2 if self.rule is Rule.ADAM else 1.0  # AMSGrad's maximum stays as it is
        root = np.sqrt(f * decay) if self.rule is Rule.ADAM else 1.0
        # The centre is `e` in the midst of the row's movement, for which bias correction is carried forward.
        ahead = 1 / max(s.rate1, s.rate2)
        growth = (1 - (1 - s.rate2) ** (s.step + ahead)) / (1 - (1 - s.rate2) ** s.step) / decay**ahead
        self._series[now, CENTRE] = s.eps * max(growth, decay ** (-4 * ahead)) ** 0.5
        e, centre = s.eps / root, self._series[self._open : now + 1, CENTRE]
        sums = np.empty((MOST_TERMS + 1, len(a)))
        sums[0], power = s.lr * (1 - s.rate1) / s.shrink * d / (a * root), (e - centre) / (e + centre)
        for done in (1 << k for k in range(MOST_TERMS.bit_length())):  # each round doubles the powers of z
            np.multiply(sums[: min(done, len(sums) - done)], power, out=sums[done : 2 * done])
            power = power * power
        sums[:, :-1] += self._sums
        return sums if (sums[-1] <= _TOLERATED * sums[0]).all() else None

    def advance(self, s: Settings, sums: np.ndarray) -> None:
        self.now = now = self.now + 1
        factors, changed = self._factors[:, :now], self._open
        if self.rule in ADAMS:
            factors[0] *= s.shrink
            factors[3] *= 1 - s.rate1
            factors[4] *= 1 - s.rate2
            series = self._series[changed:now]
            series[:, SERIES:] = sums[:-1].T
            series[:, TERMS] = 2 + 2 * (sums[2:-1:2] > _ENOUGH * sums[0]).sum(0)
            a, _, _, d, f = factors[:, changed:]
            is_open = d > _NEGLIGIBLE * a * (np.sqrt(f) if self.rule is Rule.ADAM else 1)
            self._open += int(is_open.argmax()) if is_open.any() else len(is_open)
            self._sums = sums[:, self._open - changed :]
        else:
            factors[:4] = np.kron(_matrix(self.rule, s), np.eye(2)) @ factors[:4]
            factors[4] *= 1 - s.rate2
        if not now % 16:  # subnormal numbers are slow
            closed = factors[:, : self._open] if self.rule in ADAMS else factors
            closed[np.abs(closed) < 1e-60] = 0
        self._publish(changed)

    def _grow(self) -> None:
        more = max(self.now, 64)
        self._factors = np.pad(self._factors, ((0, 0), (0, more)))
        self._series = np.pad(self._series, ((0, more * (self.rule in ADAMS)), (0, 0)))
        self._on_device = None

    def _publish(self, changed: int) -> None:
        """`changed`: the first series that has."""
        now = self.now
        if self._on_device is None:
            changed, shape = 0, self._series.shape
            self._host = torch.from_numpy(self._factors), torch.from_numpy(self._series)
            is_here = self.device.type == "cpu"
            self._on_device = (
                self._host[1] if is_here else torch.empty(shape, dtype=torch.float64, device=self.device)
            )
        factors, series = self._host
        if self.device.type != "cpu":
            factors = devices.send(factors[:, :now], self.device)
            self._on_device[changed:now] = devices.send(series[changed:now], self.device)
        self.missed = MissedSteps(now, factors, self._on_device)


def _matrix(rule: Rule, s: Settings) -> list[list[float]]:
    """From a weight and its momentum to those after the step."""
    moment = np.array([s.rate1 * s.l2, s.momentum])
    gradient = np.array([s.l2, 0])
    step = (
        gradient if rule is Rule.SGD else gradient + s.momentum * moment if rule is Rule.NESTEROV else moment
    )
    return [[s.shrink - s.lr * step[0], -s.lr * step[1]], moment.tolist()]
