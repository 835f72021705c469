"""Writing a random model: its lookups, and what it does with their results."""

from dataclasses import dataclass

import torch

from .batches import DENSE, FIELDS, IDS
from .program import Program
from .tables import Table, add_tables, look_up


@dataclass
class Written:
    source: str
    tables: list[Table]
    exact: bool  # whether nothing is in 16 bits
    tolerance: float  # of an element's error, as a share of its tensor's largest
    entry: str  # "forward"; "loss", a method that nobody names; or "outside" of any method

    def call(self, model, *batch):
        if self.entry == "outside":
            return type(model).forward(model, *batch)
        return model.loss(*batch) if self.entry == "loss" else model(*batch)

    def by_weight(self):
        owners = dict.fromkeys(table.owner for table in self.tables)
        return [[table for table in self.tables if table.owner == owner] for owner in owners]

    def modules(self):
        """The first table of each weight that a module has."""
        modules = ([table for table in tables if table.kind != "Parameter"] for tables in self.by_weight())
        return [tables[0] for tables in modules if tables]


class Writer(Program):
    def __init__(self, random, on_ranks):
        super().__init__(random)
        self.on_ranks = on_ranks
        self.ids, self.lookups, self.jagged = [], [], None  # variables, expressions, and a variable
        self.broken = False  # whether there may be a graph break so far
        self.dtypes = ["float32"] * 3 + ["float64"] * (self.chance(0.05) and not on_ranks)
        if self.chance(0.12):
            self.dtypes = [self.pick("bfloat16", "float16"), *["float32"] * self.chance(0.5)]
        # Next to a threshold, 16 bits would round the twins apart.
        self.exact = not any(dtype.endswith("16") for dtype in self.dtypes)
        self.add_part("self.scale = nn.Parameter(torch.tensor(0.75))")
        self.tables = add_tables(self, self.pick(1, 2, 2, 3, 3, 4, 5), self.dtypes, on_ranks)

    def feature(self, dims=None):
        return next(iter(self.some(self.having(dims), 1)), None) or look_up(self, self.pick(*self.tables))


def write_model(random, on_ranks=False):
    p = Writer(random, on_ranks)
    moves = random.choices(list(_MOVES), list(_MOVES.values()), k=p.pick(1, 2, 3, 4, 6, 8))
    pending = list(p.tables)
    for move in moves:
        while pending and p.chance(0.7):
            look_up(p, pending.pop())
        move(p)
    for table in pending:
        look_up(p, table)
    for move in (_index, _index, _regularise, _score):
        if p.chance(0.3):
            move(p)
    entry = p.pick("forward", "forward", "loss", "loss", "outside")
    names = p.features + p.totals
    outputs = [name for name in names if p.chance(0.07 if p.is_used(name) else 0.93)] or names[-1:]
    epsilon = max(torch.finfo(getattr(torch, dtype)).eps for dtype in p.dtypes)
    return Written(
        p.source(outputs, "loss" if entry == "loss" else "forward"),
        p.tables,
        p.exact,
        2e-5 if p.exact else 8 * epsilon,
        entry,
    )


def _another_lookup(p):
    look_up(p, p.pick(*p.tables))


def _repeat(p):
    if p.lookups:
        for _ in range(p.pick(1, 1, 2)):
            p.let(p.pick(*p.lookups) + p.pick("", ".sin()", ".cos()"))


def _keep_ids(p):
    p.ids.append(
        p.let(p.pick("ids[:, 0]", "ids[:, 1].clone()", "seq.clone()", "seq // 2", "ids[:, 2:]"), "i")
    )


def _ids_from_rows(p):
    if p.exact and (name := p.feature()):
        # Rounded, so that sums in another order do not tie differently.
        rows = f"({name}.detach().flatten(1) * 3.7 + 0.31).long()"
        p.ids.append(p.let(p.pick(f"{rows}[:, 0] % {IDS}", f"{rows}[:, :3] % {IDS}"), "i"))
        _another_lookup(p)


