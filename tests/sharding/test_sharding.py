"""Sharded training equals one process on the joined batch."""

import copy
import functools
import gc
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed.optim import LazyAdam, PartialRowWiseAdam, RowWiseAdagrad
from fxembed.sharding import collectives
from fxembed.sharding.local_lookup import LocalLookups
from fxembed.tables.weight import TableWeight

from ..helpers import Model, assert_close, loss_of, operators, tables
from ..ranks import on_ranks
from ..sharded import (
    TABLES,
    Ranker,
    assert_trains_alike,
    backward,
    draw,
    loss,
    mixed,
    pair,
    train,
    uncaptured,
    whole,
)

FUSED = [
    lambda p: optim.SGD(p, 0.1),
    lambda p: optim.Adagrad(p, 0.1, eps=1e-3, lr_decay=0.1),
    lambda p: optim.Adagrad(p, 0.1, eps=1e-3, fused=True),
    lambda p: LazyAdam(p, 0.01, eps=1e-3, weight_decay=0.1),
    lambda p: optim.AdamW(p, 0.01, eps=1e-3),
    lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    lambda p: optim.Adam(p, 0.01, eps=1e-3, amsgrad=True),
    lambda p: optim.AdamW(p, 0.01, eps=1e-3, amsgrad=True, foreach=True),
    lambda p: optim.AdamW(p, 0.01, eps=1e-3, amsgrad=True, fused=True),
    lambda p: optim.RMSprop(p, 0.01, eps=1e-3),
]
ROW_WISE = [
    lambda p: RowWiseAdagrad(p, 0.1, eps=1e-3, weight_decay=0.1),
    lambda p: PartialRowWiseAdam(p, 0.01, eps=1e-3),
]
UNFUSED = [
    lambda p: optim.NAdam(p, 0.01, eps=1e-3, foreach=True),
    lambda p: optim.Adamax(p, 0.01, eps=1e-3),
    lambda p: optim.Rprop(p, 0.001),
]


def accumulating(model, optimizer):
    for step in range(0, 6, 3):
        optimizer.zero_grad(set_to_none=step == 0)
        with getattr(model, "no_sync", nullcontext)():
            backward(model, step)
            backward(model, step + 1)
        backward(model, step + 2)
        optimizer.step()


def clipping(model, optimizer):
    norms = []
    for step, (order, foreach) in enumerate([(2, None), (float("inf"), None), (1, True)]):
        optimizer.zero_grad()
        backward(model, step)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, order, foreach=foreach))
        optimizer.step()
    return norms


def clipping_values(model, optimizer):
    optimizer.zero_grad()
    backward(model, 0)
    nn.utils.clip_grad_value_(model.parameters(), 0.005)
    optimizer.step()


def scaling(model, optimizer):
    """In the second step, one rank's part of one table overflows."""
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=64.0), []
    for step in range(3):
        optimizer.zero_grad()
        backward(model, step, scale=scaler.scale)
        gradient = getattr(model, "module", model).user.weight.grad
        if step == 1 and not isinstance(gradient, TableWeight):
            gradient.mul_(torch.inf)
        elif step == 1 and dist.get_rank() == gradient.store.placement.ranks[-1]:
            gradient.local.mul_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [64, 32, 32]


def every_optimizer_and_loop(rank, sharding):
    plain, model = pair(sharding)
    assert_close(whole(model), whole(plain))  # though each rank had a seed of its own
    sharded = [name for name in TABLES if isinstance(model.module.get_submodule(name).weight, TableWeight)]
    for make in FUSED + ROW_WISE + UNFUSED:
        assert_trains_alike(plain, model, make)
        report = tables(model.module)
        if make not in ROW_WISE:
            assert {report[name]["update_fused"] for name in sharded} == {make in FUSED}
    for loop in (accumulating, clipping, clipping_values, scaling):
        for make in (FUSED[1], FUSED[2], ROW_WISE[0], UNFUSED[1]):
            if not (loop is clipping_values and make is FUSED[2]):
                assert_trains_alike(plain, model, make, loop)
            if make is FUSED[1]:
                assert all(tables(model.module)[name]["update_fused"] for name in sharded)
    loss(model(*(batch := draw(rank)))).backward()
    FUSED[0](model.parameters()).step()
    assert all(map(torch.equal, batch, draw(rank)))
    kinds = sharding if isinstance(sharding, dict) else dict.fromkeys(TABLES, sharding)
    assert {name: (table["sharding"], table["fused"]) for name, table in report.items()} == {
        name: (kind, True) for name, kind in kinds.items()
    }


