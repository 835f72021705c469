"""Split and cat: the specification. It takes any tensors, and autograd can differentiate it."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...torch_internals import unsafe_view
from .plan import RegroupJob, Run


def why_unsupported(job: RegroupJob) -> str | None:
    return None


def prepare(job: RegroupJob) -> Run:
    plan, rows, wide = job.plan, job.rows, torch.promote_types(job.source_dtype, job.dtype)
    terms = iter(plan.terms)
    recipes = [list(zip(widths, itertools.islice(terms, len(widths)))) for widths in plan.targets]

    def run(sources: Sequence[Tensor]) -> list[Tensor]:
        pieces: list[Tensor] = []
        for source, widths, width in zip(sources, plan.sources, plan.widths):
            pieces += source.reshape(rows, width).to(wide).split_with_sizes(widths, 1)

        def total(width: int, terms: Sequence[int]) -> Tensor:
            if not terms:
                return pieces[0].new_zeros(rows, width)
            return functools.reduce(torch.add, [pieces[term] for term in terms])

        return [
            shaped(
                torch.cat([pieces[t[0]] if len(t) == 1 else total(w, t) for w, t in recipe], 1), shape, job
            )
            for recipe, shape in zip(recipes, job.shapes)
        ]

    return run


def shaped(matrix: Tensor, shape: Sequence[int], job: RegroupJob) -> Tensor:
    """A target from its matrix. It must be no view, or autograd would refuse writes to it."""
    if matrix.dtype != job.dtype:
        matrix = matrix.to(job.dtype)
    return matrix if matrix.shape == shape else unsafe_view(matrix, shape)
