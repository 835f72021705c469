"""Lightning gives each rank its share of a `DataLoader`, but cannot see one that is inside a pipeline."""

import warnings
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..torch_internals import is_distributed

_PACKAGES = ("lightning", "pytorch_lightning")


def warn_of_lost_sampler(loader: Any, caller: FrameType) -> None:
    """`caller` is what loops over the pipeline."""
    if caller.f_globals.get("__name__", "").partition(".")[0] not in _PACKAGES:
        return
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    is_split = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
    if not is_split and is_distributed() and dist.get_world_size() > 1 and _adds_samplers(caller):
        warnings.warn(
            "fxembed: Lightning cannot add its DistributedSampler to a loader that is inside a pipeline, so "
            "every rank goes through all the data. Pass `sampler=DistributedSampler(dataset)` to the "
            "DataLoader. If each rank has its own data already, pass `use_distributed_sampler=False` to the "
            "Trainer.",
            stacklevel=3,
        )


def _adds_samplers(frame: FrameType | None) -> bool:
    """Whether the running Trainer does. It keeps that setting to itself, so the default may have to do."""
    while frame is not None:
        if connector := getattr(frame.f_locals.get("trainer"), "_accelerator_connector", None):
            return getattr(connector, "use_distributed_sampler", True)
        frame = frame.f_back
    return True
