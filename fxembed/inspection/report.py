"""`Report`: what was done with a model, for a terminal, a notebook, a browser or a program."""

import copy
import os
from typing import Any

from ..planner import Plan
from ..utils.files import user_path
from . import page, text
from .graphs import Graph


class Report:
    """Print it, read `to_dict()`, or `save_html(path)`.

    graphs: each captured graph after each pass, those of the last call first.
    plan: where the tables live, or None in one process.
    """

    def __init__(self, data: dict[str, Any], graphs: list[Graph], plan: Plan | None) -> None:
        self._data, self.graphs, self.plan = data, graphs, plan

    def to_dict(self) -> dict[str, Any]:
        """Plain data: "tables" by path, the "step" before and after, "findings", "ranks" and more."""
        return copy.deepcopy(self._data)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page, with the graphs drawn, that needs no other file and no network."""
        path, html = user_path(path, "A page needs a file"), page.render(self._data, self.graphs)
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(html)

    def __repr__(self) -> str:
        return text.render(self._data)

    def _repr_html_(self) -> str:
        return page.render(self._data, self.graphs, notebook=True)
