"""Tensors to and from `torch.distributed.checkpoint`'s files, a chunk of rows at a time.

Its reader loads each stored chunk whole, so small chunks bound the memory of a load under any plan. Its
writer and reader are driven here, so that a rank's error stays the ordinary exception that it was.
Importing it is slow, so this module is imported on first use.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from ..tables.weight import corner_of, is_first_holder, local_of, stored_shape

CHUNK_BYTES = 1 << 22  # bytes
Written = tuple[dcp.SavePlan, list[WriteResult]]


def write(folder: Path, tensors: dict[str, Tensor], rank: int, count: int) -> Written:
    """This rank's share of the tensors, in a file of its own."""
    planner, writer = _SavePlanner(tensors, rank), dcp.FileSystemWriter(folder, sync_files=False)
    plan = writer.prepare_global_plan([planner.create_local_plan()] * count)[rank]
    try:
        return plan, writer.write_data(plan, planner).wait()
    except RuntimeError as error:  # on a full disk, `torch.save` hides the cause behind "unexpected pos"
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def files_of(written: Written) -> set[str]:
    return {result.storage_data.relative_path for result in written[1]}


def finish(folder: Path, shares: list[Written]) -> None:
    """Write the index of every rank's chunks."""
    _, metadata = create_default_global_save_plan([plan for plan, _ in shares])
    dcp.FileSystemWriter(folder, sync_files=False).finish(metadata, [results for _, results in shares])


class Reader:
    """Making one unpickles the index."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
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
        items = []
        for name, tensor in tensors.items():
            if (local := local_of(tensor)).numel():
                part = dcp.ChunkStorageMetadata(corner_of(tensor), local.shape)
                items += create_read_items_for_chunk_list(name, self._index[name], [part])
        self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(tensors))


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: dict[str, Tensor], rank: int) -> None:
        super().__init__()
        self._tensors = tensors
        self._chunks = {
            MetadataIndex(name, corner): values
            for name, tensor in tensors.items()
            if is_first_holder(tensor, rank)
            for corner, values in _chunks_of(tensor)
        }

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, values in self._chunks.items():
            assert index.offset is not None
            chunk = dcp.ChunkStorageMetadata(index.offset, values.shape)
            shape = stored_shape(self._tensors[index.fqn])
            data = TensorWriteData(chunk, TensorProperties(values.dtype), shape)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        # The writer would copy a view, and keep each tensor's last copy. This alias has a storage that fits.
        values = self._chunks[index]
        return torch.from_dlpack(values.contiguous()) if values.is_cpu and values.numel() else values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return local_of(self._tensors[index.fqn]).detach()


def _chunks_of(tensor: Tensor) -> Iterator[tuple[torch.Size, Tensor]]:
    local, corner = local_of(tensor).detach().to_dense(), corner_of(tensor)
    if not local.dim() or not local.numel():
        yield corner, local
        return
    height = max(CHUNK_BYTES // (math.prod(local.shape[1:]) * local.itemsize), 1)
    for start in range(0, len(local), height):
        yield torch.Size([corner[0] + start, *corner[1:]]), local[start : start + height]
