"""What each collective takes, and what must hold after it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from plait.errors import UsageError
from plait.schedule.spans import count_chunks
from plait.schedule.steps import Buffer, Step


class Piece(NamedTuple):
    """A block of data, with the ranks that hold it, or their share of it, before and after."""

    before: frozenset[int]
    after: frozenset[int]


class Volume(NamedTuple):
    """How much a step moves, for the cost model."""

    chunks: float
    strided: float = 0
    """The chunks that an element-wise copy would handle in the time that its gaps cost."""
    is_scattered: bool = False
    """Whether its data lies in several places, so that a socket cannot take it as it is."""
    row_starts: float = 0
    """The chunks that lie too near the start of a row to be prefetched."""


class Collective:
    """A collective's buffers and postcondition.

    A buffer in ``per_rank`` has a block for each rank. One in ``root_only`` exists on the root
    alone, although every rank knows its geometry.
    """

    def __init__(
        self,
        name: str,
        *,
        reduces: bool = False,
        per_rank: tuple[Buffer, ...] = (),
        root_only: Buffer | None = None,
    ) -> None:
        self.name = name
        self.reduces = reduces
        self.per_rank = per_rank
        self.root_only = root_only
        self.rooted = root_only is not None
        self.has_counts = bool(per_rank)
        self.has_in_place_form = len(per_rank) < 2
        self.keeps_scratch = False
        """Whether scratch holds whole chunks, from one phase to the next."""
        self.is_uncached = False
        """Whether its arrays are priced as in no cache, whatever their size."""
        self.in_lockstep = False
        """Whether all lanes of a rank must finish a slice before any begins the next."""

    def __repr__(self) -> str:
        return self.name

    def check_group(self, size: int, root: int) -> None:
        if size < 1:
            raise UsageError(f"{self.name}: a group has at least one rank, not {size}")
        if not 0 <= root < size:
            raise UsageError(f"{self.name}: root {root} is not one of the ranks 0 to {size - 1}")

    def blocks(self, buffer: Buffer, size: int) -> int:
        if self.name == "barrier":
            return 0
        return size if buffer in self.per_rank else 1

    def held(self, buffer: Buffer, rank: int, size: int, root: int) -> int:
        """How many of the `blocks` a rank has."""
        return self.blocks(buffer, size) if buffer != self.root_only or rank == root else 0

    def blocks_held(self, size: int) -> float:
        """In a rank's input and output together. Those of one block each are one array."""
        per_rank = len(self.per_rank)
        return per_rank * size + 2 - per_rank if per_rank else 1

    def volume(self, rank: int, step: Step) -> Volume:
        chunks = count_chunks(step.like)
        return Volume(chunks, 0, chunks > 1)

    def pieces(self, size: int, root: int) -> list[Piece]:
        """In msccl-tools' order."""
        ranks = [frozenset([rank]) for rank in range(size)]
        if self.name == "barrier":
            return []
        if len(self.per_rank) == 2:
            return [Piece(source, target) for target in ranks for source in ranks]
        before, after = (
            ranks[root] if buffer == self.root_only else frozenset(range(size))
            for buffer in (Buffer.INPUT, Buffer.OUTPUT)
        )
        if Buffer.INPUT in self.per_rank:
            return [Piece(before, own) for own in ranks]
        return [Piece(own, after) for own in ranks] if self.per_rank else [Piece(before, after)]

    def layout(self, buffer: Buffer, size: int, root: int) -> list[list[int]]:
        """The numbers of the pieces in each rank's input or output."""
        layout: list[list[int]] = [[] for _ in range(size)]
        for number, piece in enumerate(self.pieces(size, root)):
            for rank in piece[buffer]:
                layout[rank].append(number)
        return layout

    def given(self, rank: int, block: int) -> tuple[int, int]:
        """The rank and the block by which `origin` knows a block of a rank's input."""
        return rank, block

    def count_of(self, buffer: Buffer, rank: int, block: int) -> tuple[int, ...]:
        """Which of an uneven call's counts gives the length of a rank's block."""
        if len(self.per_rank) == 2:
            return (rank, block) if buffer == Buffer.INPUT else (block, rank)
        if self.per_rank:
            return (block if buffer in self.per_rank else rank,)
        return ()

    def origin(self, rank: int, block: int, size: int, root: int) -> tuple[int, int]:
        """A bit for each rank whose input makes a block of an output, and the block they give."""
        if self.reduces:
            ranks = (1 << (rank + 1 if self.name == "scan" else size)) - 1
        else:
            ranks = 1 << (root if self.root_only == Buffer.INPUT else block)
        return ranks, rank if Buffer.INPUT in self.per_rank else 0


def bits_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", reduces=True),
        Collective("reduce", reduces=True, root_only=Buffer.OUTPUT),
        Collective("scan", reduces=True),
        Collective("broadcast", root_only=Buffer.INPUT),
        Collective("allgather", per_rank=(Buffer.OUTPUT,)),
        Collective("gather", per_rank=(Buffer.OUTPUT,), root_only=Buffer.OUTPUT),
        Collective("reduce_scatter", reduces=True, per_rank=(Buffer.INPUT,)),
        Collective("scatter", per_rank=(Buffer.INPUT,), root_only=Buffer.INPUT),
        Collective("alltoall", per_rank=(Buffer.INPUT, Buffer.OUTPUT)),
        Collective("barrier"),
    )
}


def collective_named(name: str | Collective) -> Collective:
    if isinstance(name, Collective):
        return name
    if name not in COLLECTIVES:
        raise UsageError(f"unknown collective {name!r}; choose from {', '.join(COLLECTIVES)}")
    return COLLECTIVES[name]
