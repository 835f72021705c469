"""For each regroup: it is rewritten, the results match, and a near miss is left alone."""

import copy
import functools
import json
import pickle
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxembed
from fxembed.passes import regroup

from ..helpers import Model, assert_close, assert_same, gradients, loss_of, operators, twins

WIDTHS = [4, 3, 8, 4, 1, 4, 5, 4]
ORDER = [5, 2, 7, 0, 3, 6, 1, 4]


@pytest.fixture(autouse=True)
def _short_chains_pay(monkeypatch):
    """Tracing takes its time by the node, so these models have too few features to earn a node."""
    monkeypatch.setattr(sys.modules[regroup.__module__], "_FEWEST_SAVED", 5)


def ids(size=5):
    return torch.randint(9, (size, len(WIDTHS)))


def model_of(forward, widths=WIDTHS, **parts):
    return Model(forward, tables=nn.ModuleList(nn.Embedding(9, width) for width in widths), **parts)


def rows(self, x):
    return [table(column) for table, column in zip(self.tables, x.unbind(1))]


def pieces(self, x):
    return torch.cat(rows(self, x), 1).split(WIDTHS, 1)


def pick(parts, *groups):
    return [torch.cat([parts[at] for at in group], 1) for group in groups]


def fates(model):
    return [entry["done_by"] for entry in fxembed.explain(model).to_dict()["regroups"]]


def check(model, *args, **options):
    """Compare with the plain model, and return the transformed one."""
    plain, fused = twins(model, **options)
    assert_same(plain, fused, *args)
    return fused


def copies(model, *args):
    counts = operators(model, *args)
    return counts["fxembed::regroup"], counts["aten::cat"]


def test_the_lookup_writes_the_groups(engine):
    def forward(self, x):  # feature 4 is in both groups, and feature 1 in none
        left, right = pick(pieces(self, x), [5, 2, 4, 0], [7, 4, 3, 6])
        return left.relu_(), right

    kernel, device = engine
    plain, fused = twins(model_of(forward).to(device), kernel=kernel)
    for size in (5, 3, 0) if kernel == "cpu" else (5,):
        assert_same(plain, fused, ids(size).to(device))
    assert fates(fused) == ["lookup"]
    assert kernel != "cpu" or copies(fused, ids()) == (0, 0)  # other kernels have cats of their own
    assert "8 pieces into widths 17, 14: gone" in str(fxembed.explain(fused))


def test_one_node_serves_lookups_and_dense_features():
    def forward(self, x, dense):
        parts = [*pieces(self, x), self.bottom(dense), dense[:, 1:]]
        left, right = pick(parts, [5, 8, 2, 0, 7], [7, 9, 3, 0, 6])
        return left.relu_(), right

    plain, fused = twins(model_of(forward, bottom=nn.Linear(3, 2)))
    for size in (5, 3, 0, 1):
        assert_same(plain, fused, *(args := (ids(size), torch.randn(size, 3))))
    assert copies(fused, *args) == (1, 0)
    report = fxembed.explain(fused)
    (entry,) = json.loads(json.dumps(report.to_dict()))["regroups"]
    assert (entry["done_by"], entry["kernel"], entry["widths"]) == ("node", "cpu", [22, 19])
    assert "one batched call. Its kernel is 'cpu'" in str(report)


def test_features_in_many_groups_are_copied_rather_than_looked_up_again():
    fused = check(model_of(lambda self, x: pick(rows(self, x), ORDER, ORDER[::-1])), x := ids())
    assert copies(fused, x) == (1, 0) and "cheaper than looking them up again" in str(fxembed.explain(fused))


@pytest.mark.parametrize(("bag", "fate"), [(1, "lookup"), (20, "node")])
def test_a_long_bag_is_not_pooled_twice(bag, fate):
    def forward(self, x):
        return pick(torch.cat([table(x) for table in self.bags], 1).split(WIDTHS, 1), ORDER, [0])

    model = Model(forward, bags=nn.ModuleList(nn.EmbeddingBag(9, width) for width in WIDTHS))
    assert fates(check(model, torch.randint(9, (5, bag)))) == [fate]


