"""RecBole's sequential models, which multiply by their item table."""

import importlib.util
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fxembed
from benchmarks.libraries import Size, recbole, recbole_parts

from ..helpers import Model, assert_close, operators, tables
from ..ranks import on_ranks

pytestmark = pytest.mark.skipif(importlib.util.find_spec("recbole") is None, reason="needs recbole")
FUSED = "BERT4Rec Caser FDSA FOSSIL GCSAN GRU4Rec GRU4RecF HGN HRM LightSANs NARM NextItNet SASRec SASRecF"
FUSED += " SHAN SINE SRGNN STAMP"
# These multiply by a function of the table, edit their logits, sample, or have code that Dynamo gives up on.
OTHERS = "CORE NPE GRU4RecCPR SASRecCPR RepeatNet FPMC TransRec FEARec"
USUAL = "BERT4Rec", "GRU4Rec", "CORE"
MODELS = [
    pytest.param(name, marks=[] if name in USUAL else pytest.mark.exhaustive)
    for name in f"{FUSED} {OTHERS}".split()
]
SIZE = Size(rows=120)


@pytest.fixture(autouse=True)
def _anomaly_detection_ends():
    """Importing these models turns it on."""
    with torch.autograd.set_detect_anomaly(True):
        yield


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def assert_same_tables(model, plain):
    """Not the other weights: with their eps, some move by rounding error alone."""
    states = fxembed.full_state_dict(model), plain.state_dict()
    assert_close(*([state[f"{path}.weight"] for path in tables(model)] for state in states))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_by_its_own_trainer(name):
    losses, models = [], []
    for prepare in (lambda model: None, fxembed.transform):
        model, epoch = recbole(name, prepare, SIZE)
        seed(1)
        losses.append([epoch(), epoch()]), models.append(model)
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-5, atol=0)
    assert_same_tables(model, models[0])
    assert bool(operators(epoch)["fxembed::full_softmax"]) == (name in FUSED.split())


def shard(model):
    item = next(
        path for path, _ in model.named_modules() if path in ("item_embedding", "item_matrix", "IU_emb")
    )
    fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": "replicated", item: "row_wise"}))


def on_two_ranks(rank, name):
    """Its own loop for several ranks needs CUDA."""
    warnings.simplefilter("ignore")
    (plain, _, loader), model = recbole_parts(name, id, SIZE), recbole_parts(name, shard, SIZE)[0]
    seed(0)
    batches = list(loader)[:4]
    calling = Model(lambda self, batch: self.inner.calculate_loss(batch), inner=model)
    wrapped = DistributedDataParallel(calling, find_unused_parameters=True)
    optimizers = [torch.optim.Adam(each.parameters(), eps=1e-4) for each in (plain, model)]
    for first in (0, 2):
        for at in (first, first + 1):
            seed(at)
            (plain.calculate_loss(batches[at]) / 2).backward()
        seed(first + rank)
        counts = operators(lambda batch: wrapped(batch).backward(), batches[first + rank])
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert_close(fxembed.full_state_dict(model), plain.state_dict())
    assert bool(counts["fxembed::full_softmax"]) == (name in FUSED.split())
    dist.barrier()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(every=len(MODELS))
def test_on_two_ranks_with_the_item_table_row_wise(name):
    on_ranks(2, on_two_ranks, name)
