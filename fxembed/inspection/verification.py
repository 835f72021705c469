"""`verify`: the transformed computation against the model's own."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..compiler.capture import captured_methods
from ..compiler.dry_run import captured_afresh, preserve_state
from ..optim.rules import parameters_of
from ..tables.init import on_meta
from ..torch_internals import compiled_wrapper
from ..utils.format import counted
from .bisect import find_culprit
from .call import ModelCall
from .comparison import GRADIENT
from .facts import options_of
from .reference_run import ReferenceRun

_MOST_LISTED = 5


class MismatchError(AssertionError):
    """The transformed model computes something else.

    culprit: the first pass with which it does, or "capture", "inductor" or "optimizer"; or None.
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
    stepped: bool = False  # whether an optimizer's step was compared

    def __str__(self) -> str:
        how = f"to within {self.worst:.1e}" if self.worst else "exactly"
        if self.worst is None:
            how = "as closely as it matches itself under other rounding"
        compared = f"{counted(self.outputs, 'output')} and {counted(self.gradients, 'gradient')}"
        step = ", and so does a step" if self.stepped else ""
        return f"fxembed: {compared} match the untransformed model {how}{step}"


def verify(
    model: nn.Module | Callable[..., Any],
    /,
    *args: Any,
    tolerance: float | None = None,
    optimizer: Any = ...,
    **kwargs: Any,
) -> Verification:
    """Check outputs, buffers and gradients against the untransformed model's, from the same random state.

        fxembed.verify(model, *batch)
        fxembed.verify(model.loss, *batch, optimizer=optimizer)

    On a mismatch it raises `MismatchError`, which names the first pass that causes it. The model need not
    be transformed, and is left as it was. With sharded tables every rank must call it, and needs room for
    the whole of them. A pruned table counts as one in which each id has the row that it has now.

    tolerance: the relative error allowed. By default 1e-4, or more with half precision; and for gradients,
        also as much as rounding changes the untransformed model's own.
    optimizer: also compare its next step, which is taken on copies. A method that takes it gets it too.
    """
    call = ModelCall.of(model, args, kwargs, "verify")
    if is_passed_on := optimizer is not ... and call.takes("optimizer", optimizer):
        kwargs["optimizer"] = optimizer
    optimizer = _to_step(call.model, optimizer, is_passed_on)
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance= takes a number from 0 to below 1, but got {tolerance!r}.")
    compiled, model = compiled_wrapper(model) if call.method is None else None, call.model
    if on_meta(model):
        raise ValueError("A model on `meta` has no values to compare. Call `fxembed.transform` on it first.")
    call.prepare("verify")
    if compiled is not None and not captured_methods(model):  # only a call tells the options of its backend
        with preserve_state(model, args, kwargs):
            compiled(*args, **kwargs)
    options = options_of(model)
    if options.inductor is not None or compiled is not None:  # or its dropout would draw other numbers
        options = replace(options, inductor={**(options.inductor or {}), "fallback_random": True})

    reference = ReferenceRun(call, tolerance)
    as_it_is = bool(captured_methods(model)) and options.inductor is None
    with nullcontext() if as_it_is else captured_afresh(model, options, call.method):
        problems = reference.run()
        in_step = None
        if not problems and optimizer is not None:
            with suppress(Exception) if is_passed_on else nullcontext():  # it may be for the method alone
                in_step = reference.step(optimizer)
    if in_step:
        verdict = f"The gradients match, but the fused step differs from {type(optimizer).__name__}'s own"
        raise MismatchError(_listed(verdict, in_step), "optimizer")
    if not problems:
        names = [name for name, value in reference.expected.items() if isinstance(value, Tensor)]
        outputs, gradients = (sum(name.startswith(s) for name in names) for s in ("the output", GRADIENT))
        worst = reference.worst * reference.tolerance if reference.noise is None else None
        return Verification(outputs, gradients, reference.tolerance, worst, in_step is not None)
    culprit, verdict = find_culprit(reference, options)
    raise MismatchError(_listed(verdict, problems), culprit) from reference.error


def _to_step(model: nn.Module, given: Any, is_passed_on: bool) -> Optimizer | None:
    if isinstance(given, Optimizer) and not set(parameters_of(given)).isdisjoint(model.parameters()):
        return given
    if is_passed_on or given is ... or given is None:
        return None
    if isinstance(given, Optimizer):
        raise ValueError("optimizer= has none of this model's parameters.")
    raise TypeError(f"optimizer= takes a torch.optim.Optimizer, but got {given!r}.")


def _listed(verdict: str, problems: list[str]) -> str:
    more = [f"and {len(problems) - _MOST_LISTED:,} more"] if problems[_MOST_LISTED:] else []
    return "\n  ".join([f"{verdict}:", *problems[:_MOST_LISTED], *more])
