"""TorchRec's DLRM on two ranks: under fxembed, TorchRec and plain DDP. Prints Markdown tables.

`sharding` and `light` run over loopback. `pipeline` runs over a link with added delay, and needs root.
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence

import link
import torch
import torch.distributed as dist
from models import HEAVY, LIGHT, Dlrm, build_dlrm, draw_dlrm_batch, under_torchrec
from timing import Step, print_header, print_row, race, ratio
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchrec.datasets.utils import Batch
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.models.dlrm import DLRMTrain

import fxembed

RANKS, BATCHES = 2, 64
WAITS = ("ids", "rows", "gradients")
PROBES = 8  # steps that are profiled, or whose bytes are counted


def training(model: nn.Module, optimizer: Optimizer, loader: Iterable[Batch]) -> Step:
    batches = iter(loader)

    def step(_: int) -> None:
        batch = next(batches)
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()

    return step


def ddp(model: nn.Module) -> nn.Module:
    """With the options that TorchRec gives the DDP around its dense layers, but for `static_graph`."""
    return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)


def contenders(size: Dlrm = HEAVY) -> tuple[dict[str, Step], list[Batch], nn.Module, fxembed.Plan]:
    def build() -> nn.Module:
        return DLRMTrain(build_dlrm("meta", size))

    data = [
        Batch(*draw_dlrm_batch(torch.int32, size), torch.randint(2, (size.batch,))) for _ in range(BATCHES)
    ]
    theirs = TrainPipelineSparseDist(*under_torchrec(build(), size), torch.device("cpu"))
    their_batches = itertools.cycle(data)

    dist.broadcast_object_list(example := data[:1])  # so that the ranks make the same plan
    plan = fxembed.plan(model := build(), example=tuple(example), optimizer=size.optimizer)
    model = ddp(fxembed.transform(model, plan=plan, strict=True))
    optimizer = size.optimizer(model.parameters(), lr=0.01)
    pipelined = fxembed.pipeline(model, itertools.cycle(data), inputs=lambda batch: (batch,))
    steps = {
        "TorchRec": training(*under_torchrec(build(), size), itertools.cycle(data)),
        "TorchRec, pipelined": lambda _: theirs.progress(their_batches),
        "fxembed": training(model, optimizer, itertools.cycle(data)),
        "fxembed, pipelined": training(model, optimizer, pipelined),
    }
    return steps, data, model, plan


def sharding(rounds: int) -> None:
    steps, data, model, plan = contenders()
    plain = ddp(DLRMTrain(build_dlrm("cpu")))
    steps = {
        "plain DDP": training(plain, torch.optim.Adagrad(plain.parameters()), itertools.cycle(data))
    } | steps
    timings = race(steps, rounds)
    print_header("A DLRM step on two ranks", "", "ms", "samples/s", "ratio to fxembed")
    for name, timing in timings.items():
        speed = f"{RANKS * HEAVY.batch / timing.median * 1e3:,.0f}"
        print_row(name, timing, speed, f"{timing.median / timings['fxembed'].median:.2f}x")

    ranks = next(weight.store.group for weight in model.parameters() if hasattr(weight, "table"))
    before = ranks.bytes_sent
    for number in range(PROBES):
        steps["fxembed"](number)
    print_header("Bytes sent a step for sharded tables", "rank", "predicted", "measured")
    for rank, measured in enumerate(gather((ranks.bytes_sent - before) / PROBES)):
        print_row(rank, f"{plan.to_dict()['ranks'][rank]['bytes_sent']:,.0f}", f"{measured:,.0f}")


def light(rounds: int) -> None:
    timings = race(contenders(LIGHT)[0], 10 * rounds)
    print_header("A light DLRM's step on two ranks", "", "ms", "ratio to fxembed, pipelined")
    for name, timing in timings.items():
        print_row(name, timing, ratio(timing, timings["fxembed, pipelined"]))


def pipeline(rounds: int) -> None:
    steps, *_ = contenders()
    round_trip, speed = measure_link()
    timings = race(steps, rounds)
    title = f"A DLRM step with a measured round trip of {round_trip:.1f} ms, and {speed:,.0f} MB/s each way"
    waits = {name: waiting(step) for name, step in steps.items() if name.startswith("fxembed")}
    print_header(title, "", "ms", "samples/s", *(f"waits for {what}" for what in WAITS))
    for name, timing in timings.items():
        cells = [f"{ms:.1f}" for ms in waits[name]] if name in waits else [""] * len(WAITS)
        print_row(name, timing, f"{RANKS * HEAVY.batch / timing.median * 1e3:,.0f}", *cells)
    hidden = 1 - waits["fxembed, pipelined"][0] / waits["fxembed"][0]
    *peers, without, ours = (timing.median for timing in timings.values())
    print(
        f"\nThe pipeline hides {hidden:.1%} of the wait for ids, "
        f"and changes throughput by {without / ours - 1:+.1%}, to {min(peers) / ours:.2f}x TorchRec's best."
    )


def waiting(step: Step) -> list[float]:
    """The mean rank's milliseconds a step in each of `WAITS`. That for ids includes the round of sizes."""
    with torch.profiler.profile() as profile:
        dist.barrier()  # starting the profiler takes each rank its own time
        for number in range(PROBES):
            step(number)
    totals = {event.key: event.cpu_time_total for event in profile.key_averages()}
    return [sum(gather(totals[f"fxembed::wait_{what}"])) / RANKS / PROBES / 1e3 for what in WAITS]