def test_sequences_are_regrouped_along_their_last_axis():
    def forward(self, x):
        parts = torch.cat([table(x) for table in self.tables], -1).split(WIDTHS, -1)
        return torch.cat([parts[at] for at in ORDER], -1)

    plain, fused = twins(model_of(forward))
    for shape in [(5, 3), (4, 2)]:
        assert_same(plain, fused, x := torch.randint(9, shape))
    assert fates(fused) == ["lookup"] and copies(fused, x) == (0, 0)


def two_joins(self, x):
    found = rows(self, x)
    return torch.cat(found[:4], 1).split(WIDTHS[:4], 1) + torch.cat(found[4:], 1).split(WIDTHS[4:], 1)


@pytest.mark.parametrize(
    ("forward", "fate"),
    [
        (lambda self, x: pick(pieces(self, x), [5, 2], [7, 0, 3]), "lookup"),
        (lambda self, x: pick(rows(self, x), [5, 2, 4], [7, 0, 3, 4]), "lookup"),
        (lambda self, x: pick(rows(self, x), ORDER[:6], ORDER[4:], ORDER[5::-1]), "node"),
        (lambda self, x: pick(two_joins(self, x), [2, 0], [7, 1, 3, 5]), "node"),
    ],
    ids=["one join", "no join", "no join, and a node", "two joins"],
)
def test_an_unused_group_leaves_zeros_or_none_as_before(forward, fate):
    plain, fused = twins(model_of(forward))
    for used in (0, 1):
        for model in (plain, fused):
            model.zero_grad()
            loss_of(model(torch.arange(40).view(5, 8) % 9)[used]).backward()
        assert_close(gradients(fused), gradients(plain))
    assert fates(fused) == [fate]


@pytest.mark.parametrize("join", [rows, pieces])
def test_a_group_of_frozen_tables(join):
    model = model_of(lambda self, x: pick(join(self, x), [4, 1], ORDER, ORDER[::-1]))
    for at in (1, 4):
        model.tables[at].weight.requires_grad_(False)
    assert fates(check(model, ids())) == ["node"]


