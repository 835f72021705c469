import functools
import ipaddress
import os
import platform
import shutil
import socket
import sysconfig
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

from .. import kernels
from ..api.transform import transform
from ..inspection.explaining import explain
from ..inspection.verification import verify
from . import Result

_PACKAGES = (
    "fxembed torch numba numpy networkx rich jinja2 pygraphviz triton fbgemm-gpu|fbgemm-gpu-cpu torchrec "
    "tensordict"
)


def run(options: Namespace) -> Result:
    """It fails if a device has no kernel that "auto" would pick, or if that one does not work."""
    versions = {"python": platform.python_version(), **dict(map(_version, _PACKAGES.split()))}
    versions["cuda"] = torch.version.cuda
    devices = [torch.device("cpu"), *[torch.device("cuda", 0)] * torch.cuda.is_available()]
    checks: dict[str, Callable[[], str]] = {
        name: functools.partial(_kernel, name, devices) for name in kernels.NAMES
    }
    checks |= {"gloo": functools.partial(_built_with, "gloo"), "nccl": functools.partial(_built_with, "nccl")}
    checks |= {"hosts": _between_hosts, "cc": _c_compiler, "inductor": _compiler, "drawing": _drawing}
    backends = {}
    for name, check in checks.items():
        try:
            backends[name] = {"works": True, "detail": check()}
        except Exception as error:
            backends[name] = {"works": False, "detail": " ".join(str(error).split()) or repr(error)}
    lines = [f"Versions, on {platform.system()} {platform.machine()}:"]
    lines += [f"  {name:16}{version or 'none'}" for name, version in versions.items()]
    for title, names in (("Kernels:", kernels.NAMES), ("The rest:", list(checks)[len(kernels.NAMES) :])):
        lines.append(title)
        for name in names:
            lines.append(
                f"  {name:11}{'yes' if backends[name]['works'] else 'no':5}{backends[name]['detail']}"
            )
    return Result(
        "\n".join(lines), {"versions": versions, "backends": backends}, int(not backends["auto"]["works"])
    )


def _version(choices: str) -> tuple[str, str | None]:
    for name in choices.split("|"):
        for distribution in metadata.distributions(name=name):
            return name, distribution.version
    return choices.partition("|")[0], None


def _tiny(device: torch.device) -> tuple[nn.Module, torch.Tensor]:
    model = nn.Sequential(nn.EmbeddingBag(10, 8, mode="sum"), nn.Tanh()).to(device)
    return model, torch.tensor([[1, 2], [2, 9]], device=device)


def _kernel(name: str, devices: list[torch.device]) -> str:
    """Has it look rows up and form their gradient on each device, and compares those with torch's."""
    right, refusal = [], None
    for device in devices:
        try:
            chosen = kernels.choose(name, device, torch.float32).backend.name
        except kernels.UnsupportedError as error:
            if name == "auto":
                raise
            refusal = error
            continue
        model, ids = _tiny(device)
        verify(transform(model, kernel=name, strict=True), ids)
        right.append(f"{chosen!r} on {device.type}" if name == "auto" else device.type)
    if refusal and not right:
        raise refusal
    return f"{'picks' if name == 'auto' else 'matches torch on'} {' and '.join(right)}"


def _built_with(backend: str) -> str:
    if not (dist.is_available() and getattr(dist, f"is_{backend}_available")()):
        raise RuntimeError("this torch was built without it")
    if backend == "nccl" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA device")
    return "built into this torch"


def _between_hosts() -> str:
    """As gloo chooses its address. It connects to nothing."""
    need = "sharding needs gloo between hosts, also beside NCCL"
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        interfaces = psutil.net_if_addrs()
        if unknown := [name for name in names.split(",") if name not in interfaces]:
            raise RuntimeError(f"{need}, but GLOO_SOCKET_IFNAME names no interface with {unknown[0]!r}")
        found = (each for name in names.split(",") for each in interfaces[name])
        addresses = [each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
    else:
        try:
            addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
        except OSError:
            addresses = []
    if not addresses or ipaddress.ip_address(addresses[0]).is_loopback:
        raise RuntimeError(
            f"{need}, but gloo would listen on loopback. For several hosts, set GLOO_SOCKET_IFNAME to an "
            "interface that they can reach"
        )
    return f"gloo listens on {addresses[0]}, which the other hosts must be able to reach"


def _c_compiler() -> str:
    need = "Triton builds its launcher on first use"
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        raise RuntimeError(f"{need}, but there is no {' or '.join(names)}. Install one, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError(f"{need}, but Python.h is missing. Install Python's development headers")
    return f"Triton has a C compiler, {path}"


def _compiler() -> str:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return f"compile=True has a C++ compiler, {path}"
    raise RuntimeError(f"compile=True needs a C++ compiler on the CPU, but there is no {' or '.join(names)}")


def _drawing() -> str:
    explain(*_tiny(torch.device("cpu")))._repr_html_()
    return "Graphviz lays out the page's graphs"
