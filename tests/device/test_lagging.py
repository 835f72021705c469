"""Tables that lag on the device."""

from functools import partial

import torch
from torch import optim

from fxembed.optim.lagging import _lag_of

from ..helpers import tables
from ..lagging import always_lagging
from .models import Many, moved, step
from .running import assert_matches, marks, on_device, runtime, there, waits
from .test_graphs import capture

pytestmark = marks
MOMENTUM = partial(optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.1)


def training():
    model = moved(plain := Many(2, None, padding=2))
    for make in (
        partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.3),
        partial(optim.Adam, lr=0.02, eps=1e-3, amsgrad=True),
        partial(optim.RMSprop, lr=0.003, eps=1e-2, momentum=0.5, centered=True),
        MOMENTUM,
    ):
        own, its = make(plain.parameters()), make(model.parameters())
        with always_lagging():
            for seed in range(5):
                step(plain, own, plain.draw(seed))
                ids = there(plain.draw(seed))
                with waits() as seen:
                    step(model, its, ids)
                assert not (seed and seen)
        assert _lag_of(model.tables[0].weight).history.now == 5
        assert_matches(
            [model.state_dict(), its.state_dict()["state"]], [plain.state_dict(), own.state_dict()["state"]]
        )


def test_training():
    on_device(training)


def streams_and_graphs():
    model = moved(plain := Many(1))
    own, its, ids = MOMENTUM(plain.parameters()), MOMENTUM(model.parameters()), there(plain.draw(9))
    with always_lagging():
        with torch.no_grad():
            model(ids)  # which compiles
        for seed in range(3):
            step(plain, own, plain.draw(seed))
            step(model, its, there(plain.draw(seed)))
        runtime().synchronize()
        with torch.no_grad():
            with runtime().stream(runtime().Stream()):
                model(ids)
            assert_matches(model(ids), plain(plain.draw(9)))
        runtime().synchronize()
        assert _lag_of(model.tables[0].weight)

        graph, _ = capture(model, its, ids, [plain.draw(4)])
        step(plain, own, plain.draw(4))
        for seed in range(5, 9):
            ids.copy_(plain.draw(seed))
            graph.replay() if seed % 2 else step(model, its, ids)
            step(plain, own, plain.draw(seed))
    assert "CUDA graph" in tables(model)["tables.0"]["lag_reason"]
    assert_matches(model.state_dict(), plain.state_dict())


def test_a_second_stream_and_a_graph():
    on_device(streams_and_graphs)
