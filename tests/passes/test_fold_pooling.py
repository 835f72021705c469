"""Pooling that is written by hand becomes a pooled lookup."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxembed
from fxembed.kernels.interface import Pooling
from fxembed.ops.lookup import TableBatchedLookup

from ..helpers import Model, assert_close, assert_same, gradients, twins


def folded(forward, kernel="auto", device="cpu"):
    """Compare with the plain model, and say whether the first table's rows are summed in the kernel."""
    calls = []

    def collect(gm):
        calls[:] = [module for module in gm.modules() if isinstance(module, TableBatchedLookup)]

    model = Model(
        forward, a=nn.Embedding(9, 4, padding_idx=0), b=nn.Embedding(9, 1), scale=nn.Parameter(torch.ones(1))
    )
    nn.init.normal_(model.a.weight)  # the padding row is read like any other
    plain, fused = twins(model.to(device), kernel=kernel, passes=[*fxembed.passes.DEFAULT, collect])
    for size in (5, 7):
        ids = torch.randint(9, (size, 3), device=device)
        ids[1] = 0
        assert_same(plain, fused, ids)
    (call,) = calls
    return next(
        lookup.summed or lookup.pooling == Pooling.SUM
        for lookup in call.lookups
        if call.names[lookup.table] == "a"
    )


def masked_mean(self, ids):
    mask = (ids != 0).float()
    return (self.a(ids) * mask.unsqueeze(-1)).sum(1) / (mask.sum(1, keepdim=True) + 0.25)


def by_bmm(self, ids):
    mask = (ids > 2).unsqueeze(1).float()
    return torch.bmm(mask, self.a(ids)).squeeze(1) / (mask.sum(-1) + 1e-16)


def by_repeated_mask(self, ids):
    rows = self.a(ids)
    mask = torch.repeat_interleave((torch.arange(3) < ids[:, :1]).unsqueeze(2), rows.shape[-1], dim=2)
    return torch.sum(rows * mask.float(), dim=1, keepdim=False)


def empty_bags_divided_by_zero(self, ids):
    padding = ids == 0
    return (self.a(ids).masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, True)).nan_to_num()


FOLDED = {
    "masked_fill": empty_bags_divided_by_zero,
    "negated": lambda self, ids: self.a(ids).masked_fill(~(ids != 0).unsqueeze(-1), 0.0).mean(1),
    "where": lambda self, ids: torch.where(ids.ne(0)[..., None], self.a(ids), 0).sum(1),
    "sum": lambda self, ids: self.a(ids).sum(1),
    "mean": lambda self, ids: torch.mean(self.a(ids), dim=-2, keepdim=True).relu_(),
    "three axes": lambda self, ids: self.a(torch.stack([ids, ids.flip(0)], 1)).mean([2]),
    "masked mean": masked_mean,
    "bool mask first": lambda self, ids: ((ids > 3)[..., None] * self.a(ids)).mean(1),
    "bmm": by_bmm,
    "matmul": lambda self, ids: ids[:, None].float() @ self.a(ids),
    "repeated mask": by_repeated_mask,
}


@pytest.mark.parametrize("forward", FOLDED.values(), ids=FOLDED)
def test_folded(forward):
    assert folded(forward)


def test_a_view_of_a_folded_result_is_not_merged_with_its_repeat_if_it_is_written_to():
    def forward(self, ids):
        first, second = (self.a(ids).sum(1, keepdim=True).squeeze(1) for _ in range(2))
        first /= 3
        return first + second

    assert folded(forward)


def test_a_checkpoint_around_the_call_that_compiles():
    plain, fused = twins(Model(lambda self, ids: self.a(ids).mean(1).sin(), a=nn.Embedding(9, 4)))
    for model in (plain, fused):
        checkpoint(model, torch.arange(6).view(2, 3), use_reentrant=False).sum().backward()
    assert_close(gradients(fused), gradients(plain))


def test_on_every_kernel(engine):
    assert folded(lambda self, ids: masked_mean(self, ids) + self.a(ids.flip(1)).mean(1), *engine)


def rows_used_twice(self, ids):
    rows = self.a(ids)
    return rows.sum(1) * rows.square().sum(1)


def mask_changed_afterwards(self, ids):
    mask = (ids != 0).float()[..., None]
    with torch.no_grad():
        rows = self.a(ids) * mask
        mask.zero_()
        return rows.sum(1)


def ids_changed_afterwards(self, ids):
    with torch.no_grad():
        rows = self.a(ids)
        ids.zero_()
        return rows.sum(1)


LEFT_ALONE = {
    "filled with ones": lambda self, ids: self.a(ids).masked_fill((ids == 0)[..., None], 1).sum(1),
    "all but padding filled": lambda self, ids: self.a(ids).masked_fill((ids != 0)[..., None], 0).sum(1),
    "another id filled": lambda self, ids: self.a(ids).masked_fill((ids == 2)[..., None], 0).sum(1),
    "filled by other ids": lambda self, ids: self.a(ids).masked_fill((ids // 2 == 0)[..., None], 0).sum(1),
    "over the batch": lambda self, ids: self.a(ids).sum(0),
    "over the width": lambda self, ids: self.a(ids).sum(-1),
    "everything": lambda self, ids: self.a(ids).sum(),
    "in another dtype": lambda self, ids: self.a(ids).sum(1, dtype=torch.float64),
    "a mask for each column": lambda self, ids: (self.a(ids) * (ids[..., None] > torch.arange(4))).sum(1),
    "a trained mask": lambda self, ids: (self.a(ids) * (ids[..., None] * self.scale)).sum(1),
    "attention": lambda self, ids: (self.a(ids) * self.b(ids).detach().softmax(1)).sum(1),
    "two rows of weights": lambda self, ids: torch.bmm(torch.stack([ids, ids + 1], 1).float(), self.a(ids)),
    "reshaped in place": lambda self, ids: self.a(ids).sum(1).unsqueeze_(1),
    "rows used twice": rows_used_twice,
    "mask changed": mask_changed_afterwards,
    "ids changed": ids_changed_afterwards,
}


@pytest.mark.parametrize("forward", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_left_alone(forward):
    assert not folded(forward)
