"""Pruning as its documentation states it, in plain Python and on plain modules."""

from collections import Counter

import torch
from torch import nn


class Rule:
    """The rule of docs/pruning.md, with dictionaries."""

    def __init__(self, ids, rows, decay, padding, existing):
        self.room, self.decay, self.padding = rows - 1 - (padding is not None), decay, padding
        self.counts, self.used = Counter(), set()
        self.unused = [id_ for id_ in range(self.room) if existing]  # the rows that are still free

    def with_rows(self):
        return (self.used | set(self.unused) | {self.padding}) - {None}

    def see(self, ids):
        ids = [id_ for id_ in ids if id_ != self.padding]
        for id_ in ids:
            self.counts[id_] += 256
        self.used |= set(ids) & set(self.unused)
        self.unused = [id_ for id_ in self.unused if id_ not in self.used]
        for id_ in sorted(set(ids) - self.used)[: self.room - len(self.used)]:
            self.used.add(id_)
            self.unused = self.unused[:-1]

    def reassign(self):
        ranked = sorted(self.counts, key=lambda id_: (-self.counts[id_], id_ not in self.used, id_))
        self.used = set(ranked[: len(self.used)])
        for id_, count in self.counts.items():
            self.counts[id_] = max(int(count * self.decay), id_ in self.used)


def init(name, rows):
    """For `transform`: vectors that `PrunedByHand` can tell in advance."""
    return rows.copy_(torch.arange(rows.numel()).view_as(rows).sin() / 8)


class PrunedByHand:
    """Gives a plain table a fallback row at its end, and sends there the ids that the `Rule` gives none."""

    def __init__(self, table, options):
        self.table, self.interval, self.steps, self.seen = table, options.interval, 0, []
        ids = len(weight := table.weight.detach())
        self.rule = Rule(ids, options.rows_for(ids), options.decay, table.padding_idx, existing=True)
        others = weight[[id_ for id_ in range(ids) if id_ not in self.rule.with_rows()]]
        table.weight = nn.Parameter(torch.cat([weight, others.mean(0, keepdim=True)]))
        table.register_forward_pre_hook(self._map)

    def places(self):
        ids = torch.arange(len(self.table.weight) - 1)
        return ids.where(torch.isin(ids, torch.tensor(list(self.rule.with_rows()))), len(ids))

    def count(self, optimizer):
        """The ids since `seen` was last cleared, as one lookup."""
        self._change(optimizer, self.rule.see, self.seen)

    def after_step(self, optimizer):
        self.steps += 1
        if self.steps % self.interval == 0:
            self._change(optimizer, self.rule.reassign)

    def _map(self, table, args):
        self.seen += args[0].flatten().tolist()
        return self.places()[args[0]], *args[1:]

    def _change(self, optimizer, change, *args):
        before, weight = self.rule.with_rows(), self.table.weight
        change(*args)
        for id_ in self.rule.with_rows() - before:
            weight.data[id_] = init("", torch.empty(61, weight.shape[1]))[id_ % 61]
            for state in optimizer.state.get(weight, {}).values():
                if torch.is_tensor(state) and state.dim():
                    state[id_] = optimizer.defaults.get("initial_accumulator_value", 0)
