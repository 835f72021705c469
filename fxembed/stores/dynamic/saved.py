"""A dynamic table's mapping as tensors, beside its rows in a `state_dict` or a checkpoint.

See docs/api.md.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.id_map import UNIT
from ...kernels.interface import NO_PADDING
from .fresh import FreshRows
from .id_rows import IdRows

FORMAT = 1
_VERSION, _PADDING, _SEED, _SCALE, _MISSED = range(5)  # the places in `progress`


class SavedMap(NamedTuple):
    ids: Tensor  # of each row in use
    counts: Tensor  # likewise, or none if there is no cap
    waiting: Tensor
    progress: Tensor

    @staticmethod
    def keys(prefix: str) -> list[str]:
        """`prefix`: that of the table's module."""
        return [f"{prefix}dynamic.{name}" for name in SavedMap._fields]

    @staticmethod
    def of(rows: IdRows, fresh: FreshRows) -> "SavedMap":
        progress = np.zeros(_MISSED + rows.map.partitions, np.int64)
        padding = NO_PADDING if rows.padding is None else rows.padding
        progress[:_MISSED] = FORMAT, padding, fresh.seed, np.float64(fresh.scale).view(np.int64)
        progress[_MISSED:][rows.map.owned] = rows.missed[: len(rows.map.owned)]
        counts = np.zeros(0, np.int32) if rows.counts is None else rows.counts[: rows.size].copy()
        counts[: rows.reserved] = 0
        return SavedMap(*map(torch.from_numpy, (rows.ids(), counts, rows.waiting(), progress)))


class LoadedMap(NamedTuple):
    rows: IdRows
    fresh: FreshRows
    places: Tensor  # of its rows among those that were saved, ascending


def load_map(
    rows: IdRows,
    fresh: FreshRows,
    progress: Tensor,
    chunks: Iterable[tuple[Tensor, Tensor]],
    waiting: Iterable[Tensor],
) -> LoadedMap:
    """Fill empty `rows` with their share of a saved map, whose ids and counts come in chunks."""
    facts = progress.cpu().numpy()
    if facts[_VERSION] > FORMAT:
        raise ValueError("it was saved by a later fxembed. Upgrade fxembed to load it")
    if (padding := None if facts[_PADDING] == NO_PADDING else facts[_PADDING]) != rows.padding:
        raise ValueError(f"it was saved with padding_idx={padding}, but now has {rows.padding}")
    start, found = 0, []
    for ids, counts in ((ids.cpu().numpy(), counts.cpu().numpy()) for ids, counts in chunks):
        own = np.flatnonzero(rows.owns(ids) & (np.arange(start, start + len(ids)) >= rows.reserved))
        found.append(
            (start + own, ids[own], counts[own] if len(counts) else np.full(len(own), UNIT, np.int32))
        )
        start += len(ids)
    places, ids, counts = map(np.concatenate, zip(*found))
    pairs = (chunk.cpu().numpy() for chunk in waiting)
    rows.fill(
        ids, counts, np.concatenate([np.empty((0, 2), np.int64), *(p[rows.owns(p[:, 0])] for p in pairs)])
    )
    if len(missed := facts[_MISSED:]) == rows.map.partitions and rows.map.owned:
        rows.missed[:] = missed[rows.map.owned]
    fresh = replace(fresh, seed=int(facts[_SEED]), scale=float(facts[_SCALE].view(np.float64)))
    places = np.concatenate([np.arange(rows.reserved if rows.map.owned else 0), places])
    return LoadedMap(rows, fresh, torch.from_numpy(places))
