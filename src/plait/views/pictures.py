"""Prices over sizes, a schedule's timeline and link loads, and a topology's links."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plait.bench.plot import save
from plait.cost import units
from plait.cost.bounds import lower_bound
from plait.cost.explanation import Explanation
from plait.cost.model import PARTS, Profile
from plait.topology import Topology
from plait.topology.printable import printable

_MAX_BARS = 32
_MAX_ROUNDS = 128
_MAX_NAME = 100


def _figure(columns: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 6 * columns, 5.5), layout="constrained")
    return figure, figure.subplots(1, columns)


def _plain(name: str) -> str:
    """Matplotlib reads text between dollars as a formula, and hides labels that start with _."""
    name = printable(name[:_MAX_NAME]) + "..." * (len(name) > _MAX_NAME)
    return name.replace("$", r"\$").replace("_", " _", name.startswith("_"))


def of_prices(
    explanation: Explanation,
    sizes: Sequence[int],
    measured: Mapping[int, Mapping[str, float]],
    path: Path,
    *,
    shared: bool = False,
) -> None:
    """A line for each candidate's price, and a dot for each time that was measured."""
    collective, nbytes, topology, _, entries, _ = explanation
    figure, panel = _figure(1)
    for name, _, _, candidate, _ in entries:
        profile = Profile(candidate, topology, shared=shared)
        seconds = profile.parts(np.array(sizes) / profile.blocks).sum(0)
        [line] = panel.plot(sizes, seconds * 1e6, label=_plain(name))
        dots = [times[name] * 1e6 for times in measured.values()]
        panel.plot(list(measured), dots, "o", color=line.get_color(), markersize=4)
    root = entries[0].candidate.root
    bounds = [
        lower_bound(collective, topology, size, root, shared=shared).seconds * 1e6 for size in sizes
    ]
    panel.plot(sizes, bounds, "k:", label="bound")
    panel.axvline(max(nbytes, 1), color="grey", linewidth=0.5)
    panel.set_xscale("log", base=2)
    legend = "lines are predicted" + ", dots measured" * bool(measured)
    title = f"{collective} on {_plain(topology.name)}: {legend}"
    panel.set(yscale="log", xlabel="bytes", ylabel="time (µs)", title=title)
    panel.grid(alpha=0.3)
    panel.legend()
    save(figure, path)


def of_schedule(profile: Profile, nbytes: int, path: Path) -> None:
    figure, (timeline, loads) = _figure(2)
    rounds = np.array([parts for _, parts in profile.timeline(nbytes / profile.blocks)]) * 1e6
    rounds = rounds.reshape(-1, len(PARTS))
    together = -(-len(rounds) // _MAX_ROUNDS) or 1  # rounds in a bar
    firsts = np.arange(0, len(rounds), together)
    rounds = np.add.reduceat(rounds, firsts)
    starts = (np.cumsum(rounds) - rounds.ravel()).reshape(rounds.shape)
    for part, name in enumerate(PARTS):
        timeline.barh(firsts, rounds[:, part], 0.8 * together, left=starts[:, part], label=name)
    timeline.set(title="the first slice", xlabel="time (µs)", ylabel="round")
    timeline.yaxis.get_major_locator().set_params(integer=True)
    timeline.invert_yaxis()
    timeline.legend()

    chunk_bytes = nbytes / profile.blocks / profile.chunks
    wires = list(profile.wires().items())[:_MAX_BARS]
    busy = [load.chunks * chunk_bytes / wire.bandwidth * 1e6 for wire, load in wires]
    bars = loads.barh([_plain(wire.name) for wire, _ in wires], busy, color="tab:orange")
    loads.bar_label(bars, [f" {load.chunks:g}" for _, load in wires], fontsize=8)
    title = "the busiest links, with their chunks" if wires else "no link has a limit"
    loads.set(title=title, xlabel="time busy in the whole call (µs)")
    loads.tick_params(axis="y", labelsize=8)
    loads.invert_yaxis()
    names = _plain(profile.candidate.name), _plain(profile.topology.name)
    figure.suptitle(f"{names[0]}: {units.size(nbytes)} on {names[1]}")
    save(figure, path)


def of_topology(topology: Topology, path: Path) -> None:
    def speed(source: int, target: int) -> float:
        link = topology.link(source, target) if source != target else None
        card = topology.card if topology.hosts[source] != topology.hosts[target] else math.inf
        return min(link.bandwidth, card) / 1e6 if link else math.nan

    figure, panel = _figure(1)
    ranks = range(min(topology.size, 256))
    image = panel.imshow(
        np.ma.masked_invalid([[speed(a, b) for b in ranks] for a in ranks]), vmin=0
    )
    figure.colorbar(image, label="MB/s; blank where there is no link, or no limit")
    panel.set(title=_plain(topology.name), xlabel="to rank", ylabel="from rank")
    save(figure, path)
