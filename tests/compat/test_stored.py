"""What a release stored still opens, and trains on to the values that this release reached."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxembed

from ..helpers import assert_close
from .cases import CASES

STORED = Path(__file__).parent / "stored"
FILES = sorted(path for path in STORED.glob("*/*") if path.name != "expected.pt")


def test_every_case_has_a_file():
    assert {path.name for path in FILES} == set(CASES)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_and_trains_on(path):
    if "torchrec" in path.name:
        pytest.importorskip("torchrec")
    if path.suffix == ".pt2" and torch.__version__ < "2.13":
        pytest.skip("torch does not read the programs of its later releases")
    assert_close(CASES[path.name].resume(path), torch.load(path.with_name("expected.pt"))[path.name])


def test_a_pickle_opens_in_a_process_that_has_yet_to_import_fxembed():
    program = f"import pickle; print(pickle.load(open({str(STORED / '905a4cf/values.pickle')!r}, 'rb'))[1])"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=STORED.parents[2]
    )
    assert "Prune(rows=12, interval=2" in result.stdout, result.stderr


def test_classes_keep_the_names_that_lists_of_safe_globals_go_by():
    names = [kind.__module__ for kind in (fxembed.KeyedJagged, fxembed.Prune)]
    assert names == ["fxembed.jagged", "fxembed.pruning.options"]
