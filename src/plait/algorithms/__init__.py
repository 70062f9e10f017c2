"""The built-in algorithms, by collective and name."""

from plait.algorithms import (
    bruck,
    chain,
    direct,
    dissemination,
    doubling,
    halving,
    multicast,
    ring,
    samples,
    tree,
)
from plait.algorithms.algorithm import Algorithm
from plait.algorithms.two_level import TwoLevel
from plait.errors import UsageError
from plait.schedule.collectives import collective_named

__all__ = ["Algorithm", "find", "names"]

_BUILT_IN = (
    Algorithm("allreduce", "direct", direct.allreduce, rounds_once=True),
    Algorithm("allreduce", "direct2", direct.allreduce_in_two, rounds_once=True),
    Algorithm("allreduce", "ring", ring.allreduce),
    Algorithm("allreduce", "doubling", doubling.allreduce, sample=samples.cube),
    Algorithm(
        "allreduce", "halving", halving.allreduce, halving.allreduce_width, sample=samples.cube
    ),
    Algorithm("allreduce", "tree", tree.allreduce, sample=samples.branch),
    Algorithm("reduce", "direct", direct.reduce, rounds_once=True, sample=samples.star),
    Algorithm(
        "reduce",
        "direct2",
        direct.reduce_in_two,
        rounds_once=True,
        all_to_all=True,
        sample=samples.pair,
    ),
    Algorithm("reduce", "tree", tree.reduce, sample=samples.branch),
    Algorithm("reduce", "chain", chain.reduce, sample=samples.line),
    Algorithm("scan", "direct", direct.scan, rounds_once=True, sample=samples.ends),
    Algorithm("scan", "doubling", doubling.scan, sample=samples.ends),
    Algorithm("scan", "chain", chain.scan, sample=samples.line),
    Algorithm("broadcast", "direct", direct.broadcast, sample=samples.star),
    Algorithm("broadcast", "direct2", direct.broadcast_in_two, sample=samples.pair),
    Algorithm("broadcast", "tree", tree.broadcast, sample=samples.branch),
    Algorithm("broadcast", "chain", chain.broadcast, sample=samples.line),
    Algorithm("allgather", "direct", direct.allgather),
    Algorithm("allgather", "apart", direct.allgather_apart),
    Algorithm("allgather", "ring", ring.allgather),
    Algorithm(
        "allgather", "doubling", doubling.allgather, doubling.allgather_width, sample=samples.cube
    ),
    Algorithm("allgather", "bruck", bruck.allgather, bruck.allgather_width),
    Algorithm("gather", "direct", direct.gather, sample=samples.star),
    Algorithm("gather", "tree", tree.gather, tree.largest_subtree, sample=samples.branch),
    Algorithm("reduce_scatter", "direct", direct.reduce_scatter, rounds_once=True),
    Algorithm("reduce_scatter", "ring", ring.reduce_scatter),
    Algorithm(
        "reduce_scatter",
        "halving",
        halving.reduce_scatter,
        halving.reduce_scatter_width,
        sample=samples.cube,
    ),
    Algorithm("scatter", "direct", direct.scatter, sample=samples.star),
    Algorithm("scatter", "tree", tree.scatter, tree.largest_subtree, sample=samples.branch),
    Algorithm("alltoall", "direct", direct.alltoall),
    Algorithm("alltoall", "bruck", bruck.alltoall, bruck.alltoall_width, relays_counts=True),
    Algorithm("barrier", "direct", direct.barrier),
    Algorithm("barrier", "dissemination", dissemination.barrier),
)
_FLAT = {(each.collective, each.name): each for each in _BUILT_IN}
_BY_HOST = (
    TwoLevel("two_level", _FLAT["allreduce", "ring"], on_rails=True),
    TwoLevel("two_level_tree", _FLAT["allreduce", "tree"]),
    TwoLevel("two_level", _FLAT["reduce", "chain"]),
    TwoLevel("two_level_tree", _FLAT["reduce", "tree"]),
    TwoLevel("two_level", _FLAT["broadcast", "chain"]),
    TwoLevel("two_level_tree", _FLAT["broadcast", "tree"]),
    Algorithm("broadcast", "multicast", multicast.broadcast, sample=multicast.sample, by_host=True),
    TwoLevel("two_level", _FLAT["allgather", "ring"], on_rails=True),
    Algorithm("allgather", "multicast", multicast.allgather, sample=multicast.sample, by_host=True),
    TwoLevel("two_level", _FLAT["reduce_scatter", "ring"], on_rails=True),
)


def names(collective: str, *, by_host: bool = False) -> tuple[str, ...]:
    """The names of a collective's flat built-ins, or of those that depend on the hosts."""
    collective_named(collective)
    family = _BY_HOST if by_host else _BUILT_IN
    return tuple(each.name for each in family if each.collective == collective)


def find(collective: str, name: str) -> Algorithm:
    """A built-in algorithm. Raises `UsageError`, with the valid names, if there is none."""
    for algorithm in (*_BUILT_IN, *_BY_HOST):
        if (algorithm.collective, algorithm.name) == (collective, name):
            return algorithm
    valid = ", ".join(names(collective) + names(collective, by_host=True))
    raise UsageError(f"{collective} has no algorithm {name!r}; choose from {valid}")
