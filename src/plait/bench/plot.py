"""Draw time and bus bandwidth against size: a row of panels a collective, a line a library."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from plait.bench.plan import PeerRow, Row, require
from plait.errors import UsageError
from plait.utils.extras import require_extra


def check_target(path: Path) -> None:
    """Refuse before the timing starts what would fail after it."""
    require_extra("--plot", "matplotlib", "plot")
    require("picture format", path.suffix.lower(), (".png", ".svg", ".pdf", ".jpg"))
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: {path.parent} is not a folder")


def _label(row: Row) -> str:
    return "plait" if row.arrays == "ordinary" else f"plait, {row.arrays} arrays"


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(row.op for row in rows))
    names = dict.fromkeys([*map(_label, rows), *(name for row in rows for name in row.against)])
    colors = {name: f"C{number}" for number, name in enumerate(names)}
    figure = Figure(figsize=(11, 3.6 * len(ops)), layout="constrained")
    for op, (times, speeds) in zip(ops, figure.subplots(len(ops), 2, squeeze=False), strict=True):
        series: dict[str, dict[int, Row | PeerRow]] = {}
        for row in (row for row in rows if row.op == op):
            series.setdefault(_label(row), {})[row.bytes] = row
            for name, peer in row.against.items():
                series.setdefault(name, {})[row.bytes] = peer
        for name, points in series.items():
            style = {"label": name, "color": colors[name], "marker": "o", "markersize": 3}
            # A wrong result leaves a gap.
            times.plot(list(points), [p.time_us or math.nan for p in points.values()], **style)
            speeds.plot(list(points), [p.busbw or math.nan for p in points.values()], **style)
        if limits := {row.bytes: row.limit_us for row in rows if row.op == op and row.limit_us}:
            times.plot(list(limits), list(limits.values()), "k.--", label="limit")
        if any(p.time_us for points in series.values() for p in points.values()):
            times.set_yscale("log")
        speeds.set_ylim(bottom=0)
        for panel, label in ((times, "time (µs)"), (speeds, "bus bandwidth (GB/s)")):
            if min(series[_label(rows[0])]) > 0:
                panel.set_xscale("log", base=2)
            panel.set(title=f"{op}, {rows[0].ranks} ranks", xlabel="bytes", ylabel=label)
            panel.grid(alpha=0.3)
            panel.legend()
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
