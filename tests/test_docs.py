"""The programs in the README and the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    exec(compile(PROGRAMS[name], name, "exec"), {"__name__": "__main__"})
