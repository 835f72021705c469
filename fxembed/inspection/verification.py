"""`verify`: the transformed computation against the model's own, and the search for the pass to blame."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import entries
from ..compiler import NotFusedError, Options, name_of_pass
from ..kernels import UnsupportedError
from ..materialise import on_meta
from ..passes import DEFAULT
from ..sharding.tensor import Sharded, logical, part_of, sharded_weights
from ..torch_internals import compiled_wrapper, is_plain, unwrap
from ..undo import captured_afresh, unchanged
from ..words import counted
from .comparison import GRADIENT, differences, observe, spread
from .facts import options_of

_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-4}
_ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-20}  # of a short sum
_MOST_LISTED = 5


class MismatchError(AssertionError):
    """The transformed model computes something else.

    culprit: the first pass with which it does, or "capture", "shard" or "inductor"; None if none is to blame.
    """

    def __init__(self, message: str, culprit: str | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


@dataclass(frozen=True)
class Verification:
    """What `verify` found to agree."""

    outputs: int
    gradients: int
    tolerance: float
    worst: float | None  # the least tolerance that would do; None if the model's own rounding had to count

    def __str__(self) -> str:
        how = f"to within {self.worst:.1e}" if self.worst else "exactly"
        if self.worst is None:
            how = "as closely as it matches itself under other rounding"
        compared = f"{counted(self.outputs, 'output')} and {counted(self.gradients, 'gradient')}"
        return f"fxembed: {compared} match the untransformed model {how}"


def verify(model: nn.Module, /, *args: Any, tolerance: float | None = None, **kwargs: Any) -> Verification:
    """Check outputs, buffers and gradients against the untransformed model's, from the same random state.

        fxembed.verify(model, *batch)

    On a mismatch it raises `MismatchError`, which names the first pass that causes it. The model need not
    be transformed, and is left as it was. With sharded tables every rank must call it, and needs room for
    the whole of them. A pruned table counts as one in which each id has the row that it has now.

    tolerance: the relative error allowed. By default 1e-4, or more with half precision; and for gradients,
        also as much as rounding changes the untransformed model's own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify takes an nn.Module, but got {type(model).__name__}.")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance= takes a number from 0 to below 1, but got {tolerance!r}.")
    compiled, model = compiled_wrapper(model), unwrap(model)
    if on_meta(model):
        raise ValueError("A model on `meta` has no values to compare. Call `fxembed.transform` on it first.")
    if entries(model) and not any(entry.name == "forward" for entry in entries(model)):
        raise ValueError("verify calls the model, but its forward is not among transform's methods=.")
    if compiled is not None and not entries(model):  # only a call tells the options of its backend
        with unchanged(model, args, kwargs):
            compiled(*args, **kwargs)
    options = options_of(model)
    if options.inductor is not None or compiled is not None:  # or its dropout would draw other numbers
        options = replace(options, inductor={**(options.inductor or {}), "fallback_random": True})

    trial = _Trial(model, args, kwargs, tolerance)
    as_it_is = bool(entries(model)) and options.inductor is None
    with nullcontext() if as_it_is else captured_afresh(model, options):
        problems = trial.run()
    if not problems:
        names = [name for name, value in trial.expected.items() if isinstance(value, Tensor)]
        outputs, gradients = (sum(name.startswith(s) for name in names) for s in ("the output", GRADIENT))
        worst = trial.worst * trial.tolerance if not trial.slack else None
        return Verification(outputs, gradients, trial.tolerance, worst)
    culprit, verdict = _blame(trial, options)
    more = [f"and {len(problems) - _MOST_LISTED:,} more"] if problems[_MOST_LISTED:] else []
    message = "\n  ".join([f"{verdict}:", *problems[:_MOST_LISTED], *more])
    raise MismatchError(message, culprit) from trial.error


