"""From a seed to a case, and from a case to a verdict."""

import contextlib
import pprint
import random
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist

from ..lagging import always_lagging
from .batches import draw_batch
from .loops import Loop, draw_loop, train
from .models import Written, write_model
from .program import build
from .refusals import is_exportable, refusal
from .runs import Run, TransformedRun
from .stores import Stores, draw_stores


@dataclass
class Case:
    seed: int
    ranks: int
    model: Written
    loop: Loop
    sparse: set[str]  # the parameters that get sparse gradients
    stores: Stores
    pipelined: bool

    @property
    def lags(self):
        """Whether its tables may, tiny as they are. Their weights are then seen only at the end."""
        return self.model.exact and self.seed % 3 > 0

    def __str__(self):
        options = "\n".join(pprint.pformat(each, width=110) for each in (self.loop, self.stores))
        return f"{self.model.source}\nentry={self.model.entry}, pipelined={self.pipelined}\n{options}"

    def build(self, seed):
        return self.stores.blank(build(self.model.source, seed))

    def train(self, run):
        torch.manual_seed(self.seed)
        with always_lagging() if self.lags else contextlib.nullcontext():
            train(self.loop, run)
        return run


def draw_case(seed, ranks=1):
    """The seed's first case that torch itself trains soundly, and the plain model's run."""
    for attempt in count():
        draws = random.Random(f"{seed} {ranks} {attempt}")
        torch.manual_seed(0)
        model = write_model(draws, ranks > 1)
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            sparse, dense = _gradient_kinds(model, built := build(model.source, seed))
            loop = draw_loop(draws, bool(sparse), bool(dense), model.exact, is_exportable(model), ranks > 1)
            stores = draw_stores(draws, model, built, loop, ranks > 1)
            case = Case(seed, ranks, model, loop, sparse, stores, draws.random() < 0.5)
            plain = case.train(Run(case.build(seed), case))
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
    model = case.build(case.seed)
    for weight in model.parameters():
        weight.data.mul_(1 + 2**-23 * torch.randn(weight.shape).sign())
    text = case.train(Run(model, case)).first_difference(plain, case.model.tolerance / 4)
    differs = torch.tensor(1 if text else 0)
    if case.ranks > 1:  # each has seen its own outputs
        dist.all_reduce(differs)
    return not differs


def _gradient_kinds(written, model):
    sum(output.sum() for output in written.call(model, *draw_batch(0, 5))).backward()
    tables = {name: p.grad for name, p in model.named_parameters() if name.startswith("t")}
    sparse = {name for name, gradient in tables.items() if gradient is not None and gradient.is_sparse}
    return sparse, tables.keys() - sparse


def check(seed, ranks=1):
    """What differs, as a report or None, and a tally of what was in effect. All ranks must call it."""
    with warnings.catch_warnings(record=True) as caught, _shared_folder(ranks) as folder:
        warnings.simplefilter("always")
        case, plain = draw_case(seed, ranks)
        torch.compiler.reset()
        run = TransformedRun(case, plain, folder)
        try:
            case.train(run.start()).finish()
        except Exception as error:
            if name := refusal(error, case):
                run.tally = {name}
            elif ranks > 1:  # the others cannot go on
                error.add_note(f"Seed {seed}:\n{case}")
                raise
            else:
                return f"Seed {seed}:\n{case}\n{traceback.format_exc()}", Counter()
    if any("was used after the optimizer's step" in str(warning.message) for warning in caught):
        for twin in (run, plain):
            twin.seen = [each for each in twin.seen if not each[0].endswith("gradients after the last step")]
    if text := run.first_difference(plain, case.model.tolerance):
        return f"Seed {seed}:\n{case}\nOn rank {run.rank}, in {text}", Counter()
    eager = any("runs eagerly" in str(warning.message) for warning in caught)
    refused = any(name.startswith("refused") for name in run.tally)
    return None, Counter(run.tally) + Counter({"a part that Dynamo gave up on": eager, "refused": refused})


@contextlib.contextmanager
def _shared_folder(ranks):
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        if ranks > 1:
            dist.broadcast_object_list(folders)
        yield Path(folders[0])
        if ranks > 1:
            dist.barrier()
