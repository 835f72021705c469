"""`export`: a `torch.export` program that needs no fxembed."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .. import torch_internals
from ..checkpoint.group import CheckpointGroup
from ..compiler.backend import Options
from ..compiler.dry_run import captured_afresh, preserve_values
from ..inspection.comparison import TOLERANCES
from ..tables import watch
from ..torch_internals import tree_leaves, tree_map
from ..torch_internals.traps import materialize
from ..utils.files import user_path
from .arguments import Rebuild, WithoutOwnOperators, plain, taken_apart
from .batches import REFUSALS, other_batches
from .rows import CHUNK, require_no_fsdp
from .tables import Format, exported_tables, formats_of


class Exported(NamedTuple):
    bytes_before: int  # of the tables' rows and mappings, as they are trained
    bytes_after: int  # and in the program
    difference: (
        float  # the largest between its floating outputs and the model's, on the batches that were checked
    )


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
    is checked on the example and on other batch sizes before it takes the place of an earlier file.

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
        output = _run(module, first)
        second, single = other_batches(partial(_run, module), form, output)
        batches, expected = [first, second], [output, _run(module, second)]
        with suppress(*REFUSALS):
            expected.append(_run(module, single))
            batches.append(single)
    with exported_tables(model, formats) as sizes:
        is_exact = all(each in (None, spec.weight.dtype) for spec, each in formats.values())
        with captured_afresh(model, None):
            wanted = expected if is_exact else [_run(module, batch) for batch in batches]
        with captured_afresh(model, Options(), method):  # for its stand-ins of TorchRec's methods
            program = _trace(module, first, second)
    program.example_inputs = None
    found = _check(program.module(), batches, wanted)
    torch.export.save(program, path)
    pairs = zip(tree_leaves(found), tree_leaves(expected))
    gaps = [_gap(one, other) for one, other in pairs if isinstance(one, Tensor) and one.is_floating_point()]
    return Exported(*sizes, max(gaps, default=0.0))


def _run(module: nn.Module, batch: Any) -> Any:
    return module(*_copy_of(batch))


def _copy_of(batch: Any) -> Any:
    """A model may write to its inputs, and torch would take one tensor that is passed twice for one input."""
    return plain(batch, lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))


def _check(program: nn.Module, batches: list[Any], wanted: list[Any]) -> list[Any]:
    """Returns the outputs for the first two batches. Any third has one sample."""
    try:
        found = [_run(program, batch) for batch in batches[:2]]
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The model's code ties the program to the example's sizes: {error}") from error
    if not _are_alike(found, wanted[:2]):
        raise ValueError(
            "The exported program gives other outputs than the model, so nothing was written. The model "
            "may draw random numbers in evaluation, keep state between calls, keep a batch's size in "
            "Python, or rank tied scores."
        )
    with suppress(*REFUSALS):
        singles = [_run(program, batch) for batch in batches[2:]]
        if _are_alike(*(plain(each, torch.squeeze) for each in (singles, wanted[2:]))):
            return found
    warnings.warn(
        "fxembed: for a batch of one sample, the exported program raises or differs from the model, which "
        "may have a branch for that size. Serve it with at least two.",
        stacklevel=4,
    )
    return found


def _trace(module: nn.Module, first: Any, second: Any) -> torch.export.ExportedProgram:
    def sizes(value: Any) -> Any:
        return [torch.export.Dim.AUTO] * value.dim() if isinstance(value, Tensor) and value.dim() else None

    for p in module.parameters():
        watch.stop([materialize(p)])
    try:
        program = torch.export.export(module, _copy_of(first), dynamic_shapes=(tree_map(sizes, first),))
    except Exception as error:
        error.add_note("This was raised while fxembed.export had torch.export trace the model.")
        raise
    _drop_unused_blocks(program.graph_module)
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")][
        -len(tree_leaves(first)) :
    ]
    for at, (traced, one, other) in enumerate(zip(inputs, tree_leaves(first), tree_leaves(second))):
        if isinstance(one, Tensor):
            is_ids = one.dim() == 1 and len(one) > 1 and not one.is_floating_point()
            if any(
                str(size).isdigit() and (is_ids or size != more)
                for size, more in zip(traced.shape, other.shape)
            ):
                raise ValueError(
                    f"The model's code fixes the size of input {at}, {list(one.shape)}, so the program would "
                    "take no other. That may be a Python loop over it, or `len` in place of `.shape[0]`."
                )
    for symbol, bounds in program.range_constraints.items():
        if bounds.lower == 3:  # offsets with a last one, since torch takes the number of bags to be 2 or more
            program.range_constraints[symbol] = type(bounds)(2, bounds.upper)
        if str(bounds.upper).isdigit() and any(
            str(symbol) in map(str, getattr(t, "shape", ())) for t in inputs
        ):
            warnings.warn(
                f"fxembed: the model's code limits a size of the program's inputs to {bounds.upper}.",
                stacklevel=4,
            )
    return program


def _drop_unused_blocks(root: fx.GraphModule) -> None:
    """torch saves a block under `autocast` or a grad mode that has no results, but then cannot load it."""
    blocks = torch.ops.higher_order.wrap_with_autocast, torch.ops.higher_order.wrap_with_set_grad_enabled
    for gm in [module for module in root.modules() if isinstance(module, fx.GraphModule)]:
        for node in gm.graph.nodes:
            if node.target in blocks and not node.users:
                gm.graph.erase_node(node)
        gm.recompile()


def _are_alike(found: Any, expected: Any) -> bool:
    def is_alike(one: Any, other: Any) -> bool:
        if not isinstance(one, Tensor) or one.shape != other.shape:
            return not isinstance(one, Tensor) and one == other
        scale = float(other.double().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
        return _gap(one, other) <= TOLERANCES.get(one.dtype, 1e-4 if one.is_floating_point() else 0) * scale

    return all(is_alike(*pair) for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True))


def _gap(one: Tensor, other: Tensor) -> float:
    differs = (one != other) & ~(one.isnan() & other.isnan())
    gaps = (one.double() - other.double()).abs().nan_to_num(torch.inf)[differs]
    return float(gaps.max()) if gaps.numel() else 0.0


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """The backup of the tables takes no more memory than a chunk."""
    with preserve_values(model, [], most_bytes=4 * CHUNK), torch.no_grad():
        model.eval()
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