class _Trial:
    """One batch, and what the model's own code makes of it."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any, tolerance: float | None) -> None:
        self.model, self._call = model, (args, kwargs)
        self.sharded = {name: p for name, p in model.named_parameters() if isinstance(p, Sharded)}
        self._ranks = next((weight.table.ranks for weight in self.sharded.values()), None)
        self.expected = self.untransformed()
        self._precision = self._least_precise_dtype()
        self.tolerance = _TOLERANCES[self._precision] if tolerance is None else tolerance
        self.slack: dict[str, Tensor] | None = None if tolerance is None else {}
        self.worst, self.error = 0.0, None

    def untransformed(self, nudge: float = 0, seed: int = 0) -> dict[str, Any]:
        error, seen = None, {}
        with captured_afresh(self.model, None), _whole_tables(self.model), _nudged(self.model, nudge, seed):
            try:
                with torch.compiler.set_stance("force_eager"):
                    seen = observe(self.model, *self._call)
            except Exception as caught:
                caught.add_note("This was raised while fxembed.verify ran the untransformed model.")
                if self._ranks is None:
                    raise
                error = caught
        if self._ranks is not None:
            self._ranks.raise_together(error)
            for name, weight in self.sharded.items():
                if (key := f"{GRADIENT}{name!r}") in seen:
                    whole = seen[key] if seen[key] is not None else weight.local.new_zeros(weight.shape)
                    if pruned := weight.table.pruned:  # ids that share a row add to its gradient
                        rows = pruned.pruner.row_of_each_id().to(whole.device)
                        whole = whole.new_zeros(weight.table.placement.shape).index_add_(0, rows, whole)
                    self._ranks.all_reduce(whole := whole.contiguous())
                    seen[key] = part_of(whole, weight.table.block) / self._ranks.size
        return seen

    def run(self) -> list[str]:
        """What differs with the model as it is now, on any rank."""
        try:
            seen = observe(self.model, *self._call)
        except Exception as error:
            self.error = self.error or error  # type: ignore[assignment]
            if isinstance(error, NotFusedError | UnsupportedError):
                raise
            headline = str(error).strip().partition("\n")[0]
            return self._pooled([f"it raises {type(error).__name__}: {headline}"])
        return self.compare(seen)

    def compare(self, seen: dict[str, Any]) -> list[str]:
        found = differences(seen, self.expected, self.tolerance, self.slack or {})
        self.worst = max(difference.excess for difference in found)
        problems = self._pooled([difference.text for difference in found if difference.excess > 1])
        if problems and self.slack is None:
            # Rounding may take a value across a kink such as ReLU's, where gradients jump. See how far.
            size = _ROUNDING[self._precision]
            runs = (self.untransformed(sign * size, seed) for seed in range(2) for sign in (1, -1))
            self.slack = spread(runs, self.expected)
            return self.compare(seen)
        return problems

    def _pooled(self, problems: list[str]) -> list[str]:
        if self._ranks is None or self._ranks.size == 1:
            return problems
        return [
            f"on rank {r}, {text}" for r, texts in enumerate(self._ranks.gather(problems)) for text in texts
        ]

    def _least_precise_dtype(self) -> torch.dtype:
        tensors = [*self.model.parameters(), *(v for v in self.expected.values() if isinstance(v, Tensor))]
        dtypes = {t.dtype for t in tensors} | {w.table.exchange_dtype for w in self.sharded.values()}
        for device in {t.device.type for t in tensors}:
            dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
        return next(dtype for dtype in _TOLERANCES if dtype in dtypes | {torch.float32})


def _blame(trial: _Trial, options: Options) -> tuple[str | None, str]:
    """Compile again with no pass, then with one more at a time."""

    def fails(**changes: Any) -> bool:
        with captured_afresh(trial.model, replace(options, **{"strict": False, "inductor": None, **changes})):
            return bool(trial.run())

    if trial.compare(trial.untransformed()):
        return None, "The model does not repeat its own results, even untransformed and from the same seed"
    start = "The transformed model differs from the original"
    if fails(passes=()):
        if trial.sharded:
            return "shard", f"{start} with only the passes that always run, from prune to schedule"
        return "capture", f"{start} as Dynamo captures it, before any pass"
    passes = list(DEFAULT if options.passes is None else options.passes)
    for count, run in enumerate(passes, 1):
        if fails(passes=passes[:count]):
            verdict = f"{start}. The first pass that causes it is {name_of_pass(run)!r}"
            if options.kernel != "reference" and not fails(passes=passes[:count], kernel="reference"):
                verdict += ", through its kernel: kernel='reference' is right"
            return name_of_pass(run), verdict
    if options.inductor is not None:
        return "inductor", f"{start}, but only once Inductor compiles its dense layers"
    return None, f"{start}, but not when it is compiled afresh"


@contextmanager
def _whole_tables(model: nn.Module) -> Iterator[None]:
    wholes = {id(w): nn.Parameter(logical(w), w.requires_grad) for w in sharded_weights(model)}
    with ExitStack() as stack:
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(p) in wholes:
                    stack.callback(setattr, module, name, p)
                    setattr(module, name, wholes[id(p)])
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
