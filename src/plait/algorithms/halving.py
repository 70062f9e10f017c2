"""Recursive halving: in each round a rank hands its partner half of what it still has to reduce.

Followed by doubling, it is Rabenseifner's allreduce: a ring's data in 2 log2(size) rounds.
"""

from __future__ import annotations

from plait.algorithms import samples
from plait.algorithms.algorithm import Algorithm
from plait.algorithms.hypercube import be_guest, cube_size, guests_of, subcube, subcube_blocks
from plait.schedule import Builder
from plait.schedule.agreement import distances


def allreduce(p: Builder) -> None:
    cube = cube_size(p.size)
    p.cut(cube)
    if p.rank >= cube:
        be_guest(p)
        return
    guests = guests_of(p.rank, p.size)
    partial = p.input
    if guests or p.size == 1:
        p.reduce(p.input, *guests, into=p.output)
        partial = p.output
    for distance in reversed(distances(cube)):
        partner, kept = p.rank ^ distance, subcube(p.rank, distance)
        p.send(partial[subcube(partner, distance)], partner)
        p.reduce(partial[kept], partner, into=p.output[kept])
        partial = p.output
    for distance in distances(cube):
        partner = p.rank ^ distance
        p.send(p.output[subcube(p.rank, distance)], partner)
        p.recv(partner, p.output[subcube(partner, distance)])
    p.send(p.output, guests)


def allreduce_width(size: int) -> int:
    return size // 2 if size == cube_size(size) else cube_size(size)


def reduce_scatter(p: Builder) -> None:
    cube = cube_size(p.size)
    if p.size == 1:
        p.copy(p.input, p.output)
        return
    if p.rank >= cube:
        be_guest(p)
        return
    guests = guests_of(p.rank, p.size)
    partial, scratch = p.input, p.scratch(p.input)
    if guests:
        p.reduce(p.input, *guests, into=scratch)
        partial = scratch
    for distance in reversed(distances(cube)):
        partner = p.rank ^ distance
        if distance > 1:
            into = subcube_blocks(scratch, p.rank, distance)
        else:
            into = p.join([p.output, *(scratch[guest] for guest in guests)])
        p.send(subcube_blocks(partial, partner, distance), partner)
        p.reduce(subcube_blocks(partial, p.rank, distance), partner, into=into)
        partial = scratch
    for guest in guests:
        p.send(scratch[guest], guest)


def reduce_scatter_width(size: int) -> int:
    return size // 2 if size == cube_size(size) else size


ALGORITHMS = (
    Algorithm("allreduce", "halving", allreduce, allreduce_width, sample=samples.cube),
    Algorithm(
        "reduce_scatter", "halving", reduce_scatter, reduce_scatter_width, sample=samples.cube
    ),
)
