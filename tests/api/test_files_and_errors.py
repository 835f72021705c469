"""Every path that the API takes is read alike, and every error can cross to another process."""

import copy
import importlib
import io
import os
import pickle
import pkgutil
import tracemalloc
from contextlib import suppress

import pytest
import torch
from torch import nn

import fxembed
from fxembed.planner import storage

MODEL = nn.Sequential(nn.Embedding(5, 2))
WRITERS = {
    "save": lambda path: fxembed.save(path, MODEL, extra={"step": 3}),
    "Plan.save": lambda path: fxembed.plan(MODEL, 2).save(path),
    "save_html": lambda path: fxembed.explain(fxembed.transform(copy.deepcopy(MODEL))).save_html(path),
}
CALLS = {**WRITERS, "load": lambda path: fxembed.load(path, MODEL), "Plan.load": fxembed.Plan.load}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home):
    for name, write in WRITERS.items():
        write(f"~/{name}")
    assert not os.listdir() and set(os.listdir(home)) == set(WRITERS)
    assert fxembed.load("~/save", MODEL) == {"step": 3}
    assert fxembed.Plan.load("~/Plan.save") == fxembed.plan(MODEL, 2)


@pytest.mark.parametrize("call", CALLS)
def test_what_is_no_path_is_refused(call):
    for path, cause in [("", "path is empty"), (" ", "path is empty"), ("memory://run", "on a file system")]:
        with pytest.raises(ValueError, match=cause):
            CALLS[call](path)
    for path in (None, 1, io.BytesIO(), MODEL):
        with pytest.raises(TypeError, match=f"its path, but got {type(path).__name__}"):
            CALLS[call](path)
    assert not os.listdir()


def test_a_file_for_a_folder_and_the_reverse(home):
    (file := home / "model.pt").write_text("mine")
    for call, kind in [("save", FileExistsError), ("load", FileNotFoundError)]:
        with pytest.raises(kind, match=r"model.pt'.* is a file"):
            CALLS[call](file)
    for call in ("Plan.save", "save_html", "Plan.load"):
        with pytest.raises(IsADirectoryError, match="home"):
            CALLS[call](home)
        with pytest.raises(OSError, match="absent/"):
            CALLS[call]("absent/")
    assert file.read_text() == "mine" and not os.listdir()


@pytest.mark.parametrize(
    ("call", "name", "cause"),
    [
        ("Plan.load", "big.json", r"big.json: .* at most 64 MiB"),
        ("load", "fxembed-checkpoint.json", "damaged"),
    ],
)
def test_a_huge_or_deeply_nested_file_is_refused(home, call, name, cause):
    (file := home / name).write_text("[" * 200_000)
    with pytest.raises(ValueError, match=name):
        CALLS[call](home if call == "load" else file)
    os.truncate(file, 3 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            CALLS[call](home if call == "load" else file)
        assert tracemalloc.get_traced_memory()[1] < 2 * storage.MOST_BYTES
    finally:
        tracemalloc.stop()


def test_no_plan_is_saved_that_is_too_large_to_load(monkeypatch):
    plan = fxembed.plan(MODEL, 2)
    monkeypatch.setattr(storage, "MOST_BYTES", len(plan.to_json()))
    plan.save("fits.json")
    assert fxembed.Plan.load("fits.json") == plan
    monkeypatch.setattr(storage, "MOST_BYTES", len(plan.to_json()) - 1)
    with pytest.raises(ValueError, match="at most"):
        plan.save("large.json")
    assert os.listdir() == ["fits.json"]


def assert_survives(error):
    error.add_note("in trial 3")
    for other in (pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error)):
        assert (type(other), str(other), vars(other)) == (type(error), str(error), vars(error))


def test_every_class_of_error_can_be_made_from_a_message_pickled_and_copied():
    for module in pkgutil.walk_packages(fxembed.__path__, "fxembed."):
        with suppress(ImportError):  # of an optional back end
            if module.name != "fxembed.__main__":
                importlib.import_module(module.name)
    kinds = [BaseException]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    ours = {kind for kind in kinds if kind.__module__.partition(".")[0] == "fxembed"}
    assert fxembed.MismatchError in ours and len(ours) >= 7
    for kind in ours:
        error = kind("What happened.")  # as a DataLoader raises it again
        assert str(error) == "What happened."
        assert_survives(error)


def test_errors_survive_as_they_are_raised(home):
    capped = fxembed.transform(nn.Sequential(nn.Embedding(5, 2, max_norm=1.0)), strict=True)
    pruned = fxembed.transform(nn.Sequential(nn.Embedding(99, 8)), prune={"0": fxembed.Prune(4)})
    (home / "fxembed-checkpoint.json").write_text("{")
    failing = {
        "not fused": lambda: capped(torch.tensor([1])),
        "out of range": lambda: fxembed.transform(copy.deepcopy(MODEL))(torch.tensor([7])),
        "is pruned": lambda: pruned[0].weight.data.resize_(3, 3),
        "damaged": lambda: fxembed.load(home, MODEL),
        "do not fit": lambda: fxembed.plan(MODEL, 2, memory=1),
    }
    for cause, call in failing.items():
        with pytest.raises(Exception, match=cause) as caught:
            call()
        assert_survives(caught.value)
    assert_survives(fxembed.MismatchError("It differs.", "regroup"))
