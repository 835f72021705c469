"""`KeyedJagged` and `td_to_kjt`, alone and in models."""

import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fxembed
from fxembed import KeyedJagged, td_to_kjt

from ..helpers import Model, assert_close, lookups, loss_of, operators, twins

TensorDict = pytest.importorskip("tensordict").TensorDict


def nested(rows, dtype=torch.int64):
    values = torch.tensor([value for row in rows for value in row], dtype=dtype)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, *map(len, rows)]).cumsum(0))


def as_lists(features, what="values"):
    parts = {key: features[key] for key in features.keys()}  # noqa: SIM118
    return {
        k: [row.tolist() for row in getattr(f, what)().split(f.lengths().tolist())] for k, f in parts.items()
    }


def random_features(keys, size, most=3):
    """In a random order."""
    rows = {
        key: [[random.randrange(9) for _ in range(random.randint(0, most))] for _ in range(size)]
        for key in keys
    }
    return TensorDict({key: nested(rows[key]) for key in random.sample(keys, len(keys))}, [size])


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)


SMALL = {"b": [[7], [8]], "a": [[1, 2, 3], []]}


def small(**how):
    return KeyedJagged(["b", "a"], torch.tensor([7, 8, 1, 2, 3]), torch.arange(5.0), **how)


@pytest.mark.parametrize(
    "how", [{"lengths": torch.tensor([1, 1, 3, 0])}, {"offsets": torch.tensor([0, 1, 2, 5, 5])}]
)
def test_keyed_jagged(how):
    features = small(**how)
    assert (features.lengths().tolist(), features.offsets().tolist()) == ([1, 1, 3, 0], [0, 1, 2, 5, 5])
    assert features.stride() == 2 and as_lists(features, "weights")["a"] == [[2, 3, 4], []]
    for same in (
        features,
        tree_map(torch.clone, features),
        features.to("cpu"),
        pickle.loads(pickle.dumps(features)),
    ):
        assert same.keys() == ["b", "a"] and as_lists(same) == SMALL
    assert [leaf.device.type for leaf in tree_leaves(features.to("meta"))] == ["meta"] * 3


@pytest.mark.gpu
def test_pinning():
    pinned = small(lengths=torch.tensor([1, 1, 3, 0])).pin_memory()
    assert all(leaf.is_pinned() for leaf in tree_leaves(pinned))
    assert as_lists(pinned.to("cuda", non_blocking=True)) == SMALL


def test_to_and_from_torchrec_without_a_copy():
    pytest.importorskip("torchrec")
    features = small(lengths=torch.tensor([1, 1, 3, 0]))
    theirs = features.to_torchrec()
    assert as_lists(theirs) == SMALL
    assert all(
        a is b for a, b in zip(tree_leaves(KeyedJagged.from_torchrec(theirs))[:3], tree_leaves(features))
    )


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: small(), ValueError, "lengths= or offsets="),
        (lambda: small(lengths=torch.tensor([1, 1, 3])), ValueError, "3 lengths do not divide"),
        (lambda: small(lengths=torch.tensor([1, 1, 1, 0]))["a"], ValueError, "add up to 3, but there are 5"),
        (lambda: small(lengths=torch.tensor([1, 1, 3, 0]))["c"], KeyError, "no feature 'c'"),
    ],
)
def test_bad_keyed_jagged(use, error, message):
    with pytest.raises(error, match=message):
        use()


def every_kind():
    padded = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    return {
        "packed": nested([[1], [2, 3]]),
        "price": torch.rand(2),
        "gaps": torch.nested.narrow(
            padded, 1, torch.tensor([1, 3]), torch.tensor([2, 1]), layout=torch.jagged
        ),
        "late": torch.nested.nested_tensor_from_jagged(torch.arange(6), torch.tensor([2, 2, 5])),
        "user": {"id": torch.tensor([4, 5], dtype=torch.int32), "pair": padded[:, ::2]},
        "scores": nested([[0.5], [2, 3]], torch.float32),
        "flag": torch.tensor([True, False]),
    }


EVERY_KIND = {
    "packed": [[1], [2, 3]],
    "gaps": [[2, 3], [8]],
    "late": [[], [2, 3, 4]],
    "user.id": [[4], [5]],
    "user.pair": [[1, 3], [5, 7]],
}


