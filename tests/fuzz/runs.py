"""One twin's training: its batches, its loss, and a record of all that can be seen of it."""

import random
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import TableWeight, gather

from .batches import draw_batch


class Run:
    """The plain model's: it takes every rank's batch, and the mean of their losses."""

    def __init__(self, model, case):
        self.model, self.module, self.case = model, getattr(model, "module", model), case
        self.rank = dist.get_rank() if case.ranks > 1 else 0
        self.seen = []
        self.weights = []  # after each step
        self._batches = self._draw_batches()

    def _draw_batches(self):
        loop, draws = self.case.loop, random.Random(self.case.seed)
        for step in loop.steps:
            for size in [*step.sizes, *step.sizes[:1] * bool(step.evaluate)]:
                sizes = [
                    draws.choice([size, size, 0, 3]) if rank and loop.ragged else size
                    for rank in range(self.case.ranks)
                ]
                counts = [draws.choice([0, 1, 5, 3 * n, 3 * n]) if loop.ragged else None for n in sizes]
                yield [draw_batch(draws.getrandbits(32), *shape) for shape in zip(sizes, counts)]

    def forward(self):
        batches = next(self._batches)
        outputs = [self.case.model.call(self.model, *batch) for batch in batches]
        self._see_call(batches[self.rank], outputs[self.rank])
        return outputs

    def _see_call(self, batch, outputs):
        self.see("outputs", outputs)
        self.see("arguments after the call", batch)
        if self.case.ranks == 1:  # DDP makes all of them need a gradient
            self.see("which outputs need a gradient", [output.requires_grad for output in outputs])

    def loss(self, outputs, half):
        """Each element counts differently, so that a permutation shows."""
        total = torch.zeros(())
        for given in outputs:
            for at, output in list(enumerate(given))[
                {"all": slice(None), "even": slice(0, None, 2), "odd": slice(-1, None, -2)}[half]
            ]:
                ramp = torch.arange(output.numel()).view(output.shape) * 0.7 + at
                total = (
                    total
                    + (output.float() * 0.5 + ramp).sin().sum()
                    / max(len(output) if output.dim() else 1, 1) ** 0.5
                )
        return total / len(outputs)

    def overwrite(self, outputs):
        """As a caller may. It shows which of them share memory."""
        if self.case.ranks == 1:  # DDP copies each of them
            for output in outputs[0]:
                output.data.add_(1)
            self.see("outputs that were written to", outputs[0])

    def no_sync(self):
        return nullcontext()

    def see(self, what, value):
        self.seen.append((f"step {len(self.weights)}: {what}", _copied(value)))

    def see_weights(self):
        is_early = self.case.lags and len(self.weights) + 1 < len(self.case.loop.steps)
        self.see("weights", {} if is_early else self.module.state_dict())
        self.weights.append(self.seen[-1][1])

    def first_difference(self, other, tolerance):
        """In words, or None."""
        for (what, actual), (_, expected) in zip(self.seen, other.seen, strict=True):
            if text := _difference(actual, expected, tolerance):
                return what + text
        return None


class TransformedRun(Run):
    def __init__(self, model, case, plain):
        super().__init__(model, case)
        self.plain = plain
        self._batches = (batches[self.rank] for batches in self._batches)
        if case.pipelined:
            self._batches = iter(fxembed.pipeline(model, list(self._batches)))

    def forward(self):
        outputs = self.case.model.call(self.model, *(batch := next(self._batches)))
        self._see_call(batch, outputs)
        return [outputs]

    def no_sync(self):
        return self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else nullcontext()

    def see_weights(self):
        super().see_weights()
        if not self.case.model.exact:  # or the rounding of each step would add up
            self.module.load_state_dict(self.plain.weights[len(self.weights) - 1])

    def finish(self):
        assert next(self._batches, None) is None


def _copied(value):
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return dict(enumerate(map(_copied, value)))
    if isinstance(value, torch.Tensor):
        return (gather(value) if isinstance(value, TableWeight) else value).detach().to_dense().clone()
    return value


def _difference(actual, expected, tolerance):
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return f" has {list(actual)}, not {list(expected)}"
        texts = ((key, _difference(actual[key], expected[key], tolerance)) for key in expected)
        return next((f"[{key!r}]{text}" for key, text in texts if text), None)
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        same = type(actual) is type(expected) and actual == expected
        return None if same else f" is {actual}, not {expected}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f" is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    if not expected.numel():
        return None
    error, size = (actual.double() - expected.double()).abs().max(), expected.double().abs().max()
    allowed = tolerance * max(size, 0.25) if expected.is_floating_point() else 0
    return None if error <= allowed else f" is off by {error:.3g}, in values up to {size:.3g}"
