"""One chunk's tree, and the moves that make it cheaper at the present tolls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from plait.schedule.collectives import Piece
from plait.synth.arborescence import cheapest_arborescence
from plait.synth.tolls import Tolls, Way

Parents = dict[int, int]
"""The rank that each rank gets a chunk from, or in a reduction gives it to. Parents are first."""

_LONGEST_TURN = 12


def depths_in(parents: Mapping[int, int], roots: frozenset[int]) -> dict[int, int]:
    """Of every rank, the nearest to the roots first."""
    children = defaultdict(list)
    for child, parent in parents.items():
        children[parent].append(child)
    order = sorted(roots)
    depths = dict.fromkeys(order, 0)
    for rank in order:  # The list grows.
        order += children[rank]
        depths |= dict.fromkeys(children[rank], depths[rank] + 1)
    return depths


class Tree:
    """From the ranks that hold a piece to those that lack it. Any others may relay."""

    def __init__(self, tolls: Tolls, piece: Piece, *, is_inverted: bool) -> None:
        self._tolls, self._piece = tolls, piece
        self._paths = tolls.backward if is_inverted else tolls.forward
        self._parents: dict[int, int] = {}
        self._ways: dict[int, Way] = {}
        self._depths = dict.fromkeys(piece.before, 0)

    @property
    def parents(self) -> Parents:
        return {rank: self._parents[rank] for rank, depth in self._depths.items() if depth}

    def longest_chain(self) -> tuple[int, float, float]:
        """The most hops, latency and seconds for a byte on the way to any rank."""
        latencies, bandwidths = self._tolls.latencies, self._tolls.bandwidths
        chains = dict.fromkeys(self._piece.before, (0.0, 0.0))
        for rank, parent in self.parents.items():
            way, (latency, seconds) = self._ways[rank], chains[parent]
            latency += sum([latencies[link] for link in way])
            chains[rank] = latency, seconds + 1 / min([bandwidths[link] for link in way])
        latency, seconds = map(max, zip(*chains.values(), strict=True))
        return max(self._depths.values()), latency, seconds

    def improve(self) -> None:
        """Grow it anew, the nearest ranks first. For one rank, that is the cheapest way."""
        tolls, (before, after) = self._tolls, self._piece
        old = self._parents, self._ways, self._depths
        gain = sum(map(self._detach, self._ways))
        self._parents, self._ways, self._depths = {}, {}, dict.fromkeys(before, 0)
        for rank in sorted(after, key=self._paths.hops_from(before).__getitem__):
            for hop in self._paths.cheapest(rank, self._depths) if rank not in self._depths else ():
                gain -= self._attach(*hop)
        if gain < 0 and old[0]:  # the search did not see the tree's own load
            for way in self._ways.values():
                tolls.remove(way)
            self._parents, self._ways, self._depths = old
            for way in self._ways.values():
                tolls.add(way)

    def _attach(self, parent: int, rank: int, way: Way) -> float:
        self._parents[rank], self._ways[rank] = parent, way
        self._depths[rank] = self._depths[parent] + 1
        return self._tolls.add(way) + self._tolls.hop * self._depths[parent]

    def _detach(self, rank: int) -> float:
        parent = self._parents[rank]
        return self._tolls.remove(self._ways[rank]) + self._tolls.hop * self._depths[parent]


class SpanningTree(Tree):
    """From one rank to all.

    The cheapest arborescence says which ranks should change their parents. It takes the tolls as
    fixed, and so would send all its hops through the one cheapest port of a switch. So the ranks
    move one by one, and each pays the tolls of its moment.
    """

    def improve(self) -> None:
        roots, hop = self._piece.before, self._tolls.hop
        [root], costs = roots, self._paths.between_ranks()
        now = {rank: self._tolls.saving(way) for rank, way in self._ways.items()}
        for rank, saving in now.items():
            costs[rank, self._parents[rank]] = min(saving, costs[rank, self._parents[rank]])
        ideal = cheapest_arborescence(costs + hop * self._paths.hops_from(roots), root)
        order = list(depths_in({r: p for r, p in enumerate(ideal) if r != root}, roots))[1:]
        if not self._parents:
            for rank in order:
                [first] = self._paths.cheapest(rank, self._depths, lambda _: True)
                self._attach(*first)
            return
        for rank in order:
            if costs[rank, ideal[rank]] < now[rank] and self._is_below(ideal[rank], rank):
                self._turn(rank, ideal)
        self._depths = depths_in(self._parents, roots)
        depths = np.array([self._depths[rank] for rank in range(len(costs))])
        least = (costs + hop * depths).min(1)
        for rank in order:
            present = self._tolls.saving(self._ways[rank]) + hop * depths[self._parents[rank]]
            if least[rank] < present * (1 - 1e-9):
                self._move(rank, rank)
        self._depths = depths_in(self._parents, roots)

    def _is_below(self, rank: int, top: int) -> bool:
        parents = self._parents
        while rank != top and rank in parents:
            rank = parents[rank]
        return rank == top

    def _move(self, rank: int, top: int) -> float:
        """To the cheapest parent that is not below `top`. Returns what that adds to the cost."""
        saved = self._detach(rank)
        [hop] = self._paths.cheapest(rank, self._depths, lambda r: not self._is_below(r, top))
        return self._attach(*hop) - saved

    def _turn(self, top: int, ideal: list[int]) -> None:
        """Enter the subtree of `top` at another rank, and reach `top` from there, if that gains."""
        chain = [top]
        while self._is_below(ideal[chain[-1]], top):
            chain.append(ideal[chain[-1]])
            if len(chain) > _LONGEST_TURN:
                return
        before = [(self._parents[rank], rank, self._ways[rank]) for rank in chain]
        depths = {rank: self._depths[rank] for rank in chain}
        if sum(self._move(rank, top) for rank in reversed(chain) if self._is_below(rank, top)) >= 0:
            for hop in before:
                self._detach(hop[1])
                self._attach(*hop)
            self._depths |= depths
