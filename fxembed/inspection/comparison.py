"""One forward and backward pass, taken down by name, and the comparison of two."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..compiler.dry_run import gradients_set_aside, preserve_state
from ..tables.store import StoreState
from ..tables.weight import local_of
from ..torch_internals import tree_leaves, tree_map_only
from ..utils.traverse import Parts, parts_of, walk
from .call import ModelCall

GRADIENT, LAYOUT = "the gradient of ", "the layout of the gradient of "
TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-4}
ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-20}  # of a short sum
_DEPTH = 6  # of containers and objects in a result


class Difference(NamedTuple):
    excess: float  # over what is allowed, as a ratio
    text: str


class Noise(NamedTuple):
    """What rounding alone does to the untransformed model's values, by name."""

    slack: Mapping[str, Tensor] = {}  # how far it moves them
    floors: Mapping[str, float] = {}  # for a gradient that is all rounding, the scale to judge it by


def observe(call: ModelCall, then: Callable[[Optimizer | None], None] | None = None) -> dict[str, Any]:
    """The outputs, the buffers, and the gradients of a fixed random weighting of the outputs.

    Of a method that runs backward itself, the gradients are the sum of those that its optimizer steps meet,
    or else those that it leaves. `then` is called at each such step, and with None at the end.
    """
    model, _, args, kwargs = call
    at_steps: dict[str, Any] = {}

    def on_step(optimizer: Optimizer) -> None:
        if then is not None:
            then(optimizer)
        for name, p in model.named_parameters():
            for key, value in _gradient(repr(name), p).items() if p.grad is not None else ():
                at_steps[key] = value + at_steps.get(key, 0) if isinstance(value, Tensor) else value

    with preserve_state(model, args, kwargs, on_step) as graphs, torch.enable_grad(), ExitStack() as stack:
        if any(_is_learned(leaf) for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, _apart_from_its_graph, (args, kwargs))
        learned = {name: t for name, t in flatten((args, kwargs), "", 2 * _DEPTH) if _is_learned(t)}
        outputs = dict(flatten(call._replace(args=args, kwargs=kwargs).run()))
        has_trained = bool(at_steps) or any(p.grad is not None for p in model.parameters())
        if not has_trained and not any(isinstance(output, Tensor) for output in outputs.values()):
            raise ValueError(f"{type(model).__name__} returns no tensor that verify could compare.")
        seen = {name: _copy(output) for name, output in outputs.items()}
        for path, module in model.named_modules():
            if not isinstance(module, StoreState):
                seen |= {f"the buffer {name!r}": _copy(b) for name, b in module.named_buffers(path, False)}
        leaves = {repr(name): p for name, p in model.named_parameters() if p.requires_grad}
        leaves |= {f"the argument {name[3:]}": t for name, t in learned.items() if t.is_leaf}

        roots = [outputs[name] for name in sorted(outputs) if _is_learned(outputs[name]) and not has_trained]
        nodes, ours = _nodes_behind(roots), set(map(id, leaves.values()))
        reached = [node.variable for node in nodes if hasattr(node, "variable")]
        stack.enter_context(gradients_set_aside(leaf for leaf in reached if id(leaf) not in ours))
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in roots]
        torch.autograd.backward(roots, weights, retain_graph=not nodes.isdisjoint(graphs))
        if then is not None:
            then(None)
        for name, leaf in leaves.items():
            seen |= _gradient(name, leaf)
        return seen | at_steps


def _gradient(name: str, leaf: Tensor) -> dict[str, Any]:
    if leaf.grad is None:
        return {GRADIENT + name: None}
    return {GRADIENT + name: local_of(leaf.grad).to_dense().detach(), LAYOUT + name: leaf.grad.layout}


def _nodes_behind(roots: list[Tensor]) -> set[Any]:
    found: set[Any] = set()
    level: set[Any] = {root.grad_fn for root in roots}
    while level := level - found - {None}:
        found |= level
        level = {inner for node in level for inner, _ in node.next_functions}
    return found


def differences(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float, noise: Noise
) -> list[Difference]:
    """One for each name, but for the layout of a gradient that one side lacks."""
    return [
        _difference(name, actual, expected, tolerance, noise.floors.get(name, 0), noise.slack.get(name, 0))
        for name in {**expected, **actual}
        if not name.startswith(LAYOUT) or (name in actual and name in expected)
    ]


def measure_noise(runs: Iterable[Mapping[str, Any]], expected: Mapping[str, Any]) -> Noise:
    """From runs that differ in rounding: for each row of each gradient, the furthest that they stray.

    A gradient that strays by its own size cancels out, as that of a bias before a batch norm does. It has no
    scale of its own, so the largest one sets a floor.
    """
    gradients = {n: t for n, t in expected.items() if n.startswith(GRADIENT) and t is not None and t.numel()}
    floor = max(map(_largest, gradients.values()), default=0) / 20
    slack: dict[str, Tensor] = {}
    floors = {}
    for run in runs:
        for name, wanted in gradients.items():
            if _form(run.get(name)) == _form(wanted):
                gap = (run[name] - wanted).abs().nan_to_num(0, 0)
                rows = gap.amax(-1, keepdim=True)
                slack[name] = rows.maximum(slack.get(name, rows))
                if _size(gap) * (1 + 8 / gap.numel()) >= _size(wanted):  # a few values may agree by chance
                    floors[name] = floor
    return Noise(slack, floors)


def _difference(
    name: str, actual: Any, expected: Any, tolerance: float, floor: float, slack: Any
) -> Difference:
    if name not in actual or name not in expected:
        return Difference(math.inf, f"{name} is {'missing' if name in expected else 'new'}")
    got, wanted = actual[name], expected[name]
    if type(got) is type(wanted) is float:
        got, wanted = torch.tensor(got), torch.tensor(wanted)
    if _form(got) != _form(wanted):
        return Difference(math.inf, f"{name} is {_form(got)}, but should be {_form(wanted)}")
    if not isinstance(wanted, Tensor) or not wanted.numel() or torch.equal(got, wanted):
        return Difference(0.0, name)
    if name.startswith(GRADIENT) and not floor and not got.any():
        return Difference(math.inf, f"{name} is all zeros, but should reach {_largest(wanted):.6g}")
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


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs().nan_to_num(0, 0).cpu(), dtype=torch.float64))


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
