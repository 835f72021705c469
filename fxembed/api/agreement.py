"""Making sure, before anything is changed, that all ranks have the same model and plan."""

import zlib
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import planner, torch_internals
from ..planner import Plan
from ..sharding.group import ShardGroup
from ..stores.pruned.options import Prune
from ..tables.weight import is_wrapped
from ..utils.format import differences


def agree(
    model: nn.Module, group: ShardGroup, plan: Plan | None, prune: Mapping[str, Prune], seed: int
) -> tuple[Plan, int]:
    """Rank 0's plan and seed."""
    given, error = plan is not None, None
    try:
        if plan is None and group.rank == 0:
            plan = planner.plan(model, group.size, prune=prune)
        if plan is not None:
            _check(model, group, plan, prune)
    except Exception as caught:
        error = caught
    group.raise_together(error)
    facts = _facts(model, plan if given else None, prune)
    first, plan, seed = group.gather((facts, plan, seed) if group.rank == 0 else None)[0]
    if differing := differences(first, "on rank 0", facts, f"on rank {group.rank}", named=str):
        error = ValueError(f"The ranks must have the same model and plan: {differing}.")
    group.raise_together(error)
    assert plan is not None
    return plan, seed


def _facts(model: nn.Module, plan: Plan | None, prune: Mapping[str, Prune]) -> dict[str, str]:
    facts = {
        name: f"a {list(p.shape)} {p.dtype} parameter{' on meta' * p.is_meta}"
        for name, p in model.named_parameters()
    }
    for path, options in prune.items():
        counts = torch.as_tensor(() if options.counts is None else options.counts)
        checksum = zlib.crc32(counts.cpu().double().numpy().tobytes())
        facts[f"the pruning of {path!r}"] = f"{options}, with counts= whose checksum is {checksum:x},"
    facts["the plan"] = f"given, with exchange_dtype={plan.exchange_dtype}" if plan else "not given"
    for path, p in plan.placements.items() if plan else ():
        facts[f"the plan for {path!r}"] = f"{p.kind} on ranks {list(p.ranks)}, cut at {list(p.cuts)}"
    return facts


def _check(model: nn.Module, group: ShardGroup, plan: Plan, prune: Mapping[str, Prune]) -> None:
    if plan.world_size != group.size:
        raise ValueError(f"The plan is for {plan.world_size} ranks, but the process group has {group.size}.")
    plan.check(model, prune)
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    for path, placement in plan.placements.items():
        weight = model.get_submodule(path).get_parameter("weight")
        in_use = wrapped or (not is_wrapped(weight) and torch_internals.holders(weight) > 2)
        if in_use and (placement.kind != "replicated" or path in prune):
            raise ValueError(
                f"Table {path!r} cannot be sharded while DistributedDataParallel or an autograd graph holds "
                "it. Call `transform` before the line that wraps the model."
            )
