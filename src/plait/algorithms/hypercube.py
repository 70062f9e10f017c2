"""Rank arithmetic for recursive doubling and halving in a group of any size.

The lowest ranks form a cube, whose size is a power of two. Each rank beyond it is the guest of the
rank that many below, which takes its data first and hands it the result last.
"""

from __future__ import annotations

from plait.schedule import Builder
from plait.schedule.spans import Span


def cube_size(size: int) -> int:
    return 1 << size.bit_length() - 1


def guests_of(rank: int, size: int) -> range:
    """The guest of a rank in the cube, if it has one."""
    cube = cube_size(size)
    return range(rank + cube, size, cube)


def subcube(rank: int, count: int) -> slice:
    """The aligned ``count`` ranks that include ``rank``."""
    first = rank - rank % count
    return slice(first, first + count)


def subcube_blocks(blocks: Span, rank: int, count: int) -> Span:
    """Of a chunk for each rank, those of a `subcube` and its guests."""
    size, hosts = len(blocks), subcube(rank, count)
    cube = cube_size(size)
    return blocks[hosts] + blocks[min(hosts.start + cube, size) : min(hosts.stop + cube, size)]


def be_guest(p: Builder) -> None:
    """A rank outside the cube hands its input in, and is handed its output."""
    p.send(p.input, p.rank - cube_size(p.size))
    p.recv(p.rank - cube_size(p.size), p.output)
