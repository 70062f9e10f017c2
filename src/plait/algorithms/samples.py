"""The few ranks whose programs stand for those of a large group, with the root at rank 0.

The cost model prices these, and the tests hold the result to the price of all ranks.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from plait.algorithms.hypercube import cube_size


class Sample(NamedTuple):
    ranks: Sequence[int]
    mates: Literal["shifted", "mirrored", "idle"]
    """What the other ranks of a sampled rank's host do: the same with peers at the same distances,
    the same with peers on the same hosts, or nothing that matters."""
    others_are_ahead: bool = False
    """Whether what the other ranks send has always arrived by the time that it is needed."""
    stretch: float = 1
    """How many times longer the group's chain of rounds is than the sample's."""
    most_alike: int = sys.maxsize
    """At most this many ranks of a host mirror the sampled one's messages to other hosts."""


Sampler = Callable[[tuple[int, ...]], Sample]
"""It takes each rank's host."""


def shifted(hosts: Sequence[int]) -> Sample:
    return Sample([0], "shifted")


def pair(hosts: Sequence[int]) -> Sample:
    """All ranks but the root are alike."""
    return Sample([0, len(hosts) - 1], "shifted")


def ends(hosts: Sequence[int]) -> Sample:
    """Ranks send upwards only. The middle one stands for those that both send and receive."""
    return Sample([0, len(hosts) // 2, len(hosts) - 1], "shifted")


def star(hosts: Sequence[int]) -> Sample:
    return Sample([0, len(hosts) - 1], "idle")


def cube(hosts: Sequence[int]) -> Sample:
    size = len(hosts)
    return Sample([0] if size == cube_size(size) else [0, cube_size(size)], "mirrored")


def branch(hosts: Sequence[int]) -> Sample:
    """The way from the root to the deepest leaf of a binomial tree."""
    size = len(hosts)
    leaf = max(cube_size(size) - 1, size - 1, key=lambda rank: (rank.bit_count(), rank))
    path = {leaf >> bits << bits for bits in range(size.bit_length() + 1)}
    return Sample(sorted(path), "idle", others_are_ahead=True)


def line(hosts: Sequence[int]) -> Sample:
    """A stretch of a chain that crosses from one host to the next."""
    size, per_host = len(hosts), hosts.count(0)
    hops = min(max(per_host, 2), 16, size - 2)
    first = max(1, min(per_host - hops // 2, size - 1 - hops))
    return Sample(range(first, first + hops + 1), "idle", True, (size - 1) / hops)
