"""Running an example batch, to count each table's ids and to see who reads its weight directly."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_internals
from ..compiler.dry_run import captured_afresh, preserve_state
from ..tables.discovery import TableSpec
from ..tables.modules import TableModule
from ..torch_internals import is_plain, tree_leaves, tree_map_only
from .reads import Reads

_LARGEST_STAND_IN = 2**24  # values; a larger tensor without data stays on `meta`
_ATTRIBUTES = (
    "shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_sparse is_nested itemsize"
)
_METHODS = (
    "size dim ndimension numel nelement __len__ element_size is_floating_point is_contiguous get_device"
)
_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.numel,
    torch.is_floating_point,
}
# These take only the dtype and the device of the argument at this position.
_TEMPLATES = {
    **{getattr(Tensor, f"new_{name}"): 0 for name in ("zeros", "ones", "empty", "full", "tensor")},
    Tensor.to: 1,
    Tensor.type_as: 1,
}


def traffic(pooled: bool, ids: int, bags: int = 0, weighted: bool = False) -> Counter[str]:
    """One lookup's counts, by the names in `Demand`. Unless it is pooled, the ids are distinct."""
    if pooled:
        return Counter(lookups=1, ids=ids, bags=bags, offsets=bags + 1, weighted_ids=ids * weighted)
    return Counter(lookups=1, ids=ids, unpooled_ids=ids)


def expected_distinct(draws: int, rows: int) -> int:
    return round(-rows * np.expm1(draws * np.log1p(-1 / rows))) if rows > 1 else min(draws, rows)


def measure(
    model: nn.Module, tables: Mapping[str, TableSpec], example: tuple[Any, ...]
) -> tuple[dict[str, Counter[str]], set[str]]:
    """The traffic of each table that is looked up or scored, and the names of those read otherwise."""
    if not isinstance(example, tuple):
        raise TypeError(
            f"example= takes the tuple of the model's arguments, but got {type(example).__name__}. "
            "For one argument, write example=(batch,)."
        )
    watcher = _Watcher(model, tables, [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)])
    with preserve_state(model, example, {}), captured_afresh(model, None), _eagerly(), torch.no_grad():
        for name, table in tables.items():
            for module in () if table.refusal else table.modules.values():
                vars(module)["forward"] = functools.partial(watcher.look_up, name, module)
        try:
            with watcher:
                outputs = model(*example)
        except Exception as error:
            error.add_note("This was raised while fxembed.plan ran the model on example=.")
            raise
    watcher.reads.note(outputs)
    return watcher.traffic, watcher.reads.direct


class _Watcher(TorchFunctionMode):
    """Notes who reads a table, and gives operators zeros in place of tables and `meta` tensors."""

    def __init__(self, model: nn.Module, tables: Mapping[str, TableSpec], inputs: list[Tensor]) -> None:
        super().__init__()
        self.traffic: dict[str, Counter[str]] = {}
        self._names = {id(table.weight): name for name, table in tables.items()}
        self._dynamic = {name for name, table in tables.items() if table.takes_any_id}
        self.reads = Reads({name: table.weight for name, table in tables.items()}, self.traffic)
        owned = (*inputs, *model.parameters(), *model.buffers())
        self._device = next((t.device for t in owned if not t.is_meta), torch.device("cpu"))
        self._has_ids = not any(t.is_meta for t in inputs)
        self._paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused or func in _QUERIES:
            result = func(*args, **kwargs)
            is_meta = isinstance(result, torch.device) and result.type == "meta"
            return self._device if is_meta else result
        at = _TEMPLATES.get(func, len(args))
        if at < len(args) and id(args[at]) in self._names:
            args = (*args[:at], torch.empty(0, dtype=args[at].dtype, device=self._device), *args[at + 1 :])
        given, named = tree_map_only(Tensor, self._stand_in, (args, kwargs))
        if self.reads.is_a_product(func, args):  # its logits may not fit
            given = given[0].to("meta"), *given[1:]
        result = self._run(func, given, named)
        self.reads.follow(func, args, kwargs, result)
        return result

    def _run(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, self._stand_in, func(*args, **kwargs))

    def look_up(
        self,
        name: str,
        module: TableModule,
        /,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        self._paused = True
        try:
            weight, pooled = module.weight, isinstance(module, nn.EmbeddingBag)
            ids = input.values() if input.is_nested else input
            count = ids.numel()
            if pooled:
                last = getattr(module, "include_last_offset", False)
                bags = len(offsets) - last if offsets is not None and input.dim() == 1 else input.size(0)
                counts = traffic(True, count, bags, per_sample_weights is not None)
            else:
                known = self._has_ids and not ids.is_meta
                counts = traffic(False, len(ids.unique()) if known else expected_distinct(count, len(weight)))
            self.traffic.setdefault(name, Counter()).update(counts)

            arguments = (input, offsets, per_sample_weights) if pooled else (input,)
            has_rows = is_plain(weight) and not (weight.is_meta or name in self._dynamic)
            if has_rows and self._has_ids and weight.device == ids.device:
                forward: Callable[..., Tensor] = type(module).forward
                return forward(module, *tree_map_only(Tensor, self._stand_in, arguments))
            row = torch.zeros(1, weight.shape[1], dtype=weight.dtype, device=self._device)
            if pooled:
                return row.repeat(bags, 1)
            return nn.functional.embedding(torch.zeros_like(input, device=self._device), row)
        finally:
            self._paused = False

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta or id(tensor) in self._names:
            device = self._device if tensor.numel() <= _LARGEST_STAND_IN else "meta"
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        return tensor


def _eagerly() -> AbstractContextManager[Any]:
    """If Dynamo is not imported, then nothing is compiled, and the import would be slow."""
    return torch.compiler.set_stance("force_eager") if torch_internals.dynamo_is_imported() else nullcontext()
