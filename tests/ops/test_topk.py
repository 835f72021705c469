"""`fxembed.topk` in one process, and pruned tables as they score."""

import copy
import io

import pytest
import torch
from torch import nn

import fxembed
from fxembed.jagged.tensor import Jagged

from ..helpers import assert_close, largest_allocation
from ..passes.test_scoring import FUSED, LEFT, scored
from ..scoring import ITEMS, Scorer, assert_is_the_top, draw, small_tiles

SEEN = [[1, 5, 99], [], [7], list(range(96))]
PADDED = torch.tensor([ids + [-1] * (96 - len(ids)) for ids in SEEN])
FORMS = {
    "lists": SEEN,
    "sets": list(map(set, SEEN)),
    "padded": PADDED,
    "int32": PADDED.int().numpy(),
    "nested": torch.nested.nested_tensor([torch.tensor(ids).long() for ids in SEEN], layout=torch.jagged),
    "jagged": Jagged(PADDED[PADDED >= 0], torch.tensor([0, 3, 3, 4, 100])),
}


def pruned(end=FUSED["tied"]):
    """Some of its rows have no id, and its fallback ranks high for some queries."""
    model = fxembed.transform(Scorer(end), prune={"item": fxembed.Prune(30)})
    model.eval().item.weight.local[-1] *= 9
    (plain := Scorer(end)).load_state_dict(fxembed.full_state_dict(model))
    return plain, model


@pytest.mark.parametrize(
    ("rows", "shape", "k"), [(9, [], 9), (70_000, [3], 5), (3000, [50, 30], 7), (9, [0], 2)]
)
def test_it_is_the_products_topk(rows, shape, k):
    table, queries = nn.Embedding(rows, 8), torch.randn(*shape, 8)
    exclude = (queries @ table.weight.T).topk(3).indices[..., 1:]
    assert_close(fxembed.topk(table, queries, k), tuple((queries @ table.weight.T).topk(k)))
    assert_is_the_top(fxembed.topk(table, queries, k, exclude=exclude), queries, table.weight, exclude)


@pytest.mark.usefixtures(small_tiles.__name__)
@pytest.mark.parametrize("form", FORMS)
def test_exclusions_on_plain_pruned_and_restored_tables(form):
    (plain, model), queries = pruned(), torch.randn(4, 8)
    for table in (lambda: plain.item, lambda: model.item, lambda: fxembed.restore(model).item):
        found = fxembed.topk(table(), queries, 40, exclude=FORMS[form])
        assert_is_the_top(found, queries, plain.item.weight, PADDED)


def test_its_memory_is_bounded():
    table, queries = nn.Embedding(200_000, 4), torch.randn(200, 4)
    assert largest_allocation(lambda: fxembed.topk(table, queries, 10)) < 200 * 200_000 * 4 / 30


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"table": torch.ones(3, 8)}, TypeError, "takes a table's module"),
        ({"queries": torch.ones(4, 7)}, ValueError, r"shape \[..., 8\].*got \[4, 7\]"),
        ({"k": 101}, ValueError, "from 0 to the table's 100 ids"),
        ({"exclude": [[1]]}, ValueError, "1 lists of ids, but there are 4 queries"),
        ({"exclude": [1, 2, 3, 4]}, ValueError, r"shape \[4, n\]"),
        ({"exclude": torch.ones(4, ITEMS).bool()}, TypeError, "integer ids"),
        ({"exclude": [[100]] * 4}, IndexError, "the id 100"),
    ],
)
def test_bad_arguments(change, kind, message):
    with pytest.raises(kind, match=message):
        fxembed.topk(**{"table": nn.Embedding(ITEMS, 8), "queries": torch.ones(4, 8), "k": 3, **change})


@pytest.mark.usefixtures(small_tiles.__name__)
@pytest.mark.parametrize("name", ["plain", "tied", "leading_rows", "later rows", "masked", "top"])
def test_a_pruned_table_scores_as_its_full_state_dict(name):
    losses = []
    for model in (models := pruned(FUSED[name])):
        losses.append(model(*draw(0))[0].sum() if name == "top" else model(*draw(0)))
        losses[-1].backward()
    (plain, model), rows = models, models[1].item.pruner.row_of_each_id()
    assert_close(*losses)
    assert_close(
        model.item.weight.grad.local.to_dense(), torch.zeros(30, 8).index_add(0, rows, plain.item.weight.grad)
    )
    assert_close(*([m.bias.grad, m.head.bias.grad, m.mix.weight.grad] for m in models))
    assert scored(model, *draw(0))


def test_a_pruned_table_with_a_tied_layer_loads_converts_and_is_restored():
    (plain, model), (_, other) = pruned(), pruned()
    torch.save(model.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(other(*draw(0)), plain(*draw(0)))
    assert copy.deepcopy(plain).bfloat16()(*draw(0)).dtype == other.bfloat16()(*draw(0)).dtype
    assert_close(fxembed.restore(model)(*draw(0)), plain(*draw(0)))


@pytest.mark.filterwarnings("ignore:fxembed. part of")
@pytest.mark.parametrize("end", [FUSED["plain"], LEFT["`tanh` reads"]])
def test_a_later_lookup_may_take_a_row_that_backward_needs(end):
    found = []
    for together in (True, False):
        torch.manual_seed(0)
        model = fxembed.transform(Scorer(end), prune={"item": fxembed.Prune(60)})
        for losses in [[0, 1]] if together else [[0], [1]]:
            sum(model(*draw(seed)) for seed in losses).backward()
        found.append(model.mix.weight.grad)
    assert_close(*found)


@pytest.mark.filterwarnings("ignore:fxembed. part of")
def test_a_call_that_returns_the_logits_leaves_the_loss_fused():
    def end(m, h, y):
        logits = m.head(h[:, 0])
        return logits if y is None else nn.functional.cross_entropy(logits, y[:, 0])

    _, model = pruned(end)
    model(draw(0)[0], None)
    assert scored(model, *draw(0))


def test_masked_ids_come_last_and_once_also_when_restored():
    plain, model = pruned(
        lambda m, h, y: (h[:, 0] @ m.item.weight.T + (torch.arange(ITEMS) % 2).log()).topk(70)
    )
    scores, ids = model(*draw(0))
    assert_close(scores, plain(*draw(0))[0])
    assert (ids.sort().values.diff() > 0).all()
    assert_close(fxembed.restore(model)(*draw(0))[0], scores)
