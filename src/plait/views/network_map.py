"""Draws a network with a value on each link, and a cut.

As on a network's weather map, the half of a cable that begins at a node shows what that node sends.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.cost import units
from plait.cost.bounds import Cut
from plait.topology.network import Network, Values
from plait.topology.printable import printable

if TYPE_CHECKING:
    from plait.views.layout import Layout

_MAX_NAME = 100
_NUMBERED_LINKS = 72
_CUT_COLOR, _SIDE_COLOR, _IDLE_COLOR = "#e6007e", "#ffc9e6", "#c8c8c8"
_NUMBER_SIZE = 0.04, 0.025  # as shares of the picture
_BACKING = {"facecolor": "white", "alpha": 0.85, "lw": 0, "pad": 0.5}
_ALONG = np.linspace(0, 1, 9)


def plain(name: str, most: int = _MAX_NAME) -> str:
    """Matplotlib reads text between dollars as a formula, and hides labels that start with _."""
    name = printable(name[:most]) + "..." * (len(name) > most)
    return name.replace("$", r"\$").replace("_", " _", name.startswith("_"))


def draw(
    panel: Any,
    network: Network,
    values: Values,
    cut: Cut | None,
    *,
    meaning: str,
    shown: Callable[[float], str],
) -> None:
    """Links are grey where their value is 0 or infinite, and wider the faster they are."""
    from matplotlib.collections import LineCollection
    from matplotlib.ticker import FuncFormatter

    from plait.views.layout import layout_of  # SciPy is slow to import

    layout = layout_of(network)
    lines, is_one_way = _curves(network, layout)
    finite = np.isfinite(network.bandwidths)
    fastest = network.bandwidths[finite].max(initial=1)
    widest = np.clip(36 / np.sqrt(len(lines) + 1), 0.7, 4)
    widths = widest * np.where(finite, 0.3 + 0.7 * np.sqrt(network.bandwidths / fastest), 0.25)
    has_value = (values > 0) & np.isfinite(values)
    panel.add_collection(
        LineCollection(list(lines[~has_value]), colors=_IDLE_COLOR, lw=widths[~has_value], zorder=1)
    )
    order = np.flatnonzero(has_value)[np.argsort(values[has_value], kind="stable")]
    colored = LineCollection(
        list(lines[order]), array=values[order], cmap="viridis_r", lw=widths[order], zorder=2
    )
    colored.set_clim(0, values[order].max(initial=0) or 1)
    panel.add_collection(colored)
    if len(order):
        labels = FuncFormatter(lambda value, _: shown(value))
        panel.figure.colorbar(
            colored,
            ax=panel,
            label=f"{meaning}, on the half of a cable at its sender",
            format=labels,
            pad=0.01,
            aspect=30,
        )
    if cut and cut.edges:  # an outline of the whole cable
        edges = list(cut.edges)
        whole = _curves(network, layout, whole=True)[0][edges]
        style = {"lw": widths[edges] + max(widest, 2.5), "colors": _CUT_COLOR, "zorder": 3}
        panel.add_collection(LineCollection(list(whole), **style))
        backs = np.isin(
            network.heads * network.nodes + network.tails,
            network.tails[edges] * network.nodes + network.heads[edges],
        )
        edges += np.flatnonzero(backs).tolist()
        colors = [colored.to_rgba(values[e]) if has_value[e] else _IDLE_COLOR for e in edges]
        panel.add_collection(
            LineCollection(list(lines[edges]), colors=colors, lw=widths[edges], zorder=4)
        )
    for curve in lines[is_one_way & finite][: 4 * _NUMBERED_LINKS]:
        arrow = {"arrowstyle": "-|>", "color": "0.2", "lw": 0, "mutation_scale": 13}
        panel.annotate("", curve[6], curve[5], arrowprops=arrow, zorder=5)
    if len(order) <= _NUMBERED_LINKS:
        spots = lines[np.arange(len(lines)), np.where(is_one_way, 3, 5)][order[::-1]]
        _draw_numbers(panel, spots, map(shown, values[order[::-1]]), np.ptp(layout.places, 0))
    side = _smaller_side(network, cut)
    _draw_nodes(panel, network, layout, side)
    _add_legend(panel, cut, side)
    panel.margins(0.03, 0.07)
    panel.set_axis_off()
    if not layout.has_rows:
        panel.set_aspect("equal", "datalim")


def _curves(network: Network, layout: Layout, *, whole: bool = False) -> tuple[Any, Any]:
    """Points along each edge, and whether no edge leads back."""
    points = layout.places[:, 0] + 1j * layout.places[:, 1]
    tails, heads, nodes = network.tails, network.heads, network.nodes
    is_one_way = ~np.isin(heads * nodes + tails, tails * nodes + heads)
    start, span = points[tails, None], (points[heads] - points[tails])[:, None]
    along = _ALONG * np.where(is_one_way | whole, 1, 0.5)[:, None]
    if layout.has_rows:  # a link within a row would hide among its nodes
        bulge = 1j * (span.imag == 0) * (0.15 + 0.4 * np.abs(span))
    elif layout.is_grid:  # both directions bend to one side, round the nodes between their ends
        bulge = 0.33j * (np.abs(span.real) + 1j * np.abs(span.imag)) / np.abs(span)
        bulge *= np.abs(span) > 1.1
    else:
        bulge = 0.04j * span * is_one_way[:, None]
    curves = start + span * along + bulge * 4 * along * (1 - along)
    return np.stack([curves.real, curves.imag], -1), is_one_way


def _draw_numbers(panel: Any, spots: Values, labels: Iterable[str], extent: Values) -> None:
    """One that would cover an earlier one is left out."""
    taken = np.zeros((0, 2))
    for spot, label in zip(spots, labels, strict=True):
        if not (np.abs(taken - spot) <= extent * _NUMBER_SIZE).all(1).any():
            taken = np.vstack([taken, spot])
            panel.text(*spot, label, size=6, ha="center", va="center", bbox=_BACKING, zorder=6)


def _smaller_side(network: Network, cut: Cut | None) -> frozenset[int]:
    if cut is None or not cut.sending:
        return frozenset()
    is_small = 2 * sum(node < network.ranks for node in cut.sending) <= network.ranks
    return cut.sending if is_small else frozenset(range(network.nodes)) - cut.sending


def _draw_nodes(panel: Any, network: Network, layout: Layout, side: frozenset[int]) -> None:
    places, ranks = layout.places, network.ranks
    colors = np.array([_SIDE_COLOR if node in side else "white" for node in range(network.nodes)])
    room = 850 / ranks if layout.has_rows else 170 / np.sqrt(network.nodes)  # in points
    if not layout.has_rows and ranks > 1:  # no wider than the usual gap between neighbours
        gaps = np.hypot(*np.diff(places[:ranks], axis=0).T)
        room = min(room, 420 * np.median(gaps) / np.ptp(places, 0).max())
    size = np.clip(0.9 * room, 2, 18)
    edges = np.where(colors == "white", "0.2", _CUT_COLOR)
    style = {"linewidths": size / 20, "zorder": 7}
    panel.scatter(*places[:ranks].T, size**2, colors[:ranks], edgecolors=edges[:ranks], **style)
    for rank in range(ranks) if size > 9 else ():
        panel.text(
            *places[rank], rank, size=size * 0.5, ha="center", va="center_baseline", zorder=8
        )
    for rank in range(0, ranks, -(-ranks // 16)) if size <= 9 and layout.has_rows else ():
        below = {"xytext": (0, -10), "textcoords": "offset points", "bbox": _BACKING}
        panel.annotate(rank, places[rank], size=7, ha="center", zorder=8, **below)
    names = np.array([_short(name) for name in network.names[ranks:]])
    rows = places[ranks:, 1] if layout.has_rows else np.zeros(len(names))
    for row in np.unique(rows):
        nodes = ranks + np.flatnonzero(rows == row)
        if sum(len(name) + 2 for name in names[nodes - ranks]) > 190:
            panel.scatter(
                *places[nodes].T,
                np.clip(size, 4, 9) ** 2,
                colors[nodes],
                marker="s",
                edgecolors=edges[nodes],
                **style,
            )
            continue
        for node in nodes:
            box = {"boxstyle": "round", "fc": colors[node], "ec": edges[node], "lw": 0.8}
            label = plain(names[node - ranks], 24)
            panel.text(*places[node], label, size=7, ha="center", va="center", bbox=box, zorder=8)
    panel.update_datalim(places)


def _short(name: str) -> str:
    """A node that stands for one end of a card is named after the card."""
    return re.sub(r"^(?:before|after) (?:the (up|down)link of host)?", r"\1", name)


def _add_legend(panel: Any, cut: Cut | None, side: frozenset[int]) -> None:
    from matplotlib.lines import Line2D

    if cut is None:
        return
    words = f"the bottleneck: {plain(cut.cause)}, {units.rate(cut.bandwidth)}"
    handles = [Line2D([], [], color=_CUT_COLOR, lw=4, label=words)]
    if side:
        words = f"the side that {'sends' if side == cut.sending else 'receives'} there"
        style: Any = {"marker": "o", "mfc": _SIDE_COLOR, "mec": _CUT_COLOR, "ms": 9, "ls": ""}
        handles.append(Line2D([], [], label=words, **style))
    panel.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False
    )
