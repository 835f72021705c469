"""Row gradients that a CUDA graph makes.

A replay writes the same memory again, but runs no Python. What happened to such a gradient since, as when it
was zeroed, summed or materialized, is therefore undone by hand.
"""

import copy
import functools
from dataclasses import fields
from typing import Any

import torch

from ..torch_internals.parallel import call_around
from ..utils.devices import runtime_of

_made: dict[Any, None] = {}  # the `LazyGradient`s that the capture under way has made or zeroed
_earlier: list[str] = []  # the tables to whose earlier gradients it has added


def note(lazy: Any) -> None:
    """Call it during a capture."""
    _follow_graphs(lazy.device)
    _made[lazy], lazy.is_graphed = None, True


def note_addition(lazy: Any, name: str) -> None:
    _follow_graphs(lazy.device)
    if lazy not in _made:
        _earlier.append(name)


def _follow_graphs(device: torch.device) -> None:
    _follow(runtime_of(device).CUDAGraph)


@functools.cache
def _follow(kind: type) -> None:
    def end(original: Any, graph: Any) -> None:
        made, names = [(lazy, copy.copy(lazy)) for lazy in _made], sorted(set(_earlier))
        _made.clear()
        _earlier.clear()
        original(graph)
        vars(graph)["_row_gradients"] = made
        if names:
            raise RuntimeError(
                f"This step cannot be captured in a CUDA graph: it adds to the earlier gradients of {names}. "
                "Call zero_grad() within the capture, or with set_to_none=True before it."
            )

    def replay(original: Any, graph: Any) -> None:
        for lazy, was in vars(graph).get("_row_gradients", ()):
            if lazy.pieces is not was.pieces or lazy.materialized is not was.materialized:
                for field in fields(lazy):
                    setattr(lazy, field.name, getattr(was, field.name))
        original(graph)

    call_around(kind, "capture_end", end)
    call_around(kind, "replay", replay)
