"""The cuts of a network that limit a collective, found by maximum flows."""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from plait.topology.network import Network

_NOISE = 1e-11  # of a flow, after rounding errors


class Graph:
    """A network for searching backwards. Edge e is the arc 2e, and the arc 2e + 1 undoes it."""

    def __init__(self, network: Network, *, reverse: bool = False) -> None:
        self.tails: list[int] = (network.heads if reverse else network.tails).tolist()
        self.heads: list[int] = (network.tails if reverse else network.heads).tolist()
        self.bandwidths: list[float] = network.bandwidths.tolist()
        self._arcs: list[list[tuple[int, int]]] = [[] for _ in range(network.nodes)]
        """Those into each node, with where they come from."""
        for edge, (tail, head) in enumerate(zip(self.tails, self.heads, strict=True)):
            self._arcs[head].append((2 * edge, tail))
            self._arcs[tail].append((2 * edge + 1, head))
        self._empty = [room for bandwidth in self.bandwidths for room in (bandwidth, 0.0)]
        self._plenty = 2 * math.fsum(b for b in self.bandwidths if b < math.inf) + 1
        """More than any cut carries, unless it is unlimited."""

    def edges_into(self, nodes: Collection[int]) -> list[int]:
        arcs = (each for node in nodes for each in self._arcs[node])
        return sorted(arc // 2 for arc, near in arcs if arc % 2 == 0 and near not in nodes)

    def bandwidth_of(self, edges: Iterable[int]) -> float:
        return math.fsum(self.bandwidths[edge] for edge in edges)

    def distances_to(self, node: int, lengths: Sequence[float]) -> list[float]:
        distances = [math.inf] * len(self._arcs)
        waiting = [(0.0, node)]
        while waiting:
            distance, far = heapq.heappop(waiting)
            if distances[far] == math.inf:
                distances[far] = distance
                for arc, near in self._arcs[far]:
                    if arc % 2 == 0 and distances[near] == math.inf:
                        heapq.heappush(waiting, (distance + lengths[arc // 2], near))
        return distances

    def narrowest(self, sinks: Collection[int], ranks: int) -> set[int] | None:
        """The receiving side of a minimum cut from the other ranks; None if it is unlimited."""
        supply = [math.inf] * ranks + [0.0] * (len(self._arcs) - ranks)
        for sink in sinks:
            supply[sink] = 0.0
        return self._draw(sinks, self._plenty, supply, self._empty.copy(), self._plenty * 1e-15)

    def slowest(self, blocks: Mapping[int, int], sinks: Iterable[int]) -> set[int] | None:
        """The receiving side of the cut with the most blocks to carry for its bandwidth.

        Each sink needs all the `blocks` that the ranks hold. If each block comes at some rate, a
        flow to each sink either carries them all, or shows a cut that gives a lower rate to try.
        A sink that has passed is then a source: no cut that leaves it out can still be too slow.
        So the next flow goes on from this one, and mostly finds what it needs next door.
        """
        rate, slowest, passed = self._plenty, None, list[int]()
        supply, room, total = list[float](), list[float](), sum(blocks.values())
        for sink in sinks:
            while rate:
                if not supply:
                    supply = [rate * blocks.get(node, 0) for node in range(len(self._arcs))]
                    room = self._empty.copy()
                    for each in passed:
                        supply[each] = math.inf
                side = self._draw([sink], rate * total, supply, room, rate * _NOISE * 1e-4)
                if side is None:
                    break
                outside = total - sum(blocks.get(node, 0) for node in side)
                lower = self.bandwidth_of(self.edges_into(side)) / outside if outside else rate
                if lower >= rate * (1 - _NOISE):
                    break
                rate, slowest, supply = lower, side, []
            passed.append(sink)
            if supply:
                supply[sink] = math.inf
        return slowest

    def _draw(
        self,
        sinks: Collection[int],
        demand: float,
        supply: list[float],
        room: list[float],
        noise: float,
    ) -> set[int] | None:
        """Augment from the nearest supplies. If they fall short: the nodes that are in reach."""
        enough = demand * _NOISE
        while True:
            has_grown = False
            onward: dict[int, tuple[int, int] | None] = dict.fromkeys(sinks)
            queue = list(sinks)
            for node in queue:  # The list grows.
                if supply[node] > noise:
                    arcs, at = [], node
                    while step := onward[at]:
                        arcs.append(step[0])
                        at = step[1]
                    amount = min(demand, supply[node], *[room[arc] for arc in arcs])
                    for arc in arcs:
                        room[arc] -= amount
                        room[arc ^ 1] += amount
                    supply[node] -= amount
                    demand -= amount
                    has_grown = True
                    if demand <= enough:
                        return None
                    if supply[node] > noise:  # the way is full, also for those behind it
                        continue
                for arc, near in self._arcs[node]:
                    if room[arc] > noise and near not in onward:
                        onward[near] = arc, node
                        queue.append(near)
            if not has_grown:
                return set(onward)