def measure_link() -> tuple[float, float]:
    """The round trip in ms, and the MB/s of both ranks sending at once."""
    token, sent, received = torch.zeros(1), *torch.zeros(2, RANKS, 1_000_000)

    def there_and_back(_: int) -> None:
        for operation in (dist.recv, dist.send) if dist.get_rank() else (dist.send, dist.recv):
            operation(token, 1 - dist.get_rank())

    [ping] = race({"": there_and_back}).values()
    [bulk] = race({"": lambda _: dist.all_to_all_single(received, sent)}, rounds=2).values()
    return ping.median, sent[0].nbytes / bulk.median / 1e3


def gather(value: float) -> list[float]:
    values = [0.0] * RANKS
    dist.all_gather_object(values, value)
    return values


def run_rank(benchmark: Callable[[int], None], rounds: int, rank: int, store: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)  # TorchRec's planner
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=2), RANKS, rank)
    benchmark(rounds)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # the pipelines are endless, and still have a batch under way


def launch(hosts: Sequence[Sequence[str]]) -> None:
    """Run this script again as each rank, behind its host's command. Only rank 0 prints."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [*host, sys.executable, *sys.argv, "--rank", str(rank), "--store", f"{folder}/store"],
                stdout=subprocess.DEVNULL if rank else None,
                env=os.environ | {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": str(RANKS)},
            )
            for rank, host in enumerate(hosts)
        ]
        try:
            failed = any(process.wait() for process in processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    if failed:
        sys.exit("error: a rank failed")


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (sharding, light, pipeline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=10, help="turns of three steps for each contender")
    parser.add_argument("--round-trips", type=float, nargs="+", default=[0, 5, 20], metavar="MS")
    parser.add_argument("--relay", action="store_true", help="delay in 64 kB packets, not with wirefilter")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the namespaces are removed
    if options.store:
        run_rank(benchmarks[options.name], options.rounds, options.rank, options.store)
    elif options.name != "pipeline":
        launch([["env", "GLOO_SOCKET_IFNAME=lo"]] * RANKS)
    else:
        for round_trip in options.round_trips:
            with link.hosts(round_trip, options.relay) as (hosts, means):
                print(f"\n# {round_trip:g} ms added to a round trip, over {means}", flush=True)
                launch(hosts)


if __name__ == "__main__":
    main()
