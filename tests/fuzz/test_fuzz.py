"""A seeded share of the random cases."""

from collections import Counter

import pytest

import fxembed

from .cases import check, draw_case
from .sweep import sweep

FEATURES = ["dynamic, and grown", "offloaded to a folder", "checkpoint"]


def in_effect(seeds, ranks):
    total = Counter()
    for failure, tally in sweep(seeds, ranks):
        assert failure is None, failure
        total += tally
    return total


def test_random_models_train_as_their_twins():
    passes = [f"pass {run.__name__}" for run in fxembed.passes.DEFAULT]
    others = ["regroup by lookup", "regroup by node", "update_fused", "pass penalties", "captured Model.loss"]
    others += ["offloaded to cpu", "overlapped", "refused"]
    twice = [*FEATURES, "pass scoring", "lags", "topk", "changed_rows", "export"] * 2
    assert not Counter(passes + others + twice) - in_effect(
        [34, 60, 132, 133, 168, 185, 206, 234, 236, 299, 2515], 1
    )


def test_random_plans_train_as_one_process():
    kinds = ["row_wise", "column_wise", "table_wise", "replicated"]
    assert not Counter([*kinds, "overlapped", "update_fused", *FEATURES]) - in_effect([36, 39, 43], 2)


@pytest.mark.parametrize(
    ("seeds", "ranks"), [(range(25), 1), (range(25, 50), 1), (range(50, 56), 2)], ids=str
)
def test_a_run_of_seeds(seeds, ranks):
    assert in_effect(seeds, ranks)["update_fused"]


def test_a_seed_gives_one_case():
    assert str(draw_case(3)[0]) == str(draw_case(3)[0]) != str(draw_case(4)[0])


def test_a_wrong_gradient_is_found_and_shown(monkeypatch):
    transform = fxembed.transform

    def spoil(model, **options):
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.register_hook(lambda gradient: gradient if gradient is None else gradient * 1.01)
        return transform(model, **options)

    monkeypatch.setattr(fxembed, "transform", spoil)
    failure, _ = check(263)
    assert "class Model" in failure and "is off by" in failure
