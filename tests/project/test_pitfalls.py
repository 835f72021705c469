"""The tests that PITFALLS.md names exist."""

import re
from pathlib import Path

HERE = Path(__file__).parents[1]


def test_each_pitfall_names_tests_that_exist():
    rows = [line for line in (HERE / "PITFALLS.md").read_text("utf-8").splitlines() if "https://" in line]
    assert rows
    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(test_\w+)`", row)
        assert named, row
        for file, name in named:
            assert f"\ndef {name}(" in (HERE / file).read_text("utf-8"), f"{file}::{name}"
