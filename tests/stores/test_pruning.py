"""Pruning follows its documented rule, in one process and under any plan."""

import copy
import functools
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed import Prune
from fxembed.kernels.id_map import Ids
from fxembed.kernels.remap import remap
from fxembed.optim import LazyAdam, RowWiseAdagrad
from fxembed.stores.pruned.pruner import Pruner

from ..helpers import Model, assert_close, lookups, tables
from ..pruned import Rule
from ..ranks import on_ranks
from ..sharded import KINDS, Ranker, draw, loss

pytestmark = pytest.mark.filterwarnings("ignore:fxembed. pruning saves no memory")


def mapping(pruner, batch, plain):
    """Each lookup's rows, and the change."""
    (change,) = remap([pruner.for_kernels(batch)], plain)
    return [ids.values for ids in batch], change


@settings(max_examples=150)
@given(
    rows=st.integers(3, 9),
    decay=st.sampled_from([0, 0.5, 0.8, 1]),
    padding=st.sampled_from([None, 1, 12]),
    existing=st.booleans(),
    plain=st.booleans(),
    events=st.lists(st.one_of(st.none(), st.lists(st.integers(0, 13), max_size=8)), max_size=14),
)
def test_the_rule(rows, decay, padding, existing, plain, events):
    pruner, rule = (
        Pruner(Prune(rows, decay=decay), 14, padding, existing),
        Rule(14, rows, decay, padding, existing),
    )
    for ids in events:
        before, changed = pruner.row_of_each_id(), set()
        if ids is None:
            rule.reassign()
            change = pruner.reassign(plain)
        else:
            rule.see(ids)
            (mapped,), change = mapping(pruner, [Ids(torch.tensor(ids, dtype=torch.int64), True)], plain)
            assert mapped.tolist() == pruner.row_of_each_id()[ids].tolist()
        now = pruner.row_of_each_id()
        held = {id_: row for id_, row in enumerate(now.tolist()) if row != rows - 1}
        assert set(held) == rule.with_rows() and len(set(held.values())) == len(held)
        if change is not None:
            changed = set(change.ids.tolist())
            assert now[change.ids].tolist() == change.rows.tolist()
        assert changed == {id_ for id_, row in held.items() if row != before[id_]}


