"""What a collective asks of the trees that are packed for it, and the least that they can take."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from plait.cost.bounds import bottleneck
from plait.schedule.collectives import COLLECTIVES, Collective
from plait.synth.fabric import Fabric
from plait.synth.packing import Demand
from plait.synth.tolls import Tolls
from plait.topology import Topology


class Demands:
    def __init__(self, collective: Collective, topology: Topology, root: int) -> None:
        self._collective, self._topology, self._root = collective, topology, root
        self._size = topology.size
        self.is_symmetric = collective.name in COLLECTIVES and not collective.rooted

    @cached_property
    def least_steps(self) -> int:
        """For one chunk of each block."""
        collective, size = self._collective, self._size
        if collective.name not in COLLECTIVES:
            return sum(len(before | after) for before, after in collective.pieces(size, 0))
        is_path = collective.name in ("alltoall", "gather", "scatter")
        each = 2 if is_path else size + (size - 1) * (collective.name == "allreduce")
        return math.prod([each, *(size for _ in collective.per_rank)])

    @cached_property
    def _plain(self) -> Fabric:
        return Fabric.of(self._topology)

    @cached_property
    def _fabric(self) -> Fabric:
        return Fabric.of(self._topology, symmetric=True) if self.is_symmetric else self._plain

    @cached_property
    def farthest(self) -> tuple[int, int, int]:
        """The most hops that a chunk must make, and from which rank to which."""
        collective, size, paths = self._collective, self._size, Tolls(self._plain).forward
        if collective.name not in COLLECTIVES:
            return max(
                (int(paths.hops_from(holders)[rank]), min(holders), rank)
                for before, after in set(collective.pieces(size, 0))
                for holders in (
                    [frozenset([r]) for r in before] if collective.reduces else [before]
                )
                for rank in after
            )
        sources = self._fabric.stand_ins if self.is_symmetric else {self._root}
        if collective.name in ("reduce", "gather"):
            hops = Tolls(self._plain).backward.hops_from(frozenset(sources))
            return int(hops.max()), int(hops.argmax()), self._root
        rows = ((paths.hops_from(frozenset([source]))[:size], source) for source in sources)
        return max((int(hops.max()), source, int(hops.argmax())) for hops, source in rows)

    @cached_property
    def bound(self) -> float:
        """The seconds for each byte of a block."""
        if self._collective.name not in COLLECTIVES:
            return 0.0
        blocks = self._size if self._collective.per_rank else 1
        cut = bottleneck(self._collective.name, self._topology, self._root)
        return cut.seconds_a_byte * blocks if cut else 0.0

    def goal(self, trees: int) -> float:
        """The least `busiest`, if each link of the bottleneck carries whole chunks."""
        seconds = self.bound * trees
        cut = seconds and bottleneck(self._collective.name, self._topology, self._root)
        if not cut:
            return 0.0
        bandwidths = self._topology.network().bandwidths[list(cut.edges)]
        carried = np.floor(bandwidths * seconds * (1 + 1e-9))
        missing = math.ceil(bandwidths.sum() * seconds * (1 - 1e-9) - carried.sum())
        further = ((carried + 1 + more) / bandwidths for more in range(min(missing, 64)))
        times = heapq.nsmallest(missing, (each for row in further for each in row.tolist()))
        return float(max([seconds, *times]))

    def for_trees(self, trees: int) -> tuple[Fabric, list[Demand], int]:
        """For so many trees a block: where to pack, what, and how many trees each demand gets."""
        size = self._size
        if self._collective.name != "allreduce":
            return self._fabric, list(self._of_pieces(self._fabric)), trees
        if trees % size:
            fabric, roots, each = self._plain, self._central(trees), 1
        else:
            fabric, roots, each = self._fabric, sorted(self._fabric.stand_ins), trees // size
        ranks = frozenset(range(size))
        return fabric, [Demand(0, frozenset([r]), ranks - {r}, ranks - {r}) for r in roots], each

    def _central(self, count: int) -> list[int]:
        """Roots for an allreduce: first those that are nearest to all others."""
        paths, size = Tolls(self._plain).forward, self._size
        ranks = sorted(range(size), key=lambda rank: paths.hops_from(frozenset([rank])).max())
        return [ranks[number % size] for number in range(count)]

    def _of_pieces(self, fabric: Fabric) -> Iterator[Demand]:
        collective, size, stand_ins = self._collective, self._size, fabric.stand_ins
        if collective.name == "alltoall":  # in turns, so that no rank is everyone's first
            pairs = ((s, (s + offset) % size) for offset in range(size) for s in sorted(stand_ins))
            for source, target in pairs:
                own = frozenset([source])
                yield Demand(target * size + source, own, frozenset(), frozenset([target]) - own)
            return
        for number, (before, after) in enumerate(collective.pieces(size, self._root)):
            owners = sorted(after & before or after)
            roots = frozenset([owners[number % len(owners)]]) if collective.reduces else before
            if roots <= stand_ins:
                yield Demand(number, roots, before - roots, after - roots)
