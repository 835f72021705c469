"""`CachedRows`: a GPU's tensor whose values are on the host.

Kernels use its cache, and operators the host's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import kernels, torch_internals
from ...kernels.interface import NO_PADDING, Backend, Bags, Rule, Settings, Target, sum_of_bags
from ...optim import lagging
from ...optim.apply import Update
from ...tables.memory import HostRows
from ...torch_internals import operators, traps, tree_leaves, tree_map_only
from ...torch_internals.wrappers import wrapper
from ...utils.devices import in_order, refuse_capture, send
from .cache import RowCache, Values

aten = torch.ops.aten
_READS, _WRITES = (
    (aten.index.Tensor, aten.index_select.default),
    (aten.index_put_.default, aten.index_copy_.default),
)


class CachedRows(HostRows):
    shared: Values
    view_of_host: Tensor | None  # if it is not all of them

    def __new__(cls, shared: Values, device: torch.device, view: Tensor | None = None) -> CachedRows:
        like = shared.host if view is None else view
        with torch.inference_mode(False):
            self = wrapper(cls, like.shape, like.dtype, device, like.stride())
        self.shared, self.view_of_host = shared, view
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CachedRows({list(self.shape)}, for {self.device})"

    def values_for(self, use: str) -> Tensor:
        return self._host(False).to(self.device)

    def on_host(self) -> Tensor:
        return self._host(True)

    def cache(self) -> RowCache:
        """Of a weight."""
        self.shared.cache = self.shared.cache or RowCache(self.shared, self.device)
        self.shared.cache.join(self.shared)
        return self.shared.cache

    def prefetch(self, rows: np.ndarray) -> None:
        with _turn(self.device):
            self.cache().fetch(np.unique(rows))

    def _host(self, writes: bool) -> Tensor:
        with _turn(self.device):
            if writes and self.shared.cache is not None:
                self.shared.cache.clear()
            self.shared.write_back()
        return traps.materialize(self.shared.host) if self.view_of_host is None else self.view_of_host

    @staticmethod
    def read(kernel: Callable[..., Any], backend: Backend, bags: Bags, tables: Sequence[Any]) -> Any:
        features, tables = list(bags.layout.features), list(tables)
        cached = [at for at, f in enumerate(features) if isinstance(tables[f.table], CachedRows)]
        with _turn(bags.layout.device):
            shares = [(tables[features[at].table], bags.of(at)[0], features[at].padding) for at in cached]
            bags = replace(bags, ids=bags.ids.clone())
            for at, (table, *_), (slots, padding) in zip(cached, shares, _to_slots(backend, shares, False)):
                bags.of(at)[0].copy_(slots)
                tables[features[at].table] = rows = table.shared.cached
                features[at] = features[at]._replace(rows=len(rows), padding=padding)
            bags.layout = replace(bags.layout, features=tuple(features), cache={})
            return kernel(bags, lagging.up_to_date(bags, tables))

    @staticmethod
    def update(rule: Rule, updates: Sequence[Update], all_rows: bool) -> None:
        """Where all rows move, the cache takes the step, and the host's rows take one with no gradient."""
        with _turn(updates[0][0].device):
            shares = [
                (target.weight, gradients.bags.of(at)[0], gradients.bags.layout.features[at].padding)
                for _, target in updates
                for gradients, at in target.pieces
            ]
            found = iter(_to_slots(updates[0][0].backend, shares, True))
            for lazy, target in updates:
                tensors: Any = target.weight, *target.state
                if target.dense is None:
                    cache = tensors[0].cache()
                    weight, *state = (cache.join(tensor.shared) for tensor in tensors)
                    pieces = []
                    for (gradients, at), (slots, padding) in zip(target.pieces, found):
                        slots = slots.masked_fill(slots == padding, NO_PADDING)
                        pieces.append(
                            sum_of_bags(len(weight), slots, *gradients.bags.of(at)[1:], gradients.of(at))
                        )
                    here = target._replace(weight=weight, pieces=pieces, state=tuple(state))
                    (lazy.backend.sweep if all_rows else lazy.backend.update)(rule, [here])
                    if not all_rows:
                        continue
                    cache.note_change(None)
                dense = None if target.dense is None else target.dense.cpu()
                weight, *state = (t.shared.host if dense is None else t.on_host() for t in tensors)
                there = Target(weight, (), Settings(*map(float, target.settings)), tuple(state), dense=dense)
                lagging.sweep(kernels.load("cpu"), rule, [there], [lazy.status])

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, packet = kwargs or {}, func.overloadpacket
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if packet in (aten.detach, aten.alias):
            return cls(first.shared, first.device, first.view_of_host)
        if packet.__name__.startswith("new_"):
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func in (*_READS, *_WRITES) and first is args[0] and (rows := first._rows_in(args)) is not None:
            return first._on_rows(func, rows, args, kwargs)
        if func is aten.copy_.default and not isinstance(args[0], cls):
            return args[0].copy_(first._host(False))
        return _on_host(func, first, args, kwargs)

    def _rows_in(self, args: Any) -> Tensor | None:
        """If the operator takes just some whole rows. One that is out of range is left for it to refuse."""
        index = args[1][0] if isinstance(args[1], list | tuple) else args[2] if args[1] == 0 else None
        if self.view_of_host is not None or index is None or index.dtype is torch.bool or not len(self):
            return None
        return index.cpu().long().flatten() % len(self)

    def _on_rows(self, func: Any, rows: Tensor, args: Any, kwargs: Any) -> Tensor:
        rest = tree_map_only(Tensor, Tensor.cpu, args[1:])
        with _turn(self.device):
            if (cache := self.shared.cache) is not None and func in _WRITES:
                cache.drop(rows.numpy())
            elif cache is not None:
                cache.write_back(cache.slots_of(rows.numpy()))
            result = func(lagging.at_rows(self.shared.host, rows), *rest, **kwargs)
        return self if func in _WRITES else result.to(self.device)


