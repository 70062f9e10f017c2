"""A topology in whole chunks a round, as synthesis and msccl-tools see it."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from plait.errors import UsageError
from plait.topology.network import Traffic
from plait.topology.parts import ETHERNET, GIGABIT, Shared
from plait.topology.topology import Topology

Pair = tuple[int, int]

MAX_RANKS = 512
FAR = 1 << 30
"""The hops between ranks that no links join."""

_WIDEST = 64
_MAX_PAIRS_TRIED = 1 << 20  # with all units together
_ROUNDING = 0.15  # a measured link may fall this share of a unit short of its width
_KEPT = 0.85  # of each rank's and each switch's bandwidth, after rounding down


class Switch(NamedTuple):
    """A limit on all sends from any of `sources` to any of `targets`. It joins nothing."""

    name: str
    sources: frozenset[int]
    targets: frozenset[int]
    width: int


class Limit(NamedTuple):
    """A link or a switch."""

    name: str
    width: int


class Widths:
    """The chunks that each directed link and each switch carries in a round."""

    def __init__(
        self,
        size: int,
        links: Mapping[Pair, int],
        switches: Iterable[Switch] = (),
        *,
        name: str = "custom",
        unit: float = GIGABIT,
    ) -> None:
        self.size = size
        self.links = {pair: width for pair, width in sorted(links.items()) if width}
        self.switches = tuple(switches)
        self.name = name
        self.unit = unit
        """The bytes a second of a width of 1."""
        for (source, target), width in self.links.items():
            if not (0 <= source < size and 0 <= target < size and source != target and width > 0):
                raise UsageError(f"{size} ranks have no link {source}→{target} of width {width}")
        for each in self.switches:
            if each.width < 1 or not all(0 <= r < size for r in each.sources | each.targets):
                raise UsageError(f"switch {each.name!r} needs a width, and ranks below {size}")

    @classmethod
    def of(cls, topology: Topology) -> Widths:
        """In the topology's `unit`, or else in the largest one that wastes little bandwidth."""
        if topology.size > MAX_RANKS:
            raise UsageError(f"{topology!r} is too large for link widths: the limit is {MAX_RANKS}")
        links, shared = bandwidths(topology), list(_shared(topology))
        speeds = {*links.values(), *(each.bandwidth for each in shared)} or {GIGABIT}
        if topology.unit:
            return _in_units(topology, links, shared, topology.unit)
        units = sorted({speed / parts for speed in speeds for parts in range(1, 7)}, reverse=True)
        pairs = len(links) + sum(len(each.sources) * len(each.targets) for each in shared)
        most = max(_MAX_PAIRS_TRIED // max(pairs, 1), 6)
        units = units[:most] + units[most :: max((len(units) - 1) // most, 1)]
        tried = (_in_units(topology, links, shared, unit) for unit in units)
        return next(
            (each for each in tried if _wastes_little(each, links, shared)),
            None,
        ) or _in_units(topology, links, shared, min(speeds))

    def topology(self) -> Topology:
        """A host for each rank."""
        links = {pair: ETHERNET._replace(bandwidth=w * self.unit) for pair, w in self.links.items()}
        shared = [
            Shared(each.name, each.sources, each.targets, each.width * self.unit)
            for each in self.switches
            if each.sources and each.targets
        ]
        return Topology(
            range(self.size),
            name=self.name,
            remote=None,
            links=links,
            shared=shared,
            unit=self.unit,
        )

    def transposed(self) -> Widths:
        links = {(target, source): width for (source, target), width in self.links.items()}
        switches = (s._replace(sources=s.targets, targets=s.sources) for s in self.switches)
        return Widths(self.size, links, switches, name=self.name, unit=self.unit)

    @cached_property
    def shape(self) -> tuple[frozenset[object], frozenset[object]]:
        """Equal where the limits are, whatever they are called."""
        return frozenset(self.links.items()), frozenset(each[1:] for each in self.switches)

    @cached_property
    def limits(self) -> list[Limit]:
        """The links in order, and then the switches."""
        links = [Limit(f"link {a}→{b}", width) for (a, b), width in self.links.items()]
        return links + [Limit(each.name, each.width) for each in self.switches]

    @cached_property
    def passed(self) -> dict[Pair, list[int]]:
        """The numbers of the `limits` that a send on each link counts against."""
        passed = {pair: [number] for number, pair in enumerate(self.links)}
        for number, each in enumerate(self.switches, len(self.links)):
            for pair in itertools.product(each.sources, each.targets):
                if pair in passed:
                    passed[pair].append(number)
        return passed

    def loads(self, pairs: Iterable[Pair]) -> Counter[int]:
        return Counter(number for pair in pairs for number in self.passed[pair])

    def rounds_for(self, pairs: Iterable[Pair]) -> int:
        """The rounds of a step that sends a chunk on each of these links."""
        return max([1, *(-(-n // self.limits[at].width) for at, n in self.loads(pairs).items())])

    @cached_property
    def onward(self) -> list[list[int]]:
        """The ranks that each rank has a link to."""
        onward: list[list[int]] = [[] for _ in range(self.size)]
        for source, target in self.links:
            onward[source].append(target)
        return onward

    @cached_property
    def hops(self) -> list[list[int]]:
        """From each rank to each."""
        return [self.hops_from([rank]) for rank in range(self.size)]

    def hops_from(self, ranks: Iterable[int]) -> list[int]:
        hops, front, distance = [FAR] * self.size, set(ranks), 0
        unreached = set(range(self.size))
        while front:
            for rank in front:
                hops[rank] = distance
            unreached -= front
            front = unreached and unreached.intersection(
                itertools.chain.from_iterable(self.onward[rank] for rank in front)
            )
            distance += 1
        return hops


def bandwidths(topology: Topology) -> dict[Pair, float]:
    """What each link carries when it has the cards to itself. A core stands in for no limit."""
    speeds = {}
    pairs = itertools.permutations(range(topology.size), 2)
    for source, target in pairs:
        if link := topology.link(source, target):
            is_local = topology.hosts[source] == topology.hosts[target]
            speed = min(link.bandwidth, math.inf if is_local else topology.card)
            speeds[source, target] = speed if speed < math.inf else topology.core_rate(is_local)
    return speeds


def _ports(topology: Topology) -> Iterator[Shared]:
    """The links at switches, if each pair of ranks that needs no relay keeps to its usual ways."""
    pairs = [p for p in itertools.permutations(range(topology.size), 2) if topology.link(*p)]
    sources, targets = np.array(pairs, np.int64).reshape(-1, 2).T
    traffic, network = Traffic(sources, targets, np.ones(len(pairs))), topology.network()
    shares = topology.ways.spread(traffic, np.arange(len(pairs))).tocsc()
    for edge, (first, end) in enumerate(itertools.pairwise(shares.indptr)):
        if end - first > 1 and network.bandwidths[edge] < math.inf:
            rows = shares.indices[first:end]
            ends = (frozenset(np.unique(each[rows]).tolist()) for each in (sources, targets))
            bandwidth = float(network.bandwidths[edge] / shares.data[first:end].max())
            yield Shared(network.labels[edge], next(ends), next(ends), bandwidth)


def _shared(topology: Topology) -> Iterator[Shared]:
    if topology.switches:  # parallel links give the same limit many times
        yield from {each[1:]: each for each in _ports(topology)}.values()
    yield from (each for each in topology.shared if each.bandwidth < math.inf)
    everyone = frozenset(range(topology.size))
    is_unlimited = topology.remote is not None and topology.remote.bandwidth == math.inf
    for host in range(topology.host_count):
        mates = frozenset(rank for rank in everyone if topology.hosts[rank] == host)
        card = topology.core_rate(False) if is_unlimited and topology.card == math.inf else None
        if (card := card or topology.card) < math.inf and mates != everyone:
            yield Shared(f"the uplink of host {host}", mates, everyone - mates, card)
            yield Shared(f"the downlink of host {host}", everyone - mates, mates, card)
        for rank in sorted(mates) if len(mates) > 2 else ():
            own, core = frozenset([rank]), topology.core_rate(True)
            yield Shared(f"the core of rank {rank}, sending", own, mates - own, core)
            yield Shared(f"the core of rank {rank}, receiving", mates - own, own, core)


def _in_units(
    topology: Topology, links: Mapping[Pair, float], shared: list[Shared], unit: float
) -> Widths:
    def width(bandwidth: float) -> int:
        return int(bandwidth / unit + _ROUNDING)

    widest = math.inf if topology.unit else _WIDEST * unit
    widths = {pair: width(min(bandwidth, widest)) for pair, bandwidth in links.items()}
    switches = []
    for name, sources, targets, bandwidth, _ in shared:
        offered = sum(widths.get(pair, 0) for pair in itertools.product(sources, targets))
        if width(bandwidth) < offered:
            switches.append(Switch(name, sources, targets, max(width(bandwidth), 1)))
    return Widths(topology.size, widths, switches, name=topology.name, unit=unit)


def _wastes_little(widths: Widths, links: Mapping[Pair, float], shared: list[Shared]) -> bool:
    unit = widths.unit
    for each in shared:
        width = int(each.bandwidth / unit + _ROUNDING)
        if width * unit < _KEPT * each.bandwidth:
            return False
    surplus: dict[tuple[int, bool], float] = defaultdict(float)
    for (source, target), bandwidth in links.items():
        kept = widths.links.get((source, target), 0) - _KEPT * min(bandwidth / unit, _WIDEST)
        surplus[source, True] += kept
        surplus[target, False] += kept
    return min(surplus.values(), default=0) >= 0 and all(
        FAR not in each.hops_from([0]) for each in (widths, widths.transposed())
    )
