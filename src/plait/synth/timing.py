"""Turns packed trees into the steps of a timetable: few steps, or few rounds."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from plait.schedule.timetable import Beat, Send
from plait.synth.fabric import Fabric
from plait.synth.forest import Route
from plait.synth.packing import Demand, check_time, passes
from plait.synth.problem import Leg, Steps
from plait.synth.trees import Parents, depths_in
from plait.topology.widths import Pair, Widths

_HOP_ROUNDS = (1.0, 8.0)  # what a level of depth is taken to cost, for few rounds and few steps


def timings(leg: Leg, chunks: int, least_rounds: float, deadline: float) -> Iterator[Steps]:
    widths = leg.widths
    fabric = Fabric.of(widths.topology())
    demands = [Demand(n, before, frozenset(), after) for n, (before, after) in leg.pieces.items()]
    for rounds in _HOP_ROUNDS:
        goal, hop = least_rounds / widths.unit, rounds / widths.unit
        *_, packing = passes(fabric, demands, chunks, goal=goal, hop=hop, deadline=deadline)
        if steps := by_levels(widths, chunks, packing.routes):
            yield steps
            trees = {address: r.outward for address, r in _addressed(chunks, packing.routes)}
            yield _in_few_rounds(widths, trees, deadline)


def by_levels(widths: Widths, chunks: int, routes: Iterable[Route]) -> Steps | None:
    """A step for each level of the trees. None if they use a link that has no width."""
    steps: dict[int, list[Send]] = defaultdict(list)
    for address, (_, roots, inward, outward) in _addressed(chunks, routes):
        depths = depths_in(inward, roots)
        for rank, parent in inward.items():
            steps[-depths[rank]].append(Send(address, rank, parent))
        depths = depths_in(outward, roots)
        for rank, parent in outward.items():
            steps[depths[rank]].append(Send(address, parent, rank))
    if any(send[1:] not in widths.links for sends in steps.values() for send in sends):
        return None
    return tuple(_beat(widths, sends) for _, sends in sorted(steps.items()))


def _addressed(chunks: int, routes: Iterable[Route]) -> Iterator[tuple[int, Route]]:
    parts = Counter[int]()
    for route in routes:
        yield route.piece * chunks + parts[route.piece], route
        parts[route.piece] += 1


def _beat(widths: Widths, sends: list[Send]) -> Beat:
    return Beat(widths.rounds_for(send[1:] for send in sends), tuple(sends))


def _in_few_rounds(widths: Widths, trees: dict[int, Parents], deadline: float) -> Steps:
    """The chunk with the farthest to go is first, and then that behind the busiest switch."""
    following: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    ready: dict[Pair, list[tuple[int, int]]] = defaultdict(list)
    for address, tree in trees.items():
        heights: Counter[int] = Counter()
        for far, near in reversed(tree.items()):
            heights[near] = max(heights[near], heights[far] + 1)
            if near in tree:
                following[address, near].append((-heights[far], far))
            else:
                heapq.heappush(ready[near, far], (-heights[far], address))
    owed = widths.loads((near, far) for tree in trees.values() for far, near in tree.items())
    limits, passed = widths.limits, widths.passed

    def urgency(pair: Pair) -> tuple[int, float, int]:
        backlog = sum([owed[at] / limits[at].width for at in passed[pair][1:]])
        return ready[pair][0][0], -backlog, (pair[1] - pair[0]) % widths.size

    steps: list[list[Send]] = []
    arrived: set[tuple[int, int]] = set()
    while ready:
        check_time(deadline)
        room, sends = [limit.width for limit in limits], []
        for pair in sorted(ready, key=urgency) if widths.switches else list(ready):
            for _ in range(min(len(ready[pair]), *[room[at] for at in passed[pair]])):
                sends.append(Send(heapq.heappop(ready[pair])[1], *pair))
                for at in passed[pair]:
                    room[at] -= 1
                    owed[at] -= 1
            if not ready[pair]:
                del ready[pair]
        for address, _, near in sends:
            for priority, far in following.get((address, near), ()):
                heapq.heappush(ready[near, far], (priority, address))
        # A round joins the step before it unless it forwards what that step brings.
        if not steps or any(send[:2] in arrived for send in sends):
            steps.append([])
            arrived = set()
        steps[-1] += sends
        arrived.update((address, far) for address, _, far in sends)
    return tuple(_beat(widths, sends) for sends in steps)
