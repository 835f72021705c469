"""The asking side of an exchange that has dynamic tables, whose ids go to the ranks that their hashes name.

Each raw id first gives way to a number in its owner's range of rows, so that it is split as any other id is.
Only the first holder has the fallback row. So each other one also says how much of each bag it lacks, and
that multiple of the fallback row is added here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.hashing import partition_of
from ..kernels.interface import NO_PADDING, Bags, Pooling
from .input_dist import InputDist, Role, ShardRequest


class RawIdDist(InputDist):
    def _before_splitting(self, bags: Bags) -> None:
        by_table: dict[int, list[Any]] = {}
        for fetch in self._fetches:
            if fetch.store.takes_any_id:
                by_table.setdefault(fetch.store.number, []).append(fetch)
        self._raw: dict[int, Tensor] = {}  # by table: the id for each number
        for number, fetches in by_table.items():
            store, parts = fetches[0].store, [bags.of(at)[0] for fetch in fetches for at in fetch.features]
            ids, padding = torch.cat(parts), store.padding
            places = torch.arange(len(ids), device=ids.device)
            if not all(fetch.pooled for fetch in fetches):  # equal ids are then to be sent once
                ordered, order = ids.sort()
                places = places.scatter(0, order, torch.searchsorted(ordered, ordered))
            self._raw[number] = ids if all(fetch.pooled for fetch in fetches) else ordered
            places += padding + 1  # which is its own number
            if store.splits_ids:
                partitions, holders = store.partitions, len(store.placement.ranks)
                places += partition_of(ids, partitions) * holders // partitions * store.placement.cuts[1]
            if padding != NO_PADDING:
                places.masked_fill_(ids == padding, padding)
            for part, numbers in zip(parts, places.split_with_sizes(list(map(len, parts)))):
                part.copy_(numbers)

    def _before_sending(self) -> None:
        asked, self._asked = self._asked, []
        for rank, part, data, at in asked:
            if (raw := self._raw.get(part.table)) is None:
                self._asked.append((rank, part, data, at))
                continue
            store, place, data = self._fetches[at].store, int(bool(part.offsets)), list(data)
            places = data[place] - (store.padding + 1)
            data[place] = raw[places.clamp(min=0)].where(places >= 0, data[place])
            self._asked.append((rank, part, data, at))
            if store.splits_ids and rank == store.placement.ranks[0]:
                row = ShardRequest(part.table, Pooling.NONE, NO_PADDING, 1, 1, 0, 0, part.trained, part.width)
                self._asked.append((rank, row._replace(role=Role.FALLBACK), [raw.new_zeros(1)], at))
            elif store.splits_ids:
                column = ShardRequest(part.table, part.pooling, NO_PADDING, part.bags, 0, 0, 0, False, 1)
                self._asked.append((rank, column._replace(role=Role.MISSES), [], at))

    def finish(self, blocks: Sequence[Tensor], tables: Sequence[Tensor]) -> Sequence[Tensor]:
        roles, blocks = [(part.role, at) for _, part, _, at in self._asked], list(blocks)
        fallbacks = {at: block for (role, at), block in zip(roles, blocks) if role == Role.FALLBACK}
        places = [place for place, (role, _) in enumerate(roles) if role == Role.MISSES]
        if places and torch.is_grad_enabled():  # a lazy optimizer must not take the row for one that occurs
            are_needed = torch.stack([blocks[place].any() for place in places]).tolist()
            places = [place for place, is_needed in zip(places, are_needed) if is_needed]
        for place in places:
            blocks[place - 1] = blocks[place - 1].addcmul(blocks[place], fallbacks[roles[place][1]])
        return super().finish(blocks, tables)
