"""A transformed model is still the user's model."""

import copy
import gc
import inspect
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed

from ..helpers import (
    Model,
    Recommender,
    assert_close,
    assert_same,
    batch,
    largest_allocation,
    lookups,
    operators,
    tables,
    twins,
)


def test_it_keeps_the_object_class_parameters_and_keys():
    model = Recommender()
    before = {name: (p, p.data_ptr()) for name, p in model.named_parameters()}
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)

    assert fxembed.transform(model) is model
    model(*batch())

    assert type(model) is Recommender and type(model.user) is nn.Embedding
    assert all(
        before[name][0] is p and before[name][1] == p.data_ptr() for name, p in model.named_parameters()
    )
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature


def test_modes_and_batch_sizes_stay_fused():
    plain, fused = twins(Recommender())
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for training in (True, False):
            for size in (8, 5, 1, 0, 33):
                args = batch(size, size)
                with mode():
                    assert_same(plain.train(training), fused.train(training), *args)
                    assert lookups(fused, *args) == (1, 0)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), reloaded])
def test_a_copy_is_fused_and_independent(duplicate):
    plain, fused = twins(Recommender())
    fused(*batch()).sum().backward()
    second = duplicate(fused)
    nn.init.zeros_(fused.user.weight)
    assert_same(plain, second, *batch())
    assert lookups(second, *batch()) == (1, 0)


def test_a_pickle_from_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fxembed.compiler.capture, "PICKLE_FORMAT", 2)
        stored = pickle.dumps(fxembed.transform(Recommender()))
    with pytest.raises(ValueError, match="later fxembed"):
        pickle.loads(stored)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    fused, other = fxembed.transform(Recommender()), Recommender()
    fused(*batch())
    fused.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert_same(other, fused, *batch())
    assert lookups(fused, *batch()) == (1, 0) and tables(fused)["user"]["fused"]


def test_moves_between_dtypes_carry_the_gradient():
    plain, fused = twins(Recommender())
    for model in (plain, fused):
        model(*batch()).sum().backward()
        model.double()
        model(*batch(1)).sum().backward()
    assert_close(fused.item.weight.grad, plain.item.weight.grad)
    assert "float64" in tables(fused)["user"]["reason"]

    assert_same(plain.float(), fused.to(torch.float32), *batch())
    assert lookups(fused, *batch()) == (1, 0) and tables(fused)["user"]["fused"]
    fused.to("meta").to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert_same(plain, fused, *batch())
    assert fused.bfloat16()(*batch()).dtype == torch.bfloat16 and lookups(fused, *batch()) == (1, 0)


def test_transforming_twice_then_restoring():
    plain = Recommender()
    attributes = [set(vars(module)) for module in plain.modules()]
    model = fxembed.transform(fxembed.transform(copy.deepcopy(plain)))
    assert_same(plain, model, *batch())
    assert lookups(model, *batch()) == (1, 0)

    assert fxembed.restore(model) is model
    assert lookups(model, *batch()) == (0, 4)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert b"fxembed" not in pickle.dumps(model)


def test_a_transformed_part_of_a_transformed_model():
    def forward(self, *args):
        return self.first(*args) + self.second(*args)

    plain, fused = twins(Model(forward, first=Recommender(), second=Recommender()))
    fxembed.transform(fused.first)
    assert_same(plain, fused, *batch())
    assert lookups(fused, *batch()) == (1, 0)


@pytest.mark.parametrize(
    "build", [lambda: nn.EmbeddingBag(9, 2), lambda: nn.Sequential(nn.Embedding(9, 2), nn.Tanh())]
)
def test_torchs_own_modules_as_the_model(build):
    plain, fused = twins(build())
    assert_same(plain, fused, ids := torch.randint(9, (4, 3)))
    assert lookups(fused, ids) == (1, 0)


