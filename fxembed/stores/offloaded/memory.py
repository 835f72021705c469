"""`Offloaded`: a table and its optimizer state in the host's memory or in files, whatever its device."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...tables.memory import Memory, in_reach
from .cache import Values
from .files import Folder, MappedFile, page_faults
from .tensor import CachedRows

aten = torch.ops.aten
_BLANKS = {aten.zeros_like, aten.ones_like, aten.empty_like, aten.full_like}


class Offloaded(Memory):
    """On a GPU, a cache stands before either."""

    def __init__(self, name: str, folder: Folder | None) -> None:
        self._name, self._folder, self.is_on_disk = name, folder, folder is not None
        self._files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self._hits = np.zeros(2)  # of how many
        self._faults = -1  # `page_faults` when a sample last found nothing lacking

    def full(
        self, shape: Sequence[int], value: float | None, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if self._folder is None or not math.prod(shape):
            host = super().full(shape, value, dtype, torch.device("cpu"))
        else:
            file, host = MappedFile.zeros(self._folder, self._name, shape, dtype)
            self._files.add(file)
            if value:
                host.fill_(value)
        return _for_device(host, device)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        local = args[0]
        if operator.overloadpacket is aten.clone:
            return self.copy_of(local)
        if operator.overloadpacket not in _BLANKS or kwargs.get("device") not in (None, local.device):
            return operator(*args, **kwargs)
        one = operator(torch.zeros((), dtype=local.dtype, device="cpu"), *args[1:], dtype=kwargs.get("dtype"))
        value = None if operator.overloadpacket is aten.empty_like else one.item()
        return self.full(local.shape, value, one.dtype, local.device)

    def convert(self, local: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        like = function(torch.empty(0, 0, dtype=local.dtype, device=local.device))
        if (like.dtype, like.device) == (local.dtype, local.device):
            return local
        if like.is_meta:
            return like.new_empty(local.shape)
        if like.dtype == local.dtype:
            return _for_device(in_reach(local).detach(), like.device)
        return self.full(local.shape, None, like.dtype, like.device).copy_(in_reach(local))

    def prefetch(self, local: Tensor, rows: Tensor, is_early: bool) -> None:
        if not rows.numel() or not (
            self._folder if local.is_cpu else is_early
        ):  # a lookup fills a cache itself
            return
        if local.is_cpu and self._faults == (faults := page_faults()):  # so all pages are still at hand
            self._hits += not is_early
            return
        wanted = rows.cpu().numpy()
        if files := [file for file in self._files if file.rows == len(local)]:
            share = sum(file.share_in_memory(wanted) for file in files) / len(files)
            self._hits += 0 if is_early else (share, 1)
            self._faults = faults if local.is_cpu and share == 1 else -1
            for file in files if share < 1 else ():
                file.ask_for(wanted)
        if isinstance(local, CachedRows):
            local.prefetch(wanted)

    def figures(self, local: Tensor) -> dict[str, Any]:
        hits, total = local.shared.hits if isinstance(local, CachedRows) else self._hits
        cached = local.shared.cached if isinstance(local, CachedRows) else None
        return {
            "to": "cpu" if self._folder is None else str(self._folder.path),
            "cached_rows": None if cached is None else len(cached),
            "hit_rate": float(hits / total) if total else None,
        }


def _for_device(host: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return host
    return CachedRows(Values(host), torch.empty(0, device=device).device)  # which has an index
