"""What stands in a graph for a regroup, and its backward."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_internals
from ..kernels import regroup as kernels
from ..kernels.regroup import RegroupJob, RegroupPlan, Run
from ..torch_internals.graphs import GraphCall
from .autograd import is_shared_freely

_PLAIN = (Tensor, nn.Parameter)
_MOST_CALLS = 16


@dataclass
class RegroupOutcome:
    """A regroup's entry in the report."""

    widths: tuple[int, ...]  # of its outputs
    pieces: int
    done_by: str | None  # "lookup" or "node"; None if it runs as written
    reason: str | None = None  # why the lookup does not do it
    kernel: str | None = None  # the node's, for the last new shape
    kernel_reason: str | None = None

    def __str__(self) -> str:
        what = f"Regroup of {self.pieces} pieces into widths {', '.join(map(str, self.widths))}"
        if self.done_by == "lookup":
            return f"{what}: gone, since the lookup writes each group"
        if self.done_by is None:
            return f"{what}: as written, since {self.reason}"
        return f"{what}: one node, since {self.reason}. Its kernel is {self.kernel!r}: {self.kernel_reason}"


class Regroup(GraphCall):
    """Copies columns from many tensors to many fresh ones. The first `lead` axes of each count as its rows.

    shapes: of each output's row.
    reach: for each output, the inputs that get a gradient whenever it does, if only one of zeros.
    """

    def __init__(
        self,
        plan: RegroupPlan,
        shapes: Sequence[Sequence[int]],
        dtype: torch.dtype,
        reach: Sequence[Collection[int]],
        lead: int = 1,
        kernel: str = "auto",
        outcome: RegroupOutcome | None = None,
    ) -> None:
        super().__init__()
        self.plan, self.shapes, self.dtype, self.reach, self.lead = plan, shapes, dtype, reach, lead
        self.kernel = kernel
        self.outcome = outcome or RegroupOutcome(tuple(map(math.prod, shapes)), len(plan.terms), "node")
        self._calls: dict[object, _RegroupCall] = {}

    def extra_repr(self) -> str:
        return f"inputs={len(self.plan.sources)}, outputs={len(self.shapes)}, pieces={len(self.plan.terms)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_calls": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_calls": {}})

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch_internals.profiled("fxembed::regroup"):
            # The kernels trust addresses and sizes, so the key has all that `_prepare` looks at.
            key = tuple([(x.shape, x.dtype, x.device, x.requires_grad, type(x)) for x in inputs])
            call = self._calls.get(key) or self._prepare(key, inputs)
            if call.mixed:
                inputs = tuple(x.to(self.dtype) for x in inputs)
            if call.trained and torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
                return _through_autograd(call, inputs)
            return call.run(inputs)

    def _prepare(self, key: object, inputs: Sequence[Tensor]) -> _RegroupCall:
        rows, device = inputs[0].shape[: self.lead], inputs[0].device
        found = [(x.shape[: self.lead], math.prod(x.shape[self.lead :]), x.device) for x in inputs]
        if found != [(rows, sum(pieces), device) for pieces in self.plan.sources]:
            raise ValueError(
                f"A regroup needs tensors of widths {[sum(pieces) for pieces in self.plan.sources]} with the "
                f"same rows and device, but got {[(list(x.shape), str(x.device)) for x in inputs]}."
            )
        mixed = len({x.dtype for x in inputs}) > 1
        shapes = [(*rows, *shape) for shape in self.shapes]
        job = RegroupJob(self.plan, shapes, device, self.dtype if mixed else inputs[0].dtype, self.dtype)
        plain = all(type(x) in _PLAIN for x in inputs)
        name, why = kernels.choose(self.kernel, job) if plain else ("split_cat", "given a tensor subclass")
        self.outcome.kernel, self.outcome.kernel_reason = name, why
        trained = {at for at, x in enumerate(inputs) if x.requires_grad}
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls[key] = call = _RegroupCall(
            job,
            name,
            kernels.load(name).prepare(job),
            mixed,
            [x.shape for x in inputs],
            bool(trained),
            reach := [trained.intersection(reached) for reached in self.reach],
            set.union(*reach) - set.intersection(*reach),
        )
        return call


@dataclass(frozen=True)
class _RegroupCall:
    job: RegroupJob
    kernel: str
    run: Run
    mixed: bool  # whether the inputs differ in dtype
    shapes: list[torch.Size]  # of the inputs
    trained: bool
    reach: list[set[int]]  # without the inputs that need no gradient
    uneven: set[int]  # the inputs that only some of the outputs reach
    _backwards: dict[object, tuple[list[int], Run]] = field(default_factory=dict)

    def backward(self, given: tuple[int, ...], kernel: str) -> tuple[list[int], Run]:
        """The inputs that get a gradient from these outputs, and the function that works them out."""
        if (given, kernel) not in self._backwards:
            job, wanted = self.job, sorted(set().union(*(self.reach[at] for at in given)))
            if (key := ("backward", given, *wanted)) not in job.plan.cache:
                job.plan.cache[key] = job.plan.backward(given, wanted)
            shapes = [self.shapes[at] for at in wanted]
            job = RegroupJob(job.plan.cache[key], shapes, job.device, job.dtype, job.source_dtype)
            self._backwards[given, kernel] = wanted, kernels.load(kernel).prepare(job)
        return self._backwards[given, kernel]


