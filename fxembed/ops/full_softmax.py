"""The cross entropy of queries' products with a table's rows, under autograd.

Each holder of rows scores every rank's queries. Backward computes the logits again, and adds the table's
gradient straight to its `.grad`.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_internals
from ..kernels import scoring
from ..kernels.scoring import Queries, SoftmaxGradient
from ..tables import watch
from ..tables.accumulation import dense_gradient
from ..tables.lazy_gradient import adding
from ..tables.table import SCORED, store_of, table_of
from ..tables.weight import TableWeight, is_wrapped, stored_shape, wrap_like
from ..torch_internals import dynamo, tree_map_only
from ..torch_internals.graphs import GraphCall
from ..utils.devices import refuse_capture
from . import holders
from .delivery import hooks_of, require_plain_backward
from .tally import count_logits


class FullSoftmaxLoss(GraphCall):
    """`cross_entropy(queries @ weight[ids].T + bias, targets)`. `dtypes`: of the product and of the loss."""

    def __init__(self, ids: range, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self.ids, self.dtypes = ids, dtypes

    def forward(
        self,
        weight: Tensor,
        queries: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        class_weights: Tensor | None,
        ignore_index: int,
        reduction: str,
        smoothing: float,
    ) -> Tensor:
        with torch_internals.profiled("fxembed::full_softmax"), torch_internals.without_autocast():
            flat, queries = targets.flatten(), queries.reshape(-1, weight.shape[1]).to(self.dtypes[0])
            kept = flat != ignore_index
            if flat.is_cpu:  # elsewhere, the host would have to wait for their number
                flat, queries = flat[kept], queries[kept]
            else:
                flat = flat.where(kept, 0)
            count_logits(len(flat) * len(self.ids))
            losses = _losses(weight, self.ids, queries, bias, flat, smoothing)
            shares = (
                torch.ones_like(losses) if class_weights is None else class_weights.detach()[flat].float()
            )
            if flat.is_cpu:
                losses = losses.new_zeros(len(kept)).masked_scatter(kept, losses * shares)
            else:
                losses, shares = (losses * shares).where(kept, 0), shares * kept
            if reduction == "none":
                return losses.view(targets.shape).to(self.dtypes[1])
            return (losses.sum() / shares.sum() if reduction == "mean" else losses.sum()).to(self.dtypes[1])


def _losses(
    weight: Tensor, ids: range, queries: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float
) -> Tensor:
    store, trains = store_of(weight), torch.is_grad_enabled()
    if is_shared := bool(store.group) and store.group.size > 1:
        refuse_capture(weight.device, "its tables are sharded, and the host sizes their all-to-alls")
    row_of_id = store.row_of_each_id()
    error = _check(targets, len(ids), on_host=is_shared or targets.is_cpu)
    if trains:
        store.meet_to_score(error)
    if error is not None:
        raise error
    if row_of_id is None:
        rows, asked = ids, Queries(queries, targets, bias, None)
    else:
        rows, row_of_id = range(stored_shape(weight)[0]), row_of_id[ids.start : ids.stop]
        asked = Queries(queries, row_of_id[targets].long(), *_by_row(bias, row_of_id, len(rows)))
    if store.is_column_sharded or (trains and is_shared and not holders.is_spread(weight)):
        weight = TableWeight.read_stored(weight)
    top, sums, picked, total = _FullSoftmax.apply(weight, rows, trains, *asked)
    losses = sums.log() - (1 - smoothing) * ((picked if bias is None else picked + bias[targets]) - top)
    if isinstance(smoothing, Tensor) or smoothing:
        losses = losses - smoothing * ((total if bias is None else total + bias.sum()) / len(ids) - top)
    return losses


def _check(targets: Tensor, count: int, on_host: bool) -> IndexError | None:
    bad = (targets < 0) | (targets >= count)
    if not on_host:
        torch_internals.assert_on_device(~bad.any(), "A target of the cross entropy is out of bounds.")
    return IndexError(f"Target {int(targets[bad][0])} is out of bounds.") if on_host and bad.any() else None


def _by_row(bias: Tensor | None, row_of_id: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """A bias with which each row stands for all its ids in a softmax; and their number."""
    one = row_of_id.new_ones((), dtype=torch.int64)
    counts = one.new_zeros(rows).index_add_(0, row_of_id, one.expand(len(row_of_id))).float()
    if bias is None:
        return counts.log(), counts
    least = torch.finfo(torch.float32)
    top = torch.full_like(counts, least.min).scatter_reduce_(0, row_of_id.long(), bias.detach(), "amax")
    sums = counts.new_zeros(rows, dtype=torch.float64)
    sums = sums.index_add(0, row_of_id, (bias - top[row_of_id]).exp().double())
    return top + sums.clamp(min=least.tiny).log().float(), counts


def _requests(weight: Tensor, rows: range, asked: Queries, *more: Any) -> dict[int, tuple[range, Any]]:
    requests = {}
    for rank, part in holders.owner_ranks(weight, rows).items():
        bias, counts = (holders.among(values, rows, part) for values in asked[2:])
        own = Queries(asked.vectors, asked.targets - (part.start - rows.start), bias, counts)
        requests[rank] = part, (own, *more)
    return requests


def _serve(weight: Tensor, requests: dict[int, Any], answer: Any) -> list[Any]:
    """`answer(part, args)` on each holder. All ranks call it."""
    exchange = store_of(weight).exchange if holders.is_spread(weight) else dict
    answers = exchange({rank: answer(*request) for rank, request in exchange(requests).items()})
    return tree_map_only(Tensor, lambda tensor: tensor.to(weight.device), list(answers.values()))


class _FullSoftmax(torch.autograd.Function):
    """Gives a `Softmax`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: range, trains: bool, *asked: Any) -> tuple[Tensor, ...]:
        requests = _requests(weight, rows, Queries(*asked))
        if trains:
            parts = _serve(
                weight, requests, functools.partial(holders.on_rows, scoring.softmax, weight=weight)
            )
        else:
            parts = holders.ask(weight, scoring.softmax, requests)
        result = scoring.merged(parts)
        ctx.weight, ctx.rows, ctx.progress = weight, rows, dynamo.progress()
        ctx.save_for_backward(None if is_wrapped(weight) else weight, result.top, *asked)
        ctx.version = torch_internals.version(weight) if trains else None
        ctx.kept = store_of(weight).save_for_backward()
        ctx.mark_non_differentiable(result.top)
        ctx.set_materialize_grads(False)
        return tuple(result)

    @staticmethod
    @torch_internals.outside_dynamo
    def backward(ctx: Any, _: None, *gradients: Any) -> tuple[Tensor | None, ...]:
        (_, top, *saved), weight, ctx.progress.ran_backward = ctx.saved_tensors, ctx.weight, True
        asked, needs = Queries(*saved), ctx.needs_input_grad
        require_plain_backward([weight])
        own = [any(gradient is not None for gradient in gradients)]
        ranks = store_of(weight).meet_in_backward([], own) if holders.is_spread(weight) else [own]
        if not any(is_used for (is_used,) in ranks):  # DDP passes None for an output that the loss ignores
            return (None,) * 7
        gradients = (*(torch.zeros_like(top) if g is None else g for g in gradients[:2]), gradients[2])
        with torch_internals.without_torch_function(), torch_internals.without_autocast():
            if is_wrapped(weight) and torch_internals.version(weight) != ctx.version:
                raise RuntimeError(
                    f"Table {store_of(weight).name!r} was written to between loss and backward."
                )
            if torch.is_grad_enabled() or not torch_internals.has_memory(gradients[0]):
                found = _by_autograd(weight, ctx.rows, asked, top, gradients)
            else:
                then = weight if ctx.kept.copy is None else wrap_like(weight, ctx.kept.copy)
                found = _in_tiles(weight, then, ctx.rows, asked, SoftmaxGradient(top, *gradients), needs[0])
        if not torch_internals.backward_keeps_the_graph():
            ctx.kept = None
        return found[0], None, None, found[1], None, found[2] if needs[5] else None, None


