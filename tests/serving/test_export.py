"""`export`: programs that run on other batches, in a process that has no fxembed."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxembed
from fxembed.serving.arguments import plain, taken_apart

from .. import dynamic, sharded
from ..helpers import Model, assert_close, tables
from ..ranks import on_ranks

PRUNE = {"item": fxembed.Prune(12, interval=2), "tags": fxembed.Prune(6, interval=2)}
SERVE = """
import sys, torch
sys.modules["fxembed"] = None
for path in sys.argv[1:]:
    run = torch.export.load(path).module()
    for args, expected, tolerance in torch.load(f"{path}.cases"):
        torch.testing.assert_close(run(*args), expected, atol=tolerance, rtol=1e-5)
"""


def train(model, draw, steps=4):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for seed in range(steps):
        optimizer.zero_grad()
        sharded.loss(model(*draw(seed))).backward()
        optimizer.step()
    return model


def load(path):
    return torch.export.load(path).module()


def exported(path, model, draw, tolerance=1e-5, **options):
    """With cases for `SERVE`."""
    result = fxembed.export(model, path, draw(20), **options)
    with torch.no_grad():
        batches = [draw(seed, size) for seed, size in ((21, 1), (22, 2), (23, 40))]
        batches.append(
            (*batches[1][:-3], batches[1][-3][:0], torch.zeros(2, dtype=torch.int64), torch.zeros(0))
        )
        torch.save([(args, model(*args), tolerance) for args in batches], f"{path}.cases")
    assert result.difference <= tolerance
    return result


def test_every_kind_of_table_is_served_without_fxembed(tmp_path):
    pruned = train(fxembed.transform(sharded.Ranker(), prune=PRUNE, offload={"user": "cpu"}), sharded.draw)
    raw = train(fxembed.transform(dynamic.RawRanker(), dynamic=dynamic.all_dynamic(admit=2)), dynamic.draw)
    exported(tmp_path / "pruned.pt2", pruned, sharded.draw)
    exported(tmp_path / "int8.pt2", pruned, sharded.draw, 0.01, dtype="int8")
    exported(tmp_path / "raw.pt2", raw, dynamic.draw)
    mixed = {"user": "int4", "item": "int8", "tags": torch.float16, "clicks": "int4"}
    exported(tmp_path / "mixed.pt2", raw, dynamic.draw, 0.1, dtype=mixed)
    subprocess.run([sys.executable, "-c", SERVE, *tmp_path.glob("*.pt2")], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("dtype", "share", "error"),
    [(torch.float16, 0.5, 2**-11), ("int8", 72 / 256, 1 / 510), ("int4", 40 / 256, 1 / 30)],
)
def test_rows_are_rounded_one_by_one(tmp_path, dtype, share, error):
    def forward(self, ids):
        return self.rows(ids), self.bags(ids), self.out(self.rows.weight[ids[:, 0]]).topk(1).indices

    model = Model(
        forward,
        rows=nn.Embedding(50, 64),
        bags=nn.EmbeddingBag(50, 64, padding_idx=1),
        out=nn.Linear(64, 50, False),
    )
    model.bags.weight = model.out.weight = model.rows.weight
    weight = model.rows.weight.data
    weight[3], weight[4] = 7.0, weight[4] / 1000
    weight[5:] /= weight[5:].norm(dim=1, keepdim=True)
    sizes = fxembed.export(model, path := tmp_path / "a.pt2", (torch.randint(50, (4, 2)),), dtype=dtype)
    assert sizes[:2] == (weight.nbytes, share * weight.nbytes)
    assert sum(tensor.nbytes for tensor in torch.export.load(path).state_dict.values()) == sizes[1]
    rows, means, _ = load(path)(torch.stack([torch.arange(50), torch.ones(50).long()], 1))
    spans = (
        weight.abs().amax(1, True) if dtype is torch.float16 else weight.amax(1, True) - weight.amin(1, True)
    )
    assert ((rows[:, 0] - weight).abs() <= error * spans * 1.01 + 1e-7).all()
    assert_close(means, rows[:, 0] * (torch.arange(50) != 1)[:, None])


def test_the_model_trains_on_as_if_nothing_had_happened(tmp_path):
    first, models = sharded.Ranker(), []
    for exports in (False, True):
        model = train(fxembed.transform(copy.deepcopy(first), prune=PRUNE), sharded.draw, 3)
        keys, parameters = list(model.state_dict()), list(model.parameters())
        if exports:
            fxembed.export(model, tmp_path / "a.pt2", sharded.draw(9), dtype="int8")
        assert model.training and list(model.state_dict()) == keys
        assert all(one is other for one, other in zip(model.parameters(), parameters))
        models.append(train(model, sharded.draw))
        assert all(table["fused"] and table["update_fused"] for table in tables(model).values())
    torch.testing.assert_close(*map(fxembed.full_state_dict, models), rtol=0, atol=0)


def nested(lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(torch.randint(20, (sum(lengths),)), offsets)


@dataclass
class Batch:
    ids: torch.Tensor
    scale: torch.Tensor


def test_jagged_and_other_arguments_become_plain_tensors(tmp_path):
    def score(self, features, keyed, batch):
        gathered = fxembed.td_to_kjt(features)["b"]
        parts = [self.bags(f.values(), f.offsets()) for f in (gathered, keyed["x"], keyed["y"])]
        parts += [
            self.bags(features["a"]),
            self.rows(features["b"]).sum(1),
            self.rows(batch.ids) * batch.scale,
        ]
        return {"score": torch.cat(parts, 1)}

    def arguments(lengths):
        count, features = len(lengths), {"a": nested(lengths), "b": nested(lengths[::-1])}
        keyed = fxembed.td_to_kjt({"y": nested(lengths), "x": nested([2] * count)})
        return features, keyed, Batch(torch.arange(count), torch.rand(count, 1))

    model = Model(None, bags=nn.EmbeddingBag(20, 3, include_last_offset=True), rows=nn.Embedding(20, 2))
    model.__class__ = type("Scorer", (Model,), {"score": score})
    fxembed.export(model, tmp_path / "a.pt2", arguments([2, 0, 3]), method="score")
    features, keyed, batch = args = arguments([1, 4, 0, 0, 2])
    tensors = (
        {k: (v.values(), v.offsets()) for k, v in features.items()},
        (keyed.values(), keyed.lengths().view(2, 5)),
    )
    assert_close(load(tmp_path / "a.pt2")(*tensors, vars(batch)), model.score(*args))
    assert "fxembed" not in str([node.target for node in torch.export.load(tmp_path / "a.pt2").graph.nodes])


def test_torchrecs_collections(tmp_path):
    torchrec = pytest.importorskip("torchrec")
    configs = [torchrec.EmbeddingBagConfig(20, 4, key, feature_names=[key]) for key in "ab"]
    model = torchrec.EmbeddingBagCollection(configs)
    first, other = (fxembed.td_to_kjt({"a": nested(n), "b": nested(n[::-1])}) for n in ([2, 1], [0, 3, 1, 1]))
    fxembed.export(fxembed.transform(model), tmp_path / "a.pt2", (first.to_torchrec(),), dtype="int8")
    found = load(tmp_path / "a.pt2")((other.values(), other.lengths().view(2, 4)))["values"]
    torch.testing.assert_close(found, model(other.to_torchrec()).values(), atol=0.005, rtol=0)


@pytest.mark.parametrize(
    ("forward", "example", "options", "message"),
    [
        (lambda self, x: self.rows(x), torch.ones(1, 3).long(), {}, "needs two samples"),
        (
            lambda self, x: self.rows(x).view(len(x), -1),
            torch.ones(4, 3).long(),
            {},
            "fixes the size of input 0",
        ),
        (
            lambda self, x: (
                self.rows(x).view(4, -1, 2) @ torch.ones(4, 2, 1).sum(0).expand(4, 2, 1) + torch.ones(4, 3, 1)
            ),
            torch.ones(4, 3).long(),
            {},
            "another size",
        ),
        (
            lambda self, x: self.rows(x) * torch.rand(()),
            torch.ones(4).long(),
            {},
            "other outputs than the model",
        ),
        (lambda self, x: self.rows(x), torch.ones(4).long(), {"dtype": torch.int8}, "dtype= takes"),
        (lambda self, x: self.rows(x), torch.ones(4).long(), {"dtype": {"row": "int8"}}, "no table"),
        (lambda self, x: self.rows(x), torch.ones(4).long(), {"dtype": torch.float16}, "float16 cannot hold"),
        (lambda self, x: self.rows(x), torch.ones(4).long(), {"method": "rank"}, "no method 'rank'"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(tmp_path, forward, example, options, message):
    model = Model(forward, rows=nn.Embedding(5, 2))
    (weight := model.rows.weight).data[4] = 1e6
    (path := tmp_path / "a.pt2").write_text("earlier")
    with pytest.raises(ValueError, match=message):
        fxembed.export(model, path, (example,), **options)
    assert (
        path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path] and model.rows.weight is weight
    )


def test_onnx_runtime_serves_a_float32_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = train(fxembed.transform(sharded.Ranker(), prune=PRUNE), sharded.draw)
    fxembed.export(model, tmp_path / "a.pt2", sharded.draw(0))
    torch.onnx.export(torch.export.load(tmp_path / "a.pt2"), f=tmp_path / "a.onnx")
    session, args = onnxruntime.InferenceSession(tmp_path / "a.onnx"), sharded.draw(5, 9)
    [found] = session.run(None, {given.name: arg.numpy() for given, arg in zip(session.get_inputs(), args)})
    assert_close(torch.from_numpy(found), model.eval()(*args).detach())


@sharded.uncaptured
def _sharded(rank, folder):
    for build, draw, options in (
        (sharded.Ranker, sharded.draw, {"prune": PRUNE}),
        (dynamic.RawRanker, dynamic.draw, {"dynamic": dynamic.all_dynamic(admit=2)}),
    ):
        model = build()
        kinds = dict(zip(["item", "tags", "user", "clicks"], sharded.KINDS))
        plan = fxembed.plan(model, sharding=kinds, **options)
        model = nn.parallel.DistributedDataParallel(fxembed.transform(model, plan=plan, **options))
        train(model, lambda seed, draw=draw: draw(2 * seed + rank))
        assert fxembed.export(model, folder / f"{rank}.pt2", draw(9)).difference < 1e-5
        assert [path.name for path in folder.iterdir()] == ["0.pt2"]
        with torch.no_grad():
            assert_close(load(folder / "0.pt2")(*draw(8, 9)), model.module(*draw(8, 9)))
        with pytest.raises(ValueError, match="two samples"):
            fxembed.export(model, folder / "0.pt2", draw(9, 1))
        train(model, draw, 1)


def test_rank_0_writes_sharded_tables(tmp_path):
    on_ranks(2, _sharded, tmp_path)


def bags(lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.randint(20, (int(offsets[-1]), 2))[:, 0], offsets


def _by_lengths(self, ids, lengths):
    return torch.zeros(lengths.shape[0], 4).index_add(0, torch.repeat_interleave(lengths), self.rows(ids))


def _in_place(self, ids):
    ids %= 7
    return self.rows(ids), self.rows.weight


FORMS = {
    "last offset": (lambda self, ids, offsets: self.bags(ids, offsets), bags),
    "lengths": (_by_lengths, lambda n: (bags(n * 2)[0], torch.tensor(n) * 2)),
    "nested": (
        lambda self, batch: self.bags(batch.ids) + torch.sum(self.rows(batch.ids), dim=1),
        lambda n: (Batch(nested(n), torch.ones(())),),
    ),
    "one user": (
        lambda self, user, items: (self.rows(user) * self.rows(items)).sum(1),
        lambda n: (torch.tensor([3]), 19 - torch.arange(len(n))),
    ),
    "topk": (
        lambda self, seen: fxembed.topk(self.rows, self.rows(seen[:, 0]), 3, exclude=seen - 1)[0],
        lambda n: (torch.randint(20, (len(n), 2)),),
    ),
    "in place": (_in_place, lambda n: (19 - torch.arange(len(n)),)),
    "negative padding": (
        lambda self, ids: F.embedding_bag(ids, self.rows.weight, padding_idx=-1),
        lambda n: (torch.randint(18, 20, (len(n), 3)),),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_quantised_programs_take_one_sample_and_many(tmp_path, form):
    forward, draw = FORMS[form]
    model = Model(forward, rows=nn.Embedding(20, 4), bags=nn.EmbeddingBag(20, 4, include_last_offset=True))
    example = draw([1, 2, 1])
    before = copy.deepcopy(plain(taken_apart(example)[0]))
    assert fxembed.export(model, tmp_path / "a.pt2", example, dtype="int8").difference < 0.05
    assert_close(plain(taken_apart(example)[0]), before)
    program = load(tmp_path / "a.pt2")
    for args in (draw([5]), draw([0, 3, 1, 2, 2])):
        found = program(*plain(taken_apart(args)[0]))
        torch.testing.assert_close(found, model(*args), atol=0.05, rtol=0)


def test_a_tensordict_is_read_by_its_own_methods(tmp_path):
    def forward(self, batch):
        return self.rows(batch["user", "id"] + batch.select("item")["item"]).view(*batch.batch_size, -1)

    def batch(size):
        entries = {"item": torch.randint(9, (size,)), "user": {"id": torch.randint(9, (size,))}}
        return pytest.importorskip("tensordict").TensorDict(entries, [size])

    fxembed.export(model := Model(forward, rows=nn.Embedding(20, 4)), tmp_path / "a.pt2", (batch(3),))
    assert_close(load(tmp_path / "a.pt2")((other := batch(5)).to_dict()), model(other))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: self.rows(x) * (2 if x.shape[0] > 1 else 1), "a batch of one sample"),
        (lambda self, x: torch.cat([self.rows(part) for part in x.split(64)]), "inputs to 64"),
    ],
)
def test_sizes_that_a_program_cannot_serve_are_named(tmp_path, forward, message):
    with pytest.warns(UserWarning, match=message):
        fxembed.export(Model(forward, rows=nn.Embedding(5, 2)), tmp_path / "a.pt2", (torch.ones(4).long(),))


def test_the_checks_rescale_no_rows_by_max_norm(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 8, max_norm=1.0))
    before = copy.deepcopy(model.state_dict())
    fxembed.export(model, tmp_path / "model.pt2", (torch.arange(6),))
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("is_refused", [False, True])
def test_what_forward_writes_is_put_back(tmp_path, is_refused):
    def forward(self, ids):
        self.calls += 1
        self.sizes.append(ids.dim())
        self.rows.weight.clamp_(-0.5, 0.5)
        return self.rows(ids) * (self.calls if is_refused else 1)

    model = fxembed.transform(
        Model(forward, rows=nn.Embedding(50, 8), sizes=[], calls=nn.Buffer(torch.ones(())))
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="keep state between calls") if is_refused else nullcontext():
        fxembed.export(model, tmp_path / "model.pt2", (torch.arange(6),))
    assert_close(model.state_dict(), before)
    assert model.sizes == []


@pytest.mark.parametrize(
    "block", [torch.enable_grad, lambda: torch.autocast("cpu")], ids=["grad", "autocast"]
)
def test_a_block_whose_result_is_unused(tmp_path, block):
    def forward(self, ids):
        with block():
            self.rows(ids).cos()
        return self.rows(ids)

    model = Model(forward, rows=nn.Embedding(50, 8))
    fxembed.export(model, tmp_path / "model.pt2", (torch.arange(6),))
    assert_close(load(tmp_path / "model.pt2")(torch.arange(9)), model(torch.arange(9)))


def _export_and_read_the_gradient(rank, path):
    torch.manual_seed(0)
    plain_model, ids = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 1)), torch.arange(0, 50, 7)
    model = copy.deepcopy(plain_model)
    fxembed.transform(model, plan=fxembed.plan(model, sharding={"0": "row_wise"}))
    for each in (plain_model, nn.parallel.DistributedDataParallel(model)):
        each(ids).sum().backward()
    fxembed.export(model, path, (ids,))
    assert_close(model[0].weight.grad.detach()[ids], plain_model[0].weight.grad[ids])


def test_a_sharded_gradient_can_be_read_afterwards(tmp_path):
    on_ranks(2, _export_and_read_the_gradient, tmp_path / "model.pt2")
