"""The specification: every kernel in plain PyTorch, one table at a time."""

from collections.abc import Sequence
from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from .interface import (
    ADD,
    NO_PADDING,
    BagGradients,
    Bags,
    Feature,
    Inputs,
    Layout,
    Piece,
    Pooling,
    Rule,
    Target,
)
from .lagging import catch_up
from .validation import validate


class Reference:
    name, sweeps = "reference", False
    catch_up = staticmethod(catch_up)

    def why_unsupported(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def pack(self, layout: Layout, inputs: Inputs) -> Bags:
        bags = Bags.empty(layout, inputs)
        for index, (feature, ids, offsets, weights) in enumerate(zip(layout.features, *inputs)):
            packed_ids, packed_offsets, packed_weights = bags.of(index)
            packed_ids.copy_(ids.flatten())
            if offsets is None:
                size = ids.numel() // max(feature.bags, 1)
                offsets = torch.arange(feature.bags + 1, device=layout.device) * size
            packed_offsets[-1] = ids.numel()
            packed_offsets[: len(offsets)] = offsets
            if weights is not None and packed_weights is not None:
                packed_weights.copy_(weights.detach().flatten())
        validate(bags)
        return bags

    def check(self) -> None:
        """`pack` leaves no check running."""

    def lookup(self, bags: Bags, tables: Sequence[Tensor]) -> list[Tensor]:
        """Unlike the other back ends' lookups, this one can be differentiated."""
        layout = bags.layout
        outputs = layout.empty_outputs()
        for index, f in enumerate(layout.features):
            if not f.bags and layout.matrices[f.output][0]:
                continue  # it has no columns of its own
            ids, _, weights = bags.of(index)
            rows, padding = tables[f.table][ids].float(), (ids == f.padding)[:, None]
            rows = torch.where(padding, rows.detach() if f.pooling == Pooling.NONE else 0, rows)
            rows = rows if weights is None else rows * weights[:, None]
            pooled = _add_rows(f.bags, bag_of_each_id(bags, index), rows) / divisors(bags, index)
            place = columns(outputs[f.output], layout, f)
            place.copy_(pooled.view(place.shape))
        return outputs

    def gather(self, bags: Bags, gradients: Sequence[Tensor | None], owned: bool = False) -> BagGradients:
        result = BagGradients.empty(bags)
        for index, f in enumerate(bags.layout.features):
            if (gradient := gradients[f.output]) is not None:
                values = columns(gradient, bags.layout, f).reshape(f.bags, f.width)
                result.of(index).copy_(values.float() / divisors(bags, index))
        return result

    def weight_gradients(self, gradients: BagGradients, tables: Sequence[Tensor]) -> Tensor:
        bags, parts = gradients.bags, []
        for index, f in enumerate(bags.layout.features):
            ids = bags.of(index)[0]
            products = tables[f.table][ids].float() * gradients.of(index)[bag_of_each_id(bags, index)]
            parts.append(products.sum(1).masked_fill(ids == f.padding, 0))
        return torch.cat(parts)

    def update(self, rule: Rule, targets: Sequence[Target]) -> None:
        for target in targets:
            if target.pieces:
                ids, values = occurrences(target.pieces)
                rows, inverse = ids.unique(return_inverse=True)
                apply_rule(rule, target, rows, _add_rows(len(rows), inverse, values))

    def sweep(self, rule: Rule, targets: Sequence[Target]) -> None:
        for target in targets:
            gradient = regulariser_gradient(target.weight.detach().float(), target.slopes)
            gradient += 0 if target.dense is None else target.dense
            self.update(Rule.SGD, [Target(gradient, target.pieces, ADD)])
            apply_rule(rule, target, ..., gradient)


def regulariser_gradient(w: Tensor, slopes: Sequence[float]) -> Tensor:
    """See `Target.slopes`."""
    gradient = w * (slopes[1] + w.abs() * (slopes[2] + w.abs() * slopes[3]) if any(slopes[2:]) else slopes[1])
    return gradient.add_(w.sign(), alpha=slopes[0]) if slopes[0] else gradient


def _add_rows(count: int, places: Tensor, values: Tensor) -> Tensor:
    sums = values.new_zeros(count, values.shape[1])
    # On a GPU `index_put` sorts where `index_add` races; on the CPU it is the reverse.
    return sums.index_put((places,), values, True) if sums.is_cuda else sums.index_add(0, places, values)


def apply_rule(
    rule: Rule,
    target: Target,
    rows: Tensor | EllipsisType,
    gradient: Tensor,
    square: Tensor | None = None,
    moves: Tensor | None = None,
) -> None:
    """Move distinct `rows` of the target, or all of it, by their summed `gradient`.

    `square`: each row's `mean(g**2)`, where the target has only some of the table's columns.
    `moves`: which of the rows are to move, if not all.
    """
    s, weight = target.settings, target.weight.detach()
    w = weight[rows].to(torch.promote_types(weight.dtype, torch.float32))
    g = s.sign * gradient + s.l2 * w if s.l2 else s.sign * gradient
    state = [tensor[rows].to(w.dtype) for tensor in target.state]
    row_wise = rule in (Rule.ROW_WISE_ADAGRAD, Rule.ROW_WISE_ADAM)
    if square is None:
        square = g.square().mean(1) if row_wise else g.square()
    step, under_root = g, None
    if rule in (Rule.MOMENTUM, Rule.NESTEROV):
        state[0] = s.momentum * state[0] + s.rate1 * g
        step = state[0] if rule == Rule.MOMENTUM else g + s.momentum * state[0]
    elif rule in (Rule.ADAGRAD, Rule.ROW_WISE_ADAGRAD):
        under_root = state[0].add_(square)
    elif rule in (Rule.ADAM, Rule.ROW_WISE_ADAM, Rule.AMSGRAD):
        step = state[0].add_(s.rate1 * (g - state[0]))
        under_root = state[1].add_(s.rate2 * (square - state[1]))
        if rule == Rule.AMSGRAD:
            under_root = state[2] = state[2].maximum(under_root)
    elif rule != Rule.SGD:
        under_root = state[0].add_(s.rate2 * (square - state[0]))
        if rule == Rule.CENTERED_RMSPROP:
            under_root = (under_root - state[-1].add_(s.rate2 * (g - state[-1])).square()).clamp(min=0)
    if under_root is not None:
        root = under_root.sqrt() + s.eps
        step = step / (root[:, None] if row_wise else root)
    if rule in (Rule.RMSPROP, Rule.CENTERED_RMSPROP) and s.momentum:
        step = state[1] = s.momentum * state[1] + step
    w = s.shrink * w - s.lr * step
    w = _round_stochastically(w, weight.dtype, target.seed) if target.seed else w
    for tensor, new in zip((weight, *target.state), (w, *state)):
        if moves is not None:
            new = torch.where(moves[:, None] if new.dim() > 1 else moves, new, tensor[rows])
        tensor[rows] = new.to(tensor.dtype)


def occurrences(pieces: Sequence[Piece]) -> tuple[Tensor, Tensor]:
    """Every id but padding in the pieces, in order, and what each adds to its row's gradient."""
    all_ids, all_values = [], []
    for gradients, index in pieces:
        ids, _, weights = gradients.bags.of(index)
        values = gradients.of(index)[bag_of_each_id(gradients.bags, index)]
        kept = ids != gradients.bags.layout.features[index].padding
        all_ids.append(ids[kept])
        all_values.append((values if weights is None else values * weights[:, None])[kept])
    return torch.cat(all_ids), torch.cat(all_values)


def columns(output: Tensor, layout: Layout, f: Feature) -> Tensor:
    """The feature's share of an output, or of that output's gradient."""
    return output.reshape(layout.matrices[f.output])[:, f.column : f.column + f.run * f.width]


def bag_of_each_id(bags: Bags, index: int) -> Tensor:
    ids, offsets, _ = bags.of(index)
    return torch.repeat_interleave(offsets.diff(), output_size=len(ids))


def divisors(bags: Bags, index: int) -> Tensor | float:
    """What each bag's sum is divided by, as a column."""
    f = bags.layout.features[index]
    if f.pooling != Pooling.MEAN:
        return 1.0
    ids, ends, _ = bags.of(index)
    if f.padding != NO_PADDING:
        ends = F.pad((ids != f.padding).cumsum(0), (1, 0))[ends]
    return ends.diff().clamp_(min=1)[:, None]


def _round_stochastically(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round to either neighbour in `dtype`, with the chances that make the expected result `x`."""
    if dtype == x.dtype:
        return x
    info = torch.finfo(dtype)
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent alone
    spacing = power.clamp(min=info.tiny, max=2.0**127) * info.eps
    steps = x / spacing
    chance = torch.rand(x.shape, generator=torch.Generator(x.device).manual_seed(seed), device=x.device)
    return ((steps.floor() + (chance < steps - steps.floor())) * spacing).to(dtype)


BACKEND = Reference()
