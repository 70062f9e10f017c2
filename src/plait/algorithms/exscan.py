"""The exclusive scan: each rank gets the reduction of the ranks before it, and rank 0 nothing."""

from __future__ import annotations

from functools import lru_cache

from plait.schedule import Builder, Schedule
from plait.schedule.collectives import Collective
from plait.schedule.steps import Buffer

# Above this, what the last rank reads in `direct` takes longer than filling the chain.
_MOST_DIRECT_BYTES = 256 << 10


class Exscan(Collective):
    def __init__(self) -> None:
        super().__init__("exscan", reduces=True)

    def held(self, buffer: Buffer, rank: int, size: int, root: int) -> int:
        return int(buffer == Buffer.INPUT or rank > 0)

    def origin(self, rank: int, block: int, size: int, root: int) -> tuple[int, int]:
        return (1 << rank) - 1, 0


def direct(p: Builder) -> None:
    p.send(p.input, range(p.rank + 1, p.size))
    if p.rank > 0:
        p.reduce(*range(p.rank), into=p.output)


def chain(p: Builder) -> None:
    is_last = p.rank == p.size - 1
    if p.rank > 0:
        p.recv(p.rank - 1, p.output)
    if p.rank == 0 and not is_last:
        p.send(p.input, 1)
    elif not is_last:
        p.reduce(p.output, p.input, to=p.rank + 1)


WRITERS = {"direct": direct, "chain": chain}


def usual(size: int, block_bytes: int, *, is_half: bool) -> str:
    """Half precision takes `direct`, which rounds once."""
    return "direct" if is_half or size * block_bytes <= _MOST_DIRECT_BYTES else "chain"


@lru_cache(maxsize=64)
def schedule(name: str, size: int) -> Schedule:
    return Schedule.build(WRITERS[name], Exscan(), size)