@pytest.mark.parametrize(
    ("count", "sharding"),
    [(2, mixed(2)), (2, "table_wise"), (2, "row_wise"), (3, mixed(1)), (2, "column_wise"), (4, mixed(0))],
    ids=str,
)
@pytest.mark.sampled(every=3)
def test_training_equals_one_process(count, sharding):
    on_ranks(count, every_optimizer_and_loop, sharding)


def with_kernel(rank, kernel):
    plain, model = pair(mixed(), kernel=kernel)
    assert_trains_alike(plain, model, steps=1)
    assert {table["kernel"] for table in tables(model.module).values()} == {kernel}


def test_every_kernel(engine):
    kernel, device = engine
    if device.type != "cpu":
        pytest.skip("tests/integration/test_gpu.py runs the exchange on a GPU")
    on_ranks(2, with_kernel, kernel)


def sparse_tables(rank):
    plain, model = pair(mixed(3) | {"user": "row_wise", "wide": "table_wise"}, lambda: Ranker(sparse=True))
    assert_trains_alike(plain, model, lambda p: optim.SparseAdam(p[:5], 0.01, eps=1e-3))
    with mock.patch.object(collectives, "_BY_PAIRS", ()):  # as on a GPU
        assert_trains_alike(plain, model)
    assert_trains_alike(plain, model, reading_gradients)


def reading_gradients(parameters):
    def read(*_):
        for weight in parameters[:5]:
            weight.grad.clone()

    optimizer = optim.SparseAdam(parameters[:5], 0.01, eps=1e-3)
    optimizer.register_step_pre_hook(read)
    return optimizer


def test_sparse_tables():
    on_ranks(2, sparse_tables)


def attend(self, dense, ids, tags, offsets, weights):
    """Learned weights, pooling by hand, a repeat, a frozen table, an unused result, and 16 bits."""
    learned = self.tags(tags, offsets, weights * self.scale)
    masked = (self.item(ids) * (ids > 9).unsqueeze(-1)).sum(1)
    self.unused(ids)
    with torch.no_grad():
        fixed = self.item(ids[:, 0])
    again = self.frozen(ids[:, 0]) * self.frozen(ids[:, 0])
    return (learned + masked * fixed + again + self.short(ids[:, 1]).float()).sum(1) / 4


def attending():
    return Model(
        attend,
        tags=nn.EmbeddingBag(21, 4, mode="sum"),
        item=nn.Embedding(30, 4, padding_idx=20),
        unused=nn.Embedding(30, 4),
        frozen=nn.Embedding(30, 4).requires_grad_(False),
        short=nn.Embedding(30, 4, dtype=torch.bfloat16).requires_grad_(False),
        scale=nn.Parameter(torch.ones(())),
    )


def by_name(self, features):
    """One feature in two tables, two in one table, tied weights, and a result that has an order."""
    features = fxembed.td_to_kjt(features, ["a", "b", "none"])
    pairs = ("wide", "a"), ("mean", "b"), ("tied", "b"), ("short", "a"), ("mean", "a"), ("wide", "none")
    return {
        f"{table}@{key}": getattr(self, table)(features[key].values(), features[key].offsets())
        for table, key in pairs
    }


