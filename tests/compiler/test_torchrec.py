"""Models built on TorchRec's collections are transformed unchanged."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

import fxembed

from ..helpers import Model, assert_close, lookups, twins
from ..jagged.test_jagged import _seed, random_features, train_on  # noqa: F401

torchrec = pytest.importorskip("torchrec")
KEYS = ["a", "b", "c"]


def bags(weighted=False):
    """Two features share a table, and one feature is in two tables."""
    mean = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(9, 4, "shared", feature_names=["a", "b"]),
        torchrec.EmbeddingBagConfig(9, 3, "other", feature_names=["c", "a"], pooling=mean),
    ]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


def sequences():
    return torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(9, 4, "steps", feature_names=["b", "c"])])


def kjt(size=12, weighted=False, most=3):
    features = fxembed.td_to_kjt(random_features(KEYS, size, most))
    weights = torch.rand(len(features.values())) if weighted else None
    return torchrec.KeyedJaggedTensor(features.keys(), features.values(), weights, features.lengths())


def both(self, features):
    return self.bags(features).values(), self.sequences(features)["c"].values()


@pytest.mark.parametrize("weighted", [False, True])
def test_key_order_and_id_counts_cause_no_recompile(weighted):
    model = Model(both, bags=bags(weighted), sequences=sequences())
    _, counts = train_on(model, [kjt(weighted=weighted) for _ in range(10)])
    assert counts[2] == counts[-1] <= 2


def test_a_tensordict_goes_straight_in():
    _, counts = train_on(
        Model(both, bags=bags(), sequences=sequences()),
        [random_features(KEYS, size) for size in (12, 9, 9, 7, 8, 12)],
    )
    assert counts[1] == counts[-1] <= 2


def test_maybe_td_to_kjt_in_the_users_model():
    from torchrec.sparse.tensor_dict import maybe_td_to_kjt

    model = Model(lambda self, batch: self.bags(maybe_td_to_kjt(batch)).values(), bags=bags())
    fused, _ = train_on(model, [random_features(KEYS, size) for size in (12, 12, 9, 7)])
    assert not fxembed.explain(fused).to_dict()["notes"]


@dataclasses.dataclass
class Batch:
    user: torch.Tensor
    sparse: object


def test_a_custom_batch_class_and_a_table_of_ones_own():
    def forward(self, batch):
        return self.bags(batch.sparse)["b"] * self.user(batch.user)

    batches = [Batch(torch.arange(6), kjt(6, most=most)) for most in (3, 4, 1, 5, 2, 1)]
    _, counts = train_on(Model(forward, bags=bags(), user=nn.Embedding(9, 4)), batches)
    assert counts[1] == counts[-1]


def test_a_collection_as_the_model_returns_the_same_types():
    features = kjt()
    plain, fused = twins(bags())
    expected, actual = plain(features), pickle.loads(pickle.dumps(fused))(features)
    assert type(actual) is torchrec.KeyedTensor and actual.keys() == expected.keys()
    assert_close(actual.to_dict(), expected.to_dict())
    assert lookups(fused, features) == (1, 0)

    plain, fused = twins(sequences())
    for key, jagged in fused(features).items():
        assert type(jagged) is torchrec.JaggedTensor
        assert_close(jagged.to_dense(), plain(features)[key].to_dense())


def test_bad_features_are_named():
    fused = fxembed.transform(Model(lambda self, features: self.bags(features).values(), bags=bags()))
    fused(features := kjt())
    with pytest.raises(KeyError, match="'c'"):
        fused(fxembed.td_to_kjt(random_features(["a", "b"], 12)).to_torchrec())
    features = copy.deepcopy(features)
    features.values().fill_(9)
    with pytest.raises(IndexError, match=r"bags\.embedding_bags\.shared"):
        fused(features)
