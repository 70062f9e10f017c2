"""Prices over sizes; a topology with its bottleneck; a schedule's loads, rounds and chunks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plait.bench.plot import save
from plait.cost import units
from plait.cost.bounds import Cut, bottleneck, lower_bound
from plait.cost.explanation import Explanation
from plait.cost.model import PARTS, Profile
from plait.cost.wiring import total_loads
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Topology
from plait.topology.network import Values
from plait.views import network_map
from plait.views.journey import Origin, hops_of
from plait.views.network_map import plain

_MAX_BARS = 24
_MAX_ROUNDS = 128


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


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
    figure = _figure(8, 5.5)
    panel = figure.subplots()
    for name, _, _, candidate, _ in entries:
        profile = Profile(candidate, topology, shared=shared)
        seconds = profile.parts(np.array(sizes) / profile.blocks).sum(0)
        [line] = panel.plot(sizes, seconds * 1e6, label=plain(name))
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
    title = f"{collective} on {plain(topology.name)}: {legend}"
    panel.set(yscale="log", xlabel="bytes", ylabel="time (µs)", title=title)
    panel.grid(alpha=0.3)
    panel.legend()
    save(figure, path)


def of_topology(topology: Topology, collective: str, cut: Cut | None, path: Path) -> None:
    figure, network = _figure(14, 8), topology.network()
    panel = figure.subplots()
    network_map.draw(panel, network, network.bandwidths, cut, meaning="bandwidth", shown=units.rate)
    title = f"{plain(topology.name)}: {topology.size} ranks"
    if cut:
        title += f". No {collective} passes {units.rate(1 / cut.seconds_a_byte)}"
    figure.suptitle(title)
    save(figure, path)


def of_schedule(profile: Profile, nbytes: int, origin: Origin, path: Path) -> None:
    schedule, topology = profile.candidate, profile.topology
    assert isinstance(schedule, Schedule)
    figure = _figure(14, 11.5)
    above, below = figure.subfigures(2, height_ratios=(3, 2))
    journey, rounds, links = below.subplots(1, 3, width_ratios=(2, 1, 1))
    block_bytes, cut = nbytes / profile.blocks, None
    seconds = float(profile.parts(np.array([block_bytes])).sum())
    names = plain(schedule.name), plain(topology.name)
    title = f"{names[0]}: {units.size(nbytes)} on {names[1]} in {units.duration(seconds)}"
    if schedule.collective in COLLECTIVES:
        cut = bottleneck(schedule.collective, topology, schedule.root)
    if cut:
        title += f". The bottleneck alone takes {units.duration(nbytes * cut.seconds_a_byte)}"
    figure.suptitle(title)
    network_map.draw(
        above.subplots(),
        topology.network(),
        _seconds_a_byte(profile, schedule) * block_bytes / profile.chunks,
        cut,
        meaning="time busy in the whole call",
        shown=units.duration,
    )
    parts = np.array([each for _, each in profile.timeline(block_bytes)]).reshape(-1, len(PARTS))
    _draw_journey(journey, profile, schedule, origin, parts.sum(1) * 1e6)
    _draw_rounds(rounds, parts * 1e6)
    _draw_busiest(links, profile, block_bytes / profile.chunks)
    save(figure, path)


def _seconds_a_byte(profile: Profile, schedule: Schedule) -> Values:
    """For each edge of the network, and each byte of a chunk."""
    topology = profile.topology
    network, busy = topology.network(), dict[str, float]()
    if not network.is_exact:  # some edges stand for several wires
        for wires in total_loads(schedule.programs, topology, schedule.definition).values():
            for wire, load in wires.items():
                busy[wire.name] = busy.get(wire.name, 0) + load.chunks / wire.bandwidth
    busy |= {wire.name: load.chunks / wire.bandwidth for wire, load in profile.wires().items()}
    return np.array([busy.get(label, 0.0) for label in network.labels])


def _draw_journey(
    panel: Any, profile: Profile, schedule: Schedule, origin: Origin, rounds: Values
) -> None:
    from matplotlib.collections import LineCollection

    times = np.append(0, np.cumsum(rounds))
    firsts = np.cumsum([0, *(len(phase.stages) for phase in profile.phases)])
    hops = np.array(list(hops_of(schedule, origin)), np.int64).reshape(-1, 5)
    phases, numbers, sources, targets, is_reduced = hops.T
    numbers = np.minimum(numbers + firsts[phases], len(rounds) - 1)
    ends = np.array([[times[numbers], sources], [times[numbers + 1], targets]]).transpose(2, 0, 1)
    width = np.clip(10 / np.sqrt(len(hops) + 1), 0.4, 1.6)
    for kind, (label, color) in enumerate([("copied", "tab:blue"), ("reduced", "tab:red")]):
        if len(some := ends[is_reduced == kind]):
            panel.add_collection(LineCollection(list(some), colors=color, lw=width))
            panel.scatter(*some[:, 1].T, 9 * width**2, color, label=label, zorder=3)
    panel.plot(0, origin.rank, "k*", markersize=9, label="its start", zorder=4, clip_on=False)
    # It waits on a rank from when it first came until it last leaves.
    came, left = np.full(schedule.size, np.inf), np.zeros(schedule.size)
    came[origin.rank] = 0
    np.minimum.at(came, targets, ends[:, 1, 0])
    np.maximum.at(left, sources, ends[:, 0, 0])
    waits = np.flatnonzero(left > came)
    panel.hlines(waits, came[waits], left[waits], "0.5", "dotted", lw=width)
    panel.set(
        title=f"the way of chunk {origin.chunk} of rank {origin.rank}, in the first slice",
        xlabel="time (µs)",
        ylabel="rank",
        xlim=(0, 1.02 * times[-1] or 1),
        ylim=(schedule.size * 1.02 - 0.5, -0.5 - schedule.size * 0.02),
    )
    panel.yaxis.get_major_locator().set_params(integer=True)
    panel.legend(loc="lower left" if 2 * origin.rank < schedule.size else "upper left", fontsize=8)


def _draw_rounds(panel: Any, rounds: Values) -> None:
    together = -(-len(rounds) // _MAX_ROUNDS) or 1  # rounds in a bar
    firsts = np.arange(0, len(rounds), together)
    rounds = np.add.reduceat(rounds, firsts)
    starts = (np.cumsum(rounds) - rounds.ravel()).reshape(rounds.shape)
    for part, name in enumerate(PARTS):
        panel.barh(firsts, rounds[:, part], 0.8 * together, left=starts[:, part], label=name)
    panel.set(title="its rounds", xlabel="time (µs)", ylabel="round")
    panel.yaxis.get_major_locator().set_params(integer=True)
    panel.invert_yaxis()
    panel.legend(loc="upper right", fontsize=8)


def _draw_busiest(panel: Any, profile: Profile, chunk_bytes: float) -> None:
    wires = list(profile.wires().items())[:_MAX_BARS]
    busy = [load.chunks * chunk_bytes / wire.bandwidth * 1e6 for wire, load in wires]
    names = [plain(wire.name, 60) for wire, _ in wires]
    bars = panel.barh(range(len(wires)), busy, tick_label=names or None, color="tab:orange")
    panel.bar_label(bars, [f" {round(load.chunks, 1):g}" for _, load in wires], fontsize=7)
    title = "the busiest links, with their chunks" if wires else "no link has a limit"
    panel.set(title=title, xlabel="time busy (µs)", xmargin=0.2)
    panel.title.set_size(10)
    panel.tick_params(axis="y", labelsize=7)
    panel.invert_yaxis()
