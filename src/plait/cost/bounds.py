"""Times that no schedule can beat, from what must cross each cut and enter each rank.

The cut is the slowest of all for every collective but alltoall, for which likely ones are tried.
Trees can be packed to that of allgather, reduce_scatter, broadcast and reduce (Edmonds, and Zhao
et al., "ForestColl"), and flows to that of gather and scatter.

That needs each switch to take in as much bandwidth as it sends out, since a switch does not copy.
Where `shared` limits overlap, the bound may be loose too. Allreduce's is the narrowest cut, or,
between P groups of ranks, the 2 (P - 1) sends of each element over all their links.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Set
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait.cost.cuts import Graph
from plait.cost.partitions import partitions, sides
from plait.cost.rates import seconds_a_byte
from plait.schedule.collectives import collective_named
from plait.topology import Topology
from plait.topology.network import Network

_GRAPH_UP_TO = 16  # ranks of a regular topology; a formula gives the cuts of a larger one
_ALL_DISTANCES_UP_TO = 256


class Bound(NamedTuple):
    seconds: float
    cause: str


class Cut(NamedTuple):
    """Links that a share of the whole vector must cross."""

    share: float
    bandwidth: float
    cause: str
    edges: tuple[int, ...] = ()
    """The links, as numbered in the topology's `network`."""
    sending: frozenset[int] = frozenset()
    """The network's nodes on the sending side, if the links are those between two sides."""

    @property
    def seconds_a_byte(self) -> float:
        return self.share / self.bandwidth


def lower_bound(
    collective: str, topology: Topology, nbytes: int, root: int = 0, *, shared: bool = False
) -> Bound:
    """`nbytes` is the whole vector, and `shared` says that the arrays are shared ones."""
    collective_named(collective).check_group(topology.size, root)
    bounds = [Bound(0, "the call itself")]
    if topology.size > 1:
        bounds += _latency(topology), _intake(collective, topology, nbytes, root, shared)
        if topology.is_regular and topology.size > _GRAPH_UP_TO:
            cut = _slowest(_regular_cuts(collective, topology, root))
        else:
            cut = bottleneck(collective, topology, root)
        bounds += [Bound(nbytes * cut.seconds_a_byte, cut.cause)] if cut else []
    seconds, cause = max(bounds)
    return Bound(seconds + topology.processor.call, cause)


@lru_cache(maxsize=256)
def bottleneck(collective: str, topology: Topology, root: int = 0) -> Cut | None:
    """The cut that takes longest; None if no link limits the collective."""
    collective_named(collective).check_group(topology.size, root)
    topology.check_connected()
    network = topology.network()
    cut = _slowest(_cuts(collective, network, root)) if topology.size > 1 else None
    if cut and len(cut.edges) == 1:
        label = network.labels[cut.edges[0]]
        if any(each.name == label for each in topology.shared):
            return cut._replace(cause=f"{cut.cause}, through {label}")
    return cut


def _slowest(cuts: Iterator[Cut]) -> Cut | None:
    """Of those that differ only by rounding, the first."""
    slowest, longest = None, 0.0
    for cut in cuts:
        if cut.seconds_a_byte > longest * (1 + 1e-9):
            slowest, longest = cut, cut.seconds_a_byte
    return slowest


def _cuts(collective: str, network: Network, root: int) -> Iterator[Cut]:
    size, everyone = network.ranks, range(network.ranks - 1, -1, -1)
    all_blocks = dict.fromkeys(everyone, 1)
    # Who holds blocks, who needs them all, and whether that is so on the reversed links.
    spreads: dict[str, list[tuple[dict[int, int], Collection[int], bool]]] = {
        "allgather": [(all_blocks, everyone, False)],
        "reduce_scatter": [(all_blocks, everyone, True)],
        "gather": [(all_blocks, [root], False)],
        "scatter": [(all_blocks, [root], True)],
        "broadcast": [({root: 1}, everyone, False)],
        "reduce": [({root: 1}, everyone, True)],
        "allreduce": [({0: 1}, everyone, False), ({0: 1}, everyone, True)],
        "scan": [({0: 1}, everyone, False), ({size - 1: 1}, everyone, True)],
    }
    for blocks, sinks, reverse in spreads.get(collective, ()):
        graph = Graph(network, reverse=reverse)
        if side := graph.slowest(blocks, sinks):
            share = sum(holder not in side for holder in blocks) / len(blocks)
            yield _cut(network, graph, side, share, reverse)
    if collective == "allreduce":
        yield from _gossip_cuts(network)
    elif collective == "alltoall":
        yield from _alltoall_cuts(network)


def _cut(network: Network, graph: Graph, side: set[int], share: float, reverse: bool) -> Cut:
    """`side` is the receiving one in `graph`."""
    edges, other = graph.edges_into(side), set(range(network.nodes)) - side
    sending, receiving = (side, other) if reverse else (other, side)
    senders, receivers = ([n for n in each if n < network.ranks] for each in (sending, receiving))
    is_inward = len(receivers) <= len(senders)
    cause = _name_links(receivers if is_inward else senders, is_inward)
    return Cut(share, graph.bandwidth_of(edges), cause, tuple(edges), frozenset(sending))


def _name_links(ranks: Collection[int], is_inward: bool) -> str:
    few = sorted(ranks)[:8]
    listed = f"{', '.join(map(str, few))}{', ...' * (len(ranks) > len(few))}"
    return f"the links {'into' if is_inward else 'out of'} rank{'s' * (len(ranks) > 1)} {listed}"


