"""The polynomial method: route the chunks, and then pack their sends into rounds."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict

from plait.schedule.timetable import Beat, Send
from plait.synth.problem import Leg, Steps
from plait.synth.routing import Router, Tree, check_time
from plait.topology.widths import Pair, Widths


def solve(leg: Leg, chunks: int, least_rounds: float, pull: float, deadline: float) -> list[Steps]:
    """Two timings of one routing: in few rounds, and in few steps.

    With a `pull` of 1 a tree has the cheapest way to each rank, and near 0 the cheapest links.
    """
    trees = Router(leg, chunks, least_rounds, deadline).route(pull)
    return [_in_few_rounds(leg.widths, trees, deadline), _in_few_steps(leg.widths, trees)]


def _in_few_steps(widths: Widths, trees: dict[int, Tree]) -> Steps:
    steps: dict[int, list[Send]] = defaultdict(list)
    for address, tree in trees.items():
        depths: dict[int, int] = {}
        for far, near in tree.items():
            depths[far] = depths.get(near, 0) + 1
            steps[depths[far]].append(Send(address, near, far))
    return tuple(_beat(widths, sends) for _, sends in sorted(steps.items()))


def _beat(widths: Widths, sends: list[Send]) -> Beat:
    return Beat(widths.rounds_for(send[1:] for send in sends), tuple(sends))


def _in_few_rounds(widths: Widths, trees: dict[int, Tree], deadline: float) -> Steps:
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
