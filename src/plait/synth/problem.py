"""What the search has to solve: one or two legs, in each of which chunks are only copied.

A reduction is a broadcast on the reversed links, run backwards. Where several ranks need the
result, one of them reduces it, and a second leg copies it to the rest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property

from plait.errors import UsageError
from plait.schedule.collectives import Collective, Piece
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology.widths import FAR, Widths

Steps = tuple[Beat, ...]

MAX_SENDS = 1 << 19


def paper_factor(collective: Collective, size: int) -> int:
    """The paper's C for each chunk of a block."""
    return size if collective.name == "alltoall" else 1


class Leg:
    """With c chunks, chunk i of piece p has the address p * c + i."""

    def __init__(self, widths: Widths, pieces: Sequence[Piece], *, is_inverted: bool) -> None:
        self.widths = widths
        self.is_inverted = is_inverted
        self.pieces = {
            number: Piece(before, after - before)
            for number, (before, after) in enumerate(pieces)
            if after - before
        }
        """Those that have to move, with the ranks that lack them."""

    @cached_property
    def key(self) -> object:
        """Equal for legs that have the same solutions."""
        return self.widths.shape, tuple(self.pieces.items())

    @cached_property
    def hops(self) -> dict[frozenset[int], list[int]]:
        """From the holders of each piece to each rank."""
        return {own: self.widths.hops_from(own) for own in {p.before for p in self.pieces.values()}}

    @cached_property
    def least_sends(self) -> int:
        """For one chunk of each piece."""
        return sum(
            max(len(after), *(self.hops[before][rank] for rank in after))
            for before, after in self.pieces.values()
        )

    @cached_property
    def least_steps(self) -> int:
        return max(self.hops[before][r] for before, after in self.pieces.values() for r in after)

    def check_reach(self) -> None:
        for before, after in self.pieces.values():
            for rank in (rank for rank in after if self.hops[before][rank] == FAR):
                ends = (rank, min(before)) if self.is_inverted else (min(before), rank)
                raise UsageError(f"no links lead from rank {ends[0]} to rank {ends[1]}")

    def as_run(self, steps: Steps) -> Steps:
        if not self.is_inverted:
            return steps
        return tuple(
            Beat(rounds, tuple(Send(address, target, source) for address, source, target in sends))
            for rounds, sends in reversed(steps)
        )


class Problem:
    def __init__(self, collective: Collective, widths: Widths, root: int) -> None:
        self.collective, self.widths, self.root = collective, widths, root * collective.rooted
        self.granule = widths.size if collective.name == "allreduce" else 1
        """A block's chunks for each chunk of a leg's piece."""
        self.paper_factor = paper_factor(collective, widths.size)
        pieces = collective.pieces(widths.size, root) * self.granule
        if collective.reduces:
            owners = [
                frozenset([sorted(after)[number % len(after)]])
                for number, (_, after) in enumerate(pieces)
            ]
            inward = [Piece(own, p.before) for own, p in zip(owners, pieces, strict=True)]
            outward = [Piece(own, p.after) for own, p in zip(owners, pieces, strict=True)]
            legs = [
                Leg(widths.transposed(), inward, is_inverted=True),
                Leg(widths, outward, is_inverted=False),
            ]
        else:
            legs = [Leg(widths, pieces, is_inverted=False)]
        self.legs = [leg for leg in legs if leg.pieces]
        for leg in self.legs:
            leg.check_reach()

    def most_chunks(self) -> int:
        """In a block."""
        return MAX_SENDS * self.granule // max(sum(leg.least_sends for leg in self.legs), 1)

    def check_size(self, chunks: int) -> None:
        if chunks > self.most_chunks():
            sends = chunks * sum(leg.least_sends for leg in self.legs) // self.granule
            raise UsageError(f"it takes {sends:,} sends or more, and the limit is {MAX_SENDS:,}")

    def joined(self, solutions: Sequence[Steps]) -> Steps:
        """From a solution for each leg."""
        runs = (leg.as_run(each) for leg, each in zip(self.legs, solutions, strict=True))
        return tuple(itertools.chain(*runs))

    def timetable(self, chunks: int, steps: Steps) -> Timetable:
        """With `chunks` in a block."""
        return Timetable(self.collective, self.root, chunks, steps, self.widths)