SPELLINGS = {
    "chunk": lambda x: pick(x.chunk(8, -1), ORDER, [1, 1]),
    "narrow": lambda x: torch.concat([x.narrow(1, 4 * at, 3) for at in ORDER], dim=1),
    "slices": lambda x: torch.hstack([x[..., at : at + 9 : 2] for at in ORDER]),
    "unbind": lambda x: torch.stack(x.view(x.size(0), 8, 4).unbind(1)[::-1], 1),
    "select": lambda x: torch.stack([x.unflatten(1, (8, 4)).transpose(1, 2)[:, :, at] for at in ORDER], 1),
    "nested": lambda x: torch.cat([part[:, None, 2:] for part in pick(x.split(4, 1), ORDER, ORDER[::-1])], 1),
    "cast after": lambda x: pick(x.split(4, 1), ORDER)[0].bfloat16(),
    "cast before": lambda x: pick(x.bfloat16().split(4, 1), ORDER),
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_tensors_from_no_lookup(spelling):
    model = Model(lambda self, x: spelling(x * self.scale), scale=nn.Parameter(torch.randn(32)))
    fused = check(model, x := torch.randn(5, 32))
    counts = operators(fused, x)
    assert counts["fxembed::regroup"] == 1 and not counts["aten::cat"] + counts["aten::_to_copy"]


def written_before(x):
    parts = x.split(4, 1)
    x[:, 3:9] *= 2
    return pick(parts, ORDER)


def written_after(x):
    return pick(x.split(4, 1), ORDER), x.mul_(2)


def written_between(x):
    parts = x.split(4, 1)
    first = pick(parts, ORDER)
    x.mul_(2)
    return first, pick(x.split(4, 1), ORDER)


def written_after_a_copy(x):
    joined = torch.cat([x[:, 16:], x[:, :16]], 1)
    x.mul_(2)
    return pick(joined.split(4, 1), ORDER)


def a_copy_written_to(x):
    joined = torch.cat([x[:, 16:], x[:, :16]], 1)
    joined[:, :8].zero_()
    return pick(joined.split(4, 1), ORDER)


def a_view_returned(x):
    parts = x.split(4, 1)
    return pick(parts, ORDER), parts[0], x


def hooked_between(x):
    joined = torch.cat([x, x], 1)
    joined.register_hook(lambda gradient: gradient * 3)
    return pick(joined.split(8, 1), ORDER)


def joined_without_grad(x):
    with torch.no_grad():
        joined = torch.cat([x, x], 1)
        quiet = pick(x.split(4, 1), ORDER)
    return pick(joined.split(8, 1) + x.split(4, 1), [*ORDER, 9]), quiet


def rounded_on_the_way(x):
    return pick(x.bfloat16().float().split(4, 1), ORDER)


def promoted(x):
    return pick([*x.split(4, 1), x.sin().bfloat16()], [8, *ORDER])


def needing_a_group(x):
    (first,) = pick(parts := x.split(4, 1), ORDER)
    return pick([*x.split(4, 1), first.sin()], [8, *ORDER]), parts[0] * 2


@pytest.mark.parametrize(
    ("chain", "nodes"),
    [
        (written_before, 1),
        (written_after, 1),
        (written_between, 2),
        (written_after_a_copy, 1),
        (a_copy_written_to, 1),
        (a_view_returned, 1),
        (hooked_between, 1),
        (joined_without_grad, 2),
        (rounded_on_the_way, 1),
        (promoted, 1),
        (needing_a_group, 2),
    ],
)
def test_nothing_is_bypassed_that_would_show(chain, nodes):
    scale = nn.Parameter(torch.randn(32), requires_grad=chain is not written_before)  # autograd refuses that
    fused = check(Model(lambda self, x: chain(x * self.scale), scale=scale), x := torch.randn(5, 32))
    assert copies(fused, x)[0] == nodes


def test_a_returned_join_still_sees_its_gradient():
    def forward(self, x):
        joined = torch.cat(rows(self, x), 1)
        return joined, pick(joined.split(WIDTHS, 1), ORDER[:5], ORDER[3:])

    x, results = ids(), []
    for model in twins(model_of(forward)):
        joined, groups = model(x)
        results.append(torch.autograd.grad(loss_of(groups), joined))
    assert_close(*results)
    assert copies(model, x) == (1, 0)


def a_lookup_written_to(self, x):
    found = rows(self, x)
    found[0].mul_(2)
    return pick(torch.cat(found, 1).split(WIDTHS, 1), ORDER)


def regrouped_without_grad(self, x):
    found = rows(self, x)
    with torch.no_grad():
        return pick(torch.cat(found, 1).split(WIDTHS, 1), ORDER)


@pytest.mark.parametrize(
    "forward",
    [
        a_lookup_written_to,
        regrouped_without_grad,
        lambda self, x: pick(torch.cat(rows(self, x), 1).split(3, 1), ORDER),
        lambda self, x: pick(pieces(self, x), ORDER)[0].bfloat16(),
    ],
    ids=["written", "no_grad", "cut through", "cast"],
)
def test_what_the_lookup_cannot_write_gets_a_node(forward):
    assert fates(check(model_of(forward), ids())) == ["node"]


@pytest.mark.parametrize(
    "chain",
    [
        lambda x: torch.cat([x[:, 8:], x[:, :8]], 1),
        lambda x: torch.cat(x.split(4, 1)[::-1], 0),
        lambda x: torch.cat([x[at : at + 2] for at in ORDER], 1),
        lambda x: torch.cat(
            [x.view(2, 16, 16).transpose(0, 1).reshape(16, 32)[:, at:][1:] for at in ORDER], 1
        ),
        lambda x: pick(x.double().split(4, 1), ORDER),
        lambda x: pick(x.split(4, 1), ORDER)[0].unsqueeze_(0),
    ],
    ids=["short", "first axis", "rows", "rows and columns", "float64", "reshaped in place"],
)
def test_near_regroups_are_left_alone(chain):
    assert fates(check(Model(lambda self, x: chain(x)), torch.randn(16, 32))) == []


@pytest.mark.parametrize(("rows", "count", "nodes"), [(4, 8, 0), (4, 32, 1), (8192, 8, 1)])
def test_a_node_needs_many_pieces_or_large_ones(monkeypatch, rows, count, nodes):
    monkeypatch.undo()
    model = Model(lambda self, x: torch.cat(x.chunk(count, 1)[::-1], 1))
    assert fates(check(model, torch.randn(rows, 32))) == ["node"] * nodes


@pytest.mark.parametrize("groups", [[ORDER[:5]], [ORDER, ORDER[::-1]]], ids=["lookup", "node"])
def test_double_backward(groups):
    x, results = ids(), []
    for model in twins(model_of(lambda self, x: pick(pieces(self, x), *groups))):
        weights = list(model.parameters())
        first = torch.autograd.grad(loss_of([y.sin() for y in model(x)]), weights, create_graph=True)
        results.append((first, torch.autograd.grad(loss_of(first), weights)))
    assert_close(*results)
    assert len(fates(model)) == 1


def test_a_kernel_by_name():
    model = Model(lambda self, x: pick(x.split(4, 1), ORDER))
    fused = check(model, x := torch.randn(5, 32), passes=[functools.partial(regroup, kernel="index_select")])
    assert operators(fused, x)["aten::index_select"] == 1
    assert "'index_select': asked for by name" in str(fxembed.explain(fused))
    with pytest.raises(ValueError, match="'fast' is not one of 'auto', 'index_select'"):
        fxembed.transform(model, passes=[functools.partial(regroup, kernel="fast")])(x)


def test_alone_on_an_exported_graph():
    model, x = Model(lambda self, x: pick(x.split(4, 1), ORDER, [1, 0])), torch.randn(5, 32)
    gm = copy.deepcopy(regroup(torch.export.export(model, (x,)).module()))
    assert_close(gm(x), model(x))
    assert copies(gm, x) == (1, 0)
    with pytest.raises(ValueError, match=r"widths \[32\]"):
        gm.regroup_0(x[:, 1:])


def test_inductor_gets_what_follows_dense_layers(monkeypatch):
    def forward(self, x):
        left, right = pick(pieces(self, x), ORDER, ORDER[::-1])
        return pick((left * right).split(4, 1), ORDER)

    monkeypatch.setattr(
        fxembed.compiler.inductor, "run_inductor", lambda gm, *_: graphs.append(gm.code) or gm
    )
    graphs = []
    assert set(fates(check(model_of(forward), ids(), compile=True))) == {"node", None}
    assert "regroup_0(" not in graphs[0] and graphs[0].count("torch.cat(") == 1


STEPS = [
    lambda a, b, n: a[:, n % a.shape[1] :],
    lambda a, b, n: a.chunk(3, 1)[-1],
    lambda a, b, n: a[:, :: 1 + n % 3],
    lambda a, b, n: torch.cat([a, b], 1),
    lambda a, b, n: torch.cat(a.split(1 + n % 2, 1)[::-1], -1),
    lambda a, b, n: torch.stack([a, a], 1 + n % 2).flatten(1),
    lambda a, b, n: torch.cat([*b.tensor_split(min(b.shape[1], 9), 1)[::-1], a], 1),
    lambda a, b, n: a.to(torch.bfloat16 if n % 2 else torch.float32),
    lambda a, b, n: a.contiguous(),
    lambda a, b, n: a.mul_(2),
    lambda a, b, n: a + 1,
]


def test_random_chains():
    rewritten = []

    @settings(max_examples=25)
    @given(st.randoms(use_true_random=True), st.integers(1, 3), st.booleans())
    def run(random, size, trained):
        program = [(random.choice(STEPS), *(random.randrange(99) for _ in range(3))) for _ in range(8)]

        def chain(*inputs):
            values = [x * 1 for x in inputs]
            for step, a, b, n in program:
                values.append(step(values[-1 - a % 3], values[b % len(values)], n))
            return values[-1], torch.cat(values[-2].split(1, 1)[:9][::-1], 1)

        # Small whole numbers, so that sums are exact in any order and dtype.
        inputs = [torch.randint(9, (size, width)).float().requires_grad_(trained) for width in (9, 4, 6)]
        if trained and any(step is STEPS[-2] for step, *_ in program):
            inputs = [x.detach() for x in inputs]  # autograd refuses writes to some views
        gm = regroup(
            make_fx(chain, tracing_mode="fake")(*inputs), random.choice(["index_select", "split_cat"])
        )
        rewritten.append("regroup_0" in gm.code)
        results = []
        for function in (chain, gm):
            outputs = function(*inputs)
            ones = [(torch.arange(y.numel()) % 3 == 0).view(y.shape).to(y.dtype) for y in outputs]
            found = inputs[0].requires_grad and torch.autograd.grad(outputs, inputs, ones, allow_unused=True)
            results.append((outputs, found))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    run()
    assert sum(rewritten) > len(rewritten) / 2


KEYS = list("abcdefgh")
GROUPS = [list("fchae"), list("dgeb")]


@pytest.fixture
def torchrec():
    module = pytest.importorskip("torchrec")
    pytest.importorskip("torchrec.modules.regroup")
    return module


def keyed(torchrec, values, order=range(8)):
    parts = values.split(WIDTHS, 1)
    return torchrec.KeyedTensor.from_tensor_list([KEYS[at] for at in order], [parts[at] for at in order])


def by_operator(self, found):
    from torchrec.sparse.jagged_tensor import permute_multi_embedding

    return permute_multi_embedding([found], GROUPS)


def by_permutation(self, found):
    from torchrec.sparse.jagged_tensor import _fbgemm_permute_pooled_embs

    return _fbgemm_permute_pooled_embs([found], [list("fchae"), list("dgb")])


@pytest.mark.parametrize(
    "spelling",
    [
        lambda self, found: self.regroup([found]),
        lambda self, found: type(found).regroup([found], [list("fchae"), list("dgb")]),
        lambda self, found: type(found).regroup_as_dict([found], GROUPS, ["x", "y"]),
        lambda self, found: [torch.cat([found[key] for key in group], 1) for group in GROUPS],
        by_operator,
        by_permutation,
    ],
    ids=["module", "regroup", "regroup_as_dict", "indexing", "multi_embedding", "pooled_embs"],
)
def test_torchrec_regroups_disappear(torchrec, spelling):
    configs = [torchrec.EmbeddingBagConfig(9, w, key, feature_names=[key]) for key, w in zip(KEYS, WIDTHS)]
    model = Model(
        lambda self, batch: spelling(self, self.bags(batch)),
        bags=torchrec.EmbeddingBagCollection(configs),
        regroup=torchrec.modules.regroup.KTRegroupAsDict(GROUPS, ["x", "y"]),
    )
    batch = torchrec.KeyedJaggedTensor(KEYS, torch.randint(9, (24,)), lengths=torch.tensor([1, 0, 2] * 8))
    fused = check(model, batch)
    assert fates(fused) == ["lookup"] and not any("fbgemm" in name for name in operators(fused, batch))


def test_keys_are_bound_by_name_on_every_call(torchrec):
    def module():
        return torchrec.modules.regroup.KTRegroupAsDict(GROUPS, ["x", "y"], torchrec.DataType.BF16)

    values = torch.randn(5, sum(WIDTHS))
    expected = module()([keyed(torchrec, values)])
    inner = fxembed.transform(Model(lambda self, found: self.regroup(found), regroup=module()))
    for fused in (fxembed.transform(module()), pickle.loads(pickle.dumps(inner.regroup)), inner):
        for order in (range(8), ORDER, ORDER[::-1]):
            assert_close(fused(found := [keyed(torchrec, values, order)]), expected)
    assert copies(inner, found) == (1, 0)
    with pytest.raises(KeyError, match="'b'"):
        inner([keyed(torchrec, values, [0, *range(2, 8)])])
    assert "forward" not in vars(fxembed.restore(inner).regroup)


def test_an_order_held_in_tensors_may_change(torchrec):
    from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings

    model = model_of(lambda self, x: self.permute(torch.cat(rows(self, x), 1)), permute=None)
    plain, fused = twins(model)
    for order in (ORDER, ORDER[::-1]):
        plain.permute = fused.permute = PermutePooledEmbeddings(WIDTHS, order)
        assert_same(plain, fused, x := ids())
    assert copies(fused, x) == (1, 0) and not any("fbgemm" in name for name in operators(fused, x))