def features_by_name(rank, kind):
    def build():
        bag = functools.partial(nn.EmbeddingBag, 21, mode="sum", include_last_offset=True)
        short = bag(10, dtype=torch.bfloat16).requires_grad_(False)
        short.weight.mul_(8).round_()  # so that its sums are exact
        model = Model(by_name, wide=bag(17), mean=bag(3, mode="mean"), tied=bag(17, mode="mean"), short=short)
        model.tied.weight = model.wide.weight
        return model

    def shuffled(seed):
        generator, offsets = torch.Generator().manual_seed(seed), torch.tensor([0, 0, 3, 4])
        entries = {key: (torch.randint(21, (4,), generator=generator), offsets) for key in "ab"}
        entries["none"] = (torch.zeros(0, dtype=torch.int64), offsets * 0)
        keys = random.Random(seed).sample(list(entries), 3)
        return {key: torch.nested.nested_tensor_from_jagged(*entries[key]) for key in keys}

    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(rank)
    other = {"row_wise": "replicated", "column_wise": "table_wise"}[kind]
    model = build()
    fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": kind, "mean": other, "short": other}))
    assert_close(whole(model), whole(plain))  # before DDP can have made them so
    wrapped = DistributedDataParallel(model)
    optimizers = [ROW_WISE[0](each.parameters()) for each in (plain, model)]
    for step in range(3):
        expected, actual = (
            [plain(shuffled(2 * step + r)) for r in range(2)],
            wrapped(shuffled(2 * step + rank)),
        )
        assert list(actual) == list(expected[rank])
        assert_close(actual, expected[rank])
        (sum(map(loss_of, expected)) / 2).backward()
        loss_of(actual).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole(model), whole(plain))


def unusual_lookups(rank, kind):
    features_by_name(rank, kind)
    plain, model = pair(kind, attending)
    assert_trains_alike(plain, model, lambda p: optim.AdamW(p, 0.01, eps=1e-3))
    assert model.module.unused.weight.grad is None and model.module.frozen.weight.grad is None
    for each in (plain, model.module):
        each.tags.weight.requires_grad_(False)
        each.frozen.weight.requires_grad_(True)
    assert_trains_alike(plain, model, lambda p: LazyAdam(p, 0.01, eps=1e-3))


@pytest.mark.parametrize("kind", ["row_wise", "column_wise"])
@pytest.mark.sampled(every=2)
def test_unusual_lookups(kind):
    on_ranks(2, unusual_lookups, kind)


def towers(self, dense, ids, tags, offsets, weights):
    """Groups that overlap, and a table that is joined but never used, across a graph break."""
    rows = [
        self.a(ids[:, 0]),
        self.b(ids[:, 1]),
        self.bag(ids[:, 2:3]),
        self.c(ids[:, 3]),
        self.unused(ids[:, 4]),
    ]
    a, b, bag, c, _ = torch.cat(rows, 1).split(4, 1)
    first, second = torch.cat([bag, a, c], 1), torch.cat([b, bag], 1)
    torch._dynamo.graph_break()
    return self.top(first[:, 4:] * second + first[:, :8]).squeeze(1) + self.a(ids[:, 1]).sum(1) / 9


def regrouped(rank):
    def build():
        parts = {name: nn.Embedding(30, 4) for name in ("a", "b", "c", "unused")}
        return Model(towers, **parts, bag=nn.EmbeddingBag(30, 4), top=nn.Linear(8, 1))

    plain, model = pair({"*": "row_wise", "b": "replicated", "bag": "column_wise"}, build)
    assert_trains_alike(plain, model, lambda p: optim.AdamW(p, 0.01, eps=1e-3))
    assert [entry["done_by"] for entry in fxembed.explain(model.module).to_dict()["regroups"]] == ["lookup"]
    for batch in fxembed.pipeline(model, [draw(seed + rank) for seed in range(4)]):
        assert_close(model.module(*batch), plain(*batch))
    assert all(tables(model.module)[name]["overlapped"] for name in ("bag", "c"))


def test_regrouped_outputs_and_a_graph_break():
    on_ranks(2, regrouped)


