"""`Plan`: where each table lives, and what that is predicted to cost."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..tables.discovery import Pruning, find_tables, names_by_path, require_shardable
from ..tables.placement import Placement
from ..torch_internals import unwrap
from ..utils.files import user_path
from ..utils.format import in_shape, near, some
from . import storage
from .costs import Costs, Ledger, id_bytes
from .display import render


@dataclass(frozen=True, repr=False)
class Plan:
    """Print it, save it, or read `to_dict()`. Plans are equal if they run alike, whatever they predict."""

    world_size: int
    placements: dict[str, Placement]  # by path; tied weights stand once, under their first
    exchange_dtype: torch.dtype | None = None
    basis: storage.Basis | None = field(default=None, compare=False)
    offloaded: frozenset[str] = frozenset()  # the tables that live in the host's memory

    def check(
        self, model: nn.Module, prune: Mapping[str, Pruning] | None = None, dynamic: Collection[str] = ()
    ) -> None:
        """Raise `ValueError` unless the plan is sound, and is one for this model's tables."""
        storage.check_exchange_dtype(self.exchange_dtype)
        tables = find_tables(unwrap(model), prune)
        names = names_by_path(tables)
        for path, placement in self.placements.items():
            storage.check_placement(path, placement, self.world_size)
            if path not in names:
                raise ValueError(
                    f"The plan has a table {path!r}, but the model does not. {near(path, tables)}"
                )
            if path not in tables:
                raise ValueError(f"The plan has a table {path!r}, but in the model that is {names[path]!r}.")
            table = tables[path]
            has_any_rows = table.takes_any_id or not table.modules.keys().isdisjoint(dynamic)
            if placement.shape[has_any_rows:] != table.shape[has_any_rows:]:
                raise ValueError(
                    f"Table {path!r} is {in_shape(placement.shape)} in the plan, "
                    f"but {in_shape(table.shape)} in the model{', once pruned' * table.maps_ids}. "
                    "Plan again, with the same model and prune=."
                )
            require_shardable(path, table, placement.kind)
        if refused := [name for name in sorted(self.offloaded) if name not in tables or tables[name].refusal]:
            raise ValueError(f"The plan offloads {some(refused)}, which cannot be.")
        if missing := [name for name in tables if name not in self.placements]:
            raise ValueError(f"The plan lacks the model's {some(missing)}. Plan again, with this model.")

    def to_dict(self) -> dict[str, Any]:
        """Plain data: "tables" by path, and for each of the "ranks" its predicted bytes and milliseconds.

        A plan that was written from scratch has no predictions, and so no "ranks".
        """
        data = storage.describe(self.world_size, self.placements, self.exchange_dtype, self.offloaded)
        basis = self._basis()
        if basis is None:
            return data
        ledger = Ledger(basis.cluster, (basis.demands[path] for path in self.placements))
        value_bytes = self.exchange_dtype.itemsize if self.exchange_dtype else None
        sharded = {path: p.shape[0] for path, p in self.placements.items() if p.kind != "replicated"}
        width = id_bytes([2**63 if basis.demands[path].takes_any_id else n for path, n in sharded.items()])
        for path, placement in self.placements.items():
            costs = Costs(placement.shape, basis.demands[path], basis.cluster, value_bytes, width)
            data["tables"][path].update(
                reason=basis.reason(path, placement),
                ms=1e3 * ledger.add(costs, placement),
                replicated_ms=1e3 * costs.replicated_seconds,
                **{key: getattr(costs.demand, key) for key in ("lookups", "bags", "ids")},
            )
            if costs.demand.cached < 1:
                data["tables"][path].update(
                    cached=costs.demand.cached, offload_ms=1e3 * costs.offload_seconds
                )
        ranks = [
            {
                "memory": int(memory),
                "ms": 1e3 * seconds,
                "bytes_sent": round(sent),
                "bytes_all_reduced": round(ledger.reduced),
            }
            for memory, seconds, sent in zip(
                ledger.memory.tolist(), ledger.seconds.tolist(), ledger.sent.tolist()
            )
        ]
        return {**data, "memory": basis.cluster.memory, "ranks": ranks}

    def to_json(self) -> str:
        return storage.dumps(
            self.world_size, self.placements, self.exchange_dtype, self._basis(), self.offloaded
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        return cls(*storage.loads(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        storage.check_size(data := self.to_json().encode())
        with open(user_path(path, "A plan needs a file"), "wb") as file:
            file.write(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        with open(user_path(path, "A plan needs a file"), "rb") as file:
            data = file.read(storage.MOST_BYTES + 1)
        try:
            storage.check_size(data)
            return cls.from_json(data)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return render(self.to_dict())

    def _basis(self) -> storage.Basis | None:
        """Unless an edit has made it one for other tables or ranks."""
        basis = self.basis
        fits = (
            basis
            and basis.cluster.world_size == self.world_size
            and self.placements.keys() <= basis.demands.keys()
        )
        return basis if fits else None