@pytest.mark.parametrize("threads", [1, 2])
def test_the_compiled_loops_equal_plain_pytorch_at_size(threads, monkeypatch, request):
    monkeypatch.setattr("fxembed.stores.pruned.pruner._CHUNK", 20_001)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    compiled, plain = (Pruner(Prune(900), 50_003, 7, False) for _ in range(2))
    rule = Rule(50_003, 900, 0.8, 7, False)
    for number in range(6):
        ids = ((torch.rand(30_011) ** 4 * 50_003).long() + 20_000 * (number // 2)) % 50_003
        times = torch.randint(1, 4, ids.shape) if number % 2 else None
        if number == 5:
            times[:100] = 2**24  # enough to reach the highest count
        (rows,), _ = mapping(compiled, [Ids(ids.clone(), True, times)], plain=False)
        assert torch.equal(rows, mapping(plain, [Ids(ids.clone(), True, times)], plain=True)[0][0])
        assert all(map(torch.equal, compiled.reassign(plain=False), plain.reassign(plain=True)))
        torch.testing.assert_close(compiled.state_dict(), plain.state_dict(), rtol=0, atol=0)
        if number < 5:
            rule.see((ids if times is None else ids.repeat_interleave(times)).tolist())
            rule.reassign()
            assert set((compiled.entries < 0).nonzero()[:, 0].tolist()) == rule.with_rows()


@pytest.mark.parametrize("plain", [False, True])
def test_an_uncounted_id_loses_its_free_row_at_once(plain):
    batch = [Ids(torch.tensor([0, 1, 9]), False), Ids(torch.tensor([9]), True)]
    rows, _ = mapping(Pruner(Prune(3), 10, None, True), batch, plain)
    assert [each.tolist() for each in rows] == [[0, 2, 1], [1]]


PRUNE = {
    "user": Prune(12, interval=2),
    "item": Prune(0.5, interval=3),
    "tags": Prune(8, 2),
    "clicks": Prune(9, 2),
}


def pruned(prune=PRUNE, **options):
    torch.manual_seed(0)
    return fxembed.transform(Ranker(), prune=prune, **options)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        loss(model(*draw(step))).backward()
        optimizer.step()


def test_it_computes_and_trains_as_the_table_that_its_rows_stand_for(engine):
    kernel, device = engine
    model, plain = pruned(kernel=kernel).to(device), Ranker().to(device)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for step in range(2 if kernel == "triton" else 5):
        arguments = [tensor.to(device) for tensor in draw(step)]
        copies = copy.deepcopy(arguments)
        optimizer.zero_grad()
        output = model(*arguments)
        plain.load_state_dict(fxembed.full_state_dict(model))
        plain.zero_grad()
        assert_close(output, expected := plain(*arguments))
        loss(output).backward()
        loss(expected).backward()
        wanted = {
            name: table.weight.local.index_add(
                0, table.pruner.row_of_each_id(), whole.weight.grad, alpha=-0.1
            )
            for name, table, whole in zip(
                PRUNE, map(model.get_submodule, PRUNE), map(plain.get_submodule, PRUNE)
            )
        }
        optimizer.step()
        if step in (0, 4):  # after which no rows change hands
            assert_close({name: model.get_submodule(name).weight.local for name in PRUNE}, wanted)
        assert all(map(torch.equal, arguments, copies))
    assert lookups(model, *arguments) == (1, 0)
    assert all(table["fused"] and table["update_fused"] for table in tables(model).values())


def small(make, interval=2, **options):
    """Rows for two ids, and a fallback."""
    model = fxembed.transform(nn.Embedding(50, 4), prune={"": Prune(3, interval, decay=0.5)}, **options)
    return model, make(model.parameters())


def step(model, optimizer, *batches):
    optimizer.zero_grad()
    for ids in batches:
        (model(torch.tensor(ids)) - 1).square().sum().backward()
    optimizer.step()


def vectors(model, *ids):
    with torch.no_grad():
        return model(torch.tensor(ids))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.5),
        lambda p: optim.SGD(p, 0.1, momentum=0.9),
        lambda p: optim.RMSprop(p, 0.1),
        lambda p: RowWiseAdagrad(p, 0.1, initial_accumulator_value=0.5),
    ],
)
def test_a_reassigned_row_starts_afresh(make):
    (model, optimizer), (new, new_optimizer) = small(make), small(make)
    step(model, optimizer, [10, 11, 11])
    step(model, optimizer, [20, 20], [20])  # 20 gets the row of 10, once both passes have been applied
    assert torch.equal(vectors(model, 10), vectors(model, 49))
    step(model, optimizer, [20])
    step(new, new_optimizer, [20])
    assert_close(vectors(model, 20), vectors(new, 20))
    assert tables(model)[""]["pruning"] == {
        **{"ids": 50, "rows": 3, "bytes_before": 800, "bytes_after": 3 * 16 + 4 * 53},
        **{"hit_rate": pytest.approx(4 / 7), "reassigned": 1},
    }


class Logged(optim.Adagrad):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = optim.Adagrad(params, lr)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self, closure=None):
        return self.inner.step(closure)


@pytest.mark.parametrize("kind", [optim.Adagrad, Logged, Wrapper])
def test_a_step_counts_once_however_many_optimizers_pass_it_on(kind):
    optim.Adagrad([torch.zeros(1)])  # from here on, torch runs the hooks around the base class's step too
    model, optimizer = small(lambda p: kind(p, 0.1), interval=4)
    reassigned = []
    for number in range(1, 9):
        step(model, optimizer, [number + 10] * 3**number + [1])
        reassigned.append(tables(model)[""]["pruning"]["reassigned"])
    assert reassigned == [0, 0, 0, 2, 2, 2, 2, 4]


