"""The ways of messages through switches.

A message passes as few other ranks as it can, so none where switches alone lead to its target.
Among those ways it is split evenly over the shortest ones.

This is for prices only: plait sends each message straight to its target, and leaves the way to the
network.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from plait.errors import UsageError
from plait.topology.network import Network, Numbers, Traffic, Values

# Lengths are whole numbers, so that ways of equal length tie exactly.
_LONGEST = 1 << 24
_RELAY = 1 << 36
_CELLS_AT_ONCE = 1 << 19  # sources times edges

Matrix = Any
"""A sparse array with a column for each edge."""


class Reach(NamedTuple):
    """For each node, its usual way from one rank."""

    previous: list[int]
    """Negative where there is none."""
    latencies: list[float]
    bandwidths: list[float]
    is_relayed: list[bool]
    """For a rank: whether switches alone do not lead there."""


class Ways:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._by_head = np.argsort(network.heads, kind="stable")
        ends = zip(network.tails.tolist(), network.heads.tolist(), strict=True)
        self._edges = {pair: edge for edge, pair in enumerate(ends)}
        self._reaches: dict[int, Reach] = {}
        self.usual = self.lengths(np.ones(len(network.tails)))
        """The lengths of an idle network: the time that each edge takes for a byte."""

    def lengths(self, prices: Values) -> Values:
        """For edges whose time has these prices."""
        costs = prices / self.network.bandwidths
        scaled = np.round(costs * (_LONGEST / (costs.max(initial=0) or 1)))
        lengths: Values = np.maximum(scaled, 1) + _RELAY * (self.network.heads < self.network.ranks)
        return lengths

    def spread(self, traffic: Traffic, rows: Numbers, lengths: Values | None = None) -> Matrix:
        """What each edge carries, added up in one of `rows` for each pair."""
        parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        senders = np.unique(traffic.sources)
        at_once = max(_CELLS_AT_ONCE // max(len(self.usual), 1), 1)
        for first in range(0, len(senders), at_once):
            some = senders[first : first + at_once]
            chosen = (traffic.sources >= some[0]) & (traffic.sources <= some[-1])
            part = Traffic(*(column[chosen] for column in traffic))
            parts += self._walk(
                some, part, rows[chosen], self.usual if lengths is None else lengths
            )
        numbers, edges, amounts = map(np.concatenate, zip(*parts, strict=True))
        shape = rows.max(initial=-1) + 1, len(self.usual)
        return csr_array((amounts, (numbers, edges)), shape=shape)

    def _walk(
        self, senders: Numbers, traffic: Traffic, rows: Numbers, lengths: Values
    ) -> Iterator[tuple[Numbers, Numbers, Values]]:
        """Back from the targets, a hop at a time. A row's pairs must have one source."""
        network, order, nodes = self.network, self._by_head, self.network.nodes
        distances = dijkstra(self._graph(lengths), indices=senders)
        sender = np.searchsorted(senders, traffic.sources)
        for lost in np.flatnonzero(np.isinf(distances[sender, traffic.targets]))[:1]:
            source, target = traffic.sources[lost], traffic.targets[lost]
            raise UsageError(f"no links lead from rank {source} to rank {target}")
        tails, heads = network.tails[order], network.heads[order]
        owners, shortest = np.nonzero(distances[:, tails] + lengths[order] == distances[:, heads])
        counts = np.bincount(owners * nodes + heads[shortest], minlength=len(senders) * nodes)
        starts = np.cumsum(counts) - counts
        at, amounts = traffic.targets, traffic.amounts
        while (going := at != senders[sender]).any():
            places, firsts, merged = np.unique(
                rows[going] * nodes + at[going], return_index=True, return_inverse=True
            )
            amounts = np.bincount(merged, amounts[going]).astype(float)
            sender = sender[going][firsts]
            rows, at = np.divmod(places, nodes)
            forks = counts[sender * nodes + at]
            offsets = starts[sender * nodes + at] - np.cumsum(forks) + forks
            edges = order[shortest[np.repeat(offsets, forks) + np.arange(forks.sum())]]
            rows, sender = np.repeat(rows, forks), np.repeat(sender, forks)
            at, amounts = network.tails[edges], np.repeat(amounts / forks, forks)
            yield rows, edges, amounts

    def reach(self, source: int) -> Reach:
        if source not in self._reaches:
            self._reaches[source] = self._reach(source)
        return self._reaches[source]

    def _reach(self, source: int) -> Reach:
        network = self.network
        distances, previous = dijkstra(
            self._graph(self.usual), indices=source, return_predecessors=True
        )
        reach = Reach(
            previous.tolist(),
            [0.0] * network.nodes,
            [np.inf] * network.nodes,
            (distances >= 2 * _RELAY).tolist(),
        )
        latencies, bandwidths = network.latencies.tolist(), network.bandwidths.tolist()
        for node in np.argsort(distances).tolist():
            if (before := reach.previous[node]) >= 0:
                edge = self._edges[before, node]
                reach.latencies[node] = reach.latencies[before] + latencies[edge]
                reach.bandwidths[node] = min(reach.bandwidths[before], bandwidths[edge])
        return reach

    def _graph(self, lengths: Values) -> Matrix:
        network = self.network
        ends = network.tails.astype(np.int32), network.heads.astype(np.int32)
        return csr_array((lengths, ends), shape=(network.nodes, network.nodes))