def _on_host(func: Any, first: CachedRows, args: Any, kwargs: Any) -> Any:
    """A view stays on the host, and so does a result that is as large as its operand."""
    written, device = torch_internals.written_by(func, args, kwargs), first.device
    copies: dict[int, Tensor] = {}

    def lower(tensor: Tensor) -> Tensor:
        is_written = any(tensor is each for each in written)
        copies[id(tensor)] = tensor._host(is_written) if isinstance(tensor, CachedRows) else tensor.cpu()
        return copies[id(tensor)]

    def lift(result: Tensor) -> Tensor:
        if (given := next((each for each in written if copies.get(id(each)) is result), None)) is not None:
            return given
        if func.is_view:
            return CachedRows(first.shared, device, result)
        wanted = kwargs.get("device") or device
        is_like = result.shape == first.shape and first.view_of_host is None and result.is_contiguous()
        return CachedRows(Values(result), device) if is_like and wanted == device else result.to(wanted)

    given, named = tree_map_only(Tensor, lower, (args, kwargs))
    if "device" in named:
        named["device"] = torch.device("cpu")
    if func.overloadpacket is operators.convert:
        named.pop("non_blocking", None)
    results = func(*given, **named)
    for tensor in written:
        if isinstance(tensor, Tensor) and not isinstance(tensor, CachedRows) and not tensor.is_cpu:
            tensor.copy_(copies[id(tensor)])
    return tree_map_only(Tensor, lift, results)


def _to_slots(
    backend: Backend, shares: Sequence[tuple[Any, Tensor, int]], changes: bool
) -> list[tuple[Tensor, int]]:
    """Fetch each table's rows.

    Given a table, some ids and their padding, it returns the last two as slots.
    """
    if not shares:
        return []
    sizes, device = [len(ids) for _, ids, _ in shares], shares[0][1].device
    rows = np.split(torch.cat([ids for _, ids, _ in shares]).cpu().numpy(), np.cumsum(sizes)[:-1])
    backend.check()
    by_table: dict[Values, tuple[CachedRows, list[np.ndarray]]] = {}
    for (table, *_), its in zip(shares, rows):
        by_table.setdefault(table.shared, (table, []))[1].append(its[its >= 0])
    for table, parts in by_table.values():
        lacking = table.cache().fetch(distinct := np.unique(np.concatenate(parts)))
        if changes:
            table.cache().note_change(distinct)
        else:
            table.shared.hits += np.array([len(distinct) - lacking, len(distinct)])
    slot_of = [table.shared.cache.slot_of_row for table, *_ in shares]
    slots = np.concatenate([np.where(its < 0, NO_PADDING, each[its]) for each, its in zip(slot_of, rows)])
    paddings = [
        padding if padding == NO_PADDING else int(each[padding])
        for each, (*_, padding) in zip(slot_of, shares)
    ]
    return list(zip(send(torch.from_numpy(slots).long(), device).split_with_sizes(sizes), paddings))


@contextmanager
def _turn(device: torch.device) -> Iterator[None]:
    refuse_capture(device, "a table is offloaded, and the host fills its cache")
    with traps.lock, in_order(device), torch.inference_mode(False), torch.no_grad():
        yield
