"""Writing a random model's tables, its ids, and its lookups."""

from dataclasses import dataclass

from .batches import FIELDS, IDS

WIDTHS = (1, 2, 3, 4, 4, 4, 5, 8, 8, 12, 16, 17, 33, 64, 130)


@dataclass
class Table:
    name: str
    rows: int
    kind: str  # "Embedding", "EmbeddingBag" or "Parameter"
    sparse: bool
    owner: str  # of its weight: another table's name if it is tied
    shardable: bool = True
    read_whole: bool = False  # as a matrix, which a dynamic table is not
    read_from_end: bool = False  # by a negative id or by its length, which mean something else to one
    own_padding: bool = False  # whether a lookup gives its own, which a dynamic table's must not

    @property
    def weight(self):
        return f"self.{self.name}" if self.kind == "Parameter" else f"self.{self.name}.weight"


def add_tables(p, count, dtypes, on_ranks):
    tables, sparse, width = [], p.pick(0, 0, 0, 1, 0.5), p.chance(0.4) and p.pick(*WIDTHS)
    for _ in range(count):
        name, rows = p.fresh("t"), p.pick(IDS, IDS + 1, 13, 40, 300)
        kind = p.pick(*["Embedding"] * 5, *["EmbeddingBag"] * 3, "Parameter")
        table = Table(name, rows, kind, p.chance(sparse), name)
        twin = p.pick(*tables) if tables and kind != "Parameter" and p.chance(0.12) else None
        shape = p[twin.weight].shape if twin else (rows, width or p.pick(*WIDTHS))
        dtype = [f"dtype=torch.{chosen}"] if (chosen := p.pick(*dtypes)) != "float32" else []
        if kind == "Parameter":
            table.shardable = False
            p.add_part(f"self.{name} = nn.Parameter(torch.randn({_listed(*shape, *dtype)}))")
        else:
            options = _options(p, table, shape[0], on_ranks)
            p.add_part(f"self.{name} = nn.{kind}({_listed(*shape, *options, *dtype)})")
        if twin:
            table.rows, table.owner = twin.rows, twin.owner
            p.add_part(f"{table.weight} = {twin.weight}")
        elif p.chance(0.1):
            p.add_part(f"{table.weight}.requires_grad_(False)")
        if getattr(p[f"self.{name}"], "padding_idx", None) is not None and p.chance(0.6):
            p.add_part(f"nn.init.normal_({table.weight})")
        tables.append(table)
    return tables


def _options(p, table, rows, on_ranks):
    options = ["sparse=True"] if table.sparse else []
    if p.chance(0.3):
        options.append(f"padding_idx={p.pick(0, 0, 3, -1, 2 - rows)}")
    if table.kind == "EmbeddingBag":
        options.append(f"mode={p.pick('sum', 'sum', 'mean')!r}")
        options += ["include_last_offset=True"] * p.chance(0.3)
    if not on_ranks and not table.sparse and p.chance(0.04):  # these are left alone
        options.append(p.pick("max_norm=1.5", "scale_grad_by_freq=True"))
    return options


def _listed(*items):
    return ", ".join(map(str, items))


def ids_of(p, table, dims):
    """An expression for ids with so many axes."""
    known = [name for name in p.ids if p[name].dim() == dims]
    if known and p.chance(0.45):
        return p.pick(*known)
    field = p.random.randrange(FIELDS)
    ids = p.pick(
        *{
            1: [f"ids[:, {field}]"] * 4 + ["seq[:, -1]", "ids.amax(1)", f"ids.t()[{field}]"],
            2: ["seq"] * 4
            + [
                "ids",
                f"ids[:, {field}:]",
                "seq[:, ::2]",
                "seq.flip(1)",
                "ids[:, :1]",
                "torch.arange(3).expand(len(ids), 3)",
            ],
            3: ["ids.unflatten(1, (2, 3))", "seq[:, None]", "torch.stack([seq, ids[:, 2:]], 1)"],
        }[dims]
    )
    return _worked_on(p, table, ids)


def _worked_on(p, table, ids):
    if p.chance(0.6):
        return ids
    return p.pick(
        f"({ids} * 37 + 5) % {table.rows}",
        f"({ids} * 37 + 5) % {table.rows}",
        f"{ids} + {table.rows - IDS}",
        f"{ids}.int()",
        f"{ids}.float().long()",
        f"{ids}.clamp(max=3)",
        f"{ids} // 2",
    )


