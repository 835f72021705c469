"""One twin's training: its batches, its loss, and a record of all that can be seen of it."""

import copy
import random
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import TableWeight, gather

from .batches import draw_batch
from .refusals import refusal


class Run:
    """The plain model's: it takes every rank's batch, and the mean of their losses."""

    def __init__(self, model, case):
        self.module, self.case = model, case
        self.rank = dist.get_rank() if case.ranks > 1 else 0
        self.seen = []
        self.weights = []  # after each step
        self._batches = self._draw_batches()

    def _draw_batches(self):
        loop, draws = self.case.loop, random.Random(self.case.seed)
        for step in loop.steps:
            for size in [*step.sizes, *step.sizes[:1] * bool(step.evaluate)]:
                sizes = [
                    draws.choice([size, size, 0, 3]) if rank and loop.ragged else size
                    for rank in range(self.case.ranks)
                ]
                counts = [draws.choice([0, 1, 5, 3 * n, 3 * n]) if loop.ragged else None for n in sizes]
                yield [draw_batch(draws.getrandbits(32), *shape) for shape in zip(sizes, counts)]

    def parameters(self):
        """See `Loop.optimizers`."""
        named, sparse = dict(self.module.named_parameters()), self.case.sparse
        tables = {name for name in named if name.startswith("t")}
        names = {"sparse": sparse, "tables": tables - sparse, "layers": named.keys() - tables}
        return {key: [named[name] for name in sorted(these)] for key, these in names.items()}

    def forward(self):
        batches = next(self._batches)
        outputs = [self.case.model.call(self.module, *batch) for batch in batches]
        self._see_call(batches[self.rank], outputs[self.rank])
        return outputs

    def _see_call(self, batch, outputs):
        self.see("outputs", outputs)
        self.see("arguments after the call", batch)
        if self.case.ranks == 1:  # DDP makes all of them need a gradient
            self.see("which outputs need a gradient", [output.requires_grad for output in outputs])

    def loss(self, outputs, half):
        """Each element counts differently, so that a permutation shows."""
        total = torch.zeros(())
        for given in outputs:
            for at, output in list(enumerate(given))[
                {"all": slice(None), "even": slice(0, None, 2), "odd": slice(-1, None, -2)}[half]
            ]:
                ramp = torch.arange(output.numel()).view(output.shape) * 0.7 + at
                total = (
                    total
                    + (output.float() * 0.5 + ramp).sin().sum()
                    / max(len(output) if output.dim() else 1, 1) ** 0.5
                )
        return total / len(outputs)

    def overwrite(self, outputs):
        """As a caller may. It shows which of them share memory."""
        if self.case.ranks == 1:  # DDP copies each of them
            for output in outputs[0]:
                output.data.add_(1)
            self.see("outputs that were written to", outputs[0])

    def no_sync(self):
        return nullcontext()

    def resume(self, optimizers, schedulers, make):
        """A checkpoint has no gradients."""
        self.module.zero_grad()
        return optimizers, schedulers

    def changed_rows(self):
        return {table.name: self._weight(table) for table in self.case.model.modules()}

    def topk(self):
        """Among the ids that have rows from the start. Ids may tie, so they are seen by their scores."""
        found = {}
        for table in self.case.model.modules():
            weight, rows = self._weight(table), self.case.stores.first_rows.get(table.name, table.rows)
            queries = torch.arange(4 * weight.shape[1]).view(4, -1).cos().to(weight.dtype)
            scores, ids = self._topk(table, queries, rows)
            found[table.name] = scores, (weight.detach()[ids] * queries[:, None]).sum(-1)
        return found

    def _topk(self, table, queries, rows):
        return (queries @ self._weight(table).detach()[:rows].T).topk(2)

    def _weight(self, table):
        return self.module.get_submodule(table.name).weight

    def export(self):
        with torch.random.fork_rng([]), torch.no_grad():
            return self.case.model.call(copy.deepcopy(self.module).eval(), *draw_batch(2, 11, 17))

    def see(self, what, value):
        rows = {table.name: table.rows for table in self.case.model.tables}
        self.seen.append((f"step {len(self.weights)}: {what}", _copied(value, rows)))

    def see_weights(self):
        is_early = self.case.lags and len(self.weights) + 1 < len(self.case.loop.steps)
        state = {} if is_early else self.module.state_dict()
        self.see("weights", {key: value for key, value in state.items() if ".dynamic." not in key})
        self.weights.append(self.seen[-1][1])

    def first_difference(self, other, tolerance):
        """In words, or None. A run that was refused has seen less."""
        for (what, actual), (_, expected) in zip(self.seen, other.seen):
            if text := _difference(actual, expected, tolerance):
                return what + text
        return None


class _Trainer(nn.Module):
    """DDP calls only `forward`."""

    def __init__(self, model, written):
        super().__init__()
        self.model, self.call = model, written.call

    def forward(self, *batch):
        return self.call(self.model, *batch)


