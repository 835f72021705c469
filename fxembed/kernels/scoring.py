"""Queries times a table's rows, a tile at a time, so that the logits never exist whole.

They are torch's own matrix products, and so serve every device. Call them without autograd and autocast.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# The most queries and logits in a tile: few enough for a CPU's caches, and enough to keep a GPU busy.
CPU_TILE, GPU_TILE = (1024, 2**19), (8192, 2**25)
_MOST_ROWS = 2**16  # in a tile, since they may have to be converted


class Queries(NamedTuple):
    vectors: Tensor  # in the product's dtype
    targets: Tensor  # a row for each, counted from the table's first. It may lie outside
    bias: Tensor | None  # for each row
    counts: Tensor | None  # how often each row counts in the sum of the logits, if not once


class Softmax(NamedTuple):
    """A number for each query."""

    top: Tensor  # the largest logit
    sum: Tensor  # of `exp(logit - top)`
    picked: Tensor  # the target's logit, without the bias; or 0
    total: Tensor  # of the logits, without the bias


class SoftmaxGradient(NamedTuple):
    top: Tensor  # as in forward, over all of the table's parts
    sum: Tensor  # the gradients of the rest
    picked: Tensor
    total: Tensor | None


def softmax(table: Tensor, queries: Queries) -> Softmax:
    vectors, targets, bias, counts = queries
    top, sums, picked = torch.zeros(3, len(vectors), device=table.device)
    top.fill_(torch.finfo(top.dtype).min)  # not -inf, which a bias may give a whole tile
    column_sums = top.new_zeros(table.shape[1])
    for rows, groups in _tiles(table, vectors):
        column_sums += _column_sums(table, counts, rows)
        tile = table[rows].to(vectors.dtype)
        for some in groups:
            logits = (vectors[some] @ tile.T).float()
            places, inside = _places(targets[some], rows)
            picked[some] += logits.gather(1, places).where(inside, 0)[:, 0]
            if bias is not None:
                logits += bias[rows]
            higher = torch.maximum(top[some], logits.amax(1))
            sums[some] = sums[some] * (top[some] - higher).exp() + logits.sub_(higher[:, None]).exp_().sum(1)
            top[some] = higher
    return Softmax(top, sums, picked, vectors.float() @ column_sums)


def merged(parts: list[Softmax]) -> Softmax:
    tops, sums, picked, totals = map(torch.stack, zip(*parts))
    top = tops.amax(0)
    return Softmax(top, (sums * (tops - top).exp()).sum(0), picked.sum(0), totals.sum(0))


def softmax_backward(
    table: Tensor, queries: Queries, given: SoftmaxGradient, into: Tensor | None, share: float
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the vectors and of the bias. That share of the table's is added to `into`."""
    vectors, targets, bias, counts = queries
    of_vectors = torch.zeros(vectors.shape, device=table.device)
    of_bias = None if bias is None else torch.zeros_like(bias)
    of_every_row = None if given.total is None else given.total @ vectors.float()
    for rows, groups in _tiles(table, vectors):
        tile = table[rows].to(vectors.dtype)
        of_tile = torch.zeros(tile.shape, device=table.device)
        for some in groups:
            logits = (vectors[some] @ tile.T).float()
            if bias is not None:
                logits += bias[rows]
            gradient = logits.sub_(given.top[some, None]).exp_().mul_(given.sum[some, None])
            if of_bias is not None:
                of_bias[rows] += gradient.sum(0)
            places, inside = _places(targets[some], rows)
            gradient = gradient.scatter_add_(1, places, given.picked[some, None] * inside).to(vectors.dtype)
            of_vectors[some] += gradient @ tile
            if into is not None:
                of_tile += gradient.T @ vectors[some]
        if given.total is not None and of_every_row is not None:
            of_vectors.addr_(given.total, _column_sums(table, counts, rows))
            of_tile += of_every_row if counts is None else counts[rows, None] * of_every_row
        if into is not None:
            into[rows].add_(of_tile, alpha=share)
    return of_vectors, of_bias


def best(table: Tensor, vectors: Tensor, bias: Tensor | None, k: int, left_out: Tensor) -> tuple[Tensor, ...]:
    """Each query's highest logits and their rows, at most `k`.

    `left_out` has a query and a row in each column, by ascending row. Those logits are -inf.
    """
    dtype, on_host = torch.promote_types(vectors.dtype, torch.float32), left_out[1].cpu()
    found = vectors.new_empty(len(vectors), 0, dtype=dtype), left_out.new_empty(len(vectors), 0)
    for rows, groups in _tiles(table, vectors, 16 * k):
        tile, results = table[rows].to(vectors.dtype), []
        within = slice(*torch.searchsorted(on_host, on_host.new_tensor([rows.start, rows.stop])).tolist())
        for some in groups:
            logits = (vectors[some] @ tile.T).to(dtype)
            if bias is not None:
                logits += bias[rows]
            if within.start < within.stop:
                queries, places = left_out[:, within]
                if len(groups) > 1:
                    queries, places = left_out[:, within][:, (queries >= some.start) & (queries < some.stop)]
                logits[queries - some.start, places - rows.start] = -torch.inf
            results.append(_highest(logits, k))
        scores, places = map(torch.cat, zip(*results))
        found = best_of([found, (scores, places + rows.start)], k)
    return found


def best_of(parts: list[tuple[Tensor, ...]], k: int) -> tuple[Tensor, Tensor]:
    scores, rows = (torch.cat(each, 1) for each in zip(*parts))
    scores, places = scores.topk(min(k, scores.shape[1]))
    return scores, rows.gather(1, places)


def _highest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk`, which is slow. They lie in the `k` runs of 32 logits that have the highest maxima."""
    count, width = logits.shape
    if width % 32 or width <= 64 * k:
        return logits.topk(min(k, width), sorted=False)
    runs = logits.view(count, width // 32, 32).amax(2).topk(k, sorted=False).indices
    places = (32 * runs[:, :, None] + torch.arange(32, device=logits.device)).flatten(1)
    scores, chosen = logits.gather(1, places).topk(k, sorted=False)
    return scores, places.gather(1, chosen)


def _tiles(table: Tensor, vectors: Tensor, wide: int = 0) -> Iterator[tuple[slice, list[slice]]]:
    """Ranges of rows, each with those of the queries. `wide`: fewer queries, for 32 times so many rows."""
    most_queries, logits = CPU_TILE if table.is_cpu else GPU_TILE
    rows = min(max(logits // max(min(len(vectors), most_queries), 1), 32 * wide), max(_MOST_ROWS, wide))
    rows, count = -(-rows // 32) * 32, max(len(vectors), 1)
    step = min(max(logits // min(rows, max(len(table), 1)), 64), count)
    groups = [slice(start, start + step) for start in range(0, count, step)]
    return ((slice(start, min(start + rows, len(table))), groups) for start in range(0, len(table), rows))


def _places(targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    places = targets[:, None].clamp(rows.start, rows.stop - 1)
    return places - rows.start, places == targets[:, None]


def _column_sums(table: Tensor, counts: Tensor | None, rows: slice) -> Tensor:
    return table[rows].sum(0, dtype=torch.float32) if counts is None else counts[rows] @ table[rows].float()
