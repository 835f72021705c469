"""The one line on tables of 1M rows x 32 at batch 1024: in libraries' own loops, and under each optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from libraries import TRAINED, Size
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import nn, optim

import fxembed

SIZE = Size(rows=1_000_000, width=32, batch=1024, steps=4)
LIBRARIES: list[tuple[str, dict[str, Any]]] = [
    ("recbole.BPR", {}),
    ("recbole.DeepFM", {}),
    ("deepctr.DeepFM", {"optimizer": "adam"}),
    ("deepctr.DeepFM", {"optimizer": "adagrad"}),
    ("geometric.TransE", {}),
    ("geometric.Node2Vec.sparse", {}),
]
SETTINGS = [
    *("SGD(p)", "SGD(p, momentum=0.9)", "SGD(p, weight_decay=0.01)"),
    "SGD(p, momentum=0.9, nesterov=True, weight_decay=0.01)",
    *("Adagrad(p)", "Adagrad(p, weight_decay=0.01)", "RMSprop(p)", "RMSprop(p, momentum=0.9, centered=True)"),
    *("Adam(p)", "Adam(p, amsgrad=True, weight_decay=0.01)", "AdamW(p)", "AdamW(p, fused=True)"),
]
EDITS: dict[str, Callable[[list[Any]], object]] = {
    "`clip_grad_value_`": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.1),
    "an `isfinite` guard": lambda parameters: all(torch.isfinite(p.grad).all() for p in parameters),
}
# Losses on a table `t` and a batch of ids. The last three need a gradient for every row.
LOSSES = [
    *("t(ids).sum() + t.weight.norm(2)", "t.weight[ids].sum() + t.weight.abs().sum()"),
    *("t(torch.arange(len(t.weight)))[ids].sum()", "(t(ids[:8]) @ t.weight.T).logsumexp(1).sum()"),
    *("(t.weight + t.weight[neighbours])[ids].sum()", "t(neighbours).tanh()[ids].sum()"),
]


def _compare(title: str, build: Callable[[Callable[[nn.Module], object]], Step], steps: int = 1) -> None:
    contenders = {"plain": build(lambda model: None), "fxembed": build(fxembed.transform)}
    cells = []
    for threads in THREADS:
        torch.set_num_threads(threads)
        with warnings.catch_warnings(action="ignore"):
            plain, ours = race(contenders, rounds=5, burst=3 if steps == 1 else 1).values()
        cells += f"{plain.median / steps:.3g}", f"{ours.median / steps:.3g}", ratio(plain, ours)
    print_row(title, *cells)


def _header(title: str, first: str) -> None:
    columns = (f"{what}, {threads} thr." for threads in THREADS for what in ("plain", "fxembed", "gain"))
    print_header(f"{title} (ms a step)", first, *columns)


def libraries() -> None:
    _header("Libraries' own loops", "model")
    for name, options in LIBRARIES:

        def build(prepare: Any, name: str = name, options: Any = options) -> Step:
            with warnings.catch_warnings(action="ignore"):
                epoch = TRAINED[name](prepare, SIZE, **options)[1]
            return lambda _: epoch()

        _compare(", ".join([name, *options.values()]), build, SIZE.steps)


def optimizers() -> None:
    _header("Optimizer settings", "setting")
    cases = [(f"`{setting}`", setting, torch.float32, None) for setting in SETTINGS]
    cases += [(f"`{s}`, bfloat16", s, torch.bfloat16, None) for s in ("SGD(p, momentum=0.9)", "AdamW(p)")]
    cases += [("`RMSprop(p, eps=1e-3)`, float16", "RMSprop(p, eps=1e-3)", torch.float16, None)]
    cases += [(f"`{s}`, {edit}", s, torch.float32, edit) for edit in EDITS for s in ("Adagrad(p)", "Adam(p)")]
    for title, setting, dtype, edit in cases:

        def build(prepare: Any, setting: str = setting, dtype: Any = dtype, edit: Any = edit) -> Step:
            prepare(
                model := nn.Sequential(nn.Embedding(SIZE.rows, SIZE.width), nn.Linear(SIZE.width, 1)).to(
                    dtype
                )
            )
            optimizer = eval(setting, {**vars(optim), "p": (parameters := list(model.parameters()))})

            def step(_: int) -> None:
                optimizer.zero_grad()
                model(torch.randint(SIZE.rows, (SIZE.batch,))).square().mean().backward()
                if edit:
                    EDITS[edit](parameters)
                optimizer.step()

            return step

        _compare(title, build)


def readers() -> None:
    _header("Other readers of a table, under Adam", "loss")
    neighbours = torch.randint(SIZE.rows, (SIZE.rows,))
    for source in LOSSES:

        def build(prepare: Any, source: str = source) -> Step:
            scope = {"torch": torch, "neighbours": neighbours}
            exec(f"def loss(self, ids):\n    t = self.t\n    return {source}", scope)
            model = type("Model", (nn.Module,), {"loss": scope["loss"]})()
            model.t = nn.Embedding(SIZE.rows, SIZE.width)
            prepare(model)
            optimizer = optim.Adam(model.parameters())

            def step(_: int) -> None:
                optimizer.zero_grad()
                model.loss(torch.randint(SIZE.rows, (SIZE.batch,))).backward()
                optimizer.step()

            return step

        _compare(f"`{source}`", build)
