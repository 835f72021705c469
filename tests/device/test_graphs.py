"""Whole steps in a CUDA graph."""

from functools import partial

import pytest
import torch
from torch import optim

import fxembed

from ..helpers import tables
from .models import Many, moved, step
from .running import DEVICE, assert_matches, marks, on_device, runtime, simulated_only, there

pytestmark = marks


def capture(model, optimizer, ids, warm_up, step=step):
    """As torch's manual does."""
    (side := runtime().Stream()).wait_stream(runtime().current_stream())
    with runtime().stream(side):
        for each in warm_up:
            step(model, optimizer, ids.copy_(each))
    runtime().current_stream().wait_stream(side)
    optimizer.zero_grad()
    with runtime().graph(graph := runtime().CUDAGraph()):
        loss = step(model, optimizer, ids)
    return graph, loss


def regularised(model, optimizer, ids):
    optimizer.zero_grad()
    (loss := model(ids).square().mean() + 0.01 * model.tables[0].weight.square().sum()).backward()
    optimizer.step()
    return loss.detach()


CASES = {
    "AdamW": (partial(optim.AdamW, eps=1e-3), True, step),
    "RMSprop": (partial(optim.RMSprop, eps=1e-2, momentum=0.5), True, step),
    "clipped SGD": (optim.SGD, False, partial(step, clip=True)),
    "RowWiseAdagrad": (partial(fxembed.optim.RowWiseAdagrad, eps=1e-3), False, step),
    "regularised Adam": (partial(optim.Adam, eps=1e-3), True, regularised),
}


def replays(case):
    make, is_capturable, step = CASES[case]
    model = moved(plain := Many(3, "mean", padding=2), strict=True)
    options = {"lr": torch.tensor(0.05, device=DEVICE), "capturable": True} if is_capturable else {"lr": 0.05}
    own, its = make(plain.parameters(), lr=0.05), make(model.parameters(), **options)
    warm_up = [plain.draw(seed) for seed in range(3)]
    graph, loss = capture(model, its, ids := there(warm_up[0]), warm_up, step)
    for each in warm_up:
        step(plain, own, each)
    for seed in range(3, 6):
        if is_capturable:
            its.param_groups[0]["lr"].fill_(rate := 0.1 / seed)
            own.param_groups[0]["lr"] = rate
        ids.copy_(plain.draw(seed))
        graph.replay()
        assert_matches(loss, step(plain, own, plain.draw(seed)))
        with torch.no_grad():  # which must not disturb the graph's memory
            assert_matches(model(there(plain.draw(0))), plain(plain.draw(0)))
    assert_matches(model.state_dict(), plain.state_dict())
    assert tables(model)["tables.1"]["update_fused"]


@pytest.mark.parametrize("case", CASES)
def test_a_replay_on_new_ids_trains_as_the_plain_model(case):
    on_device(replays, case)


def uploads_nothing():
    from . import simulator

    model = moved(plain := Many(3))
    ids = there(plain.draw(0))
    for make in (optim.Adagrad, partial(optim.Adam, capturable=True)):
        optimizer = make(model.parameters())
        for number in range(11):
            ids.copy_(plain.draw(number))
            simulator.streams.uploads.clear()
            simulator.launches.clear()
            step(model, optimizer, ids)
            assert len(simulator.launches) == 6 and not (number >= 8 and simulator.streams.uploads)


@simulated_only
def test_a_steady_step_uploads_nothing():
    on_device(uploads_nothing)


def refusals():
    plain = Many(1)
    for make, prune, why in [
        (fxembed.optim.LazyAdam, None, "counts its steps on the host"),
        (optim.SGD, {"tables.0": fxembed.Prune(20)}, "'tables.0' is pruned"),
    ]:
        model = moved(plain, prune=prune)
        with pytest.raises(RuntimeError, match=f"cannot be captured in a CUDA graph: .*{why}"):
            capture(model, make(model.parameters()), there(plain.draw(0)), [plain.draw(0)])


def test_what_a_replay_would_get_wrong_is_refused():
    on_device(refusals)


def bad_id():
    model = moved(plain := Many(2))
    graph, _ = capture(model, optim.SGD(model.parameters()), ids := there(plain.draw(0)), [plain.draw(0)])
    ids.fill_(60)
    graph.replay()
    with pytest.raises(RuntimeError, match=r"A bad id or offset, in table 'tables\.0'"):
        runtime().synchronize()


@simulated_only
def test_a_bad_id_fails_a_replay():
    on_device(bad_id)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_dense_stage(mode):
    model = moved(plain := Many(3), compile=True, mode=mode)
    own, its = (optim.Adagrad(each.parameters(), 0.1, eps=1e-3) for each in (plain, model))
    for seed in range(5):
        assert_matches(step(model, its, there(plain.draw(seed))), step(plain, own, plain.draw(seed)))
    assert_matches(model.state_dict(), plain.state_dict())


def sharded(rank):
    model = moved(plain := Many(1), plan=fxembed.plan(plain, sharding={"*": "table_wise"}))
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph: its tables are sharded"):
        capture(model, optim.SGD(model.parameters()), there(plain.draw(0)), [plain.draw(0)])


def test_a_sharded_step_is_refused():
    on_device(sharded, ranks=1)


def backward_alone():
    """As torch's manual does under `GradScaler`, the step is left out of the graph."""

    def backward(model, optimizer, ids):
        (model(ids) - 1).square().mean().backward()

    def clip(model):
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)

    model = moved(plain := Many(1))
    for make, between in ((optim.SGD, clip), (partial(optim.NAdam, eps=1e-3), id)):
        own, its = make(plain.parameters(), lr=0.05), make(model.parameters(), lr=0.05)
        graph, _ = capture(model, its, ids := there(plain.draw(0)), [plain.draw(0)], backward)
        for seed in range(3):
            own.zero_grad()
            backward(plain, own, plain.draw(seed))
            ids.copy_(plain.draw(seed))
            graph.replay()
            for each, optimizer in ((plain, own), (model, its)):
                between(each)
                optimizer.step()
        assert_matches(model.state_dict(), plain.state_dict())

    its.zero_grad()
    backward(model, its, ids)
    its.zero_grad(set_to_none=False)
    with (
        pytest.raises(RuntimeError, match="adds to the earlier gradients"),
        runtime().graph(runtime().CUDAGraph()),
    ):
        backward(model, its, ids)


def test_a_graph_of_forward_and_backward():
    on_device(backward_alone)