def test_other_methods():
    class Scorer(Recommender):
        def score(self, user, *, item):
            return self.user(user).sum(1) * self.item(item).sum(1)

    plain, fused = twins(Scorer(), methods=("forward", "score"))
    ids = torch.arange(5)
    assert_close(fused.score(ids, item=ids), plain.score(ids, item=ids))
    assert lookups(lambda: fused.score(ids, item=ids)) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kernel": "gpu"}, "'gpu' is not one of"), ({"methods": ["top"]}, "no method 'top'")],
)
def test_bad_options_change_nothing(options, message):
    model = Recommender()
    with pytest.raises(ValueError, match=message):
        fxembed.transform(model, **options)
    assert "forward" not in vars(model)


def test_attributes_and_hooks_changed_after_the_first_call_take_effect():
    plain, fused = twins(Recommender())
    fused(*batch())
    for model in (plain, fused):
        model.tags.mode = "sum"
        model.user.register_forward_hook(lambda module, args, output: output * 2)
        model.top[0].register_forward_pre_hook(lambda module, args: args[0] + 1)
    assert_same(plain, fused, *batch())
    assert lookups(fused, *batch()) == (1, 1)


def test_a_global_hook_or_another_forward_set_after_the_first_call_takes_effect():
    plain, fused = twins(Recommender())
    fused(*batch())
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, output: output + 1 if isinstance(module, nn.Embedding) else None
    ):
        assert_same(plain, fused, *batch())
    for table in (plain.user, fused.user):
        table.forward = lambda ids, table=table: nn.Embedding.forward(table, ids) * 3
    assert_same(plain, fused, *batch())


def test_another_tables_forward_or_a_patched_class_is_followed(monkeypatch):
    def forward(self, ids):
        return self.a(ids) + 2 * self.b(ids)

    plain, fused = twins(Model(forward, a=nn.Embedding(9, 4), b=nn.Embedding(9, 4)))
    fused(ids := torch.arange(5))
    monkeypatch.setattr(nn.Embedding, "forward", lambda self, ids: F.embedding(ids + 1, self.weight))
    assert_same(plain, fused, ids)
    for model in (plain, fused):
        model.a.forward = model.b.forward
    assert_same(plain, fused, ids)


def test_a_new_weight_that_gets_a_dead_ones_id_is_fused():
    model, ids = fxembed.transform(nn.Sequential(nn.Embedding(9, 4))), torch.arange(5)
    for _ in range(20):
        model(ids).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        assert tables(model)["0"]["update_fused"]
        for _ in range(2):
            model[0].weight = nn.Parameter(torch.randn(9, 4))


def test_many_instances_of_one_class_all_fuse():
    for width in range(1, 13):
        model = fxembed.transform(nn.Sequential(nn.Embedding(5, width)))
        assert lookups(model, torch.arange(3)) == (1, 0)


def test_dynamo_settings_are_left_as_they_were():
    before = torch._dynamo.config.get_config_copy()
    fxembed.transform(Recommender())(*batch())
    assert torch._dynamo.config.get_config_copy() == before


def test_a_graph_break_costs_only_speed_and_is_reported():
    def forward(self, ids):
        first = self.a(ids)
        return first + self.b(ids) if first.sum() > -1e9 else first

    plain, fused = twins(Model(forward, a=nn.Embedding(9, 2), b=nn.Embedding(9, 2)))
    assert_same(plain, fused, torch.arange(4))
    assert lookups(fused, torch.arange(4)) == (2, 0)
    assert "test_transform.py" in "".join(fxembed.explain(fused).to_dict()["notes"])


def test_tables_are_still_captured_where_dynamo_gives_up_on_the_loop_around_them():
    def forward(self, ids):
        rows = []
        for table in self.parts:
            if ids.sum() > 0:
                rows.append(table(ids))
        return rows

    plain, fused = twins(Model(forward, parts=nn.ModuleList(nn.Embedding(9, 2) for _ in range(3))))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same(plain, fused, torch.arange(1, 4))
    assert lookups(fused, torch.arange(1, 4)) == (3, 0)
    with pytest.raises(IndexError, match=r"parts\.0"):
        fused(torch.arange(7, 10))


