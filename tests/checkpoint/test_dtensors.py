"""`save` and `load` where FSDP2 shards the dense layers."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxembed

from ..helpers import assert_close
from ..ranks import on_ranks
from .test_dcp import build, train


class Averaging(optim.Adam):
    """It keeps copies of the weights, in a form of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1, eps=1e-3)
        self.means = [p.detach().clone() for p in self.param_groups[0]["params"]]

    def step(self):
        super().step()
        with torch.no_grad():
            for p, mean in zip(self.param_groups[0]["params"], self.means):
                p.copy_(mean.lerp_(p, 0.5))

    def state_dict(self):
        return {**super().state_dict(), "means": self.means}

    def load_state_dict(self, state):
        self.means = state.pop("means")
        super().load_state_dict(state)


OPTIMIZERS = {
    "adam": lambda model: [optim.Adam(model.parameters(), 0.1, eps=1e-3)],
    "two": lambda model: [optim.Adagrad(model.tables.parameters(), 0.1), Averaging(model.top.parameters())],
}


class All:
    def __init__(self, optimizers):
        self.step = lambda: [each.step() for each in optimizers]
        self.zero_grad = lambda: [each.zero_grad() for each in optimizers]


def start(name, shift=None, seed=0, mesh=None):
    """The last layer has one row, of which some ranks get nothing."""
    model = build(shift, seed=seed)
    model.top = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    if mesh is not None:
        fully_shard(model.top, mesh=mesh)
    return model, OPTIMIZERS[name](model)


def legs(rank, root):
    line = init_device_mesh("cpu", (2,))
    copies = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "parts"))
    for name in OPTIMIZERS:
        model, optimizers = start(name, 0, mesh=line)
        train(model, All(optimizers), range(2))
        with torch.no_grad():
            model.top(torch.ones(1, 5))  # which leaves whole parameters in the modules
        fxembed.save(root / name, model, optimizers, background=True).result()
        for step, shift, mesh in [(2, None, copies), (3, None, line), (4, 1, line)]:
            model, optimizers = start(name, shift, seed=1, mesh=mesh)
            fxembed.load(root / name, model, optimizers, weights_only=True)
            train(model, All(optimizers), [step])
            fxembed.save(root / name, model, optimizers)
        plain, theirs = start(name)
        train(plain, All(theirs), range(5))
        assert_close(fxembed.full_state_dict(model), plain.state_dict())

    alone = nn.Module()
    alone.register_buffer("part", model.top[0].weight.detach())
    with pytest.raises(ValueError, match=r"'part' has 25 values, but .* have 1[05]"):
        fxembed.save(root / f"alone{rank}", alone)


def test_fsdp2_resumes_under_other_meshes_and_in_a_plain_model(tmp_path):
    on_ranks(2, legs, tmp_path)
    for name in OPTIMIZERS:
        (model, optimizers), (plain, theirs) = start(name, seed=2), start(name)
        fxembed.load(tmp_path / name, model, optimizers)
        train(model, All(optimizers), [5])
        train(plain, All(theirs), range(6))
        assert_close(model.state_dict(), plain.state_dict())
