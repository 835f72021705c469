"""Lookups without a gradient. A rank reads their rows from the holders, so it may evaluate alone."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import torch_internals
from ..tables.weight import TableWeight
from .input_dist import InputDist, ShardRequest
from .local_lookup import LocalLookups


class LoneLookup:
    """Stands for a forward pass and its one round."""

    def __init__(self, request: InputDist) -> None:
        self._request = request

    def wait_ids(self) -> None:
        """All happens in `finish`."""

    map_ids = look_up = send_rows = wait_ids

    def finish(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        request, tasks = self._request, {}
        store, device = request.weights[0].store, request.weights[0].device
        sizes = [sum(part.offsets + part.ids + part.weights for part in parts) for parts in request.parts]
        for rank, (parts, message) in enumerate(zip(request.parts, request.message.split(sizes))):
            if any(part.answered for part in parts):
                tasks[rank] = functools.partial(
                    _look_up, parts, message, store.exchange_dtype or request.dtype
                )
        with torch_internals.profiled("fxembed::read_rows"), torch_internals.without_autocast():
            answers, blocks = store.ask(request.weights, tasks), []
            for rank, parts in enumerate(request.parts):
                rows = answers.get(rank, torch.empty(0)).to(device, request.dtype)
                for part in parts:
                    if part.answered:
                        blocks.append(rows[: part.bags * part.width].view(part.bags, part.width))
                        rows = rows[part.size :]
                    else:
                        blocks.append(rows.new_zeros(()).expand(part.bags, part.width))
            return request.finish(blocks, tables)


def _look_up(parts: list[ShardRequest], message: Tensor, dtype: torch.dtype, *weights: TableWeight) -> Tensor:
    by_number, device = {weight.store.number: weight for weight in weights}, weights[0].device  # type: ignore[attr-defined]
    lookups = LocalLookups(0, by_number, [parts], message.to(device, copy=True))
    lookups.map_ids([False])
    return lookups.look_up(True, dtype, device)
