"""A seeded share of the random sequences of actions."""

import itertools

import pytest

import fxembed
from fxembed.optim.lagging import _lag_of

from .actions import ACTIONS, BACKWARD, DENSE_OPTIMIZERS, STEP, ZERO
from .stateful import DifferenceError, Twins, check, filled, shortened


def test_a_model_and_its_twin_agree_whatever_is_done_to_them():
    check(0, examples=4, steps=30)


def test_each_action_between_backward_and_step():
    """A short random run reaches only some."""
    twins, seeds = Twins(sparse=False), itertools.cycle(range(4))
    for action in ["optimizer = $optimizer", *itertools.chain(*ACTIONS.values())]:
        for line in (BACKWARD, action, STEP, ZERO, *ACTIONS["remove_hooks"], "pending.clear()"):
            assert twins.run(filled(line, "item", DENSE_OPTIMIZERS[0], seeds.__next__)), line


def test_each_action_on_a_table_that_is_behind():
    twins, seeds, behind = Twins(sparse=False, lags=True), itertools.cycle(range(4)), 0
    for action in itertools.chain(*ACTIONS.values()):
        start = (
            "model.float().requires_grad_(); $w.data = $w.data.contiguous().clone(); optimizer = $optimizer"
        )
        for line in (
            start,
            *(ZERO, BACKWARD, STEP) * 2,
            action,
            ZERO,
            *ACTIONS["remove_hooks"],
            "pending.clear()",
        ):
            behind += line is action and _lag_of(twins.scopes[1]["model"].item.weight) is not None
            assert twins.run(filled(line, "item", DENSE_OPTIMIZERS[0], seeds.__next__)), line
    assert behind > 90


def drop_gradients(model, keys):
    model.zero_grad()


def test_a_fault_that_takes_several_actions_is_found_and_shortened(monkeypatch):
    transform = fxembed.transform

    def spoil(model):
        model.register_load_state_dict_post_hook(drop_gradients)
        return transform(model)

    monkeypatch.setattr(fxembed, "transform", spoil)
    with pytest.raises(DifferenceError) as found:
        check(0, examples=10, steps=6, kinds=["load"])
    short = shortened(found.value)
    assert len(short.lines) == 4 and "backward" in short.lines[1] and "model.load_state_dict" in str(short)
