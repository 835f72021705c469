"""Whole models and jagged inputs on the CPU, beside TorchRec and the untransformed models."""

from __future__ import annotations

import contextlib
import io
import statistics
import tempfile
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from third_party import MODELS
from timing import THREADS, Step, print_header, print_row, race, ratio
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import fxembed


class Dlrm(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    bags: range  # their sizes
    bottom: list[int]  # the dense layers
    top: list[int]
    row_wise: bool  # whether the tables' Adagrad is

    @property
    def keys(self) -> list[str]:
        return [f"f{i}" for i in range(self.tables)]

    @property
    def optimizer(self) -> type[torch.optim.Optimizer]:
        return fxembed.optim.RowWiseAdagrad if self.row_wise else torch.optim.Adagrad


SETTLING = 17  # calls, after which a model has chosen whether to run as written
HEAVY = Dlrm(26, 100_000, 64, 1024, range(10, 11), [128, 64], [256, 64, 1], row_wise=True)
LIGHT = Dlrm(8, 100_000, 16, 512, range(6), [64, 16], [64, 32, 1], row_wise=False)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[tuple]) -> Step:
    def step(number: int) -> None:
        optimizer.zero_grad()
        outputs = tree_leaves(model(*batches[number % len(batches)]))
        sum(output.square().mean() for output in outputs if isinstance(output, Tensor)).backward()
        optimizer.step()

    return step


def build_dlrm(device: str, size: Dlrm = HEAVY) -> nn.Module:
    """TorchRec's DLRM, with its tables on `device`."""
    import torchrec
    from torchrec.models.dlrm import DLRM

    configs = [
        torchrec.EmbeddingBagConfig(size.rows, size.width, f"t{key}", feature_names=[key])
        for key in size.keys
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
    return DLRM(tables, 13, size.bottom, size.top, dense_device=torch.device("cpu"))


def draw_dlrm_batch(dtype: torch.dtype = torch.int64, size: Dlrm = HEAVY) -> tuple:
    from torchrec import KeyedJaggedTensor

    lengths = torch.randint(size.bags.start, size.bags.stop, (size.tables * size.batch,), dtype=dtype)
    ids = torch.randint(size.rows, (int(lengths.sum()),), dtype=dtype)
    return torch.randn(size.batch, 13), KeyedJaggedTensor(size.keys, ids, None, lengths)


def under_torchrec(model: nn.Module, size: Dlrm = HEAVY) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Adagrad, which for the tables is fused into backward."""
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    tables = [p for name, p in model.named_parameters() if "sparse_arch" in name]
    _apply_optimizer_in_backward(
        RowWiseAdagrad if size.row_wise else torch.optim.Adagrad, tables, {"lr": 0.01}
    )
    model = DistributedModelParallel(model, device=torch.device("cpu"))
    return model, torch.optim.Adagrad(p for name, p in model.named_parameters() if "sparse_arch" not in name)


def dlrm() -> None:
    """Row-wise Adagrad on the tables and Adagrad on the rest, in both."""
    batches = [draw_dlrm_batch() for _ in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        ours = fxembed.transform(build_dlrm("cpu"), strict=True)
        steps = {
            "TorchRec, fused": _step(*under_torchrec(build_dlrm("meta")), batches),
            "fxembed": _step(ours, fxembed.optim.RowWiseAdagrad(ours.parameters()), batches),
        }
        print_header("DLRM step on one rank, ms", "threads", *steps, "ratio")
        for threads in THREADS:
            torch.set_num_threads(threads)
            peer, own = race(steps).values()
            print_row(threads, peer, own, ratio(peer, own))
        dist.destroy_process_group()


def conversion() -> None:
    from tensordict import TensorDict
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt

    def draw(size: int) -> Tensor:
        offsets = nn.functional.pad(torch.randint(6, (size,)).cumsum(0), (1, 0))
        return torch.nested.nested_tensor_from_jagged(torch.randint(1000, (int(offsets[-1]),)), offsets)

    torch.set_num_threads(1)
    print_header("A TensorDict of 200 jagged features, ms", "batch", "maybe_td_to_kjt", "td_to_kjt", "ratio")
    for size in (32, 512, 2048):
        batch = TensorDict({f"f{i}": draw(size) for i in range(200)}, [size])
        contenders = {
            f.__name__: lambda _, f=f, batch=batch: f(batch) for f in (maybe_td_to_kjt, fxembed.td_to_kjt)
        }
        peer, own = race(contenders, rounds=30).values()
        print_row(size, peer, own, ratio(peer, own))


def zoo() -> None:
    torch.set_num_threads(2)
    columns = ("model", "tables", "batched calls", "untransformed", "fxembed", "ratio")
    print_header("Third-party models: a step with Adagrad at batch 2048, ms", *columns)
    for name, build in MODELS.items():
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            (plain, draw), (fused, _) = build(), build()
            batches = [draw(2048) for _ in range(3)]
            models = {"plain": plain, "fused": fxembed.transform(fused, kernel="cpu")}
            steps = {key: _step(m, torch.optim.Adagrad(m.parameters()), batches) for key, m in models.items()}
            peer, own = race(steps).values()
            with torch.profiler.profile() as profile:
                fused(*batches[0])
        calls = sum(event.name == "fxembed::lookup" for event in profile.events())
        tables = len(fxembed.explain(fused).to_dict()["tables"])
        print_row(name, tables, calls, peer, own, ratio(peer, own))


def small() -> None:
    """With default options, so that a model may run as written."""
    torch.set_num_threads(1)
    settings = {
        "training, 32": 32,
        "training, 200": 200,
        "inference, 1": 1,
        "inference, 200": 200,
    }
    print_header(
        "Third-party models with tiny tables: speed over the untransformed model's", "model", *settings
    )
    rows = []
    for name, build in MODELS.items():
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            (plain, draw), (fused, _) = build(), build()
            models = {"plain": plain, "fused": fxembed.transform(fused)}
            rows.append([_gain(models, draw, size, "training" in text) for text, size in settings.items()])
        print_row(name, *(f"{gain:.2f}x" if gain else "" for gain in rows[-1]))
    for title, of in {"least": min, "median": statistics.median, "most": max}.items():
        print_row(title, *(f"{of(filter(None, column)):.2f}x" for column in zip(*rows)))


def _gain(
    models: dict[str, nn.Module], draw: Callable[[int], tuple], size: int, trains: bool
) -> float | None:
    batches = [draw(size) for _ in range(3)]
    steps = {key: _step_or_call(model.train(trains), batches) for key, model in models.items()}
    with torch.set_grad_enabled(trains):
        try:
            steps["plain"](0)
        except (IndexError, RuntimeError):  # some models squeeze a batch of 1 away
            return None
        for number in range(SETTLING):
            steps["fused"](number)
        peer, own = race(steps, 10, 16 if size < 200 or not trains else 4).values()
    return peer.median / own.median


def _step_or_call(model: nn.Module, batches: list[tuple]) -> Step:
    if model.training:
        return _step(model, torch.optim.Adagrad(model.parameters()), batches)
    return lambda number: model(*batches[number % len(batches)])
