"""`transform` and `restore`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .capture import Model, capture, release
from .compiler import Options
from .materialise import Init
from .passes import Pass
from .planner import Plan
from .sharding.install import gather_tables, place_tables, ranks_for
from .sharding.ranks import Ranks
from .sharding.tensor import sharded_weights
from .tables import record_of


def transform(
    model: Model,
    *,
    methods: Sequence[str] = ("forward",),
    kernel: str = "auto",
    compile: bool = False,
    plan: Plan | None = None,
    process_group: torch.distributed.ProcessGroup | None = None,
    init: Init | None = None,
    device: torch.device | str | None = None,
    passes: Sequence[Pass] | None = None,
    strict: bool = False,
) -> Model:
    """Fuse the model's embedding lookups and their updates, in place, and return it.

        model = fxembed.transform(model)

    The model keeps its class, parameters and `state_dict` keys, and computes what it did before.
    Graphs are captured on the first calls. Transforming again replaces the options. Once a process group
    is initialised, every rank must call it, before the model is wrapped in `DistributedDataParallel`.

    methods: the entry points to capture.
    kernel: "auto", "cpu", "triton", "fbgemm" or "reference". One asked for by name runs or raises.
    compile: hand the dense layers to Inductor, as `torch.compile` would.
    plan: how to shard the tables, in place of `fxembed.plan(model)`.
    process_group: the ranks to shard over, in place of all.
    init: for a model on `meta`: `init(name, tensor)` fills a slab of a table's rows, in place.
    device: where to put a model that is on `meta`.
    passes: the graph passes to run, in place of `fxembed.passes.DEFAULT`.
    strict: raise when a lookup is left alone, where `explain` would give the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"transform takes an nn.Module, but got {type(model).__name__}.")
    methods = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    for name in methods:
        if not callable(method := getattr(model, name, None)) or isinstance(method, nn.Module):
            raise ValueError(f"{type(model).__name__} has no method {name!r} to capture.")
    options = Options(kernel, None if passes is None else tuple(passes), strict, {} if compile else None)
    options.check()

    if (sharded := sharded_weights(model)) and plan is None and process_group is None:
        ranks: Ranks | None = sharded[0].table.ranks
        for weight in sharded:
            weight.table.kernel = kernel
            weight.table.calls.clear()
    else:
        ranks = ranks_for(plan, process_group)
        gather_tables(model)
        place_tables(model, ranks, plan, kernel, init, device)
    return capture(model, methods, options, ranks)


def restore(model: Model) -> Model:
    """Undo `transform`, in place, and return the plain PyTorch model with its trained weights.

    With sharded tables every rank must call it, and gets the whole of each.
    """
    gather_tables(model)
    for record in filter(None, map(record_of, model.parameters())):
        record.sharding = None
    return release(model)