def outside_the_usual_graph(rank):
    def forward(self, dense, ids, tags, offsets, weights):
        again = checkpoint(lambda ids: self.item(ids).tanh(), ids[:, 0], use_reentrant=False)
        return self.top(again + self.hooked(ids[:, 1])).squeeze(1)

    def build():
        model = Model(forward, item=nn.Embedding(30, 4), hooked=nn.Embedding(30, 4), top=nn.Linear(4, 1))
        model.hooked.register_forward_hook(lambda module, args, output: output * 2)
        return model

    plain, model = pair("row_wise", build)
    assert_trains_alike(plain, model)
    ids = torch.tensor([[1 + rank, 29]])
    with torch.inference_mode():
        assert_close(model.module.item(ids), plain.item(ids))
        assert_close(whole(model), whole(plain))
    with torch.autocast("cpu"):
        assert_close(model.module.half().item(ids), plain.half().item(ids))
    model.float(), plain.float()
    kept = model.module.item(ids).sum()
    kept.backward()
    model.module.item(ids)  # after which `kept` holds no ids
    assert not any(type(thing) is LocalLookups for thing in gc.get_objects())
    assert_close(torch.compile(model.module.item, backend="aot_eager")(ids), plain.item(ids))
    jagged = torch.nested.nested_tensor_from_jagged(torch.tensor([3, 4, 20]), torch.tensor([0, 1, 3]))
    assert_close(model.module.item(jagged).values(), plain.item(jagged).values())

    def twice(model, optimizer):
        """Two forward passes in one backward, then two backward passes of one forward."""
        optimizer.zero_grad()
        ranks = [rank] if isinstance(model, DistributedDataParallel) else [0, 1]
        inner = getattr(model, "module", model)
        total = sum(loss(inner(*draw(r))) + loss(inner(*draw(r + 5))) for r in ranks) / len(ranks)
        total.backward(retain_graph=True)
        total.backward()
        optimizer.step()

    assert_trains_alike(plain, model, lambda p: optim.SGD(p[:2], 0.1), twice)


def test_lookups_outside_the_usual_graph():
    on_ranks(2, outside_the_usual_graph)


def only_tables(rank):
    """DDP would refuse a model that leaves it nothing; and a trainer may wrap the model in its own."""
    factorise = functools.partial(
        Model, lambda self, _, ids, *rest: (self.user(ids[:, 0]) * self.item(ids[:, 1])).sum(1)
    )
    plain, model = pair("row_wise", lambda: factorise(user=nn.Embedding(30, 4), item=nn.Embedding(30, 4)))
    assert_trains_alike(plain, model)
    plain, model = (Model(lambda self, *args: self.inner(*args), inner=m) for m in (plain, model.module))
    assert_trains_alike(plain, DistributedDataParallel(model))
    with pytest.raises(ValueError, match="before the line that wraps the model"):
        wrapped = DistributedDataParallel(late := Ranker())
        fxembed.transform(wrapped.module, plan=fxembed.plan(late, sharding={"user": "row_wise"}))


def test_ddp_leaves_sharded_tables_alone():
    on_ranks(2, only_tables)


