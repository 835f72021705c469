"""fxembed as a user installs it: outside the checkout, in a venv with its required dependencies alone."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from .test_docs import ROOT, blocks

TRAIN = """
import copy, json, torch, fxembed
from importlib.util import find_spec

torch.ops.fxembed.td_to_kjt  # `torch.export.load` needs it after the bare import
plain = torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4), torch.nn.Linear(4, 1))
before = plain[0].weight.detach().clone()
fused = fxembed.transform(copy.deepcopy(plain), strict=True)
for model in (plain, fused):
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.tensor([[1, 2], [2, 9]])).square().sum().backward()
        optimizer.step()
torch.testing.assert_close(fused.state_dict(), plain.state_dict())
report = fxembed.explain(fused)
print(json.dumps({
    "file": fxembed.__file__,
    "trained": not torch.equal(fused[0].weight, before),
    "kernel": report.to_dict()["tables"]["0"]["kernel"],
    "report": str(report),
    "drawn": "<svg" in report._repr_html_(),
    "optional": [name for name in ("fbgemm_gpu", "pandas", "tensordict", "torchrec") if find_spec(name)],
}))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def link_installed(requirements, site, extras=()):
    """Link these packages and all that they require from this environment, which saves downloading torch."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras)):
            continue
        package = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
        link_installed(package.requires or [], site, requirement.extras)


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # by way of the sdist
    [path] = source.glob("dist/*.whl")
    return path


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


def forbid_caches(package):
    """As in a read-only install. Permissions do not hold root back, but a file in the folder's place does."""
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()


@pytest.mark.parametrize(("package", "is_read_only"), [(wheel, True), (git_url, False)])
@pytest.mark.sampled(every=2)
def test_trains_when_installed_without_extras(tmp_path, monkeypatch, package, is_read_only):
    source, env = tmp_path / "source", tmp_path / "env"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    venv.create(env, symlinks=True)
    python = env / "bin" / "python"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": env}))
    link_installed(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], site)
    dependencies = set(site.iterdir())

    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-index", "--no-compile", "--no-build-isolation", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    added = {path.name for path in set(site.iterdir()) - dependencies if path.suffix != ".dist-info"}
    assert added == {"fxembed"}
    assert (site / "fxembed" / "py.typed").is_file()
    if is_read_only:
        forbid_caches(site / "fxembed")
        monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
        monkeypatch.setenv("HOME", os.devnull)
    readme = blocks(ROOT / "README.md", "python")[0]
    printed, _, last = run(python, "-c", readme + TRAIN, cwd=tmp_path).strip().rpartition("\n")
    result = json.loads(last)
    assert "1,000,000" in printed
    assert Path(result["file"]).is_relative_to(site)
    assert result["trained"] and result["drawn"]
    assert re.search("cpu +yes", run(env / "bin" / "fxembed", "doctor", cwd=tmp_path))
    assert result["kernel"] == "cpu", result["report"]
    assert result["optional"] == []
