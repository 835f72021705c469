"""Running a kernel on torch's own threads.

A kernel is a C function that takes tasks from a shared counter until none are left. It is handed
straight to the OpenMP runtime that torch has loaded. Numba's own threading layer is never started:
it resets torch's thread count, kills forked workers, and may bring a second pool to fight the first.
"""

from __future__ import annotations

import ctypes
import functools
import os
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from .compiling import jit
from .simd import advance, fetch_and_add

LINE = 16  # floats; reading a row costs at least as much as one cache line more
_WORK_PER_THREAD = 20_000  # floats; below this, waking a thread costs more than it saves
_TASKS_PER_THREAD = 2

# A job is an int64 array: these fields, then where each item's tasks end.
_NEXT_TASK, _DONE, FAULTS, ITEMS, COUNT, RECORDS, EXTRA, _ENDS = range(8)


def threads_for(work: int) -> int:
    """How many are worth waking to read so many floats."""
    if work < 2 * _WORK_PER_THREAD or _forked:
        return 1
    return min(torch.get_num_threads(), work // _WORK_PER_THREAD)


def launch(compiled: Any, records: np.ndarray, work: int, extra: int = 0, stripes: int = 1) -> int:
    """Run a kernel whose every task is a part of all the records, in at least so many. Returns its faults."""
    threads = threads_for(work)
    tasks = stripes if threads == 1 else max(stripes, threads * _TASKS_PER_THREAD)
    return _run(compiled, array("q", (0, 0, 0, 1, len(records), address(records), extra, tasks)), threads)


def launch_each(compiled: Any, records: np.ndarray, rows: str, work: int, extra: int) -> None:
    """Run one whose every task is a record, or a part of a large one. `rows`: the field that tells."""
    if (threads := threads_for(work)) == 1:
        job = _one_task_each(len(records))[:]
    else:
        each, job = records[rows] * (records["width"] + LINE), _one_task_each(len(records))[:_ENDS]
        parts = each * (threads * _TASKS_PER_THREAD - 1) // (each.sum() or 1) + 1
        job.frombytes(np.add.accumulate(parts).tobytes())
    job[RECORDS], job[EXTRA] = address(records), extra
    _run(compiled, job, threads)


@functools.lru_cache(64)
def _one_task_each(count: int) -> array[int]:
    return array("q", (0, 0, 0, count, count, 0, 0, *range(1, count + 1)))


def _run(compiled: Any, job: array[int], threads: int) -> int:
    start = job.buffer_info()[0]
    if threads == 1:
        compiled.call(start)
    elif _openmp_parallel:
        # A team of another size than torch's would make the runtime stop and restart threads.
        _openmp_parallel(compiled.address, start, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(compiled.call, [start] * threads)
    if job[_DONE] != job[-1]:  # a C function cannot raise, so it just stops
        raise MemoryError("A CPU kernel could not allocate its scratch space.")
    return job[FAULTS]


@jit
def tasks(job: Any) -> Iterator[tuple[int, int, int]]:
    """This thread's tasks: an item's index, which part of it to do, and how many parts it has."""
    ends, index = advance(job, _ENDS), 0
    task = fetch_and_add(job, 1)
    while task < ends[job[ITEMS] - 1]:
        while ends[index] <= task:
            index += 1
        first = ends[index - 1] if index else 0
        yield index, task - first, ends[index] - first
        fetch_and_add(advance(job, _DONE), 1)
        task = fetch_and_add(job, 1)


@jit
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


def address(values: np.ndarray) -> int:
    """As `values.ctypes.data`, at a tenth of the cost: in NumPy's C API it is an array's first field."""
    return _number_at(id(values) + object.__basicsize__).value


def _after_fork() -> None:
    """A forked child inherits the OpenMP runtime's state, but not its threads."""
    global _forked
    _forked = True


_number_at = ctypes.c_size_t.from_address
_forked = False
_openmp_parallel = None
if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
    if _openmp_parallel := getattr(ctypes.CDLL(None), "GOMP_parallel", None):
        _openmp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
