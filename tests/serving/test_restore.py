"""A restored table that has rows for just some ids."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxembed

from .. import dynamic
from ..helpers import assert_close
from .test_export import train

IDS = torch.tensor([[3, 299], [150, 3]])
USES = [
    lambda w: w[IDS],
    lambda w: w[-1] + w[[5, 200]].sum(0) + w.data[IDS, :][0, 0] + w.detach()[250],
    lambda w: w[1:] * 2,
    lambda w: torch.ones(2, 8) @ w.T + torch.ones(2, 8) @ w.t() + F.linear(torch.ones(2, 8), w),
    lambda w: (w @ torch.ones(8)) + torch.einsum("d,nd->n", torch.ones(8), w),
    lambda w: F.normalize(w)[IDS] + F.embedding(IDS, w) + F.embedding_bag(IDS, w, mode="sum"),
    lambda w: torch.index_select(w, 0, IDS[0]) + w.index_select(0, IDS[1]) + torch.cat([w, w])[IDS[0] + 300],
    lambda w: torch.from_numpy(w.detach().cpu().numpy()),
    lambda w: torch.cat([pickle.loads(pickle.dumps(w.detach())), w[[]], torch.stack(list(w))]),
    lambda w: torch.tensor([len(w), *w.shape, w.size(1)]),
]


def pruned(tied=False):
    model = nn.Sequential(nn.Embedding(300, 8, padding_idx=0), *[nn.Linear(8, 300)] * tied)
    model[-1].weight = model[0].weight
    return fxembed.transform(model, prune={"0": fxembed.Prune(20, interval=2)})


def raw():
    return fxembed.transform(dynamic.RawRanker(), dynamic=dynamic.all_dynamic())


def test_a_pruned_weight_answers_by_id():
    model = train(pruned(tied=True), lambda seed: (IDS + seed % 2 * (IDS < 299),))
    whole, expected = fxembed.full_state_dict(model)["0.weight"], model.eval()(IDS)
    fxembed.restore(model)
    assert list(model.state_dict()) == ["0.weight", "0.row_of_id", "1.weight", "1.bias", "1.row_of_id"]
    assert model.state_dict()["0.weight"].shape == (20, 8) and model[0].rows is model[1].rows
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))):
        assert_close([use(each[0].weight) for use in USES], [use(whole) for use in USES])
        assert_close(
            [run(IDS) for run in (each, torch.jit.script(each), torch.compile(each, backend="eager"))],
            [expected] * 3,
        )
    for write in (lambda w: w.__setitem__(3, 0), lambda w: w.data.mul_(2), nn.init.normal_, nn.init.zeros_):
        with pytest.raises(RuntimeError, match="computed from the module's `rows`"):
            write(model[0].weight)
    model[0].weight.requires_grad = False
    assert not model[0].rows.requires_grad
    with pytest.raises(ValueError, match="before `restore`"):
        fxembed.changed_rows(copy.deepcopy(model))


def test_a_dynamic_weight_is_indexed_by_id_and_refuses_the_rest():
    model = train(raw(), dynamic.draw)
    vectors, expected = dynamic.vectors(model), model.eval()(*dynamic.draw(50))
    assert_close((dynamic.vectors(fxembed.restore(model)), model(*dynamic.draw(50))), (vectors, expected))
    for use in USES[2:5]:
        with pytest.raises(RuntimeError, match="takes any id"):
            use(model.item.weight)


def test_it_unpickles_without_fxembed(tmp_path):
    model = fxembed.restore(train(raw(), dynamic.draw))
    torch.save((model.item, dynamic.IDS, model.item(dynamic.IDS)), tmp_path / "table.pt")
    assert b"fxembed" not in (tmp_path / "table.pt").read_bytes()
    program = (
        "import sys, torch; sys.modules['fxembed'] = None; table, ids, rows = torch.load('table.pt', "
        "weights_only=False);"
        "assert torch.equal(table(ids), rows) and torch.equal(table.weight[ids], rows)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


@pytest.mark.parametrize(("build", "draw"), [(pruned, lambda seed: (IDS,)), (raw, dynamic.draw)])
def test_its_state_dict_loads_from_safetensors(tmp_path, build, draw):
    safetensors = pytest.importorskip("safetensors.torch")
    model = fxembed.restore(train(build(), draw))
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    (fresh := fxembed.restore(build())).load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert_close(fresh(*draw(9)), model(*draw(9)))
