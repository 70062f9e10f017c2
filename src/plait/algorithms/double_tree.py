"""Double binary trees: each half of the vector has a tree, and a rank is a leaf in one of them.

So a rank sends as much as in a chain, and the depth is logarithmic. Each tree and direction has a
lane, and the lanes run ahead of each other. The idea is that of Sanders, Speck and Träff, "Two-tree
algorithms for full bandwidth broadcast, reduction and scan", 2009.

The first tree has its places in order, so that few of its edges join two hosts. Counting from 1,
its leaves are the odd places. The second is the same tree, moved along by one place.
"""

from __future__ import annotations

from collections.abc import Sequence

from plait.algorithms.algorithm import Algorithm, Traits
from plait.algorithms.samples import Sample
from plait.schedule import Builder
from plait.schedule.pipeline import Pipeline

_TREES = range(2)


def allreduce(p: Builder) -> None:
    p.cut(2)
    for tree in _TREES:
        up, down = 2 * tree, 2 * tree + 1
        parent, children = _relatives(p.rank, p.size, tree)
        sums = [p.peer(child, up) for child in children]
        below = [p.peer(child, down) for child in children]
        p.lane(up)
        if parent is None:
            p.reduce(p.input[tree], *sums, into=p.output[tree], to=below)
        else:
            p.reduce(p.input[tree], *sums, to=p.peer(parent, up))
            p.lane(down)
            p.recv(p.peer(parent, down), p.output[tree], to=below)


def broadcast(p: Builder) -> None:
    p.cut(2)
    for tree in _TREES:
        parent, children = _under_root(p, tree)
        below = [p.peer(child, tree) for child in children]
        p.lane(tree)
        if parent is None:
            p.copy(p.input[tree], p.output[tree], to=below)
        else:
            p.recv(p.peer(parent, tree), p.output[tree], to=below)


def reduce(p: Builder) -> None:
    p.cut(2)
    for tree in _TREES:
        parent, children = _under_root(p, tree)
        sums = [p.peer(child, tree) for child in children]
        p.lane(tree)
        if parent is None:
            p.reduce(p.input[tree], *sums, into=p.output[tree])
        else:
            p.reduce(p.input[tree], *sums, to=p.peer(parent, tree))


def _relatives(place: int, count: int, tree: int) -> tuple[int | None, list[int]]:
    """The parent and the children of one of `count` places, which count from 0 here."""

    def place_of(node: int) -> int:
        return (node - 1 + tree) % count

    node = (place - tree) % count + 1
    low_bit = node & -node
    children = [node - low_bit // 2] if low_bit > 1 else []
    # Nodes beyond the end are left out, and their left children take their places.
    if reach := min(low_bit // 2, count - node):
        children.append(node + _top(reach))
    parent = node - low_bit if node & 2 * low_bit or node + low_bit > count else node + low_bit
    return place_of(parent) if parent else None, [place_of(child) for child in children]


def _top(count: int) -> int:
    """The node at the top of a tree of `count`."""
    return 1 << count.bit_length() - 1


def _under_root(p: Builder, tree: int) -> tuple[int | None, list[int]]:
    """The same as ranks, where the trees hold all ranks but the root, which is above their tops."""
    first, count = p.root + 1, p.size - 1
    if p.rank == p.root:
        return None, [first + (_top(count) - 1 + tree) % count] if count else []
    parent, children = _relatives((p.rank - first) % p.size, count, tree)
    return p.root if parent is None else first + parent, [first + child for child in children]


def _there_and_back(size: int) -> Pipeline:
    return Pipeline(2 * (size.bit_length() - 1), min(2 * (size - 1), 4))


def _one_way(size: int) -> Pipeline:
    return Pipeline((size - 1).bit_length(), 2)


def _edge(hosts: Sequence[int]) -> Sample:
    """The left edge of the first tree, which is its deepest way.

    However many ranks a host has, its NIC carries less than three ranks' messages.
    """
    ranks = [(1 << level) - 1 for level in range(len(hosts).bit_length())]
    return Sample(ranks, "mirrored", others_are_ahead=True, most_alike=3)


def _edge_under_root(hosts: Sequence[int]) -> Sample:
    edge = _edge(hosts[1:])
    return edge._replace(ranks=[0, *(rank + 1 for rank in edge.ranks)])


ALGORITHMS = tuple(
    Algorithm(
        write.__name__,
        "double_tree",
        write,
        sample=sample,
        traits=Traits(least_hosts=3),
        pipeline=pipeline,
    )
    for write, sample, pipeline in (
        (allreduce, _edge, _there_and_back),
        (reduce, _edge_under_root, _one_way),
        (broadcast, _edge_under_root, _one_way),
    )
)
