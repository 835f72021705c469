"""Draw docs/images/speed.png from the tables in docs/benchmarks.md. Needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
Rows = list[dict[str, str]]
Bars = dict[str, str]  # each label's cell, such as "12 (11-14)"


def table_with(column: str) -> Rows:
    """The first that has this column."""
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / "benchmarks.md").read_text("utf-8"), re.M):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if column in header:
            return [dict(zip(header, row)) for row in rows]
    raise LookupError(f"No table has a column {column!r}.")


def on_two_threads(column: str) -> Rows:
    return [row for row in table_with(column) if row["threads"] == "2" and row[column]]


def draw(axes: Any, title: str, bars: Bars) -> None:
    for at, (label, cell) in enumerate(bars.items()):
        median, low, high = map(float, re.findall(r"[\d.]+", cell))
        colour = "#1f6fb2" if "fxembed" in label else "#a9b1ba"
        axes.barh(at, median, xerr=[[median - low], [high - median]], color=colour, ecolor="#444")
        axes.annotate(f"{median:g}", (high, at), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), bars, fontsize=9)
    axes.set_title(title, fontsize=10, loc="left", fontweight="bold")
    axes.set_xticks([])
    axes.margins(x=0.25)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    def pick(row: dict[str, str], *columns: str) -> Bars:
        return {column: row[column] for column in (*columns, "fxembed")}

    panels = {f"Embeddings, {row['workload']}": pick(row, "FBGEMM") for row in on_two_threads("FBGEMM")}
    panels["DLRM, one rank"] = pick(on_two_threads("TorchRec, fused")[0], "TorchRec, fused")
    peers = ("untransformed", "sparse=True", "dense layers alone")
    panels["DeepFM, Adagrad"] = pick(on_two_threads(peers[-1])[0], *peers)
    panels["DeepFM, Adam"] = pick(on_two_threads("fused=True")[0], "untransformed", "fused=True")
    panels["DLRM, two ranks"] = {row[""]: row["ms"] for row in table_with("ratio to fxembed")[1:]}
    figure = Figure(figsize=(10.5, 5), layout="constrained")
    figure.suptitle("A training step on two CPU cores, in ms: the median and the quartiles", fontsize=11)
    for axes, (title, bars) in zip(figure.subplots(3, 3, height_ratios=[1, 1, 1.8]).flat, panels.items()):
        draw(axes, title, bars)
    figure.savefig(DOCS / "images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
