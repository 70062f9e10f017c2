"""The price of lanes that run ahead.

They keep to no common rounds, so the first slice's messages are simulated on the wires. After it, a
round recurs only if it has a lane that waits, through others, for itself.
"""

from __future__ import annotations

import heapq
from collections import defaultdict

import numpy as np

from plait.cost.loads import Load, Phase, Wire, Wiring
from plait.schedule.graph import Flags, Graph, Numbers, grouped

_WIRES_A_MESSAGE = 4  # one that is spread over many ways is followed where it takes longest


def overlapped(phase: Phase, graph: Graph, wiring: Wiring) -> Phase:
    """With the rounds' wires scaled down so that they add up to the time that they really take."""
    by_rounds = sum(_busiest(stage.wires) for stage in phase.stages)
    share = 1.0
    if by_rounds:
        share = min(max(_makespan(graph, wiring), _busiest(phase.wires)) / by_rounds, 1)
    senders = graph.messages.sender[graph.width[graph.messages.sender] > 0]
    recurring = set(graph.round[senders[_on_cycles(graph)[graph.lane[senders]]]].tolist())
    stages = [
        stage._replace(
            wires={wire: Load(m, c * share) for wire, (m, c) in stage.wires.items()},
            recurs=number in recurring,
        )
        for number, stage in enumerate(phase.stages)
    ]
    return phase._replace(stages=stages)


def _busiest(wires: dict[Wire, Load]) -> float:
    return max((load.chunks / wire.bandwidth for wire, load in wires.items()), default=0)


def _on_cycles(graph: Graph) -> Flags:
    """For each lane, whether it lies on a cycle of waits, or between two."""
    before, after = graph.waits()
    recurs = graph.width[before] > 0  # signals go with the first slice only
    recurs[len(graph.messages.sender) :] = True
    first, second = graph.lane[before[recurs]], graph.lane[after[recurs]]
    count = int(graph.lane.max(initial=0)) + 1
    first, second = np.divmod(np.unique((first * count + second)[first != second]), count)
    return _behind_cycles(first, second, count) & _behind_cycles(second, first, count)


def _behind_cycles(first: Numbers, second: Numbers, count: int) -> Flags:
    """The nodes that are left if those without an incoming edge are taken away in turn."""
    by_node, starts = grouped(first, count)
    targets, incoming = second[by_node].tolist(), np.bincount(second, minlength=count).tolist()
    loose = [node for node in range(count) if not incoming[node]]
    for node in loose:  # The list grows.
        for target in targets[starts[node] : starts[node + 1]]:
            incoming[target] -= 1
            if not incoming[target]:
                loose.append(target)
    return np.array(incoming) > 0


def _makespan(graph: Graph, wiring: Wiring) -> float:
    """Seconds for each byte of a chunk, if only wires took time, and served first come first."""
    count, (before, after) = len(graph.steps), graph.waits()
    ways, way_of_message = _ways(graph, wiring)
    way_of_wait = np.append(way_of_message, np.full(len(graph.follows[0]), -1))
    ways.append([])
    by_step, starts = grouped(before, count)
    waiters, way = after[by_step].tolist(), way_of_wait[by_step].tolist()
    waits, widths = np.bincount(after, minlength=count).tolist(), graph.width.tolist()
    ready, free = [0.0] * count, defaultdict[int, float](float)
    due = [(0.0, step) for step in range(count) if not waits[step]]
    while due:
        now, step = heapq.heappop(due)
        for edge in range(starts[step], starts[step + 1]):
            waiter = waiters[edge]
            arrival = ready[waiter] if ready[waiter] > now else now
            for wire, seconds in ways[way[edge]]:
                begins = free[wire]
                free[wire] = ends = (begins if begins > now else now) + widths[step] * seconds
                if ends > arrival:
                    arrival = ends
            ready[waiter] = arrival
            waits[waiter] -= 1
            if not waits[waiter]:
                heapq.heappush(due, (arrival, waiter))
    return max(ready, default=0.0)


def _ways(graph: Graph, wiring: Wiring) -> tuple[list[list[tuple[int, float]]], Numbers]:
    """Each pair's wires, by number and with a byte's time there; and each message's pair."""
    messages = graph.messages
    pairs, which = np.unique(
        graph.rank[messages.sender] * graph.size + graph.rank[messages.receiver],
        return_inverse=True,
    )
    numbers: dict[Wire, int] = {}
    ways = []
    for pair in pairs.tolist():
        way = [
            (numbers.setdefault(wire, len(numbers)), share / wire.bandwidth)
            for wire, share in wiring.shares(*divmod(pair, graph.size))
        ]
        ways.append(sorted(way, key=lambda each: -each[1])[:_WIRES_A_MESSAGE])
    return ways, which
