"""See what fxembed does with a model, check it, and try it on 64 ranks. The data is made up.

python examples/inspect_graphs.py [page.html]
fxembed explain examples/inspect_graphs.py:build
"""

import sys

import torch
from torch import Tensor, fx, nn

import fxembed

WIDTH, BATCH = 16, 512


class Ranker(nn.Module):
    def __init__(self, fields: int, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.fields = nn.ModuleList(nn.Embedding(rows, WIDTH) for _ in range(fields))
        self.history = nn.EmbeddingBag(10 * rows, WIDTH, mode="mean")
        self.tags = nn.EmbeddingBag(1000, WIDTH, mode="max")  # which fxembed leaves alone
        self.top = nn.Sequential(nn.Dropout(0.1), nn.Linear((fields + 2) * WIDTH, 1))

    def forward(self, ids: Tensor, history: Tensor, tags: Tensor) -> Tensor:
        rows = [table(ids[:, at] % self.rows) for at, table in enumerate(self.fields)]
        rows += [self.history(history), self.tags(tags)]
        return self.top(torch.cat(rows, 1))


def batch(fields: int) -> tuple[Tensor, ...]:
    return tuple(
        torch.randint(high, (BATCH, size)) for high, size in ((10**9, fields), (10**4, 20), (1000, 3))
    )


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    """A factory, as the command line takes one."""
    return Ranker(fields=3, rows=100_000), batch(fields=3)


def drop_the_dropout(gm: fx.GraphModule) -> None:
    """A pass that is wrong on purpose."""
    for node in gm.graph.find_nodes(op="call_function", target=nn.functional.dropout):
        node.replace_all_uses_with(node.args[0])


if __name__ == "__main__":
    model, args = build()
    report = fxembed.explain(fxembed.transform(model), *args)
    print(report, end="\n\n")
    print(report.graphs[0].diff(), end="\n\n")
    print(fxembed.verify(model, *args), end="\n\n")

    try:
        fxembed.verify(fxembed.transform(model, passes=[drop_the_dropout, *fxembed.passes.DEFAULT]), *args)
    except fxembed.MismatchError as error:
        print(*str(error).splitlines()[:2], sep="\n", end="\n\n")

    with torch.device("meta"):
        large = Ranker(fields=26, rows=1_000_000)
    what_if = fxembed.explain(large, *batch(fields=26), world_size=64)
    print(what_if)
    if sys.argv[1:]:
        what_if.save_html(sys.argv[1])