def _write_ids(p):
    if not p.ids or p.chance(0.3):
        _keep_ids(p)
    name = p.pick(*p.ids, *p.ids, "ids", "seq", "values")
    if p.chance(0.6):  # autograd keeps ids, so torch allows a write only after a lookup that is not trained
        table = p.pick(*p.tables)
        p.let(f"F.embedding({name}, {table.weight}).detach()")
    writes = [
        "{0}.clamp_(min=2)",
        "{0} //= 2",
        "{0}[1:].bitwise_xor_(5)",
        "{0}[::2] = 1",
        "{0}.add_(3).fmod_(7)",
    ]
    p.add(p.pick(*writes, "torch.bitwise_xor({0}, 3, out={0})").format(name))
    _another_lookup(p)


def _write_rows(p):
    name, other = p.feature(), p.feature()
    writes = [
        "{0}.mul_(0.5)",
        "{0} += 1",
        "{0}[..., 0] = 0.25",
        "{0}[:, :1].neg_()",
        "{0}.unsqueeze_(1)",
        "{0}.transpose_(1, -1)",
        "{0} -= {1}.flatten(1)[:, 0].view(-1" + ", 1" * (p[name].dim() - 1) + ").clone()",
        "{0}.data.mul_(2)",
        *["F.leaky_relu({0}, inplace=True)"] * p.exact,
    ]
    if p.add(p.pick(*writes).format(name, other)):
        p.let(p.pick(name, name, f"{name} * 2"))


def _reshaped(p, name):
    shape = p[name].shape
    return p.pick(
        f"{name}.flatten(1)",
        f"{name}.unsqueeze({p.pick(1, -1)})",
        f"{name}[:, None]",
        f"{name}.reshape(-1, {p[name][0].numel()})",
        f"{name}.unflatten(-1, ({p.pick(*[n for n in (1, 2, 3, 4) if shape[-1] % n == 0])}, -1))",
        f"{name}.transpose(1, -1)",
        f"{name}.permute(0, {', '.join(map(str, p.random.sample(range(1, len(shape)), len(shape) - 1)))})",
        f"{name}[..., {p.random.randrange(shape[-1])}:]",
        f"{name}[:, ::2]",
        f"{name}.narrow(1, 0, {p.random.randint(1, shape[1])})",
        f"{name}.{p.pick('clone', 'contiguous', 'float', 'detach')}()",
        f"{name}.to(torch.{p.pick(*p.dtypes)})",
    )


def _reshape(p):
    p.let(_reshaped(p, p.feature()))


def _flat(p, name):
    return name if p[name].dim() == 2 else f"{name}.flatten(1)"


def _join(p):
    while len(p.features) < 2:
        _another_lookup(p)
    names = p.some(p.features, p.random.randint(2, 5))
    alike = [name for name in p.features if p[name].shape == p[names[0]].shape]
    if len(alike) > 1 and p.chance(0.6):
        items, dims = ", ".join(p.some(alike, 4)), p[names[0]].dim()
        return p.let(f"torch.{p.pick('cat', 'stack')}([{items}], {p.random.randrange(-1, dims)})")
    items = [_flat(p, name) for name in names]
    if p.chance(0.25):
        items.insert(p.random.randrange(len(items)), p.pick("dense", items[0]))
    return p.let(
        p.pick("torch.cat([{}], 1)", "torch.cat([{}], dim=-1)", "torch.hstack([{}])").format(", ".join(items))
    )


def _join_lookups(p):
    """Of fresh results, which nothing else uses."""
    names = [look_up(p, p.pick(*p.tables), pooled=True) for _ in range(p.random.randint(2, 4))]
    names = [name for name in names if name in p.features]
    p.features = [name for name in p.features if name not in names or p.chance(0.1)]
    forms = ["torch.stack([{}], 1)", "torch.stack([{}])", "torch.cat([{}])"]
    if not p.let(p.pick(*forms).format(", ".join(names))):
        p.let(f"torch.cat([{', '.join(_flat(p, name) for name in names)}], 1)")


