"""Dynamic tables in one process, against plain tables whose ids a dict maps."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed import Dynamic
from fxembed.optim import LazyAdam, RowWiseAdagrad
from fxembed.tables.weight import ShardedReadError

from ..dynamic import IDS, RAW, DynamicByHand, RankerByHand, RawRanker, all_dynamic, draw, vectors
from ..helpers import Model, assert_close, lookups, tables
from ..sharded import loss

OPTIMIZERS = {
    "Adam": lambda p: optim.Adam(p, 0.05, eps=1e-3),
    "AdamW": lambda p: optim.AdamW(p, 0.05, eps=1e-3, weight_decay=0.1),
    "Adagrad": lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.2),
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9),
    "Adadelta": optim.Adadelta,
    "RowWiseAdagrad": lambda p: RowWiseAdagrad(p, 0.1, initial_accumulator_value=0.2),
    "LazyAdam": lambda p: LazyAdam(p, 0.05, eps=1e-3),
}


def pair(admit=1, **options):
    plain = RawRanker()
    model = fxembed.transform(copy.deepcopy(plain), dynamic=all_dynamic(admit=admit), **options)
    return RankerByHand(plain, model, admit), model


def train(model, optimizer, steps, first=0, passes=1):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        for seed in range(step * passes, (step + 1) * passes):
            loss(model(draw(seed))[0] if isinstance(model, RankerByHand) else model(*draw(seed))).backward()
        optimizer.step()


def table(first=4, width=4, **options):
    return fxembed.transform(nn.Embedding(first, width), dynamic={"": Dynamic(**options)})


def step(module, optimizer, ids):
    optimizer.zero_grad()
    (module(ids) - 1).square().sum().backward()
    optimizer.step()


def figures(module):
    return tables(module)[""]["dynamic"]


def have_rows(module, ids):
    with torch.no_grad():
        return (module(ids) != module(torch.tensor([-12345]))).any(1)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("admit", "passes"), [(1, 1), (3, 2)])
def test_it_trains_as_a_plain_table_whose_ids_a_dict_maps(name, admit, passes):
    by_hand, model = pair(admit)
    train(by_hand, OPTIMIZERS[name](by_hand.model.parameters()), 8, passes=passes)
    train(model, OPTIMIZERS[name](model.parameters()), 8, passes=passes)
    assert_close(vectors(model), by_hand.vectors())
    report = tables(model)
    assert [report[each]["dynamic"]["ids"] for each in RAW] == [
        len(each.rows) - (each.table.padding_idx is not None) for each in by_hand.tables.values()
    ]
    assert all(report[each]["update_fused"] == (name != "Adadelta") for each in RAW)


def test_on_every_kernel(engine):
    if engine[1].type != "cpu":
        pytest.skip("tests/device runs it on a GPU")
    by_hand, model = pair(2, kernel=engine[0])
    train(by_hand, optim.SGD(by_hand.model.parameters(), 0.1), 2, passes=2)
    train(model, optim.SGD(model.parameters(), 0.1), 2, passes=2)
    assert_close(vectors(model), by_hand.vectors())


def test_growing_needs_no_new_graph():
    _, model = pair()
    train(model, optimizer := optim.Adam(model.parameters()), 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, optimizer, 6, first=3)
        assert lookups(model, *draw(1)) == (1, 0)


def test_a_large_table_lags_as_it_grows():
    plain = nn.Embedding(70_000, 4)
    model = fxembed.transform(copy.deepcopy(plain), dynamic={"": Dynamic()})
    by_hand = DynamicByHand(plain, model, room=100)
    optimizers = [OPTIMIZERS["AdamW"](each.parameters()) for each in (plain, model)]
    for number in range(12):
        ids = torch.cat([IDS[: number * 5 // 6 * 8], torch.tensor([7, number])])
        by_hand.see(ids)
        for each, optimizer in zip((plain, model), optimizers):
            step(each, optimizer, ids)
    assert tables(model)[""]["lags"]
    assert_close(model.weight.detach()[IDS], plain.weight.detach()[by_hand.places(IDS)])


def test_an_optimizer_from_before_the_transform_keeps_its_state_by_id():
    plain = nn.Embedding(300, 4)
    models = plain, copy.deepcopy(plain)
    optimizers = [OPTIMIZERS["Adagrad"](each.parameters()) for each in models]
    for number in range(4):
        if number == 2:
            fxembed.transform(models[1], dynamic={"": Dynamic()})
        for model, optimizer in zip(models, optimizers):
            step(model, optimizer, torch.arange(number, 300, 7))
    assert_close(models[1].weight.detach()[torch.arange(300)], plain.weight.detach())


def test_evaluation_changes_nothing():
    _, model = pair()
    train(model, optim.SGD(model.parameters(), 0.1), 1)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        model(*draw(5))
    fxembed.explain(model, *draw(6))
    fxembed.verify(model, *draw(7))
    model.eval()(*draw(8))
    assert_close(
        *({k: getattr(v, "local", v) for k, v in each.items()} for each in (before, model.state_dict()))
    )


def test_a_fresh_row_depends_on_the_seed_and_the_id_alone():
    def fresh(seed, rows, order):
        torch.manual_seed(seed)
        module = table(rows, 16)
        for ids in order:
            module(ids)
        return module(IDS[9:]).detach()

    first = fresh(1, 4, [IDS])
    assert torch.equal(first, fresh(1, 900, IDS.flip(0).split(50))) and not torch.equal(
        first, fresh(2, 4, [IDS])
    )
    assert len(first.unique(dim=0)) == len(first) and 0.9 < first.std() < 1.1


def test_fresh_rows_follow_the_tables_scale_or_init():
    small = nn.Embedding(50, 8)
    nn.init.normal_(small.weight, std=0.02)
    assert 0.009 < fxembed.transform(small, dynamic={"": Dynamic()})(IDS[9:]).std() < 0.011
    blank = nn.Embedding(50, 8, padding_idx=0, device="meta")
    fxembed.transform(blank, dynamic={"": Dynamic()}, init=lambda _, rows: rows.uniform_(3, 4))
    assert (
        3 <= blank(IDS[IDS != 0]).min() < blank(IDS[IDS != 0]).max() <= 4
        and not blank(torch.tensor([0])).any()
    )


def test_a_cap_goes_to_the_most_frequent_ids_and_follows_them():
    module, generator = table(rows=200), torch.Generator().manual_seed(0)
    optimizer = optim.Adagrad(module.parameters(), 0.1)
    for shift in (2**40, -(2**50)):
        frequent = torch.arange(1, 61) * shift
        for _ in range(40):
            noise = torch.randint(2**62, (60,), generator=generator)
            step(module, optimizer, torch.cat([noise, frequent]))
        assert have_rows(module, frequent).all()
    assert (
        figures(module)["capacity"] == 200 and figures(module)["ids"] == 199 and figures(module)["reassigned"]
    )


def test_a_row_that_changes_hands_starts_afresh():
    module = table(1, rows=3)
    optimizer = optim.Adam(module.parameters(), 0.1)
    step(module, optimizer, torch.tensor([0, 7]))
    step(module, optimizer, torch.full((9,), 8))
    fresh = table(1)(torch.tensor([8])).detach()
    assert torch.equal(module.weight.detach()[torch.tensor([8])], fresh)
    assert not optimizer.state[module.weight]["exp_avg"][torch.tensor([8])].any()


def test_the_first_ids_keep_their_rows_until_others_need_them():
    module = nn.Embedding(100, 4)
    before = module.weight.detach().clone()
    fxembed.transform(module, dynamic={"": Dynamic(rows=41)})
    assert have_rows(module, torch.arange(100)).tolist() == [True] * 40 + [False] * 60
    module(torch.cat([torch.arange(10), IDS[9:19]]))
    assert have_rows(module, IDS[9:19]).all() and figures(module)["ids"] == 40
    assert torch.equal(module.weight.detach()[torch.arange(10)], before[:10])


def test_the_counts_of_ids_without_a_row_are_bounded():
    module, regular = table(admit=4), torch.arange(100) + 2**40
    for number in range(3):
        assert not have_rows(module, regular).any()
        for part in torch.arange(number * 10**5, (number + 1) * 10**5).mul(3**30).chunk(10):
            module(part)
        module(regular.repeat(1 + (number == 0)))
    assert have_rows(module, regular).all() and figures(module)["waiting"] < 90_000


def test_bookkeeping_takes_at_most_32_bytes_a_row():
    for options in ({}, {"rows": 10**6}):
        module = table(width=1, **options)
        for ids in (torch.arange(800_000) << 32).chunk(8):
            module(ids)
            assert figures(module)["bookkeeping"] <= 32 * figures(module)["ids"]


def test_its_weight_goes_by_id():
    module, ids = table(), torch.tensor([-1, 2**50, 3])
    module.weight.data[ids] = torch.arange(12.0).view(3, 4)
    with torch.no_grad():
        assert torch.equal(module(ids), torch.arange(12.0).view(3, 4)) and torch.equal(
            module.weight[-1], module(ids[0])
        )
        module.weight.mul_(2)
        assert module.weight[ids].sum() == 132
    (module.weight[ids + 1].sum() + F.embedding(ids + 2, module.weight).sum()).backward()
    assert have_rows(module, ids + 1).all() and have_rows(module, ids + 2).all()
    for use in (
        lambda w: torch.ones(2, 4) @ w.T,
        lambda w: w[1:].sum(),
        lambda w: w.detach().numpy(),
        lambda w: w.mean(),
        nn.init.normal_,
        copy.deepcopy,
        lambda w: w * torch.ones(4, 4),
    ):
        with pytest.raises(ShardedReadError, match="'Embedding' is dynamic"):
            use(module.weight)


@pytest.mark.parametrize(
    "penalty", [lambda w: w.square().sum(), lambda w: w.norm(), lambda w: (w * 3).abs().sum()]
)
def test_a_regulariser_and_clipping_cover_the_rows_in_use(penalty):
    by_hand, model = pair()
    for each, run in ((by_hand.model, lambda b: by_hand(b)[0]), (model, lambda b: model(*b))):
        optimizer = OPTIMIZERS["Adam"](each.parameters())
        for seed in range(4):
            optimizer.zero_grad()
            (loss(run(draw(seed))) + 0.1 * penalty(each.user.weight)).backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
    assert_close(vectors(model), by_hand.vectors())


def test_a_table_may_grow_between_a_regulariser_and_its_backward():
    module = table()
    expected = 2 * module.weight.detach()[torch.arange(4)]
    (module.weight.square().sum() + 0 * module(IDS).sum()).backward()
    assert_close(module.weight.grad[torch.arange(4)], expected)


def test_topk_ranks_the_ids_that_have_rows():
    module, queries = table(), torch.randn(3, 4)
    module(IDS)
    ids = torch.cat([IDS, torch.arange(4)]).unique()
    scores = queries @ module.weight.detach()[ids].T
    best = ids[scores.argmax(1, keepdim=True)]
    for each in (module, fxembed.restore(table_like(module))):
        found = fxembed.topk(each, queries, 5, exclude=best)
        assert_close(found, (scores.topk(6).values[:, 1:], ids[scores.topk(6).indices[:, 1:]]))
        assert (fxembed.topk(each, queries, 200)[1][:, len(ids) :] == -1).all()


def table_like(module):
    (other := table()).load_state_dict(module.state_dict())
    return other


@pytest.mark.parametrize("options", [{"admit": 2}, {"rows": 30}])
@pytest.mark.parametrize("name", ["Adam", "RowWiseAdagrad"])
def test_torch_save_resumes_in_either_order(name, options):
    models = [fxembed.transform(RawRanker(), dynamic=all_dynamic(**options)) for _ in range(2)]
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in models]
    train(models[0], optimizers[0], 5)
    torch.save([models[0].state_dict(), optimizers[0].state_dict()], file := io.BytesIO())
    pairs = list(zip((models[1], optimizers[1]), torch.load(io.BytesIO(file.getvalue()))))
    for each, state in pairs if name == "Adam" else reversed(pairs):
        each.load_state_dict(state)
    for model, optimizer in zip(models, optimizers):
        train(model, optimizer, 5, first=5)
    assert_close(vectors(models[1]), vectors(models[0]))


def test_a_plain_state_dict_starts_it_again():
    module, plain = table(), nn.Embedding(9, 4)
    module(IDS)
    module.load_state_dict(plain.state_dict())
    assert torch.equal(module.weight.detach()[torch.arange(9)], plain.weight) and figures(module)["ids"] == 9


def test_what_does_not_fit_is_refused_with_nothing_changed(tmp_path):
    source, capped = table(), table(rows=10)
    source(IDS)
    fxembed.save(tmp_path, source)
    before = capped.weight.detach()[IDS]
    for load in (lambda: fxembed.load(tmp_path, capped), lambda: capped.load_state_dict(source.state_dict())):
        with pytest.raises(ValueError, match="'Embedding' cannot be loaded: its ids do not fit in rows=10"):
            load()
    assert torch.equal(capped.weight.detach()[IDS], before)
    with pytest.raises(ValueError, match=r"dynamic\.counts"):
        fxembed.load(tmp_path, nn.Embedding(4, 4))
    (state := source.state_dict())["dynamic.progress"][0] += 1
    with pytest.raises(ValueError, match="later fxembed"):
        table().load_state_dict(state)


def test_bad_options_are_named():
    for options in ({"rows": 0.5}, {"rows": 2}, {"rows": True}, {"admit": 0}, {"admit": 1.5}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}="):
            Dynamic(**options)
    tied = Model(None, item=nn.Embedding(9, 4), out=nn.Linear(4, 9), best=nn.EmbeddingBag(9, 4, mode="max"))
    tied.out.weight = tied.item.weight
    for options, message in [
        ({"dynamic": {"itme": Dynamic()}}, "'itme', which is no table"),
        ({"dynamic": {"item": Dynamic()}}, "a linear layer is tied"),
        ({"dynamic": {"best": Dynamic()}}, "mode='max'"),
        ({"dynamic": {"item": Dynamic()}, "prune": {"item": fxembed.Prune(3)}}, "both pruned and dynamic"),
        ({"dynamic": ["item"]}, "maps paths to `fxembed.Dynamic`"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fxembed.transform(tied, **options)


def test_a_checkpoints_repeat_reads_the_fallback_again():
    def tower(ids):
        return module(ids).tanh() * scale

    module, scale, ids = table(admit=2), torch.ones(4, requires_grad=True), torch.tensor([100])
    optimizer = optim.SGD(module.parameters(), 0.0)
    for has_row in (False, True):
        outputs = [checkpoint(tower, ids, use_reentrant=False) for _ in range(2)]
        [grad] = torch.autograd.grad(total := sum(outputs).sum(), scale, retain_graph=True)
        assert_close(grad, sum(outputs)[0].detach())
        total.backward()
        optimizer.step()
        assert bool(grad.any()) == has_row


@pytest.mark.parametrize("loads_optimizer", [False, True])
def test_a_load_leaves_no_id_with_anothers_optimizer_state(loads_optimizer):
    runs = [(module := table(), optim.Adam(module.parameters(), 0.1)) for _ in range(2)]
    for run, id_ in zip(runs, (111, 222)):
        step(*run, torch.tensor([id_]))
    (saved, its_optimizer), (module, optimizer) = runs
    if loads_optimizer:
        optimizer.load_state_dict(copy.deepcopy(its_optimizer.state_dict()))
    module.load_state_dict(saved.state_dict())
    for run in runs[not loads_optimizer :]:
        step(*run, torch.tensor([0]))
    assert_close(module.weight.data[111], saved.weight.data[111])


def test_a_single_id_indexes_the_weight():
    weight = table().weight
    with torch.no_grad():
        for id_ in (50, -1, 3, torch.tensor(-9)):
            weight[id_] = float(id_)
            assert_close((weight[id_] + 0, weight[[int(id_)]][0]), (torch.full((4,), float(id_)),) * 2)


def test_a_padding_row_does_not_set_the_scale_of_fresh_rows():
    module = fxembed.transform(nn.Embedding(1, 4, padding_idx=0), dynamic={"": Dynamic()})
    assert 0.8 < module(torch.arange(1, 500)).std() < 1.2


def test_refusals_of_mixed_modes_and_of_a_plain_checkpoint(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Embedding(4, 2))
    model[1].weight = model[0].weight
    fxembed.save(tmp_path / "plain", model)
    fxembed.transform(model, dynamic={"0": Dynamic()})[1].eval()
    with pytest.raises(RuntimeError, match="must all be in training mode"):
        model[0](torch.tensor([9]))
    with pytest.raises(ValueError, match="saved as a plain table"):
        fxembed.load(tmp_path / "plain", model)


@pytest.mark.parametrize("store", [{"dynamic": {"a": Dynamic()}}, {"prune": {"a": fxembed.Prune(9)}}])
def test_a_mask_may_leave_out_an_id_that_is_not_the_padding(store):
    def forward(self, ids):
        return self.a(ids).masked_fill((ids == 0).unsqueeze(-1), 0).sum(1)

    plain, ids = Model(forward, a=nn.Embedding(20, 4)), torch.tensor([[0, 1, 2], [3, 0, 0]])
    model = fxembed.transform(copy.deepcopy(plain), **store)
    assert_close(model(ids), plain(ids))
