"""Loading into tables that have more rows than were saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..optim.rules import first_value
from ..tables.discovery import find_tables
from ..tables.table import store_of, table_of
from ..tables.weight import local_of
from .weights import original_name


class Growth:
    """Shows the stored tensors at their new sizes. The reader then fills just the rows that were saved."""

    def __init__(
        self, entries: dict[str, int], values: dict[str, Any], outlines: Mapping[str, Tensor]
    ) -> None:
        self.entries = entries
        self.outlines = dict(outlines) | {
            n: _with_rows(outlines[n], rows) for n, rows in self.entries.items()
        }
        self._starts: dict[str, float] = {}  # for the new rows of optimizers' state
        for record in values["optimizers"]:
            groups = {name: group for group in record["groups"] for name in group["params"]}
            for stored, (name, key) in record["tensors"].items():
                if name in self.entries and outlines[stored].shape[:1] == outlines[name].shape[:1]:
                    self.outlines[stored] = _with_rows(outlines[stored], self.entries[name])
                    self._starts[stored] = first_value(groups[name], key)
        self._shapes = {outlines[name].shape: name for name in self.entries}
        self._records = [*values["optimizers"], *values.get("wrappers", {}).values()]

    def why_unfit(self) -> str:
        """For the optimizers."""
        for record in self._records:
            for stored in record.get("places", ()):
                if stored in self.outlines and (name := self._shapes.get(self.outlines[stored].shape)):
                    return f"{record['kind']}'s own copy of {name!r} cannot grow. Load the model alone"
        return ""

    def prepare(self, tensors: Mapping[str, Tensor]) -> None:
        """Those that are about to be read into."""
        for stored in self._starts.keys() & tensors.keys():
            local_of(tensors[stored]).detach().fill_(self._starts[stored])


def grown_entries(model: nn.Module, outlines: Mapping[str, Tensor]) -> dict[str, int]:
    """The tables, and their tied layers' biases, that have more rows than were saved; with those numbers."""
    specs, grown = find_tables(model).values(), {}
    by_row = {id(spec.weight) for spec in specs} | {id(layer.bias) for spec in specs for layer in spec.layers}
    for key, p in model.named_parameters(remove_duplicate=False):
        saved = outlines.get(name := original_name(model, key))
        is_by_row = (id(p) in by_row or table_of(p)) and not store_of(p).maps_ids
        if is_by_row and saved is not None and saved.shape[1:] == p.shape[1:] and saved.shape < p.shape:
            grown[name] = len(p)
    return grown


def _with_rows(outline: Tensor, rows: int) -> Tensor:
    return torch.empty(rows, *outline.shape[1:], dtype=outline.dtype, device="meta")
