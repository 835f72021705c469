"""One forward and backward pass, taken down by name, and the comparison of two."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.dry_run import preserve_state
from ..tables.store import StoreState
from ..tables.weight import local_of
from ..torch_internals import tree_leaves, tree_map_only
from ..utils.traverse import Parts, parts_of, walk
from .call import ModelCall

GRADIENT = "the gradient of "
_DEPTH = 6  # of containers and objects in a result


class Difference(NamedTuple):
    excess: float  # over what is allowed, as a ratio
    text: str


def observe(call: ModelCall) -> dict[str, Any]:
    """The outputs, the buffers, and the gradients of a fixed random weighting of the outputs.

    Of a method that runs backward itself, the gradients are those that it leaves.
    """
    model, _, args, kwargs = call
    with preserve_state(model, args, kwargs) as stepped, torch.enable_grad():
        if any(_is_learned(leaf) for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, _apart_from_its_graph, (args, kwargs))
        learned = {name: t for name, t in flatten((args, kwargs), "", 2 * _DEPTH) if _is_learned(t)}
        outputs = dict(flatten(call._replace(args=args, kwargs=kwargs).run()))
        has_trained = bool(stepped) or any(p.grad is not None for p in model.parameters())
        if not has_trained and not any(isinstance(output, Tensor) for output in outputs.values()):
            raise ValueError(f"{type(model).__name__} returns no tensor that verify could compare.")
        seen = {name: _copy(output) for name, output in outputs.items()}
        for path, module in model.named_modules():
            if not isinstance(module, StoreState):
                seen |= {f"the buffer {name!r}": _copy(b) for name, b in module.named_buffers(path, False)}
        roots = [outputs[name] for name in sorted(outputs) if _is_learned(outputs[name]) and not has_trained]
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in roots]
        torch.autograd.backward(roots, weights)
        leaves = {repr(name): p for name, p in model.named_parameters() if p.requires_grad}
        leaves |= {f"the argument {name[3:]}": tensor for name, tensor in learned.items()}
        for name, leaf in leaves.items():
            seen[GRADIENT + name] = None if leaf.grad is None else local_of(leaf.grad).to_dense().detach()
        return seen


def differences(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float, slack: Mapping[str, Tensor]
) -> list[Difference]:
    """One for each name. A gradient that cancels out is all rounding, so the largest one sets a floor."""
    floor = max((_largest(t) for name, t in expected.items() if name.startswith(GRADIENT)), default=0) / 20
    return [
        _difference(name, actual, expected, tolerance, floor * name.startswith(GRADIENT), slack.get(name, 0))
        for name in {**expected, **actual}
    ]


def spread(runs: Iterable[Mapping[str, Any]], expected: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each row of each gradient, the furthest that the runs are from what is expected."""
    furthest: dict[str, Tensor] = {}
    for run in runs:
        for name, wanted in expected.items():
            comparable = (
                isinstance(wanted, Tensor) and wanted.numel() and _form(run.get(name)) == _form(wanted)
            )
            if name.startswith(GRADIENT) and comparable:
                gap = (run[name] - wanted).abs().nan_to_num(0, 0).amax(-1, keepdim=True)
                furthest[name] = gap.maximum(furthest.get(name, gap))
    return furthest


def _difference(
    name: str, actual: Any, expected: Any, tolerance: float, floor: float, slack: Any
) -> Difference:
    if name not in actual or name not in expected:
        return Difference(math.inf, f"{name} is {'missing' if name in expected else 'new'}")
    got, wanted = actual[name], expected[name]
    if name.startswith(GRADIENT) and (got is None) != (wanted is None):
        got, wanted = (torch.zeros_like(wanted), wanted) if got is None else (got, torch.zeros_like(got))
    if type(got) is type(wanted) is float:
        got, wanted = torch.tensor(got), torch.tensor(wanted)
    if _form(got) != _form(wanted):
        return Difference(math.inf, f"{name} is {_form(got)}, but should be {_form(wanted)}")
    if not isinstance(wanted, Tensor) or not wanted.numel() or torch.equal(got, wanted):
        return Difference(0.0, name)
    wide = torch.promote_types(wanted.dtype, torch.float32)
    error = (got.to(wide) - wanted.to(wide)).abs().nan_to_num(math.inf, math.inf)
    error.masked_fill_((got == wanted) | (got.isnan() & wanted.isnan()), 0)
    if wanted.is_floating_point() or wanted.is_complex():
        allowed = tolerance * (wanted.abs().to(error.dtype).nan_to_num(0, 0) + (_largest(wanted) + floor) / 4)
        excess = (error / (allowed + 2 * slack)).nan_to_num(0, math.inf)
    else:
        excess = torch.where(got != wanted, math.inf, 0.0)
    at = [int(index) for index in torch.unravel_index(excess.argmax(), excess.shape)]
    values = f"is {got[tuple(at)].item():.6g} at {at}, but should be {wanted[tuple(at)].item():.6g}"
    share = f"{int((excess > 1).sum()):,} of {excess.numel():,} values differ"
    return Difference(float(excess.max()), f"{name} {values} ({share})")


def _form(value: Any) -> str:
    return f"a {list(value.shape)} {value.dtype} tensor" if isinstance(value, Tensor) else repr(value)


def _largest(tensor: Tensor | None) -> float:
    return float(tensor.abs().nan_to_num(0, 0).max()) if tensor is not None and tensor.numel() else 0.0


def flatten(value: Any, name: str = "the output", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in it, each with a name."""
    for path, part in walk(value, _parts, depth, once=False):
        if (part is None or isinstance(part, Tensor | bool | int | float | str)) and not _parts(part):
            yield name + "".join(path), part


def _parts(value: Any) -> Parts:
    if isinstance(value, Tensor):
        return [(f"[{at}]", part) for at, part in enumerate(value.unbind())] if value.is_nested else ()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in items]
    if (leaves := tree_leaves(value)) and leaves[0] is not value:  # such as a batch of jagged features
        return [(f"'s part {at}", part) for at, part in enumerate(leaves) if part is not None]
    return () if callable(value) else [(f".{key}", part) for key, part in parts_of(value)]


def _is_learned(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _apart_from_its_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _copy(value: Any) -> Any:
    return value.detach().to_dense().clone() if isinstance(value, Tensor) else value
