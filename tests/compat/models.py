"""The models and batches behind the stored files. The pickles name these classes, so they must stay here."""

import torch
from torch import nn

import fxembed


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(30, 6)
        self.item = nn.Embedding(41, 4, padding_idx=3)
        self.tags = nn.EmbeddingBag(21, 4, mode="mean")
        self.top = nn.Linear(14, 1)

    def forward(self, ids):
        rows = [self.user(ids[:, 0] % 30), self.item(ids[:, 1:]).sum(1), self.tags(ids % 21)]
        return self.top(torch.cat(rows, 1))

    def score(self, ids):
        return self.item(ids).sum((1, 2))


class Towers(nn.Module):
    """One regroup that the lookup can do, and one that needs a node."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(41, 4) for _ in range(3))
        self.wide = nn.Embedding(41, 40)

    def forward(self, ids):
        a, b, c = torch.cat([table(ids[:, at]) for at, table in enumerate(self.tables)], 1).split(4, 1)
        columns = self.wide(ids[:, 3]).tanh().split(2, 1)
        groups = torch.cat([c, a, b], 1), torch.cat(columns[::-1], 1)
        return sum((group * torch.arange(group.shape[1])).sum(1) for group in groups)


class FromDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(41, 4, include_last_offset=True)

    def forward(self, batch):
        features = fxembed.td_to_kjt(batch, ["a", "b"])
        a, b = features["a"], features["b"]
        return self.bag(a.values(), a.offsets()) * self.bag(b.values(), b.offsets())


class OnTorchRec(nn.Module):
    def __init__(self):
        import torchrec
        from torchrec.modules.regroup import KTRegroupAsDict

        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(41, 4, name, feature_names=[name]) for name in "ab"]
        self.bags = torchrec.EmbeddingBagCollection(configs)
        self.regroup = KTRegroupAsDict([["b", "a"], ["a"]], ["both", "one"])

    def forward(self, batch):
        groups = self.regroup([self.bags(fxembed.td_to_kjt(batch, ["a", "b"]))])
        return groups["both"].cumsum(1) + groups["one"].sum(1, True)


def ids(step):
    """By arithmetic, so that no release of torch draws others."""
    return (torch.arange(24).view(6, 4) * (2 * step + 3)) ** 2 // 7 % 41


def features(step):
    return {"a": ids(step)[:, 0], "b": ids(step)[:, 1:]}


def train(model, optimizer, steps, batch=ids):
    """Returns each step's output."""
    outputs = []
    for step in steps:
        optimizer.zero_grad()
        outputs.append(model(batch(step)))
        (outputs[-1] - 1).square().mean().backward()
        optimizer.step()
    return [output.detach() for output in outputs]