def look_up(p, table, pooled=None):
    """Add a lookup in the table, and return its result's name. `pooled`: whether it must be a matrix."""
    functional = table.kind == "Parameter" or p.chance(0.1)
    bag = p.chance(0.4) if functional else table.kind == "EmbeddingBag"
    if functional:
        options = [f"padding_idx={p.pick(0, 2, -1)}"] * p.chance(0.3) + ["sparse=True"] * table.sparse
        table.read_from_end |= "padding_idx=-1" in options
        table.own_padding |= any("padding_idx" in option for option in options)
        mode, last = p.pick("sum", "sum", "mean"), p.chance(0.3)
        options += [f"mode={mode!r}", *["include_last_offset=True"] * last] if bag else []
    else:
        module, options = p[f"self.{table.name}"], []
        mode, last = getattr(module, "mode", None), getattr(module, "include_last_offset", False)

    def call(ids, *others):
        if functional:
            return f"F.embedding{'_bag' * bag}({_listed(ids, table.weight, *others, *options)})"
        return f"self.{table.name}({_listed(ids, *others)})"

    if bag:
        return _remembered(p, call(*_bags(p, table, mode == "sum" and p.chance(0.4), last)))
    dims = p.pick(1, 1, 1, 2) if pooled else p.pick(1, 1, 1, 2, 2, 2, 3)
    ids = ids_of(p, table, dims)
    if dims > 1 and (pooled or p.chance(0.6)):
        return _pooled_by_hand(p, table, call, ids)
    return _remembered(p, call(ids))


def _remembered(p, expression):
    p.lookups.append(expression)
    return p.let(expression)


def _cast(p, table, floats):
    dtype = p[table.weight].dtype
    return floats if p[floats].dtype == dtype else f"{floats}.to({dtype})"


def _learned(p, floats):
    """Mostly the floats as they are. Else they are trained, or come from an earlier lookup."""
    if p.chance(0.7):
        return floats
    if p.features and p.chance(0.3):
        return f"({floats} * {p.pick(*p.features)}.flatten()[:3].float().sum().cos())"
    return f"({floats} * self.scale)"


def _bags(p, table, weighted, last):
    if p.chance(0.4):
        ids = ids_of(p, table, 2)
        given, weights = [ids], f"(({ids}) % 5 * 0.25)"
    elif last and p.chance(0.3):
        feature = f"{_jagged(p)}[{p.pick('a', 'b')!r}]"
        given, weights = [f"{feature}.values()", f"{feature}.offsets()"], f"({feature}.values() * 0.25)"
    else:
        ids = _worked_on(p, table, "values")
        given, weights = [ids, ("offsets" if last else "offsets[:-1]") + ".int()" * p.chance(0.1)], "weights"
    return given + [f"per_sample_weights={_cast(p, table, _learned(p, weights))}"] * weighted


def _jagged(p):
    if not p.jagged:
        p.jagged = p.let("fxembed.td_to_kjt({'a': seq, 'b': ids[:, 1]}, ['a', 'b'])", "k")
    return p.jagged


def _pooled_by_hand(p, table, call, ids):
    ids = ids if ids.isidentifier() else p.let(ids, "i")
    rows, dim = call(ids), p.pick(-2, p[ids].dim() - 1)
    keep = p.pick(f"({ids} != 0)", f"({ids} > 2)")
    reduce = f"{p.pick('sum', 'sum', 'mean')}({dim}{', keepdim=True' * p.chance(0.15)})"
    style = p.pick("plain", "plain", "product", "product", "mean", "matmul", "filled", "filled")
    if style == "plain":
        return _remembered(p, f"{rows}.{reduce}")
    if style == "filled":
        filled = p.pick(
            f"{rows}.masked_fill(~{keep}[..., None], {p.pick(0, 0.0, 0, 0.5)})",
            f"{rows}.masked_fill(({ids} == 0).unsqueeze(-1), 0)",
            f"torch.where({keep}[..., None], {rows}, 0)",
        )
        return _remembered(p, f"{filled}.{reduce}")
    mask = p.let(_cast(p, table, _learned(p, p.pick(f"{keep}.float()", f"({ids} % 5 * 0.25)"))), "m")
    if style == "matmul":
        return _remembered(p, f"({mask}.unsqueeze(-2) @ {rows}).squeeze(-2)")
    if style == "mean":
        return _remembered(p, f"({rows} * {mask}[..., None]).sum(-2) / ({mask}.abs().sum(-1, True) + 1)")
    wide = f"{mask}[..., None].expand({'-1, ' * p[ids].dim()}{p[table.weight].shape[1]})"
    factors = p.random.sample([rows, p.pick(f"{mask}.unsqueeze(-1)", f"{keep}[..., None]", wide)], 2)
    return _remembered(p, f"({' * '.join(factors)}).{reduce}")
