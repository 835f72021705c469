"""A process group on gloo that keeps NCCL's rules, and raises where NCCL would fail or might hang."""

from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from . import streams
from .operators import alias, is_there
from .streams import DEVICE, Stream, current_stream

log = []  # this rank's collectives: the group's name, and the operation
_met = Counter()  # how many it has had with each other rank
_unawaited = set()


class Work(dist.Work):
    def __init__(self, group, event):
        super().__init__()
        self.group, self._event = group, event
        _unawaited.add(self)

    def wait(self, timeout=None):
        current_stream().wait_event(self._event)
        _unawaited.discard(self)
        return True


class Group(dist.ProcessGroup):
    _device_types = (DEVICE,)

    def __init__(self, options, _):
        super().__init__(rank := options.group_rank, size := options.group_size)
        self._gloo = dist.ProcessGroupGloo(options.store, rank, size, options.timeout)
        self._members = list(options.global_ranks_in_group) or list(range(size))
        self._name, self._stream, self._timeout = options.group_id, Stream(), options.timeout

    def getBackendName(self):
        return "strict"

    def getGroupName(self):
        return self._name

    def _get_backend(self, device):
        return SimpleNamespace(options=SimpleNamespace(_timeout=self._timeout), supports_splitting=False)

    def _keep_the_rules(self, what, tensors):
        if not all(is_there(t) and t.layout == torch.strided and t.is_contiguous() for t in tensors):
            raise RuntimeError(f"{what} takes only dense, contiguous tensors on the device.")
        if any(work.group is not self for work in _unawaited):
            raise RuntimeError(f"{what} starts while another communicator has a collective in flight.")
        log.append(own := f"{what} on group {self._name}")
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
        others = [other for other in self._members if other != rank]
        for other in others:
            _met[other] += 1
            store.set(f"order/{rank}/{other}/{_met[other]}", own)
        for other in others:
            if (theirs := store.get(f"order/{other}/{rank}/{_met[other]}").decode()) != own:
                raise RuntimeError(f"Rank {rank} starts {own}, but rank {other} starts {theirs}.")

    def _start(self, what, inputs, outputs, exchange):
        """The ranks meet at once, but the results reach the outputs only in their turn."""
        self._keep_the_rules(what, [*inputs, *outputs])
        current_stream().run()
        results = exchange(*(alias(t).clone() for t in inputs))
        self._stream.wait_stream(current_stream())
        self._stream.put(lambda: [alias(t).copy_(result) for t, result in zip(outputs, results)])
        return Work(self, self._stream.record_event())

    def _in_place(self, what, tensors, start):
        def exchange(*values):
            start(list(values)).wait()
            return values

        self._start(f"{what} of {tensors[0].numel()}", tensors, tensors, exchange).wait()
        (future := torch.futures.Future()).set_result(tensors)
        return _create_work_from_future(future)

    def allreduce(self, tensors, opts):
        return self._in_place("all_reduce", tensors, lambda values: self._gloo.allreduce(values, opts))

    def broadcast(self, tensors, opts):
        return self._in_place("broadcast", tensors, lambda values: self._gloo.broadcast(values, opts))

    def allgather(self, outputs, inputs, opts=None):
        def exchange(value):
            self._gloo.allgather([values := [torch.empty_like(value) for _ in self._members]], [value]).wait()
            return values

        return self._start("all_gather", inputs, outputs[0], exchange)

    def all_to_all_single(self, output, input, output_sizes, input_sizes, opts=None):
        def exchange(value):
            result = torch.empty(output.shape, dtype=output.dtype)
            self._gloo.alltoall_base(result, value, output_sizes, input_sizes).wait()
            return [result]

        return self._start("all_to_all", [input], [output], exchange)

    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        """It holds up the current stream as well as the host."""
        current_stream().put(lambda: (self._keep_the_rules("barrier", []), self._gloo.barrier().wait()))
        streams.synchronize()