def test_no_row_changes_hands_under_an_open_forward_pass():
    model, optimizer = small(lambda p: optim.SGD(p, 0.1), interval=1)
    step(model, optimizer, [10, 11, 11])
    optimizer.zero_grad()
    model(torch.tensor([20] * 9)).sum().backward()
    open_pass, before = model(torch.tensor([10])), vectors(model, 10)
    optimizer.step()
    assert torch.equal(vectors(model, 10), before)
    model(torch.tensor([11]))  # never closed, so the next step goes ahead
    optimizer.step()
    fresh = vectors(model, 20)
    optimizer.zero_grad()
    open_pass.sum().backward()
    optimizer.step()
    assert not torch.equal(fresh, vectors(model, 49)) and torch.equal(vectors(model, 20), fresh)


def test_evaluation_and_bad_ids_change_nothing():
    model = pruned()
    train(model, optim.SGD(model.parameters(), 0.1), 1)
    before = copy.deepcopy({key: getattr(value, "local", value) for key, value in model.state_dict().items()})
    with torch.no_grad():
        model(*draw(5))
    model.eval()(*draw(6))
    fxembed.explain(model.train(), *draw(7))
    for bad in (30, -1):
        dense, ids, *rest = draw(8)
        ids[0, 0] = bad
        with pytest.raises(IndexError, match=f"Id {bad} is out of range for table 'user', which has 30 rows"):
            model(dense, ids, *rest)
    after = {key: getattr(value, "local", value) for key, value in model.state_dict().items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_an_existing_table_keeps_the_vectors_of_the_ids_that_stay():
    plain = nn.Embedding(50, 16, padding_idx=40)
    counts = torch.zeros(50).index_fill(0, torch.tensor([7, 30]), 5)
    for options, staying in ((Prune(6), [0, 1, 2, 3, 40]), (Prune(6, counts=counts), [7, 30, 40])):
        model = copy.deepcopy(plain)
        optimizer = optim.Adagrad(model.parameters())
        fxembed.transform(model, prune={"": options})
        others = [id_ for id_ in range(50) if id_ not in staying]
        assert torch.equal(vectors(model, *staying), vectors(plain, *staying))
        assert_close(vectors(model, 45)[0], vectors(plain, *others).mean(0))
        step(model, optimizer, [45, 40])
        assert optimizer.state[model.weight]["sum"].local.shape == (6, 16)
        assert torch.equal(vectors(model, *staying[:2], 40), vectors(plain, *staying[:2], 40))


def test_a_table_on_meta_is_never_allocated_in_full():
    table = nn.EmbeddingBag(50_000_000, 100_000, device="meta")
    model = fxembed.transform(table, prune={"": Prune(10)}, init=lambda name, rows: rows.fill_(2))
    assert model(torch.tensor([[49_999_999, 5]])).eq(2).all()


def test_a_whole_table_loads_into_one_from_meta_as_it_would_have_been_pruned():
    plain, options = nn.Embedding(50, 16), {"": Prune(6)}
    model = fxembed.transform(nn.Embedding(50, 16, device="meta"), prune=options)
    model.load_state_dict(plain.state_dict())
    assert_close(vectors(model, *range(50)), vectors(fxembed.transform(plain, prune=options), *range(50)))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(
            lambda x: model(torch.tensor([9])) * x, torch.ones((), requires_grad=True), use_reentrant=True
        ).sum().backward()


def test_shared_tables_and_torchrec_collections():
    torchrec = pytest.importorskip("torchrec")
    bags = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(99, 8, "a", feature_names=["x", "y"])]
    )
    sequences = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(99, 8, "b", feature_names=["y"])])
    tied = nn.Embedding(99, 8)
    tied.weight = sequences.embeddings["b"].weight

    def forward(self, batch):
        return self.bags(batch).values(), self.sequences(batch)["y"].values(), self.tied(batch.values())

    plain = Model(forward, bags=bags, sequences=sequences, tied=tied)
    model = fxembed.transform(
        copy.deepcopy(plain), prune={"bags.embedding_bags.a": Prune(4), "tied": Prune(4)}
    )
    batch = torchrec.KeyedJaggedTensor(
        ["x", "y"], torch.tensor([90, 80, 70, 60]), lengths=torch.tensor([2, 0, 1, 1])
    )
    output = model(batch)
    plain.load_state_dict(fxembed.full_state_dict(model))
    assert_close(output, plain(batch))
    assert lookups(model, batch) == (1, 0) and len(output[2].unique(dim=0)) == 4
    assert_close(fxembed.restore(model)(batch), output)


