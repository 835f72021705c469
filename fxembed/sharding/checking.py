"""The first step of a batched call that has sharded or pruned tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..call import Binding
from ..kernels.interface import Bags, Inputs
from ..lookup import TableBatchedLookup


class Packed(NamedTuple):
    binding: Binding
    bags: Bags
    tables: Sequence[Tensor]
    inputs: Inputs
    repeats: Sequence[int]  # for each lookup, the first one that is the very same


class CheckIds(nn.Module):
    """Takes a `TableBatchedLookup`'s arguments, and makes a checked copy of the ids. It reads no rows."""

    def __init__(self, call: TableBatchedLookup, repeats: Sequence[int]) -> None:
        super().__init__()
        self.call, self.repeats = call, repeats

    def forward(self, tables: Sequence[Tensor], *given: Any) -> Any:
        binding = self.call.bind(tables, inputs := Inputs(*given))
        bags = binding.backend.pack(binding.layout, inputs)
        binding.backend.check()  # a bad id must reach no other rank, and change no count
        return Packed(binding, bags, tables, inputs, self.repeats)
