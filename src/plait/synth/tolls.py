"""The load on a network's links, and the toll that one more chunk pays on each.

A toll grows exponentially with the load, as in the multiplicative-weights method for packing trees
and flows. It is what the chunk adds to a sum over all links that stands in for the busiest one.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from plait.synth.fabric import Fabric
from plait.topology.network import Numbers, Values

Way = tuple[int, ...]
"""The links that a message passes."""

_MOST_EXPONENT = 100.0
_MEMORY = 0.5  # the share of a link's overload that stays in its toll
_SWITCH_HOP = 1e-3  # of a hop between ranks


class Tolls:
    def __init__(self, fabric: Fabric) -> None:
        self.bandwidths: list[float] = fabric.bandwidths.tolist()
        self.latencies: list[float] = fabric.latencies.tolist()
        self.forward = Paths(self, fabric.ranks, fabric.tails, fabric.heads, fabric.links)
        self.backward = Paths(self, fabric.ranks, fabric.heads, fabric.tails, fabric.links)
        self.tolls = [0.0] * len(fabric.weights)
        self.hop = 0.0
        """The toll for being one more hop from the root."""
        self._weights = fabric.weights
        self._seconds = 1 / (fabric.weights * fabric.bandwidths)
        self._chunks = [0] * len(fabric.weights)
        self._history = np.zeros(len(fabric.weights))
        self._terms: list[tuple[float, float, float]] = []

    @property
    def busiest(self) -> float:
        """The seconds for each byte of a chunk."""
        return float((self._seconds * self._chunks).max())

    def reckon(self, goal: float, steepness: float, hop: float) -> None:
        """Set the tolls for a `busiest` of about `goal`. A hop is worth the share `hop` of it.

        Links that stay overloaded get dearer each time. That pushes a chunk on where it has to
        displace another, which no single move would gain by.
        """
        shares = self._seconds * self._chunks / goal
        pressure = _MEMORY * np.clip(steepness * (shares - 1), -2, 2)
        self._history = np.maximum(self._history + pressure, 0)
        exponents = steepness * (shares - 1) + self._history
        top = exponents.max() if any(self._chunks) else 0.0
        total = max(float(self._weights @ np.exp(exponents - top)), 1)
        self.hop = hop * steepness * total
        slopes = steepness * self._seconds / goal
        scales = self._weights * -np.expm1(-slopes)
        offsets = slopes - steepness + self._history - top
        self._terms = list(zip(scales.tolist(), slopes.tolist(), offsets.tolist(), strict=True))
        self.tolls = [self._toll(link, chunks) for link, chunks in enumerate(self._chunks)]

    def add(self, way: Way) -> float:
        """Returns the tolls paid."""
        paid = 0.0
        for link in way:
            paid += self.tolls[link]
            self._chunks[link] += 1
            self.tolls[link] = self._toll(link, self._chunks[link])
        return paid

    def remove(self, way: Way) -> float:
        """Returns the tolls saved."""
        saved = 0.0
        for link in way:
            self._chunks[link] -= 1
            self.tolls[link] = toll = self._toll(link, self._chunks[link])
            saved += toll
        return saved

    def saving(self, way: Way) -> float:
        """What `remove` would return, nearly."""
        return sum([self._toll(link, self._chunks[link] - 1) for link in way])

    def _toll(self, link: int, chunks: int) -> float:
        scale, slope, offset = self._terms[link]
        if (exponent := slope * chunks + offset) > _MOST_EXPONENT:
            exponent = _MOST_EXPONENT + math.log1p(exponent - _MOST_EXPONENT)
        return scale * math.exp(exponent) + self.hop * _SWITCH_HOP


class Paths:
    """The cheapest ways along the links, or against them for a reduction."""

    def __init__(
        self, tolls: Tolls, ranks: int, tails: Numbers, heads: Numbers, links: Numbers
    ) -> None:
        self._tolls, self._ranks = tolls, ranks
        self._nodes = int(max(tails.max(), heads.max())) + 1
        self._into: list[list[tuple[int, int]]] = [[] for _ in range(self._nodes)]
        edges = np.stack([tails, heads, links])[:, np.lexsort(((heads - tails) % ranks, heads))]
        for tail, head, link in edges.T.tolist():
            self._into[head].append((tail, link))
        self._first_hops = edges[:, edges[0] < ranks]
        self._relays = []
        for chosen in edges[1] >= ranks, edges[1] < ranks:
            tails, heads, links = edges[:, chosen & (edges[0] >= ranks)]
            self._relays.append((tails, links, *np.unique(heads, return_index=True)))
        self._hops: dict[frozenset[int], Values] = {}

    def between_ranks(self) -> Values:
        """The toll to each rank from each, through switches only."""
        tolls = np.array(self._tolls.tolls)
        costs = np.full((self._nodes, self._ranks), np.inf)
        tails, heads, links = self._first_hops
        costs[heads, tails] = tolls[links]
        for (tails, links, heads, starts), repeats in zip(self._relays, (True, False), strict=True):
            while len(tails):
                offers = np.minimum.reduceat(costs[tails] + tolls[links, None], starts)
                has_gained = repeats and (offers < costs[heads]).any()
                costs[heads] = np.minimum(costs[heads], offers)
                if not has_gained:
                    break
        costs = costs[: self._ranks]
        np.fill_diagonal(costs, np.inf)
        return costs

    @cached_property
    def _is_joined(self) -> np.ndarray[Any, np.dtype[np.bool_]]:
        return np.isfinite(self.between_ranks()).T.copy()

    def hops_from(self, ranks: frozenset[int]) -> Values:
        """To each rank. A way through switches is one hop."""
        if ranks not in self._hops:
            hops = self._hops[ranks] = np.full(self._ranks, np.inf)
            front, distance = np.array(sorted(ranks)), 0
            while len(front):
                hops[front], distance = distance, distance + 1
                front = np.flatnonzero(self._is_joined[front].any(0) & (hops == np.inf))
        return self._hops[ranks]

    def cheapest(
        self,
        target: int,
        depths: dict[int, int],
        is_allowed: Callable[[int], bool] | None = None,
    ) -> Iterable[tuple[int, int, Way]]:
        """The cheapest hops to `target` from a rank of a tree, given by its `depths`.

        With `is_allowed` it is one hop, from a rank that passes that test. Otherwise ranks outside
        the tree may relay.
        """
        tolls, hop, ranks, into = self._tolls.tolls, self._tolls.hop, self._ranks, self._into
        least, best = math.inf, (0, 0, 0)
        costs, onward, waiting = {target: 0.0}, dict[int, tuple[int, int]](), [(0.0, target)]
        while waiting:
            cost, far = heapq.heappop(waiting)
            if cost >= least:
                break
            for near, link in into[far] if cost == costs[far] else ():
                if (offer := cost + tolls[link]) >= least:
                    continue
                if near < ranks:
                    if near in depths:
                        offer += hop * depths[near]
                        if offer < least and (is_allowed is None or is_allowed(near)):
                            least, best = offer, (near, far, link)
                        continue
                    if is_allowed:
                        continue
                    offer += hop
                if offer < costs.get(near, math.inf):
                    costs[near], onward[near] = offer, (far, link)
                    heapq.heappush(waiting, (offer, near))
        hops, (source, node, link), way = [], best, []
        while least < math.inf:
            way.append(link)
            if node < ranks:
                hops.append((source, node, tuple(way)))
                source, way = node, []
            if node == target:
                break
            node, link = onward[node]
        return hops