def traffic(rank):
    def collectives(count):
        def forward(self, ids):
            return torch.cat([table(ids) for table in self.tables], 1).sum()

        def step():
            optimizer.zero_grad()
            model(torch.tensor([1, 2, 29])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

        kinds = {f"tables.{at}": list(mixed().values())[at % 3] for at in range(count)}
        parts = nn.ModuleList(nn.Embedding(30, 4) for _ in range(count))
        model = pair(kinds, lambda: Model(forward, tables=parts))[1].module
        optimizer = RowWiseAdagrad(model.parameters())
        for _ in range(3):  # the first steps also wait for the other ranks
            step()
        return {name: n for name, n in operators(step).items() if name.startswith(("c10d::", "fxembed::"))}

    few = collectives(3)
    assert few == collectives(12)
    assert few["fxembed::lookup"] == 1 and few["fxembed::exchange_ids"] and few["fxembed::exchange_rows"]

    sent = {}
    for dtype in (None, torch.bfloat16):
        plain, model = pair("row_wise", lambda: nn.Embedding(30, 16), dtype)
        ids, ranks = torch.tensor([0, 29]).repeat(500), model.module.weight.store.group
        before = ranks.bytes_sent
        (output := model(ids)).sum().backward()
        sent[dtype] = ranks.bytes_sent - before
        assert torch.equal(output, plain(ids).to(dtype).float())
        assert model.module.weight.grad.norm() == pytest.approx(500 * 32**0.5)
    assert sent == {None: 4 + 2 * 16 * 4, torch.bfloat16: 4 + 2 * 16 * 2}  # one id, its row, its gradient


def test_collectives_do_not_grow_and_distinct_ids_travel_once():
    on_ranks(2, traffic)


def direct_reads(rank):
    plain, model = pair(mixed())
    weight = model.module.user.weight
    assert_close(weight + model.module.wide.weight, plain.user.weight + plain.wide.weight)
    weight.register_hook(lambda gradient: gradient)
    with pytest.raises(RuntimeError, match="gradient hooks"):
        model.module(*draw(0)).sum().backward()

    def scores(self, dense, ids, *rest):
        rows = self.user(ids[:, 0].to(self.user.weight.device)) + self.user.weight.new_ones(4)
        return (rows.type_as(self.user.weight) @ self.item.weight.T).mean(1)

    def build():
        return Model(scores, user=nn.Embedding(30, 4), item=nn.Embedding(30, 4))

    with pytest.warns(UserWarning, match="it reads a sharded, pruned, dynamic or offloaded weight"):
        assert_trains_alike(*pair("row_wise", build))
    plain, model = pair({"user": "row_wise", "item": "replicated"}, build, strict=True)
    assert_trains_alike(plain, model)


def test_a_weight_that_forward_reads_directly():
    on_ranks(2, direct_reads)


def moves(rank):
    """An optimizer made first, a change of dtype, a second `transform`, and `restore`."""
    plain, model = Ranker(), Ranker()
    model.load_state_dict(plain.state_dict())
    parameters, optimizers = list(model.parameters()), [FUSED[1](m.parameters()) for m in (plain, model)]
    fxembed.transform(model, plan=fxembed.plan(model, sharding=mixed()))
    wrapped = DistributedDataParallel(model)
    for each, optimizer in zip((plain, wrapped), optimizers):
        train(each.to("cpu"), optimizer)
    assert_close(whole(model), whole(plain))
    assert optimizers[1].state[model.user.weight]["sum"].local.shape == (15, 5)
    assert model.bfloat16().user.weight.local.dtype == torch.bfloat16
    plain.bfloat16().float()
    assert isinstance(fxembed.transform(model.float(), kernel="reference").user.weight, TableWeight)
    torch.testing.assert_close(model(*draw(0)), plain(*draw(0)), atol=1e-2, rtol=0)
    expected = whole(model)
    model.user.to("meta").to_empty(device="cpu")
    model.load_state_dict(expected)
    with pytest.raises(ValueError, match="plan is for 3 ranks"):
        fxembed.transform(model, plan=fxembed.plan(plain, 3))
    assert isinstance(model.user.weight, TableWeight)
    fxembed.transform(model, plan=fxembed.plan(plain, sharding=mixed() | {"user": "column_wise"}))
    with pytest.raises(RuntimeError, match="wrap it again"):
        wrapped(*draw(0))
    assert_close(copy.deepcopy(fxembed.restore(model)).state_dict(), expected)
    assert all(a is b and type(a) is nn.Parameter for a, b in zip(parameters, model.parameters()))


def test_parameters_keep_their_identity():
    on_ranks(2, moves)


def on_meta(sharding=None, **options):
    with torch.device("meta"):
        model = Ranker()
        model.large = nn.Embedding(70_001, 8, padding_idx=40_000)
        model.norm = nn.BatchNorm1d(3)
    optimizer = optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    plan = fxembed.plan(model, None if sharding else 1, sharding=sharding and {"*": sharding})
    return fxembed.transform(model, plan=plan, **options), optimizer


def materialises(rank):
    plain, _ = on_meta()
    assert plain.large.weight.std().item() == pytest.approx(1, abs=0.01)
    assert len(plain.large.weight[:, 0].unique()) > 69_000 and not plain.large.weight[40_000].any()
    assert plain.norm.running_var.tolist() == [1, 1, 1]
    for kind in ("column_wise", "table_wise", "replicated", "row_wise"):
        torch.manual_seed(rank)
        model, optimizer = on_meta(kind)
        torch.testing.assert_close(whole(model), whole(plain), rtol=0, atol=0)
    assert len(model.large.weight.local) < 24_000
    train(model, optimizer, steps=1)
    assert optimizer.state[model.large.weight]["sum"].local.eq(0.5).all()
    model, _ = on_meta("row_wise", init=lambda name, rows: rows.fill_(len(name)))
    assert whole(model)["user.weight"].eq(4).all() and whole(model)["clicks.weight"].eq(6).all()


def test_a_model_on_meta_gets_the_same_values_under_any_plan():
    on_ranks(3, materialises)


def test_what_nothing_initialises_is_refused():
    with torch.device("meta"):
        model = Model(None, table=nn.Embedding(5, 2), top=nn.Linear(2, 1), scale=nn.Parameter(torch.ones(2)))
    with pytest.raises(ValueError, match="'scale' is on the meta device"):
        fxembed.transform(model)
    assert all(p.is_meta for p in model.parameters())
    assert fxembed.transform(model, init=lambda name, tensor: tensor.fill_(3)).scale.tolist() == [3, 3]


@pytest.mark.parametrize(
    "fill",
    [
        nn.init.zeros_,
        nn.init.trunc_normal_,
        lambda weight: weight.data.normal_(0, 0.01),
        lambda weight: setattr(weight, "data", weight.data * 0.01),
    ],
)
def test_a_parents_reset_parameters_runs_but_cannot_fill_tables(fill):
    class Parent(nn.Sequential):
        def reset_parameters(self):
            nn.init.constant_(self[1].bias, -3)
            fill(self[0].weight)

    with torch.device("meta"):
        model = Parent(nn.Embedding(5, 2), nn.Linear(2, 1))
    with pytest.warns(UserWarning, match="sets table '0'"):
        assert fxembed.transform(model)[1].bias.item() == -3


def test_a_tables_own_reset_parameters_sets_all_but_its_weight():
    class Zeros(nn.Embedding):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)
            for buffer in self.buffers():
                buffer.fill_(True)

    with torch.device("meta"):
        model = nn.Sequential(Zeros(5, 2), Zeros(5, 2))
        model[1].register_buffer("keep", torch.empty(2, dtype=torch.bool))
    with pytest.warns(UserWarning, match="sets table '0'"):
        assert fxembed.transform(model)[1].keep.tolist() == [True, True]


