"""Telling code that all ranks run together from code that one may run alone."""

import sys
from typing import Any

from .. import torch_internals
from .store import Store, answering_peers

_ON_ALL_RANKS = "torch.optim.", "torch.distributed.", "torch.nn.utils.clip_grad", "fxembed.checkpoint."


def keeps_shards(store: Store) -> bool:
    """Whether the running code is such that all ranks run it, and none reads its results alone."""
    if store.is_updating or answering_peers.get() or torch_internals.backward_number() >= 0:
        return True
    return any(module.startswith(_ON_ALL_RANKS) for module, _ in _library_frames())


def is_initialising() -> bool:
    return any(module == "torch.nn.init" for module, _ in _library_frames())


def is_clipping() -> bool:
    """Then all ranks want the norm of every gradient, which takes just one collective."""
    return any(function == "clip_grad_norm_" for _, function in _library_frames())


def _library_frames() -> list[tuple[str, str]]:
    """The module and function of each, back to the first that is neither torch's nor ours."""
    frame: Any = sys._getframe(1)
    frames = []
    while frame and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in (
        "torch",
        "fxembed",
        "copy",
        "contextlib",
    ):
        frames.append((module, frame.f_code.co_name))
        frame = frame.f_back
    return frames
