"""What one node may do besides giving its result, as far as its name and options tell."""

import inspect

from torch import fx

from ..torch_internals import is_operator, is_random, tree_leaves
from .nodes import example, name_of, tensors_of

_ASSIGNMENTS = {
    "setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior",
    "ixor", "ilshift", "irshift",
}  # fmt: skip
# Harmless methods that have no operator of their name.
_PURE = {
    "getattr", "long", "int", "float", "double", "half", "bfloat16", "bool", "type", "cpu", "cuda", "tensor",
    "new_tensor", "array", "offsets", "lengths", "weights", "normalize", "softmin", "softsign", "tanhshrink",
}  # fmt: skip
_CHECKS = ("_check", "_assert", "sym_constrain", "_log_api_usage")


def is_pure(node: fx.Node) -> bool:
    """Whether a node surely writes nothing and draws no random numbers."""
    if node.op in ("placeholder", "get_attr"):
        return True
    name = _bare_name(node)
    if not name or _is_in_place(name) or "out" in node.kwargs:
        return False
    if (
        "batch_norm" in name or "instance_norm" in name or "embedding" in name
    ):  # running statistics, and `max_norm`
        return False
    home = "torch" if node.op == "call_method" else (getattr(node.target, "__module__", None) or "torch")
    if home in ("_operator", "math") or home.startswith("fxembed.") or home.endswith(".fxembed"):
        return True
    if inspect.isfunction(node.target) and "inplace" in inspect.signature(node.target).parameters:
        return False
    if home.split(".")[0] not in ("torch", "builtins"):
        return False
    if getattr(node.target, "namespace", "aten") != "aten" or is_check(node):
        return False
    return name in _PURE or name.endswith("Tensor") or _is_deterministic(name)


def is_check(node: fx.Node) -> bool:
    return name_of(node).startswith(_CHECKS)


def draws_random_numbers(node: fx.Node) -> bool:
    return is_operator(name := name_of(node)) and is_random(name)


def only_writes(node: fx.Node) -> bool:
    """Whether it does nothing but write to what it is `changed_by`."""
    name = name_of(node)
    return name in _ASSIGNMENTS or (_is_in_place(name) and _is_deterministic(name))


def may_switch_modes(node: fx.Node) -> bool:
    """Of a call that has effects and no known tensors: whether it may change a mode, such as autocast."""
    takes_values = node.all_input_nodes and "exit" not in name_of(node)
    return node.op == "call_function" and not is_check(node) and not takes_values


def changed_by(gm: fx.GraphModule, node: fx.Node) -> list[fx.Node]:
    """The arguments that a call writes to by its very name or options."""
    name = _bare_name(node)
    module = gm.get_submodule(str(node.target)) if node.op == "call_module" else None
    targets = node.kwargs.get("out")
    if _is_in_place(name) or node.kwargs.get("inplace") or getattr(module, "inplace", False):
        targets = node.args[:1]
    elif name in ("embedding", "embedding_bag") and inspect.isfunction(node.target):
        has_max_norm = len(node.args) > 3 and node.args[3] is not None
        targets = node.args[1:2] if has_max_norm else None
    nodes = [] if targets is None else [n for n in tree_leaves(targets) if isinstance(n, fx.Node)]
    return [target for target in nodes if example(target) is None or tensors_of(target)]


def _bare_name(node: fx.Node) -> str:
    return name_of(node).removeprefix("wrapped_")  # as Dynamo names NumPy's functions


def _is_in_place(name: str) -> bool:
    by_suffix = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_")
    return by_suffix or name in _ASSIGNMENTS


def _is_deterministic(name: str) -> bool:
    return is_operator(name) and not is_random(name)
