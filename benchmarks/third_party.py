"""45 recommenders from four libraries, as published, over one made-up shop's features.

`MODELS[name]()` returns a model and a function from a batch size to random arguments for it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, Callable[[int], tuple]]

SIZES = {"shopper": 37, "region": 13, "product": 61, "brand": 19}
WORDS, WIDTH, STEPS = 23, 8, 6
LAYERS = (12, WIDTH)


def shop_batch(size: int) -> dict[str, Tensor]:
    """Every feature that any model here reads. Sequences end in zeros."""
    batch = {name: torch.randint(1, rows, (size,)) for name, rows in SIZES.items()}
    batch["visits"] = torch.randint(2, STEPS + 1, (size,)).index_fill(0, torch.tensor([0]), STEPS)
    visited = torch.arange(STEPS) < batch["visits"][:, None]
    for name in ("hist_product", "hist_brand", "neg_hist_product", "neg_hist_brand", "next_product"):
        batch[name] = torch.randint(1, SIZES[name.rpartition("_")[2]], (size, STEPS)).where(visited, 0)
    batch["query"] = torch.randint(1, WORDS, (size, STEPS)).where(visited.roll(1, 0), 0)
    batch["rivals"] = torch.randint(1, SIZES["product"], (size, 4))
    return batch | {"cost": torch.rand(size), "hour": torch.rand(size), "label": torch.rand(size).round()}


def torchfm(path: str) -> Built:
    """One table for all fields, and a matrix of ids."""
    module, name = path.split(".")
    kind = getattr(importlib.import_module(f"torchfm.model.{module}"), name)
    options = {
        **{"embed_dim": WIDTH, "atten_embed_dim": WIDTH, "attn_size": 5, "num_heads": 2, "num_layers": 2},
        **{"mlp_dims": LAYERS, "cross_layer_sizes": (6, 4), "dropout": 0.1, "dropouts": (0.1, 0.1, 0.1)},
    }
    wanted = kind.__init__.__code__.co_varnames[: kind.__init__.__code__.co_argcount]
    model = kind(list(SIZES.values()), **{key: value for key, value in options.items() if key in wanted})
    return model, lambda size: (torch.stack([torch.randint(rows, (size,)) for rows in SIZES.values()], 1),)


def rechub(name: str) -> Built:
    """A table for each feature, and a dict of tensors."""
    from torch_rechub.basic import features as f
    from torch_rechub.models import matching, multi_task, ranking

    def ids(width: int = WIDTH, copies: int = 1) -> list[Any]:
        return [f.SparseFeature(field, rows * copies, width) for field, rows in SIZES.items()]

    def sequence(field: str, table: str, pooling: str = "concat") -> Any:
        return f.SequenceFeature(field, SIZES[table], WIDTH, pooling, shared_with=table, padding_idx=0)

    def mlp() -> dict[str, Any]:
        return {"dims": list(LAYERS)}

    single = ids()
    who, what, product = single[:2], single[2:], single[2:3]
    numbers = [f.DenseFeature("cost"), f.DenseFeature("hour")]
    flat = [*single, f.SequenceFeature("query", WORDS, WIDTH, "mean", padding_idx=0)]
    history, negatives = (
        [sequence(f"{p}_{t}", t) for t in ("product", "brand")] for p in ("hist", "neg_hist")
    )
    taste, rivals = [sequence("hist_product", "product", "mean")], [sequence("rivals", "product")]
    steps = [
        f.SequenceFeature(n, SIZES["product"], WIDTH, "concat", None if n == "seq" else "seq")
        for n in ("seq", "pos", "neg")
    ]
    tasks = ["classification", "regression"]
    arguments = {
        "WideDeep": (numbers, flat, mlp()),
        "DeepFM": (numbers + flat, flat, mlp()),
        "DCNv2": (numbers + ids(10), 2, mlp()),
        "FiBiNet": (single, mlp()),
        "DeepFFM": (ids(1), ids(copies=len(SIZES)), WIDTH, mlp()),
        "DIN": (who, history, what, mlp(), mlp()),
        "DIEN": (who, history, negatives, what, mlp()),
        "BST": (who, history, what, mlp(), 2),
        "DSSM": (who + taste, what, mlp(), mlp()),
        "YoutubeDNN": (who + taste, product, rivals, mlp()),
        "GRU4Rec": (who, history[:1], product, rivals, mlp()),
        "MIND": (who, history[:1], product, rivals, STEPS),
        "SASRec": (steps, STEPS),
        "NARM": (history[0], 10, 0.1, 0.1),
        "STAMP": (history[0], 0.05, 0.05),
        "SINE": (["hist_product"], ["product"], ["rivals"], SIZES["product"], WIDTH, 10, 5, 2, STEPS),
        "MMOE": (numbers + flat, tasks, 3, mlp(), [mlp(), mlp()]),
        "PLE": (numbers + flat, tasks, 1, 1, 2, mlp(), [mlp(), mlp()]),
        "ESMM": (who, what, mlp(), mlp()),
    }[name]
    kind = next(
        getattr(package, name) for package in (ranking, matching, multi_task) if hasattr(package, name)
    )

    def batch(size: int) -> tuple:
        columns = shop_batch(size)
        return (
            columns
            | {
                "seq": columns["hist_product"],
                "pos": columns["next_product"],
                "neg": columns["neg_hist_product"],
            },
        )

    return kind(*arguments), batch


def deepctr(name: str) -> Built:
    """One float matrix, whose columns are sliced and cast to ids."""
    with mock.patch("threading.Thread.start"):  # on import, it starts a thread to look for updates online
        from deepctr_torch import inputs as f
        from deepctr_torch import models

    single = [f.SparseFeat(field, rows, WIDTH) for field, rows in SIZES.items()]
    fixed = [*single, f.DenseFeat("cost"), f.DenseFeat("hour")]
    flat = [*fixed, f.VarLenSparseFeat(f.SparseFeat("query", WORDS, WIDTH), STEPS, "mean")]
    targets = ["product", "brand"]
    history, negatives = (
        [
            f.VarLenSparseFeat(
                f.SparseFeat(f"{p}_{t}", SIZES[t], WIDTH, embedding_name=t), STEPS, length_name="visits"
            )
            for t in targets
        ]
        for p in ("hist", "neg_hist")
    )
    options: dict[str, Any] = {"dnn_hidden_units": LAYERS}
    arguments, options = {
        "ONN": ((fixed, fixed), options),
        "DIN": ((fixed + history, targets), options),
        "DIEN": ((fixed + history + negatives, targets, "AUGRU", True), options),
        "MMOE": ((flat, 2, LAYERS, LAYERS, LAYERS), {}),
        "xDeepFM": ((flat, flat), options | {"cin_layer_size": (6, 4)}),
    }.get(name, ((flat, flat), options))
    model = getattr(models, name)(*arguments, init_std=0.2, **options)

    def batch(size: int) -> tuple:
        columns = shop_batch(size)
        return (torch.column_stack([columns[field].float() for field in model.feature_index]),)

    return model, batch


def torchrec(name: str, tensordict: bool) -> Built:
    """An `EmbeddingBagCollection`, with jagged ids."""
    import torchrec as rec
    from tensordict import TensorDict
    from torchrec.models import deepfm, dlrm

    rows = SIZES | {"hist_product": SIZES["product"]}
    configs = [
        rec.EmbeddingBagConfig(
            count, WIDTH, field, feature_names=[key for key in rows if key.endswith(field)]
        )
        for field, count in SIZES.items()
    ]
    tables = rec.EmbeddingBagCollection(configs)
    model = {
        "DLRM": lambda: dlrm.DLRM(tables, 3, list(LAYERS), [12, 1]),
        "DLRM_DCN": lambda: dlrm.DLRM_DCN(tables, 3, list(LAYERS), [12, 1], 1, 5),
        "DeepFM": lambda: deepfm.SimpleDeepFMNN(3, tables, *LAYERS),
    }[name]()

    def batch(size: int) -> tuple:
        lengths = torch.randint(4, (len(rows), size))
        ids = [torch.randint(count, (int(n.sum()),)) for count, n in zip(rows.values(), lengths)]
        features: Any = rec.KeyedJaggedTensor(list(rows), torch.cat(ids), lengths=lengths.flatten())
        if tensordict:
            nested = torch.nested.nested_tensor_from_jagged
            features = TensorDict(
                {k: nested(j.values(), j.offsets()) for k, j in features.to_dict().items()}, [size]
            )
        return torch.rand(size, 3), features

    return model, batch


def _build(library: Callable[..., Built], *arguments: Any) -> Built:
    torch.manual_seed(0)
    model, batch = library(*arguments)
    for table in model.modules():
        if isinstance(table, nn.Embedding | nn.EmbeddingBag):
            nn.init.uniform_(table.weight, -0.3, 0.3)  # most start so near zero that a wrong row would pass
    return model, batch


_TORCHFM = {
    "LR": "lr.LogisticRegressionModel",
    "FM": "fm.FactorizationMachineModel",
    "FFM": "ffm.FieldAwareFactorizationMachineModel",
    "WideDeep": "wd.WideAndDeepModel",
    "DeepFM": "dfm.DeepFactorizationMachineModel",
    "xDeepFM": "xdfm.ExtremeDeepFactorizationMachineModel",
    "DCN": "dcn.DeepCrossNetworkModel",
    "PNN": "pnn.ProductNeuralNetworkModel",
    "AFM": "afm.AttentionalFactorizationMachineModel",
    "AutoInt": "afi.AutomaticFeatureInteractionModel",
}
_RECHUB = [
    *("WideDeep", "DeepFM", "DCNv2", "FiBiNet", "DeepFFM", "DIN", "DIEN", "BST", "DSSM", "YoutubeDNN"),
    *("GRU4Rec", "MIND", "SASRec", "NARM", "STAMP", "SINE", "MMOE", "PLE", "ESMM"),
]
_DEEPCTR = ["WDL", "DeepFM", "xDeepFM", "DCN", "AutoInt", "IFM", "ONN", "DIN", "DIEN", "MMOE"]

MODELS: dict[str, Callable[[], Built]] = {
    **{f"torchfm.{name}": functools.partial(_build, torchfm, path) for name, path in _TORCHFM.items()},
    **{f"rechub.{name}": functools.partial(_build, rechub, name) for name in _RECHUB},
    **{f"deepctr.{name}": functools.partial(_build, deepctr, name) for name in _DEEPCTR},
    **{
        f"torchrec.{name}{suffix}": functools.partial(_build, torchrec, name, bool(suffix))
        for name in ("DLRM", "DLRM_DCN", "DeepFM")
        for suffix in ("", ".tensordict")
    },
}
