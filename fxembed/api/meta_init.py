"""Giving values to a model that was built on the `meta` device, without ever holding a whole large table.

A table is filled in chunks of rows. Each has a seed of its own, so the values do not depend on the plan.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compiler.torchrec import init_functions, is_collection
from ..tables.init import Init, seeded
from ..tables.memory import in_reach
from ..tables.modules import TableModule, table_modules
from ..tables.placement import Block
from ..tables.store import Store
from ..torch_internals import own_weight, reset_method, storage_of
from ..torch_internals.writes import Writes
from .contents import swap_data

_CHUNK = 1 << 18  # values. Changing it changes what a seed gives


class MetaInitializer:
    def __init__(self, model: nn.Module, init: Init | None, seed: int, device: torch.device) -> None:
        self._model, self._init, self._seed, self._device = model, init, seed, device
        self._defaults = dict(init_functions(model))

    def table(self, path: str, module: TableModule, store: Store) -> Tensor:
        """The values of this rank's block of a table."""
        (count, width), (rows, columns) = module.weight.shape, store.block
        result = store.memory.full((len(rows), len(columns)), None, module.weight.dtype, self._device)
        height = max(_CHUNK // max(width, 1), 1)
        for start in range(rows.start - rows.start % height, rows.stop, height):
            chunk = torch.zeros(min(height, count - start), width, device="cpu")
            with seeded(f"{path} {start}", self._seed):
                if self._init:
                    self._init(path, chunk)
                else:
                    self._defaults.get(module, nn.init.normal_)(chunk)
            if module.padding_idx is not None and 0 <= module.padding_idx - start < height:
                chunk[module.padding_idx - start] = 0
            first, end = max(start, rows.start), min(start + height, rows.stop)
            part = Block(range(first - start, end - start), columns)
            in_reach(result)[first - rows.start : end - rows.start] = part.of(chunk)
        return result

    def fill_dense(self) -> None:
        """All but the tables, by each module's `reset_parameters`. If that fails, all stay on `meta`."""
        tables = {id(own_weight(module)) for _, module in table_modules(self._model)}
        named = dict([*self._model.named_parameters(), *self._model.named_buffers()])
        blank = {name: t for name, t in named.items() if t.is_meta and id(t) not in tables}
        # What is real already must survive a `reset_parameters` that also covers it.
        real = [(t, t.detach()) for t in named.values() if not t.is_meta]
        for tensor, value in real:
            tensor.data = torch.empty_like(value)
        for tensor in blank.values():
            swap_data(tensor, torch.full(tensor.shape, _unset(tensor), dtype=tensor.dtype, device="cpu"))
        try:
            self._reset(blank)
        except BaseException:
            for tensor in blank.values():
                swap_data(tensor, torch.empty_like(tensor, device="meta"))
            raise
        finally:
            for tensor, value in real:
                tensor.data = value
        for tensor in blank.values():
            swap_data(tensor, tensor.detach().to(self._device))

    def _reset(self, blank: dict[str, Tensor]) -> None:
        tables = {path: module for path, module in table_modules(self._model) if module.weight.is_meta}
        weights = {path: module.weight for path, module in tables.items()}
        before = {id(t): t.detach() for t in (*weights.values(), *blank.values())}
        writes = Writes()

        def was_set(tensor: Tensor) -> bool:
            return storage_of(tensor) in writes.storages or storage_of(tensor) != storage_of(
                before[id(tensor)]
            )

        def is_unset(tensor: Tensor) -> bool:
            if tensor.is_floating_point() or tensor.is_complex():
                return bool(tensor.isnan().any())
            return bool(tensor.numel() and (tensor == _unset(tensor)).all()) and not was_set(tensor)

        for path, module in reversed(list(self._model.named_modules())):  # as in `__init__`, the parts first
            reset = reset_method(module)
            if not reset or _is_torchs(reset) or is_collection(module):
                continue
            if not path or any(name.startswith(f"{path}.") for name in (*blank, *tables)):
                with seeded(path, self._seed), writes, _SkippedOnMeta(writes):
                    reset()
        lost = [
            p for p, table in tables.items() if was_set(weights[p]) or not _is_torchs(reset_method(table))
        ]
        if lost and not self._init:
            warnings.warn(
                f"fxembed: a `reset_parameters` sets table {lost[0]!r}, but tables on meta are filled chunk "
                "by chunk. Give `transform` the same rule as `init=`.",
                stacklevel=5,
            )
        for name, tensor in blank.items():
            if self._init and is_unset(tensor):
                with seeded(name, self._seed), writes:
                    self._init(name, tensor)
            if is_unset(tensor):
                raise ValueError(
                    f"{name!r} is on the meta device, and no `reset_parameters` sets it. Build it on a real "
                    "device, or fill it in the `init=` function given to `transform`."
                )


def _unset(tensor: Tensor) -> float:
    if tensor.dtype == torch.bool:
        return True
    return math.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max


def _is_torchs(reset: Any) -> bool:
    """Whether it is the `reset_parameters` of torch's own tables."""
    return getattr(reset, "__func__", None) in (
        nn.Embedding.reset_parameters,
        nn.EmbeddingBag.reset_parameters,
    )


class _SkippedOnMeta(TorchFunctionMode):
    """`trunc_normal_` asks whether a tensor is on `meta`, and then writes nothing. That counts as a write."""

    def __init__(self, writes: Writes) -> None:
        self._writes = writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if result is True and func == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            self._writes.storages.add(storage_of(args[0]))
        return result
