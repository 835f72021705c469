"""For each stored format: how a file is written, and how a run goes on from it. Only public names are used.

`python -m tests.compat.cases FOLDER [NAME ...]` writes the files with the fxembed that is on the path, and
beside them the values that it then computes. Give each release that adds or changes a format a folder of its
own in `stored/`.
"""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import fx
from torch.nn.parallel import DistributedDataParallel

import fxembed

from ..ranks import on_ranks
from .models import FromDict, OnTorchRec, Ranker, Towers, features, ids, train

BEFORE, AFTER = range(3), range(3, 8)
PRUNE = {"item": fxembed.Prune(12, interval=2), "user": fxembed.Prune(0.3, interval=4)}
PRUNED = {"prune": PRUNE}
DYNAMIC = {"dynamic": {"item": fxembed.Dynamic(rows=24, admit=2), "user": fxembed.Dynamic()}}
SHARDING = {"user": "column_wise", "item": "row_wise", "tags": "table_wise"}


class Case(NamedTuple):
    write: Callable
    resume: Callable  # returns the values to compare


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-3)


def row_wise(model):
    return fxembed.optim.RowWiseAdagrad(model.parameters(), 0.1, eps=1e-3)


def trained_on(model, optimizer, batch=ids):
    return train(model, optimizer, AFTER, batch), dict(fxembed.full_state_dict(model))


def write_pickle(build, batch, path):
    model = build()
    train(model, optimizer := row_wise(model), BEFORE, batch)
    torch.save((model, optimizer), path)


def resume_pickle(batch, path):
    model, optimizer = torch.load(path, weights_only=False)
    results = trained_on(model, optimizer, batch)
    assert all(table["update_fused"] for table in fxembed.explain(model).to_dict()["tables"].values())
    return results


def with_options():
    options = {"methods": ["forward", "score"], "passes": fxembed.passes.DEFAULT, "strict": True}
    return fxembed.transform(Ranker(), **options)


def write_graph(trace, path):
    gm = trace()
    for run in fxembed.passes.DEFAULT:
        gm = run(gm)
    torch.save(gm, path)


def resume_graph(path):
    gm = torch.load(path, weights_only=False)
    assert "batched_lookup" in gm.code
    return trained_on(gm, adagrad(gm))


def exported(build):
    """As a bare graph, since the one that `torch.export` makes does not unpickle."""
    gm, graph = torch.export.export(build(), (ids(0),)).module(check_guards=False), fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {})[0])
    return fx.GraphModule(gm, graph)


def _write_on_a_rank(rank, options, make, path):
    model = Ranker()
    fxembed.transform(model, plan=fxembed.plan(model, sharding=SHARDING, **options), **options)
    optimizer = make(model := DistributedDataParallel(model))
    train(model, optimizer, BEFORE, lambda step: ids(step).chunk(2)[dist.get_rank()])
    fxembed.save(path, model, optimizer, extra={"step": len(BEFORE)})


def write_checkpoint(options, make, path):
    on_ranks(2, _write_on_a_rank, options, make, path)


def resume_checkpoint(options, make, path):
    model = fxembed.transform(Ranker(), **options)
    extra = fxembed.load(path, model, optimizer := make(model))
    return extra, trained_on(model, optimizer)


def write_state_dicts(options, make, path):
    model = fxembed.transform(Ranker(), **options)
    train(model, optimizer := make(model), BEFORE)
    torch.save((model.state_dict(), optimizer.state_dict()), path)


def resume_state_dicts(options, make, path):
    model = fxembed.transform(Ranker(), **options)
    for owner, state in zip((model, optimizer := make(model)), torch.load(path)):
        owner.load_state_dict(state)
    return trained_on(model, optimizer)


def write_restored(options, path):
    model = fxembed.transform(Ranker(), **options)
    train(model, adagrad(model), BEFORE)
    torch.save(fxembed.restore(model), path)