@pytest.mark.parametrize("container", [dict, lambda entries: TensorDict(entries, [2])])
@pytest.mark.parametrize("compiled", [False, True])
def test_every_kind_of_entry(container, compiled):
    convert = torch.compile(td_to_kjt, backend="aot_eager", fullgraph=True) if compiled else td_to_kjt
    features = convert(container(every_kind()))
    assert features.keys() == list(EVERY_KIND) and as_lists(features) == EVERY_KIND
    weighted = convert(container(every_kind()), [("user", "id"), "packed"], {"packed": "scores"})
    assert as_lists(weighted, "weights") == {"user.id": [[1], [1]], "packed": [[0.5], [2, 3]]}


def test_torchrecs_jagged_tensors_bring_their_weights():
    JaggedTensor = pytest.importorskip("torchrec").JaggedTensor
    ids = torch.tensor([1, 2, 3])
    features = td_to_kjt(
        {
            "a": JaggedTensor(ids, ids / 2, torch.tensor([0, 3])),
            "b": JaggedTensor(ids, offsets=torch.tensor([0, 1, 3])),
        }
    )
    assert as_lists(features) == {"a": [[], [1, 2, 3]], "b": [[1], [2, 3]]}
    assert features.weights().tolist() == [0.5, 1, 1.5, 1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((["packed", "user.name"],), KeyError, "no entry 'user.name'"),
        ((["packed", "short"],), ValueError, "'short' has batch size 1, but 'packed' has 2"),
        ((["price"],), TypeError, "'price' is not"),
        ((["packed"], {"packed": "price"}), ValueError, "'packed' has ids of shape"),
        ((["packed"], {"gaps": "scores"}), KeyError, "gaps"),
    ],
)
def test_bad_entries_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        td_to_kjt(every_kind() | {"short": torch.tensor([1])}, *arguments)


class FromFeatures(nn.Module):
    def __init__(self, keys=("a", "b", "c"), convert=True, weighted=False):
        super().__init__()
        self.keys, self.convert, self.weighted = list(keys), convert, weighted
        self.bags = nn.ModuleDict(
            {key: nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True) for key in keys}
        )

    def forward(self, features):
        if self.convert:
            features = td_to_kjt(features, self.keys, {"a": "scores"} if self.weighted else None)
        parts = [features[key] for key in self.keys]
        weights = [part.weights() if self.weighted else None for part in parts]
        return torch.cat(
            [self.bags[k](p.values(), p.offsets(), w) for k, p, w in zip(self.keys, parts, weights)], 1
        )


def conversions(gm):
    return sum("td_to_kjt" in str(node.target) for node in gm.graph.nodes)


def test_it_is_one_node_under_every_tracer_and_the_passes_see_through_it():
    model, captured = FromFeatures(), []
    batch = {"a": torch.tensor([1, 2]), "b": torch.tensor([[3, 4], [5, 6]]), "c": torch.tensor([7, 8])}
    torch.compile(model, backend=lambda gm, _: captured.append(conversions(gm)) or gm, fullgraph=True)(batch)
    assert captured == [1]
    for gm in (torch.fx.symbolic_trace(model), torch.export.export(model, (batch,)).module()):
        assert conversions(gm) == 1
        assert_close(gm(batch), model(batch))
        for run in fxembed.passes.DEFAULT:
            gm = run(gm)
        assert conversions(gm) == 0 and lookups(gm, batch) == (1, 0)
        assert_close(gm(batch), model(batch))


def train_on(model, batches, **options):
    """Train twins alike. Returns the transformed one, and how many graphs it had after each batch."""
    graphs, counts = [], []
    models = twins(model, passes=[*fxembed.passes.DEFAULT, graphs.append], **options)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in models]
    for batch in batches:
        outputs = []
        for m, optimizer in zip(models, optimizers):
            optimizer.zero_grad()
            outputs.append(m(batch))
            loss_of(outputs[-1]).backward()
            optimizer.step()
        assert_close(*outputs)
        counts.append(len(graphs))
    assert_close(models[1].state_dict(), models[0].state_dict())
    assert lookups(models[1], batch) == (1, 0)
    return models[1], counts


