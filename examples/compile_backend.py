"""fxembed as a `torch.compile` backend: it fuses lookups and updates, and Inductor compiles the rest.

There is no `import fxembed`; installing it is enough. The data is made up.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FIELDS, ROWS, WIDTH, BATCH = 8, 1000, 16, 1024


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH) for _ in range(FIELDS))
        self.top = nn.Sequential(nn.Linear(FIELDS * WIDTH, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, ids: Tensor) -> Tensor:
        rows = [table(ids[:, field]) for field, table in enumerate(self.tables)]
        return self.top(torch.cat(rows, 1)).squeeze(1)


def train(model: nn.Module, batches: Tensor) -> float:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-6)
    for ids in batches:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(ids), (ids[:, :3] % 2).float().mean(1))
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    batches, plain = torch.randint(ROWS, (100, BATCH, FIELDS)), Clicks()
    compiled = torch.compile(copy.deepcopy(plain), backend="fxembed")
    print(f"Last loss: {train(plain, batches):.4f} plain, {train(compiled, batches):.4f} with fxembed")

    with torch.profiler.profile() as profile:
        train(compiled, batches[:1])
    calls = [event.name for event in profile.events() if event.name.startswith("fxembed::")]
    print(f"One step for {FIELDS} tables: {', '.join(calls)}")
