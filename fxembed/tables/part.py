"""`Part`: one process's values of a larger tensor, as `torch.distributed.checkpoint` asks for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import torch_internals
from ..torch_internals.wrappers import wrapper
from .store import Store


class Part(Tensor):
    """It has the stored shape and knows no table, so another thread or process can write it."""

    local: Tensor
    corner: torch.Size

    def __new__(cls, local: Tensor, shape: Sequence[int], corner: Sequence[int]) -> Part:
        self = wrapper(cls, shape, local.dtype, local.device)
        self.local, self.corner = local, torch.Size(corner)
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @staticmethod
    def of(local: Tensor, store: Store) -> Part:
        """One with no rows lies past the last, since DCP takes chunks with one corner for copies."""
        shape, (rows, columns) = store.placement.shape, store.block
        corner = rows.start if rows else shape[0], columns.start
        return Part(local.detach().to_dense(), shape[: local.dim()], corner[: local.dim()])

    def holding(self, local: Tensor) -> Part:
        return Part(local, self.shape, self.corner)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Part({list(self.local.shape)} at {list(self.corner)} of {list(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Part, (self.local, self.shape, self.corner)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(self.corner, self.local.shape)]

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        return [write_item(fqn, self.dtype, self.shape, chunk) for chunk in self.__create_chunk_list__()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.local

    def values_for(self, use: str) -> NoReturn:
        raise RuntimeError(f"{self!r} was staged for a checkpoint, and lacks the rest, which {use} needs.")

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        first.values_for(f"`{func.overloadpacket.__name__}`")


def write_item(name: str, dtype: torch.dtype, shape: torch.Size, chunk: Any) -> Any:
    """The request to write that chunk of a tensor."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    data = TensorWriteData(chunk, TensorProperties(dtype), shape)
    return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
