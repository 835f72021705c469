"""A second device, for a machine that has no GPU. fxembed takes its GPU's code path on it.

Its tensors are plain ones, whose memory lies in the host's. It refuses CPU operands, runs Triton's kernels
under the interpreter, and does queued work only once something waits for it. Fresh memory holds NaN.
A process cannot get rid of it again, so each test has its own. An error within backward aborts that.
"""

import threading
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from fxembed import kernels
from fxembed.kernels import regroup
from fxembed.utils import devices

from . import collectives, operators, streams
from .streams import DEVICE

launches = []  # the names of Triton's kernels
_library, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_interpreter = threading.Lock()


class Runtime(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    Stream, CUDAGraph = streams.Stream, streams.CUDAGraph

    def __init__(self):
        for name in ("current_stream", "stream", "synchronize", "graph", "is_current_stream_capturing"):
            setattr(self, name, getattr(streams, name))

    def device(self, device):
        return nullcontext()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved

    def mem_get_info(self, device=None):
        return 2**33, 2**33


def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", Runtime())
    _library.fallback(torch._disable_dynamo(operators.run), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # as for CUDA, whatever other dispatch keys there are
        _aten.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    torch.Tensor.record_stream, torch.Tensor._lazy_clone = operators.record_stream, operators.lazy_clone
    dist.Backend.register_backend("strict", collectives.Group, extended_api=True, devices=[DEVICE.type])
    dist.Backend.backend_capability["gloo"].append(DEVICE.type)
    devices.pinned = operators.pinned
    kernels._PREFERRED[DEVICE.type], regroup._SEGMENT_COPY[DEVICE.type] = ("triton",), "triton"
    _queue_tritons_kernels()


def _queue_tritons_kernels():
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def on_host(tensor):
        if not operators.is_there(tensor) and not hasattr(tensor.untyped_storage(), "is_simulated_pinned"):
            raise ValueError("A kernel's argument is in the host's pageable memory.")
        return operators.alias(tensor)

    def queue(self, *args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))

        def work():
            with _interpreter:
                run(self, *args, **kwargs)

        launches.append(self.fn.__name__)
        streams.current_stream().put(work)

    GridExecutor.__call__ = queue
    backend = kernels.load("triton")
    why_unsupported = backend.why_unsupported
    backend.why_unsupported = lambda device, dtype: (
        why_unsupported(operators.CPU, dtype) if device == DEVICE else "needs the simulated device"
    )
