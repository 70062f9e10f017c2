"""Draws the plots of docs/speed.md from its tables, so that each figure is written down once.

    python benchmarks/plots.py

A picture `![axis](plots/name.svg "columns")` shows the table before it. `columns` are numbers
from 1: those before the colon label a row, and those after it are drawn, as in "1,2:4". With a
further colon, a line marks that value. Without columns, the rows are lines over the sizes.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
_PICTURE = re.compile(r'((?:^\|.*\n)+)\n!\[(.*)\]\((plots/\S+)(?: "(.*)")?\)', re.MULTILINE)


class Plot(NamedTuple):
    path: Path
    axis: str
    columns: str
    header: list[str]
    rows: list[list[str]]

    @property
    def digest(self) -> str:
        """It is kept in the picture, where a test looks for it."""
        return hashlib.sha256(repr(self[1:]).encode()).hexdigest()[:16]


def plots() -> Iterator[Plot]:
    for table, axis, path, columns in _PICTURE.findall(PAGE.read_text(encoding="utf-8")):
        lines = table.replace("`", "").splitlines()
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        yield Plot(PAGE.parent / path, axis, columns, header, rows)


def number(cell: str) -> float:
    found = re.search(r"\d[\d,.]*", cell)
    return float(found[0].replace(",", "")) if found else float("nan")


def draw_lines(panel: Axes, plot: Plot) -> None:
    for name, *cells in plot.rows:
        panel.plot(plot.header[1:], list(map(number, cells)), marker="o", label=name)
    panel.axhline(1, color="black", linewidth=1)
    panel.set(ylabel=plot.axis, ylim=0)
    panel.legend(ncols=3, fontsize="small")


def draw_bars(panel: Axes, plot: Plot) -> None:
    labels, drawn, *mark = plot.columns.split(":")
    columns = [int(column) - 1 for column in drawn.split(",")]
    height = 0.8 / len(columns)
    for turn, column in enumerate(columns):
        places = [row - 0.4 + (turn + 0.5) * height for row in range(len(plot.rows))]
        values = [number(row[column]) for row in plot.rows]
        panel.barh(places, values, height, label=plot.header[column])
    names = [", ".join(row[int(column) - 1] for column in labels.split(",")) for row in plot.rows]
    panel.set_yticks(range(len(names)), names)
    panel.set(xlabel=plot.axis, ylim=(len(names) - 0.5, -0.5))
    if "logarithmic" in plot.axis:
        panel.set_xscale("log")
    if mark:
        panel.axvline(float(mark[0]), color="black", linewidth=1)
    if len(columns) > 1:
        panel.figure.legend(loc="outside upper right", ncols=len(columns), fontsize="small")


def main() -> None:
    for plot in plots():
        height = 1.1 + 0.3 * len(plot.rows) if plot.columns else 3.2
        figure = Figure(figsize=(8, height), layout="constrained")
        (draw_bars if plot.columns else draw_lines)(figure.subplots(), plot)
        plot.path.parent.mkdir(exist_ok=True)
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "plait"}):
            figure.savefig(plot.path, metadata={"Date": None, "Identifier": plot.digest})


if __name__ == "__main__":
    main()
