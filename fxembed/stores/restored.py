"""What `restore` puts in the place of a pruned or dynamic table's modules."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from .compact import CompactEmbedding, CompactEmbeddingBag, CompactLinear, CompactRows

_KEPT = "num_embeddings padding_idx mode include_last_offset sparse in_features out_features bias"


def restored_module(module: Any, row_of_id: Tensor, sorted_ids: Tensor | None = None) -> CompactRows:
    """The module's weight has just the rows that are stored."""
    kind = CompactEmbeddingBag if isinstance(module, nn.EmbeddingBag) else CompactEmbedding
    result: Any = (CompactLinear if isinstance(module, nn.Linear) else kind)(
        module.weight, row_of_id, sorted_ids
    )
    for name in _KEPT.split():
        if hasattr(module, name):
            setattr(result, name, getattr(module, name))
    note_padding(result, getattr(module, "padding_idx", None))
    torch_internals.copy_hooks(module, result)
    return result.train(module.training)


def note_padding(table: Any, padding: int | None) -> None:
    ids = None if padding is None else torch.tensor([padding], device=table.rows.device)
    table.padding_row = None if ids is None else int(table.rows_of(ids))
