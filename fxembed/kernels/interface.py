"""What a kernel back end does, and the values that pass through it.

A training step calls a back end four times, however many tables there are:

    pack     the caller's ids  -> Bags          a checked, private copy
    lookup   Bags, tables      -> outputs       pooled, and laid out as the model wants them
    gather   output gradients  -> BagGradients  private, with one row per bag
    update   BagGradients      -> tables        at `optimizer.step()`, each row once

An unpooled lookup is a lookup of bags that hold one id each.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from . import buffers

TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ID_DTYPES = (torch.int32, torch.int64)
NO_PADDING = -1
ANY_ID = -1  # in place of a feature's `rows`, for `pack` alone


class Pooling(enum.IntEnum):
    NONE = 0  # a sum that counts the padding row too, so with one id to a bag, no pooling at all
    SUM = 1
    MEAN = 2


class Feature(NamedTuple):
    """One lookup in one table.

    Each output counts as a matrix. A row of it holds `run` of this feature's bags side by side, so
    bag `b` goes to row `b // run`, from column `column + b % run * width` on.
    """

    table: int  # position among the call's tables
    rows: int
    width: int
    pooling: Pooling
    padding: int  # this id gives no gradient, even if it is NO_PADDING, and is left out of SUM and MEAN
    bags: int
    output: int  # position among the call's outputs
    column: int = 0
    run: int = 1


@dataclass(frozen=True, eq=False)
class Layout:
    """A batched call at one batch size. It is reused from step to step."""

    names: tuple[str, ...]  # of the tables, for errors
    features: tuple[Feature, ...]
    shapes: tuple[tuple[int, ...], ...]  # of the outputs
    matrices: tuple[tuple[int, int], ...]  # the same outputs, as rows and columns
    device: torch.device
    dtype: torch.dtype
    # Whether its `Inputs` always have the same dtypes and strides, with None and repeats at the same places.
    has_one_form: bool = False
    cache: dict[Any, Any] = field(default_factory=dict)  # for what back ends derive from the above

    @cached_property
    def offset_starts(self) -> np.ndarray:
        """Where each feature starts in `Bags.offsets`, then the total."""
        return starts([f.bags + 1 for f in self.features])

    @cached_property
    def value_starts(self) -> np.ndarray:
        """Where each feature starts in `BagGradients.values`, on a cache line, then the total."""
        return starts([-(-f.bags * f.width // 16) * 16 for f in self.features])

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """Of `Bags.offsets` and of `BagGradients.values`."""
        return int(self.offset_starts[-1]), int(self.value_starts[-1])

    def empty_outputs(self) -> list[Tensor]:
        return [buffers.empty(shape, self.dtype, self.device) for shape in self.shapes]


class Inputs(NamedTuple):
    """The caller's tensors, one entry per feature, with any strides. They are only ever read."""

    ids: Sequence[Tensor]  # int32 or int64, of any shape
    # One start per bag, and perhaps the end of the last. None: the ids divide evenly among the bags.
    offsets: Sequence[Tensor | None]
    weights: Sequence[Tensor | None]  # per-sample weights, shaped as the ids, in the tables' dtype


