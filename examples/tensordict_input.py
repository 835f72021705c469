"""A model that takes a TensorDict of jagged features, in whatever order they come.

Needs `pip install tensordict`. The data is made up: a click is likely if the item is in the history.
"""

import copy
import random

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

import fxembed

ITEMS, WIDTH, BATCH = 50, 32, 512


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.item = nn.EmbeddingBag(ITEMS, WIDTH, include_last_offset=True)
        self.history = nn.EmbeddingBag(ITEMS, WIDTH, mode="sum", include_last_offset=True)
        self.top = nn.Linear(WIDTH + 1, 1)

    def forward(self, batch: TensorDict) -> Tensor:
        features = fxembed.td_to_kjt(batch, ["item", ("user", "history")])
        history = features["user.history"]
        item = features["item"]
        match = self.item(item.values(), item.offsets()) * self.history(history.values(), history.offsets())
        return self.top(torch.cat([match, batch["price"]], 1)).squeeze(1)


def make_batch() -> TensorDict:
    lengths = torch.randint(1, 5, (BATCH,))
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    history, clicked = torch.randint(ITEMS, (int(offsets[-1]),)), torch.rand(BATCH) < 0.5
    entries = [
        (("user", "history"), torch.nested.nested_tensor_from_jagged(history, offsets)),
        ("item", history[offsets[:-1]].where(clicked, torch.randint(ITEMS, (BATCH,)))),
        ("price", torch.rand(BATCH, 1)),
        ("clicked", clicked.float()),
    ]
    return TensorDict(dict(random.sample(entries, len(entries))), batch_size=[BATCH])


def train(model: nn.Module, batches: list[TensorDict]) -> float:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.2)
    for batch in batches:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(batch), batch["clicked"])
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    batches, plain = [make_batch() for _ in range(150)], Ranker()
    fused = fxembed.transform(copy.deepcopy(plain), strict=True)  # or tables so small would run as written
    print(f"Last loss: {train(plain, batches):.4f} plain, {train(fused, batches):.4f} with fxembed")
    print(fxembed.explain(fused))
