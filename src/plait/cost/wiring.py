"""The wires that messages load: links, cards and shared limits, or the ways through switches."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from plait.schedule.collectives import Collective
from plait.schedule.steps import Program, Repeat
from plait.topology import Topology
from plait.topology.network import Numbers, Traffic, Values, card_name, link_name
from plait.topology.parts import Pair


class Wire(NamedTuple):
    """A link, or what links share."""

    name: str
    bandwidth: float
    burst: float


class Load(NamedTuple):
    """A message that is spread over several ways counts in part on each."""

    messages: float
    chunks: float


def add_load(wires: dict[Wire, Load], wire: Wire, messages: float, chunks: float) -> None:
    if wire.bandwidth < math.inf and messages:
        before = wires.get(wire, (0, 0))
        wires[wire] = Load(before[0] + messages, before[1] + chunks)


def card_of(topology: Topology, rank: int, *, outward: bool) -> Wire:
    name = card_name(topology.hosts[rank], outward=outward)
    return Wire(name, topology.card, topology.card_burst)


class Wiring:
    """Without switches, a pair has one route. It is found on first use."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._routes: dict[Pair, tuple[float, list[Wire]]] = {}
        self._hops: dict[Pair, list[Wire]] = {}

    def shares(self, source: int, target: int) -> list[tuple[Wire, float]]:
        """The wires that a message loads, each with the share of it that passes there."""
        return [(wire, 1.0) for wire in self._route((source, target))[1]]

    def latency(self, pairs: Iterable[Pair]) -> float:
        """The longest of these pairs'."""
        return max(self._route(pair)[0] for pair in pairs)

    def loads(self, traffic: Mapping[Pair, Load], *, busiest: bool = False) -> dict[Wire, Load]:
        """With `busiest`, wires may be left out that take no longer than others at any size."""
        wires: dict[Wire, Load] = {}
        for pair, (messages, chunks) in traffic.items():
            for wire in self._route(pair)[1]:
                add_load(wires, wire, messages, chunks)
        return wires

    def _route(self, pair: Pair) -> tuple[float, list[Wire]]:
        if pair not in self._routes:
            hops = list(itertools.pairwise(self._topology.route(*pair)))
            links = (self._topology.link(*hop) for hop in hops)
            latency = sum(link.latency for link in links if link)
            self._routes[pair] = latency, [wire for hop in hops for wire in self._hop(*hop)]
        return self._routes[pair]

    def _hop(self, near: int, far: int) -> list[Wire]:
        if (near, far) not in self._hops:
            topology = self._topology
            link = topology.link(near, far)
            assert link is not None
            wires = [Wire(link_name(near, far), link.bandwidth, link.burst)]
            if topology.hosts[near] != topology.hosts[far]:
                wires += (
                    card_of(topology, near, outward=True),
                    card_of(topology, far, outward=False),
                )
            for each in topology.shared:
                if near in each.sources and far in each.targets:
                    wires.append(Wire(each.name, each.bandwidth, each.burst))
            self._hops[near, far] = [wire for wire in wires if wire.bandwidth < math.inf]
        return self._hops[near, far]


class SwitchedWiring(Wiring):
    """The ways of the pairs of one phase, balanced for all that they carry in it."""

    def __init__(self, topology: Topology, traffic: Mapping[Pair, Load]) -> None:
        from plait.cost.balance import Balance  # SciPy is slow to import

        self._network = network = topology.network()
        self._wires = _wires_of(topology)
        self._rows = {pair: row for row, pair in enumerate(traffic)}
        sources, targets = np.array(list(traffic), np.int64).reshape(-1, 2).T
        chunks = np.array([load.chunks for load in traffic.values()], float)
        self._shares = Balance(topology.ways, Traffic(sources, targets, chunks)).shares()
        # A short message is not split, and takes the usual way.
        ones = Traffic(sources, targets, np.ones(len(chunks)))
        usual = topology.ways.spread(ones, np.arange(len(chunks)))
        self._latencies: list[float] = (usual @ network.latencies).tolist()
        self._limited = np.isfinite(network.bandwidths)

    def shares(self, source: int, target: int) -> list[tuple[Wire, float]]:
        row, shares = self._rows[source, target], self._shares
        span = slice(*shares.indptr[row : row + 2])
        edges = zip(shares.indices[span].tolist(), shares.data[span].tolist(), strict=True)
        return [(self._wires[e], share) for e, share in edges if share and self._limited[e]]

    def latency(self, pairs: Iterable[Pair]) -> float:
        return max(self._latencies[self._rows[pair]] for pair in pairs)

    def loads(self, traffic: Mapping[Pair, Load], *, busiest: bool = False) -> dict[Wire, Load]:
        rows = [self._rows[pair] for pair in traffic]
        amounts = np.array(list(traffic.values()), float).reshape(-1, 2)
        messages, chunks = (self._shares[rows].T @ amounts).T
        edges = np.flatnonzero((messages > 1e-9) & self._limited)
        if busiest and not self._network.bursts.any():
            bandwidths = self._network.bandwidths[edges]
            edges = edges[_front(chunks[edges] / bandwidths, messages[edges] / bandwidths)]
        return {self._wires[e]: Load(float(messages[e]), float(chunks[e])) for e in edges.tolist()}


def _front(first: Values, second: Values) -> list[int]:
    """The places that no other place equals or passes in both."""
    order = np.lexsort((-second, -first))
    highest = np.maximum.accumulate(second[order])
    return list(order[np.diff(highest, prepend=-1.0) > 0])


def _wires_of(topology: Topology) -> list[Wire]:
    network = topology.network()
    return list(map(Wire, network.labels, network.bandwidths.tolist(), network.bursts.tolist()))


def total_loads(
    programs: Iterable[Program], topology: Topology, collective: Collective
) -> dict[int, dict[Wire, Load]]:
    """What each link carries in each phase. It follows no rounds, so it suits many ranks."""
    from plait.cost.balance import Balance

    size, wires = topology.size, _wires_of(topology)
    sent: dict[int, list[tuple[int, Numbers, Values]]] = defaultdict(list)
    for program in programs:
        for number, phase in enumerate(program.phases):
            messages, chunks = np.zeros((2, size))
            for item in itertools.chain.from_iterable(phase):
                times, steps = item if isinstance(item, Repeat) else (1, (item,))
                for step in (step for step in steps if step.to and step.like):
                    volume = collective.volume(program.rank, step).chunks
                    for peer in step.to:
                        if peer.move:
                            targets = (peer.rank + peer.move * np.arange(times)) % size
                            np.add.at(messages, targets, 1)
                            np.add.at(chunks, targets, volume)
                        else:
                            messages[peer.rank] += times
                            chunks[peer.rank] += times * volume
            used = np.flatnonzero(chunks)
            sent[number].append((program.rank, used, np.array([messages[used], chunks[used]])))
    totals = {}
    for number, parts in sent.items():
        sources = np.concatenate([np.full(len(used), rank) for rank, used, _ in parts])
        targets = np.concatenate([used for _, used, _ in parts])
        messages, chunks = np.hstack([amounts for _, _, amounts in parts])
        traffic = Traffic(sources, targets, chunks)
        if topology.switches:
            carried = Balance(topology.ways, traffic).totals
        else:
            carried = topology.ways.spread(traffic, sources).sum(0)
        each = float(messages.sum() / (chunks.sum() or 1))  # only their headers depend on it
        totals[number] = {
            wire: Load(each * load, load)
            for wire, load in zip(wires, carried.tolist(), strict=True)
            if load > 1e-9 and wire.bandwidth < math.inf
        }
    return totals
