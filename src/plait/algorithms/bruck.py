"""Bruck's algorithms: ceil(log2(size)) rounds for any size, at distances that double."""

from __future__ import annotations

from plait.algorithms.algorithm import Algorithm
from plait.schedule import Builder
from plait.schedule.agreement import distances


def allgather(p: Builder) -> None:
    p.copy(p.input, p.output[p.rank])
    for distance in distances(p.size):
        count, source = min(distance, p.size - distance), p.rank + distance
        p.send(p.output[p.rank : p.rank + count], p.rank - distance)
        p.recv(source, p.output[source : source + count])


def allgather_width(size: int) -> int:
    return max((min(distance, size - distance) for distance in distances(size)), default=1)


def alltoall(p: Builder) -> None:
    """A block that must go ``offset`` ranks to the right makes one hop for each bit of it."""
    blocks, results = p.input, p.output
    held = [blocks[p.rank + offset] for offset in range(p.size)]
    # An offset with one bit goes straight from input to output.
    stopovers = {
        offset: p.scratch(block) for offset, block in enumerate(held) if offset.bit_count() > 1
    }
    p.copy(held[0], p.output[p.rank])
    for distance in distances(p.size):
        moving = [offset for offset in range(p.size) if offset & distance]
        p.send(p.join(held[offset] for offset in moving), p.rank + distance)
        for offset in moving:
            arrives = offset < 2 * distance
            held[offset] = results[p.rank - offset] if arrives else stopovers[offset]
        p.recv(p.rank - distance, p.join(held[offset] for offset in moving))


def alltoall_width(size: int) -> int:
    return size // 2


ALGORITHMS = (
    Algorithm("allgather", "bruck", allgather, allgather_width),
    Algorithm("alltoall", "bruck", alltoall, alltoall_width, relays_counts=True),
)
