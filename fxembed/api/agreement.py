"""Making sure, before anything is changed, that all ranks have the same model and plan."""

from dataclasses import replace

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import planner, torch_internals
from ..planner import Plan
from ..sharding.group import ShardGroup, together
from ..tables.weight import is_wrapped
from ..utils.format import differences
from .stores import StoreOptions


def agree(
    model: nn.Module, group: ShardGroup, plan: Plan | None, options: StoreOptions, seed: int
) -> tuple[Plan, int, StoreOptions]:
    """Rank 0's plan and seeds."""
    given = plan is not None
    with together(group):
        if plan is None and group.rank == 0:
            plan = planner.plan(
                model, group.size, prune=options.prune, dynamic=options.dynamic, offload=options.offload
            )
        if plan is not None:
            _check(model, group, plan, options)
    facts = _facts(model, plan if given else None) | options.facts()
    first, plan, seed, starts = group.gather(
        (facts, plan, seed, options.starts) if group.rank == 0 else None
    )[0]
    with together(group):
        if differing := differences(first, "on rank 0", facts, f"on rank {group.rank}", named=str):
            raise ValueError(f"The ranks must have the same model and plan: {differing}.")
    assert plan is not None
    return plan, seed, replace(options, starts=starts)


def _facts(model: nn.Module, plan: Plan | None) -> dict[str, str]:
    facts = {
        name: f"a {list(p.shape)} {p.dtype} parameter{' on meta' * p.is_meta}"
        for name, p in model.named_parameters()
    }
    facts["the plan"] = f"given, with exchange_dtype={plan.exchange_dtype}" if plan else "not given"
    for path, p in plan.placements.items() if plan else ():
        facts[f"the plan for {path!r}"] = f"{p.kind} on ranks {list(p.ranks)}, cut at {list(p.cuts)}"
    for path in plan.offloaded if plan else ():
        facts[f"the plan for {path!r}"] += ", offloaded"
    return facts


def _check(model: nn.Module, group: ShardGroup, plan: Plan, options: StoreOptions) -> None:
    if plan.world_size != group.size:
        raise ValueError(f"The plan is for {plan.world_size} ranks, but the process group has {group.size}.")
    plan.check(model, options.prune, options.dynamic)
    wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    for path, placement in plan.placements.items():
        weight = model.get_submodule(path).get_parameter("weight")
        in_use = wrapped or (not is_wrapped(weight) and torch_internals.use_count(weight) > 2)
        if in_use and (placement.kind != "replicated" or path in options.with_plan(plan).paths):
            raise ValueError(
                f"Table {path!r} cannot be sharded while DistributedDataParallel or an autograd graph holds "
                "it. Call `transform` before the line that wraps the model."
            )
