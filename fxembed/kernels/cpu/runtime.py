"""Compiling a kernel once, and running it on torch's own threads.

A kernel is a C function that takes tasks from a shared counter until none are left. It is handed
straight to the OpenMP runtime that torch has loaded. Numba's own threading layer is never started:
it resets torch's thread count, kills forked workers, and may bring a second pool to fight the first.
"""

from __future__ import annotations

import ctypes
import functools
import os
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from .. import descriptors, interface
from .simd import advance, fetch_and_add

_WORK_PER_THREAD = 20_000  # floats; below this, waking a thread costs more than it saves
_TASKS_PER_THREAD = 2

# A job is an int64 array: these fields, then where each record's tasks end.
_NEXT_TASK, _DONE, FAULTS, ITEMS, RECORDS, EXTRA, _ENDS = range(7)

_ONLY_FOR_KERNELS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit: Callable[..., Any] = numba.njit(error_model="numpy", forceinline=True, **_ONLY_FOR_KERNELS)


def kernel(specialise: Callable[..., Callable[[Any], None]]) -> Callable[..., Any]:
    """Turn a function from constants to a kernel's body into one that returns the body compiled."""

    @functools.cache
    def compiled(*constants: int | type) -> Any:
        body = specialise(*constants)
        # The name keys the disk cache. Variants that shared one would race on its index, and Numba
        # by itself notices a change only in the body's own file.
        parts = [getattr(part, "__name__", str(part)) for part in (specialise, *constants)]
        body.__qualname__ = "_".join([*parts, _VERSION])
        signature = numba.void(numba.types.CPointer(numba.int64))
        try:
            result: Any = numba.cfunc(signature, cache=True, error_model="numpy")(body)
        except (RuntimeError, OSError):  # no folder for the cache, or no room in it
            result = numba.cfunc(signature, error_model="numpy")(body)
            _warn_of_no_cache()
        result.call = _C_KERNEL(result.address)
        return result

    return compiled


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "fxembed: the CPU kernels cannot be cached on disk, so every process compiles them again. Set "
        "NUMBA_CACHE_DIR to a folder that can be written to.",
        stacklevel=2,
    )


def launch(compiled: Any, records: np.ndarray, rows: str, extra: int = 0) -> int:
    """Run a kernel over `records`, whose field `rows` says how many rows each reads. Returns its faults."""
    most = 1 if _forked else torch.get_num_threads()
    threads, job = _plan(records[rows].tobytes(), records["width"].tobytes(), most)
    job = job[:]
    job[RECORDS], job[EXTRA], start = address(records), extra, job.buffer_info()[0]
    if threads == 1:
        compiled.call(start)
    elif _openmp_parallel:
        # A team of another size than torch's would make the runtime stop and restart threads.
        _openmp_parallel(compiled.address, start, most, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(compiled.call, [start] * threads)
    if job[_DONE] != job[-1]:  # a C function cannot raise, so it just stops
        raise MemoryError("A CPU kernel could not allocate its scratch space.")
    return job[FAULTS]


@functools.lru_cache(64)
def _plan(rows: bytes, widths: bytes, most_threads: int) -> tuple[int, array[int]]:
    """How many threads are worth waking, and a job that splits the records with much work."""
    work = np.frombuffer(rows, np.int64) * (np.frombuffer(widths, np.int64) + 16)  # at least a cache line
    amount = int(work.sum())
    threads = max(1, min(most_threads, amount // _WORK_PER_THREAD))
    splits = threads * _TASKS_PER_THREAD - 1 if threads > 1 else 0
    job = np.zeros(_ENDS + len(work), np.int64)
    job[ITEMS], job[_ENDS:] = len(work), np.add.accumulate(work * splits // (amount or 1) + 1)
    return threads, array("q", job.tobytes())


@jit
def tasks(job: Any) -> Iterator[tuple[int, int, int]]:
    """This thread's tasks: a record's index, which part of it to do, and how many parts it has."""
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
    return ctypes.c_size_t.from_address(id(values) + object.__basicsize__).value


def _after_fork() -> None:
    """A forked child inherits the OpenMP runtime's state, but not its threads."""
    global _forked
    _forked = True


_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(descriptors.__file__), Path(interface.__file__)]
_VERSION = f"{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):x}"
_C_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False
_openmp_parallel = None
if os.name == "posix":
    os.register_at_fork(after_in_child=_after_fork)
    if _openmp_parallel := getattr(ctypes.CDLL(None), "GOMP_parallel", None):
        _openmp_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
