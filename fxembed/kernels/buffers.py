"""Large CPU buffers that come back for reuse when their tensor dies.

The C allocator returns such blocks to the system, and the page faults on touching fresh ones can cost
more than the lookup that fills them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 18  # bytes
_MOST_KEPT = 1 << 29

_free: dict[int, list[np.ndarray]] = defaultdict(list)  # by size


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`."""
    if (size := (count := math.prod(shape)) * dtype.itemsize) < _SMALLEST or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    step = 1 << (size.bit_length() - 3)  # four sizes to each doubling, so that varying batches find a fit
    rounded = -(-size // step) * step
    try:
        block = _free[rounded].pop()
    except IndexError:
        block = np.empty(rounded + 64, np.uint8)
        block = block[-block.ctypes.data % 64 :][:rounded]
    lease = block.view(_Lease)
    lease.block = block
    return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)  # to autograd, it is no view


class _Lease(np.ndarray):
    """A block, for as long as a tensor's storage holds it."""

    block: np.ndarray

    def __del__(self, free: dict[int, list[np.ndarray]] = _free, most: int = _MOST_KEPT) -> None:
        """The defaults outlive the module's globals when Python exits."""
        if self.size + sum(size * len(blocks) for size, blocks in list(free.items())) > most:
            free.clear()
        if self.size <= most:
            free[self.size].append(self.block)