class TransformedRun(Run):
    """`folder` is the same on all ranks."""

    def __init__(self, case, plain, folder):
        super().__init__(None, case)
        self.plain, self.folder = plain, folder
        self.tally = set()  # what was in effect, or refused
        self._left = [batches[self.rank] for batches in self._batches]
        self._served = {}  # each table's vectors by id

    def start(self, resumed=False):
        case = self.case
        with torch.random.fork_rng([]):
            model = case.build(case.seed + resumed)
        self.model = self.module = case.stores.transform(model, self.folder, resumed)
        if case.ranks > 1:
            model = model if case.model.entry == "forward" else _Trainer(model, case.model)
            self.model = DistributedDataParallel(model, find_unused_parameters=True)
        batches = list(self._left)
        self._batches = iter(fxembed.pipeline(self.model, batches) if case.pipelined else batches)
        return self

    def forward(self):
        batch, _ = next(self._batches), self._left.pop(0)
        outputs = self.model(*batch) if self.case.ranks > 1 else self.case.model.call(self.model, *batch)
        self._see_call(batch, outputs)
        return [outputs]

    def no_sync(self):
        return self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else nullcontext()

    def resume(self, optimizers, schedulers, make):
        path, extra = self.folder / "checkpoint", {"schedulers": [each.state_dict() for each in schedulers]}
        self._note_report()
        fxembed.save(path, self.model, optimizers, extra=extra)
        self.start(resumed=True)
        optimizers, schedulers = make()
        for scheduler, state in zip(schedulers, fxembed.load(path, self.model, optimizers)["schedulers"]):
            scheduler.load_state_dict(state)
        self.tally.add("checkpoint")
        return optimizers, schedulers

    def changed_rows(self):
        changes, tables = fxembed.changed_rows(self.module), {}
        for table in self.case.model.modules():
            (ids, rows, removed, fallback), served = (
                changes[table.name],
                self._served.setdefault(table.name, {}),
            )
            served.update(zip(ids.tolist(), rows))
            for id_ in removed.tolist():
                del served[id_]
            tables[table.name] = torch.stack([served.get(id_, fallback) for id_ in range(table.rows)])
        self.tally.add("changed_rows")
        return tables

    def _topk(self, table, queries, rows):
        later = torch.arange(rows, table.rows).expand(len(queries), -1) if rows < table.rows else None
        found = fxembed.topk(self.module.get_submodule(table.name), queries, 2, exclude=later)
        self.tally.add("topk")
        return found

    def export(self):
        """If it is refused, training goes on."""
        path, method = self.folder / "program.pt2", "loss" if self.case.model.entry == "loss" else "forward"
        try:
            fxembed.export(self.module, path, draw_batch(1, 7), method=method)
        except Exception as error:
            if not (name := refusal(error, self.case)):
                raise
            self.tally.add(name)
            return self.plain.seen[len(self.seen)][1]
        self.tally.add("export")
        with torch.random.fork_rng([]), torch.no_grad():
            return torch.export.load(path).module()(*draw_batch(2, 11, 17))

    def see_weights(self):
        super().see_weights()
        if not self.case.model.exact:  # or the rounding of each step would add up
            weights = dict(self.plain.weights[len(self.weights) - 1])
            for name in self.case.stores.dynamic:  # which a load would start again
                rows = weights.pop(f"{name}.weight")
                self.module.get_submodule(name).weight.data[torch.arange(len(rows))] = rows
            self.module.load_state_dict(weights, strict=not self.case.stores.dynamic)

    def finish(self):
        assert next(self._batches, None) is None and len(self.seen) == len(self.plain.seen)
        self._note_report()

    def _note_report(self):
        report = fxembed.explain(self.module)
        facts, found = report.to_dict(), self.tally
        for graph in report.graphs:
            rows = {stage: [(row.name, row.target) for row in s.rows] for stage, s in graph.snapshots.items()}
            found |= {f"pass {after}" for before, after in pairwise(rows) if rows[before] != rows[after]}
        found |= {f"captured {graph.method}" for graph in report.graphs}
        found |= {f"regroup by {entry['done_by']}" for entry in facts["regroups"]}
        for name, table in facts["tables"].items():
            found |= {key for key in ("fused", "update_fused", "overlapped", "lags", "dynamic") if table[key]}
            found |= {table["sharding"], table["dtype"]} - {None}
            if table["dynamic"] and table["dynamic"]["ids"] > self.case.stores.first_rows[name]:
                found.add("dynamic, and grown")
            if table["offload"]:
                found.add(f"offloaded to {'cpu' if table['offload']['to'] == 'cpu' else 'a folder'}")


def _copied(value, rows):
    """`rows`: how many ids to read of each dynamic table."""
    if isinstance(value, dict):
        return {key: _copied(value[key], rows) for key in sorted(value, key=str)}  # in one order on all ranks
    if isinstance(value, list | tuple):
        return _copied(dict(enumerate(value)), rows)
    if isinstance(value, TableWeight) and value.store.takes_any_id:
        value = value.detach()[torch.arange(rows[value.store.name])]
    if isinstance(value, torch.Tensor):
        return (gather(value) if isinstance(value, TableWeight) else value).detach().to_dense().clone()
    return value


def _difference(actual, expected, tolerance):
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return f" has {list(actual)}, not {list(expected)}"
        texts = ((key, _difference(actual[key], expected[key], tolerance)) for key in expected)
        return next((f"[{key!r}]{text}" for key, text in texts if text), None)
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        same = type(actual) is type(expected) and actual == expected
        return None if same else f" is {actual}, not {expected}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f" is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
    if not expected.numel():
        return None
    error, size = (actual.double() - expected.double()).abs().max(), expected.double().abs().max()
    allowed = tolerance * max(size, 0.25) if expected.is_floating_point() else 0
    return None if error <= allowed else f" is off by {error:.3g}, in values up to {size:.3g}"
