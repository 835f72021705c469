"""Reading any kind of table on one rank, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..tables.operators.rows import read_stored_rows
from ..tables.table import store_of
from ..tables.weight import is_wrapped
from ..torch_internals.parallel import is_dtensor

CHUNK = 1 << 20  # values


def require_no_fsdp(model: nn.Module, caller: str) -> None:
    for name, p in model.named_parameters():
        if is_dtensor(p):
            raise ValueError(
                f"{caller} cannot read {name!r}, which is FSDP's. Load `fxembed.full_state_dict(model)` into "
                "a new model, and pass that."
            )
        if p.is_meta:
            raise ValueError(
                f"{name!r} is on the meta device. Call `fxembed.transform` first, to give it memory."
            )


def restored_tables(model: nn.Module) -> list[Any]:
    """The compact ones. A copy's class is not this package's."""
    return [module for module in model.modules() if hasattr(module, "sorted_ids")]


def held_ids(weight: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """If its store maps ids: those whose rows this process has, ascending, and their local rows."""
    if (store := store_of(weight)).takes_any_id:
        ids, order = store.ids_in_use()[: None if store.block.rows else 0].sort()
        return ids, order + (store.in_use().stop - len(ids))
    if (rows := store.row_of_each_id()) is None:
        return None, None
    own, rows = store.block.rows, rows.cpu()
    ids = ((rows >= own.start) & (rows < min(own.stop, store.placement.shape[0] - 1))).nonzero()[:, 0]
    return ids, rows[ids].long() - own.start


def read_chunks(weight: Any, rows: Tensor | range) -> Iterator[tuple[int, Tensor]]:
    """Those of the stored rows, each after its place among them. It asks nothing of other ranks' programs."""
    for start in range(0, len(rows), height := CHUNK // weight.shape[1] + 1):
        some = rows[start : start + height]
        some = torch.arange(some.start, some.stop) if isinstance(some, range) else some
        some = some.to(weight.device)
        yield start, read_stored_rows(weight, some) if is_wrapped(weight) else weight.detach()[some]
