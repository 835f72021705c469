"""`save` and `load`."""

import functools
import io
import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..tables.table import check_ids, tables_of
from ..utils.files import user_path
from ..utils.format import differences
from . import background as threads
from . import folder
from .dynamic import DynamicTables, join_parts
from .group import CheckpointGroup
from .growth import Growth, grown_entries
from .migration import SavedModel
from .weights import facts_of, is_chunked, original_name, outline
from .wrappers import NamedOptimizers, Optimizers

if TYPE_CHECKING:
    from .chunks import Writer


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Mapping[str, Any] | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Write a checkpoint that `load` reads under any plan, on any number of ranks.

        fxembed.save("runs/latest", model, optimizer, extra={"step": step})

    Every rank that shares the model must call it. A checkpoint that is there already stays whole until the
    new one is.

    path: a folder for this checkpoint alone, which all ranks can reach.
    optimizer: one, or a list.
    extra: small values for `load` to return, such as a step count or a scheduler's state. Rank 0's are kept.
    background: copy this rank's share to the CPU, and write it in a thread. Returns a future to wait for.
        With a table that is offloaded to a folder, and so may not fit in RAM, it writes at once.
    """
    from . import chunks

    threads.wait()
    group, fresh = CheckpointGroup(model), None
    with ExitStack() as stack:
        with group.together():
            path = _local(path).absolute() if background else _local(path)
            tensors, values = _contents(model, NamedOptimizers(model, optimizer), extra)
            check_ids(table.status for table in tables_of(model))
        values["dynamic"] = join_parts(model, tensors)
        with group.together():
            torch.save(values, pickled := io.BytesIO())
            writer = chunks.Writer(tensors, group.rank, group.size)
            if group.rank == 0:
                fresh = stack.enter_context(folder.fresh_save(path))
        outlines = {name: outline(tensor) for name, tensor in tensors.items()}
        name, first = group.from_first((fresh and fresh.name, outlines))
        fresh = path / name
        with group.together():
            if differing := differences(outlines, f"on rank {group.rank}", first, "on rank 0"):
                raise ValueError(f"The ranks must save the same model and optimizers: {differing}.")
            if not fresh.is_dir():
                raise folder.unshared(fresh)
        offers = group.to_first(writer.offer())
        with group.together():
            shares = [] if group.rank else writer.share_out(offers)
        share = group.to_each(shares)
        with group.together():
            may_copy = background and not any(table.store.memory.is_on_disk for table in tables_of(model))
            writer.take(share, copy=may_copy)
        if not may_copy:
            _write(group, writer, pickled.getvalue(), fresh, stack)
            return threads.start(lambda: None) if background else None
        aside = group.for_background()
        rest = writer, pickled.getvalue(), fresh, stack.pop_all()
        return threads.start(functools.partial(_write, aside, *rest))


def _write(group: CheckpointGroup, writer: "Writer", values: bytes, fresh: Path, held: ExitStack) -> None:
    """`held`: rank 0's hold on the folder, which this ends."""
    from . import chunks

    with held:
        with group.together():
            written = writer.write(fresh)
            files = folder.seal(fresh, chunks.files_of(written))
        shares = group.to_first((written, files))
        with group.together():
            if group.rank == 0:
                chunks.finish(fresh, [written for written, _ in shares])
                (fresh / folder.VALUES).write_bytes(values)
                files = {name: facts for _, files in shares for name, facts in files.items()}
                folder.switch_to(fresh, files | folder.seal(fresh, [folder.METADATA, folder.VALUES]))
            held.close()  # so that no rank returns while old saves are still being removed


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    weights_only: bool = False,
    grow: bool = False,
) -> dict[str, Any]:
    """Read what `save` wrote into the model and its optimizers, in place, and return its `extra`.

    Every rank that shares the model must call it. Before anything is changed, all ranks raise
    `FileNotFoundError` if there is no checkpoint, and `ValueError` if it is damaged or does not fit. A module
    that converts old entries is their judge, as in `load_state_dict`.

    optimizer: as given to `save`, with or without state of its own. With none, only the model is loaded.
    weights_only: run no code from the files, as in `torch.load`. Without it, load only what you trust.
    grow: tables may have more rows than were saved. Those keep their values, and get fresh optimizer state.
    """
    from . import chunks, unpickling

    threads.wait()
    group = CheckpointGroup(model)
    with ExitStack() as stack:
        with group.together():
            path, optimizers = _local(path), NamedOptimizers(model, optimizer)
            if group.rank == 0:
                stack.enter_context(folder.locked(path, writing=False))
        with group.together():
            manifest = folder.read_manifest(path)
        first = group.from_first(manifest)
        with group.together():
            if manifest != first:
                raise ValueError(f"{str(path)!r} is not the checkpoint that rank 0 is loading.")
            folder.verify(path, manifest, group.rank, group.size)
        with group.together():
            reader = chunks.Reader(current := path / manifest.save, weights_only)
            values = unpickling.read_values(current, weights_only)
            dynamic = DynamicTables(model, reader, values)
            growth = Growth(grown_entries(model, reader.outlines) if grow else {}, values, dynamic.outlines)
            saved = SavedModel(model, values, growth.outlines)
            why = saved.why_unfit(optimizers.names) or optimizers.why_unfit(values)
            if why := why or (growth.why_unfit() if optimizers.names else ""):
                could_grow = not grow and grown_entries(model, reader.outlines)
                hint = " To load into tables with more rows, pass grow=True." if could_grow else ""
                raise ValueError(f"The checkpoint in {str(path)!r} does not fit: {why}.{hint}")
            dynamic.make_room()
            tensors = saved.room(growth.entries) | optimizers.allocate(values, growth.outlines)
        with group.together():
            growth.prepare(tensors)
            reader.read_into(dynamic.read_into(tensors))
            saved.load(tensors)
            optimizers.load(values, tensors)
    return values["extra"]


def _local(path: str | os.PathLike[str]) -> Path:
    return Path(user_path(path, "A checkpoint needs a folder"))


def _contents(
    model: nn.Module, optimizers: NamedOptimizers, extra: Mapping[str, Any] | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors by their stored names, and all else."""
    if not isinstance(extra, Mapping | None):
        raise TypeError(f"extra= takes a dict, but got {type(extra).__name__}.")
    whole = model.state_dict()
    state = {original_name(model, key): value for key, value in whole.items()}
    tensors = {name: value for name, value in state.items() if is_chunked(name, value)}
    records, their_tensors = optimizers.take_apart()
    values = {
        "weights": list(tensors),
        "model": {name: value for name, value in state.items() if name not in tensors},
        "modules": facts_of(model, whole),
        **records,
        "extra": dict(extra or {}),
    }
    return tensors | their_tensors, values
