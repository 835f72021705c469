"""A sharded or pruned weight behaves as the plain one does."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fxembed
from fxembed.tables.table import table_of

from ..helpers import assert_close, tables
from ..ranks import on_ranks
from ..sharded import KINDS, assert_trains_alike, backward, draw, loss, mixed, pair, train, whole

IDS = torch.tensor([[3, 40], [-1, 21]])
# With `w`, the weight. These need no copy of the table.
BY_PARTS = [
    "seen = w[IDS], w[7], w.data[-2], w.data[18:23, 1], w.data[[1, 30]], w.index_select(0, IDS[0])",
    "seen = F.embedding(IDS.abs(), w), F.embedding_bag(IDS.abs(), w.data)",
    "seen = w.sum(), w.mean(), w.norm(), torch.norm(w, 1), w.data.abs().max(), w.data.isnan().any()",
    "seen = w.data.norm(dim=1), w.data.sum(0), w.data.mean(1, keepdim=True), (w.data > 0).sum()",
    "w.data[0].zero_(); w.data[30] = 2.0; w.data[19:22, 2:5].add_(1); w.data[IDS[1]] *= 3",
    "w.data[IDS[0]] = torch.ones(2, 8); w.data.index_add_(0, IDS[0], torch.ones(2, 8))",
    "with torch.no_grad(): w[4].fill_(1); w.div_(w.norm(dim=1, keepdim=True).clamp(min=1))",
    "kept = w.data; w.data = torch.ones(41, 8); seen = w.sum(); w.data = kept",
    "scale = torch.tensor(2.0); scaled = w.data / scale; scale += 1; seen = scaled.norm()",
    "w.data = F.normalize(w.data); w.data.renorm_(2, 0, 0.5); w.data /= w.data.norm()",
    "nn.init.xavier_uniform_(w); nn.init.constant_(w[2], 0); nn.init.trunc_normal_(w.data[9])",
    "nn.init.normal_(w, std=0.1); nn.init.uniform_(w[1:]); w[3].data.zero_()",
]
GATHERED = [
    "seen = w.data.std(), w.data.T @ w.data, torch.cat([w.data, w.data]), w.data.view(-1)[5], w.tolist()",
    "seen = (v := torch.ones(41, 8)).lerp_(w.data, 0.5), w.data.numpy().sum(), copy.deepcopy(w)",
    "w.data[:, 0] = 1.0; w.data.T[3].mul_(2); w.data.cumsum_(0)",
    "nn.init.trunc_normal_(w, std=0.02, a=-0.01, b=0.01)",
    "dist.all_reduce(w.data); w.data /= 2; dist.broadcast(w.data, 0)",
    "seen = w[0] * w, w.t() @ w",
    "nn.init.orthogonal_(w); nn.init.ones_(w.T[2])",
]


def run(line, weight):
    torch.manual_seed(2)
    exec(line, names := {**globals(), "copy": copy, "F": F, "w": weight, "seen": ()})
    return names["seen"]


def _reads_and_writes(rank):
    for kind in KINDS[:3]:
        plain, model = pair(kind)
        weight = model.module.item.weight
        for line in BY_PARTS + GATHERED:
            table_of(weight).status.gathered = None
            seen = run(line, weight)
            reads = torch.__version__ >= "2.13" or "trunc_normal_" not in line  # to draw again
            assert bool(table_of(weight).status.gathered) == (line in GATHERED and reads), line
            try:
                assert_close(
                    torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.clone(), seen),
                    run(line, plain.item.weight),
                )
                assert_close(whole(model), plain.state_dict())
            except (AssertionError, TypeError) as error:
                raise AssertionError(f"{kind}: {line}") from error
        assert any("gathered whole" in f["reason"] for f in fxembed.explain(model).to_dict()["findings"])
    with pytest.raises(IndexError, match="Id 41 is out of range for table 'item'"):
        weight[torch.tensor([41])]
    with pytest.raises(ValueError, match="read-only"):
        weight.data.numpy()[0] = 1


def test_reads_and_writes():
    on_ranks(2, _reads_and_writes)


# Terms of a rank's loss.
BY_PARTS_IN_A_LOSS = [
    lambda w, rank: (
        w[IDS + rank * (IDS < 9)].sin().sum() + F.embedding(IDS.abs(), w, padding_idx=3).cos().sum()
    ),
    lambda w, rank: (w[rank] * w[18:23]).sum(),
    lambda w, rank: torch.sum(0.01 * torch.square(w)) + w.abs().mean() * (1 + rank),
    lambda w, rank: w.norm(2) / (3 + rank) + (w * w).sum().div_(99) + torch.norm(w, p=3) ** 3 / 99,
]
WHOLE_IN_A_LOSS = [lambda w, rank: (w[rank] @ w.T).logsumexp(0) + (w * 2).norm(dim=1).mean()]


def with_term(term):
    def loop(model, optimizer):
        is_plain, count = not hasattr(model, "module"), dist.get_world_size()
        module = model if is_plain else model.module
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 2)
            ranks = range(count) if is_plain else [dist.get_rank()]
            losses = [loss(model(*draw(step * count + r))) + term(module.item.weight, r) for r in ranks]
            (sum(losses) / len(losses)).backward()
            for p in module.parameters():
                p.grad.data /= 2
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return loop


def _in_a_loss(rank):
    for kind in KINDS[:3]:
        plain, model = pair(kind)
        for term in BY_PARTS_IN_A_LOSS + WHOLE_IN_A_LOSS:
            assert_trains_alike(plain, model, loop=with_term(term))
            assert bool(table_of(model.module.item.weight).status.gathered) == (term in WHOLE_IN_A_LOSS)
            assert term is not BY_PARTS_IN_A_LOSS[0] or tables(model)["item"]["update_fused"]
    with pytest.raises(RuntimeError, match="read the weight of table 'item' in different ways"):
        (model.module.item.weight * (1 + rank)).square().sum().backward()


def test_reads_that_have_a_gradient():
    on_ranks(2, _in_a_loss)


def _averaging(rank):
    def loop(model, optimizer):
        module = getattr(model, "module", model)
        averages = AveragedModel(module), AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for step in range(3):
            train(model, optimizer, 1, step)
            for average in averages:
                average.update_parameters(module)
        return [(average.state_dict(), average(*draw(7))) for average in averages]

    def by_hand(model, optimizer):
        for step in range(2):
            model.zero_grad()
            backward(model, step)
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad / p.grad.norm().clamp(min=1)

    def summing_gradients(model, optimizer):
        totals = None
        for step in range(3):
            train(model, optimizer, 1, step)
            gradients = [p.grad.clone() for p in model.parameters()]
            totals = gradients if totals is None else list(map(torch.add, totals, gradients))
        return [total.norm() for total in totals]

    plain, model = pair(mixed())
    assert_trains_alike(plain, model, loop=summing_gradients)
    assert_trains_alike(plain, model, loop=loop)
    assert_trains_alike(plain, model, loop=by_hand)
    assert_trains_alike(plain, model, torch.optim.Adafactor)


def test_averaged_models_and_optimizers_that_read_whole_weights():
    on_ranks(2, _averaging)


def test_a_pruned_weight_has_a_row_for_each_id():
    model = fxembed.transform(nn.Sequential(nn.Embedding(41, 8)), prune={"0": fxembed.Prune(0.5)})
    weight, ids = model[0].weight, torch.arange(41)
    rows = torch.no_grad()(model)(ids)
    for line in BY_PARTS[:4] + GATHERED[:2]:
        assert_close(
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.clone(), run(line, weight)),
            run(line, nn.Parameter(rows)),
        )
    assert_close(copy.deepcopy(model)(ids), rows)
    gradients = []
    for read in (lambda: model.eval()(ids), lambda: weight[ids], lambda: weight * 1):
        weight.grad = None
        read().square().sum().backward()
        gradients.append(weight.grad.local.clone())
    assert_close(gradients[1:], gradients[:1] * 2)
    weight.data[40].zero_()
    assert not model(ids)[40].any() and model(ids)[0].any()