@pytest.mark.parametrize("convert", [True, False], ids=["TensorDict", "KeyedJagged"])
def test_key_order_and_id_counts_cause_no_recompile(convert):
    batches = [random_features(["a", "b", "c", "unused"], 12) for _ in range(10)]
    fused, counts = train_on(FromFeatures(convert=convert), batches if convert else map(td_to_kjt, batches))
    assert counts[1] == counts[-1] <= 2
    used = operators(fused, batches[0] if convert else td_to_kjt(batches[0]))
    assert not used["fxembed::td_to_kjt"] and not used["fxembed::select_key"]


def test_rare_features_need_no_graph_for_each_combination_of_empty_ones():
    keys = list("abcdef")
    _, counts = train_on(FromFeatures(keys), [random_features(keys, 2, most=1) for _ in range(20)])
    assert counts[-1] <= 3


def test_weights_and_gaps_in_a_model():
    entries = every_kind()
    batch = {"a": entries["packed"], "b": entries["gaps"], "c": entries["late"], "scores": entries["scores"]}
    train_on(FromFeatures(weighted=True), [batch, batch])


def test_a_feature_that_is_written_to_is_a_copy():
    def forward(self, batch):
        feature = td_to_kjt(batch)["a"]
        return self.bag(feature.values().clamp_(max=2), feature.offsets())

    batch = {"a": nested([[5, 6], [7]])}
    train_on(Model(forward, bag=nn.EmbeddingBag(9, 2, include_last_offset=True)), [batch])
    assert batch["a"].values().tolist() == [5, 6, 7]


def test_a_missing_key_is_named_by_a_transformed_model():
    fused = fxembed.transform(FromFeatures())
    fused(random_features(["a", "b", "c"], 4))
    with pytest.raises(KeyError, match="'c'"):
        fused(random_features(["a", "b"], 4))
    with pytest.raises(ValueError, match="'b' has batch size 3"):
        fused({"a": torch.arange(4), "b": torch.arange(3), "c": torch.arange(4)})


def test_a_model_that_reads_a_tensordict_itself():
    def forward(self, batch):
        return (
            self.bag(batch["a"])
            + self.bag(batch["b"].values(), batch["b"].offsets()[:-1])
            + self.one(batch["id"])
        )

    batches = [random_features(["a", "b"], size).set("id", torch.arange(size)) for size in (6, 6, 8)]
    train_on(Model(forward, bag=nn.EmbeddingBag(9, 2), one=nn.Embedding(9, 2)), batches)


def test_tensordict_modules():
    from tensordict.nn import TensorDictModule, TensorDictSequential

    model = TensorDictSequential(
        TensorDictModule(lambda ids: ids % 9, ["id"], ["id"]),
        TensorDictModule(nn.Embedding(9, 2), ["id"], ["user"]),
        TensorDictModule(nn.EmbeddingBag(9, 2), ["a"], [("item", "tags")]),
        TensorDictModule(torch.mul, ["user", ("item", "tags")], ["score"]),
    )
    plain, fused = twins(model)
    batch = random_features(["a"], 12).set("id", torch.arange(12))
    assert_close(fused(batch.copy())["score"], plain(batch.copy())["score"])
    assert lookups(lambda: fused(batch.copy())) == (1, 0)


def test_short_lengths_do_not_overflow():
    features = fxembed.KeyedJagged(
        ["a"], torch.arange(400), lengths=torch.tensor([200, 200], dtype=torch.uint8)
    )
    assert features.offsets().tolist() == features["a"].offsets().tolist() == [0, 200, 400]
    assert "a" in features and "b" not in features


@pytest.mark.parametrize(
    ("keys", "lengths", "cause"),
    [
        ("ab", torch.tensor([1, 1]), "list of distinct names"),
        (["a", "b"], [1, 1], "lengths as a 1-D tensor"),
        (["a", "b"], torch.tensor([[1], [1]]), "lengths as a 1-D tensor"),
        (["a", "b"], torch.tensor([3, -1]), "must not be negative"),
    ],
)
def test_a_malformed_batch_is_named(keys, lengths, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fxembed.KeyedJagged(keys, torch.arange(2), lengths=lengths)["a"]


def test_a_batch_is_a_mapping_whose_keys_need_not_be_text():
    assert fxembed.td_to_kjt({7: torch.arange(3)}, [7])["7"].values().tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="TensorDict or a dict, but got list"):
        fxembed.td_to_kjt([torch.arange(3)])
