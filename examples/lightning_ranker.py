"""An ordinary Lightning script on two ranks, with one line added. Run it again to resume after a crash.

python examples/lightning_ranker.py runs/ranker --crash-at 12
python examples/lightning_ranker.py runs/ranker
"""

import argparse
import os
import signal

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fxembed

ROWS = 200_000


class Ranker(lightning.LightningModule):
    def __init__(self, crash_at: int | None = None) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(ROWS, 16), nn.EmbeddingBag(ROWS, 16)
        self.top = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))
        self.crash_at = crash_at

    def setup(self, stage: str) -> None:
        fxembed.transform(self)  # the only new line

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(torch.cat([self.user(ids[:, 0]), self.item(ids[:, 1:])], 1)).squeeze(1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        if self.global_step == self.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", F.binary_cross_entropy_with_logits(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adagrad(self.parameters(), lr=0.1)


def clicks(count: int) -> DataLoader:
    """Made up: a user and three items, of a thousand each, and a label that depends on the user."""
    ids = torch.randint(1000, (count, 4))
    return DataLoader(TensorDataset(ids * (ROWS // 1000), (ids[:, 0] % 2).float()), batch_size=256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="kill the ranks at this step")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, (train, validation, test) = Ranker(options.crash_at), map(clicks, (4096, 1024, 1024))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        callbacks=ModelCheckpoint(options.folder, monitor="loss", save_last=True),
        logger=False,
        enable_progress_bar=False,
    )
    last = os.path.join(options.folder, "last.ckpt")
    trainer.fit(model, train, validation, ckpt_path=last if os.path.exists(last) else None)
    (result,) = trainer.test(model, test, ckpt_path="best", verbose=False)
    trainer.print(f"Test loss after {trainer.current_epoch} epochs: {result['loss']:.4f}")


if __name__ == "__main__":
    main()
