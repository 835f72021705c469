"""Tensors are found in any batch."""

from dataclasses import dataclass

import torch

from fxembed.utils.traverse import follow, tensors_in


@dataclass(slots=True)
class Ids:
    ids: torch.Tensor


@dataclass(slots=True)
class Labelled(Ids):
    labels: torch.Tensor


class Fields:
    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


def test_in_inherited_slots_and_behind_getattr():
    batch = Fields(train=Labelled(torch.zeros(1), torch.ones(1)))
    found = dict(tensors_in(batch))
    assert set(found) == {("fields", "train", "ids"), ("fields", "train", "labels")}
    assert all(follow(batch, path) is tensor for path, tensor in found.items())
