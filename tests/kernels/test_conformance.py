"""One suite for every back end, against torch's own operators in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxembed import kernels
from fxembed.kernels.interface import ROW_RULES, SWEEP_RULES, TABLE_DTYPES, Pooling, Rule, Settings, Target

from .cases import Case, Spec, assert_near

NONE, SUM, MEAN = Pooling
SHAPES = [(11, 1), (7, 3), (40, 10), (300, 16), (9, 17), (23, 128)]
EVERYTHING = [
    Spec(0, NONE),
    Spec(1, MEAN, padding=2),
    Spec(2, SUM, weighted=True, padding=5, last_offset=True),
    Spec(3, NONE, run=3, id_dtype=torch.int32),
    Spec(3, MEAN, size=4, id_dtype=torch.int32),
    Spec(4, NONE, padding=3),
    Spec(4, SUM, size=2, weighted=True, run=2),
    Spec(5, MEAN, id_dtype=torch.int32, last_offset=True),
    Spec(5, SUM, size=1),
]
DTYPES = pytest.mark.parametrize("dtype", TABLE_DTYPES, ids=str)
RULES = pytest.mark.parametrize("rule", ROW_RULES, ids=lambda rule: rule.name)


@pytest.fixture
def backend(engine):
    return kernels.choose(*engine, torch.float32).backend


@pytest.fixture
def device(engine):
    return engine[1]


def check(backend, case, scale=1.0):
    """Outputs, row gradients and the gradients of per-sample weights; and that the inputs are only read."""
    given = [t for part in case.inputs for t in part if t is not None] + case.output_gradients
    before = [t.clone() for t in given]
    outputs, table_gradients, weight_gradients = case.expected()

    bags = backend.pack(case.layout, case.inputs)
    for actual, expected in zip(backend.lookup(bags, case.tables), outputs, strict=True):
        assert actual.dtype == case.layout.dtype
        assert_near(actual, expected, scale)
    if any(bags.weighted):
        actual = backend.weight_gradients(backend.gather(bags, case.output_gradients), case.tables)
        for index, expected in enumerate(weight_gradients):
            if expected is not None:
                assert_near(actual[slice(*bags.id_starts[index : index + 2])], expected.flatten(), scale)
    sums = [torch.zeros_like(table, dtype=torch.float32) for table in case.tables]
    backend.update(Rule.SGD, [Target(s, p, Settings(lr=-1)) for s, p in zip(sums, case.backward(backend))])
    for actual, expected in zip(sums, table_gradients):
        assert_near(actual, expected, scale)
    assert all(torch.equal(a, b) for a, b in zip(given, before))


@DTYPES
@pytest.mark.parametrize("joined", [False, True])
def test_every_kind_of_feature_in_one_call(backend, device, dtype, joined):
    check(backend, Case(SHAPES, EVERYTHING, device, dtype=dtype, joined=joined))


@pytest.mark.parametrize("width", [1, 3, 10, 64, 200, 1280, 2048])
def test_any_width(backend, device, width):
    specs = [Spec(0, MEAN), Spec(0, NONE), Spec(0, SUM, weighted=True)]
    check(backend, Case([(19, width)], specs, device, batch=5, joined=True), scale=1 + width**0.5 / 4)


def test_wide_rows_in_a_large_batch(backend, device):
    if backend.name == "triton" and device.type == "cpu":
        pytest.skip("too slow for the interpreter")
    shapes = [(19, 1023), (19, 1280), (19, 2048)]
    check(backend, Case(shapes, [Spec(at, size=1) for at in range(3)], device, batch=4100), scale=15)


@pytest.mark.parametrize("batch", [0, 1])
def test_tiny_batches(backend, device, batch):
    check(backend, Case(SHAPES, EVERYTHING, device, batch=batch, joined=True))


def test_a_feature_whose_bags_are_all_empty(backend, device):
    check(backend, Case([(5, 4), (5, 4)], [Spec(0, MEAN, size=0), Spec(1, SUM)], device))


def test_a_sum_of_unpooled_rows_counts_the_padding_row_but_does_not_train_it(backend, device):
    case = Case(
        [(4, 5)], [Spec(0, NONE, size=3, padding=1), Spec(0, NONE, size=6, padding=1, weighted=True)], device
    )
    outputs, (gradient,), _ = case.expected()
    for actual, expected in zip(backend.lookup(backend.pack(case.layout, case.inputs), case.tables), outputs):
        assert_near(actual, expected)
    total = torch.zeros_like(case.tables[0])
    backend.update(Rule.SGD, [Target(total, case.backward(backend)[0], Settings(lr=-1))])
    assert_near(total, gradient)


def test_a_hot_id_in_a_big_table(backend, device):
    specs = [Spec(0, SUM, size=9, hot=True), Spec(0, NONE, hot=True), Spec(1, MEAN, hot=True)]
    check(backend, Case([(70_000, 8), (3, 8)], specs, device, batch=300), scale=20)


def test_inputs_and_gradients_with_any_strides(backend, device):
    def spread(tensor):
        return None if tensor is None else torch.stack([tensor, tensor + 1], -1)[..., 0]

    case = Case(SHAPES, EVERYTHING, device)
    for tensors in case.inputs:
        tensors[:] = map(spread, tensors)
    case.inputs.ids[3] = case.inputs.ids[3].view(13, 3, 1).transpose(0, 2).contiguous().transpose(0, 2)
    case.inputs.ids[4] = case.inputs.ids[4].t().contiguous().t()
    gradients = case.output_gradients
    gradients[1] = gradients[1][:1, :1].expand_as(gradients[1])
    gradients[2] = gradients[2].t().contiguous().t()
    gradients[3] = torch.cat([gradients[0], gradients[3]], 1)[:, 1:]
    gradients[7] = gradients[7][:1].expand_as(gradients[7])
    check(backend, case)


def test_tables_at_odd_addresses(backend, device):
    tables = [torch.randn(20 * 16 + 1, device=device)[1:].view(20, 16)]
    check(backend, Case([(20, 16)], [Spec(0, SUM), Spec(0, NONE)], device, tables=tables))


def test_an_output_without_a_gradient(backend, device):
    case = Case([(9, 4), (9, 4)], [Spec(0, SUM), Spec(1, MEAN)], device)
    expected = case.expected()[1][1]
    case.output_gradients[0] = None
    total = torch.zeros_like(case.tables[1])
    backend.update(Rule.SGD, [Target(total, case.backward(backend)[1], Settings(lr=-1))])
    assert_near(total, expected)


def test_padding_and_unused_rows_may_hold_anything(backend, device):
    case = Case([(3, 4)], [Spec(0, MEAN, padding=0), Spec(0, SUM, padding=0, weighted=True)], device)
    expected = case.expected()[0]
    case.tables[0][0] = float("nan")
    for actual, wanted in zip(backend.lookup(backend.pack(case.layout, case.inputs), case.tables), expected):
        assert_near(actual, wanted)


@st.composite
def specs(draw):
    pooling = draw(st.sampled_from(Pooling))
    return Spec(
        draw(st.integers(0, 1)),
        pooling,
        size=draw(st.none() | st.integers(1, 40)),
        padding=draw(st.integers(-1, 1)),
        weighted=pooling == SUM and draw(st.booleans()),
        last_offset=draw(st.booleans()),
        run=draw(st.integers(1, 3)),
    )


@settings(max_examples=15)
@given(
    shapes=st.lists(st.tuples(st.integers(2, 3000), st.integers(1, 40)), min_size=2, max_size=2),
    features=st.lists(specs(), min_size=1, max_size=4),
    batch=st.integers(0, 20),
    joined=st.booleans(),
)
def test_random_calls(backend, device, shapes, features, batch, joined):
    check(backend, Case(shapes, features, device, batch=batch, joined=joined), scale=10)


def make_state(rule, table, dtype):
    full, row = table.shape, table.shape[:1]
    shapes = [full] * [0, 1, 0, 2, 1, 1, 1, 3, 2, 3][rule] + [row] * ("ROW_WISE" in rule.name)
    state = [torch.rand(shape).add(0.1).to(table.device, dtype) for shape in shapes]
    if rule == Rule.CENTERED_RMSPROP:
        state[0] += 2  # a mean of squares is above the square of the mean
    return tuple(state)


def stepped(rule, s, weight, state, gradient, occurring):
    """The formulas of `Rule`, on whole tables in float64."""
    w, state = weight.cpu().double(), [t.cpu().double().view(len(weight), -1) for t in state]
    g = s.sign * gradient + s.l2 * w
    square = (g * g).mean(1, keepdim=True) if "ROW_WISE" in rule.name else g * g
    if rule == Rule.SGD:
        new, step = [], g
    elif "ADAGRAD" in rule.name:
        new = [state[0] + square]
        step = g / (new[0].sqrt() + s.eps)
    elif rule in (Rule.MOMENTUM, Rule.NESTEROV):
        new = [s.momentum * state[0] + s.rate1 * g]
        step = new[0] if rule == Rule.MOMENTUM else g + s.momentum * new[0]
    elif "RMSPROP" in rule.name:
        v, mean = state[0].lerp(square, s.rate2), [a.lerp(g, s.rate2) for a in state[1 + bool(s.momentum) :]]
        step = g / ((v - sum(a * a for a in mean)).sqrt() + s.eps)
        step = s.momentum * state[1] + step if s.momentum else step
        new = [v, *[step] * bool(s.momentum), *mean]
    else:
        new = [(1 - s.rate1) * state[0] + s.rate1 * g, (1 - s.rate2) * state[1] + s.rate2 * square]
        new += [largest.maximum(new[1]) for largest in state[2:]]
        step = new[0] / (new[-1].sqrt() + s.eps)
    pairs = zip([s.shrink * w - s.lr * step, *new], [w, *state])
    return [torch.where(occurring[:, None], after, before).squeeze(1) for after, before in pairs]


def check_update(backend, cases, rule, state_dtype, alike=False, all_rows=False):
    tables = cases[0].tables
    pieces = [case.backward(backend) for case in cases]
    gradients = [case.expected()[1] for case in cases]
    targets, expected = [], []
    for t, table in enumerate(tables):
        decay = {"l2": 0.1 * (t % 3 == 1), "shrink": 1 - 0.1 * (t % 3 == 2), "sign": -1.0 if t == 3 else 1.0}
        s = Settings(lr=0.1 + t / 10, eps=0.05, rate1=0.1, rate2=0.3, **decay)
        s = Settings(0.1, 0.05, 0.1, 0.3) if alike else s
        state, gradient = make_state(rule, table, state_dtype), sum(g[t] for g in gradients)
        if "RMSPROP" in rule.name and t % 2:
            state = state[::2]
        elif rule >= Rule.MOMENTUM:
            s = s._replace(momentum=0.8)
        targets.append(Target(table, [piece for p in pieces for piece in p[t]], s, state))
        if all_rows and t % 2:
            slopes, w = [0.1 * (t > 1), 0.2, 0.3 * (t > 3), 0.05 * (t > 3)], table.cpu().double()
            dense = torch.randn_like(table) if t > 1 else None
            targets[-1] = targets[-1]._replace(dense=dense, slopes=slopes)
            gradient = gradient + sum(c * w.sign() * w.abs() ** k for k, c in enumerate(slopes))
            gradient = gradient + (0 if dense is None else dense.cpu())
        occurring = torch.stack([case.occurring(t) for case in cases]).any(0) | all_rows
        expected.append(stepped(rule, s, table, state, gradient, occurring))
    (backend.sweep if all_rows else backend.update)(rule, targets)
    for target, wanted in zip(targets, expected):
        for actual, value in zip([target.weight, *target.state], wanted, strict=True):
            assert_near(actual.squeeze(-1), value)


@RULES
@DTYPES
def test_each_row_is_updated_once_with_its_summed_gradient(backend, device, rule, dtype):
    # A CPU kernel is compiled for each rule, dtype and class of widths. Each pair of the three is covered.
    every_width = dtype == torch.float32 or rule == Rule.ROW_WISE_ADAM or backend.name != "cpu"
    shapes = [(rows, width if every_width else min(width, 7)) for rows, width in SHAPES]
    first = Case(shapes, EVERYTHING, device, dtype=dtype, joined=True)
    second = Case(shapes, EVERYTHING[2:6], device, batch=4, dtype=dtype, tables=first.tables)
    check_update(backend, [first, second], rule, torch.float32)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [*((rule, torch.float32) for rule in SWEEP_RULES), *zip([Rule.AMSGRAD, Rule.MOMENTUM], TABLE_DTYPES[1:])],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_sweep_moves_every_row(backend, device, rule, dtype):
    check_update(backend, [Case(SHAPES, EVERYTHING, device, dtype=dtype)], rule, dtype, all_rows=True)


def test_a_sweep_with_hot_rows_or_no_rows(backend, device):
    case = Case([(6, 40), (500, 8)], [Spec(0, MEAN), Spec(1, MEAN, size=64, hot=True)], device, batch=17)
    check_update(backend, [case], Rule.SGD, torch.float32, all_rows=True)
    weight, dense = torch.randn(2, 50, 12, device=device)
    expected = weight - dense
    backend.sweep(Rule.SGD, [Target(weight, [], Settings(1.0), dense=dense)])
    assert_near(weight, expected.cpu().double())


@pytest.mark.parametrize("rule", [Rule.ADAGRAD, Rule.ADAM], ids=lambda rule: rule.name)
@pytest.mark.parametrize("dtype", TABLE_DTYPES[1:], ids=str)
def test_state_in_the_tables_own_dtype(backend, device, rule, dtype):
    check_update(backend, [Case(SHAPES[1:4], [Spec(0), Spec(1), Spec(2)], device, dtype=dtype)], rule, dtype)


@RULES
def test_tables_with_the_same_shape_and_settings(backend, device, rule):
    case = Case([(30, 8)] * 3, [Spec(0), Spec(1, MEAN), Spec(2, NONE)], device)
    check_update(backend, [case], rule, torch.float32, alike=True)


@RULES
def test_updates_of_wide_and_hot_rows(backend, device, rule):
    specs = [Spec(0, MEAN), Spec(1, MEAN, size=64, hot=True)]
    check_update(backend, [Case([(6, 2048), (50, 8)], specs, device, batch=17)], rule, torch.float32)


def test_updates_repeat_bit_for_bit(backend, device):
    case = Case([(500, 16)], [Spec(0, SUM, size=20, hot=True, weighted=True)], device, batch=200)
    results = []
    for _ in range(3):
        table = case.tables[0].clone()
        backend.update(Rule.SGD, [Target(table, case.backward(backend)[0], Settings(lr=0.1))])
        results.append(table)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("dtype", TABLE_DTYPES[1:], ids=str)
@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20])
def test_stochastic_rounding_is_unbiased_and_seeded(backend, device, dtype, start):
    case = Case([(64, 128)], [Spec(0, NONE)], device, batch=64, dtype=dtype)
    case.inputs.ids[0] = torch.arange(64, device=device)
    case.output_gradients[0].fill_(1)
    value = torch.tensor(start, dtype=dtype)
    gap = float(torch.nextafter(value, value * 2).double() - start)

    def step(seed, fraction=0.25):
        table = torch.full_like(case.tables[0], start)
        backend.update(
            Rule.SGD, [Target(table, case.backward(backend)[0], Settings(-gap * fraction), (), seed)]
        )
        return (table.double() - start) / gap

    moved = step(seed=1)
    assert set(moved.unique().tolist()) == {0, 1}
    assert abs(moved.mean() - 0.25) < 0.02
    assert moved.mean(0).min() > 0 and moved.mean(1).min() > 0
    assert torch.equal(moved, step(seed=1)) and not torch.equal(moved, step(seed=2))
    assert not step(seed=0).any() and not step(seed=1, fraction=0).any()


def raises_and_changes_nothing(backend, case, error, match):
    before = [table.clone() for table in case.tables]
    with pytest.raises(error, match=match):
        pieces = case.backward(backend)
        backend.update(Rule.SGD, [Target(t, p, Settings(lr=1)) for t, p in zip(case.tables, pieces)])
        backend.check()
    assert all(torch.equal(a, b) for a, b in zip(case.tables, before))
    check(backend, Case([(5, 4)], [Spec()], case.device))  # and the back end goes on working


@pytest.mark.parametrize("bad", [-1, 7, 2**32 + 1, -(2**62)])
@pytest.mark.parametrize("pooling", Pooling, ids=lambda pooling: pooling.name)
def test_a_bad_id_is_named(backend, device, pooling, bad):
    case = Case([(11, 4), (7, 4)], [Spec(0), Spec(1, pooling, size=2)], device)
    case.inputs.ids[1].view(-1)[5] = bad
    raises_and_changes_nothing(backend, case, IndexError, f"{bad} is out of range for table 'table1'")


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 3], "the first is 1"),
        ([-5, 2, 3], "the first is -5"),
        ([0, 3, 2], r"offsets\[2\] is 2"),
        ([0, -(2**40), 2], f"is {-(2**40)}"),
        ([0, 2, 2**40], f"is {2**40}"),
        ([0, 1, 2, 5], "the last is 5"),
        ([0, 1, 2, 7], "is 7, but there are only 6"),
    ],
)
def test_bad_offsets_are_named(backend, device, offsets, message):
    case = Case([(11, 4), (7, 4)], [Spec(0), Spec(1, MEAN)], device, batch=3)
    case.inputs.ids[1] = torch.arange(6, device=device)
    case.inputs.offsets[1] = torch.tensor(offsets, device=device)
    raises_and_changes_nothing(backend, case, ValueError, f"table 'table1'.*{message}")
