"""Models with the loops that their own libraries train them in, on made-up data.

`TRAINED[name](prepare)` builds one with its library's defaults, has `prepare` change the model in place, and
returns the model and a function that trains it for an epoch and gives the loss.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

Prepare = Callable[[nn.Module], object]
Training = tuple[nn.Module, Callable[[], float]]


class Size(NamedTuple):
    rows: int = 60
    width: int = 8
    batch: int = 16
    steps: int = 4  # in an epoch


SMALL = Size()


def deepctr(name: str, prepare: Prepare, size: Size = SMALL, optimizer: str = "adagrad") -> Training:
    """`fit`, which adds an L2 penalty on every table."""
    with mock.patch("threading.Thread.start"):  # on import, it starts a thread to look for updates online
        from deepctr_torch import inputs as f
        from deepctr_torch import models

    count, draw = size.batch * size.steps, np.random.default_rng(0)
    fields = [f.SparseFeat(field, size.rows, size.width) for field in ("user", "item")]
    columns = {field.name: draw.integers(1, size.rows, count) for field in fields}
    flat, arguments, tasks = [*fields, f.DenseFeat("cost")], None, 1
    columns |= {"cost": draw.random(count), "hist_item": draw.integers(1, size.rows, (count, 5))}
    columns["visits"] = draw.integers(1, 6, count)
    if name in ("DIN", "DIEN"):
        visited = f.SparseFeat("hist_item", size.rows, size.width, embedding_name="item")
        arguments = [*flat, f.VarLenSparseFeat(visited, 5, length_name="visits")], ["item"]
    elif name in ("ESMM", "MMOE", "PLE", "SharedBottom"):
        arguments, tasks = (flat,), 2
    elif name in ("AFM", "CCPM"):
        arguments = flat, fields
    model = getattr(models, name)(*arguments or ((flat,) if name in ("PNN", "MLR") else (flat, flat)))
    prepare(model)
    model.compile(optimizer, "binary_crossentropy" if tasks == 1 else ["binary_crossentropy"] * tasks)
    inputs, labels = {key: columns[key] for key in model.feature_index}, draw.integers(0, 2, (count, tasks))

    def epoch() -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            return model.fit(dict(inputs), labels, batch_size=size.batch, verbose=0).history["loss"][-1]

    return model, epoch


def recbole(name: str, prepare: Prepare, size: Size = SMALL, **settings: Any) -> Training:
    """Its `Trainer`, which calls `calculate_loss` and steps Adam."""
    model, trainer, data = recbole_parts(name, prepare, size, **settings)
    return model, lambda: float(np.sum(trainer._train_epoch(data, 0)))


def recbole_parts(name: str, prepare: Prepare, size: Size = SMALL, **settings: Any) -> tuple[Any, Any, Any]:
    """The model, its trainer and its loader."""
    sys.modules.setdefault("torch.utils.tensorboard", mock.MagicMock())  # its logs are not wanted
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.utils import get_model, get_trainer, init_seed

    family = get_model(name).__module__
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _write_atomic_files(Path("shop"), size, "sequential" in family)
        settings |= {"data_path": ".", "embedding_size": size.width, "train_batch_size": size.batch}
        settings |= {"load_col": None, "eval_args": {"split": {"RS": [1, 0, 0]}, "group_by": None}}
        settings |= {"use_gpu": False} | ({"embedding_size": 64} if name == "ConvNCF" else {})  # its least
        if "sequential" in family:
            settings |= {"hidden_size": size.width, "MAX_ITEM_LIST_LENGTH": 12, "selected_features": ["tags"]}
            settings["eval_args"]["order"] = "TO"
            settings |= {} if name in ("FPMC", "TransRec") else {"train_neg_sample_args": None}
        elif "general" not in family:
            settings |= {"LABEL_FIELD": "label", "numerical_features": ["cost"], "metrics": ["AUC"]}
            settings["eval_args"]["mode"], settings["valid_metric"] = "labeled", "AUC"
        with _as_recbole_expects():
            config = Config(name, "shop", config_dict=settings)
            init_seed(0, True)
            data = data_preparation(config, create_dataset(config))[0]
            prepare(model := get_model(name)(config, data._dataset))
        return model, get_trainer(config["MODEL_TYPE"], name)(config, model), data


@contextlib.contextmanager
def _as_recbole_expects() -> Iterator[None]:
    """Its set-up was written for older NumPy, pandas and SciPy, and looks at the command line."""
    import pandas
    from recbole.data.dataset import Dataset

    def fill_gaps(dataset: Any, fill: Any = Dataset._fill_nan) -> None:
        fill(dataset)
        for name in dataset.feat_name_list:
            getattr(dataset, name).fillna(0, inplace=True)

    with (
        mock.patch("recbole.config.Config.compatibility_settings"),
        mock.patch.object(
            pandas.Series, "agg", lambda column, f: column.map(f) if f is len else f(list(column))
        ),
        mock.patch.object(Dataset, "_fill_nan", fill_gaps),
        mock.patch(
            "scipy.sparse.dok_matrix._update", lambda matrix, new: matrix._dict.update(new), create=True
        ),
        mock.patch("sys.argv", [""]),
    ):
        yield


def _write_atomic_files(folder: Path, size: Size, timed: bool) -> None:
    draw, count = np.random.default_rng(0), size.batch * size.steps
    ids, pairs = np.arange(size.rows), draw.integers(size.rows, size=(2, count))
    files = {
        "inter": {"user_id:token": pairs[0], "item_id:token": pairs[1], "label:float": pairs[0] % 2},
        "user": {"user_id:token": ids, "region:token": ids % 5},
        "item": {
            "item_id:token": ids,
            "cost:float": ids % 7,
            "tags:token_seq": [f"{i % 3} {i % 4 + 3}" for i in ids],
        },
    }
    if timed:  # a few users, so that each has a sequence
        files["inter"] |= {
            "user_id:token": pairs[0] % max(count // 12, 1),
            "timestamp:float": np.arange(count),
        }
    folder.mkdir()
    for suffix, columns in files.items():
        lines = ("\t".join(map(str, row)) for row in [columns, *zip(*columns.values())])
        (folder / f"shop.{suffix}").write_text("\n".join(lines))


def geometric(name: str, prepare: Prepare, size: Size = SMALL) -> Training:
    """The loops of torch-geometric's examples, which call `loss`."""
    import torch_geometric.nn as library

    count, generator = size.batch * size.steps, torch.Generator().manual_seed(0)
    heads, tails = torch.randint(size.rows, (2, count), generator=generator)
    if name.startswith("Node2Vec"):
        # Its random walks need a compiled extension, so these go to any node at all.
        with (
            mock.patch.object(
                importlib.import_module("torch_geometric.nn.models.node2vec"), "WITH_PYG_LIB", True
            ),
            mock.patch.object(torch.ops.pyg, "random_walk", _walk, create=True),
        ):
            sparse = name.endswith("sparse")
            model = library.Node2Vec(
                torch.stack([heads, tails]), size.width, 6, 4, num_nodes=size.rows, sparse=sparse
            )
        loader = torch.utils.data.DataLoader(heads.tolist(), size.batch, collate_fn=model.sample)
    else:
        model, sparse = getattr(library, name)(size.rows, 7, size.width), False
        loader = model.loader(heads, tails % 7, tails, batch_size=size.batch, shuffle=True)
    prepare(model)
    optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(list(model.parameters()), lr=0.01)

    def epoch() -> float:
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            (loss := model.loss(*batch)).backward()
            optimizer.step()
            total += loss.item()
        return total

    return model, epoch


def _walk(starts: Tensor, _: Tensor, batch: Tensor, length: int, *biases: float) -> Tensor:
    return torch.column_stack([batch, torch.randint(len(starts) - 1, (len(batch), length))])


_NAMES = {
    deepctr: "AFM AFN AutoInt CCPM DCN DCNMix DIEN DIFM DIN DeepFM ESMM FiBiNET IFM MLR MMOE NFM ONN PLE PNN "
    "SharedBottom WDL xDeepFM",
    recbole: "BPR CDAE ConvNCF DGCF ENMF FISM LINE LightGCN MacridVAE NAIS NGCF NNCF NeuMF SGL "
    "SimpleX SpectralCF AFM AutoInt DCN DCNV2 DSSM DeepFM EulerNet FFM FM FNN FiGNN FwFM KD_DAGFM LR NFM PNN "
    "WideDeep xDeepFM",
    geometric: "Node2Vec Node2Vec.sparse ComplEx DistMult RotatE TransE",
}
TRAINED: dict[str, Callable[..., Training]] = {
    f"{library.__name__}.{name}": functools.partial(library, name)
    for library, names in _NAMES.items()
    for name in names.split()
}
