"""Making sure, before anything is changed, that all ranks have the same model and plan."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import planner, torch_internals
from ..planner import Plan
from ..pruning.options import Prune
from .ranks import Ranks


def agree(
    model: nn.Module, ranks: Ranks, plan: Plan | None, prune: Mapping[str, Prune], seed: int
) -> tuple[Plan, int]:
    """Rank 0's plan and seed."""
    given, error = plan is not None, None
    try:
        if plan is None and ranks.rank == 0:
            plan = planner.plan(model, ranks.size, prune=prune)
        if plan is not None:
            _check(model, ranks, plan, prune)
    except Exception as caught:
        error = caught
    ranks.raise_together(error)
    facts = {
        name: f"a {list(p.shape)} {p.dtype} parameter{' on meta' * p.is_meta}"
        for name, p in model.named_parameters()
    }
    for path, options in prune.items():
        counts = (
            torch.as_tensor(() if options.counts is None else options.counts).cpu().double().numpy().tobytes()
        )
        facts[f"The pruning of {path!r}"] = (
            f"{options}, with counts= whose checksum is {zlib.crc32(counts):x},"
        )
    facts["The plan"] = f"given, with exchange_dtype={plan.exchange_dtype}" if plan and given else "not given"
    for path, placement in plan.placements.items() if plan and given else ():
        facts[f"The plan for {path!r}"] = (
            f"{placement.kind} on ranks {list(placement.ranks)}, cut at {list(placement.cuts)}"
        )
    first, plan, seed = ranks.gather((facts, plan, seed) if ranks.rank == 0 else None)[0]
    differing = [key for key in {**first, **facts} if first.get(key) != facts.get(key)]
    for key in differing[:1]:
        error = ValueError(
            f"The ranks must have the same model and plan. {key} is {first.get(key, 'absent')} on rank 0, "
            f"but {facts.get(key, 'absent')} on rank {ranks.rank}."
        )
    ranks.raise_together(error)
    assert plan is not None
    return plan, seed


def _check(model: nn.Module, ranks: Ranks, plan: Plan, prune: Mapping[str, Prune]) -> None:
    if plan.world_size != ranks.size:
        raise ValueError(f"The plan is for {plan.world_size} ranks, but the process group has {ranks.size}.")
    plan.check(model, prune)
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    for path, placement in plan.placements.items():
        if (placement.kind != "replicated" or path in prune) and (
            wrapped or torch_internals.holders(model.get_submodule(path).get_parameter("weight")) > 2
        ):
            raise ValueError(
                f"Table {path!r} cannot be sharded while DistributedDataParallel or an autograd graph holds "
                "it. Call `transform` before the line that wraps the model."
            )
