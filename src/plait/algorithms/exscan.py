"""The exclusive scan: each rank gets the reduction of the ranks before it, and rank 0 nothing."""

from __future__ import annotations

from functools import lru_cache

from plait.schedule import Builder, Schedule
from plait.schedule.collectives import Collective
from plait.schedule.steps import Buffer

# A longer block fills the chain, which moves each byte the fewest times.
MOST_SHORT_BYTES = 128 << 10
_MOST_DIRECT_RANKS = 8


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


def doubling(p: Builder) -> None:
    """Every rank passes its input on, and ranks 1 and up then scan what they got."""
    p.send(p.input, range(p.rank + 1, p.size)[:1])
    if p.rank == 0:
        return
    p.recv(p.rank - 1, p.output)
    for channel, distance in enumerate((1 << n for n in range((p.size - 2).bit_length())), 1):
        if p.rank + distance < p.size:
            p.send(p.output, p.peer(p.rank + distance, channel))
        if p.rank > distance:
            p.reduce(p.peer(p.rank - distance, channel), p.output, into=p.output)


WRITERS = {"direct": direct, "doubling": doubling, "chain": chain}


def usual(size: int, block_bytes: int, *, is_half: bool, is_one_host: bool) -> str:
    """Half precision prefers `direct`, which rounds once. On one host it takes no other."""
    is_short = block_bytes <= MOST_SHORT_BYTES
    if (size <= _MOST_DIRECT_RANKS and (is_short or is_half)) or (is_half and is_one_host):
        return "direct"
    return "doubling" if is_short else "chain"


@lru_cache(maxsize=64)
def schedule(name: str, size: int) -> Schedule:
    return Schedule.build(WRITERS[name], Exscan(), size)
