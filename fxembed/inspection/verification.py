"""`verify`: the transformed computation against the model's own."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ..compiler.capture import captured_methods
from ..compiler.dry_run import captured_afresh, preserve_state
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

    culprit: the first pass with which it does, or "capture" or "inductor"; None if none is to blame.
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


def verify(
    model: nn.Module | Callable[..., Any], /, *args: Any, tolerance: float | None = None, **kwargs: Any
) -> Verification:
    """Check outputs, buffers and gradients against the untransformed model's, from the same random state.

        fxembed.verify(model, *batch)
        fxembed.verify(model.loss, *batch)

    On a mismatch it raises `MismatchError`, which names the first pass that causes it. The model need not
    be transformed, and is left as it was. With sharded tables every rank must call it, and needs room for
    the whole of them. A pruned table counts as one in which each id has the row that it has now.

    tolerance: the relative error allowed. By default 1e-4, or more with half precision; and for gradients,
        also as much as rounding changes the untransformed model's own.
    """
    call = ModelCall.of(model, args, kwargs, "verify")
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
    if not problems:
        names = [name for name, value in reference.expected.items() if isinstance(value, Tensor)]
        outputs, gradients = (sum(name.startswith(s) for name in names) for s in ("the output", GRADIENT))
        worst = reference.worst * reference.tolerance if not reference.slack else None
        return Verification(outputs, gradients, reference.tolerance, worst)
    culprit, verdict = find_culprit(reference, options)
    more = [f"and {len(problems) - _MOST_LISTED:,} more"] if problems[_MOST_LISTED:] else []
    message = "\n  ".join([f"{verdict}:", *problems[:_MOST_LISTED], *more])
    raise MismatchError(message, culprit) from reference.error
