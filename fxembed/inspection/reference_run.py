"""One batch through the transformed model and through its own code, and what differs, on any rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..compiler.backend import NotFusedError, Options
from ..compiler.dry_run import captured_afresh
from ..compiler.saved_state import contents
from ..kernels import UnsupportedError
from ..optim.rules import parameters_of
from ..sharding.group import together
from ..tables.table import group_of
from ..tables.weight import is_wrapped, read
from ..torch_internals import is_plain
from .call import ModelCall
from .comparison import GRADIENT, LAYOUT, ROUNDING, TOLERANCES, Noise, differences, measure_noise, observe
from .optimizer_step import step_differences


class ReferenceRun:
    """One batch, and what the model's own code makes of it."""

    def __init__(self, call: ModelCall, tolerance: float | None) -> None:
        self.call, self.model = call, (model := call.model)
        self.sharded: dict[str, Any] = {name: p for name, p in model.named_parameters() if _can_be_whole(p)}
        self._group = group_of(model)
        self.expected = self.on_whole_tables()
        self._precision = self._least_precise_dtype()
        self.tolerance = TOLERANCES[self._precision] if tolerance is None else tolerance
        self._given = tolerance
        self.noise: Noise | None = None  # once something has differed
        self.worst, self.error = 0.0, None

    def on_whole_tables(
        self, options: Options | None = None, nudge: float = 0, seed: int = 0
    ) -> dict[str, Any]:
        """What it gives with no table sharded or pruned; and untransformed, unless there are options."""
        model = self.model
        with (
            captured_afresh(model, options, self.call.method),
            _whole_tables(self.call),
            _nudged(model, nudge, seed),
            together(self._group),
        ):
            try:
                with torch.compiler.set_stance("force_eager") if options is None else nullcontext():
                    seen = observe(self.call)
            except Exception as caught:
                if options is None:
                    caught.add_note("This was raised while fxembed.verify ran the untransformed model.")
                raise
        for name, weight in self.sharded.items():
            if (key := f"{GRADIENT}{name!r}") in seen:
                store = weight.store
                whole = weight.local.new_zeros(weight.shape) if seen[key] is None else seen[key]
                if (rows := store.row_of_each_id()) is not None:  # ids that share a row add to its gradient
                    whole = whole.new_zeros(store.placement.shape).index_add_(0, rows.to(whole.device), whole)
                store.all_reduce(whole := whole.contiguous(), torch.distributed.ReduceOp.SUM)
                seen.pop(f"{LAYOUT}{name!r}", None)  # a part's is dense, even with sparse=True
                seen[key] = store.block.of(whole) / (store.group.size if store.group else 1)
        return seen

    def run(self) -> list[str]:
        """What differs with the model as it is now, on any rank."""
        try:
            seen = observe(self.call)
        except Exception as error:
            self.error = self.error or error  # type: ignore[assignment]
            if isinstance(error, NotFusedError | UnsupportedError):
                raise
            headline = str(error).strip().partition("\n")[0]
            return self._pooled([f"it raises {type(error).__name__}: {headline}"])
        return self.compare(seen)

    def step(self, optimizer: Optimizer) -> list[str]:
        """What differs in the optimizer's step on this batch, on any rank."""
        found: list[list[str]] = []

        def compare_once(stepped: Optimizer | None) -> None:
            if not found and (stepped is None or not own.isdisjoint(parameters_of(stepped))):
                found.append(step_differences(self.model, optimizer, self._given))

        own = set(parameters_of(optimizer))
        observe(self.call, compare_once)
        return self._pooled(found[0])

    def compare(self, seen: dict[str, Any]) -> list[str]:
        for name in self.sharded:  # whether a part has a gradient depends on the other ranks' batches
            if seen.get(key := f"{GRADIENT}{name!r}") is None and key in self.expected:
                seen[key] = torch.zeros_like(self.expected[key])
        found = differences(seen, self.expected, self.tolerance, self.noise or Noise())
        self.worst = max(difference.excess for difference in found)
        problems = self._pooled([difference.text for difference in found if difference.excess > 1])
        if problems and self.noise is None:
            # Rounding may take a value across a kink such as ReLU's, where gradients jump. See how far.
            size = ROUNDING[self._precision]
            runs = (self.on_whole_tables(None, sign * size, seed) for seed in range(2) for sign in (1, -1))
            noise = measure_noise(runs, self.expected)
            self.noise = noise if self._given is None else noise._replace(slack={})
            return self.compare(seen)
        return problems

    def _pooled(self, problems: list[str]) -> list[str]:
        if self._group is None or self._group.size == 1:
            return problems
        return [
            f"on rank {r}, {text}" for r, texts in enumerate(self._group.gather(problems)) for text in texts
        ]

    def _least_precise_dtype(self) -> torch.dtype:
        tensors = [*self.model.parameters(), *(v for v in self.expected.values() if isinstance(v, Tensor))]
        dtypes = {t.dtype for t in tensors} | {w.store.exchange_dtype for w in self.sharded.values()}
        for device in {t.device.type for t in tensors}:
            dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        return next(dtype for dtype in TOLERANCES if dtype in dtypes | {torch.float32})


def _can_be_whole(weight: Any) -> bool:
    """A dynamic table stays as it is, and torch's own lookups read it by id."""
    return is_wrapped(weight) and not weight.store.takes_any_id


@contextmanager
def _whole_tables(call: ModelCall) -> Iterator[None]:
    model = call.model
    wholes = {id(w): nn.Parameter(read(w), w.requires_grad) for w in model.parameters() if _can_be_whole(w)}
    with ExitStack() as stack:
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(p) in wholes:
                    stack.callback(setattr, module, name, p)
                    setattr(module, name, wholes[id(p)])
        for value in contents(model, [*call.args, *call.kwargs.values()]) if wholes else ():
            for group in value.param_groups if isinstance(value, Optimizer) else ():
                stack.callback(group.update, params=group["params"])
                group["params"] = [wholes.get(id(p), p) for p in group["params"]]
        yield


@contextmanager
def _nudged(model: nn.Module, size: float, seed: int) -> Iterator[None]:
    """Each value of each parameter, larger or smaller by that share."""
    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as stack:
        for p in model.parameters() if size else ():
            if p.is_floating_point() and is_plain(p):
                signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
                stack.callback(setattr, p, "data", p.data)
                p.data = p.data + p.data * signs.to(p) * size
        yield
