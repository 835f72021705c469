"""With the one line, other libraries' own loops train as before, and with row updates."""

import random

import numpy as np
import pytest
import torch

import fxembed
from benchmarks.libraries import TRAINED

from ..helpers import assert_close, tables

PACKAGES = {"deepctr": "requests", "recbole": "recbole", "geometric": "torch_geometric"}
# The tables that are multiplied by as a whole.
WHOLE = {
    f"recbole.{name}": {"user_embedding", "item_embedding"}
    for name in ("DGCF", "LightGCN", "NGCF", "SGL", "SpectralCF")
}
WHOLE |= {"recbole.ENMF": {"item_embedding"}, "recbole.MacridVAE": {"item_embedding", "k_embedding"}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", TRAINED)
def test_model(name):
    pytest.importorskip(PACKAGES[name.partition(".")[0]])
    losses, models = [], []
    for prepare in (lambda model: None, fxembed.transform):
        torch.manual_seed(0)
        model, epoch = TRAINED[name](prepare)
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        losses.append([epoch(), epoch()]), models.append(model)
    report = tables(model)
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-5, atol=0)
    # Not the other weights: with their eps, a bias before a batch norm moves by rounding error alone.
    assert_close(*([m.get_submodule(path).weight for path in report] for m in models))
    assert {path for path, table in report.items() if table["update_fused"] is False} == WHOLE.get(
        name, set()
    )
    assert any(table["update_fused"] is not None for table in report.values())
    assert all(table["fused"] for table in report.values() if table["update_fused"]) or name in (
        "deepctr.MLR",  # regularises tables that it never looks up
        "recbole.LINE",  # samples with NumPy code that Dynamo gives up on
    )
