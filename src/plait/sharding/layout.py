"""How one array lies over a mesh of ranks."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from plait.errors import UsageError
from plait.sharding.placements import Partial, Placement, Shard, StridedShard, placement_of
from plait.topology.topology import MAX_RANKS

Shape = tuple[int, ...]
Intervals = list[tuple[int, int]]


class Segment(NamedTuple):
    """A stretch of one axis, and who has it."""

    start: int
    stop: int
    local: int
    """Where it starts in the local array."""
    holder: int
    """What the mesh's dimensions that cut this axis add to the holder's position."""


def shape_of(given: Iterable[int] | int, what: str = "shape", least: int = 0) -> Shape:
    try:
        shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise UsageError(f"the {what} must be whole numbers, not {given!r}") from None
    if min(shape, default=least) < least:
        raise UsageError(f"the {what} {shape} has a length below {least}")
    return shape


class Layout:
    """A placement for each dimension of a mesh, as text like "S0,R" or as objects.

    `ranks` fills the mesh row by row, by default with 0, 1, 2, ... A rank's *position* is its place
    in that order. The mesh's dimensions cut in order, each what the one before has left.
    """

    def __init__(
        self, mesh: Iterable[int] | int, placements: str | Iterable[object], ranks: Any = None
    ) -> None:
        self.mesh = shape_of(mesh, "mesh", 1)
        listed = placements.split(",") if isinstance(placements, str) else placements
        self.placements = tuple(
            map(placement_of, listed if isinstance(listed, Iterable) else [listed])
        )
        if len(self.placements) != len(self.mesh):
            raise UsageError(
                f"the mesh {self.mesh} needs a placement for each dimension, not {self}"
            )
        if (size := math.prod(self.mesh)) > MAX_RANKS:
            raise UsageError(f"the mesh {self.mesh} has over {MAX_RANKS} ranks")
        self.ranks = (
            tuple(range(size)) if ranks is None else shape_of(np.ravel(ranks).tolist(), "ranks")
        )
        if not len(self.ranks) == len(set(self.ranks)) == size:
            raise UsageError(
                f"the mesh {self.mesh} needs {size} different ranks, not {list(self.ranks)}"
            )
        ops = {each.op for each in self.placements if isinstance(each, Partial)}
        if len(ops) > 1 and ops != {"sum", "avg"}:
            raise UsageError(
                f"{self} mixes ops, and their order would matter; only sum and avg mix"
            )
        self.strides = tuple(math.prod(self.mesh[dim + 1 :]) for dim in range(len(self.mesh)))
        self._hash = hash((self.mesh, self.placements, self.ranks))

    def __str__(self) -> str:
        return ",".join(map(str, self.placements))

    def __repr__(self) -> str:
        is_usual = self.ranks == tuple(range(len(self.ranks)))
        return f"Layout({self.mesh}, '{self}'{'' if is_usual else f', ranks={list(self.ranks)}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (
            (self.mesh, self.placements, self.ranks) == (other.mesh, other.placements, other.ranks)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.mesh, self.placements, self.ranks)  # the hash differs by process

    @cached_property
    def positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self.ranks)}

    def box(self, shape: Iterable[int], rank: int) -> tuple[Shape, Shape]:
        """The offset and the shape of a rank's part. An empty axis has its length as its offset.

        Of a strided shard's several stretches, the offset is that of the first.
        """
        shape = shape_of(shape)
        owned = self.owned(shape, rank)
        offset = tuple(own[0].start if own else n for own, n in zip(owned, shape, strict=True))
        return offset, tuple(sum(each.stop - each.start for each in own) for own in owned)

    def part(self, array: Any, rank: int) -> np.ndarray[Any, Any]:
        """A copy of what a rank holds of a whole array. Of a Partial, what each term spans."""
        part = np.array(array)
        for axis, own in enumerate(self.owned(part.shape, rank)):
            indices = [index for each in own for index in range(each.start, each.stop)]
            part = part.take(np.array(indices, int), axis)
        return part

    def owned(self, shape: Shape, rank: int) -> list[list[Segment]]:
        """For each axis. A rank outside the mesh has nothing."""
        self.check(shape)
        if rank not in self.positions:
            return [[] for _ in shape]
        holders = self.holders(len(shape), self.positions[rank])
        return [
            [each for each in self.segments(shape, axis) if each.holder == holder]
            for axis, holder in enumerate(holders)
        ]

    def holders(self, ndim: int, position: int) -> list[int]:
        """The `Segment.holder` of a position, for each axis."""
        return [self.offset(position, self.cutting(ndim, axis)) for axis in range(ndim)]

    def cutting(self, ndim: int, axis: int) -> list[int]:
        """The mesh's dimensions that cut an axis."""
        placements = enumerate(self.placements)
        return [
            d for d, p in placements if isinstance(p, Shard | StridedShard) and p.dim % ndim == axis
        ]

    def offset(self, position: int, dims: Sequence[int]) -> int:
        """The share of a position that comes from these dimensions."""
        return sum([position // self.strides[d] % self.mesh[d] * self.strides[d] for d in dims])

    def offsets(self, dims: Sequence[int]) -> list[int]:
        """Every value of that, rising."""
        offsets = [0]
        for dim in dims:
            steps = range(0, self.mesh[dim] * self.strides[dim], self.strides[dim])
            offsets = [offset + step for offset in offsets for step in steps]
        return offsets

    def segments(self, shape: Shape, axis: int) -> list[Segment]:
        """All of an axis, in order."""
        self.check(shape)
        dims = self.cutting(len(shape), axis)
        return _segments(
            shape[axis], tuple((self.placements[d], self.mesh[d], self.strides[d]) for d in dims)
        )

    def check(self, shape: Shape) -> None:
        for each in self.placements:
            if isinstance(each, Shard | StridedShard) and not -len(shape) <= each.dim < len(shape):
                raise UsageError(f"{each} cuts an axis that the shape {shape} does not have")


@lru_cache(maxsize=1024)
def _segments(length: int, cuts: tuple[tuple[Placement, int, int], ...]) -> list[Segment]:
    shares: dict[int, Intervals] = {0: [(0, length)] if length else []}
    for placement, count, stride in cuts:
        factor = placement.split_factor if isinstance(placement, StridedShard) else 1
        before, shares = shares, {}
        for holder, intervals in before.items():
            for piece in _cut(intervals, factor):
                for coordinate, part in enumerate(_cut(piece, count)):
                    shares.setdefault(holder + coordinate * stride, []).extend(part)
    segments: list[Segment] = []
    for holder, intervals in shares.items():
        local = 0
        for start, stop in intervals:
            if local and segments[-1].stop == start:
                segments[-1] = segments[-1]._replace(stop=stop)
            else:
                segments.append(Segment(start, stop, local, holder))
            local += stop - start
    return sorted(segments)


def _cut(intervals: Intervals, count: int) -> list[Intervals]:
    """The parts that are not empty."""
    share = -(-sum(stop - start for start, stop in intervals) // count)
    parts: list[Intervals] = []
    room = 0
    for start, stop in intervals:
        while start < stop:
            if not room:
                parts.append([])
                room = share
            taken = min(room, stop - start)
            parts[-1].append((start, start + taken))
            start, room = start + taken, room - taken
    return parts
