"""What DistributedDataParallel is told reaches the sharded tables as it would plain ones, or is refused."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.parallel.distributed import _MixedPrecision

import fxembed

from ..helpers import Model, assert_close
from ..ranks import on_ranks
from ..sharded import uncaptured, whole


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.small, self.top = nn.Embedding(40, 4), nn.Embedding(10, 4), nn.Linear(4, 1)

    def forward(self, ids):
        return self.top(self.item(ids) * self.small(ids % 10)).square().mean()


def sharded(model):
    sharding = {"*": "replicated", "item": "row_wise"}
    return fxembed.transform(model, plan=fxembed.plan(model, sharding=sharding))


def train(wrapper, steps=3):
    optimizer, generator = torch.optim.SGD(wrapper.parameters(), 0.1), torch.Generator()
    generator.manual_seed(dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        wrapper(torch.randint(40, (8,), generator=generator)).backward()
        optimizer.step()


def assert_as_plain_ddp(wrap, prepare=lambda model: None, loop=train):
    torch.manual_seed(dist.get_rank())
    model = copy.deepcopy(plain := Net())
    for each in (plain, model):
        prepare(each)
    for each in (plain, sharded(model)):
        loop(wrap(each))
    assert_close(whole(model), whole(plain))


def hooked(hook, state=None):
    def wrap(model):
        (wrapper := DDP(model)).register_comm_hook(state, hook)
        return wrapper

    return wrap


def ignoring(*names):
    return lambda model: DDP._set_params_and_buffers_to_ignore_for_model(model, list(names))


def with_options(rank):
    for options in (
        {"static_graph": True},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True, "bucket_cap_mb": 1},
        {"device_mesh": init_device_mesh("cpu", (2,))},
    ):
        assert_as_plain_ddp(lambda model: DDP(model, **options))  # noqa: B023
    assert_as_plain_ddp(DDP, ignoring("small.weight"))  # each rank has its own from the start

    def delayed(model):
        named = [("item.weight", model.item.weight)]
        return DDP(model, delay_all_reduce_named_params=named, param_to_hook_all_reduce=model.top.weight)

    # torch never waits for the delayed gradients, so plain DDP is the oracle without that option.
    assert_as_plain_ddp(lambda model: delayed(model) if "forward" in vars(model) else DDP(model))

    ignoring("item.weight")(model := sharded(Net()))
    with pytest.raises(ValueError, match=r"'item' is sharded .*_to_ignore.* Take it off .*'replicated'"):
        DDP(model)
    model.item.requires_grad_(False)
    train(DDP(model))

    model = sharded(Net())
    with pytest.raises(ValueError, match=r"'item' is sharded .*param_to_hook_all_reduce"):
        named = list(model.top.named_parameters("top"))
        DDP(model, delay_all_reduce_named_params=named, param_to_hook_all_reduce=model.item.weight)
    with pytest.raises(ValueError, match=r"'item' is sharded .*mixed_precision.*autocast"):
        DDP(model, mixed_precision=_MixedPrecision(*[torch.bfloat16] * 3))
    with pytest.raises(ValueError, match=r"'item' is sharded .* would never update it"):
        DDP(model)._register_fused_optim(torch.optim.SGD, 0.1)
    alone = [dist.new_group([each]) for each in range(2)][rank]
    with pytest.raises(ValueError, match=r"'item' was transformed for ranks \[0, 1\]"):
        DDP(model)._update_process_group(alone)
    with pytest.raises(ValueError, match=r"'item' was transformed for ranks \[0, 1\]"):
        hooked(default_hooks.allreduce_hook, alone)(model)


def test_arguments_and_lists():
    on_ranks(2, with_options)


def averaging(state, bucket):
    return default_hooks.allreduce_hook(None, bucket)


def summing(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


@uncaptured
def with_hooks(rank):
    def builtin(model, kind=dist.BuiltinCommHookType.ALLREDUCE):
        (wrapper := DDP(model))._register_builtin_comm_hook(kind)
        return wrapper

    assert_as_plain_ddp(hooked(default_hooks.allreduce_hook))
    assert_as_plain_ddp(builtin)
    with pytest.warns(UserWarning, match=r"`averaging` does not see the gradients of tables \['item'\]"):
        assert_as_plain_ddp(hooked(averaging))
    warnings.filterwarnings("ignore", "fxembed: the communication hook")

    train(wrapper := hooked(averaging)(sharded(Net())))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        train(wrapper, 2)
    assert all_reduce.call_count == 2  # the hook's own
    train(hooked(default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook))(sharded(Net())))

    # DDP's own hook for this is neither checked nor warned of. Its backward needs an accelerator.
    _apply_optimizer_in_backward(torch.optim.SGD, (model := sharded(Net())).top.parameters(), {"lr": 0.1})
    with warnings.catch_warnings(record=True, action="always") as caught, mock.patch("torch.Stream"):
        DDP(model)(torch.arange(4))
    assert not any("communication hook" in str(each.message) for each in caught)

    fp16 = dist.BuiltinCommHookType.FP16_COMPRESS
    for wrap in (hooked(default_hooks.fp16_compress_hook), lambda model: builtin(model, fp16)):
        model = copy.deepcopy(plain := Net())
        for wrapper in (wrap(plain), wrap(sharded(model))):
            wrapper(torch.arange(40)[rank::2]).backward()  # each id once, so both round the same numbers
        gradient = model.item.weight.grad.local.clone()
        assert torch.equal(gradient, gradient.half().float())
        assert_close(gradient, plain.item.weight.grad[20 * rank :][:20])
    del wrapper
    model.zero_grad()
    DDP(model)(torch.arange(40)).backward()  # the hook went with its wrapper
    gradient = model.item.weight.grad.local.clone()
    assert not torch.equal(gradient, gradient.half().float())

    refusal = r"'item' is sharded .* cannot go through the communication hook .*'replicated'"
    for hook in (summing, debugging_hooks.noop_hook):
        before = whole(model := sharded(Net()))["item.weight"]
        with pytest.raises(ValueError, match=refusal):
            train(hooked(hook)(model))
        assert torch.equal(whole(model)["item.weight"], before)
    with pytest.raises(ValueError, match=refusal):
        hooked(powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(None))(sharded(Net()))
    with pytest.raises(ValueError, match=refusal):
        hooked(summing)(sharded(nn.ModuleDict({"item": nn.Embedding(40, 4)})))


def test_communication_hooks():
    on_ranks(2, with_hooks)


@uncaptured
def joining(rank):
    def even(wrapper):
        with wrapper.join():
            train(wrapper)

    def until_one_ends(wrapper):
        with pytest.raises(RuntimeError, match="exhausted"), wrapper.join(throw_on_early_termination=True):
            train(wrapper, 2 + rank)

    assert_as_plain_ddp(DDP, loop=even)
    assert_as_plain_ddp(DDP, loop=until_one_ends)
    for steps in (0, 1, 3):  # DDP rebuilds its buckets in the second
        model = Net()
        model.register_buffer("broadcast_by_ddp", torch.zeros(1))
        wrapper = DDP(sharded(model))
        with (
            pytest.raises(ValueError, match=r"'item' .* rank 0, which has run out .*fxembed.pipeline"),
            wrapper.join(),
        ):
            train(wrapper, steps + rank)

    wrapper = DDP(fxembed.transform(Net()))  # with no sharded table, it works, and no drift is seen
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
    for _ in range(2):
        with wrapper.join():
            for _ in range(2 + rank):
                wrapper(torch.arange(8) + rank).backward()
                optimizer.step()


def test_join():
    on_ranks(2, joining, timeout=120)


def too_early(rank):
    def build(rows, **options):
        with mock.patch.object(dist, "is_initialized", lambda: False):
            model = nn.Sequential(nn.EmbeddingBag(rows, 16), nn.Linear(16, 1))
            return fxembed.transform(model, plan=fxembed.plan(model, **options) if options else None)

    with pytest.warns(UserWarning, match=r"tables \['0'\] are not sharded, since `transform` ran before"):
        DDP(nn.Sequential(build(200_000)))
    for model in (build(20), build(200_000, world_size=1), fxembed.restore(build(200_000))):
        DDP(model)
    DDP(fxembed.transform(build(200_000)))


def test_transform_before_the_process_group_warns_at_the_ddp_line():
    on_ranks(2, too_early)


SPARE_OUTPUTS = [
    lambda self, ids: F.cross_entropy(self.used(ids) @ self.item.weight.T, ids),
    lambda self, ids: self.item.weight[ids, 0].sum(),
    lambda self, ids: self.item.weight.norm(2),
    lambda self, ids: self.item.weight.square().sum(),
    lambda self, ids: self.item.weight.cumsum(0).sum(),
]


def _ignored_outputs(rank):
    warnings.filterwarnings("ignore", "fxembed")
    for spare, kind in itertools.product(SPARE_OUTPUTS, ("row_wise", "replicated")):
        torch.manual_seed(0)
        tables = {name: nn.Embedding(9, 4) for name in ("used", "item")}
        plain = Model(lambda self, ids, spare=spare: (self.used(ids).sum(), spare(self, ids)), **tables)
        model = fxembed.transform(copy.deepcopy(plain), plan=fxembed.plan(plain, sharding={"item": kind}))
        for each in (plain, model):
            optimizer = torch.optim.AdamW(each.parameters(), 0.1, eps=1e-3, weight_decay=0.5)
            wrapped = DDP(each, find_unused_parameters=True)
            for users in ([], [1]):
                optimizer.zero_grad()
                sum(wrapped(torch.arange(3) + rank)[: 1 + (rank in users)]).backward()
                assert (each.item.weight.grad is None) == (not users)
                optimizer.step()
        assert_close(fxembed.full_state_dict(model), plain.state_dict())


def test_an_output_that_the_loss_ignores_gives_no_gradient():
    on_ranks(2, _ignored_outputs)
