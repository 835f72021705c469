"""`transform` and `restore`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..compiler.backend import Options
from ..compiler.capture import Model, capture, release
from ..compiler.entry_points import find_methods
from ..compiler.torchrec import managed_collisions, require_fixed_mappings
from ..passes import Pass
from ..planner import Plan
from ..stores.dynamic.options import Dynamic
from ..stores.pruned.options import Prune
from ..tables.gradient import is_spent, materialize_gradients
from ..tables.init import Init
from ..tables.memory import ON_DEVICE
from ..tables.table import group_of, unregister
from ..tables.weight import wrapped_weights
from ..torch_internals.graphs import inductor_settings
from ..torch_internals.traps import materialize
from .data_parallel import forget_model, require_fsdp_off_meta, watch_model
from .install import gather_tables, group_for, place_tables
from .stores import Place, StoreOptions


def transform(
    model: Model,
    *,
    methods: Sequence[str] | None = None,
    kernel: str = "auto",
    compile: bool = False,
    mode: str | None = None,
    plan: Plan | None = None,
    process_group: torch.distributed.ProcessGroup | None = None,
    prune: Mapping[str, Prune] | None = None,
    dynamic: Mapping[str, Dynamic] | None = None,
    offload: Mapping[str, Place] | None = None,
    init: Init | None = None,
    device: torch.device | str | None = None,
    passes: Sequence[Pass] | None = None,
    strict: bool = False,
) -> Model:
    """Fuse the model's embedding lookups and their updates, in place, and return it.

        model = fxembed.transform(model)

    The model keeps its class, parameters and `state_dict` keys, and computes what it did before.
    Graphs are captured on the first calls. With the default options, lookups too small to gain run as
    written. Transforming again replaces the options. Once a process group is initialised, every rank must
    call it, before the model is wrapped in `DistributedDataParallel`.

    methods: the entry points to capture, in place of `forward` and those that are found to do lookups.
    kernel: "auto", "cpu", "triton", "fbgemm" or "reference". One asked for by name runs or raises.
    compile: hand the dense layers to Inductor, as `torch.compile` would.
    mode: `torch.compile`'s for those layers, such as "reduce-overhead".
    plan: how to shard the tables, in place of `fxembed.plan(model)`.
    process_group: the ranks to shard over, in place of all.
    prune: a `Prune` for each table, by path, that is to have fewer rows than ids.
    dynamic: a `Dynamic` for each table that is to take any int64, and grow.
    offload: for each table that is too large for its device: "cpu", or a folder for scratch files.
    init: for a model on `meta`: `init(name, tensor)` fills a chunk of a table's rows, in place.
    device: where to put a model that is on `meta`.
    passes: the graph passes to run, in place of `fxembed.passes.DEFAULT`.
    strict: raise when a lookup is left alone, where `explain` would give the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"transform takes an nn.Module, but got {type(model).__name__}.")
    named = [methods] if isinstance(methods, str) else ["forward"] if methods is None else list(methods)
    for name in named:
        if not callable(method := getattr(model, name, None)) or isinstance(method, nn.Module):
            raise ValueError(f"{type(model).__name__} has no method {name!r} to capture.")
    if mode is not None and not compile:
        raise ValueError(f"mode={mode!r} is for the dense layers' compiler, so it needs compile=True.")
    inductor = inductor_settings(mode, {}) if mode else {} if compile else None
    options = Options(kernel, None if passes is None else tuple(passes), strict, inductor)
    options.check()

    weights = wrapped_weights(model)
    if weights and all(option is None for option in (plan, process_group, prune, dynamic, offload)):
        group = group_of(model)
    elif mapped := [w.store for w in weights if w.store.maps_ids or w.store.memory is not ON_DEVICE]:
        raise ValueError(
            f"Table {mapped[0].name!r} is {mapped[0].kind} already. For another plan, `fxembed.save` this "
            "model and load that into a new one."
        )
    else:
        group, chosen = group_for(plan, process_group), StoreOptions.checked(model, prune, dynamic, offload)
        require_fsdp_off_meta(model)
        require_fixed_mappings(managed_collisions(model, group))
        place_tables(model, group, plan, chosen, kernel, init, device)
        watch_model(model, group, plan is not None)
    capture(model, list(dict.fromkeys(named)), options, group)
    if methods is None:
        find_methods(model, options)
    return model


def restore(model: Model) -> Model:
    """Undo `transform`, in place, and return the plain PyTorch model with its trained weights.

    With sharded tables every rank must call it, and gets the whole of each. A pruned or dynamic table's
    module is replaced with one that maps ids to the rows that are left.
    """
    forget_model(model)
    model = gather_tables(release(model))  # type: ignore[assignment]
    materialize_gradients(p for p in model.parameters() if not is_spent(p.grad))
    for tensor in (*model.parameters(), *model.buffers()):
        unregister(materialize(tensor))
    return model
