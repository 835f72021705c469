"""Reading and editing a graph's nodes, whichever tracer made them."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx, nn

from ..torch_internals import tree_leaves

JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
CASTS = {"to", "_to_copy", "type", "float", "half", "bfloat16"}
_COMPARISONS = {f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")}  # as in torch 2.11
SHAPE_QUERIES = {"size", "dim", "numel", "sym_size"}
_RESHAPES_IN_PLACE = {
    "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_", "resize_as_",
    "as_strided_",
}  # fmt: skip


def example(node: Any) -> Any:
    """The fake value that a tracer recorded for a node, if any."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]


def name_of(node: fx.Node) -> str:
    """The called function's or method's bare name, such as "cat" for `torch.cat` and `aten.cat.default`."""
    if node.op == "call_function":
        return getattr(node.target, "__name__", "").split(".")[0]
    return _COMPARISONS.get(name := str(node.target), name) if node.op == "call_method" else ""


def real_users(node: fx.Node) -> list[fx.Node]:
    """Its users, but for the questions about its shape that Dynamo leaves behind with no use."""
    return [user for user in node.users if user.users or name_of(user) not in SHAPE_QUERIES]


def is_hooked(node: fx.Node) -> bool:
    return any(name_of(user) == "register_hook" for user in node.users)


def stops_gradient(step: fx.Node) -> bool:
    """To its first argument, as under `no_grad`. A view that is made there still says it `requires_grad`."""
    source, value = example(step.args[0]), example(step)
    try:
        return source.requires_grad and value is not source and value.grad_fn is None
    except RuntimeError:  # such a view, written to since
        return True


def only_adds_axes(getitem: fx.Node) -> bool:
    """As `x[:, None]` does."""
    index = getitem.args[1] if isinstance(getitem.args[1], tuple) else (getitem.args[1],)
    return all(item is None or item is ... or item == slice(None) for item in index)


def joined_axis(join: fx.Node) -> int | None:
    """Of its result, counted from the first. None if it varies."""
    dims = example(join).dim()
    dim = join.args[1] if len(join.args) > 1 else join.kwargs.get("dim", join.kwargs.get("axis", 0))
    dim = min(1, dims - 1) if name_of(join) == "hstack" else dim
    return dim % dims if isinstance(dim, int) else None


def reshaped_in_place(gm: fx.GraphModule) -> set[int]:
    """The ids of the example values that show a tensor's shape at the graph's end, not at its node."""
    return {id(example(node)) for node in gm.graph.nodes if name_of(node) in _RESHAPES_IN_PLACE}


def calls_of(gm: fx.GraphModule, kind: Any) -> dict[Any, Any]:
    """The nodes that call a module of this class, each with its module."""
    modules = {node: gm.get_submodule(node.target) for node in gm.graph.find_nodes(op="call_module")}
    return {node: module for node, module in modules.items() if isinstance(module, kind)}


def add_module(gm: fx.GraphModule, prefix: str, module: nn.Module) -> str:
    name = next(name for n in itertools.count() if not hasattr(gm, name := f"{prefix}_{n}"))
    gm.add_submodule(name, module)
    return name


def results_of(call: fx.Node, count: int) -> list[fx.Node]:
    return [call.graph.call_function(operator.getitem, (call, at)) for at in range(count)]


def hand_over(old: fx.Node, new: fx.Node) -> None:
    """Let one of a call's several results stand for a node."""
    new.meta.update(old.meta)
    if is_hooked(old):  # on the call's own result, a hook would be given None when only others have gradients
        with new.graph.inserting_after(new):
            new = new.graph.call_method("clone", (new,))
        new.meta.update(old.meta)
    old.replace_all_uses_with(new)


def erase(nodes: Iterable[fx.Node]) -> None:
    """In this order, each with the questions about its shape that are left."""
    for node in nodes:
        for query in list(node.users):
            node.graph.erase_node(query)
        node.graph.erase_node(node)
