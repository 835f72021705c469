"""Products with a whole table, fused with their loss or their top k."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxembed

from ..helpers import (
    assert_close,
    assert_same,
    assert_trains_alike,
    descending,
    gradients,
    largest_allocation,
    operators,
    tables,
    twins,
)
from ..scoring import ITEMS, Scorer, draw, small_tiles

pytestmark = pytest.mark.usefixtures(small_tiles.__name__)
ce = F.cross_entropy


def last(m, h):
    return h[:, -1] @ m.item.weight.T


def in_place(m, h, y):
    logits = last(m, h.mul_(2))
    logits /= 0.3
    logits.add_(m.bias)
    return ce(logits, y[:, 0])


def by_its_sizes(m, h, y):
    logits = m.head(h)
    return ce(logits.reshape(logits.size(0) * logits.size(1), logits.shape[-1]), y.flatten()) / len(logits)


def twice(m, h, y):
    logits = last(m, h) + m.bias
    return ce(logits, y[:, 0]) + ce(2 * logits, y[:, 1]), logits.topk(3).indices


def leading_rows(m, h, y):
    logits = torch.matmul(h, m.item.weight[:70].transpose(0, 1)) + m.bias[:70]
    each = nn.CrossEntropyLoss(reduction="none")(logits.view(-1, 70), y.clamp(max=69).view(-1))
    return (each * (y > 5).view(-1)).sum()


def measured_on_the_way(m, h, y):
    columns = m.item.weight.swapaxes(0, 1)
    with torch.no_grad():
        best = (h[:, 0] @ columns).topk(3).indices
    return ce((h @ columns).view(-1, ITEMS), y.flatten()), best


FUSED = {
    "measured": measured_on_the_way,
    "plain": lambda m, h, y: ce(last(m, h), y[:, 0]),
    "one query": lambda m, h, y: ce(h[0, 0] @ m.item.weight.t(), y[0, 0].abs() % 7),
    "tied": lambda m, h, y: ce(m.head(h).flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "linear": lambda m, h, y: ce(
        F.linear(h, m.item.weight, bias=m.bias).transpose(1, 2), y, reduction="none"
    ),
    "temperature": lambda m, h, y: ce((m.bias[None] + last(m, h)) / m.temperature, y[:, 0], reduction="sum"),
    "corrected": lambda m, h, y: ce(last(m, h) * 3 - m.bias.exp(), y[:, 0].clamp(min=0), ignore_index=0),
    "log softmax": lambda m, h, y: F.nll_loss(m.head(h).log_softmax(-1).permute(0, 2, 1), y),
    "both": lambda m, h, y: ce(F.log_softmax(h[:, 0].mm(m.item.weight.mT), dim=1), y[:, 0]),
    "shifted": lambda m, h, y: ce(
        m.head(h)[..., :-1, :].contiguous().view(-1, ITEMS).float(), y[:, 1:].flatten()
    ),
    "classes": lambda m, h, y: ce(last(m, h), y[:, 0], torch.linspace(0.1, 2, ITEMS)),
    "later rows": lambda m, h, y: ce(h[:, 0] @ m.item.weight[1:].T, y[:, 0].clamp(max=50)),
    "masked": lambda m, h, y: ce(last(m, h) + (torch.arange(ITEMS) > 63).log(), y[:, 0].abs() % 30 + 64),
    "penalised": lambda m, h, y: ce(last(m, h), y[:, 0]) + 0.01 * m.item.weight.square().sum(),
    "top": lambda m, h, y: tuple((m.head(h) / 2).topk(5)),
    "top ids": lambda m, h, y: m.item(torch.topk(last(m, h), k=4, dim=1)[1]),
} | {function.__name__: function for function in (in_place, by_its_sizes, twice, leading_rows)}


def masked_in_place(m, h, y):
    logits = last(m, h)
    logits[:, 0] = -100
    return ce(logits, y[:, 0])


def written_through_a_view(m, h, y):
    logits = m.head(h)
    flat = logits.view(-1, ITEMS)
    logits /= 2
    return ce(flat, y.flatten())


def frozen_product(m, h, y):
    with torch.no_grad():
        logits = last(m, h)
    return ce(logits, y[:, 0]) + h.sum()


def scaled_unseen(m, h, y):
    logits = last(m, h)
    with torch.no_grad():
        logits /= 2
    return ce(logits, y[:, 0])


def frozen(view):
    def end(m, h, y):
        with torch.no_grad():
            columns = view(m.item.weight)
        return ce(h[:, 0] @ columns[:].T if len(columns) > 50 else h[:, 0] @ columns, y[:, 0].clamp(max=50))

    return end


def frozen_view_of_logits(m, h, y):
    logits = m.head(h)
    with torch.no_grad():
        flat = logits.view(-1, ITEMS)
    return ce(flat, y.flatten()) + h.sum()


def written_copy(write):
    def end(m, h, y):
        write(columns := m.item.weight.t().contiguous())
        return ce(h[:, 0] @ columns, y[:, 0])

    return end


LEFT = {
    "stands between it and the weight": frozen(lambda w: w.t()),
    "stands between it": frozen(lambda w: w[:60]),
    "stands between": frozen(lambda w: w.T.contiguous()),
    "`view` reads them": frozen_view_of_logits,
    "writes to a copy of its weight": written_copy(lambda w: w.mul_(0.1)),
    "writes to a copy": written_copy(lambda w: w[:, 0].zero_()),
    "`topk` reads them": lambda m, h, y: last(m, h).topk(1, axis=0).values,
    "`itruediv` reads them": scaled_unseen,
    "`mul` reads": lambda m, h, y: ce(last(m, h[:1]) * h[:1, 0, :1], y[:1, 0].abs() % 9),
    "leave the captured method": lambda m, h, y: (logits := last(m, h), ce(logits, y[:, 0])),
    "`tanh` reads": lambda m, h, y: ce(last(m, h).tanh(), y[:, 0]),
    "one number for each id": lambda m, h, y: ce(last(m, h) + m.bias * h[:, 0, :1], y[:, 0]),
    "targets are not ids": lambda m, h, y: ce(last(m, h), m.bias.softmax(0).expand(len(h), -1)),
    "`nll_loss` reads": lambda m, h, y: F.nll_loss(last(m, h), y[:, 0]),
    "`log_softmax` reads": lambda m, h, y: F.nll_loss(last(m, h).log_softmax(0), y[:, 0]),
    "classes are not": lambda m, h, y: ce(m.head(h), y[:, :1].abs().expand(-1, ITEMS) % 3),
    "`topk` reads": lambda m, h, y: last(m, h).topk(3, largest=False).values,
    "`view` reads": lambda m, h, y: ce(last(m, h).view(-1, ITEMS // 2), y[:, :2].flatten().clamp(max=9)),
    "options": lambda m, h, y: ce(last(m, h), y[:, 0], torch.linspace(1, 2, ITEMS), label_smoothing=0.1),
    "`setitem` reads": masked_in_place,
    "`itruediv` reads": written_through_a_view,
    "no_grad": frozen_product,
}


def scored(model, *args):
    counts = operators(model, *args)
    return counts["fxembed::full_softmax"] + counts["fxembed::topk"]


def notes(model):
    return " ".join(fxembed.explain(model).to_dict()["notes"])


@pytest.mark.parametrize("name", FUSED)
def test_a_product_is_fused_with_its_end(name):
    plain, fused = twins(Scorer(FUSED[name]))
    for size in (6, 9, 11):
        assert_same(plain, fused, *draw(size, size))
    assert scored(fused, *draw(0, 11)) and "logits" not in notes(fused)


@pytest.mark.parametrize("why", LEFT)
def test_other_uses_run_as_before_and_are_reported(why):
    plain, fused = twins(Scorer(LEFT[why]))
    assert_same(plain, fused, *draw(0))
    assert not scored(fused, *draw(0)) and why in notes(fused)


@pytest.mark.parametrize("name", ["tied", "penalised"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, fxembed.optim.RowWiseAdagrad])
def test_training(name, kind):
    models = twins(Scorer(FUSED[name]))
    step = descending(lambda model: model(*draw(0)) + model(*draw(1)))
    fused = assert_trains_alike(models, step, lambda model: kind(model.parameters(), 0.05, eps=1e-3))
    assert fused["item"] or kind is fxembed.optim.RowWiseAdagrad


def test_only_the_gradient_is_as_large_as_the_table(monkeypatch):
    monkeypatch.setattr("fxembed.kernels.scoring.CPU_TILE", (64, 2**14))
    model, batch = fxembed.transform(Scorer(FUSED["tied"], 20_000)), draw(0, 64)
    model(*batch).backward()
    assert largest_allocation(lambda: model(*batch).backward()) < model.item.weight.nbytes / 4
    model.zero_grad()
    assert largest_allocation(lambda: model(*batch).backward()) == model.item.weight.nbytes


@pytest.mark.parametrize("target", [ITEMS, -1])
def test_a_bad_target_raises_as_in_torch(target):
    (ids, targets), models = draw(0), twins(Scorer(FUSED["plain"]))
    targets[2] = target
    for model in models:
        with pytest.raises(IndexError, match=f"Target {target} is out of bounds."):
            model(ids, targets)


@pytest.mark.parametrize("size", [0, 3])
def test_a_batch_with_no_target(size):
    (ids, targets), models = draw(0, size), twins(Scorer(FUSED["plain"]))
    for model in models:
        (loss := model(ids, targets.fill_(-100))).backward()
        assert loss.isnan()
    assert_close(*map(gradients, models))


@pytest.mark.parametrize("autocast", [True, False])
def test_low_precision_is_as_near_to_float32_as_torch(autocast):
    exact, found = Scorer(FUSED["tied"]), []
    exact(*draw(0)).backward()
    for model in twins(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)):
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(*draw(0))
        loss.backward()
        found.append((loss.dtype, (model.item.weight.grad - exact.item.weight.grad).norm()))
    assert found[0][0] == found[1][0] and found[1][1] < 1.5 * found[0][1]
    assert "logits" not in notes(model)


def test_a_temperature_after_float_has_the_range_of_float32():
    def end(m, h, y):
        return ce((h[:, 0] * 300 @ m.item.weight.T).float() / 0.01, y[:, 0])

    plain, fused = twins(Scorer(end).half())
    torch.testing.assert_close(fused(*draw(0)), plain(*draw(0)), rtol=2e-3, atol=0)
    assert scored(fused, *draw(0))


def test_hooks_and_second_derivatives():
    found = []
    for model in twins(Scorer(FUSED["tied"])):
        model.item.weight.register_hook(lambda gradient: gradient * 2)
        first = torch.autograd.grad(model(*draw(0)), [model.item.weight, model.mix.weight], create_graph=True)
        (sum(each.square().sum() for each in first) + model(*draw(1))).backward()
        found.append((first, gradients(model)))
    assert_close(*found)


@pytest.mark.parametrize("options", [{"sparse": True}, {"frozen": True}, {"checkpointed": True}])
def test_kinds_of_table(options):
    plain, fused = twins(Scorer(FUSED["linear"], **options))
    assert_same(plain, fused, *draw(0))
    assert scored(fused, *draw(0))


def test_inductor_compiles_what_comes_before():
    plain, fused = twins(Scorer(FUSED["twice"]), compile=True)
    assert_same(plain, fused, *draw(0))
    counts = operators(fused, *draw(0))
    assert (
        counts["fxembed::full_softmax"] == 2 and not counts["aten::tanh"] and tables(fused)["item"]["fused"]
    )


@pytest.mark.as_shipped
def test_a_small_table_with_many_logits_stays_fused():
    model, batch = fxembed.transform(Scorer(FUSED["tied"], 2000)), draw(0, 64)
    with torch.no_grad():
        for _ in range(20):
            model(*batch)
        assert scored(model, *batch)


class Library(Scorer):
    def forward(self, ids):
        return self.head(self.mix(self.item(ids)))

    def loss(self, ids, targets):
        return ce(self.forward(ids).flatten(0, 1), targets.flatten())

    def exported(self):
        return self.item.weight.T.relu()


def test_another_method_is_fused_from_its_first_call():
    plain, fused = twins(Library(None))
    assert scored(fused.loss, *draw(0)) == 1
    for _ in range(3):
        assert_close(*([model.loss(*draw(1)), model.exported()] for model in (plain, fused)))
