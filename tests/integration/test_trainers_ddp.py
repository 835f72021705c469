"""Sharded tables under a trainer's own DistributedDataParallel."""

import copy
import os

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import fxembed
from fxembed.tables.weight import wrapped_weights

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import Ranker, backward, draw, loss, mixed

ACCUMULATED, STEPS, MAX_NORM = 2, 3, 0.5


def train_with_accelerate(rank):
    from accelerate import Accelerator

    launcher = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({key: str(value) for key, value in launcher.items()}, MASTER_ADDR="127.0.0.1")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    plain = Ranker()
    model = copy.deepcopy(plain)
    model = fxembed.transform(model, plan=fxembed.plan(model, sharding=mixed()), strict=True)
    reference, optimizer = (torch.optim.Adagrad(m.parameters(), 0.1, eps=1e-3) for m in (plain, model))
    loader = torch.utils.data.DataLoader(
        [draw(seed) for seed in range(2 * ACCUMULATED * STEPS)], collate_fn=only
    )
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert isinstance(model, DistributedDataParallel) and len(wrapped_weights(model)) == 4

    norms, expected = [], []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model(*batch)))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()

    for step in range(STEPS):
        for part in range(ACCUMULATED):
            backward(plain, step * ACCUMULATED + part, scale=lambda value: value / ACCUMULATED)
        expected.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), MAX_NORM))
        reference.step()
        reference.zero_grad()
    assert min(expected) > MAX_NORM
    assert_close(norms, expected)
    assert_close(fxembed.full_state_dict(model), plain.state_dict())


def only(batches):
    return batches[0]


def test_accelerate_equals_one_process_with_accumulation_and_clipping():
    pytest.importorskip("accelerate")
    on_ranks(2, train_with_accelerate)
