"""Binomial trees: the root reaches every rank in at most log2(size) hops.

Counting from the root, a rank's parent is its number without the lowest set bit. So every subtree
is consecutive ranks, and its blocks travel as one run.
"""

from __future__ import annotations

from plait.algorithms import samples
from plait.algorithms.algorithm import Algorithm
from plait.schedule import Builder
from plait.schedule.agreement import distances


def broadcast(p: Builder) -> None:
    largest_first = _children(p)[::-1]
    if p.rank == p.root:
        p.send(p.input, largest_first)
        p.copy(p.input, p.output)
    else:
        p.recv(_parent(p), p.output, to=largest_first)


def reduce(p: Builder) -> None:
    if p.rank == p.root:
        p.reduce(p.input, *_children(p), into=p.output)
    else:
        p.reduce(p.input, *_children(p), to=_parent(p))


def allreduce(p: Builder) -> None:
    children = _children(p)
    if p.rank == p.root:
        p.reduce(p.input, *children, into=p.output, to=children[::-1])
    else:
        p.reduce(p.input, *children, to=_parent(p))
        p.recv(_parent(p), p.output, to=children[::-1])


def gather(p: Builder) -> None:
    branches = {child: p.output[child : child + _subtree(p, child)] for child in _children(p)}
    if p.rank == p.root:
        p.copy(p.input, p.output[p.rank])
    else:
        branches = {child: p.scratch(blocks) for child, blocks in branches.items()}
    for child, blocks in branches.items():
        p.recv(child, blocks)
    if p.rank != p.root:
        p.send(p.join([p.input, *branches.values()]), _parent(p))


def scatter(p: Builder) -> None:
    branches = {child: p.input[child : child + _subtree(p, child)] for child in _children(p)}
    if p.rank != p.root:
        branches = {child: p.scratch(blocks) for child, blocks in branches.items()}
        p.recv(_parent(p), p.join([p.output, *branches.values()]))
    for child, blocks in reversed(branches.items()):
        p.send(blocks, child)
    if p.rank == p.root:
        p.copy(p.input[p.rank], p.output)


def largest_subtree(size: int) -> int:
    """The most ranks under one child of the root, that child included."""
    return max((min(distance, size - distance) for distance in distances(size)), default=1)


def _subtree(p: Builder, rank: int) -> int:
    """The number of ranks under ``rank``, itself included."""
    place = (rank - p.root) % p.size
    return min(place & -place, p.size - place) if place else p.size


def _parent(p: Builder) -> int:
    place = (p.rank - p.root) % p.size
    return p.rank - (place & -place)


def _children(p: Builder) -> list[int]:
    return [p.rank + distance for distance in distances(_subtree(p, p.rank))]


ALGORITHMS = (
    Algorithm("allreduce", "tree", allreduce, sample=samples.branch),
    Algorithm("reduce", "tree", reduce, sample=samples.branch),
    Algorithm("broadcast", "tree", broadcast, sample=samples.branch),
    Algorithm("gather", "tree", gather, largest_subtree, sample=samples.branch),
    Algorithm("scatter", "tree", scatter, largest_subtree, sample=samples.branch),
)
