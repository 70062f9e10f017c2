"""The polynomial method: pack a tree for each chunk so that the busiest link carries least.

Each pass lets every tree in turn get cheaper at the present tolls, and the tolls get steeper from
pass to pass. It ends at the bound, or when passes have stopped gaining.
"""

from __future__ import annotations

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from plait.schedule.collectives import Piece
from plait.synth.fabric import Fabric
from plait.synth.forest import Route
from plait.synth.tolls import Tolls
from plait.synth.trees import SpanningTree, Tree

_FIRST_STEEPNESS = 6.0
_LAST_STEEPNESS = 100.0
_GROWTH = 1.4
_PATIENCE = 10  # passes without a gain
_PATIENCE_FOR_DEPTH = 3
_GAIN = 0.998


class OutOfTime(Exception):
    pass


def check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise OutOfTime


class Demand(NamedTuple):
    """A piece is reduced from the `givers` to the `roots`, and copied from them to the `takers`."""

    piece: int
    roots: frozenset[int]
    givers: frozenset[int]
    takers: frozenset[int]


class Packing(NamedTuple):
    routes: list[Route]
    busiest: float
    """The seconds that the busiest link takes for each byte of a chunk."""
    depth: int
    latency: float
    chain: float
    """The seconds that a byte takes down the slowest branch, one hop after the other."""


def passes(
    fabric: Fabric,
    demands: Sequence[Demand],
    trees_each: int,
    *,
    goal: float,
    hop: float,
    deadline: float,
    progress: Callable[[str], None] = lambda _: None,
) -> Iterator[Packing]:
    """Better and better packings.

    `goal` is a `busiest` that cannot be beaten, or 0, and `hop` what a level of depth is worth in
    the same unit.
    """
    tolls, shuffle = Tolls(fabric), random.Random(0).shuffle

    def tree(roots: frozenset[int], ranks: frozenset[int], is_inverted: bool) -> Tree:
        spans = len(roots) == 1 and len(ranks) == fabric.ranks - 1
        return (SpanningTree if spans else Tree)(
            tolls, Piece(roots, ranks), is_inverted=is_inverted
        )

    pairs = [
        (each, tree(each.roots, each.givers, True), tree(each.roots, each.takers, False))
        for _ in range(trees_each)
        for each in demands
    ]
    trees = [t for each, *both in pairs for t, ends in zip(both, each[2:], strict=True) if ends]
    ends = trees_each * sum(len(each.givers) + len(each.takers) for each in demands)
    best, least, idle, steepness = math.inf, math.inf, 0, _FIRST_STEEPNESS
    aim = goal or trees_each / float(fabric.bandwidths.min())
    for count in itertools.count(1):
        tolls.reckon(aim, steepness, hop / aim / ends)
        shuffle(trees)
        for number, each in enumerate(trees):
            check_time(deadline)
            each.improve()
            progress(f"pass {count}, tree {number + 1} of {len(trees)}")
        chains = [
            map(sum, zip(inward.longest_chain(), outward.longest_chain(), strict=True))
            for _, inward, outward in pairs
        ]
        depth, latency, chain = map(max, zip(*chains, strict=True))
        cost = tolls.busiest + hop * depth
        idle = 0 if cost < best * _GAIN else idle + 1
        if cost < best:
            best, least = cost, tolls.busiest
            routes = [Route(*each[:2], a.parents, b.parents) for each, a, b in pairs]
            yield Packing(routes, tolls.busiest, int(depth), latency, chain)
        if least <= goal * (1 + 1e-9):  # only the depth can still gain
            if idle >= _PATIENCE_FOR_DEPTH or best * _GAIN < goal:
                return
        elif idle >= _PATIENCE:
            return
        aim = max(goal, tolls.busiest * (1 - 4 / steepness / _GROWTH))
        steepness = min(steepness * _GROWTH, _LAST_STEEPNESS)
