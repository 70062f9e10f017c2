"""Recursive doubling: in each of log2(size) rounds, a rank's partner is twice as far away."""

from __future__ import annotations

from plait.algorithms import samples
from plait.algorithms.algorithm import Algorithm
from plait.algorithms.hypercube import be_guest, cube_size, guests_of, subcube_blocks
from plait.schedule import Builder
from plait.schedule.agreement import distances


def allreduce(p: Builder) -> None:
    cube = cube_size(p.size)
    if p.size == 1:
        p.copy(p.input, p.output)
        return
    if p.rank >= cube:
        be_guest(p)
        return
    guests = guests_of(p.rank, p.size)
    partners = [p.rank ^ distance for distance in distances(cube)]
    partial = p.output if guests else p.input
    p.reduce(p.input, *guests, into=p.output if guests else None, to=partners[0])
    for done, partner in enumerate(partners, 1):
        # Both partners put the lower rank's operand first, so that they get the same bits.
        operands = (partial, partner) if p.rank < partner else (partner, partial)
        p.reduce(*operands, into=p.output, to=partners[done : done + 1] or guests)
        partial = p.output


def allgather(p: Builder) -> None:
    cube = cube_size(p.size)
    if p.rank >= cube:
        p.copy(p.input, p.output[p.rank], to=p.rank - cube)
        p.recv(p.rank - cube, p.output[p.rank + 1 : p.rank + p.size])
        return
    guests = guests_of(p.rank, p.size)
    p.copy(p.input, p.output[p.rank])
    for guest in guests:
        p.recv(guest, p.output[guest])
    for distance in distances(cube):
        partner = p.rank ^ distance
        p.send(subcube_blocks(p.output, p.rank, distance), partner)
        p.recv(partner, subcube_blocks(p.output, partner, distance))
    for guest in guests:
        p.send(p.output[guest + 1 : guest + p.size], guest)


def allgather_width(size: int) -> int:
    return size // 2 if size == cube_size(size) else size - 1


def scan(p: Builder) -> None:
    partial = p.input
    for distance in distances(p.size):
        if p.rank + distance < p.size:
            p.send(partial, p.rank + distance)
        if p.rank >= distance:
            p.reduce(p.rank - distance, partial, into=p.output)
            partial = p.output
    if p.rank == 0:
        p.copy(p.input, p.output)


ALGORITHMS = (
    Algorithm("allreduce", "doubling", allreduce, overwrites_sent="always", sample=samples.cube),
    Algorithm("scan", "doubling", scan, overwrites_sent="always", sample=samples.ends),
    Algorithm("allgather", "doubling", allgather, allgather_width, sample=samples.cube),
)
