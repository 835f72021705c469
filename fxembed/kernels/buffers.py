"""Large CPU buffers that come back for reuse when their tensor dies.

The C allocator returns such blocks to the system, and the page faults on touching fresh ones can cost
more than the lookup that fills them.
"""

from __future__ import annotations

import math
import weakref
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
    if device.type != "cpu" or (size := math.prod(shape) * dtype.itemsize) < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    step = 1 << (size.bit_length() - 3)  # four sizes to each doubling, so that varying batches find a fit
    rounded = -(-size // step) * step
    try:
        block = _free[rounded].pop()
    except IndexError:
        block = np.empty(rounded + 64, np.uint8)
    lease = block[-block.ctypes.data % 64 :][:size]
    weakref.finalize(lease, _give_back, rounded, block).atexit = False
    return torch.from_numpy(lease).view(dtype).view(shape).data  # to autograd, `.data` is no view


def _give_back(size: int, block: np.ndarray) -> None:
    if size + sum(kind * len(blocks) for kind, blocks in list(_free.items())) > _MOST_KEPT:
        _free.clear()
    if size <= _MOST_KEPT:
        _free[size].append(block)
