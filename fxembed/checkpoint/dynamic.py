"""Dynamic tables in a checkpoint: the holders' rows end to end, from which a rank picks its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..stores.refilling import shard_of
from ..tables.memory import in_reach
from ..tables.part import Part
from ..tables.recipes import ReplacedByParts
from ..tables.table import store_of
from ..tables.weight import is_wrapped, stored_shape
from .weights import original_name

if TYPE_CHECKING:
    from .chunks import Reader

_WINDOW = 1 << 24  # bytes that are read at a time
_MAP = "ids", "counts", "waiting", "progress"


def dynamic_weights(model: nn.Module) -> dict[str, Any]:
    """By their stored names."""
    return {original_name(model, name): p for name, p in model.named_parameters() if store_of(p).takes_any_id}


def map_names(name: str) -> list[str]:
    return [f"{name.removesuffix('weight')}dynamic.{field}" for field in _MAP]


def join_parts(model: nn.Module, tensors: dict[str, Any]) -> dict[str, str]:
    """Put parts of whole tensors in place of each table's. Returns the weight that each of those goes with.

    All ranks must call it.
    """
    owners = dict[str, str]()
    for name, weight in dynamic_weights(model).items():
        store, (ids, counts, waiting, progress) = weight.store, map_names(name)
        used, first = store.in_use(), store.block.rows.start
        own = first, len(tensors[ids][used]), len(tensors[waiting]), tensors[progress]
        ranks = store.group.gather(own if store.block.rows else None) if store.group else [own]
        holders = {each[0]: each[1:] for each in ranks if each}  # those of the same rows count once
        tensors[progress] = torch.stack([each[2] for each in holders.values()]).amax(0)

        by_row = [n for n, t in tensors.items() if is_wrapped(t) and t.table is weight.table]
        owners |= dict.fromkeys(by_row, name)
        for key in (*by_row, ids, waiting, *[counts] * bool(len(tensors[counts]))):
            tensor, sizes = tensors[key], {start: each[key == waiting] for start, each in holders.items()}
            local = in_reach(tensor.local).detach().to_dense() if key in by_row else tensor
            local = (local if key == waiting else local[used])[: None if store.block.rows else 0]
            corner = (
                sum(size for start, size in sizes.items() if start < first),
                store.block.columns.start * (key in by_row),
            )
            tensors[key] = Part(local, (sum(sizes.values()), *tensor.shape[1:]), corner[: tensor.dim()])
    return owners


class DynamicTables:
    """Shows their stored tensors in the shapes that the model's have. Making one changes nothing."""

    def __init__(self, model: nn.Module, reader: Reader, values: dict[str, Any]) -> None:
        self._reader, self.outlines = reader, dict(reader.outlines)
        self._weights = {n: w for n, w in dynamic_weights(model).items() if n in self.outlines}
        for name in self._weights:
            if map_names(name)[0] not in self.outlines:
                raise ValueError(
                    f"{name!r} is dynamic, but was saved as a plain table. Load the checkpoint first, and "
                    "then call `transform` with `dynamic=`."
                )
        self._owners = {key: name for key, name in values.get("dynamic", {}).items() if name in self._weights}
        self._loaded = {name: self._load_map(name, weight) for name, weight in self._weights.items()}
        for key, name in self._owners.items():
            saved, rows = self.outlines[key], stored_shape(self._weights[name])[0]
            self.outlines[key] = saved.new_empty(rows, *saved.shape[1:])
        self._maps = {key for name in self._weights for key in map_names(name)}
        for name, weight in self._weights.items():
            self.outlines.update(zip(map_names(name), (t.to("meta") for t in shard_of(weight).saved_map())))

    def make_room(self) -> None:
        for name, weight in self._weights.items():
            shard_of(weight).reserve(weight, len(self._loaded[name].places))

    def read_into(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        """Those that are the tables'. Returns the others."""
        for name, weight in self._weights.items():
            with weight.store.writing(weight, None, ReplacedByParts()):
                shard_of(weight).adopt(weight, self._loaded[name])
        for key in self._owners.keys() & tensors.keys():
            weight, places = self._weights[name := self._owners[key]], self._loaded[name].places
            if tensors[key].origin is weight.origin:
                tensors[key] = weight.detach()  # which may have grown
            local = in_reach(tensors[key].local).detach()
            local[len(places) :] = 0
            for start, window in self._windows(key, places, weight.store.block.columns):
                first, end = torch.searchsorted(places, torch.tensor([start, start + len(window)])).tolist()
                local[first:end] = window[places[first:end] - start]
        return {key: tensor for key, tensor in tensors.items() if key not in {*self._owners, *self._maps}}

    def _load_map(self, name: str, weight: Any) -> Any:
        ids, counts, waiting, progress = ((w for _, w in self._windows(key)) for key in map_names(name))
        chunks = ((chunk, next(counts, chunk[:0])) for chunk in ids)
        return shard_of(weight).load_map(next(progress), chunks, waiting)

    def _windows(
        self, key: str, places: Tensor | None = None, columns: range | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Stretches of a stored tensor, each after its first row.

        Only those that have any of the `places`.
        """
        saved = self._reader.outlines[key]
        columns = range(saved.shape[-1]) if columns is None else columns
        height = max(_WINDOW // (8 * saved.shape[1:].numel()), 1)
        starts = (
            range(0, len(saved), height)
            if places is None
            else ((places // height).unique_consecutive() * height).tolist()
        )
        for start in starts:
            shape = min(height, len(saved) - start), len(columns)
            window = torch.empty(shape[: saved.dim()], dtype=saved.dtype, device="cpu")
            self._reader.read_into({key: Part(window, saved.shape, (start, columns.start)[: saved.dim()])})
            yield start, window
