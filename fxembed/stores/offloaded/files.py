"""Tensors in memory-mapped scratch files."""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...torch_internals.traps import mark_private
from ...utils.format import in_bytes
from ...utils.memory import available_memory

_NOTICE = (
    "The .scratch files here hold the tables of a running fxembed job, and go when it ends.\n"
    "They are no checkpoint: to keep a model, call fxembed.save.\n"
)
_ROOM = 8  # times the files so far, since optimizer state may follow
_SAMPLE = 16  # rows, which tell whether a batch's pages are in memory
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_folders: weakref.WeakValueDictionary[tuple[Path, int], Folder] = weakref.WeakValueDictionary()
_files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
_libc = ctypes.CDLL(None) if hasattr(os, "posix_fallocate") else None


class Folder:
    """One rank's hold on a folder, which lasts as long as any of its files."""

    @staticmethod
    def at(path: str, rank: int) -> Folder:
        """Tables of one process may share it."""
        if (folder := _folders.get(key := (Path(path).resolve(), rank))) is None:
            folder = _folders[key] = Folder(*key)
        return folder

    def __init__(self, path: Path, rank: int) -> None:
        if _libc is None:
            raise OSError("Offloading to a folder needs Linux, where a file's space can be reserved.")
        import fcntl

        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / f"fxembed-rank{rank}.lock", os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, _unlock, lock, os.getpid())
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"Another job has tables in {str(path)!r}. Give each job a folder of its own."
            ) from None
        os.write(lock, _NOTICE.encode())
        for left_over in path.glob(f"fxembed-rank{rank}-*.scratch"):  # by a job that was killed
            left_over.unlink()
        self.path = path
        self.paths = (path / f"fxembed-rank{rank}-{number}.scratch" for number in itertools.count())


class MappedFile(mmap.mmap):
    """It is removed when no tensor has its memory any more."""

    folder: Folder
    path: Path
    rows: int
    address: int

    @classmethod
    def zeros(
        cls, folder: Folder, name: str, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[MappedFile, Tensor]:
        """The space is reserved, or a write to a full disk would kill the process later."""
        path, size = next(folder.paths), math.prod(shape) * dtype.itemsize
        try:
            with open(path, "x+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                self = cls(file.fileno(), size)
        except OSError as error:
            path.unlink(missing_ok=True)
            text = (
                f"Table {name!r} needs a further {in_bytes(size)} in {str(path.parent)!r}: {error.strerror}"
            )
            raise OSError(error.errno, text) from None
        weakref.finalize(self, _remove, path, os.getpid())
        tensor = mark_private(torch.frombuffer(self, dtype=dtype).resize_(shape))
        self.folder, self.path, self.rows, self.address = folder, path, shape[0], tensor.data_ptr()
        _files.add(self)
        # Huge pages make lookups faster, but where they cannot all stay in memory, each row would read one.
        all_fit = _ROOM * sum(map(len, _files)) < available_memory(
            torch.device("cpu"), int(os.environ.get("WORLD_SIZE", 1))
        )
        for each in _files:
            each.madvise(mmap.MADV_RANDOM)
            with suppress(OSError):
                each.madvise(mmap.MADV_HUGEPAGE if all_fit else mmap.MADV_NOHUGEPAGE)
        return self, tensor

    def share_in_memory(self, rows: np.ndarray) -> float:
        """Of the pages that these rows start on, by a sample."""
        assert _libc is not None
        found, sample = ctypes.c_ubyte(), rows[:: len(rows) // _SAMPLE + 1] * (len(self) // self.rows)
        count = 0
        for start in (sample & -mmap.PAGESIZE).tolist():
            _libc.mincore(ctypes.c_void_p(self.address + start), ctypes.c_size_t(1), ctypes.byref(found))
            count += found.value & 1
        return count / len(sample)

    def ask_for(self, rows: np.ndarray) -> None:
        """Have the system read all their pages at once. A kernel would wait for one after another."""
        assert _libc is not None
        size, advise = (
            len(self) // self.rows,
            _libc.madvise,
        )  # which lets other threads run, unlike the method
        for start in (np.unique(rows) * size + self.address).tolist():
            advise(
                ctypes.c_void_p(start & -mmap.PAGESIZE),
                ctypes.c_size_t(start % mmap.PAGESIZE + size),
                mmap.MADV_WILLNEED,
            )


def page_faults() -> int:
    """How often this process has had to wait for a disk."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def _unlock(lock: int, process: int) -> None:
    import fcntl

    if os.getpid() == process:  # a forked worker may keep the file open
        fcntl.flock(lock, fcntl.LOCK_UN)
    os.close(lock)


def _remove(path: Path, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError):
            path.unlink()


def _after_fork() -> None:
    """What a forked worker writes must not reach the job's tables, and even a lookup may write."""
    assert _libc is not None
    for each in _files:
        with suppress(OSError), open(each.path, "rb") as file:
            place, access = (
                (ctypes.c_void_p(each.address), ctypes.c_size_t(len(each))),
                mmap.PROT_READ | mmap.PROT_WRITE,
            )
            _libc.mmap(
                *place,
                access,
                mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE,
                file.fileno(),
                ctypes.c_long(0),
            )


if _libc is not None:
    os.register_at_fork(after_in_child=_after_fork)