def _in_tiles(
    weight: Tensor, then: Tensor, rows: range, asked: Queries, given: SoftmaxGradient, trains: bool
) -> Any:
    """The gradients of the weight, where that is left to autograd, and of the queries and the bias.

    `then`: the weight as it was in forward.
    """
    store, table, into, left = store_of(weight), table_of(weight), None, None
    share = 1 / store.group.size if holders.is_spread(weight) else 1

    def answer(part: range, args: Any) -> Any:
        own = None if into is None else holders.own_rows(into, weight, part)
        return holders.on_rows(scoring.softmax_backward, part, (*args, own, share), then)

    with adding:
        if trains and weight.requires_grad:
            is_plain = torch_internals.backward_fills_every_grad()
            if table and (is_wrapped(weight) or (is_plain and not hooks_of(weight, table.status))):
                into = dense_gradient(weight)
            if into is None:
                into = left = torch.zeros_like(weight)
            if table:
                table.status.dense_because = SCORED
                watch.after_backward(weight, table.status)
        answers = _serve(weight, _requests(weight, rows, asked, given), answer)
        if into is not None:
            store.note_gradient()
    of_queries, of_bias = zip(*answers)
    return (
        left,
        torch.stack(of_queries).sum(0).to(asked.vectors.dtype),
        None if asked.bias is None else torch.cat(of_bias),
    )


def _by_autograd(weight: Tensor, rows: range, asked: Queries, top: Tensor, gradients: Any) -> Any:
    """The same from whole logits, for `create_graph` and batched gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [t if t is None else t.view_as(t) for t in (weight, asked.vectors, asked.bias)]
        table, vectors, bias = inputs
        logits = F.linear(vectors, table[rows.start : rows.stop].to(vectors.dtype)).float()  # type: ignore[index,union-attr,arg-type]
        sums = ((logits if bias is None else logits + bias) - top[:, None]).exp().sum(1)
        results = sums, logits.gather(1, asked.targets[:, None])[:, 0], logits.sum(1)
    outputs, given = zip(*(p for p in zip(results, gradients) if p[0].requires_grad and p[1] is not None))
    trained = [t for t in inputs if t is not None and t.requires_grad]
    found = dict(
        zip(map(id, trained), torch.autograd.grad(outputs, trained, given, create_graph=create_graph))
    )
    return [found.get(id(t)) for t in inputs]
