"""`DynamicStore`: a table that gives any int64 a row, and grows.

The host keeps the mapping. Each holder has a range of `SPAN` stored rows, and fills it from the start. Only
the first holder's fallback and padding rows are in use, though all keep their places.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import torch_internals
from ...kernels.id_map import Change, Refill
from ...kernels.interface import NO_PADDING, Bags
from ...optim.state import wrapped_state
from ...tables.gradient import add_rows_to_gradient
from ...tables.memory import in_reach
from ...tables.placement import Block, Placement
from ...tables.recipes import ReplacedByParts
from ...tables.weight import ShardedReadError, TableWeight, is_wrapped, local_of
from ...utils.devices import send
from ..refilling import RefillingStore, run_refills, shard_of
from ..restored import restored_module
from .fresh import FreshRows
from .id_rows import Given, IdRows
from .options import Dynamic, partitions_for
from .resolving import lock, resolve
from .saved import LoadedMap, SavedMap, load_map

SPAN = 2**32
_CHUNK = 1 << 16  # rows


class DynamicStore(RefillingStore):
    """`planned` is for a table of the module's shape. Its rows are then shared evenly among its ranks."""

    takes_any_id, kind, row_of_padding = True, "dynamic", 1
    remedy = (
        "Index its weight by id, rank with `fxembed.topk`, initialise it before `transform` or by `init=`, "
        "and keep it with `fxembed.save` or `fxembed.full_state_dict`"
    )

    def __init__(
        self, planned: Placement, rank: int, ids: int, options: Dynamic, padding: int | None, fresh: FreshRows
    ) -> None:
        kind, ranks, cuts, holders = planned.kind, planned.ranks, planned.cuts, 1
        if kind in ("row_wise", "table_wise"):
            holders = len(ranks := ranks[: partitions_for(options)])
            cuts = tuple(range(0, holders * SPAN + 1, SPAN))
        super().__init__(fresh.name, Placement(kind, (holders * SPAN, fresh.width), ranks, cuts), rank)
        holder = self.block.rows.start // SPAN if self.block.rows else None
        self.blank_rows = functools.partial(IdRows, options, padding, holder, holders)
        self.shape, self.padding = (ids, fresh.width), NO_PADDING if padding is None else padding
        self.rows, self.fresh, self.partitions = self.blank_rows(), fresh, partitions_for(options)
        self._first_ids: int | None = None  # how many a plain weight had, if it started from one
        self.seen = self.missed = 0
        self._reloaded: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # since their last step

    def is_training(self) -> bool:
        if len(modes := {module.training for module in self._modules}) > 1:
            raise RuntimeError(
                f"Table {self.name!r} is dynamic, so the modules that share it must all be in training mode, "
                "or all in evaluation mode."
            )
        return True in modes

    def after_backward(self) -> None:
        super().after_backward()
        if not self._optimizers:
            self.rows.deferred.clear()

    def before_step(self, weight: TableWeight, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            optimizer.register_load_state_dict_post_hook(self._reloaded.add)
        self._reloaded.discard(optimizer)
        self.rows.deferred.clear()
        super().before_step(weight, optimizer)

    resolve = staticmethod(resolve)

    def pin(self, bags: Bags, feature: int) -> None:
        if self.rows.counts is not None:  # or no row ever changes hands
            super().pin(bags, feature)

    def end_step(self, weight: TableWeight, patience: int) -> None:
        with lock:
            if (given := self.rows.reassign(patience)) is not None and len(given.rows):
                self._drop_gradients(weight, self._start_afresh(weight, given))

    def fit(self, weight: TableWeight, state: Tensor, start: float) -> Tensor | None:
        """A plain tensor is by id if it is as long as the table's first weight, and else by row."""
        local, places = in_reach(local_of(state)), slice(0, len(local_of(state)) * bool(self.block.rows))
        if not is_wrapped(state):
            if state.shape[1:] != weight.shape[1 : state.dim()]:
                return None
            local = Block(range(len(state)), self.block.columns).of(state.to_dense())
            if len(state) == self._first_ids:
                return self._from_ids(local, len(weight.local), start, weight.device)
            if self.placement.shape[0] > SPAN:
                weight.refuse("optimizer state that was saved whole does not say whose rows it has")
        self.reserve(weight, places.stop)
        fitted = self.memory.full((len(weight.local), *local.shape[1:]), start, local.dtype, weight.device)
        in_reach(fitted)[places] = local[places]
        return fitted

    def reserve(self, weight: TableWeight, size: int) -> None:
        """Grow it, its gradient and its state to at least so many rows.

        If memory is short, nothing changes.
        """
        if size <= (had := len(weight.local)):
            return
        size = max(size, min(had * 3 // 2, self.rows.most_rows))
        tensors = [(weight, 0.0), *(each for o in self._optimizers for each in wrapped_state(o, weight))]
        tensors = [(tensor, start) for tensor, start in tensors if len(tensor.local) < size]
        with torch.inference_mode(False), torch.no_grad():
            grown = [self.memory.full((size, *t.local.shape[1:]), v, t.dtype, t.device) for t, v in tensors]
            add_rows_to_gradient(weight, size)
            for (tensor, _), local in zip(tensors, grown):
                in_reach(local)[: len(tensor.local)] = in_reach(tensor.local)
                tensor.local = local
        weight.store.note_new_memory()

    def rows_of(self, tensor: Any, ids: Tensor, to_write: bool = False) -> Tensor:
        on_host = ids.cpu().long().flatten()
        if to_write:
            rows = self._rows_to_write(tensor, on_host.numpy())
        else:
            rows = torch.stack(list(tensor.store.collect(tensor, functools.partial(_find, on_host)).values()))
            rows = rows.amax(0)
        return rows.view(ids.shape).to(ids.device)

    def in_use(self) -> slice:
        return slice(self.rows.reserved if self.block.rows.start else 0, self.rows.size)

    def ids_in_use(self) -> Tensor:
        with lock:
            return torch.from_numpy(self.rows.ids()[self.in_use().start or 1 :])

    def require_whole(self, use: str) -> None:
        raise ShardedReadError(
            f"Table {self.name!r} is dynamic: {use} needs a matrix with a row for each id, and it takes any "
            f"id. {self.remedy}."
        )

    def row_of_each_id(self) -> None:
        self.require_whole("this use of its weight")

    def part_of(self, by_id: Tensor) -> Tensor:
        self.require_whole("combining it with a plain tensor")
        return by_id

    def first_rows(self, weight: Tensor, device: torch.device) -> Tensor:
        """The fallback row starts from zeros."""
        count, holders = len(weight), self.placement.shape[0] // SPAN
        size = min(self.rows.reserved + -(-count // holders), self.rows.most_rows) * bool(self.block.rows)
        if weight.is_meta:
            return self.memory.full((size, len(self.block.columns)), 0, weight.dtype, device)
        self.rows, self._first_ids = self._with_lowest_ids(count), count
        by_id = Block(range(count), self.block.columns).of(weight.detach())
        return self._from_ids(by_id, size and max(size, self.rows.size), 0, device)

    def attach(self, module: Any, tied: list[Any]) -> None:
        super().attach(module, tied)
        self._modules = weakref.WeakSet([module, *tied])
        module.register_state_dict_post_hook(_add_mapping)

    def gather_to_restore(self, weight: TableWeight) -> Tensor:
        whole, saved = self.gather_state(weight, weight.device)
        self._restored_ids = saved.ids
        return whole

    def plain_module(self, module: Any) -> nn.Module:
        ids, rows = self._restored_ids[1:].to(module.weight.device).sort()
        return restored_module(module, rows.add_(1).int(), ids)

    def figures(self, weight: Tensor) -> dict[str, Any]:
        rows = self.rows
        figures = {
            "ids": int(rows.held.sum()),
            "capacity": len(local_of(weight)),
            "waiting": int((rows.map.sizes - rows.held).sum()),
            "bookkeeping": rows.nbytes,
            "hit_rate": 1 - self.missed / self.seen if self.seen else None,
            "reassigned": rows.reassigned,
        }
        return {"dynamic": figures}

    # Saving and loading

    def saved_map(self) -> SavedMap:
        with lock:
            return SavedMap.of(self.rows, self.fresh)

    def gather_state(self, weight: TableWeight, device: torch.device) -> tuple[Tensor, SavedMap]:
        """All the rows in use and their mapping, as one process would save them. All ranks must call it."""
        used, own, group = self.in_use(), self.saved_map(), weight.store.group
        own = own._replace(ids=own.ids[used].clone(), counts=own.counts[used].clone())
        share = in_reach(weight.local).detach()[used].to("cpu", copy=True), own
        if group is None or not self.placement.ranks:
            return share[0].to(device), own
        everyones = group.gather(share if self.block.rows else None)
        parts, maps = zip(*(everyones[rank] for rank in self.placement.ranks))
        if self.placement.kind == "column_wise":
            return torch.cat(parts, 1).to(device), maps[0]
        *columns, progress = zip(*maps)
        joined = SavedMap._make([*map(torch.cat, columns), torch.stack(progress).amax(0)])
        return torch.cat(parts).to(device), joined

    def load_map(self, progress: Tensor, chunks: Iterable[Any], waiting: Iterable[Tensor]) -> LoadedMap:
        """It changes nothing yet."""
        try:
            return load_map(self.blank_rows(), self.fresh, progress, chunks, waiting)
        except ValueError as error:
            raise ValueError(f"Dynamic table {self.name!r} cannot be loaded: {error}.") from None

    def adopt(self, weight: TableWeight, loaded: LoadedMap) -> None:
        """Make room for its rows, whose values are then to be written."""
        self.reserve(weight, len(loaded.places))
        if stale := [optimizer for optimizer in self._optimizers if optimizer not in self._reloaded]:
            old, new = self.rows.ids(), loaded.rows.ids()[: len(loaded.places)]
            is_same = np.pad(old[: len(new)] == new[: len(old)], (0, max(len(new) - len(old), 0)))
            rows = torch.from_numpy(np.flatnonzero(~is_same) + self.block.rows.start).to(weight.device)
            for optimizer in stale:  # its state for these rows is that of other ids
                run_refills(weight, self._resets(weight, optimizer, Change(rows, torch.zeros_like(rows))))
        with lock:
            self.rows, self.fresh, self._first_ids = loaded.rows, loaded.fresh, None
        self._unreset.clear()  # the optimizer state that comes with the load must not be reset

    def before_load(self, module: Any, state: dict[str, Any], prefix: str) -> None:
        """Take rows with their mapping; or a plain weight, as the first ids' rows."""
        weight, given = module.weight, state[key := f"{prefix}weight"]
        saved = SavedMap(*(state.pop(name, None) for name in SavedMap.keys(prefix)))
        if is_wrapped(given) and given.origin is weight.origin:
            state[key] = weight.detach()
            return
        if given.shape[1:] != weight.shape[1:] or len({each is None for each in saved}) > 1:
            raise ValueError(
                f"The state_dict lacks entries of dynamic table {self.name!r}, or has another width."
            )
        if is_wrapped(given) and (given.store.placement, given.store.block) != (self.placement, self.block):
            weight.refuse("it cannot load the part of a table that another plan has placed")
        values = (
            in_reach(given.local)
            if is_wrapped(given)
            else given[:, self.block.columns.start : self.block.columns.stop]
        )
        if saved.ids is None:
            ids = (rows := self._with_lowest_ids(len(given))).ids()
            loaded = LoadedMap(rows, self.fresh, torch.from_numpy(ids if self.block.rows else ids[:0]))
        else:
            loaded = self.load_map(saved.progress, [(saved.ids, saved.counts)], [saved.waiting])
        with weight.store.writing(weight, None, ReplacedByParts()), torch.no_grad():
            self.adopt(weight, loaded)
            _copy_rows(in_reach(weight.local), values, loaded.places)
            if saved.ids is None:
                in_reach(weight.local)[:1], self._first_ids = 0, len(given)
        state[key] = weight.detach()

    def _with_lowest_ids(self, count: int) -> IdRows:
        ids = (rows := self.blank_rows()).lowest_ids(count)
        rows.fill(ids, np.zeros(len(ids), np.int32), np.empty((0, 2), np.int64))
        return rows

    def _from_ids(self, by_id: Tensor, size: int, start: float, device: torch.device) -> Tensor:
        """So many rows, from a tensor that has one for each of the lowest ids."""
        local, ids = (
            self.memory.full((size, *by_id.shape[1:]), start, by_id.dtype, device),
            self.rows.ids()[:size],
        )
        is_new = (ids < 0) | (ids >= len(by_id))
        is_new[:1] = True
        _copy_rows(in_reach(local), by_id, torch.from_numpy(np.where(is_new, 0, ids)))
        in_reach(local)[torch.from_numpy(np.flatnonzero(is_new))] = start
        return local

    # Giving rows out

    def admit(self, weight: TableWeight, ids: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """For ids that have no row, in any order: count them, and return the rows that they have then."""
        distinct, places = np.unique(ids, return_inverse=True)
        totals = np.bincount(places, times).astype(np.int64)
        rows, given = self.rows.see(distinct, totals, functools.partial(self.reserve, weight))
        if len(given.rows):
            self._start_afresh(weight, given)
        self.missed += int(totals[rows == 0].sum())
        if torch_internals.saved_tensors_are_hooked():  # a checkpoint's repeat must read the fallback again
            self.rows.deferred.append(distinct[rows == 0])
        return rows[places]

    def _start_afresh(self, weight: TableWeight, given: Given) -> Change:
        device, first = weight.device, self.block.rows.start
        change = Change(
            send(torch.from_numpy(given.rows + first), device), torch.arange(len(given.rows), device=device)
        )
        values = send(self.fresh.of(given.ids, self.block.columns).to(weight.dtype), device)
        run_refills(weight, self._refills(weight, Refill(weight.local, first, change, values)))
        return change

    def _rows_to_write(self, tensor: TableWeight, ids: np.ndarray) -> Tensor:
        """A write to the weight gives its ids rows. Those of other ranks are -1."""
        weight, is_own = next((m.weight for m in self._modules), tensor), self.rows.owns(ids)
        if len(lacking := ids[is_own & (self.rows.rows_of(ids) == 0)]):
            if tensor.origin is not weight.origin or not self.rows.has_room_for(lacking):
                tensor.refuse(f"id {lacking[0]} has no row to write to, and cannot be given one")
            with lock:
                self.admit(weight, lacking, np.full(len(lacking), self.rows.options.admit))
        if tensor.origin is weight.origin and len(tensor.local) < len(weight.local):
            tensor.local = weight.local.detach()
        rows = np.where(is_own, self.rows.rows_of(ids) + self.block.rows.start, -1)
        return torch.from_numpy(np.where(ids == self.rows.padding, 1, rows))


def _find(ids: Tensor, part: TableWeight) -> Tensor:
    with lock:
        rows = (store := shard_of(part)).rows.rows_of(ids.numpy())
    return torch.from_numpy(np.where(rows < store.rows.reserved, rows, rows + store.block.rows.start))


def _copy_rows(local: Tensor, source: Tensor, places: Tensor) -> None:
    """`local[: len(places)] = source[places]`, with no copy of them all on the way."""
    for start in range(0, len(places), _CHUNK):
        chunk = places[start : start + _CHUNK]
        local[start : start + len(chunk)] = source[chunk.to(source.device)]


@torch_internals.outside_dynamo
def _add_mapping(module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    if is_wrapped(module.weight):
        state.update(zip(SavedMap.keys(prefix), shard_of(module.weight).saved_map()))
