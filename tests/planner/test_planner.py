"""The planner: its choices, its arithmetic, what it sees in an example batch, and plan files."""

import contextlib
import copy
import inspect
import json
import pickle
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fxembed
from fxembed import Plan, plan
from fxembed.optim.rules import RULES
from fxembed.planner.planning import ShortOfMemoryError
from fxembed.tables.placement import KINDS, Placement

from ..passes.test_scoring import FUSED, LEFT
from ..scoring import Scorer, draw

PLENTY = 1e15


def meta(rows, columns, kind=nn.EmbeddingBag, **options):
    return kind(rows, columns, _weight=torch.empty(rows, columns, device="meta"), **options)


class Model(nn.Module):
    def __init__(self, run=None, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def model_of(*shapes, kind=nn.EmbeddingBag):
    return Model(**{f"t{i}": meta(*shape, kind) for i, shape in enumerate(shapes)})


def pruned_to(rows):
    return SimpleNamespace(rows_for=lambda id_count: min(rows, id_count))


def kinds(result):
    return {path: placement.kind for path, placement in result.placements.items()}


def per_rank(result, key):
    return [rank[key] for rank in result.to_dict()["ranks"]]


def weights_per_rank(result):
    blocks = [[p.block(rank) for p in result.placements.values()] for rank in range(result.world_size)]
    return [sum(len(rows) * len(columns) for rows, columns in held) for held in blocks]


# Choices


@pytest.mark.parametrize("optimizer", ["Adam", "SGD", torch.optim.Adagrad, fxembed.optim.RowWiseAdagrad])
@pytest.mark.parametrize("kind", [nn.EmbeddingBag, nn.Embedding])
def test_large_tables_are_dealt_out_and_small_ones_replicated(optimizer, kind):
    model = model_of(*[(100_000, 64)] * 26, (300, 64), (900, 64), kind=kind)
    result = plan(model, 2, optimizer=optimizer, memory=PLENTY)
    assert list(kinds(result).values()) == ["table_wise"] * 26 + ["replicated"] * 2
    assert len(set(weights_per_rank(result))) == 1
    large, *_, small = result.to_dict()["tables"].values()
    assert large["ms"] < large["replicated_ms"] and small["ms"] == small["replicated_ms"]


def test_a_saving_under_the_latency_is_not_taken_unless_that_is_paid_anyway():
    assert kinds(plan(model_of((1500, 64)), 2)) == {"t0": "replicated"}
    assert plan(model_of((1500, 64), (10**5, 64)), 2).placements["t0"].kind != "replicated"


def test_one_rank_replicates_all_but_overrides():
    model = model_of((10**5, 64), (10**5, 64))
    assert kinds(plan(model)) == {"t0": "replicated", "t1": "replicated"}
    assert plan(model, sharding={"t1": "column_wise"}).placements["t1"] == Placement(
        "column_wise", (10**5, 64), (0,), (0, 64)
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_few_large_tables_leave_each_rank_its_quarter(seed):
    rng = random.Random(seed)
    widths = [rng.choice([1, 10, 64, 128]) for _ in range(rng.randint(1, 6))]
    shapes = [(int(rng.uniform(100e6, 400e6) / 4 / width), width) for width in widths]
    model = model_of(*shapes, kind=rng.choice([nn.Embedding, nn.EmbeddingBag]))
    result = plan(model, 4, memory=PLENTY, optimizer=rng.choice(["Adam", "SGD", "Adagrad"]))
    assert max(weights_per_rank(result)) <= 1.1 * sum(rows * width for rows, width in shapes) / 4


def assert_no_uniform_plan_is_much_faster(model, world_size, **options):
    times = {}
    for kind in KINDS:
        with contextlib.suppress(ShortOfMemoryError):
            uniform = plan(model, world_size, sharding={"*": kind}, **options)
            if not uniform.offloaded:  # which is the last resort, whatever it costs
                times[kind] = max(per_rank(uniform, "ms"))
    if times:  # and so the planner must find a plan too
        assert max(per_rank(plan(model, world_size, **options), "ms")) <= 1.1 * min(times.values()), times
    return bool(times)


@pytest.mark.parametrize("seed", range(60))
def test_no_uniform_plan_that_fits_is_a_tenth_faster(seed):
    rng = random.Random(seed)
    widths = rng.choice([[128], [16], [1, 8, 64, 256]])
    shapes = [
        (int(10 ** rng.uniform(0.5, 7.7)), rng.choice(widths)) for _ in range(rng.choice([1, 3, 8, 20]))
    ]
    model, world_size = (
        model_of(*shapes, kind=rng.choice([nn.Embedding, nn.EmbeddingBag])),
        rng.choice([2, 3, 8, 64]),
    )
    options = {
        "optimizer": rng.choice(["Adam", "SGD", "RowWiseAdagrad", "NAdam"]),
        "device": rng.choice(["cpu", "cuda"]),
        "batch_size": rng.choice([64, 1024, 65536]),
        "prune": {"t0": pruned_to(10**4)} if rng.random() < 0.2 else None,
    }
    even = max(
        per_rank(plan(model, world_size, sharding={"*": "row_wise"}, memory=PLENTY, **options), "memory")
    )
    for memory in (PLENTY, even * rng.choice([1, 1.2, 3])):
        assert assert_no_uniform_plan_is_much_faster(model, world_size, memory=memory, **options)


def test_balance_does_not_undo_a_split_for_load():
    rows = [39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10, 2208]
    rows += [11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36]  # Criteo's
    options = {"optimizer": "RowWiseAdagrad", "batch_size": 65536, "memory": 1e12}
    criteo = model_of(*[(count, 128) for count in rows], kind=nn.Embedding)
    assert assert_no_uniform_plan_is_much_faster(criteo, 64, device="cpu", **options)
    assert assert_no_uniform_plan_is_much_faster(model_of((24 * 10**6, 16)), 64, device="cuda", **options)


def test_a_fast_link_replicates_what_a_slow_one_shards():
    model = Model(lambda m, ids: m.t(ids), t=meta(2 * 10**5, 16))
    options = {"example": (torch.zeros(64, 1).long(),), "device": "cuda", "memory": PLENTY}
    options["inter_host_bandwidth"] = 1e9
    assert kinds(plan(model, 8, ranks_per_host=8, intra_host_bandwidth=1e12, **options)) == {
        "t": "replicated"
    }
    assert kinds(plan(model, 8, ranks_per_host=4, intra_host_bandwidth=1e12, **options)) != {
        "t": "replicated"
    }


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_holds_each_value_once_within_its_memory(seed):
    rng = random.Random(seed)
    shapes = [(int(10 ** rng.uniform(0, 7)), rng.choice([1, 3, 16, 100])) for _ in range(rng.randint(1, 12))]
    model = model_of(*shapes, kind=rng.choice([nn.Embedding, nn.EmbeddingBag]))
    world_size, names = rng.choice([1, 2, 3, 4, 7, 64]), [f"t{i}" for i in range(len(shapes))]
    sharding = {name: rng.choice(KINDS) for name in names if rng.random() < 0.2}
    prune = {name: pruned_to(rng.choice([5, 10**5])) for name in names if rng.random() < 0.2}
    options = {"sharding": sharding, "prune": prune, "exchange_dtype": rng.choice([None, torch.bfloat16])}

    with pytest.raises(ValueError, match="do not fit") as error:
        plan(model, world_size, memory=1, **options)
    least = int(re.search(r"memory=([\d_]+)", str(error.value))[1])
    for memory in (least, least * 1.05, least * 2, PLENTY):
        result = plan(model, world_size, memory=memory, **options)
        result.check(model, prune)
        assert sharding.items() <= kinds(result).items()
        assert max(per_rank(result, "memory")) <= memory
        for weights, predicted in zip(weights_per_rank(result), per_rank(result, "memory")):
            assert 12 * weights <= predicted  # with Adam's two moments
        for placement in (p for p in result.placements.values() if p.kind != "replicated"):
            side = placement.kind == "column_wise"
            blocks = [placement.block(rank) for rank in range(world_size) if rank in placement.ranks]
            assert [b[side].start for b in blocks] == [0, *(b[side].stop for b in blocks[:-1])]
            assert blocks[-1][side].stop == placement.shape[side] and all(all(block) for block in blocks)
            assert {len(block[not side]) for block in blocks} == {placement.shape[not side]}
    for twin in (Plan.from_json(result.to_json()), pickle.loads(pickle.dumps(result))):
        assert twin == result and twin.to_dict() == result.to_dict()
    assert plan(model, world_size, memory=PLENTY, **options).to_json() == result.to_json()


def test_a_thousand_tables_on_1024_ranks_are_balanced_and_fit_a_terminal():
    rng = random.Random(0)
    model = model_of(*[(int(10 ** rng.uniform(2, 7.5)), rng.choice([16, 64, 128])) for _ in range(1000)])
    result = plan(model, 1024, memory=60e9, device="cuda")
    load, lines = per_rank(result, "ms"), (text := repr(result)).splitlines()
    assert max(load) < 1.2 * np.mean(load)
    assert len(lines) < 50 and max(map(len, lines)) <= 120
    assert sum(1 + int(more or 0) for more in re.findall(r"^t\d+(?: and (\d+) more)?", text, re.M)) == 1000


def test_the_error_says_by_how_much_and_what_cannot_be_split():
    model = Model(big=meta(10**6, 100), capped=meta(10**6, 10, max_norm=1.0))
    # Weight, gradient and two moments of half of `big`; those and DDP's bucket for `capped`.
    with pytest.raises(
        ValueError, match=r"(?s)by 300 MB a rank.*needs 1 GB.*'capped' takes 200 MB.*max_norm"
    ):
        plan(model, 2, memory=700e6, device="cpu", optimizer="NAdam")


# Arithmetic


@pytest.mark.parametrize(
    ("optimizer", "per_row"),
    [
        ("sgd", 40),
        ("row_wise_adagrad", 44),
        (torch.optim.Adagrad, 80),
        (fxembed.optim.PartialRowWiseAdam, 84),
        ("LazyAdam", 120),
        ("Adam", 120),
        ("NAdam", 160),
        (torch.optim.LBFGS, 160),
    ],
)
def test_memory_of_a_row(optimizer, per_row):
    result = plan(model_of((1000, 10)), 2, sharding={"t0": "row_wise"}, optimizer=optimizer, device="cpu")
    assert per_rank(result, "memory") == [500 * per_row] * 2


def test_each_table_is_charged_for_its_own_group():
    model = model_of((1000, 10), (1000, 10))
    groups = [{"params": model.t0.parameters()}, {"params": model.t1.parameters(), "momentum": 0.9}]
    result = plan(model, 2, sharding={"*": "row_wise"}, optimizer=torch.optim.SGD(groups), device="cpu")
    demands = result.basis.demands
    assert [(demands[name].state_per_value, demands[name].fused) for name in ("t0", "t1")] == [
        (0, True),
        (4, True),
    ]


OPTIMIZERS = [
    (kind, options)
    for kind in RULES
    for options in ({}, {"momentum": 0.9}, {"amsgrad": True}, {"centered": True}, {"eps": 0})
    if kind is not torch.optim.SparseAdam and options.keys() <= inspect.signature(kind).parameters.keys()
]


@pytest.mark.parametrize(
    ("kind", "options"), OPTIMIZERS, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_the_planner_predicts_the_state_and_the_update_of_a_real_step(kind, options):
    model = fxembed.transform(nn.Sequential(nn.Embedding(100, 10)))
    optimizer = kind(model.parameters(), **options)
    demand = plan(model, 2, optimizer=optimizer, device="cpu").basis.demands["0"]
    model(torch.arange(100)).sum().backward()
    optimizer.step()
    state = [t for t in optimizer.state[model[0].weight].values() if torch.is_tensor(t) and t.dim()]
    assert sum(t.nbytes for t in state) == 1000 * demand.state_per_value + 100 * demand.state_per_row
    assert demand.fused == fxembed.explain(model).to_dict()["tables"]["0"]["update_fused"]


def test_adam_needs_no_gradient_where_a_kernel_sweeps():
    def values_kept(dtype=torch.float32, device="cpu", **options):
        model = model_of((1000, 10)).to(dtype)
        adam = torch.optim.AdamW(model.parameters(), **options)
        result = plan(model, 2, sharding={"t0": "row_wise"}, optimizer=adam, device=device, memory=PLENTY)
        return per_rank(result, "memory")[0] / 5000 / dtype.itemsize

    assert values_kept() == 3 and values_kept(amsgrad=True) == 4
    assert values_kept(device="cuda") == values_kept(torch.bfloat16) == 3


def test_an_instance_tells_its_options():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9)
    result = plan(model_of((1000, 10)), 2, sharding={"t0": "row_wise"}, optimizer=optimizer)
    assert per_rank(result, "memory") == [500 * 80] * 2


def test_a_pruned_table_has_fewer_rows_and_a_map_on_every_rank():
    model, prune = model_of((10**6, 10)), {"t0": pruned_to(1000)}
    result = plan(model, 2, sharding={"t0": "table_wise"}, optimizer="SGD", prune=prune)
    assert result.placements["t0"].shape == (1000, 10)
    assert sorted(per_rank(result, "memory")) == [4 * 1_001_000, 4 * 1_001_000 + 1000 * 40]
    with pytest.raises(ValueError, match="1,000 x 10 in the plan, but 1,000,000 x 10 in the model"):
        result.check(model)


@pytest.mark.parametrize(
    ("module", "kind", "dtype", "sent"),
    [
        # 6 bags of 5 ids, 10 of them distinct, and 8 columns.
        (nn.EmbeddingBag, "table_wise", None, [6 * 8 * 4, (7 + 30) * 4 + 6 * 8 * 4]),
        (nn.EmbeddingBag, "table_wise", torch.float16, [6 * 8 * 2, (7 + 30) * 4 + 6 * 8 * 2]),
        (nn.EmbeddingBag, "row_wise", None, [(7 + 15) * 4 + 2 * 6 * 8 * 4] * 2),
        (nn.EmbeddingBag, "column_wise", None, [(7 + 30) * 4 + 2 * 6 * 4 * 4] * 2),
        (nn.Embedding, "row_wise", None, [5 * 4 + 2 * 5 * 8 * 4] * 2),
        (nn.Embedding, "column_wise", None, [10 * 4 + 2 * 10 * 4 * 4] * 2),
        (nn.Embedding, "replicated", None, [0, 0]),
    ],
)
def test_bytes_sent(module, kind, dtype, sent):
    model, ids = Model(lambda m, ids: m.t(ids), t=module(10, 8)), torch.arange(30).view(6, 5) % 10
    result = plan(model, 2, sharding={"t": kind}, example=(ids,), exchange_dtype=dtype)
    assert per_rank(result, "bytes_sent") == sent
    assert per_rank(result, "bytes_all_reduced") == [320 * (kind == "replicated")] * 2


def test_ids_take_eight_bytes_once_a_sharded_table_needs_them():
    def sent(rows):
        result = plan(model_of((rows, 1)), 2, sharding={"t0": "table_wise"}, batch_size=10, memory=PLENTY)
        return per_rank(result, "bytes_sent")[1]

    assert (sent(2**31 - 1), sent(2**31)) == (21 * 4 + 40, 21 * 8 + 40)


# Overrides and refusals


def test_an_exact_path_wins_and_thin_tables_use_fewer_ranks():
    sharding = {"t2": "replicated", "t*": "row_wise", "t[12]": "column_wise"}
    result = plan(model_of((10, 8), (10, 3), (10, 8), (2, 8)), 4, sharding=sharding)
    found = [(p.kind, len(p.ranks)) for p in result.placements.values()]
    assert found == [("row_wise", 4), ("column_wise", 3), ("replicated", 0), ("row_wise", 2)]


def test_tied_weights_are_one_table_under_any_path():
    model = Model(a=meta(10, 4), b=meta(10, 4, nn.Embedding))
    model.b.weight, model.c = model.a.weight, model.a
    for path in "abc":
        assert kinds(plan(model, 2, sharding={path: "row_wise"})) == {"a": "row_wise"}
    with pytest.raises(ValueError, match="share one weight"):
        plan(model, 2, sharding={"a": "row_wise", "b": "table_wise"})


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def tied_to_a_layer():
    model = Model(t=meta(10**6, 8), head=nn.Conv1d(8, 1, 1))
    model.head.weight = model.t.weight
    return model


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (Model(t=hooked(meta(10**6, 8, max_norm=1.0))), "max_norm"),
        (Model(t=meta(10**6, 8).double()), "float64"),
        (
            Model(t=nn.utils.parametrize.register_parametrization(meta(10**6, 8), "weight", nn.Identity())),
            "computed",
        ),
        (tied_to_a_layer(), "also 'head.weight'"),
    ],
)
def test_some_tables_can_only_be_replicated(model, why):
    table = plan(model, 2, memory=PLENTY).to_dict()["tables"]["t"]
    assert table["kind"] == "replicated" and why in table["reason"]
    with pytest.raises(ValueError, match=f"'t' cannot be row_wise.*{why}"):
        plan(model, 2, sharding={"t": "row_wise"})
    sharded = plan(Model(t=hooked(meta(10**6, 8))), 2, memory=PLENTY)  # a hook alone is no obstacle
    with pytest.raises(ValueError, match=why):
        sharded.check(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": {"usr": "row_wise"}}, "'usr'.*Did you mean 'user'"),
        ({"sharding": {"user": "rowwise"}}, "Did you mean 'row_wise'"),
        ({"sharding": "row_wise"}, "maps paths to kinds"),
        ({"prune": {"users": pruned_to(1)}}, "Did you mean 'user'"),
        ({"prune": {"user": 0.25}}, "needs a `fxembed.Prune` for 'user'"),
        ({"prune": {"user": fxembed.Prune(11)}}, "more rows than its 10 ids"),
        ({"optimizer": "adagard"}, "Did you mean 'Adagrad'"),
        ({"world_size": 0}, "world_size= takes a positive integer"),
        ({"world_size": 10**10}, "at most 1,048,576 ranks"),
        ({"memory": "16GB"}, "memory= takes a positive number"),
        ({"exchange_dtype": torch.int8}, "bfloat16"),
        ({"example": torch.zeros(1)}, r"example=\(batch,\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan(Model(user=meta(10, 4)), **options)


def test_check_names_the_table_that_differs():
    result = plan(Model(user=meta(10, 4)), 2)
    with pytest.raises(ValueError, match=r"'user', but the model does not\. Did you mean 'users'"):
        result.check(Model(users=meta(10, 4)))
    with pytest.raises(ValueError, match="lacks the model's 'item'"):
        result.check(Model(user=meta(10, 4), item=meta(10, 4)))


# The example batch


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("use", "is_read"),
    [
        (lambda w, x: x @ w.T, False),
        (lambda w, x: x @ w.T @ w, True),
        (lambda w, x: w.T.sum(), True),
        (lambda w, x: w.data.mul_(2), True),
        (lambda w, x: nn.functional.embedding(x[:, 0].long().clamp(0, 1), weight=w), True),
        (lambda w, x: torch.cat([w, x]), True),
        (lambda w, x: w, True),
        (lambda w, x: x.to(w.device, w.dtype) * w.shape[0] * w.size(1) * len(w) * w.numel(), False),
        (lambda w, x: x.type_as(w) + w.new_zeros(4), False),
    ],
)
def test_direct_reads_are_replicated(device, use, is_read):
    with torch.device(device):
        model = Model(
            lambda m, ids: use(m.t.weight, m.dense(m.t(ids))), t=nn.Embedding(9, 4), dense=nn.Linear(4, 4)
        )
    before, example = model.t.weight.clone(), (torch.tensor([1, 2, 2]),)
    reason = plan(model, 2, example=example).to_dict()["tables"]["t"]["reason"]
    assert ("reads its weight" in reason) == is_read
    assert device == "meta" or torch.equal(model.t.weight, before)
    if is_read:
        with pytest.raises(ValueError, match="'t' cannot be row_wise: forward reads its weight"):
            plan(model, 2, example=example, sharding={"t": "row_wise"})


def test_tables_of_terabytes_are_measured_and_read_without_memory():
    def run(m, ids, offsets):
        pooled = m.bags(ids.to(m.bags.weight.device), offsets, per_sample_weights=ids.float())
        return pooled.sum() + m.rows(ids).sum() + m.rows(ids[:2]).sum() + m.read.weight.square().sum().item()

    size = 10**10, 64
    model = Model(
        run,
        bags=meta(*size, mode="sum", include_last_offset=True),
        rows=meta(*size, nn.Embedding),
        read=meta(*size),
    )
    example = torch.tensor([5, 5, 7, 10**9, 7]), torch.tensor([0, 2, 5])
    tables = plan(model, 8, example=example, memory=PLENTY).to_dict()["tables"]
    assert [tables["bags"][key] for key in ("lookups", "bags", "ids")] == [1, 2, 5]
    assert [tables["rows"][key] for key in ("lookups", "bags", "ids")] == [2, 0, 3 + 1]
    assert [table["kind"] == "replicated" for table in tables.values()] == [False, False, True]


def test_the_example_changes_nothing():
    def run(m, ids):
        m.calls += 1
        m.stats.batches += 1
        m.seen.append(random.random() + np.random.rand())
        m.norm.weight.data.mul_(2)
        return m.drop(m.norm(m.capped(ids.add_(1)) + m.plain(ids)))

    model = Model(
        run,
        capped=nn.Embedding(9, 4, max_norm=0.1),
        plain=nn.Embedding(9, 4),
        norm=nn.BatchNorm1d(4),
        drop=nn.Dropout(),
    )
    model.calls, model.seen, model.stats, ids = 0, [], SimpleNamespace(batches=0), torch.arange(4)
    state, attributes = copy.deepcopy(model.state_dict()), dict(vars(model.plain))
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]
    plan(model, 2, example=(ids,))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.calls, model.seen, ids.tolist(), vars(model.plain)) == (0, [], [0, 1, 2, 3], attributes)
    assert model.stats.batches == 0 and torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[2]) == generators[1:]


