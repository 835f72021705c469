"""The regroup kernels on the CPU, beside KTRegroupAsDict, split and cat, and a plain copy of the same bytes.

Two float32 tensors are regrouped into three groups of shuffled features. Results add up in a file, so the
sweep can be run in parts. docs/benchmarks.md explains the method.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import Step, print_header, print_row, race
from torch import Tensor

from fxembed.kernels.regroup import RegroupPlan
from fxembed.ops.regroup import Regroup

BATCHES, FEATURES, WIDTHS = (1, 32, 512, 8192), (10, 100, 1000), (4, 16, 64, 256)
KERNELS = ("cpu", "index_select", "split_cat")
MODES = ("forward", "forward and backward")
TORCHREC, BY_HAND, COPY, IN_PLACE = "KTRegroupAsDict", "split and cat", "plain copy", "copy into old memory"
Result = dict[str, Any]


def ways(inputs: list[Tensor], features: int, width: int) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """Each way to regroup, under its name."""
    from torchrec import KeyedTensor
    from torchrec.modules.regroup import KTRegroupAsDict

    order = random.Random(0).sample(range(features), features)
    groups, keys = [order[first::3] for first in range(3)], [f"f{at}" for at in range(features)]
    columns = [(np.array(group)[:, None] * width + np.arange(width)).ravel() for group in groups]
    plan, shapes = RegroupPlan.of([x.shape[1] for x in inputs], columns), [c.shape for c in columns]
    nodes = {
        name: Regroup(plan, shapes, torch.float32, [(0, 1)] * 3, kernel=name) for name in ("auto", *KERNELS)
    }
    module, half = (
        KTRegroupAsDict([[keys[at] for at in group] for group in groups], ["x", "y", "z"]),
        features // 2,
    )
    keyed = [
        KeyedTensor(names, [width] * len(names), x) for names, x in zip((keys[:half], keys[half:]), inputs)
    ]

    def by_hand() -> list[Tensor]:
        parts = inputs[0].split(width, 1) + inputs[1].split(width, 1)
        return [torch.cat([parts[at] for at in group], 1) for group in groups]

    with torch.no_grad():
        torch.testing.assert_close(list(nodes["auto"](*inputs)), by_hand(), rtol=0, atol=0)
    nodes[f"{nodes['auto'].outcome.kernel}*"] = nodes[
        "auto"
    ]  # the choice is timed once, under a starred name
    del nodes[nodes.pop("auto").outcome.kernel]
    calls = {name: lambda node=node: node(*inputs) for name, node in nodes.items()}
    return {**calls, BY_HAND: by_hand, TORCHREC: lambda: list(module(keyed).values())}


def timed(steps: dict[str, Step]) -> dict[str, float]:
    """Median milliseconds. To save minutes, one that is far behind gets the better of two runs at most."""

    def once(step: Step) -> float:
        start = time.perf_counter()
        step(0)
        return (time.perf_counter() - start) * 1e3

    first = {name: ms if (ms := once(step)) > 1000 else min(ms, once(step)) for name, step in steps.items()}
    behind = {
        name
        for name, ms in first.items()
        if ms > max(50, 20 * first[COPY]) or ms > max(1000, 2 * first[COPY])
    }
    raced = {name: step for name, step in steps.items() if name not in behind or name.endswith("*")}
    total = sum(first[name] for name in raced)
    rounds, burst = int(np.clip(200 / total, 3 if total < 1000 else 2, 60)), 5 if total < 100 else 1
    return first | {name: timing.median for name, timing in race(raced, rounds, burst).items()}


def measure(batch: int, features: int, width: int) -> list[Result]:
    counts = (features // 2, features - features // 2)
    inputs = [torch.rand(batch, count * width, requires_grad=True) for count in counts]
    calls = ways(inputs, features, width)
    with torch.no_grad():
        gradients, data = calls[BY_HAND](), [x.detach() for x in inputs]
    results = []
    for mode, moved in zip(MODES, (data, data + gradients)):
        old = [torch.zeros_like(x) for x in moved]
        steps: dict[str, Step] = {
            COPY: lambda _, moved=moved: [x.clone() for x in moved],
            IN_PLACE: lambda _, moved=moved, old=old: [y.copy_(x) for x, y in zip(moved, old)],
        }
        for name, call in calls.items():
            both = lambda _, call=call: torch.autograd.grad(call(), inputs, gradients)  # noqa: E731
            steps[name] = (lambda _, call=call: call()) if mode == MODES[0] else both
        with torch.set_grad_enabled(mode != MODES[0]):
            times = timed(steps)
        choice = next(name for name in times if name.endswith("*"))
        times[choice[:-1]] = times["auto"] = times.pop(choice)
        results.append({"shape": [batch, features, width], "mode": mode, "choice": choice[:-1], "ms": times})
    return results


def summarise(results: list[Result]) -> None:
    def cell(chosen: list[Result], peers: Sequence[str], bound: float) -> str:
        ratios = sorted((r["ms"]["auto"] / min(r["ms"][p] for p in peers), r["shape"]) for r in chosen)
        (worst, shape), within = ratios[-1], sum(ratio <= bound for ratio, _ in ratios)
        median, where = ratios[len(ratios) // 2][0], " x ".join(map(str, shape))
        return f"{median:.2g}; {worst:.2f} at {where}; {within} of {len(ratios)}"

    print_header("The choice's time over a peer's: median; worst; shapes in bound", "peer", "bound", *MODES)
    large = [r for r in results if r["shape"][0] >= 512 and r["shape"][2] >= 16]
    for title, peers, bound, chosen in (
        ("the best kernel", KERNELS, 1.2, results),
        (TORCHREC, [TORCHREC], 1, results),
        (BY_HAND, [BY_HAND], 1, results),
        (f"{COPY}, from batch 512 and width 16", [COPY], 1.5, large),
        (f"{IN_PLACE}, likewise", [IN_PLACE], 1.5, large),
    ):
        if chosen:
            print_row(
                title, bound, *(cell([r for r in chosen if r["mode"] == m], peers, bound) for m in MODES)
            )


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    widths, counts = (sorted({r["shape"][axis] for r in results}) for axis in (2, 1))
    figure = Figure(figsize=(2.7 * len(widths), 3.7 * len(counts) + 0.6), layout="constrained")
    styles = {"cpu": "C0-", "index_select": "C1-", "split_cat": "C2-", BY_HAND: "C4--", TORCHREC: "C3--"}
    for half, mode in zip(figure.subfigures(2), MODES):
        half.suptitle(f"{mode.capitalize()}: time over that of a plain copy", fontweight="bold")
        grid = half.subplots(len(counts), len(widths), sharex=True, sharey=True, squeeze=False)
        for axes, (count, width) in zip(grid.flat, itertools.product(counts, widths)):
            line = [r for r in results if r["mode"] == mode and r["shape"][1:] == [count, width]]
            batches = [r["shape"][0] for r in line]
            for name, style in (*styles.items(), ("auto", "ko")):
                ratios = [r["ms"][name] / r["ms"][COPY] for r in line]
                axes.loglog(batches, ratios, style, label=name, markersize=4)
            axes.axhline(1, color="grey", linewidth=0.6)
            axes.set_title(f"{count} features of width {width}", fontsize=9)
            axes.set_xticks(BATCHES, map(str, BATCHES))
            axes.minorticks_off()
        half.supxlabel("batch", fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("batches", BATCHES), ("features", FEATURES), ("widths", WIDTHS)):
        parser.add_argument(f"--{name}", type=int, nargs="*", default=default)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--most-gb", type=float, default=0.25, help="skip larger inputs; a run takes 8 times this"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).parents[1] / "build/regroup.json",
        help="also names the plot",
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else []

    names = (*KERNELS, BY_HAND, TORCHREC, COPY, IN_PLACE)
    print_header("Regroup, ms", "batch x features x width", "mode", "choice", *names)
    for shape in itertools.product(options.batches, options.features, options.widths):
        if 4 * np.prod(shape) > options.most_gb * 1e9:
            print_row(" x ".join(map(str, shape)), "skipped: see --most-gb")
            continue
        for r in (new := measure(*shape)):
            print_row(
                " x ".join(map(str, shape)), r["mode"], r["choice"], *(f"{r['ms'][n]:.3g}" for n in names)
            )
        results = sorted([r for r in results if r["shape"] != list(shape)] + new, key=lambda r: r["shape"])
        options.results.write_text(json.dumps(results))
    if results:
        summarise(results)
        plot(results, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
