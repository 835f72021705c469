"""Streams whose work stays queued until something waits for it, and the memory that they hand out."""

import threading
import traceback
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

DEVICE = torch.device("privateuseone", 0)
waits = []  # for each time that the host had to wait, the line of fxembed that made it, if any
uploads = []  # the bytes of each copy from the host
_seen = Counter()  # how much of each stream's work the host knows to be done


class State(threading.local):
    stream = None


_program, _thread = SimpleNamespace(stream=None, graph=None), State()


def _state():
    """Backward runs in a thread that Python did not start, and on the program's stream."""
    is_python = type(threading.current_thread()) is threading.Thread
    return _thread if is_python else _program


class Stream:
    device = DEVICE

    def __init__(self, device=None):
        self.clock = Counter()  # how much of each stream's work comes before this one's next
        self._queue, self._done, self._lock = deque(), 0, threading.Lock()

    def put(self, work):
        if _program.graph is not None:
            _program.graph.work.append(work)
        else:
            self._queue.append(work)
            self.clock[self] += 1

    def run(self, end=None):
        """Let the device get that far. The host does not learn of it."""
        end = self.clock[self] if end is None else end
        while self._done < end:
            if self._lock.acquire(timeout=0.01):
                try:
                    if self._done < end:
                        self._run_one()
                finally:
                    self._lock.release()

    def _run_one(self):
        try:
            with torch.inference_mode(), torch._C._DisableAutocast():
                self._queue.popleft()()
        finally:
            self._done += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.clock |= event.clock
        self.put(event.run)

    def wait_stream(self, other):
        self.wait_event(Event(other))

    def synchronize(self):
        Event(self).synchronize(always=True)


class Event:
    def __init__(self, stream):
        self._stream, self.clock = stream, stream.clock.copy()

    def run(self):
        self._stream.run(self.clock[self._stream])

    def query(self):
        _refuse_in_capture("ask how far the device is")
        return self.clock <= _seen

    def synchronize(self, always=False):
        if not self.query() or always:
            ours = [frame for frame in traceback.extract_stack() if "/fxembed/" in frame.filename]
            waits.append(ours and f"{ours[-1].filename.rpartition('/fxembed/')[2]}:{ours[-1].lineno}")
        self.run()
        for stream, count in self.clock.items():
            _seen[stream] = max(_seen[stream], count)


_default = Stream()
_streams = {_default}


def current_stream(device=None):
    return _state().stream or _default


@contextmanager
def stream(chosen):
    state = _state()
    before, state.stream = state.stream, chosen
    _streams.add(chosen)
    try:
        yield
    finally:
        state.stream = before


def synchronize(device=None):
    for each in list(_streams):
        each.synchronize()


def is_current_stream_capturing():
    return _program.graph is not None


def _refuse_in_capture(what):
    if is_current_stream_capturing():
        raise RuntimeError(f"The host cannot {what} while a graph is captured.")


class CUDAGraph:
    """Its work knows only addresses."""

    def __init__(self):
        self.work = []

    def capture_begin(self):
        _program.graph = self

    def capture_end(self):
        _program.graph = None

    def replay(self):
        for work in self.work:
            current_stream().put(work)


@contextmanager
def graph(captured):
    synchronize()
    with stream(Stream()):
        captured.capture_begin()
        try:
            yield
        finally:
            captured.capture_end()


_free = defaultdict(list)  # by pool and size: memory, and the events that must pass before it is used again
_all = []


class Block:
    """As in torch's allocator, a stream may use it again at once, unless `record_stream` named others."""

    def __init__(self, size):
        pool = _program.graph or current_stream()
        self._free, self.streams = _free[pool, size := -(-size // 512) * 512], set()
        ready = [each for each in self._free if all(event.clock <= _seen for event in each[1])]
        if ready:
            self._free.remove(chosen := min(ready, key=lambda each: each[0]))
            self.address, _, memory = chosen
        else:
            _all.append(memory := np.empty(size + 512, np.uint8))
            self.address = -(-memory.ctypes.data // 512) * 512
        self._memory = memory
        current_stream().put(lambda: memory.fill(0xFF))  # NaN, or -1

    def __del__(self):
        self._free.append((self.address, [Event(each) for each in self.streams], self._memory))
