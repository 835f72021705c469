"""The README and the docs: their code runs and prints what they show, and their links lead somewhere."""

import contextlib
import inspect
import io
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

import fxembed

from ..ranks import on_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def name_of(page):
    return page.name


def run_on_a_rank(rank, folder):
    os.chdir(folder)
    with mock.patch("torch.distributed.init_process_group"):  # this rank is in its group already
        runpy.run_path("model.py", run_name="__main__")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_a_pages_code_runs_as_one_program(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    for optional in re.findall(r"^(?:import|from) (torchrec|onnxruntime|safetensors)", code, re.M):
        pytest.importorskip(optional)
    (tmp_path / "model.py").write_text(code, "utf-8")
    if "init_process_group" in code:
        return on_ranks(2, run_on_a_rank, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(tmp_path / "model.py"), run_name="__main__")
    for shown in blocks(page, "text"):
        assert shown in printed.getvalue(), printed.getvalue()


def test_the_plan_file_loads():
    (text,) = blocks(ROOT / "docs/planning.md", "json")
    assert fxembed.Plan.from_json(text).placements["history"].block(3).columns == range(16, 64)


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert not [link for link in links if is_broken(*link)]


def test_the_readme_lists_every_page():
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])]


def test_the_api_page_has_every_public_name():
    optimizers = [
        name
        for name, value in vars(fxembed.optim).items()
        if isinstance(value, type)
        and issubclass(value, torch.optim.Optimizer)
        and value.__module__.startswith("fxembed.optim")
    ]
    names = {*fxembed.__all__, *inspect.signature(fxembed.transform).parameters} - {
        "optim",
        "passes",
        "model",
    }
    names |= {f"optim.{name}" for name in optimizers if name[0] != "_"}
    names |= {f"passes.{name}" for name in fxembed.passes.__all__}
    text = prose(ROOT / "docs/api.md")
    assert "optim.LazyAdam" in names and not [name for name in names if f"`{name}`" not in text]