@uncaptured
def keeps_its_optimizer(rank):
    for make in (lambda p: optim.Adam(p, 0.1, eps=1e-3), lambda p: RowWiseAdagrad(p, 0.1, eps=1e-3)):
        torch.manual_seed(0)
        plain, model = Ranker(), Ranker()
        model.load_state_dict(plain.state_dict())
        optimizers = [make(each.parameters()) for each in (plain, model)]
        for step, sharding in enumerate([mixed(), mixed(1), None]):
            if sharding:
                fxembed.transform(model, plan=fxembed.plan(plain, sharding=sharding))
            else:
                fxembed.restore(model)
            for each, optimizer in zip((plain, model), optimizers):
                optimizer.zero_grad()
                loss(each(*draw(step))).backward()
                optimizer.step()
        assert_close(whole(model), whole(plain))

    fxembed.transform(model, plan=fxembed.plan(plain, sharding=mixed()))
    alike = [optim.Adam(model.parameters()) for _ in range(2)]
    loss(model(*draw(0))).backward()
    for optimizer in alike:
        optimizer.step()
    fxembed.restore(model)
    with pytest.raises(RuntimeError, match="Make a new optimizer"):
        alike[0].step()


def test_an_optimizer_trains_on_under_another_plan_and_after_restore():
    on_ranks(2, keeps_its_optimizer)


def test_a_plan_needs_its_ranks():
    with pytest.raises(ValueError, match="no process group"):
        fxembed.transform(model := Ranker(), plan=fxembed.plan(model, 2))