def test_restore_gives_a_small_plain_model():
    model = pruned()
    train(model, optim.Adam(model.parameters(), 0.1), 4)
    expected = model.eval()(*draw(9))
    data = pickle.dumps(fxembed.restore(model))
    assert b"fxembed" not in data and model.state_dict()["item.weight"].shape == (20, 8)
    for plain in (pickle.loads(data), torch.export.export(model, draw(9)).module()):
        assert_close(plain(*draw(9)), expected)
    with pytest.raises(IndexError):
        model.user(torch.tensor([-1]))


@pytest.mark.parametrize("make", [lambda p: optim.Adam(p, 0.1, weight_decay=0.1), LazyAdam])
def test_in_one_process_torch_save_resumes_too(make):
    models = [pruned(PRUNE | {"wide": Prune(29, 2)}) for _ in range(2)]
    optimizers = [make(model.parameters()) for model in models]
    train(models[0], optimizers[0], 3)
    torch.save((models[0].state_dict(), optimizers[0].state_dict()), file := io.BytesIO())
    train(models[1], optimizers[1], 1)  # as in a rollback
    for target, state in zip((models[1], optimizers[1]), torch.load(io.BytesIO(file.getvalue()))):
        target.load_state_dict(state)
    for model, optimizer in zip(models, optimizers):
        train(model, optimizer, 3, first=3)
    torch.testing.assert_close(*map(fxembed.full_state_dict, models), rtol=0, atol=0)
    models[1].load_state_dict(whole := fxembed.full_state_dict(models[0]))
    assert_close(fxembed.full_state_dict(models[1]), whole)


def test_rows_that_a_warm_up_gave_out_keep_the_state_that_is_loaded(tmp_path):
    runs = [small(lambda p: optim.Adagrad(p, 0.1), interval=9) for _ in range(2)]
    step(*runs[0], [10, 11])
    fxembed.save(tmp_path, *runs[0])
    runs[1][0](torch.tensor([20, 21]))
    fxembed.load(tmp_path, *runs[1])
    for run in runs:
        step(*run, [10, 11])
    assert torch.equal(*(vectors(model, 10, 11) for model, _ in runs))


def test_mistakes_are_named():
    for options in (
        {"rows": 0},
        {"rows": 2.5},
        {"rows": "9"},
        {"rows": 9, "interval": 0},
        {"rows": 9, "decay": 2},
    ):
        with pytest.raises(ValueError, match="Prune needs"):
            Prune(**options)
    for prune, words in [
        ({"usr": Prune(5)}, "no table of this model"),
        ({"user": Prune(31)}, "must be from 2 to 30"),
        ({"item": Prune(2)}, "must be from 3 to 41"),
        ({"user": Prune(5, counts=torch.ones(3))}, "for each of its 30 ids"),
    ]:
        with pytest.raises(ValueError, match=words):
            pruned(prune)
    with pytest.warns(UserWarning, match="saves no memory in table 'wide'"):
        model = pruned({"wide": Prune(0.5)})
    with pytest.raises(RuntimeError, match="'wide' is pruned"):
        model.wide.weight.data = torch.zeros(3, 1)
    with pytest.raises(ValueError, match="pruned already"):
        fxembed.transform(model, prune=PRUNE)


