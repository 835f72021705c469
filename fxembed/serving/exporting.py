"""`export`: a `torch.export` program that needs no fxembed."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..checkpoint.group import CheckpointGroup
from ..compiler.backend import Options
from ..compiler.dry_run import captured_afresh
from ..inspection.comparison import TOLERANCES
from ..tables import watch
from ..tables.table import dry_run
from ..torch_internals import tree_leaves, tree_map
from ..torch_internals.traps import spring
from ..utils.files import user_path
from .arguments import Rebuild, WithoutOwnOperators, plain, taken_apart, with_one_more
from .rows import require_no_fsdp
from .tables import Format, exported_tables, formats_of


class Exported(NamedTuple):
    bytes_before: int  # of the tables' rows and mappings, as they are trained
    bytes_after: int  # and in the program
    difference: float  # the largest between its outputs and the model's, on the batches that were checked


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: tuple[Any, ...],
    *,
    method: str = "forward",
    dtype: Format | Mapping[str, Format] = None,
) -> Exported:
    """Write the model in evaluation mode, for `torch.export.load(path).module()` to run on any batch.

        fxembed.export(model, "ranker.pt2", (ids, offsets), dtype="int8")

    Every rank that shares the model must call it, and rank 0 writes. The model is left as it was. The program
    is checked on the example and on a larger batch before it takes the place of an earlier file.

    example: the method's arguments, with at least two samples. Jagged ones become tuples of plain tensors.
    method: the one that the program is to run.
    dtype: of the tables' rows: `torch.float16`, "int8" or "int4", or a dict of those by table.
    """
    group, result = CheckpointGroup(model), None
    with group.together():
        model, target = torch_internals.unwrap(model), Path(user_path(path, "An export needs a file"))
        if not isinstance(example, tuple):
            raise TypeError(
                f"export takes the tuple of the model's arguments, but got {type(example).__name__}. For one "
                "argument, write (batch,)."
            )
        if not callable(getattr(model, method, None)):
            raise ValueError(f"{type(model).__name__} has no method {method!r} to export.")
        require_no_fsdp(model, "export")
        formats = formats_of(model, dtype)
        if group.rank == 0:
            with _replacing(target) as fresh, _evaluating(model):
                result = _export(model, method, example, formats, fresh)
    return group.from_first(result)


class _Program(nn.Module):
    def __init__(self, model: nn.Module, method: str, rebuild: Rebuild) -> None:
        super().__init__()
        self.model, self._method, self._rebuild = model, method, rebuild

    def forward(self, *args: Any) -> Any:
        run = self.model if self._method == "forward" else getattr(self.model, self._method)
        with WithoutOwnOperators():
            return plain(taken_apart(run(*self._rebuild(args)))[0])


def _export(model: nn.Module, method: str, example: tuple[Any, ...], formats: Any, path: Path) -> Exported:
    form, rebuild = taken_apart(example)
    module, first = _Program(model, method, rebuild), plain(form)
    with captured_afresh(model, None):
        expected = [module(*first)]
        second, output = _another_batch(module, form, expected[0])
        expected.append(output)
    with exported_tables(formats) as sizes:
        with captured_afresh(model, None):
            from_the_tables = [module(*batch) for batch in (first, second)]
        with captured_afresh(model, Options(), method):  # for its stand-ins of TorchRec's methods
            program = _trace(module, first, second)
    program.example_inputs, run = None, program.module()
    try:
        found = [run(*batch) for batch in (first, second)]
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The model's code ties the program to the example's sizes: {error}") from error
    is_exact = all(each in (None, spec.weight.dtype) for spec, each in formats.values())
    _require_alike(found, expected if is_exact else from_the_tables)
    torch.export.save(program, path)
    gaps = [
        _gap(*pair) for pair in zip(tree_leaves(found), tree_leaves(expected)) if isinstance(pair[0], Tensor)
    ]
    return Exported(*sizes, max(gaps, default=0.0))


def _another_batch(module: nn.Module, form: Any, output: Any) -> tuple[Any, Any]:
    """One of another size that the model takes, and what it gives.

    Only trying tells ids from other tensors.
    """
    tensors = [t for t in tree_leaves(plain(form)) if isinstance(t, Tensor) and t.dim()]
    if (
        any(len(tensor) < 2 for tensor in tensors if tensor.dim() == 1)
        or max(map(len, tensors), default=0) < 2
    ):
        raise _too_small()
    outputs = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.dim()]
    for size in dict.fromkeys(map(len, outputs[:1] + tensors)):
        if size < 2:
            raise _too_small()
        for spares in (lambda _: False, _may_be_in_bags):
            batch = with_one_more(form, size, spares)
            if [t.shape for t in tree_leaves(batch) if isinstance(t, Tensor) and t.dim()] != [
                t.shape for t in tensors
            ]:
                with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                    return batch, module(*batch)
    raise ValueError(
        "export could not make a batch of another size that the model takes, so a program would be fit for "
        "just "
        "this one. Each tensor must have a row for each sample, or be a bag's ids, offsets or weights."
    )


def _too_small() -> ValueError:
    return ValueError(
        "torch.export would fix a size of 0 or 1, so the example needs two samples, and two ids for each "
        "feature."
    )


def _may_be_in_bags(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and not (tensor[0] == 0 and bool((tensor[1:] >= tensor[:-1]).all()))


def _trace(module: nn.Module, first: Any, second: Any) -> torch.export.ExportedProgram:
    def apart(value: Any) -> Any:
        """torch would take one tensor that is passed twice for one input."""
        return (
            value.detach().clone(memory_format=torch.contiguous_format)
            if isinstance(value, Tensor)
            else value
        )

    def sizes(value: Any) -> Any:
        return [torch.export.Dim.AUTO] * value.dim() if isinstance(value, Tensor) and value.dim() else None

    for p in module.parameters():
        watch.stop([spring(p)])
    try:
        program = torch.export.export(
            module, tree_map(apart, first), dynamic_shapes=(tree_map(sizes, first),)
        )
    except Exception as error:
        error.add_note("This was raised while fxembed.export had torch.export trace the model.")
        raise
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")][
        -len(tree_leaves(first)) :
    ]
    for at, (traced, one, other) in enumerate(zip(inputs, tree_leaves(first), tree_leaves(second))):
        if isinstance(one, Tensor):
            is_ids = one.dim() == 1 and not one.is_floating_point()
            if any(
                str(size).isdigit() and (is_ids or size != more)
                for size, more in zip(traced.shape, other.shape)
            ):
                raise ValueError(
                    f"The model's code fixes the size of input {at}, {list(one.shape)}, so the program would "
                    "take "
                    "no other. That may be a Python loop over it, or `len` in place of `.shape[0]`."
                )
    return program


def _require_alike(found: Any, expected: Any) -> None:
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if isinstance(one, Tensor) and one.shape == other.shape:
            scale = float(other.double().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
            gap = _gap(one, other)
            is_alike = gap <= TOLERANCES.get(one.dtype, 0 if not one.is_floating_point() else 1e-4) * scale
        else:
            is_alike = not isinstance(one, Tensor) and one == other
        if not is_alike:
            raise ValueError(
                "The exported program gives other outputs than the model, so nothing was written. The model "
                "may "
                "draw random numbers in evaluation, keep state between calls, or keep a batch's size in "
                "Python."
            )


def _gap(one: Tensor, other: Tensor) -> float:
    differs = (one != other) & ~(one.isnan() & other.isnan())
    gaps = (one.double() - other.double()).abs().nan_to_num(torch.inf)[differs]
    return float(gaps.max()) if gaps.numel() else 0.0


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        stack.callback(dry_run.reset, dry_run.set(True))
        stack.enter_context(torch.random.fork_rng([]))
        with torch.no_grad():
            yield


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file that takes its place at the end, unless there is an error."""
    if path.is_dir():
        raise IsADirectoryError(f"An export needs a file, but {str(path)!r} is a folder.")
    (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fxembed-", dir=path.parent) as folder:
        yield (fresh := Path(folder, "program.pt2"))
        with open(fresh, "rb") as file:
            os.fsync(file.fileno())
        fresh.replace(path)
