"""From a seed to a case, and from a case to a verdict."""

import contextlib
import pprint
import random
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import count, pairwise

import torch
from torch.nn.parallel import DistributedDataParallel

import fxembed

from ..lagging import always_lagging
from ..sharded import KINDS
from .batches import draw_batch
from .loops import Loop, draw_loop, train
from .models import Written, write_model
from .program import build
from .runs import Run, TransformedRun


@dataclass
class Case:
    seed: int
    ranks: int
    model: Written
    loop: Loop
    sparse: set[str]  # the parameters that get sparse gradients
    sharding: dict[str, str]
    pipelined: bool

    @property
    def lags(self):
        """Whether its tables may, tiny as they are. Their weights are then seen only at the end."""
        return self.model.exact and self.seed % 3 > 0

    def __str__(self):
        plan = f"sharding={self.sharding}, pipelined={self.pipelined}" * (self.ranks > 1)
        return (
            f"{self.model.source}\nentry={self.model.entry}\n{pprint.pformat(self.loop, width=110)}\n{plan}"
        )

    def train(self, run):
        named = dict(run.module.named_parameters())
        tables = {name for name in named if name.startswith("t")}
        names = {"sparse": self.sparse, "tables": tables - self.sparse, "layers": named.keys() - tables}
        torch.manual_seed(self.seed)
        with always_lagging() if self.lags else contextlib.nullcontext():
            train(
                self.loop, run, {key: [named[name] for name in sorted(these)] for key, these in names.items()}
            )
        return run


def draw_case(seed, ranks=1):
    """The seed's first case that torch itself trains soundly, and the plain model's run."""
    for attempt in count():
        draws = random.Random(f"{seed} {ranks} {attempt}")
        torch.manual_seed(0)
        model = write_model(draws, ranks > 1)
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            sparse, dense = _gradient_kinds(model, build(model.source, seed))
            loop = draw_loop(draws, bool(sparse), bool(dense), model.exact, ranks > 1)
            sharding = _draw_sharding(draws, model, sparse) if ranks > 1 else {}
            case = Case(seed, ranks, model, loop, sparse, sharding, ranks > 1 and draws.random() < 0.5)
            plain = case.train(Run(build(model.source, seed), case))
            if not _is_a_known_limit(case) and _is_well_conditioned(case, plain):
                return case, plain


def _is_a_known_limit(case):
    """A sharded `.grad` refuses indices and `all`. Once replaced it is dense, which `SparseAdam` refuses."""
    edits = " ".join(step.edit or "" for step in case.loop.steps)
    replaces = "p.grad = p" in edits and any("SparseAdam" in source for source in case.loop.optimizers)
    return case.ranks > 1 and (replaces or "p.grad[" in edits or ".all()" in edits)


def _is_well_conditioned(case, plain):
    """Whether torch's own results stay well within the tolerance if each weight is off in its last bit."""
    if not all(weight.abs().max() < 100 for weight in plain.weights[-1].values()):
        return False
    model = build(case.model.source, case.seed)
    for weight in model.parameters():
        weight.data.mul_(1 + 2**-23 * torch.randn(weight.shape).sign())
    return not case.train(Run(model, case)).first_difference(plain, case.model.tolerance / 4)


def _gradient_kinds(written, model):
    sum(output.sum() for output in written.call(model, *draw_batch(0, 5))).backward()
    tables = {name: p.grad for name, p in model.named_parameters() if name.startswith("t")}
    sparse = {name for name, gradient in tables.items() if gradient is not None and gradient.is_sparse}
    return sparse, tables.keys() - sparse


def _draw_sharding(draws, model, sparse):
    fixed = {table.owner for table in model.tables if not table.shardable}
    if fixed & {table.owner for table in model.tables if table.sparse}:
        raise ValueError("DDP needs a sparse gradient in every step, and knows of it only from a module")
    kinds = {}
    for table in model.tables:
        options = KINDS[:3] if any(t.sparse for t in model.tables if t.owner == table.owner) else KINDS
        kinds.setdefault(table.owner, "replicated" if table.owner in fixed else draws.choice(options))
    return {table.name: kinds[table.owner] for table in model.tables if table.kind != "Parameter"}


def check(seed, ranks=1):
    """What differs, as a report or None, and a tally of what was rewritten. All ranks must call it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case, plain = draw_case(seed, ranks)
        torch.compiler.reset()
        model = build(case.model.source, seed)
        try:
            run = case.train(TransformedRun(_transformed(model, case), case, plain))
            run.finish()
        except Exception as error:
            if ranks > 1:  # the others cannot go on
                error.add_note(f"Seed {seed}:\n{case}")
                raise
            return f"Seed {seed}:\n{case}\n{traceback.format_exc()}", Counter()
    if text := run.first_difference(plain, case.model.tolerance):
        return f"Seed {seed}:\n{case}\nOn rank {run.rank}, in {text}", Counter()
    eager = any("runs eagerly" in str(warning.message) for warning in caught)
    return None, _tally(model) + Counter({"a part that Dynamo gave up on": eager})


def _transformed(model, case):
    if case.ranks == 1:
        return fxembed.transform(model)
    fxembed.transform(model, plan=fxembed.plan(model, sharding=case.sharding))
    return DistributedDataParallel(model, find_unused_parameters=True)


def _tally(model):
    report = fxembed.explain(model)
    facts, found = report.to_dict(), set()
    for graph in report.graphs:
        rows = {stage: [(row.name, row.target) for row in s.rows] for stage, s in graph.snapshots.items()}
        found |= {f"pass {after}" for before, after in pairwise(rows) if rows[before] != rows[after]}
    found |= {f"captured {graph.method}" for graph in report.graphs}
    found |= {f"regroup by {entry['done_by']}" for entry in facts["regroups"]}
    for table in facts["tables"].values():
        found |= {key for key in ("fused", "update_fused", "overlapped", "lags") if table[key]}
        found |= {table["sharding"], table["dtype"]} - {None}
    return Counter(found)
