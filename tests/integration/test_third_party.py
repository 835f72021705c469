"""Unmodified models from other libraries match their untransformed twins, and their trainers run fused."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fxembed
from benchmarks.third_party import MODELS, shop_batch

from ..helpers import assert_close, gradients, lookups, loss_of, operators, tables

PACKAGES = {"torchfm": "torchfm", "rechub": "torch_rechub", "deepctr": "requests", "torchrec": "torchrec"}
# The models that need more than one batched call, and what their reports give as the reason.
SEVERAL_CALLS = {
    "rechub.SINE": "depend on an earlier lookup",
    "rechub.DIEN": "graph break",
    "deepctr.DIEN": "graph break",
}


def pair(name):
    pytest.importorskip(PACKAGES[name.partition(".")[0]])
    (plain, batch), (fused, _) = MODELS[name](), MODELS[name]()
    return plain, fxembed.transform(fused), batch


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    plain, fused, batch = pair(name)
    results = []
    for model in (plain, fused):
        optimizer, seen = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1), []
        for step, size in enumerate((7, 7, 11, 9)):
            torch.manual_seed(step)
            optimizer.zero_grad()
            output = model(*batch(size))
            loss_of(output).backward()
            optimizer.step()
            seen.append((tree_leaves(output), gradients(model)))
        with torch.no_grad():
            results.append((seen, tree_leaves(model.eval()(*batch(10))), model.state_dict()))
    assert_close(results[1], results[0])

    calls, eager = lookups(torch.no_grad()(fused), *batch(10))
    assert eager == 0 and any(table["update_fused"] is not None for table in tables(fused).values())
    if name in SEVERAL_CALLS:
        assert calls > 1 and SEVERAL_CALLS[name] in " ".join(fxembed.explain(fused).to_dict()["notes"])
    else:
        report = str(fxembed.explain(fused))
        old_dynamo_fails = torch.__version__ < "2.13" and "_pad_packed_sequence" in report
        assert calls == 1 and ("eagerly" not in report or old_dynamo_fails)


def test_deepctr_fit_and_predict():
    models, columns, predictions = pair("deepctr.DeepFM")[:2], shop_batch(96), []
    for model in models:
        inputs = {name: columns[name].numpy() for name in model.feature_index}
        model.compile("adagrad", "binary_crossentropy")
        model.fit(dict(inputs), columns["label"].numpy(), batch_size=32, verbose=0, shuffle=False)
        predictions.append(model.predict(dict(inputs), batch_size=32))
    assert_close(*predictions)
    counts = operators(lambda: model.fit(inputs, columns["label"].numpy(), batch_size=32, verbose=0))
    assert (counts["fxembed::lookup"], counts["aten::embedding"]) == (3, 0)


def test_rechub_trainer(tmp_path):
    plain, fused, batch = pair("rechub.DeepFM")
    from torch_rechub.trainers import CTRTrainer

    data, predictions = [(columns := batch(32)[0], columns["label"]) for _ in range(3)], []
    for model in (plain, fused):
        options = {"lr": 0.05, "initial_accumulator_value": 0.1}
        trainer = CTRTrainer(model, torch.optim.Adagrad, options, n_epoch=2, model_path=str(tmp_path))
        trainer.fit(data, data)
        predictions.append(trainer.predict(model, data))
    assert_close(*predictions)
    counts = operators(trainer.train_one_epoch, data)
    assert (counts["fxembed::lookup"], counts["fxembed::update"], counts["aten::embedding"]) == (3, 3, 0)
