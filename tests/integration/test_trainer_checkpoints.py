"""Trainers save, resume and evaluate a sharded model by their own means, as they do a plain one."""

import importlib.util
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fxembed
from fxembed.tables.weight import wrapped_weights

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import whole

DATA = torch.randint(40, (32, 3), generator=torch.Generator().manual_seed(0))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item, self.top = nn.Embedding(40, 4), nn.EmbeddingBag(40, 4), nn.Linear(4, 1)

    def forward(self, ids, labels=None):
        scores = self.top(self.user(ids[:, 0]) * self.item(ids))
        return {"loss": (scores - 1).square().mean(), "scores": scores}


def shard(model):
    if not wrapped_weights(model):
        sharding = {"*user": "table_wise", "*item": "row_wise"}
        return fxembed.transform(model, plan=fxembed.plan(model, sharding=sharding))
    return fxembed.transform(model)


def beside_plain(rank, folder, run):
    """`run(folder, prepare)` gives what to compare."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test")  # it is not used
    results = []
    for name, prepare in (("plain", lambda model: model), ("sharded", shard)):
        torch.manual_seed(0)
        results.append(run(folder / name, prepare))
    assert_close(results[1], results[0])
    dist.barrier()


def with_lightning(folder, prepare):
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Scorer()

        def setup(self, stage):
            prepare(self)

        def forward(self, ids):
            return self.net(ids)["scores"]

        def training_step(self, ids):
            return self.net(ids)["loss"]

        def test_step(self, ids):
            self.log("loss", self(ids).mean(), sync_dist=True)

        validation_step = test_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05, eps=1e-3)

    def trainer(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(
            accelerator="cpu",
            devices=2,
            max_epochs=epochs,
            default_root_dir=folder,
            gradient_clip_val=0.5,
            **quiet | options,
        )

    loader = DataLoader(DATA, 4)
    (first := trainer(1)).fit(Module(), loader, loader)
    (second := trainer(2)).fit(
        model := Module(), loader, loader, ckpt_path=first.checkpoint_callback.best_model_path
    )
    seen = [whole(model), second.validate(model, loader, verbose=False), second.predict(model, loader)]
    seen.append(second.test(model, loader, first.checkpoint_callback.best_model_path, verbose=False))
    trainer(1, callbacks=WeightAveraging()).fit(model, loader, loader)
    return seen, whole(model)


def with_accelerate(folder, prepare):
    from accelerate import Accelerator

    def start():
        model, accelerator = prepare(Scorer()), Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05, eps=1e-3))

    def train(accelerator, model, optimizer):
        for ids in DATA[dist.get_rank() :: 2].split(8):
            optimizer.zero_grad()
            accelerator.backward(model(ids)["loss"])
            optimizer.step()

    train(*(run := start()))
    run[0].save_state(folder)
    dist.barrier()
    (run := start())[0].load_state(folder)
    train(*run)
    return whole(run[1])


def with_hugging_face(folder, prepare):
    sys.modules["kernels"] = (
        None  # it would take the repository's link of that name for a package that it knows
    )
    from transformers import Trainer, TrainingArguments

    def trainer(epochs):
        each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        quiet = {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "report_to": "none"}
        steps = {"num_train_epochs": epochs, "per_device_train_batch_size": 4, "learning_rate": 0.5}
        data = [{"ids": ids, "labels": 0} for ids in DATA]
        arguments = TrainingArguments(str(folder), **each_epoch, **quiet, **steps, adam_epsilon=1e-3)
        return Trainer(prepare(Scorer()), arguments, train_dataset=data, eval_dataset=data)

    trainer(1).train()
    (second := trainer(3)).train(resume_from_checkpoint=True)
    second.save_model(folder / "last")
    return whole(second.model), second.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("library", "run"),
    [("lightning", with_lightning), ("accelerate", with_accelerate), ("transformers", with_hugging_face)],
)
def test_saving_resuming_and_evaluating(library, run, tmp_path):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    on_ranks(2, beside_plain, tmp_path, run)
