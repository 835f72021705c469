"""The page, as a file and in a real browser."""

import os
import shutil
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import fxembed

from ..helpers import Model

NAME = '<i>a&amp;b"</i>\\N{{1}}'
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"


@pytest.fixture(scope="module")
def report():
    def forward(self, x):
        rows = [table(x[:, at]) for at, table in enumerate(self.fields)]
        return self.top(torch.cat([*rows, self.odd[NAME](x)], 1))  # <b>a comment</b>

    fields = nn.ModuleList(nn.Embedding(20_000, 4) for _ in range(20))
    odd = nn.ModuleDict({NAME: nn.EmbeddingBag(9, 4, mode="max")})
    model = Model(forward, fields=fields, odd=odd, top=nn.Linear(84, 1))
    return fxembed.explain(model, torch.zeros(2, 20, dtype=torch.int64), world_size=4)


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    binary, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "--disable-component-update", "--disable-sync", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_it_is_one_file_in_which_the_users_text_stays_text(report, tmp_path):
    report.save_html(tmp_path / "page.html")
    page, cell = Parsed((tmp_path / "page.html").read_text("utf-8")), Parsed(report._repr_html_())
    for parsed in (page, cell):
        assert parsed.texts.count(f"odd.{NAME}") >= 4  # in the drawings, the finding and the table
        assert any(text.endswith("# <b>a comment</b>") for text in parsed.texts) and "svg" in parsed.tags
    assert all(link.startswith("#") for link in page.links) and not {"script", "html"} & cell.tags


def test_it_shows_a_graph_that_no_pass_changes(tmp_path):
    fxembed.explain(nn.Linear(2, 2), torch.ones(2)).save_html(tmp_path / "page.html")
    assert (
        "fuse_lookups found nothing to change." in Parsed((tmp_path / "page.html").read_text("utf-8")).texts
    )


def test_in_a_browser(report, tmp_path, browser):
    report.save_html(tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())

    def shown(selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter((e) => e.checkVisibility())"
        return browser.execute_script(script, selector)

    def texts(selector):
        return [element.get_attribute("textContent") for element in shown(selector)]

    assert texts("#graphs .band text") == ["input", "sparse", "dense"] * 2
    assert "embedding \N{MULTIPLICATION SIGN}20" in texts("#graphs figure:first-child .sparse text")
    assert "route_ids" in texts("#graphs figure:last-child .input text")

    assert "self.batched_lookup_0(" in "".join(texts(".line.added"))
    shown("#passes [data-move='1']")[0].click()
    assert texts(".step > p") == ["regroup found nothing to change."]
    steps = fxembed.passes.ALL.index(fxembed.passes.shard) - fxembed.passes.ALL.index(fxembed.passes.regroup)
    browser.switch_to.active_element.send_keys("\ue014" * steps)  # the right arrow
    assert "send_ids(" in "".join(texts(".line.added"))

    shown("#tables summary")[0].click()
    shown("#tables input")[0].send_keys("fields.19")
    assert texts("#tables details td.name") == ["fields.19"] and len(shown("#ranks .bars i")) == 4 * 4
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
