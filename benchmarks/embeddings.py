"""Lookups and their updates alone: beside FBGEMM, the machine's bandwidth and `sparse=True`."""

from __future__ import annotations

import statistics

import torch
from bare_loop import bare_step
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import Tensor
from workloads import BATCHES, WORKLOADS, Bags, Workload, steps

import fxembed


def fbgemm_steps(w: Workload) -> tuple[Step, Step]:
    """At its fastest: it gets int32 ids in one tensor, and does not check them."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(w.rows, w.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * w.tables,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        stochastic_rounding=False,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        device="cpu",
    )
    batches = [ids.flatten().int() for ids in w.draw()]
    offsets = torch.arange(w.tables * w.batch + 1, dtype=torch.int32) * w.bag
    gradient = torch.randn(w.batch, w.tables * w.width)

    def forward(number: int) -> Tensor:
        return module(batches[number % BATCHES], offsets)

    return lambda number: forward(number).backward(gradient), torch.no_grad()(forward)


def kernels() -> None:
    columns = ("FBGEMM", "fxembed", "ratio", "FBGEMM forward", "fxembed forward", "ratio")
    print_header("Forward, backward and row-wise Adagrad, ms", "workload", "threads", *columns)
    ratios: dict[int, list[float]] = {threads: [] for threads in THREADS}
    for name, workload in WORKLOADS.items():
        theirs, ours = fbgemm_steps(workload), steps(workload)
        for threads in THREADS:
            torch.set_num_threads(threads)
            step, forward = (list(race({"peer": a, "ours": b}).values()) for a, b in zip(theirs, ours))
            ratios[threads].append(step[0].median / step[1].median)
            print_row(name, threads, *step, ratio(*step), *forward, ratio(*forward))
    for threads, gains in ratios.items():
        print_row("geometric mean", threads, "", "", f"{statistics.geometric_mean(gains):.2f}x", "", "", "")


def floor() -> None:
    torch.set_num_threads(1)
    columns = ("bare loop", "FBGEMM", "fxembed", "over the bare loop", "ratio to FBGEMM")
    print_header("The same step on one thread, ten steps a turn, ms", "workload", *columns)
    for name, w in WORKLOADS.items():
        contenders = bare_step(w), fbgemm_steps(w)[0], steps(w)[0]
        bare, peer, own = race(dict(zip(columns, contenders)), burst=10).values()
        print_row(name, bare, peer, own, ratio(own, bare), ratio(peer, own))


def bytes_to_move(w: Workload) -> float:
    """The ids, the output and its gradient; each distinct row, read, then read and written with its state."""
    distinct = statistics.mean(sum(len(ids.unique()) for ids in batch) for batch in w.draw())
    return w.tables * w.batch * (8 * w.bag + 2 * 4 * w.width) + distinct * (3 * 4 * w.width + 2 * 4)


def bandwidth() -> None:
    w, (source, target) = WORKLOADS["uniform"], torch.ones(2, 1 << 27)
    moved = {"fxembed": bytes_to_move(w), "copy": 2 * source.nbytes, "scaling in place": 2 * source.nbytes}
    contenders = dict(zip(moved, (steps(w)[0], lambda _: target.copy_(source), lambda _: source.neg_())))
    title = f"The uniform workload must move {moved['fxembed'] / 1e6:.0f} MB a step: GB/s, read and written"
    print_header(title, "threads", *moved, "of the copy", "of scaling")
    for threads in THREADS:
        torch.set_num_threads(threads)
        speeds = [timing.rate(moved[name] / 1e6) for name, timing in race(contenders).items()]
        print_row(threads, *speeds, *(f"{speeds[0].median / peer.median:.0%}" for peer in speeds[1:]))


def fixed_cost() -> None:
    w = WORKLOADS["narrow"]._replace(batch=1)
    models = {"sparse=True": Bags(w, sparse=True), "fxembed": fxembed.transform(Bags(w), strict=True)}
    contenders = {name: steps(w, model, torch.optim.Adagrad)[0] for name, model in models.items()}
    print_header("A step with Adagrad, 26 tables and a batch of 1, ms", "steps a turn", *models, "share")
    torch.set_num_threads(2)
    for burst in (3, 100):  # Python takes some ten steps to win the processor's caches back
        peer, own = race(contenders, 1000 // burst, burst).values()
        print_row(burst, peer, own, f"{own.median / peer.median:.0%}")
