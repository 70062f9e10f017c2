"""The cables of the usual networks. Each goes both ways."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from plait.errors import UsageError
from plait.topology.parts import Node

Cable = tuple[Node, Node, str]
"""Its ends, and the option that gives its bandwidth."""


def grid(sides: Sequence[int], *, wraps: bool) -> Iterator[Cable]:
    """A mesh, or a torus. The last side counts fastest."""
    for axis, side in enumerate(sides):
        stride = math.prod(sides[axis + 1 :])
        for rank in range(math.prod(sides) if side > 1 else 0):
            if (rank // stride + 1) % side:
                yield rank, rank + stride, "link"
            elif wraps and side > 2:
                yield rank, rank - (side - 1) * stride, "link"


def rails(boxes: int, ranks: int, count: int | None = None) -> Iterator[Cable]:
    """A switch in each box, and one for each rail. The ranks of a box take the rails in turn."""
    if (count := count or ranks) > ranks:
        raise UsageError(f"a box of {ranks} ranks has at most {ranks} rails, not {count}")
    for rank in range(boxes * ranks):
        yield rank, f"box{rank // ranks}", "box"
        if boxes > 1:
            yield rank, f"rail{rank % ranks % count}", "link"


def leaves_and_spines(leaves: int, ranks: int, spines: int | None = None) -> Iterator[Cable]:
    for rank in range(leaves * ranks):
        yield rank, f"leaf{rank // ranks}", "link"
    for leaf in range(leaves):
        yield from ((f"leaf{leaf}", f"spine{each}", "uplink") for each in range(spines or ranks))


def fat_tree(ports: int) -> Iterator[Cable]:
    """Three levels of switches with this many ports: as many pods, and ports³/4 ranks."""
    half, is_odd = divmod(ports, 2)
    if is_odd:
        raise UsageError(f"the switches of a fat tree have an even number of ports, not {ports}")
    for rank in range(ports * half * half):
        yield rank, f"leaf{rank // half}", "link"
    for pod, low, high in itertools.product(range(ports), range(half), range(half)):
        yield f"leaf{pod * half + low}", f"spine{pod * half + high}", "uplink"
        yield f"spine{pod * half + low}", f"core{low * half + high}", "uplink"


def dragonfly(groups: int, routers: int, ranks: int = 1) -> Iterator[Cable]:
    """All routers of a group are joined, and all groups, whose routers take those links in turn."""

    def router(group: int, number: int) -> str:
        return f"router{group}.{number % routers}"

    for rank in range(groups * routers * ranks):
        yield rank, router(*divmod(rank // ranks, routers)), "link"
    for group in range(groups):
        for one, other in itertools.combinations(range(routers), 2):
            yield router(group, one), router(group, other), "link"
    for low, high in itertools.combinations(range(groups), 2):
        yield router(low, high - 1), router(high, low), "uplink"
