import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fxembed
from fxembed.cli import main

FACTORIES = """
import torch
from tests.helpers import Recommender, batch

def build():
    print("building")
    return Recommender(), batch()

def by_name():
    return Recommender(), dict(zip(["ids", "tags", "offsets"], batch()))

def alone():
    return Recommender()

def too_few():
    return Recommender(), batch()[:1]

def broken():
    return 1 / 0

def sparse():
    return Recommender(sparse=True), batch()

def pruned():
    import fxembed
    return fxembed.transform(Recommender(), prune={"item": fxembed.Prune(6)}), batch()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command):
        try:
            status = main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("factories", None)


def test_it_runs_as_a_module():
    command = [sys.executable, "-m", "fxembed", "--help"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True
    )
    assert "doctor" in result.stdout


def test_a_script_of_the_commands_name_gets_the_operators():
    program = "import sys; sys.argv[0] = 'fxembed'; import fxembed, torch; torch.ops.fxembed.td_to_kjt"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_a_saved_plan_is_explained(run):
    status, out, _ = run(
        "plan factories:by_name --world-size 4 --memory 1GB --shard item=row_wise --save p.json"
    )
    assert status == 0 and out == f"{fxembed.Plan.load('p.json')}\n" and "1 of 3 tables sharded" in out
    status, out, _ = run("explain factories.py:build --plan p.json --json --diff --html page.html")
    data = json.loads(out)
    assert status == 0 and data["tables"]["item"]["sharding"] == "row_wise"
    assert "send_ids" in data["graphs"][0]["diffs"]["shard"] and "<svg" in Path("page.html").read_text(
        "utf-8"
    )


def test_a_tilde_that_the_shell_left_is_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("plan ~/factories.py:by_name --world-size 2 --save=~/p.json")[0] == 0
    assert run("explain factories:by_name --plan=~/p.json --html=~/page.html")[0] == 0
    assert fxembed.Plan.load(tmp_path / "p.json").world_size == 2 and (tmp_path / "page.html").is_file()


def test_bench_times_both_models(run):
    status, out, _ = run("bench factories.py:build --steps 3 --optimizer adam --kernel reference --json")
    data = json.loads(out)
    assert status == 0 and data["speedup"] == data["plain"]["median_ms"] / data["fxembed"]["median_ms"]
    assert (
        data["findings"][0]["tables"] == ["user", "item", "tags"] and "Adam" in data["findings"][0]["reason"]
    )


def test_bench_gives_sparse_adam_the_tables_alone(run):
    status, out, _ = run("bench factories.py:sparse --steps 1 --optimizer SparseAdam --json")
    assert status == 0 and json.loads(out)["findings"] == []


def test_memory_may_be_in_binary_units(run):
    assert json.loads(run("plan factories:by_name --memory 1.5GiB --json")[1])["memory"] == 3 * 2**29


def test_doctor_says_what_works_and_why_not(run, monkeypatch):
    load = fxembed.kernels.load

    def load_one(name):
        if name != "cpu":
            raise fxembed.kernels.UnsupportedError(f"No {name} here.")
        return load(name)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(fxembed.kernels, "load", load_one)
    status, out, _ = run("doctor")
    assert status == 0 and "cpu        yes  matches torch on cpu" in out and "no   No fbgemm here." in out

    for interface, why in (("lo", "would listen on loopback"), ("absent0", "no interface with 'absent0'")):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
        monkeypatch.setenv("CC", "absent-cc")
        status, out, _ = run("doctor")
        assert status == 0 and why in out and "there is no absent-cc" in out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required: command"),
        ("explain factories", "is not package.module:factory"),
        ("explain absent.py:build", "no file 'absent.py'"),
        ("explain absent:build", "No module named 'absent'"),
        ("explain factories:biuld", "Did you mean 'build'?"),
        ("explain factories:alone", "must return (model, example arguments)"),
        ("explain factories:too_few", "do not fit the model's forward(ids, tags, offsets)"),
        ("explain factories:broken", "factories.py:19: division by zero"),
        ("explain factories:by_name --html absent/page.html", "folder that exists"),
        ("explain factories:by_name --plan absent.json", "absent.json"),
        ("explain factories:by_name --plan ''", "--plan: there is no file ''"),
        ("explain factories:by_name --plan .", "'.' is a folder"),
        ("explain factories:by_name --html ''", "--html: '' is not a file"),
        ("plan factories:by_name --save ''", "--save: '' is not a file"),
        ("plan factories:by_name --save absent/", "folder that exists"),
        ("plan factories:by_name --save p --html ./p", "would write over the plan"),
        ("plan factories:by_name --world-size 0", "not a positive integer"),
        ("plan factories:by_name --memory 10", "do not fit"),
        ("plan factories:by_name --shard item=rowwise", "Did you mean 'row_wise'?"),
        ("bench factories:by_name --optimizer Adagard", "Did you mean 'Adagrad'?"),
        ("bench factories:by_name --optimizer SparseAdam", "needs tables with sparse=True"),
        ("bench factories:pruned", "The model is pruned"),
    ],
)
def test_a_mistake_gets_one_line(run, command, cause):
    status, out, err = run(command)
    assert status != 0 and not out and cause in err and err.count("\n") == 1