def _gossip_cuts(network: Network) -> Iterator[Cut]:
    """Between P parts an element is sent 2 (P - 1) times, as in the problem of gossip."""
    for graph in Graph(network), Graph(network, reverse=True):
        for parts in partitions(network):
            edges: list[int] = []
            for part in parts:
                if (side := graph.narrowest(part, network.ranks)) is None:
                    break
                edges += graph.edges_into(side)
            else:
                between = (
                    "ranks" if len(parts) == network.ranks else f"{len(parts)} groups of ranks"
                )
                cause = f"all links between {between} together"
                bandwidth = graph.bandwidth_of(edges)
                yield Cut(2 * (len(parts) - 1), bandwidth, cause, tuple(sorted(set(edges))))


def _alltoall_cuts(network: Network) -> Iterator[Cut]:
    size, forward, backward = network.ranks, Graph(network), Graph(network, reverse=True)
    for ranks in dict.fromkeys(sides(network, forward)):
        for graph in (forward, backward) if 0 < len(ranks) < size else ():
            if side := graph.narrowest(ranks, size):
                share = len(ranks) * (size - len(ranks)) / size
                yield _cut(network, graph, side, share, graph is backward)
    limited = np.flatnonzero(network.bandwidths < math.inf).tolist()
    if limited and size <= _ALL_DISTANCES_UP_TO:
        lengths = [float(bandwidth < math.inf) for bandwidth in forward.bandwidths]
        hops = sum(sum(forward.distances_to(rank, lengths)[:size]) for rank in range(size))
        yield Cut(hops / size, forward.bandwidth_of(limited), "all links together", tuple(limited))


def _regular_cuts(collective: str, topology: Topology, root: int) -> Iterator[Cut]:
    """Round a rank, round a host, and between the halves of the hosts."""
    size, members = topology.size, topology.members
    remote = topology.remote.bandwidth if topology.remote else 0
    hosts = range(len(members))

    def between(ranks: int, cards: int) -> float:
        return min(ranks * (size - ranks) * remote, cards * topology.card) if ranks < size else 0

    by_size = {len(each): each for each in members}
    for mates in (*by_size.values(), members[topology.hosts[root]], members[0], members[-1]):
        inside = (len(mates) - 1) * topology.local.bandwidth if len(mates) > 1 else 0
        outside = min((size - len(mates)) * remote, topology.card) if len(mates) < size else 0
        for rank in {mates[0], mates[-1], root} & {*mates}:
            yield from _both_ways(collective, size, {rank}, root, inside + outside)
        if len(members) > 1:
            yield from _both_ways(collective, size, {*mates}, root, between(len(mates), 1))
    if len(members) > 1:
        half = {rank for host in hosts[: len(hosts) // 2] for rank in members[host]}
        yield from _both_ways(collective, size, half, root, between(len(half), len(hosts) // 2))
    if len(members) > 1 and collective == "allreduce":
        bandwidth = math.fsum(between(len(each), 1) for each in members)
        yield Cut(2 * (len(members) - 1), bandwidth, "all links between hosts together")


def _both_ways(
    collective: str, size: int, ranks: Set[int], root: int, bandwidth: float
) -> Iterator[Cut]:
    for inside in ranks, set(range(size)) - ranks:
        share = _must_enter(collective, size, inside, root)
        yield Cut(share, bandwidth, _name_links(ranks, inside is ranks))


def _must_enter(collective: str, size: int, ranks: Set[int], root: int) -> float:
    """The share of the vector that must enter these ranks from the others."""
    inside, outside, has_root = len(ranks) / size, 1 - len(ranks) / size, root in ranks
    return {
        "allreduce": 1.0,
        "reduce": has_root,
        "scan": max(ranks) >= len(ranks),
        "broadcast": not has_root,
        "allgather": outside,
        "gather": outside * has_root,
        "reduce_scatter": inside,
        "scatter": inside * (not has_root),
        "alltoall": len(ranks) * outside,
        "barrier": 0.0,
    }[collective]


@lru_cache(maxsize=64)
def _latency(topology: Topology) -> Bound:
    """A call returns only when its rank has heard from all others."""
    if topology.is_regular:
        link = (topology.remote if topology.host_count > 1 else None) or topology.local
        seconds = link.latency
    else:
        topology.check_connected()
        network = topology.network()
        seconds = max(Graph(network).distances_to(0, network.latencies.tolist())[: network.ranks])
    return Bound(seconds, "the latency to the farthest rank")


def _intake(collective: str, topology: Topology, nbytes: int, root: int, shared: bool) -> Bound:
    processor, size = topology.processor, topology.size
    rates = [processor.tcp_rate]
    if topology.shared_memory and topology.host_count < size:
        rates += processor.shm_rate, processor.peer_read_rate
    blocks = size if collective_named(collective).per_rank else 1
    held = np.array([nbytes / blocks * collective_named(collective).blocks_held(size)])
    cost = min(float(seconds_a_byte(rate, held)[0]) for rate in rates)
    if shared and topology.shared_memory and topology.host_count < size:
        # The sender may do half of the copying.
        cost = min(cost, float(seconds_a_byte(processor.shared_read_rate, held)[0]) / 2)
    share = max(_must_enter(collective, size, {rank}, root) for rank in (root, (root + 1) % size))
    return Bound(share * nbytes * cost, "the rate at which a core takes data in")