def share(batch, rank, count):
    dense, ids, tags, offsets, weights = batch
    first, end = 6 * rank // count, 6 * (rank + 1) // count
    start, stop = [*offsets.tolist(), len(tags)][first], [*offsets.tolist(), len(tags)][end]
    return (
        dense[first:end],
        ids[first:end].clone(),
        tags[start:stop],
        offsets[first:end] - start,
        weights[start:stop],
    )


def adagrad(model):
    return RowWiseAdagrad(model.parameters(), 0.1, eps=1e-3)


def train_on_ranks(model, optimizer, steps, feed):
    rank, count = dist.get_rank(), dist.get_world_size()
    for batch in feed([share(draw(step), rank, count) for step in steps]):
        optimizer.zero_grad()
        (loss(model(*batch)) * count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def resumed(rank, shift, steps, folder, expected):
    warnings.filterwarnings("ignore", "fxembed: pruning saves no memory")
    torch.manual_seed(0)
    model = Ranker()
    sharding = {name: KINDS[(at + shift) % 4] for at, name in enumerate(PRUNE)}
    fxembed.transform(model, prune=PRUNE, plan=fxembed.plan(model, sharding=sharding, prune=PRUNE))
    wrapped, optimizer = DistributedDataParallel(model), adagrad(model)
    if steps[0]:
        fxembed.load(folder, wrapped, optimizer)
    train_on_ranks(wrapped, optimizer, steps, lambda batches: fxembed.pipeline(wrapped, batches))
    assert_close(fxembed.full_state_dict(model), expected[0])
    report = tables(model)
    assert {name: report[name]["pruning"] for name in PRUNE} == expected[1]
    assert all(report[name]["overlapped"] and report[name]["sharding"] == sharding[name] for name in PRUNE)
    fxembed.save(folder, wrapped, optimizer)

    # A batch that is changed after its ids were sent counts as what it has become.
    warnings.filterwarnings("ignore", "fxembed: the pipeline hides no wait")
    before = model.user.pruner.entries.clone()
    for dense, ids, *rest in fxembed.pipeline(wrapped, [share(draw(0), 0, 1) for _ in range(3)]):
        ids[:, 0] = 29
        model(dense, ids, *rest)
    assert torch.equal(model.user.pruner.entries[:29], before[:29])
    output = model.eval()(*draw(0))
    assert_close(fxembed.restore(model)(*draw(0)), output)


@pytest.mark.exhaustive
def test_any_plan_equals_one_process_and_resumes_under_any_other(tmp_path):
    model = pruned()
    optimizer = adagrad(model)
    for shift, count in enumerate([2, 3, 2, 2]):
        for step in (steps := range(5 * shift, 5 * shift + 5)):
            optimizer.zero_grad()
            loss(model(*draw(step))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        expected = fxembed.full_state_dict(model), {name: tables(model)[name]["pruning"] for name in PRUNE}
        on_ranks(count, resumed, shift, steps, tmp_path / "saved", expected)
    assert all(figures["reassigned"] for figures in expected[1].values())
    other = pruned()
    fxembed.load(tmp_path / "saved", other, other_optimizer := adagrad(other))
    train(model, optimizer, 3)
    train(other, other_optimizer, 3)
    assert_close(fxembed.full_state_dict(other), fxembed.full_state_dict(model))


def test_any_alias_of_a_pruned_weight_can_be_looked_up():
    def build():
        return fxembed.transform(nn.Sequential(nn.Embedding(400, 8)), prune={"0": Prune(20)}).eval()

    model, other, ids = build(), build(), torch.arange(0, 400, 7)
    expected, file = model(ids), io.BytesIO()
    assert torch.equal(torch.func.functional_call(model, dict(model.state_dict()), (ids,)), expected)
    torch.save(model.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert torch.equal(other(ids), expected)
