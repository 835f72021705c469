"""A pipeline that Lightning is given in place of a `DataLoader`."""

import importlib.util
import os
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fxembed

from ..ranks import on_ranks
from ..sharded import uncaptured


@uncaptured
def fitting(rank):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.net, self.options, self.seen = nn.Embedding(8, 2), options, []

        def setup(self, stage):
            fxembed.transform(self.net)

        def train_dataloader(self):
            return fxembed.pipeline(self.net, DataLoader(range(8), 4, **self.options))

        def training_step(self, ids):
            self.seen += ids.tolist()
            return self.net(ids).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(module, **options):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=2,
            max_epochs=2,
            plugins=LightningEnvironment(),
            **quiet,
            **options,
        )
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.fit(module)
        return any("cannot add its DistributedSampler" in str(each.message) for each in caught)

    os.environ.update(
        LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )  # it is in a group already
    assert fit(Module())
    assert not fit(Module(), use_distributed_sampler=False)
    assert not fit(module := Module(sampler=DistributedSampler(range(8))))
    sampler, expected = DistributedSampler(range(8)), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += sampler
    assert module.seen == expected and expected[:4] != expected[4:]


@pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")
@pytest.mark.exhaustive
def test_a_lost_sampler_is_named_and_ones_own_is_told_the_epoch():
    on_ranks(2, fitting)