def test_the_recompile_limit_warns_once_and_shows_in_the_report(monkeypatch):
    monkeypatch.setitem(fxembed.torch_internals.dynamo._SETTINGS, "recompile_limit", 2)
    plain, fused = twins(Model(lambda self, ids, key: self.a(ids) * len(key), a=nn.Embedding(9, 2)))
    with pytest.warns(UserWarning, match="recompile limit") as caught:
        for key in ("a", "bb", "ccc", "dddd", "eeeee"):
            assert_close(fused(torch.arange(3), key), plain(torch.arange(3), key))
    assert len(caught) == 1
    assert "recompile limit" in str(fxembed.explain(fused))


@pytest.mark.filterwarnings("error:fxembed")
def test_a_bad_batch_raises_what_it_did_before_and_costs_no_fusion():
    plain, fused = twins(Recommender())
    ids, tags, offsets = batch()
    for bad in ((ids.float(), tags, offsets), (ids[:3], tags, offsets), (ids[:, 0], tags, offsets)):
        with pytest.raises(Exception) as expected:
            plain(*bad)
        with pytest.raises(Exception) as actual:
            fused(*bad)
        assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
        assert lookups(fused, *batch()) == (1, 0)
    assert all(table["fused"] for table in tables(fused).values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_the_model_recomputes_with_the_same_dropout(reentrant):
    def forward(self, ids, scale):
        def block(ids, scale):
            return nn.functional.dropout(self.a(ids) * self.b(ids) * scale).sin()

        return checkpoint(block, ids, scale * self.scale, use_reentrant=reentrant)

    parts = {"a": nn.Embedding(9, 8), "b": nn.Embedding(9, 8), "scale": nn.Parameter(torch.ones(1))}
    plain, fused = twins(Model(forward, **parts))
    assert_same(plain, fused, *(args := (torch.arange(9), torch.rand(9, 1))))
    counts = operators(lambda: fused(*args).sum().backward())
    assert (counts["fxembed::lookup"], counts["aten::embedding"]) == (2, 0)


def test_numpy_draws_from_its_own_generator():
    def forward(self, ids):
        return self.a(ids) * self.a(torch.from_numpy(np.random.randint(9, size=len(ids))))

    outputs = []
    for model in twins(Model(forward, a=nn.Embedding(9, 2))):
        np.random.seed(0)
        outputs.append(model(torch.arange(5)))
    assert_close(*outputs)


def test_other_tracers_see_the_plain_model():
    plain, fused = twins(nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 1)))
    ids = torch.arange(4)
    fused(ids)

    def gradient(model):
        call = torch.func.grad(lambda p: torch.func.functional_call(model, p, ids).sum())
        return call(dict(model.named_parameters()))

    assert_close(gradient(fused), gradient(plain))
    assert_close(torch.export.export(fused, (ids,)).module()(ids), plain(ids))
    assert_close(torch.fx.symbolic_trace(fused)(ids), plain(ids))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:fxembed. pruning saves no memory")
@pytest.mark.parametrize("options", [{}, {"prune": {"item": fxembed.Prune(6)}}], ids=["plain", "pruned"])
def test_a_dropped_model_is_freed_without_the_garbage_collector(options, no_collector):
    torch.optim.SGD([torch.zeros(1)])  # the first one's imports leave a cycle through this frame
    model = fxembed.transform(Recommender(), **options)
    optimizer = torch.optim.Adagrad(model.parameters())
    for size in (8, 5):
        model(*batch(size=size)).sum().backward()
        model.item(torch.arange(3)).sum().backward()
        optimizer.step()
    rows = [getattr(weight, "local", weight) for weight in model.tables()]
    alive = [weakref.ref(thing) for thing in (*model.children(), *model.tables(), *rows)]
    parts = list(map(weakref.ref, model.modules()))
    del model, optimizer, rows
    assert [ref() for ref in alive] == [None] * len(alive)
    for _ in range(2):  # Dynamo's own cycles hold the graphs, which know each store
        gc.collect()
    assert [ref() for ref in parts] == [None] * len(parts)


def test_a_method_that_is_kept_outlives_its_model():
    plain, fused = twins(Recommender())
    forward, look_up = fused.forward, copy.deepcopy(fused).user.forward
    fused(*batch())
    del fused
    gc.collect()
    assert_close(forward(*batch(size=3)), plain(*batch(size=3)))
    assert lookups(forward, *batch()) == (1, 0)
    assert_close(look_up(torch.arange(3)), plain.user(torch.arange(3)))


