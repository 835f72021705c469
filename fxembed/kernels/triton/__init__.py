"""The GPU back end: Triton kernels that read the user's tables where they lie. See docs/kernels.md."""

from __future__ import annotations

import torch

from ..interface import TABLE_DTYPES
from ..reference import Reference
from .catching_up import catch_up
from .faults import check
from .lookups import gather, lookup, weight_gradients
from .packing import pack
from .primitives import INTERPRETED
from .sweep import sweep
from .updates import update


class Triton(Reference):
    name, sweeps = "triton", True

    pack = staticmethod(pack)
    check = staticmethod(check)
    lookup = staticmethod(lookup)
    gather = staticmethod(gather)
    weight_gradients = staticmethod(weight_gradients)
    update = staticmethod(update)
    sweep = staticmethod(sweep)
    catch_up = staticmethod(catch_up)

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if dtype not in TABLE_DTYPES:
            return f"needs tables in float32, bfloat16 or float16, not {dtype}"
        if INTERPRETED and device.type != "cpu":
            return f"runs only on the CPU while TRITON_INTERPRET is set, but the tables are on {device}"
        if not INTERPRETED and device.type != "cuda":
            return (
                f"needs a CUDA device, but the tables are on {device} (to debug on the CPU, "
                "start Python with TRITON_INTERPRET=1)"
            )
        return None


BACKEND = Triton()
