"""Any topology as a directed graph of ranks and of nodes that only forward.

A limit that several pairs share, such as a host's card, becomes an edge that all their messages
pass. Every message has a path that loads each limit at most as the message does, so no schedule
can beat a cut of the graph.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from plait.topology.parts import Link, Node, Shared

Numbers = np.ndarray[Any, np.dtype[np.int64]]
Values = np.ndarray[Any, np.dtype[np.float64]]

_MAX_PAIRS = 1 << 14  # beyond this, the usual links of a rank count together
_FREE = Link(0.0)


class Network(NamedTuple):
    """Nodes below `ranks` are the ranks, and the topology's switches follow them."""

    ranks: int
    names: tuple[str, ...]
    tails: Numbers
    heads: Numbers
    bandwidths: Values
    """Infinite where nothing limits an edge."""
    latencies: Values
    bursts: Values
    labels: tuple[str, ...]
    is_exact: bool
    """Whether the graph allows no more than the topology does."""

    @property
    def nodes(self) -> int:
        return len(self.names)


class Traffic(NamedTuple):
    """How much each of some pairs of ranks sends."""

    sources: Numbers
    targets: Numbers
    amounts: Values


class Described(Protocol):
    """What a graph is made from: a `Topology`."""

    size: int
    hosts: tuple[int, ...]
    switches: tuple[str, ...]
    local: Link
    remote: Link | None
    links: dict[tuple[Node, Node], Link]
    card: float
    card_burst: float
    shared: tuple[Shared, ...]

    @property
    def host_count(self) -> int: ...

    @property
    def members(self) -> list[list[int]]: ...

    def core_rate(self, is_local: bool) -> float: ...


class _Limit(NamedTuple):
    name: str
    bandwidth: float
    burst: float = 0.0
    number: int = 0
    """Tells apart limits of one name."""


def link_name(source: object, target: object) -> str:
    return f"link {source}→{target}"


def card_name(host: int, *, outward: bool) -> str:
    return f"the {'uplink' if outward else 'downlink'} of host {host}"


def network_of(topology: Described, *, cores: bool) -> Network:
    graph = _Graph(topology, cores)
    for (source, target), link in topology.links.items():
        if isinstance(source, int) and isinstance(target, int):
            graph.join_pair(source, target, link)
        else:
            graph.add_edge(source, target, link, link_name(source, target))
    for members in topology.members:
        graph.join_all(members, topology.local, is_local=True)
    if topology.remote and topology.host_count > 1:
        graph.join_all(range(topology.size), topology.remote, is_local=False)
    return graph.network()


