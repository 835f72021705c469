"""For each rewrite: it happens, the results match, and a near miss is left alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxembed
from fxembed.ops.lookup import TableBatchedLookup

from ..helpers import Model, assert_close, assert_same, lookups, operators, tables, twins


def ids(*shape):
    return torch.randint(9, shape)


def check(forward, *args, **parts):
    """Compare with the plain model, and return the transformed one and the batched calls in its graph."""
    calls = []

    def collect(gm):
        calls[:] = [module for module in gm.modules() if isinstance(module, TableBatchedLookup)]

    parts = {"a": nn.Embedding(9, 4), "b": nn.Embedding(9, 4), **parts}
    plain, fused = twins(Model(forward, **parts), passes=[*fxembed.passes.DEFAULT, collect])
    assert_same(plain, fused, *args)
    if len(args) == 1:  # again with symbolic sizes
        assert_same(plain, fused, torch.cat([args[0], args[0][:1]]))
    return fused, calls


def test_every_kind_of_lookup_is_one_call(engine):
    def forward(self, x, values, offsets, weights):
        return (
            self.one(x),
            self.wide(x[:, 0].int()),
            self.one(x.view(2, 3, 3)[..., 1]),
            self.one(x[0, 0]),
            self.mean(values, offsets[:-1]),
            self.mean(x[:, 1:]),
            self.last(values.int(), offsets.int(), weights * self.scale),
            self.tied(x),
            F.embedding(x, self.matrix, padding_idx=-2),
            F.embedding_bag(x, weight=self.matrix, mode="sum", per_sample_weights=x * self.scale),
            self.frozen(x),
        )

    kernel, device = engine
    model = Model(
        forward,
        one=nn.Embedding(9, 1, padding_idx=2),
        wide=nn.Embedding(9, 2048, sparse=True),
        mean=nn.EmbeddingBag(9, 3, padding_idx=1),
        last=nn.EmbeddingBag(9, 10, mode="sum", include_last_offset=True, sparse=True),
        tied=nn.EmbeddingBag(9, 1, mode="sum"),
        matrix=nn.Parameter(torch.randn(9, 17)),
        frozen=nn.Embedding.from_pretrained(torch.randn(9, 5)),
        scale=nn.Parameter(torch.tensor(0.5)),
    )
    model.tied.weight = model.one.weight
    plain, fused = twins(model.to(device), kernel=kernel)
    args = [t.to(device) for t in (ids(6, 3), ids(7), torch.tensor([0, 2, 2, 7, 7]), torch.rand(7))]

    assert_same(plain, fused, *args)
    assert operators(fused, *args)["fxembed::lookup"] == 1
    assert {(t["fused"], t["kernel"]) for t in tables(fused).values()} == {(True, kernel)}
    assert set(tables(fused)) == {"one", "wide", "mean", "last", "tied", "matrix", "frozen"}


def test_an_unused_result_gives_its_table_no_gradient():
    fused, _ = check(lambda self, x: (self.a(x), self.b(x))[0], ids(5))
    assert fused.b.weight.grad is None


def test_a_dense_lookup_with_no_gradient_leaves_its_table_a_sparse_one():
    def forward(self, x):
        return self.a(x) * F.embedding(x // 2, self.a.weight).detach()

    fused, _ = check(forward, ids(5), a=nn.Embedding(9, 4, sparse=True))
    assert fused.a.weight.grad.is_sparse


def test_tables_of_another_dtype_get_their_own_call():
    def forward(self, x):
        return self.a(x), self.half_(x), self.b(x)

    _, calls = check(forward, torch.arange(4), half_=nn.Embedding(9, 4, dtype=torch.bfloat16))
    assert [call.names for call in calls] == [["a", "b"], ["half_"]]


def test_a_lookup_that_needs_another_comes_in_a_later_call():
    def forward(self, x):
        first = self.a(x)
        return self.b(first.argmax(1)) + first + self.b(x)

    fused, calls = check(forward, ids(5))
    assert [call.names for call in calls] == [["a", "b"], ["b"]]
    assert "depend on an earlier lookup" in str(fxembed.explain(fused))


def test_lookups_are_batched_across_layers_with_side_effects():
    def forward(self, x):
        left = F.dropout(self.norm(self.a(x[:, 0])).relu_())
        return left, F.dropout(self.norm(self.b(x[:, 1] % 5))), self.norm(x[:, :1].float().expand(-1, 4))

    assert len(check(forward, ids(6, 2), norm=nn.BatchNorm1d(4))[1]) == 1


def test_random_numbers_are_drawn_in_the_same_order():
    def forward(self, x):
        return F.dropout(self.a(x)), self.b(torch.randint_like(x, 9)), torch.rand(3)

    assert len(check(forward, ids(6))[1]) == 2


def write_by_operator(x):
    x += 1


def write_by_index(x):
    x[0] = 7


def write_through_a_view(x):
    x[1:].clamp_(max=2)


def write_by_out(x):
    torch.add(x, 1, out=x)


def write_through_data(x):
    x.data.zero_()


@pytest.mark.parametrize(
    "write", [write_by_operator, write_by_index, write_through_a_view, write_by_out, write_through_data]
)
def test_ids_that_change_between_lookups(write):
    def forward(self, x):
        before = self.a(x).detach()
        write(x)
        return before + self.a(x) * 2 + self.b(x)

    check(forward, torch.arange(1, 7))


def test_inputs_that_overlap_only_in_a_later_call():
    def forward(self, x, y):
        before = self.a(y).detach()
        x.add_(1)
        return before + 2 * self.a(y)

    plain, fused = twins(Model(forward, a=nn.Embedding(9, 4)))
    fused(torch.arange(4), torch.arange(4))
    first, second = torch.arange(4), torch.arange(4)
    assert_close(fused(first, first[:]), plain(second, second[:]))


def test_a_table_that_changes_between_lookups():
    def forward(self, x):
        before = self.a(x)
        self.a.weight.data.mul_(0.5)
        return before + 2 * self.a(x)

    check(forward, ids(5))


def test_a_lookup_under_no_grad_is_kept_apart():
    def forward(self, x):
        with torch.no_grad():
            target = self.a(x)
        return self.a(x) * target + self.b(x)

    assert [len(call.lookups) for call in check(forward, ids(5))[1]] == [1, 2]


def test_enable_grad_does_not_undo_inference_mode():
    def forward(self, x):
        with torch.enable_grad():
            return self.a(x)

    plain, fused = twins(Model(forward, a=nn.Embedding(9, 4)))
    with torch.inference_mode():
        assert fused(x := ids(5)).requires_grad == plain(x).requires_grad


def test_a_repeated_lookup_is_done_once():
    def forward(self, x):
        return self.a(x[:, 0].long()).sin() + self.a(x[:, 0].long()).cos() + self.a(x[:, 1].long())

    assert len(check(forward, ids(5, 2).float())[1][0].lookups) == 2


def test_a_repeated_join_of_repeated_lookups_is_written_once():
    def forward(self, x):
        first, second = (torch.cat([t(x).unsqueeze(1) for t in (self.a, self.b)], 1) for _ in range(2))
        return first.sum(1) * second.square().sum(1)

    (call,) = check(forward, ids(5))[1]
    assert (len(call.lookups), len(call.outputs)) == (2, 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x).mul_(2) + self.a(x),
        lambda self, x: F.relu(self.a(x), True) + self.a(x),
        lambda self, x: (self.a(x), self.a(x)),
        lambda self, x: F.embedding(x, self.a.weight, 1) + F.embedding(x, self.a.weight, 2),
        lambda self, x: self.a((x * 1.0).long()) + self.a(x.flip(0)),
    ],
    ids=["written", "written by an option", "returned", "other padding", "other ids"],
)
def test_near_repeats_are_done_twice(forward):
    assert len(check(forward, torch.arange(5))[1][0].lookups) == 2


def test_a_hook_on_one_of_two_repeats():
    def forward(self, x):
        first, second = self.a(x), self.a(x)
        first.register_hook(lambda gradient: gradient * 3)
        return first + second.sin()

    check(forward, ids(5))


@pytest.mark.parametrize(
    "hooked",
    [
        lambda self, x: self.a(x),
        lambda self, x: torch.cat([self.a(x), self.a(x % 2)], 1),
        lambda self, x: torch.cat(torch.cat([self.a(x), self.a(x % 2)], 1).split(4, 1)[::-1], 1),
    ],
    ids=["lookup", "join", "regroup"],
)
def test_a_hook_on_a_result_that_the_loss_does_not_use_is_not_called(hooked):
    def forward(self, x):
        hooked(self, x).register_hook(lambda gradient: gradient * 3)
        return self.b(x)

    fused, (call,) = check(forward, ids(5))
    assert call.names == ["a", "b"] and fused.a.weight.grad is None


JOINED = {
    "cat": lambda self, x: torch.cat([self.a(x[:, 0]), self.narrow(x[:, 1]), self.bag(x)], dim=-1),
    "stack": lambda self, x: torch.stack([self.a(x[:, 0]), self.b(x[:, 1])], 1),
    "stack first": lambda self, x: torch.stack((self.a(x), self.b(x))),
    "rows": lambda self, x: torch.cat([self.a(x[:, 0]), self.b(x[:2, 1])]),
    "unsqueezed": lambda self, x: torch.cat([self.a(x[:, 0]).unsqueeze(1), self.b(x[:, 1])[:, None]], 1),
    "sequences": lambda self, x: torch.cat([self.a(x), self.b(x[:, :1]), self.b(x[:, :0])], 1),
    "sequence widths": lambda self, x: torch.concat([self.a(x), self.narrow(x)], 2),
    "flattened": lambda self, x: torch.hstack([self.a(x).flatten(1), self.narrow(x).view(len(x), -1)]),
    "changed later": lambda self, x: torch.cat([self.a(x), self.b(x)], 1).relu_(),
}


@pytest.mark.parametrize("forward", JOINED.values(), ids=JOINED)
def test_the_kernel_writes_the_joined_layout(forward):
    fused, (call,) = check(forward, x := ids(5, 3), narrow=nn.Embedding(9, 3), bag=nn.EmbeddingBag(9, 2))
    assert len(call.outputs) == 1
    assert operators(fused, x)["aten::cat"] == 0
    for size in (1,) if forward is JOINED["flattened"] else (0, 1):  # torch refuses `view(0, -1)`
        assert_close(fused(x[:size]), forward(fused, x[:size]))


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_other_tensors_between_lookups(join):
    def forward(self, x):
        return join([self.a(x), self.b(x), self.a(x % 2).sin(), self.a(x % 3), self.b(x % 3)], 1)

    assert sorted(len(output.lookups) for output in check(forward, ids(5))[1][0].outputs) == [1, 2, 2]


def used_twice(self, x):
    rows = self.a(x)
    return torch.cat([rows, self.b(x)], 1), rows.sin()


def joined_without_grad(self, x):
    rows = [self.a(x), self.b(x)]
    with torch.no_grad():
        return torch.cat(rows, 1)


def reshaped_without_grad(self, x):
    a, b = self.a(x), self.b(x)
    with torch.no_grad():
        b = b.unsqueeze(1)
    return torch.cat([a.unsqueeze(1), b], 1)


@pytest.mark.parametrize(
    "forward",
    [
        used_twice,
        reshaped_without_grad,
        joined_without_grad,
        lambda self, x: torch.cat([self.a(x), self.b(x)], 1).unsqueeze_(0),
        lambda self, x: torch.stack([self.a(x), self.b(x)], -1),
        lambda self, x: torch.cat([self.a(x).t(), self.b(x).t()], 1),
        lambda self, x: torch.cat([self.a(x)[:, :2], self.b(x)[:, 2:]], 1),
        lambda self, x: torch.cat([self.a(x).view(-1, 2), self.b(x).view(-1, 2)], 1),
    ],
    ids=[
        "used twice",
        "a view under no_grad",
        "no_grad",
        "reshaped in place",
        "interleaved",
        "transposed",
        "sliced",
        "rows cut in two",
    ],
)
def test_near_joins_are_left_alone(forward):
    assert len(check(forward, ids(5))[1][0].outputs) == 2


class Doubled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def hooked():
    table = nn.Embedding(9, 4)
    table.register_forward_hook(lambda module, args, output: output + 1)
    return table


def transposed():
    table = nn.Embedding(9, 4)
    table.weight = nn.Parameter(torch.randn(4, 9).t())
    return table


def parametrized():
    return torch.nn.utils.parametrize.register_parametrization(nn.Embedding(9, 4), "weight", nn.Tanh())


UNCOVERED = {
    "max_norm": lambda: nn.Embedding(9, 4, max_norm=0.5),
    "scale_grad_by_freq": lambda: nn.Embedding(9, 4, scale_grad_by_freq=True),
    "mode='max'": lambda: nn.EmbeddingBag(9, 4, mode="max"),
    "float64": lambda: nn.Embedding(9, 4, dtype=torch.float64),
    "own forward": lambda: Doubled(9, 4),
    "hook": hooked,
    "contiguous": transposed,
    "computed": parametrized,
}


@pytest.mark.parametrize("reason", UNCOVERED)
def test_what_is_not_covered_runs_as_before_and_says_why(reason):
    fused, _ = check(
        lambda self, x: (self.a(x), self.odd(x), self.b(x)), x := ids(5, 2), odd=UNCOVERED[reason]()
    )
    assert lookups(fused, x) == (1, 1)
    report = tables(fused)
    assert report["a"]["fused"] and not report["odd"]["fused"] and reason in report["odd"]["reason"]
    with pytest.raises(RuntimeError, match=f"odd: .*{reason}"):
        fxembed.transform(fused, strict=True)(x)


def test_a_subclass_that_keeps_the_forward_is_fused():
    class Initialised(nn.Embedding):
        def reset_parameters(self):
            nn.init.uniform_(self.weight)

    fused, _ = check(lambda self, x: self.a(x) + self.b(x), x := ids(5), a=Initialised(9, 4))
    assert lookups(fxembed.transform(fused, strict=True), x) == (1, 0)


def test_a_table_tied_to_one_that_rescales_it():
    a, capped = nn.Embedding(9, 4), nn.Embedding(9, 4, max_norm=0.5)
    capped.weight = a.weight
    check(lambda self, x: self.a(x) + self.capped(x) + self.a(x) + self.b(x), ids(5), a=a, capped=capped)


def test_a_lookup_that_is_kept_from_dynamo_is_reported():
    def forward(self, x):
        return torch.compiler.disable(lambda: self.a(x))() + self.b(x)

    fused, _ = check(forward, x := ids(5))
    assert "outside the captured graphs" in tables(fused)["a"]["reason"]
    with pytest.raises(RuntimeError, match="outside the captured graphs"):
        fxembed.transform(fused, strict=True)(x)


def test_an_error_in_a_users_pass_reaches_the_user():
    def broken(gm):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fxembed.transform(nn.Embedding(9, 4), passes=[broken])(ids(3))