@dataclass(eq=False)
class Bags:
    """The inputs of all features, one feature after another."""

    layout: Layout
    ids: Tensor  # int64
    id_starts: np.ndarray  # where each feature starts in `ids` and `weights`, then the total
    offsets: Tensor  # int64; `bags + 1` for each feature, counted from that feature's first id
    weights: Tensor | None  # float32; undefined for the features that are not `weighted`
    weighted: Sequence[bool]

    @classmethod
    def empty(cls, layout: Layout, inputs: Inputs) -> Bags:
        counts, last = list(map(Tensor.numel, inputs.ids)), layout.cache.get("counts")
        if last is None or last[0] != counts or not layout.has_one_form:
            weighted = last[3] if last and layout.has_one_form else [w is not None for w in inputs.weights]
            last = layout.cache["counts"] = counts, sum(counts), starts(counts), weighted, any(weighted)
        (_, count, id_starts, weighted, has_weights), device = last, layout.device
        return cls(
            layout,
            buffers.empty((count,), torch.int64, device),
            id_starts,
            buffers.empty(layout.sizes[:1], torch.int64, device),
            buffers.empty((count,), torch.float32, device) if has_weights else None,
            weighted,
        )

    def of(self, feature: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Views of one feature's ids, offsets and weights."""
        ids = slice(*self.id_starts[feature : feature + 2])
        offsets = slice(*self.layout.offset_starts[feature : feature + 2])
        weights = self.weights[ids] if self.weights is not None and self.weighted[feature] else None
        return self.ids[ids], self.offsets[offsets], weights


class BagGradients:
    """The gradient of each bag's sum: that of the output, divided by the bag's size if it is a mean."""

    # The outputs' gradients, for as long as a back end reads those in place of `values`.
    matrices: Sequence[Tensor | None] = ()

    def __init__(self, bags: Bags, values: Tensor) -> None:
        """`values` are float32, and undefined for the features whose output had no gradient."""
        self.bags, self.values = bags, values

    @staticmethod
    def empty(bags: Bags) -> BagGradients:
        return BagGradients(bags, buffers.empty(bags.layout.sizes[1:], torch.float32, bags.layout.device))

    def of(self, feature: int) -> Tensor:
        """A view of one feature's values, `[bags, width]`."""
        f, start = self.bags.layout.features[feature], self.bags.layout.value_starts.item(feature)
        return self.values.as_strided((f.bags, f.width), (f.width, 1), self.values.storage_offset() + start)


# One feature of one backward pass. A table's gradient is the sum of its pieces.
Piece = tuple[BagGradients, int]


def sum_of_bags(rows: int, ids: Tensor, offsets: Tensor, weights: Tensor | None, values: Tensor) -> Piece:
    """A piece for a table of so many rows, from each bag's gradient in float32."""
    feature = Feature(0, rows, values.shape[1], Pooling.SUM, NO_PADDING, len(values), 0)
    layout = Layout(
        ("",), (feature,), (values.shape,), ((len(values), feature.width),), values.device, values.dtype
    )
    bags = Bags(layout, ids, starts([len(ids)]), offsets, weights, [weights is not None])
    return BagGradients(bags, values.view(-1)), 0


class Rule(enum.IntEnum):
    """How a row moves. With `g = sign * gradient + l2 * w`, each sets `w = shrink * w - lr * step`."""

    SGD = 0  # step = g
    ADAGRAD = 1  # s += g**2; step = g / (sqrt(s) + eps)
    ROW_WISE_ADAGRAD = 2  # the same with mean(g**2), and one s to a row
    ADAM = 3  # m += rate1 * (g - m); v += rate2 * (g**2 - v); step = m / (sqrt(v) + eps)
    ROW_WISE_ADAM = 4  # the same with mean(g**2), and one v to a row
    # These move the rows that do not occur by their nature, so `update` has them only for a table that lags.
    MOMENTUM = 5  # b = momentum * b + rate1 * g; step = b
    NESTEROV = 6  # the same, with step = g + momentum * b
    AMSGRAD = 7  # as Adam, with the largest v so far, a third state, under the root
    RMSPROP = 8  # v as in Adam; step = g / (sqrt(v) + eps); given momentum, step = b = momentum * b + step
    CENTERED_RMSPROP = 9  # the same with v - a**2 under the root, where a += rate2 * (g - a), a last state


ROW_RULES = tuple(Rule)[: Rule.MOMENTUM]
SWEEP_RULES = tuple(rule for rule in Rule if not rule.name.startswith("ROW_WISE"))


class Settings(NamedTuple):
    """The numbers in a `Rule`. Adam's bias corrections are folded into `lr` and `eps`.

    Off the CPU, `lr` may be a float64 tensor of one value on the table's device. Then so may the others.
    """

    lr: float
    eps: float = 0.0
    rate1: float = 0.0  # 1 - beta1
    rate2: float = 0.0  # 1 - beta2
    l2: float = 0.0
    shrink: float = 1.0
    sign: float = 1.0
    momentum: float = 0.0
    step: float = 1.0  # Adam's count, which no kernel needs


ADD = Settings(lr=-1.0)  # with `Rule.SGD`, this adds the gradient to a matrix


class Target(NamedTuple):
    """One table's part in an update. All tensors are contiguous."""

    weight: Tensor
    pieces: Sequence[Piece]
    settings: Settings
    state: tuple[Tensor, ...] = ()  # in the order of the rule's formula; float32, or the table's dtype
    seed: int = 0  # under 2**31. Unless it is 0, a 16-bit table is rounded stochastically
    # More of the gradient, for `sweep` alone: a matrix like the weight, and a regulariser's
    # `sign(w) * (slopes[0] + slopes[1] * |w| + slopes[2] * |w|**2 + slopes[3] * |w|**3)`.
    dense: Tensor | None = None
    slopes: Sequence[float] = (0.0, 0.0, 0.0, 0.0)


@dataclass(eq=False)
class Targets(Sequence[Target]):
    """Those of a step that is repeated, by column. `cache` is for what back ends derive from them.

    It holds while nothing changes but `settings` and `sources`, which keep their numbers of features.
    """

    weights: Sequence[Tensor]
    states: Sequence[Sequence[Tensor]]  # for each of the rule's
    settings: Sequence[Settings]
    sources: Sequence[BagGradients]
    places: Sequence[Sequence[tuple[int, int]]]  # each table's pieces: which source, and which feature
    cache: dict[Any, Any]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, at: Any) -> Any:
        pieces = [(self.sources[source], index) for source, index in self.places[at]]
        return Target(self.weights[at], pieces, self.settings[at], tuple([s[at] for s in self.states]))


class Backend(Protocol):
    """All tensors in one call share a device, and all tables a dtype. Arithmetic is in float32."""

    name: str
    sweeps: bool  # whether its `sweep` beats torch's step on a dense gradient

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """A reason that the user can act on, or None if such tables can run here."""

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        """Copy the inputs, and raise for a bad id or offset as `validation.validate` does.

        A device that runs ahead of the host may raise later instead, by the first `pack` after the
        next `update`. Until then the bad entries touch no memory, and updates change nothing.
        """

    def check(self) -> None:
        """Wait for the checks that `pack` left running, and raise what they found."""

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        """Pool each bag into its place in fresh outputs."""

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None], owned: bool = False) -> BagGradients:
        """Collect each bag's gradient from those of the outputs, which may have any strides.

        `owned`: nothing else can reach them, so they may be kept in place of a copy.
        """

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        """The gradient of `Bags.weights`, defined where the weights and the values both are."""

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        """Apply the rule once to each row that occurs, with its summed gradient, deterministically.

        The targets are distinct tables whose states have like dtypes. Their pieces may stem from
        different calls.
        """

    def sweep(self, rule: Rule, targets: Sequence[Target]) -> None:
        """As `update`, but to every row, with a gradient of 0 where one does not occur.

        It makes one pass over each table. The state has the table's dtype, and there is no `seed`.
        """

    def catch_up(self, jobs: Sequence[Any]) -> None:
        """Apply the steps that rows have missed. See `lagging.py`."""


def starts(sizes: Sequence[int]) -> np.ndarray:
    """Where each item starts when they are laid end to end, then the total."""
    return np.fromiter(accumulate(sizes, initial=0), np.int64, len(sizes) + 1)
