"""A model's source, written a line at a time. Each line is run at once, which gives its result's shape."""

import linecache
import re
import sys
import textwrap
import types

import torch
from torch import nn

from .batches import ARGUMENTS, draw_batch

SAMPLES = 23  # in the batch that lines are tried on: a size that other axes seldom have

_IMPORTS = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed
"""


class Program:
    def __init__(self, random):
        self.random = random
        self.parts, self.lines = [], []  # of `__init__` and of `forward`
        self.features = []  # the variables that hold floats, with a row for each sample
        self.totals = []  # those that hold floats in any other shape
        self._scope = {"self": nn.Module(), **dict(zip(ARGUMENTS.split(", "), draw_batch(0, SAMPLES)))}
        exec(_IMPORTS, self._scope)

    def __getitem__(self, expression):
        return eval(expression, self._scope)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def fresh(self, prefix):
        """A name that no variable has yet."""
        name = next(f"{prefix}{n}" for n in range(10_000) if f"{prefix}{n}" not in self._scope)
        self._scope[name] = None
        return name

    def add_part(self, line):
        exec(line, self._scope)
        self.parts.append(line)

    def add(self, lines):
        """Add to `forward`, unless torch refuses. Says which."""
        try:
            exec(lines, self._scope)
        except (RuntimeError, IndexError, ValueError):
            return False
        self.lines.append(lines)
        return True

    def let(self, expression, prefix="x", form="{name} = {expression}"):
        """A new variable's name, or None if torch refuses. Only the "x" are offered to later lines."""
        name = self.fresh(prefix)
        if not self.add(form.format(name=name, expression=expression)):
            return None
        if prefix == "x":
            self.offer(name)
        return name

    def offer(self, name):
        by_sample = self[name].dim() > 1 and len(self[name]) == SAMPLES and self[name].numel()
        (self.features if by_sample else self.totals).append(name)

    def is_used(self, name):
        return len(re.findall(rf"\b{name}\b", "\n".join(self.lines))) > 1

    def having(self, dims=None):
        """The features with so many axes."""
        return [name for name in self.features if dims in (None, self[name].dim())]

    def some(self, names, count):
        """Up to so many of the names, mostly from those that nothing uses yet."""
        ranked = sorted(names, key=lambda name: self.random.random() + 0.8 * self.is_used(name))
        return ranked[:count]

    def source(self, outputs, method):
        body = [*self.lines, f"return [{', '.join(outputs)}]"]
        init, forward = (textwrap.indent("\n".join(lines), " " * 8) for lines in (self.parts, body))
        return (
            f"{_IMPORTS}\n\nclass Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"{init}\n\n    def {method}(self, {ARGUMENTS}):\n{forward}\n"
        )


def build(source, seed):
    """The model that the source defines, with the same weights for the same seed."""
    file, module = f"<model {seed}>", types.ModuleType(f"random_model_{seed}")
    sys.modules[module.__name__] = module  # Dynamo reaches a function's globals by importing its module
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    torch.manual_seed(seed)
    return module.Model()