def _regroup(p):
    """Join features, cut them apart, and join the pieces in groups."""
    if p.chance(0.7):
        names = [look_up(p, p.pick(*p.tables), pooled=True) for _ in range(p.random.randint(1, 3))]
        names = [name for name in names if name in p.features] + p.some(p.features, p.pick(0, 1, 2, 3))
    else:
        names = p.some(p.features, 4)
    items = [_flat(p, name) for name in dict.fromkeys(names)] + ["dense"] * p.chance(0.2)
    if not items or not (joined := p.let(f"torch.cat([{', '.join(items)}], 1)")):
        return
    p.features = [name for name in p.features if name not in (*names, joined) or p.chance(0.15)]
    pieces, stackable = _cut(p, joined, [p[item].shape[1] for item in items])
    count = p.pick(1, 2, 2, 3)
    groups = [[] for _ in range(count)]
    for piece in p.random.sample(pieces, len(pieces)):
        for group in p.random.sample(groups, min(count, p.pick(0, *[1] * 8, 2))):
            group.append(piece)
    for group in filter(None, groups):
        join = "stack" if stackable and p.chance(0.4) else "cat"
        cast = f".to(torch.{p.pick(*p.dtypes)})" * p.chance(0.15)
        p.let(f"torch.{join}([{', '.join(group)}], 1){cast}")
        if p.chance(0.1):
            p.add(f"{p.pick(joined, *group)}.data.mul_(2)")


def _cut(p, joined, widths):
    """Expressions for the pieces, and whether they have one shape."""
    total, style = sum(widths), p.pick("features", "features", "slices", "fine", "fine", "even", "even")
    if style == "slices":
        return [
            f"{joined}[:, {sum(widths[:at])}:{sum(widths[: at + 1])}]" for at in range(len(widths))
        ], False
    count = max(n for n in range(1, 25) if total % n == 0)
    if style == "even":
        cut = p.pick(
            f"{joined}.chunk({count}, 1)",
            f"{joined}.unflatten(1, ({count}, -1)).unbind(1)",
            f"{joined}.view(-1, {total // count}, {count}).permute(0, 2, 1).unbind(1)",
        )
    else:
        if style == "fine":
            ends = [0, *sorted(p.random.sample(range(1, total), min(total - 1, 21))), total]
            widths = [end - start for start, end in zip(ends, ends[1:])]  # noqa: RUF007
        cut = f"{joined}.split({widths}, 1)"
    name = p.let(cut, "p")
    return [f"{name}[{at}]" for at in range(len(p[name]) if name else 0)], style == "even"


def _dense(p):
    name, layer = p.pick(p.feature(), p.feature(), "dense"), p.fresh("layer")
    p.add_part(f"self.{layer} = nn.Linear({p[name].shape[-1]}, {p.pick(1, DENSE, 4)})")
    p.let(f"self.{layer}({name}.float()){p.pick('', '.tanh()')}")


def _arithmetic(p):
    first, second = p.feature(), p.feature()
    forms = ["{0}.sin()", "{0} * {1}.flatten()[:3].sum().cos()", "{0}.sum(1)", "{0}.mean(-1, True)"]
    p.let(p.pick(*forms, "{0} + {1}", "{0} * self.scale").format(first, second))


def _dropout(p):
    if not p.on_ranks:
        p.let(f"F.dropout({p.feature()}.contiguous(), 0.25, self.training)")
        if p.chance(0.5):
            p.ids.append(p.let(f"torch.randint_like(ids[:, 0], {IDS})", "i"))
            _another_lookup(p)


def _in_another_mode(p):
    if p.lookups:
        inner = p.pick(p.pick(*p.lookups), f"torch.cat([{_flat(p, p.feature())}, dense], 1)")
        if p.on_ranks or p.chance(0.7):
            mode = p.pick("no_grad()", "no_grad()", "enable_grad()", "autocast('cpu', enabled=False)")
            mode = f"autocast('cpu', torch.{p.dtypes[0]})" if not p.exact and p.chance(0.7) else mode
            p.let(inner, form=f"with torch.{mode}:\n    {{name}} = {{expression}}")
        else:
            p.let(f"checkpoint(lambda: ({inner}).sin(), use_reentrant=False)")


def _hook(p):
    name = p.feature()
    # A hook may be given None on a result of an earlier graph, or when DDP looks for unused parameters.
    crashes_torch = p[name]._is_view() and p[name]._version
    if p[name].requires_grad and not (p.broken or p.on_ranks or crashes_torch):
        p.add(f"if {name}.requires_grad:\n    {name}.register_hook(lambda g: g * 2)")
        p.let(f"{name} + 1")


def _branch(p):
    if not p.lookups:
        return
    test = p.pick(
        "dense.sum() > 0", f"ids[:, {FIELDS - 1}].sum().item() % 2", "self.training", "len(ids) > 3"
    )
    expression, p.broken = p.pick(*p.lookups), True
    other = p.pick(f"({expression}).cos()", f"({expression}).detach()")
    p.let(expression, form=f"if {test}:\n    {{name}} = {{expression}}\nelse:\n    {{name}} = {other}")


