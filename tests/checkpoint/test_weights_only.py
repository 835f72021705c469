"""`load(..., weights_only=True)` runs nothing that a checkpoint's files name."""

import io
import os
import pickle
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import fxembed
from fxembed.checkpoint import chunks, folder, unpickling

from .test_checkpoint import Odd, assert_equal, current
from .test_dcp import trained, values


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def rewrite(path, name, data):
    """With checksums to match."""
    (current(path) / name).write_bytes(data)
    folder.switch_to(current(path), folder.seal(current(path), folder.read_manifest(path).files))


def saved(value):
    torch.save(value, data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize("pruned", [False, True])
def test_it_loads_all_that_save_writes_by_itself(tmp_path, pruned):
    fxembed.save(tmp_path, *(first := trained(2, "partial", pruned=pruned)), extra={"step": 2})
    other = trained(0, "partial", pruned=pruned, seed=1)
    assert fxembed.load(tmp_path, *other, weights_only=True) == {"step": 2}
    assert_equal(values(*other), values(*first))
    fxembed.save(tmp_path, odd := Odd())
    fxembed.load(tmp_path, again := Odd(), weights_only=True)
    assert_equal(again.state_dict(), odd.state_dict())


def test_other_classes_must_be_allowed(tmp_path):
    fxembed.save(tmp_path, model := Odd(), extra={"share": Fraction(1, 3)})
    with pytest.raises(ValueError, match=r"holds fractions.Fraction, .*safe_globals"):
        fxembed.load(tmp_path, model, weights_only=True)
    assert fxembed.load(tmp_path, model) == {"share": Fraction(1, 3)}
    with torch.serialization.safe_globals([Fraction]):
        assert fxembed.load(tmp_path, model, weights_only=True) == {"share": Fraction(1, 3)}


@pytest.mark.parametrize("name", [folder.METADATA, folder.VALUES, "__0_0.distcp"])
def test_no_file_can_run_code(tmp_path, name):
    path, mark = tmp_path / "run", tmp_path / "mark"
    fxembed.save(path, model := torch.nn.Embedding(500, 4))
    before, size = model.weight.clone(), (current(path) / name).stat().st_size
    data = (pickle.dumps if name == folder.METADATA else saved)(MakesFolder(mark))
    rewrite(path, name, data)
    if name.endswith("distcp"):
        index = pickle.loads((current(path) / folder.METADATA).read_bytes())
        (place,) = index.storage_data.values()
        assert place.length == size
        place.length = len(data)
        rewrite(path, folder.METADATA, pickle.dumps(index))
    with pytest.raises((ValueError, pickle.UnpicklingError), match="mkdir"):
        fxembed.load(path, model, weights_only=True)
    assert not mark.exists() and torch.equal(model.weight, before)


def test_the_index_can_neither_alter_torchs_classes_nor_point_elsewhere(tmp_path):
    fxembed.save(tmp_path, model := torch.nn.Embedding(5, 4))
    index = pickle.loads((current(tmp_path) / folder.METADATA).read_bytes())
    next(iter(index.storage_data.values())).relative_path = "../other"
    rewrite(tmp_path, folder.METADATA, pickle.dumps(index))
    with pytest.raises(ValueError, match="outside its folder"):
        fxembed.load(tmp_path, model, weights_only=True)
    altering = b"ctorch.distributed.checkpoint.metadata\nMetadata\n(N}Vversion\nValtered\nstb."
    rewrite(tmp_path, folder.METADATA, altering)
    with pytest.raises(ValueError, match="weights_only=True does not load"):
        fxembed.load(tmp_path, model, weights_only=True)
    assert type(index).version is None


@pytest.mark.parametrize("name", ["sharded_checkpoint", "pruned_checkpoint"])
def test_released_checkpoints_read_alike_both_ways(name):
    stored = current(Path(__file__).parents[1] / "compat/stored/905a4cf" / name)
    results = []
    for weights_only in (False, True):
        reader = chunks.Reader(stored, weights_only)
        tensors = {key: torch.zeros_like(like, device="cpu") for key, like in reader.outlines.items()}
        reader.read_into(tensors)
        results.append((tensors, unpickling.read_values(stored, weights_only)))
    assert_equal(results[1][0], results[0][0])
    assert results[0][0] and repr(results[1][1]) == repr(results[0][1])
