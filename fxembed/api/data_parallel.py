"""`transform` beside DDP and FSDP2, which the script may apply before it or afterwards."""

import functools
import warnings
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import planner, torch_internals
from ..planner.planning import ShortOfMemoryError
from ..sharding.ddp import watch_for_ddp
from ..sharding.ddp_options import watch_ddp_options
from ..sharding.fsdp import average_beside_fsdp, stop_averaging, watch_for_fsdp
from ..sharding.group import ShardGroup
from ..sharding.replicas import watch_replicas
from ..tables.discovery import find_tables
from ..tables.weight import wrapped_weights
from ..torch_internals.parallel import is_dtensor, is_fsdps

_too_early: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # transformed before any process group


def require_fsdp_off_meta(model: nn.Module) -> None:
    for name, p in model.named_parameters():
        if p.is_meta and is_dtensor(p):
            raise ValueError(
                f"`transform` cannot give values to {name!r}, which is on `meta` and FSDP's. Call "
                "`transform` before `fully_shard`."
            )


def watch_model(model: nn.Module, group: ShardGroup | None, has_plan: bool) -> None:
    """Its tables have just been placed."""
    forget_model(model)
    has_stores = bool(wrapped_weights(model))
    if group is not None or (has_stores and torch_internals.is_distributed()):
        watch_ddp_options()
        watch_for_fsdp()
    if group is not None and group.size > 1:
        watch_for_ddp()
        average_beside_fsdp(model, group)
        watch_replicas(model, group)
        if not has_plan:
            _warn_of_fsdps_tables(model, group.size)
    elif not (has_plan or torch_internals.is_distributed() or has_stores):  # DDP would refuse those
        _too_early.add(model)
        _watch_for_late_ddp()


def forget_model(model: nn.Module) -> None:
    _too_early.difference_update(model.modules())
    stop_averaging(model)


@functools.cache
def _watch_for_late_ddp() -> None:
    register_module_module_registration_hook(_warn_if_too_early)


def _warn_if_too_early(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or module is None or parent.process_group.size() == 1:
        return
    for model in module.modules():
        if model in _too_early and (names := _worth_sharding(model, parent.process_group.size())):
            warnings.warn(
                f"fxembed: tables {names} are not sharded, since `transform` ran before "
                "`init_process_group`. Call it afterwards: under Lightning in `setup()`, and under "
                "Accelerate once there is an `Accelerator`. To keep them whole, pass "
                "`plan=fxembed.plan(model, world_size=1)`.",
                stacklevel=4,
            )


def _warn_of_fsdps_tables(model: nn.Module, world_size: int) -> None:
    stand_ins, paths = nn.ModuleList(), []
    for path, table in find_tables(model).items():
        if is_fsdps(module := table.modules[path]) and len(table.modules) == 1:
            kind = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
            stand_ins.append(kind(*table.shape, device="meta"))
            paths.append(path)
    if names := [paths[int(at)] for at in (_worth_sharding(stand_ins, world_size) if paths else ())]:
        warnings.warn(
            f"fxembed: tables {names} are left to FSDP, which gathers all of each in every step. To shard "
            "them, call `transform` before `fully_shard`, or put their weights in `ignored_params`.",
            stacklevel=4,
        )


def _worth_sharding(model: nn.Module, world_size: int) -> list[str]:
    try:
        placements = planner.plan(model, world_size).placements
    except ShortOfMemoryError as short:
        placements = planner.plan(model, world_size, memory=short.enough).placements
    return [path for path, placement in placements.items() if placement.kind != "replicated"]