class _Graph:
    """Nodes are known by keys: a rank, a switch's name, or a tuple that begins with a name."""

    def __init__(self, topology: Described, cores: bool) -> None:
        self._topology = topology
        self._cores = cores
        self._edges: dict[tuple[Hashable, Hashable], tuple[Link, str]] = {}
        self._is_exact = True
        self._listed: set[bool] = set()
        """Whether the pairs that were joined one by one share a host."""
        self._shared = [each for each in topology.shared if each.bandwidth < math.inf]
        self._sends_in: dict[int, frozenset[int]] = defaultdict(frozenset)
        self._receives_in: dict[int, frozenset[int]] = defaultdict(frozenset)
        for number, each in enumerate(self._shared):
            for rank in each.sources:
                self._sends_in[rank] |= {number}
            for rank in each.targets:
                self._receives_in[rank] |= {number}

    def add_edge(self, tail: Hashable, head: Hashable, link: Link, label: str) -> None:
        self._edges[tail, head] = link, label

    def join_pair(self, source: int, target: int, link: Link) -> None:
        is_local = self._topology.hosts[source] == self._topology.hosts[target]
        self._listed.add(is_local)
        before, after = self._between(source, target)
        before = self._own(source, link, is_local, outward=True) + before
        after += self._own(target, link, is_local, outward=False)[::-1]
        tail, head = self._leave(source, before), self._enter(after, target)
        if (tail, head) in self._edges:
            other, label = self._edges[tail, head]
            merged = Link(
                min(link.latency, other.latency),
                link.bandwidth + other.bandwidth,
                link.burst + other.burst,
            )
            self.add_edge(tail, head, merged, label.removesuffix(" and others") + " and others")
            self._is_exact = False
        else:
            self.add_edge(tail, head, link, link_name(source, target))
        if not is_local and self._topology.card < math.inf:
            self._is_exact &= self._topology.host_count == self._topology.size

    def join_all(self, ranks: Sequence[int], link: Link, *, is_local: bool) -> None:
        """The pairs of one host, or of different hosts, that have the usual link."""
        topology = self._topology
        if len(ranks) == 1:
            return
        binds = link.bandwidth < (math.inf if is_local else topology.card)
        is_special = binds or self._shared or is_local in self._listed
        pairs = topology.size * (len(ranks) - 1)
        if not is_special or pairs > _MAX_PAIRS:
            self._is_exact &= not is_special
            self._join_by_hubs(ranks, link, is_local)
            return
        for pair in itertools.permutations(ranks, 2):
            is_inside = topology.hosts[pair[0]] == topology.hosts[pair[1]]
            if is_inside == is_local and pair not in topology.links:
                self.join_pair(*pair, link)

    def _join_by_hubs(self, ranks: Sequence[int], link: Link, is_local: bool) -> None:
        """Ranks under the same shared limits meet at one node."""
        topology = self._topology
        place = f"host {topology.hosts[ranks[0]]}" if is_local else "the network"
        half = link.latency / 2
        hubs: dict[bool, dict[Hashable, int]] = {True: {}, False: {}}
        for rank, outward in itertools.product(ranks, (True, False)):
            mates = len(topology.members[topology.hosts[rank]])
            peers = mates - 1 if is_local else topology.size - mates
            limits = self._own(rank, link, is_local, outward=outward)
            if link.bandwidth < (math.inf if is_local else topology.card):
                name = f"the links {'from' if outward else 'to'} rank {rank} in {place}"
                limits.insert(0, _Limit(name, peers * link.bandwidth, peers * link.burst))
            under = (self._sends_in if outward else self._receives_in)[rank]
            hub = (place, outward, under) if self._shared else (place,)
            hubs[outward][hub] = rank
            if outward:
                self.add_edge(self._leave(rank, limits), hub, Link(half), place)
            else:
                self.add_edge(hub, self._enter(limits[::-1], rank), Link(half), place)
        for (tail, source), (head, target) in itertools.product(
            *(h.items() for h in hubs.values())
        ):
            if tail != head:
                before, after = self._between(source, target)
                self.add_edge(self._leave(tail, before), self._enter(after, head), _FREE, place)

    def _own(self, rank: int, link: Link, is_local: bool, *, outward: bool) -> list[_Limit]:
        """The limits that come with a rank's place, from the rank outwards."""
        topology = self._topology
        if not is_local and topology.card < math.inf:
            name = card_name(topology.hosts[rank], outward=outward)
            return [_Limit(name, topology.card, topology.card_burst)]
        if self._cores and link.bandwidth == math.inf:
            doing = f"{'sending' if outward else 'receiving'}{' afar' * (not is_local)}"
            return [_Limit(f"the core of rank {rank}, {doing}", topology.core_rate(is_local))]
        return []

    def _between(self, source: int, target: int) -> tuple[list[_Limit], list[_Limit]]:
        """A pair's shared limits: those nearer the source, and those nearer the target."""
        before, after = [], []
        for number in sorted(self._sends_in[source] & self._receives_in[target]):
            each = self._shared[number]
            limit = _Limit(each.name, each.bandwidth, each.burst, number + 1)
            if len(each.sources) <= len(each.targets):
                before.append((len(each.sources), len(each.targets), limit))
            else:
                after.append((-len(each.targets), -len(each.sources), limit))
        if any(not _is_a_port(self._shared[each[2].number - 1]) for each in before + after):
            self._is_exact = False
        self._is_exact &= len(before) < 2 > len(after)
        self._is_exact &= self._topology.card == math.inf or not (before or after)
        return [each[2] for each in sorted(before)], [each[2] for each in sorted(after)]

    def _leave(self, node: Hashable, limits: Iterable[_Limit]) -> Hashable:
        for entry, exit_ in self._edges_of(limits):
            self.add_edge(node, entry, _FREE, "")
            node = exit_
        return node

    def _enter(self, limits: Sequence[_Limit], node: Hashable) -> Hashable:
        for entry, exit_ in self._edges_of(reversed(limits)):
            self.add_edge(exit_, node, _FREE, "")
            node = entry
        return node

    def _edges_of(self, limits: Iterable[_Limit]) -> Iterator[tuple[Hashable, Hashable]]:
        for name, bandwidth, burst, number in limits:
            ends = (f"before {name}", number), (f"after {name}", number)
            self.add_edge(*ends, Link(0.0, bandwidth, burst), name)
            yield ends

    def network(self) -> Network:
        topology = self._topology
        numbers = {key: n for n, key in enumerate((*range(topology.size), *topology.switches))}
        edges = self._contracted(set(numbers))
        ends = [[numbers.setdefault(key, len(numbers)) for key in pair] for pair in edges]
        tails, heads = np.array(ends, np.int64).reshape(-1, 2).T
        links = np.array([link for link, _ in edges.values()], float).reshape(-1, 3)
        return Network(
            topology.size,
            tuple(str(key[0] if isinstance(key, tuple) else key) for key in numbers),
            tails,
            heads,
            bandwidths=links[:, 1],
            latencies=links[:, 0],
            bursts=links[:, 2],
            labels=tuple(label for _, label in edges.values()),
            is_exact=self._is_exact,
        )

    def _contracted(self, kept: set[Hashable]) -> dict[tuple[Hashable, Hashable], tuple[Link, str]]:
        """Without the nodes that only join a limit to one unlimited edge."""
        edges = self._edges
        onward: dict[Hashable, list[Hashable]] = defaultdict(list)
        back: dict[Hashable, list[Hashable]] = defaultdict(list)
        for tail, head in edges:
            onward[tail].append(head)
            back[head].append(tail)
        for node in [node for node in onward if node not in kept]:
            if len(onward[node]) == len(back[node]) == 1:
                [tail], [head] = back[node], onward[node]
                parts = edges[tail, node], edges[node, head]
                (link, label), (other, _) = sorted(parts, key=lambda part: part[0].bandwidth)
                if other.bandwidth == math.inf and tail != head and (tail, head) not in edges:
                    del edges[tail, node], edges[node, head]
                    edges[tail, head] = link._replace(latency=link.latency + other.latency), label
                    onward[tail][onward[tail].index(node)] = head
                    back[head][back[head].index(node)] = tail
        return edges


def _is_a_port(shared: Shared) -> bool:
    return min(len(shared.sources), len(shared.targets)) == 1
