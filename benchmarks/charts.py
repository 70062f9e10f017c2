"""The plots in docs/plots. Each is drawn from plain data, whose digest the picture keeps."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import comparisons as jobs
from comparisons import cells_of, grouped, mean_ratio, measured, ratio
from harness import rounded
from results import Results

from plait.bench.markdown import size_name

# With no background, these are readable on a white page and on a dark one.
INK, COLORS = "#7d8590", ("#2f81f7", "#e8710a")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plait",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.transparent": True,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor"), INK),
    **dict.fromkeys(("xtick.color", "ytick.color", "grid.color"), INK),
}


class Chart(NamedTuple):
    draw: Callable[[Any, Any], None]  # on a figure, the content
    content: dict[str, Any]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.content).encode()).hexdigest()[:16]

    def save(self, path: Path) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        with rc_context(STYLE):
            self.draw(figure := Figure(layout="constrained"), self.content)
            figure.savefig(path, metadata={"Date": None, "Identifier": self.digest})


def by_size(data: Results) -> dict[str, list[dict[str, float]]]:
    lines = {}
    for job, between in (jobs.SHARED, jobs.SHARED_BETWEEN), (jobs.ORDINARY, jobs.ORDINARY_BETWEEN):
        cells = sorted(cells_of(job, data) + cells_of(between, data), key=lambda c: c["bytes"])
        for same in grouped(cells, "bytes"):
            ratios = list(map(ratio, same))
            point = {"mean": mean_ratio(same), "least": min(ratios), "most": max(ratios)}
            lines.setdefault(job.arrays, []).append(rounded(point | {"bytes": same[0]["bytes"]}))
    return lines


def draw_by_size(figure: Any, lines: dict[str, list[dict[str, float]]]) -> None:
    figure.set_size_inches(8, 3.3)
    panel = figure.subplots()
    for (arrays, points), color in zip(lines.items(), COLORS, strict=True):
        sizes, means, least, most = (
            [point[key] for point in points] for key in ("bytes", "mean", "least", "most")
        )
        panel.plot(sizes, means, "o-", color=color, markersize=4, label=f"{arrays} arrays")
        panel.fill_between(sizes, least, most, color=color, alpha=0.15, linewidth=0)
    panel.axhline(1, color=INK, linestyle="--", linewidth=1.2, label="the fastest MPI")
    panel.set_xscale("log", base=2)
    ticks = [1 << power for power in (3, 7, 10, 15, 20, 23, 26) if 1 << power <= sizes[-1]]
    panel.set_xticks(ticks, map(size_name, ticks))
    panel.minorticks_off()
    panel.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    panel.set(ylim=0, ylabel="MPI's time over plait's")
    panel.set_title("Five collectives on two ranks: geometric mean and range", fontsize=11)
    panel.grid(axis="y", alpha=0.2)
    panel.legend(loc="lower center", ncols=3, borderaxespad=0.1)


def every_cell(data: Results) -> dict[str, dict[str, dict[str, float]]]:
    """By job, collective and size."""
    return {
        job.title: {
            row[0]["op"]: {size_name(cell["bytes"]): rounded(ratio(cell)) for cell in row}
            for row in grouped(cells, "op")
        }
        for job, cells in measured((*jobs.AGAINST_MPI, jobs.TORCH), data)
    }


def draw_every_cell(figure: Any, grids: dict[str, dict[str, dict[str, float]]]) -> None:
    height = -(-len(grids) // 2)
    figure.set_size_inches(9, 1.85 * height)
    for number, (title, rows) in enumerate(grids.items()):
        panel = figure.add_subplot(height, 2, number + 1, frame_on=False)
        ratios = [list(row.values()) for row in rows.values()]
        # The scale's ends are left out, so that black is readable on every cell.
        shades = [[max(-1.4, min(1.4, math.log2(each))) for each in row] for row in ratios]
        panel.pcolormesh(shades, cmap="RdBu", vmin=-2.6, vmax=2.6)
        for y, row in enumerate(ratios):
            for x, each in enumerate(row):
                style = {"color": "black", "size": 10, "weight": "bold" if each < 1 else "normal"}
                panel.text(x + 0.5, y + 0.5, f"{each:.2f}", ha="center", va="center", **style)
        sizes = list(next(iter(rows.values())))
        panel.set_xticks([x + 0.5 for x in range(len(sizes))], sizes)
        panel.set_yticks([y + 0.5 for y in range(len(rows))], rows if number % 2 == 0 else None)
        panel.tick_params(length=0, labelsize=9, labelleft=number % 2 == 0)
        panel.invert_yaxis()
        panel.set_title(title, fontsize=11)


def resharding_cases(data: Results) -> dict[str, float]:
    records = data["resharding"]["records"] if "resharding" in data else []
    return {r["case"].replace(">", " → "): rounded(r["dtensor_s"] / r["plait_s"]) for r in records}


def draw_resharding_cases(figure: Any, ratios: dict[str, float]) -> None:
    figure.set_size_inches(8, 0.8 + 0.22 * len(ratios))
    panel = figure.subplots()
    bars = panel.barh(list(ratios), list(ratios.values()), color=COLORS[0])
    panel.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    panel.axvline(1, color=INK, linestyle="--", linewidth=1.2)
    panel.tick_params(axis="y", length=0, labelsize=9)
    panel.set(xlabel="DTensor's time over plait's", ylim=(len(ratios) - 0.4, -0.6))


def charts(data: Results) -> dict[str, Chart]:
    """By name, those that there is data for."""
    every = {
        "headline": Chart(draw_by_size, by_size(data)),
        "cells": Chart(draw_every_cell, every_cell(data)),
        "resharding": Chart(draw_resharding_cases, resharding_cases(data)),
    }
    return {name: chart for name, chart in every.items() if chart.content}
