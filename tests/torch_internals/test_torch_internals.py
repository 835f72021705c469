"""Private torch names are used in `fxembed/torch_internals` alone, and this torch still has them."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fxembed
from fxembed import torch_internals
from fxembed.torch_internals import dynamo
from fxembed.torch_internals.hooks import hooks_on

ROOT = Path(fxembed.__file__).parent
INSIDE = sorted((ROOT / "torch_internals").glob("*.py"))
OUTSIDE = sorted(set(ROOT.rglob("*.py")) - set(INSIDE))
PRIVATE = re.compile(r"\._[^_]")


def dotted_names(file):
    """Each name that it imports or reaches from `torch`, `Tensor` or `aten`, in full, with its line."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            if re.fullmatch(r"(torch|Tensor|aten)(\.\w+)+", name):
                yield re.sub("^aten", "torch.ops.aten", re.sub("^Tensor", "torch.Tensor", name)), node.lineno


def exists(name):
    def step(owner, part):
        return (
            getattr(owner, part)
            if hasattr(owner, part)
            else importlib.import_module(f"{owner.__name__}.{part}")
        )

    try:
        functools.reduce(step, name.split(".")[1:], torch)
    except (ImportError, AttributeError):
        return False
    return True


def test_this_torch_has_every_name_that_is_used():
    used = [(name, f"{file.name}:{line}") for file in INSIDE for name, line in dotted_names(file)]
    assert sum(bool(PRIVATE.search(name)) for name, _ in used) > 30
    missing = [f"{name}, used at {place}" for name, place in used if not exists(name)]
    assert not missing, f"torch {torch.__version__} has moved or dropped: {missing}"


def test_no_other_module_uses_a_private_name():
    owners = nn.EmbeddingBag(1, 1), torch.optim.SGD([torch.zeros(1)]), torch.ops.aten.add.Tensor, torch.Tensor
    theirs = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    found = []
    for file in OUTSIDE:
        found += [f"{file.name}:{line} {name}" for name, line in dotted_names(file) if PRIVATE.search(name)]
        tree = ast.parse(file.read_text("utf-8"))
        uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in theirs]
        own = {node.attr for node in uses if ast.unparse(node.value) in ("self", "super()")}
        found += [f"{file.name}:{node.lineno} {node.attr}" for node in uses if node.attr not in own]
    assert not found


def test_dynamo_knows_our_settings():
    """One that it lacks is passed over, so a rename would otherwise go unnoticed."""
    config = importlib.import_module("torch._dynamo.config")
    assert [name for name in dynamo._SETTINGS if not hasattr(config, name)] == []


@pytest.mark.parametrize(
    "register", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_modules_hooks_and_parts_are_seen(register):
    table = nn.Embedding(2, 2)
    assert not torch_internals.has_hooks(table)
    getattr(table, f"register_{register}")(print)
    assert torch_internals.has_hooks(table)
    assert torch_internals.own_weight(table) is table.weight
    assert torch_internals.child(nn.Sequential(table), "0") is table


def test_a_tensors_hooks_writes_and_holders_are_seen():
    tensor = torch.zeros(2)
    assert (torch_internals.version(tensor.add_(1)), torch_internals.use_count(tensor)) == (1, 1)
    torch_internals.set_version(tensor, 7)
    assert torch_internals.version(tensor) == 7
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        weight = nn.Parameter(tensor)
        assert not hooks_on(weight)
        register(weight, print)
        assert hooks_on(weight)


def test_the_kind_of_a_backward_pass_is_seen():
    seen, x = [], torch.ones((), requires_grad=True)
    questions = torch_internals.backward_fills_every_grad, torch_internals.backward_keeps_the_graph
    y = x + 1
    y.register_hook(lambda _: seen.append([ask() for ask in questions]))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [[True, True], [False, False]]
    assert torch_internals.backward_number() == -1
