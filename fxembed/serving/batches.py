"""Batches of other sizes, made from an example, to check a program with.

Nothing says which plain tensors have a row for each sample and which are a bag's, so the model is tried on
each guess.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_internals import tree_leaves
from .arguments import Keyed, PlainJagged, plain

REFUSALS = RuntimeError, ValueError, IndexError, AssertionError


class _Guess(NamedTuple):
    size: int  # of the example
    is_jagged: bool  # whether 1-D tensors are bags' ids and weights, or else their offsets or lengths
    counts: set[int]  # the lengths of all tensors


def other_batches(run: Callable[[Any], Any], form: Any, output: Any) -> tuple[Any, Any]:
    """One with a sample more; and one of a single sample, which the model may not take."""
    tensors, outputs = _tensors(plain(form)), _tensors(output)
    counts = set(map(len, tensors))
    has_offsets = any(len(tensor) > 1 and _are_offsets(tensor) for tensor in tensors)
    has_few = has_offsets and any(tensor.shape in ((0,), (1,)) for tensor in tensors)
    if max(counts, default=0) < 2 or has_few or (outputs and len(outputs[0]) < 2):
        raise ValueError(
            "torch.export would fix a size of 0 or 1, so the example needs two samples, and two ids for each "
            "feature."
        )
    for size in dict.fromkeys(len(tensor) for tensor in outputs[:1] + tensors if len(tensor) > 1):
        for guess in (_Guess(size, False, counts), _Guess(size, True, counts)):
            larger = plain(form, partial(_with_one_more, guess))
            if [t.shape for t in _tensors(larger)] != [t.shape for t in tensors]:
                with suppress(*REFUSALS):
                    run(larger)
                    return larger, plain(form, partial(_as_one, guess))
    raise ValueError(
        "export could not make a batch of another size that the model takes, so a program would be fit for "
        "just this one. Each tensor must have a row for each sample, or be a bag's ids, offsets, lengths or "
        "weights."
    )


def _with_one_more(guess: _Guess, part: Any) -> Any:
    """Its first sample twice, or an empty bag."""
    if isinstance(part, Keyed):
        return part[0], F.pad(part[1], (1, 0)), *part[2:]
    if isinstance(part, PlainJagged):
        values, offsets, *weights = part
        values, *weights = (torch.cat([each[: offsets[1]], each]) for each in (values, *weights))
        return values, F.pad(offsets + offsets[1], (1, 0)), *weights
    if not _is_by_sample(guess, part):
        return part
    if guess.is_jagged and part.dim() == 1:
        return F.pad(part, (1, 0))
    ids_grow_too = len(part) > guess.size and _are_offsets(part) and part[-1] - guess.size in (0, 1)
    return F.pad(part + 1, (1, 0)) if ids_grow_too else torch.cat([part[:1], part])


def _as_one(guess: _Guess, part: Any) -> Any:
    """Its first sample, with all the ids of the bags."""
    if isinstance(part, Keyed):
        return part[0], part[1].sum(1, keepdim=True, dtype=part[1].dtype), *part[2:]
    if isinstance(part, PlainJagged):
        return part[0], part[1][[0, -1]], *part[2:]
    if not _is_by_sample(guess, part):
        return part
    if len(part) > guess.size and _are_offsets(part):
        ids_shrink_too = not guess.is_jagged and part[-1] - guess.size in (0, 1)
        return part.new_tensor([0, 1]) if ids_shrink_too else part[[0, -1]]
    are_lengths = guess.is_jagged and part.dim() == 1 and not _are_offsets(part)
    return part.sum(0, keepdim=True, dtype=part.dtype) if are_lengths else part[:1]


def _is_by_sample(guess: _Guess, tensor: Tensor) -> bool:
    if not tensor.dim() or len(tensor) not in (guess.size, guess.size + 1):
        return False
    if not guess.is_jagged or tensor.dim() > 1:
        return True
    return _are_offsets(tensor) or (not tensor.is_floating_point() and int(tensor.sum()) in guess.counts)


def _are_offsets(tensor: Tensor) -> bool:
    is_index = tensor.dim() == 1 and not tensor.is_floating_point()
    return is_index and bool(tensor[0] == 0) and bool((tensor[1:] >= tensor[:-1]).all())


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.dim()]
