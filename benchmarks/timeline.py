"""Draw docs/images/pipeline.png from the profiler's trace of two ranks. Needs matplotlib and tensordict.

torchrun --standalone --nproc-per-node 2 benchmarks/timeline.py
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.patches import Patch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function

import fxembed

PICTURE = Path(__file__).parents[1] / "docs/images/pipeline.png"
KEYS, ROWS, WIDTH, BATCH = [f"f{i}" for i in range(8)], 100_000, 64, 2048
STEPS, FIRST_DRAWN = 10, 6

LOOP = ("next", "forward", "backward", "step")
# An event's lane, and by how many batches it is ahead of the loop.
WORK = {
    "fxembed::input_stage": ("hash and route ids", 1),
    "fxembed::route_ids": ("hash and route ids", 1),
    "fxembed::lookup": ("look up, update", 0),
    "fxembed::own_rows": ("look up, update", 0),
    "fxembed::update": ("look up, update", 0),
}
TRANSFERS = {
    "fxembed::exchange_ids": ("sizes, then ids, until awaited", 1),
    "fxembed::exchange_rows": ("rows, until awaited", 0),
    "fxembed::exchange_gradients": ("gradients, until awaited", 0),
}
LANES = list(dict.fromkeys(["the loop", *(lane for lane, _ in (WORK | TRANSFERS).values())]))
COLOURS = {"batch n": "#8ecae6", "batch n+1": "#ffb703", "batch n+2": "#90be6d"}


class Span(NamedTuple):
    lane: str
    batch: int  # counted from the first that is drawn
    start: float  # ms
    length: float
    label: str


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleDict({k: nn.EmbeddingBag(ROWS, WIDTH, include_last_offset=True) for k in KEYS})
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, WIDTH))
        self.top = nn.Sequential(nn.Linear((len(KEYS) + 1) * WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: TensorDict) -> Tensor:
        features = fxembed.td_to_kjt(batch, KEYS)
        rows = [
            bag(features[k].values() * 40_503 % ROWS, features[k].offsets()) for k, bag in self.bags.items()
        ]
        return self.top(torch.cat([self.bottom(batch["dense"]), *rows], 1)).squeeze(1)


def make_batch() -> TensorDict:
    entries = {"dense": torch.randn(BATCH, 13), "clicked": torch.randint(2, (BATCH,)).float()}
    for key in KEYS:
        offsets = F.pad(torch.randint(20, (BATCH,)).cumsum(0), (1, 0))
        entries[key] = torch.nested.nested_tensor_from_jagged(torch.randint(2**32, (offsets[-1],)), offsets)
    return TensorDict(entries, [BATCH])


def trace() -> profile:
    model = DistributedDataParallel(fxembed.transform(Ranker(), strict=True))
    optimizer = fxembed.optim.RowWiseAdagrad(model.parameters())
    loader = fxembed.pipeline(model, [make_batch() for _ in range(STEPS)], inputs=lambda batch: (batch,))
    for _ in range(2):  # the first epoch compiles
        with profile() as recorded:
            batches = iter(loader)
            for _ in range(STEPS):
                with record_function("next"):
                    batch = next(batches)
                with record_function("forward"):
                    optimizer.zero_grad()
                    loss = F.binary_cross_entropy_with_logits(model(batch), batch["clicked"])
                with record_function("backward"):
                    loss.backward()
                with record_function("step"):
                    optimizer.step()
            next(batches, None)
    return recorded


def spans(recorded: profile) -> Iterator[Span]:
    """Of two turns of the loop, by the machine's clock."""
    origin, turn = recorded.profiler.kineto_results.trace_start_ns() / 1e6, -1 - FIRST_DRAWN
    events = sorted(recorded.events(), key=lambda event: event.time_range.start)
    for at, event in enumerate(events):
        turn, last = turn + (event.name == "next"), event
        if event.name in LOOP:
            lane, ahead = LANES[0], 0
        elif event.name in WORK:
            lane, ahead = WORK[event.name]
        elif event.name in TRANSFERS:
            lane, ahead = TRANSFERS[event.name]
            wait = event.name.replace("exchange", "wait")
            waits = [later for later in events[at:] if later.name == wait]
            sizes = ahead and any("alltoall" in child.name for child in event.cpu_children)
            last = next(iter(waits[1:] if sizes else waits), event)  # this batch's ids are awaited first
        else:
            continue
        if turn in (0, 1):
            start, end = (origin + time / 1e3 for time in (event.time_range.start, last.time_range.end))
            yield Span(lane, turn + ahead, start, end - start, event.name if event.name in LOOP else "")


def draw(ranks: list[list[Span]]) -> None:
    origin = min(span.start for its_spans in ranks for span in its_spans)
    figure, panels = plt.subplots(len(ranks), figsize=(11, 5), sharex=True, layout="constrained")
    for rank, (panel, its_spans) in enumerate(zip(panels, ranks)):
        for lane, batch, start, length, label in its_spans:
            colour, height, start = list(COLOURS.values())[batch], LANES.index(lane), start - origin
            panel.barh(height, length, left=start, color=colour, edgecolor="0.3" if label else colour)
            panel.text(start + length / 2, height, label, ha="center", va="center", fontsize=9)
            if (label, batch) == ("backward", 0):
                end = panel.axvline(start + length, color="0.2", ls=":", label="batch n's backward ends")
        panel.set_yticks(range(len(LANES)), LANES)
        panel.set_title(f"Rank {rank}", loc="left", fontsize=10)
        panel.invert_yaxis()
    panels[-1].set_xlabel("ms")
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=[*keys, end], loc="outside upper right", ncols=4, frameon=False)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    everyone: list = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, list(spans(trace())))
    if dist.get_rank() == 0:
        draw(everyone)
    dist.destroy_process_group()