def test_a_transformed_model_is_planned_as_the_original():
    model, example = Model(lambda m, ids: m.t(ids), t=nn.Embedding(9, 4)), (torch.tensor([1, 1, 2]),)
    expected = plan(model, 2, example=example).to_dict()
    entry = fxembed.transform(model).forward
    assert plan(model, 2, example=example).to_dict() == expected and model.forward is entry


# Files and printing


@pytest.fixture(scope="module")
def saved():
    model = Model(user=meta(100, 8), item=meta(50, 4))
    return plan(model, 2, sharding={"user": "row_wise"}, exchange_dtype=torch.bfloat16)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(saved, encoding, tmp_path):
    saved.save(path := tmp_path / "plan.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert Plan.load(path) == saved


def test_counts_may_be_written_as_floats_and_demands_left_out(saved):
    text = saved.to_json().replace("[100, 8]", "[1e2, 8.0]").replace('"swept": true, ', "")
    assert "swept" not in text and Plan.from_json(text) == saved
    assert Plan.from_json(saved.to_json()).to_json() == saved.to_json()


def test_predictions_follow_an_edit(saved):
    data = json.loads(saved.to_json())
    data["tables"]["user"] = {"kind": "table_wise", "shape": [100, 8], "ranks": [1]}
    edited = Plan.from_json(json.dumps(data))
    assert edited != saved and edited.placements["user"].cuts == (0, 100)
    assert [table["reason"] for table in edited.to_dict()["tables"].values()] == [
        "edited",
        "too small to gain",
    ]
    assert np.diff(per_rank(edited, "memory")) == 100 * 8 * 12

    del data["cluster"], data["demands"]
    bare = Plan.from_json(json.dumps(data))
    assert bare == edited and "ranks" not in bare.to_dict() and "table_wise" in repr(bare)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format 2.*Upgrade"),
        ('"format": 1,', "", "no fxembed plan"),
        ('"world_size": 2', '"world_size": "2"', "world_size must be a whole number"),
        ('"world_size": 2', '"world_size": 1', "'user' is on rank 1"),
        ('"world_size": 2', '"world_size": 2e9', "at most 1,048,576 ranks"),
        ('"bfloat16"', '"bf16"', "exchange_dtype must be"),
        ('"row_wise"', '"row-wise"', "Did you mean 'row_wise'"),
        ('"row_wise"', '"table_wise"', "exactly one rank"),
        ('"row_wise"', '"replicated"', "must be empty"),
        ('"row_wise"', '"column_wise"', "to its 8 columns"),
        ('"ranks"', '"rank"', "Did you mean 'ranks'"),
        ("[0, 1]", "[1, 0]", "must ascend"),
        ("[0, 1]", "[0, 1.5]", "whole numbers"),
        ("[0, 1]", "[0, 1,]", "not valid JSON.*line 6"),
        ("[0, 50, 100]", "[0, 0, 100]", "ascend from 0"),
        ("[100, 8]", "[100]", r"\[rows, columns\]"),
        ('"item"', '"user"', "'user' twice"),
        ('"ranks_per_host": 2', '"ranks_per_host": 0', "ranks_per_host.*more than 0"),
        ('"trained": true', '"trained": "yes"', "true or false"),
    ],
)
def test_a_bad_edit_is_named(saved, old, new, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(saved.to_json().replace(old, new, 1))


@pytest.mark.parametrize(
    ("length", "message"), [(0, "empty"), (30, "cut short"), (200, "cut short"), (-3, "cut short")]
)
def test_a_truncated_file_is_named(saved, length, message, tmp_path):
    (path := tmp_path / "plan.json").write_text(saved.to_json()[:length])
    with pytest.raises(ValueError, match=f"plan.json: .*{message}"):
        Plan.load(path)


def test_names_are_printed_as_they_are():
    text = repr(plan(Model(**{"[bold]a[/x]:smile:": meta(10**5, 64)}), 2, sharding={"*": "row_wise"}))
    assert re.search(
        r"\[bold\]a\[/x\]:smile: +100,000 x 64 +row_wise +0-1 +[\d.]+ +[\d.]+ +set by sharding=", text
    )
    assert re.search(r"\n1 +38.4 MB", text)


def test_a_notebook_gets_the_same_text(saved, monkeypatch):
    text = repr(saved)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    assert repr(saved) == text


def test_a_long_common_path_is_printed_once():
    text = repr(plan(Model(a_collection_of_embedding_bags=model_of((10, 4), (10, 4))), 2))
    assert text.count("a_collection_of_embedding_bags") == 1 and "\nt1 " in text


def scorer(end):
    with torch.device("meta"):
        return Scorer(end, 10**6)


def test_a_scored_table_is_cut_by_rows_if_only_queries_travel():
    def planned(end, **options):
        result = plan(scorer(end), 4, memory=PLENTY, **options).to_dict()
        return result["tables"]["item"]["kind"], result["ranks"][0]

    example = draw(0, 256)
    kind, fused = planned(FUSED["tied"], example=example)
    assert kind == "row_wise" and planned(FUSED["leading_rows"], example=example)[0] != "column_wise"
    assert planned(FUSED["tied"])[0] == "replicated"  # its logits may be needed whole
    for end in (LEFT["`tanh` reads"], lambda m, h, y: m.head(h)):
        assert planned(end, example=example)[0] == "replicated"
        assert (
            planned(end, example=example, sharding={"item": "row_wise"})[1]["bytes_sent"]
            > 50 * fused["bytes_sent"]
        )


def test_gpus_that_are_short_of_memory_leave_the_coldest_table_to_the_host():
    model = Model(hot=meta(10**5, 64), cold=meta(10**6, 64))
    options = {"optimizer": "SGD", "memory": 10**8}
    result = plan(model, 2, device="cuda", **options)
    assert result.offloaded == {"cold"} and max(per_rank(result, "memory")) <= 10**8
    assert "Offloaded: cold, at " in repr(result)
    loaded = Plan.from_json(text := result.to_json())
    assert loaded == result and loaded.to_dict() == result.to_dict()
    assert not plan(model, 2, device="cuda", optimizer="SGD", memory=PLENTY).offloaded
    with pytest.raises(ValueError, match='must be "cpu" or null'):
        Plan.from_json(text.replace('"offload": "cpu"', '"offload": "disk"'))
    with pytest.raises(ShortOfMemoryError):
        plan(model, 2, device="cpu", **options)


def test_raw_ids_travel_in_eight_bytes():
    model, options = model_of((1000, 4)), {"sharding": {"*": "row_wise"}, "memory": PLENTY}
    plans = [plan(model, 2, dynamic=each, **options) for each in (None, {"t0": fxembed.Dynamic()})]
    narrow, wide = (per_rank(Plan.from_json(each.to_json()), "bytes_sent")[0] for each in plans)
    assert wide > narrow
