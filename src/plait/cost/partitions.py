"""Ways to divide a network's ranks that are likely to show its narrow places."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from plait.cost.cuts import Graph
from plait.topology.network import Network

_MOST_SPEEDS = 8
_ALL_SIDES_UP_TO = 8  # ranks, or groups of them
_MOST_HALVES = 24

Partition = tuple[tuple[int, ...], ...]


def partitions(network: Network) -> list[Partition]:
    """The single ranks, the groups that fast links join, and those under one switch.

    Each has two parts or more, and the finest is first.
    """
    speeds = np.unique(network.bandwidths)
    drops = np.argsort(speeds[:-1] / speeds[1:], kind="stable")[:_MOST_SPEEDS]
    masks = [network.bandwidths > speeds[at] for at in drops]
    masks.append(np.minimum(network.tails, network.heads) < network.ranks)
    found: list[Partition] = [tuple((rank,) for rank in range(network.ranks))]
    for mask in masks:
        leaders = list(range(network.nodes))

        def leader(node: int, leaders: list[int] = leaders) -> int:
            while leaders[node] != node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        for tail, head in np.column_stack([network.tails, network.heads])[mask].tolist():
            leaders[leader(tail)] = leader(head)
        parts: dict[int, list[int]] = {}
        for rank in range(network.ranks):
            parts.setdefault(leader(rank), []).append(rank)
        found.append(tuple(map(tuple, parts.values())))
    return sorted({each for each in found if len(each) > 1}, key=lambda each: (-len(each), each))


def sides(network: Network, graph: Graph) -> Iterator[frozenset[int]]:
    """Sets of ranks: parts, their unions, and those nearer to one end of a link than the other."""
    for partition in partitions(network):
        yield from map(frozenset, partition)
        yield frozenset(itertools.chain(*partition[: len(partition) // 2]))
        for count in range(2, len(partition)) if len(partition) <= _ALL_SIDES_UP_TO else ():
            for chosen in itertools.combinations(partition, count):
                yield frozenset(itertools.chain(*chosen))
    # The links of a longest way cross a mesh in each of its dimensions.
    hops = [1.0] * len(graph.tails)
    from_first = graph.distances_to(0, hops)
    distances = graph.distances_to(max(range(network.ranks), key=from_first.__getitem__), hops)
    way = [max(range(network.ranks), key=distances.__getitem__)]
    while 0 < distances[way[-1]] < np.inf:
        way.append(min(network.heads[network.tails == way[-1]].tolist(), key=distances.__getitem__))
    links = list(itertools.pairwise(way))
    for link in links[:: len(links) // _MOST_HALVES + 1]:
        near, far = (graph.distances_to(end, hops) for end in link)
        yield frozenset(rank for rank in range(network.ranks) if near[rank] < far[rank])
