"""Where a case's tables live: a plan, and which of them are dynamic or offloaded.

A dynamic table may start with fewer rows than its twin, and grow. The twin's other rows then start as zeros,
as the fresh rows and the fallback do. No decay or regulariser moves those, so the two stay equal by id.
"""

from dataclasses import dataclass

from torch import nn

import fxembed

from ..sharded import KINDS


@dataclass
class Stores:
    shardings: list[dict[str, str]]  # at first, and after a checkpoint
    dynamic: dict[str, fxembed.Dynamic]
    first_rows: dict[str, int]  # of each dynamic table
    offload: dict[str, str]  # "cpu" or "folder"

    def blank(self, model):
        for name, rows in self.first_rows.items():
            model.get_submodule(name).weight.data[rows:] = 0
        return model

    def transform(self, model, folder, resumed):
        for name, rows in self.first_rows.items():
            table = model.get_submodule(name)
            table.weight.data, table.num_embeddings = table.weight.data[:rows].clone(), rows
        places = {name: folder / "tables" if to == "folder" else to for name, to in self.offload.items()}
        options = {key: given for key, given in {"dynamic": self.dynamic, "offload": places}.items() if given}
        if self.shardings:
            options["plan"] = fxembed.plan(model, sharding=self.shardings[resumed], **options)
        if self.dynamic:
            options["init"] = lambda _, rows: nn.init.zeros_(rows)
        return fxembed.transform(model, **options)


def draw_stores(random, written, model, loop, on_ranks):
    """Seldom, they are such as must be refused."""
    stores = Stores([_draw_sharding(random, written) for _ in range(2 * on_ranks)], {}, {}, {})
    raw, offloaded = (random.choice([0, 0, 0.5, 1]) for _ in range(2))
    for tables in written.by_weight():
        if any(table.kind == "Parameter" for table in tables):
            continue
        names, modules = [t.name for t in tables], [model.get_submodule(t.name) for t in tables]
        paddings, rows = {module.padding_idx for module in modules} - {None}, tables[0].rows
        is_odd = any(m.max_norm or m.scale_grad_by_freq or m.weight.itemsize == 8 for m in modules)
        if random.random() < offloaded * (0.1 if is_odd else 1):
            stores.offload |= dict.fromkeys(names, random.choice(["folder", "folder", "cpu"]))
        is_odd |= len(paddings) > 1 or loop.reads_whole or any(t.read_whole or t.own_padding for t in tables)
        if random.random() < raw * (0.1 if is_odd else 1) and not any(t.read_from_end for t in tables):
            first = max(random.choice([3, 3, 5, rows]), max(paddings, default=0) + 1)
            options = random.choice([{}, {}, {"rows": 4096}, *[{"admit": 2}] * (first == rows)])
            stores.dynamic |= dict.fromkeys(names, fxembed.Dynamic(**options))
            stores.first_rows |= dict.fromkeys(names, first)
    return stores


def _draw_sharding(random, written):
    kinds = {}
    for tables in written.by_weight():
        is_fixed, is_sparse = not all(t.shardable for t in tables), any(t.sparse for t in tables)
        if is_fixed and is_sparse:
            raise ValueError("DDP needs a sparse gradient in every step, and knows of it only from a module")
        kind = "replicated" if is_fixed else random.choice(KINDS[:3] if is_sparse else KINDS)
        kinds |= {table.name: kind for table in tables if table.kind != "Parameter"}
    return kinds
