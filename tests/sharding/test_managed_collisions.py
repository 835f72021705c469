"""TorchRec's managed collisions learn from one rank's ids alone, so they cannot train on several."""

import copy
import importlib.util

import pytest
import torch

import fxembed

from ..helpers import assert_close
from ..ranks import on_ranks
from ..sharded import uncaptured


@uncaptured
def colliding(rank):
    import torchrec
    from torchrec.modules import mc_modules as mc
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    cpu, tables = torch.device("cpu"), [torchrec.EmbeddingBagConfig(50, 4, "t", feature_names=["f"])]
    mapping = mc.MCHManagedCollisionModule(50, cpu, mc.LFU_EvictionPolicy(), 1)
    plain = ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables, device=cpu),
        mc.ManagedCollisionCollection({"t": mapping}, tables),
    )
    batch = torchrec.KeyedJaggedTensor(["f"], torch.randint(2**62, (8,)), lengths=torch.ones(8).int())
    plain(batch)
    model, refusal = (
        copy.deepcopy(plain),
        r"managed collisions in '.*\.t' cannot train on several ranks.*dynamic=",
    )
    with pytest.raises(ValueError, match=refusal):
        fxembed.transform(model)

    fxembed.transform(model.eval(), plan=fxembed.plan(model, sharding={"*": "row_wise"}))
    assert_close(model(batch)[0].values(), plain.eval()(batch)[0].values())
    with pytest.raises(ValueError, match=refusal):
        model.train()(batch)


@pytest.mark.skipif(importlib.util.find_spec("torchrec") is None, reason="needs torchrec")
def test_training_is_refused_and_evaluation_works():
    on_ranks(2, colliding)
