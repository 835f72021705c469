"""From the raw ids of a batch to rows, for all its dynamic tables at once."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from ...kernels.cpu.hash_map import MISS, find_rows
from ...kernels.cpu.runtime import address
from ...kernels.id_map import Ids
from ...tables.table import check_ids
from ...tables.weight import TableWeight
from ...utils.devices import refuse_capture, send
from ..refilling import shard_of

lock = threading.RLock()  # a kernel must not search a map that another thread is replacing
_misses = [np.empty(0, MISS)]


def resolve(batches: Sequence[tuple[TableWeight, Sequence[Ids]]]) -> None:
    """On a GPU, the host waits once for all the tables' ids."""
    if batches[0][1][0].values.is_cpu:
        return _resolve(batches)
    given = [t for _, batch in batches for ids in batch for t in (ids.values, ids.times) if t is not None]
    refuse_capture(device := given[0].device, f"table {batches[0][0].table.name!r} is dynamic")
    copies = iter((on_host := torch.cat(given).cpu()).split_with_sizes(sizes := list(map(len, given))))
    check_ids(weight.table.status for weight, _ in batches)  # a batch with a bad id must change nothing

    def copy_of(ids: Ids) -> Ids:
        return Ids(next(copies), ids.counted, None if ids.times is None else next(copies))

    _resolve([(weight, list(map(copy_of, batch))) for weight, batch in batches])
    for tensor, rows in zip(given, send(on_host, device).split_with_sizes(sizes)):
        tensor.copy_(rows)
    return None


def _resolve(batches: Sequence[tuple[TableWeight, Sequence[Ids]]]) -> None:
    """Of ids on the host.

    The lookups that are not counted come last, to see the rows that the others give out.
    """
    counted = [(weight, ids) for weight, batch in batches for ids in batch if ids.counted]
    with lock:
        if counted:
            lookups = [_described(*each) for each in counted]
            if (size := sum(lookup[0] for lookup in lookups)) > len(_misses[0]):
                _misses[0] = np.empty(size, MISS)  # its pages are touched only if there are misses
            if count := find_rows(lookups, address(_misses[0])):
                _serve_misses(counted, _misses[0][:count])
        if others := [
            _described(weight, ids) for weight, batch in batches for ids in batch if not ids.counted
        ]:
            find_rows(others, 0)


def _described(weight: TableWeight, ids: Ids) -> tuple[int, ...]:
    (values, counted, times), store = ids, shard_of(weight)
    rows, count = store.rows, values.numel()
    if counted:
        store.seen += count if times is None else int(times.sum())
    counts = address(rows.counts) if counted and rows.counts is not None else 0
    given = count, values.data_ptr(), 0 if times is None else times.data_ptr()
    return *given, counts, store.padding, rows.reserved, *rows.map.described


def _serve_misses(lookups: Sequence[tuple[TableWeight, Ids]], misses: np.ndarray) -> None:
    misses = misses[np.argsort(misses["lookup"].astype(np.min_scalar_type(len(lookups))), kind="stable")]
    ends = np.bincount(misses["lookup"], minlength=len(lookups)).cumsum()
    by_table: dict[int, list[tuple[TableWeight, Ids, np.ndarray]]] = {}
    for (weight, ids), its in zip(lookups, np.split(misses, ends[:-1])):
        if len(its):
            by_table.setdefault(id(weight), []).append((weight, ids, its))
    for found in by_table.values():
        times = [
            np.ones(len(its)) if ids.times is None else ids.times.numpy()[its["place"]]
            for _, ids, its in found
        ]
        lacking, weight = np.concatenate([its["id"] for *_, its in found]), found[0][0]
        rows = shard_of(weight).admit(weight, lacking, np.concatenate(times))
        for _, ids, its in found:
            ids.values.numpy()[its["place"]], rows = rows[: len(its)], rows[len(its) :]