def resume_restored(path):
    model = torch.load(path, weights_only=False)
    return trained_on(model, adagrad(model))


def a_plan():
    return fxembed.plan(Ranker(), 2, sharding=SHARDING, memory=1e9, exchange_dtype=torch.bfloat16)


def figures_of(plan):
    plan.check(Ranker())
    data = plan.to_dict()
    cuts = {
        path: [table[key] for key in ("shape", "ranks", "cuts")] for path, table in data["tables"].items()
    }
    assert {path: table["kind"] for path, table in data["tables"].items()} == SHARDING
    assert plan.exchange_dtype is torch.bfloat16
    return cuts, data["ranks"]


def write_values(path):
    plan = a_plan()
    assert plan.placements["item"].blocks  # which are then part of the pickle
    features_ = fxembed.td_to_kjt(features(0))
    path.write_bytes(pickle.dumps((plan, PRUNE, features_, features_["b"], fxembed.MismatchError("No"))))


def resume_values(path):
    plan, prune, keyed, single, error = pickle.loads(path.read_bytes())
    assert prune == PRUNE and keyed.keys() == ["a", "b"] and type(error) is fxembed.MismatchError
    return figures_of(plan), keyed.values(), keyed.offsets(), single.values(), single.offsets()


def write_program(path):
    program = torch.export.export(FromDict(), (features(0),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has the writer's paths
    torch.export.save(program, path)


def resume_program(path):
    gm = torch.export.load(path).module()
    assert "fxembed.td_to_kjt" in gm.code
    return trained_on(gm, adagrad(gm), features)


def case(write, resume, *shared):
    return Case(partial(write, *shared), partial(resume, *shared))


def pickled(build, batch):
    return Case(partial(write_pickle, build, batch), partial(resume_pickle, batch))


def optimizer_state(kind):
    def make(model):
        return kind(model.parameters(), 0.1, eps=1e-3, weight_decay=0.01)

    return case(write_state_dicts, resume_state_dicts, {}, make)


CASES = {
    "model.pt": pickled(with_options, ids),
    "torchrec_model.pt": pickled(lambda: fxembed.transform(OnTorchRec()), features),
    "traced_graph.pt": Case(partial(write_graph, lambda: fx.symbolic_trace(Ranker())), resume_graph),
    "regrouped_graph.pt": Case(partial(write_graph, lambda: exported(Towers)), resume_graph),
    "sharded_checkpoint": case(write_checkpoint, resume_checkpoint, {}, adagrad),
    "pruned_checkpoint": case(write_checkpoint, resume_checkpoint, PRUNED, row_wise),
    "pruned_state_dict.pt": case(write_state_dicts, resume_state_dicts, PRUNED, adagrad),
    "restored_pruned_model.pt": Case(partial(write_restored, PRUNED), resume_restored),
    "dynamic_checkpoint": case(write_checkpoint, resume_checkpoint, DYNAMIC, row_wise),
    "dynamic_state_dict.pt": case(write_state_dicts, resume_state_dicts, DYNAMIC, adagrad),
    "restored_dynamic_model.pt": Case(partial(write_restored, DYNAMIC), resume_restored),
    "plan.json": Case(lambda path: a_plan().save(path), lambda path: figures_of(fxembed.Plan.load(path))),
    "values.pickle": Case(write_values, resume_values),
    "row_wise_adagrad.pt": optimizer_state(fxembed.optim.RowWiseAdagrad),
    "lazy_adam.pt": optimizer_state(fxembed.optim.LazyAdam),
    "partial_row_wise_adam.pt": optimizer_state(fxembed.optim.PartialRowWiseAdam),
    "program.pt2": Case(write_program, resume_program),
}


def write_all(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        torch.manual_seed(0)
        CASES[name].write(folder / name)
    torch.save({name: CASES[name].resume(folder / name) for name in names}, folder / "expected.pt")


if __name__ == "__main__":
    write_all(Path(sys.argv[1]), sys.argv[2:] or CASES)
