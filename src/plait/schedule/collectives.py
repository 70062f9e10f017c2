"""What each collective takes, and what must hold after it."""

from __future__ import annotations

from plait.errors import UsageError
from plait.schedule.steps import Buffer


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

    def check_group(self, size: int, root: int) -> None:
        if size < 1:
            raise UsageError(f"{self.name}: a group has at least one rank, not {size}")
        if not 0 <= root < size:
            raise UsageError(f"{self.name}: root {root} is not one of the ranks 0 to {size - 1}")

    def blocks(self, buffer: Buffer, size: int) -> int:
        if self.name == "barrier":
            return 0
        return size if buffer in self.per_rank else 1

    def holds(self, buffer: Buffer, rank: int, root: int) -> bool:
        return buffer != self.root_only or rank == root

    def count_of(self, buffer: Buffer, rank: int, block: int) -> tuple[int, ...]:
        """Which of an uneven call's counts gives the length of a rank's block."""
        if len(self.per_rank) == 2:
            return (rank, block) if buffer == Buffer.INPUT else (block, rank)
        if self.per_rank:
            return (block if buffer in self.per_rank else rank,)
        return ()

    def origin(self, rank: int, block: int, size: int, root: int) -> tuple[range, int]:
        """The ranks whose inputs make a block of a rank's output, and the block that they give."""
        if self.reduces:
            ranks = range(rank + 1 if self.name == "scan" else size)
        elif self.root_only == Buffer.INPUT:
            ranks = range(root, root + 1)
        else:
            ranks = range(block, block + 1)
        return ranks, rank if Buffer.INPUT in self.per_rank else 0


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


def collective_named(name: str) -> Collective:
    if name not in COLLECTIVES:
        raise UsageError(f"unknown collective {name!r}; choose from {', '.join(COLLECTIVES)}")
    return COLLECTIVES[name]
