"""Cutting many tables' ids by range of rows at once, in a fixed number of kernels.

Each class starts its work when it is made, and has `sizes` for the host to read, so that one wait for the
device serves all. Until then a bad id or offset may be among the inputs, and must touch no memory.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.interface import NO_PADDING, Bags
from ..utils.devices import repeated, upload

Share = tuple[Tensor | None, Tensor, Tensor | None]  # offsets, ids counted from the range's start, weights


class Cut(NamedTuple):
    """Some features that read one table."""

    features: Sequence[int]
    starts: Sequence[int]  # of its ranges of rows
    rows: int


def _moved_apart(bags: Bags, cuts: Sequence[Cut]) -> tuple[Tensor, list[int], list[int], list[int]]:
    """Their ids, as if in one long table. Also each feature's count, and where tables and ranges start."""
    edges, bases = bags.id_starts.tolist(), list(accumulate((cut.rows for cut in cuts), initial=0))
    spans = [(edges[at], edges[at + 1], base) for cut, base in zip(cuts, bases) for at in cut.features]
    counts = [end - start for start, end, _ in spans]
    ids = torch.cat([bags.ids[start:end] for start, end, _ in spans])
    ids += repeated([base for *_, base in spans], counts, ids.device)
    return ids, counts, bases, [base + start for cut, base in zip(cuts, bases) for start in cut.starts]


class SplitBags:
    """Each range gets every bag, with just the ids that it has. A cut has one feature."""

    def __init__(self, bags: Bags, cuts: Sequence[Cut]) -> None:
        ids, counts, _, starts = _moved_apart(bags, cuts)
        device, features = ids.device, [cut.features[0] for cut in cuts]
        id_starts, all_offsets = list(accumulate(counts, initial=0)), [bags.of(at)[1] for at in features]
        lengths = list(map(len, all_offsets))
        self._lengths = [length for length, cut in zip(lengths, cuts) for _ in cut.starts]
        slots = list(accumulate(self._lengths, initial=0))
        earlier = (first for first, cut in zip(accumulate(lengths, initial=0), cuts) for _ in cut.starts)
        shifts = [slot - first for slot, first in zip(slots, earlier)]
        firsts, shift, slot_starts = upload([starts, shifts, slots[:-1]], device)

        offsets = torch.cat(all_offsets) + repeated(id_starts[:-1], lengths, device)
        next_offset = _histogram(offsets, len(ids) + 1).cumsum(0)[:-1]  # for each id, that of the next bag
        share = torch.bucketize(ids, firsts[1:], right=True)
        ends = _histogram(next_offset + shift[share], slots[-1]).cumsum(0)
        self.sizes = ends[slot_starts]
        self._offsets = ends - self.sizes.repeat_interleave(
            upload(self._lengths, device), output_size=slots[-1]
        )
        order = share.to(torch.int16 if len(starts) < 2**15 else torch.int64).argsort(stable=True)
        self._ids, self._weights = (ids - firsts[share])[order], None
        self._weighted = [bags.weighted[cut.features[0]] for cut in cuts for _ in cut.starts]
        if any(self._weighted):
            assert bags.weights is not None
            self._weights = torch.cat([bags.weights[slice(*bags.id_starts[at : at + 2])] for at in features])
            self._weights = self._weights[order]

    def shares(self, sizes: list[int]) -> Iterator[Share]:
        counts = [end - start for start, end in pairwise([*sizes, len(self._ids)])]
        weights = self._weighted if self._weights is None else self._weights.split_with_sizes(counts)
        return zip(
            self._offsets.split_with_sizes(self._lengths),
            self._ids.split_with_sizes(counts),
            (each if wanted else None for each, wanted in zip(weights, self._weighted)),  # type: ignore[misc]
        )


class Distinct(NamedTuple):
    """One cut's distinct ids, in ascending order."""

    shares: list[Share]  # with how often each id occurs, in place of weights
    places: list[Tensor]  # for each feature: where its ids are among them
    padding: int  # likewise


class DistinctIds:
    """`counted`: the features whose occurrences are to be counted."""

    def __init__(self, bags: Bags, cuts: Sequence[Cut], counted: set[int]) -> None:
        ids, self._counts, bases, self._starts = _moved_apart(bags, cuts)
        self._cuts, self._counted = cuts, counted
        self._paddings = [bags.layout.features[cut.features[0]].padding for cut in cuts]
        ordered, order = ids.sort()
        before = F.pad((ordered.diff(prepend=ordered[:1] - 1) != 0).cumsum(0), (1, 0))
        numbers = before[1:] - 1
        self._places = torch.empty_like(ids).scatter_(0, order, numbers)
        self._distinct = torch.empty_like(ids).scatter_(0, numbers, ordered)
        around = chain(
            *((base + padding, base + padding + 1) for base, padding in zip(bases, self._paddings))
        )
        self.sizes = before[
            torch.searchsorted(ordered, upload([*self._starts, bases[-1], *around], ids.device))
        ]

    def results(self, sizes: list[int]) -> list[Distinct]:
        ends, around = sizes[: len(self._starts) + 1], iter(sizes[len(self._starts) + 1 :])
        lengths, device = [end - start for start, end in pairwise(ends)], self._places.device
        ids = (self._distinct[: ends[-1]] - repeated(self._starts, lengths, device)).split_with_sizes(lengths)
        places, features = (
            self._places.split_with_sizes(self._counts),
            chain(*(c.features for c in self._cuts)),
        )
        times: Sequence[Tensor | None] = [None] * len(lengths)
        if counted := [part for at, part in zip(features, places) if at in self._counted]:
            times = _histogram(torch.cat(counted), ends[-1]).split_with_sizes(lengths)
        results, firsts, at = [], list[int](), 0
        for cut, padding, start, end in zip(self._cuts, self._paddings, around, around):
            shares: list[Share] = [(None, ids[i], times[i]) for i in range(at, at + len(cut.starts))]
            place = start - ends[at] if padding != NO_PADDING and end > start else NO_PADDING
            results.append(Distinct(shares, list(places[len(firsts) :][: len(cut.features)]), place))
            firsts += [ends[at]] * len(cut.features)
            at += len(cut.starts)
        self._places -= repeated(firsts, self._counts, device)
        return results


def within(shares: Sequence[Share], ranges: Sequence[range]) -> list[Share]:
    """Each without the ids outside its range, and with offsets. It waits for the device once."""
    counts, device = [len(ids) for _, ids, _ in shares], shares[0][1].device
    ids = torch.cat([ids for _, ids, _ in shares]) - repeated([r.start for r in ranges], counts, device)
    kept = (ids >= 0) & (ids < repeated(list(map(len, ranges)), counts, device))
    before, starts = F.pad(kept.cumsum(0), (1, 0)), list(accumulate(counts, initial=0))
    ends = before[upload(starts, device)].tolist()
    places = kept.nonzero_static(size=ends[-1])[:, 0]
    ids, results = ids[places], list[Share]()
    for (offsets, _, weights), (start, end), (first, last) in zip(shares, pairwise(starts), pairwise(ends)):
        own = before[start : end + 1]
        weights = None if weights is None else weights[places[first:last] - start]
        results.append(((own if offsets is None else own[offsets]) - first, ids[first:last], weights))
    return results


def _histogram(values: Tensor, size: int) -> Tensor:
    """As `bincount`, which would wait for the device."""
    ones = values.new_ones(()).expand(len(values))
    return values.new_zeros(size).scatter_add_(0, values.clamp(0, max(size - 1, 0)), ones)
