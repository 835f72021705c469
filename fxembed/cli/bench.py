import copy
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..api.transform import restore, transform
from ..inspection.comparison import flatten
from ..inspection.explaining import explain
from ..inspection.summary import headline
from ..optim.rules import RULES
from ..tables.init import on_meta
from ..tables.modules import table_modules
from ..tables.weight import wrapped_weights
from ..torch_internals import own_weight, unwrap
from ..utils.format import counted, near
from . import Result
from .factory import load

_OPTIMIZERS = {kind.__name__: kind for kind, rule in RULES.items() if rule.kernel is not None}
_WARM_UP = 3  # steps, after the first
_RATE = 1e-4  # so low that the weights stay finite


def run(options: Namespace) -> Result:
    """The two take turns, so that a drift in the machine's speed hits both alike."""
    name = next((name for name in _OPTIMIZERS if name.lower() == options.optimizer.lower()), None)
    if name is None:
        raise ValueError(
            f"There is no optimizer {options.optimizer!r}. {near(options.optimizer, _OPTIMIZERS)}"
        )
    model, args, kwargs = load(*options.factory)
    if on_meta(model):
        raise ValueError("The model is on `meta`, so there is nothing to time. Build it on a real device.")
    if any(weight.store.maps_ids for weight in wrapped_weights(model)):
        raise ValueError(
            "The model is pruned or dynamic, so no plain model computes the same. Return it untransformed."
        )
    if options.threads:
        torch.set_num_threads(options.threads)
    plain = restore(unwrap(model))
    fused = transform(copy.deepcopy(plain), kernel=options.kernel, compile=options.compile)
    models = {"plain": plain, "fxembed": fused}
    steps = {key: _step(each, _OPTIMIZERS[name], args, kwargs) for key, each in models.items()}
    turns = [[step() for step in steps.values()] for _ in range(1 + _WARM_UP + options.steps)]

    times = {}
    for key, column in zip(steps, zip(*turns)):
        low, median, high = np.percentile(column[-options.steps :], [25, 50, 75]).tolist()
        times[key] = {"median_ms": median, "quartiles_ms": [low, high], "first_step_ms": column[0]}
    speedup, report = times["plain"]["median_ms"] / times["fxembed"]["median_ms"], explain(fused).to_dict()
    device, threads = str(next(plain.parameters()).device), torch.get_num_threads()
    lines = [
        f"Forward, backward and {name}, on {device} with {counted(threads, 'thread')}. "
        f"Medians of {counted(options.steps, 'step')}:",
        *(
            f"  {key:8}{t['median_ms']:9.2f} ms   quartiles {t['quartiles_ms'][0]:.2f} to "
            f"{t['quartiles_ms'][1]:.2f}, first step {t['first_step_ms'] / 1e3:.2f} s"
            for key, t in times.items()
        ),
        f"fxembed is {speedup:.2f} times as fast{'' if speedup >= 1 else ', so slower'}: {headline(report)}.",
        *(f"Left alone: {finding['reason']}. {finding['advice']}." for finding in report["findings"][:3]),
    ]
    settings = {"optimizer": name, "device": device, "threads": threads, "steps": options.steps}
    return Result("\n".join(lines), {**times, "speedup": speedup, **settings, "findings": report["findings"]})


def _optimizers(model: nn.Module, kind: Any) -> list[torch.optim.Optimizer]:
    """SparseAdam takes the sparse tables alone, and leaves the rest to Adam."""
    if kind is not torch.optim.SparseAdam:
        return [kind(model.parameters(), lr=_RATE)]
    sparse = {id(own_weight(module)) for _, module in table_modules(model) if module.sparse}
    if not sparse:
        raise ValueError("SparseAdam needs tables with sparse=True, but this model has none.")
    tables, rest = ([p for p in model.parameters() if (id(p) in sparse) == side] for side in (True, False))
    return [each(given, lr=_RATE) for each, given in ((kind, tables), (torch.optim.Adam, rest)) if given]


def _step(model: nn.Module, kind: Any, args: Any, kwargs: Any) -> Callable[[], float]:
    """One training step, which returns its milliseconds. The loss is the outputs' mean square."""
    optimizers = _optimizers(model, kind)
    devices = {p.device for p in model.parameters() if p.is_cuda}

    def step() -> float:
        start = time.perf_counter()
        for optimizer in optimizers:
            optimizer.zero_grad()
        outputs = [t for _, t in flatten(model(*args, **kwargs)) if isinstance(t, Tensor) and t.requires_grad]
        if not outputs:
            raise ValueError("No output of the model has a gradient, so there is no training step to time.")
        torch.autograd.backward([output.float().square().mean() for output in outputs])
        for optimizer in optimizers:
            optimizer.step()
        for device in devices:
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) * 1e3

    return step
