"""Apply random sequences of actions to a transformed model and its twin, and print each that differs."""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from contextlib import nullcontext

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch.utils._pytree import tree_map_only

import fxembed

from ..helpers import assert_close
from ..lagging import always_lagging, peek
from . import actions, user
from .actions import BACKWARD, STEP, ZERO


class DifferenceError(AssertionError):
    def __init__(self, twins, what):
        super().__init__(
            f"{what}\n\nreplay({twins.sparse}, [\n"
            + "".join(f"    {x!r},\n" for x in twins.lines)
            + f"], {twins.lags})"
        )
        self.sparse, self.lines, self.lags = twins.sparse, twins.lines, twins.lags


class Twins:
    """Nothing here reads a gradient unasked, since that would change how it is kept."""

    def __init__(self, sparse, lags=False):
        self.sparse, self.lines, self.lags = sparse, [], lags
        self.scopes = [user.new_scope(sparse, transform) for transform in (lambda m: m, fxembed.transform)]

    def run(self, line):
        """Returns whether torch takes the line. If not, the transformed model must refuse it too."""
        self.lines.append(line)
        with always_lagging() if self.lags else nullcontext():
            (expected, refusal), (actual, error) = (_run(line, scope) for scope in self.scopes)
        if (refusal is None) != (error is None):
            who = "The plain" if error is None else "The transformed"
            raise DifferenceError(self, f"{who} model alone raises {refusal or error!r}") from (
                refusal or error
            )
        try:
            if refusal is None:
                assert_close(actual, expected)
        except (AssertionError, TypeError) as difference:
            raise DifferenceError(self, difference) from None
        return refusal is None


def _run(line, scope):
    seen = scope.setdefault("seen", defaultdict(list))  # by label, since hooks may run in any order
    seen.clear()

    def see(*values, label="seen"):
        seen[label].append(tree_map_only(torch.Tensor, _snapshot, values))

    scope["see"] = see
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "fxembed")
            exec(line, scope)
    except Exception as error:
        return None, error
    return {
        **seen,
        "weights": {k: peek(v) for k, v in scope["model"].state_dict(keep_vars=True).items()},
    }, None


def _snapshot(tensor):
    return {"sparse": tensor.is_sparse, "values": tensor.detach().to_dense().clone()}


def filled(line, table, optimizer, next_seed):
    line = f"if $w.grad is not None: {line}" if "$g" in line else line
    for name, text in [
        ("$loss", "loss_of(*model(*$batch))"),
        ("$g", "$w.grad"),
        ("$w", "$t.weight"),
        ("$t", f"model.{table}"),
        ("$optimizer", f"torch.optim.{optimizer}"),
        ("$all", "model.parameters()"),
    ]:
        line = line.replace(name, text)
    return re.sub(r"\$batch", lambda _: f"batch({next_seed()})", line)


def replay(sparse, lines, lags=False):
    twins = Twins(sparse, lags)
    for line in lines:
        twins.run(line)


def _rule(kind):
    """One action of the kind, at any point of a training step."""
    points = (
        [(), (BACKWARD,), (ZERO, BACKWARD), (BACKWARD, STEP)],
        [(), (STEP,), (BACKWARD, STEP), (BACKWARD, STEP, ZERO)],
    )

    def act(self, data, before, line, after):
        for each in (*before, line, *after) if not (self.twins.sparse and "dense" in kind) else ():
            if not self.twins.run(self.fill(data, each)):
                self.twins.run(self.fill(data, actions.RECOVER))

    act.__name__ = kind
    before, after = map(st.sampled_from, points)
    return rule(data=st.data(), before=before, line=st.sampled_from(actions.ACTIONS[kind]), after=after)(act)


class _Machine(RuleBasedStateMachine):
    twins = None

    @initialize(data=st.data(), sparse=st.sampled_from([False, False, True]))
    def begin(self, data, sparse):
        self.twins = Twins(sparse, not sparse and data.draw(st.sampled_from([True, True, False])))
        self.table = data.draw(st.sampled_from(user.TABLES))
        self.twins.run(self.fill(data, "optimizer = $optimizer"))

    def fill(self, data, line):
        """Most actions are on one table, so that they meet."""
        own = actions.SPARSE_OPTIMIZERS if self.twins.sparse else actions.DENSE_OPTIMIZERS
        tables = st.sampled_from([self.table] * 8 + [*user.TABLES])
        table = data.draw(tables) if re.search(r"\$[twg]", line) else ""
        optimizer = data.draw(st.sampled_from(own + actions.OPTIMIZERS)) if "$optimizer" in line else ""
        return filled(line, table, optimizer, lambda: data.draw(st.integers(0, 3)))

    def teardown(self):
        if self.twins is not None and sys.exception() is None:
            self.twins.run(actions.SEE_ALL)


def check(seed, examples, steps, kinds=tuple(actions.ACTIONS)):
    """Raises `DifferenceError`."""
    machine = type("Machine", (_Machine,), {kind: _rule(kind) for kind in kinds})
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate],  # see `shortened`
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        deadline=None,
        database=None,
    )
    run_state_machine_as_test(hypothesis.seed(seed)(machine), settings=settings)


def shortened(error):
    """With fewer lines, which takes far fewer runs than Hypothesis's own shrinking."""
    size = len(error.lines)
    while size := size // 2:
        for end in range(len(error.lines) - 1, 1, -size):
            try:
                replay(error.sparse, error.lines[: max(end - size, 1)] + error.lines[end:], error.lags)
            except DifferenceError as shorter:
                error = shorter
    return error


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.stateful", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 100), metavar=("FIRST", "END"))
    parser.add_argument("--kinds", nargs="+", choices=actions.ACTIONS, default=list(actions.ACTIONS))
    options = parser.parse_args()
    torch.set_num_threads(1)

    failed = []
    for seed in range(*options.seeds):
        try:
            check(seed, 6, 40, options.kinds)
        except DifferenceError as error:
            failed.append(seed)
            print(f"Seed {seed}: {shortened(error)}", end="\n\n", flush=True)
    return f"Seeds that differ: {failed}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
