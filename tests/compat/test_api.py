"""The public names, signatures and flags. A release may add to `api.txt`, and never takes from it."""

import argparse
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fxembed
from fxembed.cli import main


def signature(function):
    """Without annotations, which no program depends on."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def members(name, kind):
    for member, value in inspect.getmembers(kind):
        owner = next(base for base in (*kind.__mro__, type) if member in vars(base))
        if member[0] != "_" and owner.__module__.startswith("fxembed"):
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def flags():
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", side_effect=SystemExit, autospec=True)
    with stop as parse, pytest.raises(SystemExit):
        main([])
    for name, command in parse.call_args.args[0]._actions[-1].choices.items():
        for action in command._actions[1:]:
            spellings = " ".join(action.option_strings) or action.dest
            yield f"fxembed {name} {spellings}, by default {action.default}"


def public_lines():
    for module in (fxembed, fxembed.optim, fxembed.passes):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            is_described = inspect.isfunction(value) or (
                inspect.isclass(value) and value is not fxembed.Report
            )
            yield f"{name}{signature(value) if is_described else ''}"
            yield from members(name, value) if inspect.isclass(value) else ()
    yield "fxembed.passes.DEFAULT: " + " ".join(run.__name__ for run in fxembed.passes.DEFAULT)
    yield from members("a feature", type(fxembed.td_to_kjt({"a": torch.arange(2)})["a"]))
    report = fxembed.explain(nn.Embedding(3, 2), torch.arange(2))
    yield from members("a graph", type(report.graphs[0]))
    yield from (f"a graph has the stage {stage}" for stage in report.graphs[0])
    data = report.to_dict()
    yield from (f"a report has {key}" for key in data)
    yield from (f"a report's table has {key}" for key in data["tables"][""])
    yield from (f"a report's step has {key}" for key in data["step"])
    yield from flags()


def test_the_public_api_is_the_one_on_record():
    assert sorted(public_lines()) == Path(__file__).with_name("api.txt").read_text("utf-8").splitlines()
