"""A topology as the trees are packed on it: a graph, each edge of which loads one link."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from plait.cost.wiring import Wire, Wiring
from plait.synth.shifts import Shifts, shifts_of
from plait.topology import Topology
from plait.topology.network import Numbers, Values

_PAIR_BY_PAIR_UP_TO = 64  # ranks


class Fabric(NamedTuple):
    """Nodes from `ranks` on only forward. Several edges may load one link."""

    ranks: int
    tails: Numbers
    heads: Numbers
    links: Numbers
    """For each edge. The next three are for each link."""
    bandwidths: Values
    latencies: Values
    weights: Values
    """The real links that it stands for, divided by the number of `shifts`."""
    shifts: Numbers
    """Each tree is used under all these renumberings of the ranks."""

    @classmethod
    def of(cls, topology: Topology, *, symmetric: bool = False) -> Fabric:
        """With `symmetric`, the ranks' demands are all alike, and shifts are looked for."""
        network = topology.network(cores=True)
        if not (network.is_exact or topology.switches or topology.size > _PAIR_BY_PAIR_UP_TO):
            return _pair_by_pair(topology)
        members, orbits = shifts_of(network) if symmetric else Shifts.none(network)
        weights = np.bincount(orbits) / len(members)
        bandwidths, latencies = np.empty((2, len(weights)))
        bandwidths[orbits], latencies[orbits] = network.bandwidths, network.latencies
        edges = network.tails, network.heads, orbits
        return cls(network.ranks, *edges, bandwidths, latencies, weights, members)

    @property
    def stand_ins(self) -> set[int]:
        """One rank of each orbit of the shifts."""
        return set(self.shifts.min(0).tolist())


def _pair_by_pair(topology: Topology) -> Fabric:
    """Limits that overlap form no graph, so each pair gets a path of its own through its limits."""
    wiring, size, nodes = Wiring(topology), topology.size, itertools.count(topology.size)
    numbers: dict[Wire, int] = {}
    edges, latencies = list[tuple[int, int, int]](), dict[int, float]()
    for source, target in itertools.permutations(range(size), 2):
        if link := topology.link(source, target):
            wires = [wire for wire, _ in wiring.shares(source, target)]
            if link.bandwidth == math.inf:
                rate = topology.core_rate(topology.hosts[source] == topology.hosts[target])
                wires.insert(0, Wire(f"the cores of ranks {source} and {target}", rate, 0))
            way = [numbers.setdefault(wire, len(numbers)) for wire in wires]
            between = [next(nodes) for _ in way[1:]]
            edges += zip([source, *between], [*between, target], way, strict=True)
            latencies[way[0]] = link.latency
    tails, heads, links = np.array(edges).T
    return Fabric(
        size,
        tails,
        heads,
        links,
        bandwidths=np.array([wire.bandwidth for wire in numbers]),
        latencies=np.array([latencies.get(number, 0.0) for number in numbers.values()]),
        weights=np.ones(len(numbers)),
        shifts=np.arange(size)[None],
    )
