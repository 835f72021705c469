"""One `index_select` for each target, from the sources side by side; and one more for each further term."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..interface import starts
from .plan import RegroupJob, RegroupPlan, Run
from .split_cat import shaped


def why_unsupported(job: RegroupJob) -> str | None:
    return None


def prepare(job: RegroupJob) -> Run:
    plan, rows, wide = job.plan, job.rows, torch.promote_types(job.source_dtype, job.dtype)
    if (key := ("index_select", job.device)) not in plan.cache:
        with torch.inference_mode(False):
            plan.cache[key] = [torch.from_numpy(c).to(job.device).unbind() for c in _columns(plan)]
    layers, padded = plan.cache[key], len(set(map(len, plan.terms)) | {1}) > 1

    def run(sources: Sequence[Tensor]) -> list[Tensor]:
        parts = [s if s.shape == (rows, w) else s.reshape(rows, w) for s, w in zip(sources, plan.widths)]
        if job.source_dtype != wide:
            parts = [part.to(wide) for part in parts]
        if padded:
            parts.append(parts[0].new_zeros(rows, 1))
        joined, targets = torch.cat(parts, 1) if len(parts) > 1 else parts[0], []
        for (first, *further), shape in zip(layers, job.shapes):
            matrix = joined.index_select(1, first)
            for columns in further:
                matrix += joined.index_select(1, columns)
            targets.append(shaped(matrix, shape, job))
        return targets

    return run


def _columns(plan: RegroupPlan) -> list[np.ndarray]:
    """For each target, `[terms, columns]`. A missing term reads a column of zeros after the sources."""
    count = len(plan.sources)
    firsts = starts(plan.widths[:count])
    most = (plan.segments.shape[1] - 4) // 2
    targets = [np.full((most, width), firsts[-1]) for width in plan.widths[count:]]
    for width, terms, target, column, *places in plan.segments.tolist():
        for term in range(terms):
            first = firsts[places[2 * term]] + places[2 * term + 1]
            targets[target - count][term, column : column + width] = np.arange(first, first + width)
    return targets