@pytest.mark.parametrize("restored", [False, True])
def test_tensors_can_be_swapped(restored, request):
    plain, model = twins(Recommender())
    model(*batch())
    model = fxembed.restore(model) if restored else model
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(True)
    assert_same(plain.double().float(), model.double().float(), *batch())
    assert lookups(model, *batch()) == ((0, 4) if restored else (1, 0))


def test_a_weight_pickles_and_copies_as_a_plain_parameter():
    model = fxembed.transform(Recommender())
    model.user.weight.note = "mine"
    model(*batch())
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    assert b"fxembed" not in file.getvalue() and "table" not in vars(model.user.weight)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["user.weight"].note == "mine"


def test_a_method_outlives_a_model_that_is_more_than_its_attributes():
    class Logging(Recommender):
        def __init__(self):
            super().__init__()
            self.file = io.StringIO()

        def __del__(self):
            self.file.close()

        def forward(self, *args):
            return self.file.write("called"), super().forward(*args)

    assert fxembed.transform(Logging()).forward(*batch())[0] == 6


def test_class_and_static_methods_can_be_named():
    class Helpers(Recommender):
        plus_one, named = staticmethod(lambda x: x + 1), classmethod(lambda cls, x: (cls.__name__, x))

    model = fxembed.transform(Helpers(), methods=("plus_one", "named"))
    assert (model.plus_one(1), model.named(2)) == (2, ("Helpers", 2))


def test_another_models_method_stays_where_the_user_put_it():
    inner = fxembed.transform(Recommender())
    outer = Model(lambda self, *args: self.score(*args), inner=inner, score=inner.forward)
    assert_close(fxembed.transform(outer)(*batch()), inner(*batch()))


@pytest.mark.parametrize("pruned", [False, True])
def test_a_restored_table_is_still_one_to_our_optimizers(pruned):
    if pruned:
        model = fxembed.transform(nn.Sequential(nn.Embedding(400, 8)), prune={"0": fxembed.Prune(20)})
    else:
        model = Model(lambda self, ids: F.embedding(ids, self.rows), rows=nn.Parameter(torch.randn(400, 8)))
        fxembed.transform(model)(torch.arange(3))
    model = fxembed.restore(model)
    model(torch.arange(3)).sum().backward()
    (optimizer := fxembed.optim.RowWiseAdagrad(model.parameters())).step()
    assert [state["sum"].dim() for state in optimizer.state.values()] == [1]


@pytest.mark.parametrize(
    "options",
    [{"offload": {"0": "cpu"}}, {"prune": {"0": fxembed.Prune(50)}}, {"dynamic": {"0": fxembed.Dynamic()}}],
)
def test_an_optimizer_trains_on_after_restore(options, monkeypatch):
    monkeypatch.setattr("fxembed.optim.lagging.SMALLEST", 0)
    results = []
    for restores in (False, True):
        torch.manual_seed(0)
        model = fxembed.transform(nn.Sequential(nn.Embedding(200, 16)), **options)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for step in range(6):
            model = fxembed.restore(model) if restores and step == 4 else model
            optimizer.zero_grad()
            model(torch.arange(3) + step % 4).square().sum().backward()
            optimizer.step()
        results.append(model.eval()(torch.arange(9)))
    assert_close(*results)


def test_how_a_table_draws_its_values_does_not_depend_on_free_memory(tmp_path, monkeypatch):
    plain, model = twins(nn.Sequential(nn.Embedding(20_000, 16)), offload={"0": tmp_path})
    monkeypatch.setattr("fxembed.tables.operators.rows.available_memory", lambda *_: 0)
    for each in (plain, model):
        torch.manual_seed(0)
        nn.init.normal_(each[0].weight)
    weight = model[0].weight
    assert torch.equal(weight.local, plain[0].weight)
    monkeypatch.setattr("fxembed.tables.operators.rows.total_memory", lambda *_: weight.nbytes)
    assert largest_allocation(lambda: nn.init.normal_(weight, std=2)) < weight.nbytes / 10
    assert weight.local.std().item() == pytest.approx(2, abs=0.05)
