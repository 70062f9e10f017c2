"""Two layouts laid over each other: the boxes that they cut, and who gives each to whom.

Where the source has replicas, a rank takes from the one with its own coordinates. So it takes from
itself what it has, and the sending is spread evenly. A Partial that is kept follows the same rule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from plait.errors import UsageError
from plait.sharding.layout import Layout, Segment, Shape
from plait.sharding.placements import Partial, Replicate


class Stretch(NamedTuple):
    """Of one axis, within one segment of each layout."""

    start: int
    length: int
    in_source: slice
    in_target: slice
    source: int
    target: int
    """The `Segment.holder` in each."""


class Box(NamedTuple):
    turn: int
    """Boxes move in this order on all ranks. It has each rank start with another peer."""
    corner: tuple[int, ...]
    stretches: tuple[Stretch, ...]
    source: int
    target: int
    """The first position that holds it, in each layout."""
    elements: int


class Overlay:
    def __init__(self, shape: Shape, source: Layout, target: Layout) -> None:
        self.shape, self.source, self.target = shape, source, target
        self.size = max(*source.ranks, *target.ranks) + 1
        source.check(shape)
        target.check(shape)
        same_mesh = (source.mesh, source.ranks) == (target.mesh, target.ranks)
        kept = [dim for dim, each in enumerate(target.placements) if isinstance(each, Partial)]
        for dim in kept:
            if not same_mesh or source.placements[dim] != target.placements[dim]:
                raise UsageError(
                    f"{source} cannot become {target}: a Partial can be kept on the same mesh, "
                    "with the same op, but not made"
                )
        partial = {d: p.op for d, p in enumerate(source.placements) if isinstance(p, Partial)}
        self.ops = {dim: op for dim, op in partial.items() if dim not in kept}
        """Of the source's dimensions that are reduced."""
        self.terms = source.offsets(list(self.ops))
        self._replica_dims = sorted([*kept, *_replicated(source)])
        self._kept, self._twins = kept, source.offsets(_replicated(source))
        self._copies = target.offsets(sorted([*kept, *_replicated(target)]))
        self._axes = [
            list(_stretches(source.segments(shape, axis), target.segments(shape, axis)))
            for axis in range(len(shape))
        ]

    @cached_property
    def _replicas(self) -> list[int]:
        """For each position of the target, the offset of the source's replica that serves it."""
        source, dims = self.source, self._replica_dims
        if not dims:
            return [0] * len(self.target.ranks)
        every = source.offsets(dims)
        return [
            source.offset(source.positions[rank], dims)
            if rank in source.positions
            else every[position % len(every)]
            for position, rank in enumerate(self.target.ranks)
        ]

    @property
    def most_targets(self) -> int:
        """That one replica serves with one box, about."""
        return -(-len(self._copies) // math.prod(self.source.mesh[d] for d in self._replica_dims))

    @property
    def holders(self) -> int:
        """Of the terms of a box, in all twins."""
        return len(self._twins) * len(self.terms)

    def most_boxes(self) -> int:
        """That a rank holds in either layout, at most."""
        counts = []
        for side in ("source", "target"):
            by_holder = (sorted(getattr(each, side) for each in axis) for axis in self._axes)
            runs = ([len(list(run)) for _, run in itertools.groupby(own)] for own in by_holder)
            counts.append(math.prod(max(own, default=0) for own in runs))
        return max(counts)

    def givers(self, box: Box, replica: int) -> list[int]:
        """The ranks that hold the box's terms."""
        return [self.source.ranks[box.source + replica + term] for term in self.terms]

    def takers(self, box: Box, replica: int) -> list[int]:
        positions, replicas, ranks = self._copies, self._replicas, self.target.ranks
        return [ranks[box.target + at] for at in positions if replicas[box.target + at] == replica]

    def twins(self, replica: int) -> list[int]:
        """The replicas that hold the same terms as this one, itself among them."""
        first = self.source.offset(replica, self._kept)
        return [first + twin for twin in self._twins]

    def given_by(self, rank: int) -> tuple[list[Box], int]:
        """The boxes that a rank holds at first, and which replica it is."""
        if (position := self.source.positions.get(rank)) is None:
            return [], 0
        return self._boxes("source", position), self.source.offset(position, self._replica_dims)

    def taken_by(self, rank: int) -> tuple[list[Box], int]:
        """The boxes that a rank is to hold, and the replica that serves it."""
        if (position := self.target.positions.get(rank)) is None:
            return [], 0
        return self._boxes("target", position), self._replicas[position]

    def _boxes(self, side: Literal["source", "target"], position: int) -> list[Box]:
        holders = getattr(self, side).holders(len(self.shape), position)
        axes = [
            [stretch for stretch in axis if getattr(stretch, side) == holder]
            for axis, holder in zip(self._axes, holders, strict=True)
        ]
        boxes = []
        for stretches in itertools.product(*axes):
            source, target, elements, corner = 0, 0, 1, []
            for start, length, _, _, giver, taker in stretches:
                source, target, elements = source + giver, target + taker, elements * length
                corner.append(start)
            turn = (target - source) % self.size
            boxes.append(Box(turn, tuple(corner), stretches, source, target, elements))
        return sorted(boxes)

    def received(self, rank: int) -> int:
        """In the direct plan, in elements."""
        if (position := self.target.positions.get(rank)) is None:
            return 0
        wanted = math.prod(self.target.box(self.shape, rank)[1])
        if (before := self.source.positions.get(rank)) is None:
            return wanted * len(self.terms)
        ndim = len(self.shape)
        holders = zip(
            self.source.holders(ndim, before), self.target.holders(ndim, position), strict=True
        )
        held = math.prod(
            lengths.get(pair, 0) for lengths, pair in zip(self._shared, holders, strict=True)
        )
        return wanted * len(self.terms) - held

    @cached_property
    def _shared(self) -> list[dict[tuple[int, int], int]]:
        shared: list[dict[tuple[int, int], int]] = [{} for _ in self._axes]
        for lengths, axis in zip(shared, self._axes, strict=True):
            for each in axis:
                lengths[each[4:]] = lengths.get(each[4:], 0) + each.length
        return shared

    def least_received(self) -> int:
        """What all ranks must receive together, in elements."""
        if len(self.terms) == 1:
            return sum(map(self.received, self.target.ranks))
        # One rank learns a value from the other terms' holders, and each further holder from it.
        kept = math.prod(
            self.target.mesh[d]
            for d, p in enumerate(self.target.placements)
            if isinstance(p, Partial)
        )
        return math.prod(self.shape) * (kept * (len(self.terms) - 2) + len(self._copies))


def _replicated(layout: Layout) -> list[int]:
    return [dim for dim, each in enumerate(layout.placements) if isinstance(each, Replicate)]


def _stretches(sources: list[Segment], targets: list[Segment]) -> Iterator[Stretch]:
    later = iter(targets)
    target = next(later, None)
    for start, stop, local, holder in sources:
        at = start
        while at < stop and target:
            length, here, there = (
                min(stop, target.stop) - at,
                local + at - start,
                target.local + at - target.start,
            )
            yield Stretch(
                at,
                length,
                slice(here, here + length),
                slice(there, there + length),
                holder,
                target.holder,
            )
            at += length
            if at == target.stop:
                target = next(later, None)
