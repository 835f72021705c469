"""Tensors to and from `torch.distributed.checkpoint`'s files, a chunk of rows at a time.

A tensor that is spread over ranks, be it a table or a `DTensor`, tells of its parts by DCP's protocol. DCP's
reader loads each stored chunk whole, so small chunks bound the memory of a load under any plan. Its writer
and reader are driven here, so that a rank's error stays the ordinary exception that it was.
Importing it is slow, so this module is imported on first use.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from ..tables.part import write_item
from ..tables.weight import stored_shape
from .unpickling import read_index
from .weights import has_parts

CHUNK_BYTES = 1 << 22  # bytes
Written = tuple[dcp.SavePlan, list[WriteResult]]
Offer = dict[MetadataIndex, int]  # the parts that a rank could write, and how many values each has


class Writer(dcp.DefaultSavePlanner):
    """Of this rank's share of the tensors."""

    def __init__(self, tensors: dict[str, Tensor], rank: int, count: int) -> None:
        super().__init__()
        self._rank, self._count = rank, count
        self._shapes = {name: stored_shape(tensor) for name, tensor in tensors.items()}
        self._parts = _parts_of({name: t for name, t in tensors.items() if has_parts(t) or not rank})
        self._chunks: dict[MetadataIndex, Tensor] = {}

    def offer(self) -> Offer:
        return {index: values.numel() for index, values in self._parts.items()}

    def share_out(self, offers: list[Offer]) -> list[list[MetadataIndex]]:
        """Each part goes to the first rank that has it."""
        shares, taken, found = [], set[MetadataIndex](), Counter[str]()
        for offer in offers:
            shares.append(share := [index for index in offer if index not in taken])
            taken.update(share)
            for index in share:
                found[index.fqn] += offer[index]
        for name, shape in self._shapes.items():
            if found[name] != shape.numel():
                raise ValueError(
                    f"{name!r} has {shape.numel():,} values, but the parts of the {len(offers)} ranks that "
                    f"are saving have {found[name]:,}. It must be spread over those ranks alone."
                )
        return shares

    def take(self, share: Iterable[MetadataIndex], copy: bool) -> None:
        for part in share:
            for index, values in _chunks_of(part, self._parts[part]):
                self._chunks[index] = values.to("cpu", copy=True) if copy else values
        self._parts.clear()

    def write(self, folder: Path) -> Written:
        """To a file of its own."""
        # Copying ahead, it would wait only for the current device, which need not be the tensors'.
        writer = dcp.FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        plan = writer.prepare_global_plan([self.create_local_plan()] * self._count)[self._rank]
        try:
            return plan, writer.write_data(plan, self).wait()
        except RuntimeError as error:  # on a full disk, `torch.save` hides the cause behind "unexpected pos"
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        finally:
            self._chunks.clear()

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(
            [
                write_item(index.fqn, values.dtype, self._shapes[index.fqn], _extent(index, values))
                for index, values in self._chunks.items()
            ]
        )

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        # The writer would copy a view, and keep each tensor's last copy. This alias has a storage that fits.
        values = self._chunks[index]
        return torch.from_dlpack(values.contiguous()) if values.is_cpu and values.numel() else values


def files_of(written: Written) -> set[str]:
    return {result.storage_data.relative_path for result in written[1]}


def finish(folder: Path, shares: list[Written]) -> None:
    """Write the index of every rank's chunks."""
    _, metadata = create_default_global_save_plan([plan for plan, _ in shares])
    dcp.FileSystemWriter(folder, sync_files=False).finish(metadata, [results for _, results in shares])


class Reader:
    """Making one unpickles the index."""

    def __init__(self, folder: Path, weights_only: bool) -> None:
        self._reader = dcp.FileSystemReader(folder)
        metadata = read_index(folder) if weights_only else self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, True)
        self._index = {
            name: stored
            for name, stored in metadata.state_dict_metadata.items()
            if isinstance(stored, dcp.TensorStorageMetadata)
        }
        self.outlines = {  # what is stored, without its values
            name: torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
            for name, stored in self._index.items()
        }

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        parts, items = _parts_of(tensors), []
        for index, values in parts.items():
            if values.numel():
                stored = self._index[index.fqn]
                items += create_read_items_for_chunk_list(index.fqn, stored, [_extent(index, values)])
        self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(parts))


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, parts: dict[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._parts = parts

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._parts[index]


def _parts_of(tensors: dict[str, Any]) -> dict[MetadataIndex, Tensor]:
    """The values that this process has, by their tensor's name and their corner in it."""
    parts = {}
    for name, tensor in tensors.items():
        if not has_parts(tensor):
            parts[MetadataIndex(name, [0] * tensor.dim())] = tensor.detach()
            continue
        for at, chunk in enumerate(tensor.__create_chunk_list__()):
            if chunk.sizes.numel() or not tensor.numel():
                index = MetadataIndex(name, chunk.offsets, at)
                parts[index] = tensor.__get_tensor_shard__(index).detach()
    return parts


def _chunks_of(part: MetadataIndex, values: Tensor) -> Iterator[tuple[MetadataIndex, Tensor]]:
    if not part.offset or not values.numel():
        yield part, values
        return
    height = max(CHUNK_BYTES // (math.prod(values.shape[1:]) * values.itemsize), 1)
    for start in range(0, len(values), height):
        corner = [part.offset[0] + start, *part.offset[1:]]
        yield MetadataIndex(part.fqn, corner), values[start : start + height]


def _extent(index: MetadataIndex, values: Tensor) -> dcp.ChunkStorageMetadata:
    assert index.offset is not None
    return dcp.ChunkStorageMetadata(index.offset, values.shape)