def _graph_break(p):
    p.broken = True
    p.add("dense.sum().tolist()" if p.chance(0.5) else "torch.compiler.disable(len)(ids)")


def _read_weight(p):
    table = p.pick(*p.tables)
    weight = table.weight
    reads = [f"{weight}.square().mean()", f"{weight}[ids[:, 0]]", f"dense.to({weight}.dtype) @ {weight}[:3]"]
    for other in p.tables:
        other.shardable &= other.owner != table.owner
    if not p.on_ranks and p.chance(0.2):
        p.add(f"{weight}.data.mul_(0.875)")
        _repeat(p)
    else:
        p.let(read := p.pick(*reads))
        table.read_whole |= "ids" not in read


def _index(p):
    table, ids = p.pick(*p.tables), p.pick("ids[:, 1]", "ids[:, 0] - 3", "seq", "ids[:, 2].int()")
    forms = ["{0}[{1}]", "{0}[{1}, :]", "{0}.index_select(0, {1})", "torch.index_select({0}, 0, {1})"]
    form = p.pick(*forms, "F.embedding(torch.arange(len({0})), {0})[{1}]", "{0}[{1}, 0]")
    table.read_from_end |= "-" in ids or "len" in form
    table.read_whole |= ", 0]" in form
    p.let(form.format(table.weight, ids))


PENALTIES = (
    *("torch.sum(0.01 * torch.square({0}))", "{0}.norm(2)", "torch.norm({0}, 3) ** 3 / 50"),
    "{0}.abs().mean()",
    *("({0} * {0}).mean()", "({0}.abs() / 90 + {0}.pow(2) / 70).sum()", "torch.linalg.norm({0})"),
    *("{0}.square().sum(1).sqrt().mean()", "{0}.mean()"),  # these two are no sums of powers
)  # fmt: skip


def _regularise(p):
    penalty, table = p.pick(*PENALTIES), p.pick(*p.tables)
    table.read_whole |= "mean" in penalty
    p.let(penalty.format(table.weight))


def _score(p):
    """Multiply queries by a table, and take a loss, the top k, or the logits themselves."""
    table, layer, feature = p.pick(*p.tables), p.fresh("layer"), _flat(p, p.feature() or "dense")
    weight, (rows, width), table.read_whole = table.weight, p[table.weight].shape, True
    # Its bias keeps a query from being zero, for which all ids would tie.
    p.add_part(f"self.{layer} = nn.Linear({p[feature].shape[1]}, {width})")
    queries = f"(self.{layer}({feature}.float()).tanh() / {width**0.5:.1f}).to({p[weight].dtype})"
    products = ["{0} @ {1}.T", "F.linear({0}, {1})", f"torch.mm({{0}}, {{1}}[:{IDS}].t())"]
    if p.chance(0.3):
        head = p.fresh("layer")
        p.add_part(f"self.{head} = nn.Linear({width}, {rows}, {p.chance(0.5)}, dtype={p[weight].dtype})")
        p.add_part(f"self.{head}.weight = {weight}")
        products = [f"self.{head}({{0}})"]
    logits = p.pick("{}", "{}", "({}) / 0.5", "({}) * self.scale", "({}).float()").format(p.pick(*products))
    ends = [
        "F.cross_entropy({}, ids[:, 3])",
        "F.cross_entropy({}, seq[:, 0], ignore_index=0, reduction='sum')",
        "F.cross_entropy({}, ids[:, 0], reduction='none', label_smoothing=0.1)",
        "F.nll_loss(F.log_softmax({}, -1), ids[:, 1], reduction='none')",
        "({}).tanh()",
        *["({}).topk(3).values"] * 2 * p.exact,
    ]
    p.let(p.pick(*ends).format(logits.format(queries, weight)))


_MOVES = {
    _another_lookup: 6,
    _repeat: 4,
    _keep_ids: 3,
    _ids_from_rows: 3,
    _write_ids: 2,
    _write_rows: 5,
    _reshape: 4,
    _join: 6,
    _join_lookups: 4,
    _regroup: 7,
    _dense: 3,
    _arithmetic: 3,
    _dropout: 1,
    _in_another_mode: 2,
    _hook: 1,
    _branch: 1.5,
    _graph_break: 1,
    _read_weight: 1.5,
}
