"""Checking `prune=`, pruning a table's module, and turning it back into plain PyTorch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ... import torch_internals
from ...tables.discovery import find_tables, names_by_path
from ...tables.init import Init
from ...tables.modules import TableModule
from ...tables.store import Store, part_of
from ...tables.table import register
from ...tables.weight import TableWeight
from .options import Prune
from .pruner import MOST_IDS, Pruner
from .store import PrunedStore


def checked(model: nn.Module, prune: Mapping[str, Prune] | None) -> dict[str, Prune]:
    """The same options, each under its table's first path."""
    if prune is None:
        return {}
    if not isinstance(prune, Mapping) or not all(isinstance(options, Prune) for options in prune.values()):
        raise TypeError(
            f"prune= maps paths to `fxembed.Prune`, as in {{'item': Prune(0.25)}}, but got {prune!r}."
        )
    tables, result = find_tables(model, prune), dict[str, Prune]()
    for path, options in prune.items():
        table = tables[name := names_by_path(tables)[path]]
        ids, width = table.weight.shape
        paddings = {module.padding_idx for module in table.modules.values()} - {None}
        rows, counts, problem = options.rows_for(ids), options.counts, table.refusal
        if result.setdefault(name, options) != options:
            problem = f"it shares its weight with {name!r}, which has other options"
        elif len(paddings) > 1:
            problem = "the modules that share it differ in padding_idx"
        elif not 2 + len(paddings) <= rows <= min(ids, 2**31 - 1):
            problem = (
                f"rows= comes to {rows:,}, but must be from {2 + len(paddings)} to {min(ids, 2**31 - 1):,}"
            )
        elif ids > MOST_IDS:
            problem = "it has more than 2**32 ids"
        elif counts is not None and (len(counts) != ids or not (torch.as_tensor(counts) >= 0).all()):
            problem = f"counts= must have a number, not negative, for each of its {ids:,} ids"
        if problem:
            raise ValueError(f"Table {path!r} cannot be pruned: {problem}.")
        before, after = _sizes(ids, rows, width * table.weight.itemsize)
        if after >= before:
            warnings.warn(
                f"fxembed: pruning saves no memory in table {path!r}: its weights take {before:,} bytes "
                "whole, and "
                f"{after:,} pruned, with the bookkeeping.",
                stacklevel=3,
            )
    return result


def make_rows(model: nn.Module, path: str, options: Prune, init: Init | None) -> PrunedStore:
    weight = model.get_submodule(path).weight
    sharing = (m for m in model.modules() if isinstance(m, TableModule) and m.weight is weight)
    padding = next((module.padding_idx for module in sharing if module.padding_idx is not None), None)
    return PrunedStore(Pruner(options, len(weight), padding, not weight.is_meta), init)  # type: ignore[arg-type]


def first_rows(weight: Tensor, table: Store, device: torch.device) -> Tensor:
    """This rank's part. The fallback row starts as the mean of the vectors that it stands for."""
    assert table.pruned is not None
    pruner, (rows, columns) = table.pruned.pruner.to(device), table.block
    if weight.is_meta:
        local = torch.zeros(len(rows), len(columns), dtype=weight.dtype, device=device)
        start = table.pruned.fresh(table, torch.zeros(1, dtype=torch.int64, device=device))[0]
    else:
        local, total = table.part_of(weight.detach()).clone(), torch.zeros(weight.shape[1], device=device)
        for vectors, entries in zip(weight.detach().split(1 << 16), pruner.entries.split(1 << 16)):
            total += vectors[entries >= 0].float().sum(0)
        start = total[columns.start : columns.stop] / (pruner.entries >= 0).sum().clamp(min=1)
    if rows and rows.stop == table.placement.shape[0]:
        local[-1] = start
    return local


def attach(module: TableModule, weight: TableWeight) -> None:
    table = weight.table
    assert table.pruned is not None
    module.pruner = table.pruned.pruner.train(module.training)
    module.register_load_state_dict_pre_hook(_before_load)
    register(weight, table.name).pruning = functools.partial(
        _figures, table.pruned.pruner, weight.shape[1] * weight.itemsize
    )


def as_plain_module(module: Any, row_of_id: Tensor) -> nn.Module:
    """A module that computes the same from the rows that are left, and needs nothing but torch."""
    holder, graph = nn.Module(), fx.Graph()
    holder.weight = module.weight
    holder.register_buffer("row_of_id", row_of_id)
    ids = fx.Proxy(graph.placeholder("input"))
    bags = isinstance(module, nn.EmbeddingBag)
    rest = [graph.placeholder(name, default_value=None) for name in ("offsets", "per_sample_weights") if bags]
    rows = (
        fx.Proxy(graph.get_attr("row_of_id"), ids.tracer).index_select(0, ids.reshape(-1)).view_as(ids).long()
    )
    options = {"padding_idx": None if module.padding_idx is None else int(row_of_id[module.padding_idx])}
    if bags:
        options.update(mode=module.mode, include_last_offset=module.include_last_offset)
        options.update(zip(("offsets", "per_sample_weights"), rest))  # type: ignore[arg-type]
    arguments = (rows.node, graph.get_attr("weight"))
    graph.output(
        graph.call_function(
            F.embedding_bag if bags else F.embedding, arguments, {**options, "sparse": module.sparse}
        )
    )
    result = fx.GraphModule(holder, graph, f"Pruned{type(module).__name__}").train(module.training)
    for name in ("num_embeddings", "embedding_dim", "padding_idx"):
        setattr(result, name, getattr(module, name))
    torch_internals.copy_hooks(module, result)
    return result


def _before_load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Take the rows as one process saves them, or the whole table as the untransformed model does."""
    weight, given = module.weight, state.get(f"{prefix}weight")
    if not isinstance(weight, TableWeight) or given is None:
        return
    if (progress := state.get(f"{prefix}pruner.progress")) is None:
        if given.shape == weight.shape:
            if not isinstance(given, TableWeight):
                module.pruner.lend_rows()
                rows = first_rows(given.to(weight.device), weight.table, weight.device)
                state[f"{prefix}weight"] = TableWeight(rows, weight.table)
            state.update(module.pruner.state_dict(prefix=f"{prefix}pruner."))
    else:
        module.pruner.check_format(progress)
        weight.table.pruned.forget_changes()  # type: ignore[union-attr]
        if not isinstance(given, TableWeight) and given.shape == weight.table.placement.shape:
            state[f"{prefix}weight"] = TableWeight(part_of(given, weight.table.block), weight.table)


def _sizes(ids: int, rows: int, row_bytes: int) -> tuple[int, int]:
    return ids * row_bytes, rows * row_bytes + 4 * (ids + rows)


def _figures(pruner: Pruner, row_bytes: int) -> dict[str, Any]:
    ids, rows = len(pruner.entries), len(pruner.row_counts)
    before, after = _sizes(ids, rows, row_bytes)
    return {"ids": ids, "rows": rows, "bytes_before": before, "bytes_after": after, **pruner.figures()}