def _through_autograd(call: _RegroupCall, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """One output's backward must not visit, and so free, the graph behind another's inputs."""
    if not (apart := {at for at in call.uneven if not is_shared_freely(inputs[at])}):
        return _RegroupFunction.apply(call, None, *inputs)
    groups = defaultdict(set)
    for at, reached in enumerate(call.reach):
        groups[frozenset(reached & apart)].add(at)
    with torch.no_grad():
        outputs = call.run(inputs)
    for own, places in groups.items():
        attached = [x.detach() if at in apart and at not in own else x for at, x in enumerate(inputs)]
        share = [output if at in places else None for at, output in enumerate(outputs)]
        results = _RegroupFunction.apply(call, share, *attached)
        outputs = [result if at in places else outputs[at] for at, result in enumerate(results)]
    return outputs


class _RegroupFunction(torch.autograd.Function):
    """`share`: if several nodes serve the call, this one's outputs, with None for the others'."""

    @staticmethod
    def forward(ctx: Any, call: _RegroupCall, share: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call, outputs = call, share or call.run(inputs)
        ctx.set_materialize_grads(False)
        if not all(call.reach):
            ctx.mark_non_differentiable(
                *(out for out, reached in zip(outputs, call.reach) if out is not None and not reached)
            )
        return tuple(outputs)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, given, present = ctx.call, [], []
        kernel = "split_cat" if torch.is_grad_enabled() else call.kernel  # for `create_graph`
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                given.append(at)
                present.append(gradient := gradient.to_dense() if gradient.is_sparse else gradient)
                if not torch_internals.has_memory(gradient):
                    kernel = "split_cat"
        results: list[Tensor | None] = [None] * (2 + len(call.shapes))
        if given:
            with torch_internals.profiled("fxembed::regroup"):
                wanted, run = call.backward(tuple(given), kernel)
                for at, result in zip(wanted, run(present)):
                    results[2 + at] = result
        return tuple(results)


class Permute(GraphCall):
    """Stands for one of FBGEMM's permute operators where the order is in tensors, and so may change."""

    def __init__(self, operator: Callable[..., Any], kernel: str, outcome: RegroupOutcome) -> None:
        super().__init__()
        self.operator, self.kernel, self.outcome = operator, kernel, outcome
        self._last: list[Any] = [None, None, None]  # a key, what it refers to, and the `Regroup`

    def forward(self, values: Tensor | Sequence[Tensor], *order: Any) -> Any:
        inputs = [values] if isinstance(values, Tensor) else values
        key = [*map(_contents, order), *((x.shape[1], x.dtype) for x in inputs)]
        known, _, regroup = self._last
        if key != known:
            widths = [x.shape[1] for x in inputs]
            columns = permuted_columns(self.operator, widths, isinstance(values, Tensor), order)
            plan, shapes = RegroupPlan.of(widths, columns), [c.shape for c in columns]
            reach = [range(len(inputs))] * len(columns)
            regroup = Regroup(plan, shapes, inputs[0].dtype, reach, 1, self.kernel, self.outcome)
            self.outcome.pieces, self._last[:] = len(plan.terms), (key, order, regroup)
        outputs = regroup(*inputs)
        return outputs[0] if isinstance(values, Tensor) else list(outputs)


def permuted_columns(
    operator: Callable[..., Any], widths: Sequence[int], single: bool, order: Sequence[Any]
) -> list[np.ndarray]:
    """What one of FBGEMM's operators does, found by running it on one row of column numbers."""
    rows = torch.arange(sum(widths), dtype=torch.float32, device="cpu")[None].split(list(widths), 1)
    with torch.autocast("cpu", enabled=False):
        results = operator(
            rows[0] if single else rows, *(x.cpu() if isinstance(x, Tensor) else x for x in order)
        )
    return [result[0].long().numpy() for result in ([results] if single else results)]


def _contents(argument: Any) -> object:
    if not isinstance(argument, Tensor):
        return argument
    if argument.is_cpu or argument.is_inference():
        return argument.cpu().numpy().tobytes()
    return id(argument), torch_internals.version(argument)  # reading it would wait for the device


def tie(outputs: Sequence[Tensor], holds: Sequence[int], reach: Sequence[int]) -> Sequence[Tensor]:
    """Return a batched call's outputs, having seen to it that some gradients are zeros rather than None.

    A table that was joined with others gets a gradient even if its columns were never used, and optimizers
    tell the two apart. For each output, `holds` and `reach` are sets of lookups, as bits: those that it
    holds, and those that get a gradient whenever it does.
    """
    groups: dict[int, list[int]] = {}  # of outputs that have nothing to do with the rest, by their lookups
    for at, output in enumerate(outputs):
        if output.requires_grad:
            met = [lookups for lookups in groups if lookups & reach[at]]
            places = [place for lookups in met for place in groups.pop(lookups)]
            groups[functools.reduce(int.__or__, met, reach[at])] = [*places, at]
    for places in groups.values():
        if len(places) > 1:
            _Tie.apply([(holds[at], reach[at]) for at in places], *(outputs[at] for at in places))
    return outputs


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sets: list[tuple[int, int]], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.sets, ctx.shapes = sets, [output.shape for output in outputs]
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*outputs)  # or they would become views, which the model could not write to
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        results, given = list(gradients), [pair for pair, g in zip(ctx.sets, gradients) if g is not None]
        reached = functools.reduce(int.__or__, (reach for _, reach in given), 0)
        missing = functools.reduce(lambda rest, pair: rest & ~pair[0], given, reached)
        for at, ((holds, _), shape) in enumerate(zip(ctx.sets, ctx.shapes)):
            if holds & missing and not holds & ~reached:
                like = next(gradient for gradient in gradients if gradient is not None)
                results[at], missing = like.new_zeros(shape[1:]).expand(shape), missing & ~holds
        return None, *results
