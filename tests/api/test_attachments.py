"""What was tied to a parameter holds when `transform` or `restore` gives it other contents."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward

import fxembed

from ..helpers import Model, assert_close
from ..ranks import on_ranks


def build(device="cpu"):
    with torch.device(device):
        return Model(
            lambda self, ids: self.top(self.table(ids)).sin().sum(),
            table=nn.Embedding(9, 4),
            top=nn.Linear(4, 1),
        )


def doubled(model):
    for p in model.parameters():
        p.register_hook(lambda gradient: gradient * 2)
    return optim.SGD(model.parameters(), 0.1).step


def after_accumulation(model):
    def descend(p):
        p.detach().sub_(p.grad, alpha=0.1)

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(descend)


def on_the_node(model):
    model.node = torch.autograd.graph.get_gradient_edge(model.top.weight).node
    for _ in range(2):
        model.node.register_prehook(lambda gradients: (gradients[0] * 2,))
    return optim.SGD(model.parameters(), 0.1).step


def in_backward(model):
    _apply_optimizer_in_backward(optim.Adagrad, model.parameters(), {"lr": 0.1, "eps": 1e-3})


def early_optimizers(model):
    each = [optim.Adagrad(part.parameters(), 0.1, initial_accumulator_value=2) for part in model.children()]
    return lambda: [optimizer.step() for optimizer in each]


def assert_trains_alike(attach, device, **options):
    plain, model = build(), build(device)
    steps = attach(plain), attach(model)
    fxembed.transform(model, **options)
    plain.load_state_dict(start := fxembed.full_state_dict(model))
    for each, step in zip((plain, model), steps):
        for at in range(3):
            each.zero_grad()
            each(torch.arange(at, at + 3)).backward()
            if step:
                step()
    assert_close(fxembed.full_state_dict(model), plain.state_dict())
    assert not any(torch.equal(value, start[name]) for name, value in plain.state_dict().items())


@pytest.mark.parametrize("attach", [doubled, after_accumulation, on_the_node, in_backward, early_optimizers])
def test_on_meta(attach):
    assert_trains_alike(attach, "meta")


def sharded(rank):
    for device in ("meta", "cpu"):
        in_backward(model := build(device))
        with pytest.raises(ValueError, match=r"'table' is to be sharded.*apply_optimizer_in_backward"):
            fxembed.transform(model, plan=fxembed.plan(model, sharding={"*": "row_wise"}))
        assert type(model.table.weight) is nn.Parameter and model.top.weight.device.type == device
    late = fxembed.transform(build(), plan=fxembed.plan(model, sharding={"*": "row_wise"}))
    refusal = "'table' is sharded" if torch.__version__ >= "2.13" else "next_functions"
    with pytest.raises(RuntimeError, match=refusal):
        in_backward(late)
        late.table(torch.tensor([[1]])).sum().backward()
    assert_trains_alike(in_backward, "meta", plan=fxembed.plan(model, sharding={"*": "replicated"}))
    assert_trains_alike(early_optimizers, "meta", plan=fxembed.plan(build(), sharding={"*": "row_wise"}))


def test_with_sharded_tables():
    on_ranks(2, sharded)


def test_handles_still_remove_hooks_and_later_hooks_run():
    model, seen = build("meta"), []
    weight = model.top.weight
    node = torch.autograd.graph.get_gradient_edge(weight).node
    handles = [
        weight.register_hook(lambda _: seen.append("tensor")),
        node.register_hook(lambda *_: seen.append("node")),
    ]
    fxembed.transform(model)
    weight.register_hook(lambda _: seen.append("later"))
    model(torch.arange(3)).backward()
    for handle in handles:
        handle.remove()
    model(torch.arange(3)).backward()
    assert seen == ["tensor", "later", "node", "later"]


def test_a_step_in_backward_is_refused_for_a_pruned_table():
    in_backward(model := build("meta"))
    with pytest.raises(ValueError, match="'table' is to be pruned"):
        fxembed.transform(model, prune={"table": fxembed.Prune(4)})


def test_a_hook_outlasts_pruning_and_restore():
    model, seen = build(), []
    model.table.weight.register_hook(seen.append)
    fxembed.transform(model, prune={"table": fxembed.Prune(4)})
    with pytest.raises(RuntimeError, match=r"'table' is pruned.* hooks"):
        model(torch.arange(3)).backward()
    seen.clear()
    fxembed.restore(model)(torch.arange(3)).backward()
    assert len(seen) == 1


def test_class_attributes_and_flags_are_kept():
    class Tagged(nn.Parameter):
        pass

    model = build("meta")
    model.top.weight = weight = Tagged(model.top.weight.detach())
    weight.decay, weight.grad_dtype = 0.5, torch.float64
    model.top.bias.requires_grad_(False)
    fxembed.transform(model)(torch.arange(3)).backward()
    assert model.top.weight is weight and model.top.bias.grad is None
    assert (type(weight), weight.decay, weight.grad.dtype) == (Tagged, 0.5, torch.float64)
