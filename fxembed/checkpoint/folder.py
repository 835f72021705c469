"""A checkpoint's folder: a manifest that names one save and the checksums of its files.

A save is written to a fresh subfolder, and counts from the moment that a rename replaces the manifest.
"""

import errno
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

FORMAT = 1
MANIFEST = "fxembed-checkpoint.json"
VALUES = "values.pt"
METADATA = ".metadata"  # torch's name
_LARGEST_MANIFEST = 1 << 28  # bytes: twice what the most ranks need
_SAVE = re.compile(r"save-[0-9a-f]{32}")
_OURS = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?|values\.pt|fxembed-checkpoint\.json")

Files = dict[str, dict[str, Any]]  # each one's "bytes" and "sha256"


class Manifest(NamedTuple):
    save: str
    files: Files


class DamagedError(ValueError):
    @classmethod
    def of(cls, path: Path, what: str) -> Self:
        return cls(f"The checkpoint in {str(path)!r} is damaged: {what}.")


@contextmanager
def fresh_save(path: Path) -> Iterator[Path]:
    """An empty subfolder. Afterwards, only the save that the manifest names is left."""
    if path.is_file():
        raise FileExistsError(f"{str(path)!r} is a file, but a checkpoint is a folder.")
    path.mkdir(parents=True, exist_ok=True)
    names = sorted(os.listdir(path))
    if others := [n for n in names if n != MANIFEST and not _SAVE.fullmatch(n) and not n.startswith(".")]:
        raise FileExistsError(
            f"{str(path)!r} holds {others[0]!r}, which is no part of a checkpoint. Give `save` a folder of "
            "its own."
        )
    with locked(path, writing=True):
        _tidy(path)
        try:
            (fresh := path / f"save-{uuid.uuid4().hex}").mkdir()
            yield fresh
        finally:
            _tidy(path)


def seal(folder: Path, names: Iterable[str]) -> Files:
    """Put the files on the disk for good, and describe them."""
    for name in (names := list(names)):
        _sync(folder / name)
    return {n: {"bytes": (folder / n).stat().st_size, "sha256": _sha256(folder / n)} for n in names}


def switch_to(fresh: Path, files: Files) -> None:
    path = fresh.parent
    if unseen := [name for name in files if not (fresh / name).exists()]:
        raise unshared(fresh / unseen[0])
    fields = {"format": FORMAT, "save": fresh.name, "files": files}
    (fresh / MANIFEST).write_text(json.dumps({**fields, "sha256": _digest(fields)}, indent=1))
    for each in (fresh / MANIFEST, fresh, path):
        _sync(each)
    os.replace(fresh / MANIFEST, path / MANIFEST)
    _sync(path)
    with suppress(PermissionError):  # it may be one that we can enter but not list
        _sync(path.parent)


def unshared(unseen: Path) -> ValueError:
    return ValueError(
        f"{str(unseen)!r} was written by another rank, but is not there for this one. All ranks must give "
        "the same path, on a file system that they share."
    )


def read_manifest(path: Path) -> Manifest:
    if path.is_file():
        raise FileNotFoundError(f"There is no checkpoint in {str(path)!r}: it is a file, not a folder.")
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(f"There is no checkpoint in {str(path)!r}: it has no {MANIFEST}.")
    if (size := (path / MANIFEST).stat().st_size) > _LARGEST_MANIFEST:
        raise DamagedError.of(path, f"{MANIFEST} has {size:,} bytes")
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        later = fields["format"] > FORMAT
        whole = later or fields.pop("sha256") == _digest(fields)
    except (ValueError, LookupError, TypeError, RecursionError):
        whole = False
    if not whole:
        raise DamagedError.of(path, f"{MANIFEST} fails its checksum")
    if later:
        raise ValueError(
            f"The checkpoint in {str(path)!r} has format {fields['format']}, but this fxembed knows only "
            f"{FORMAT}. Upgrade fxembed."
        )
    return Manifest(fields["save"], fields["files"])


def verify(path: Path, manifest: Manifest, rank: int, count: int) -> None:
    """Each of `count` ranks checks every file's size, and its share of the checksums."""
    for at, (name, facts) in enumerate(manifest.files.items()):
        file, shown = path / manifest.save / name, f"{manifest.save}/{name}"
        if not file.is_file():
            raise DamagedError.of(path, f"{shown} is missing")
        if (size := file.stat().st_size) != facts["bytes"]:
            raise DamagedError.of(path, f"{shown} has {size} bytes, but was written with {facts['bytes']}")
        if (at % count == rank or name in (VALUES, METADATA)) and _sha256(file) != facts["sha256"]:
            raise DamagedError.of(path, f"{shown} fails its checksum")


@contextmanager
def locked(path: Path, writing: bool) -> Iterator[None]:
    """Keep another job from removing a save that is being written or read, where files can be locked."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                file = stack.enter_context(open(path / ".lock", "a" if writing else "r"))
                fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked worker may keep the file open
        yield


def _tidy(path: Path) -> None:
    """Remove older and unfinished saves, file by file, so that nothing but our own can go."""
    try:
        current = read_manifest(path).save
    except FileNotFoundError:
        current = None
    except DamagedError:  # any of them may be the one to rescue
        return
    for folder in path.iterdir():
        if _SAVE.fullmatch(folder.name) and folder.name != current and not folder.is_symlink():
            with suppress(OSError):
                for file in folder.iterdir():
                    if _OURS.fullmatch(file.name):
                        file.unlink()
                folder.rmdir()


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # as on some network drives
            raise
    finally:
        os.close(descriptor)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
