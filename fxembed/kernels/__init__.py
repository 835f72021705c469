"""Tensors to tensors: the back ends, and the choice among them. Each is imported on first use."""

import functools
import importlib
from typing import NamedTuple

import torch

from .interface import Backend

# How to get each back end's dependencies.
_INSTALL = {
    "reference": "",
    "cpu": "Run `pip install --upgrade numba`.",
    "triton": "Install the Triton release that goes with your torch; CUDA builds of torch bring it along.",
    "fbgemm": "Install the FBGEMM release built for your torch (1.8 for torch 2.13, one minor version for "
    "each of torch's): `pip install fbgemm-gpu` for CUDA, or `pip install fbgemm-gpu-cpu`.",
}
# What "auto" tries, fastest first. FBGEMM is not among them: it is slower, and waits for the device.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton",)}

NAMES = ("auto", *_INSTALL)


class UnsupportedError(RuntimeError):
    """No kernel, or not the one asked for, can run these tables."""


class Choice(NamedTuple):
    backend: Backend
    why: str


@functools.cache
def load(name: str) -> Backend:
    try:
        return importlib.import_module(f".{name}", __name__).BACKEND
    except Exception as error:  # a library built for another torch fails in all sorts of ways
        raise UnsupportedError(f"The {name!r} kernel cannot be loaded ({error}). {_INSTALL[name]}") from error


def sweeps_on(device: torch.device) -> bool:
    """Of the back end that "auto" would pick there, whether or not this machine has such a device."""
    return device.type in _PREFERRED


def choose(kernel: str, device: torch.device, dtype: torch.dtype) -> Choice:
    """The back end for tables of this device and dtype. One asked for by name is returned or raises."""
    refusals = []
    for name in _PREFERRED.get(device.type, ()) if kernel == "auto" else (kernel,):
        try:
            backend = load(name)
        except UnsupportedError as error:
            refusals.append(str(error))
            continue
        if (reason := backend.why_unsupported(device, dtype)) is None:
            return Choice(
                backend, f"the fastest on {device.type}" if kernel == "auto" else "asked for by name"
            )
        refusals.append(f"The {name!r} kernel {reason}.")
    raise UnsupportedError(" ".join(refusals) or f"No fast kernel runs on {device.type}.")


def backend_or_none(kernel: str, like: torch.Tensor) -> Backend | None:
    """What `choose` gives for a table of this tensor's device and dtype, if anything."""
    try:
        return choose(kernel, like.device, like.dtype).backend
    except UnsupportedError:
        return None
