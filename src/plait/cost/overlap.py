"""The price of a schedule with lanes.

They keep to no common rounds, so the first slice's messages are simulated on the wires. If they run
ahead, a round then recurs only if it has a lane that waits, through others, for itself.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from plait.cost import loads, tally
from plait.cost.loads import Phase
from plait.cost.wiring import Load, Wire, Wiring
from plait.schedule.collectives import Collective
from plait.schedule.graph import Flags, Graph, Numbers, grouped
from plait.schedule.steps import Program
from plait.topology import Topology

_WIRES_A_MESSAGE = 4  # one that is spread over many ways is followed where it takes longest


def phases_of(
    programs: Sequence[Program], topology: Topology, collective: Collective, *, zero_copy: bool
) -> list[Phase]:
    graphs = [Graph(programs, number) for number in range(len(programs[0].phases))]
    if zero_copy or collective.in_lockstep or not tally.suits(topology):
        phases = loads.phases_of(programs, topology, collective, False, zero_copy=zero_copy)
    else:
        phases = [tally.tally(graph, topology, collective) for graph in graphs]
    phases = [_overlapped(*each, collective) for each in zip(phases, graphs, strict=True)]
    return phases if collective.in_lockstep else list(map(_run_ahead, phases, graphs))


def _overlapped(phase: Phase, graph: Graph, collective: Collective) -> Phase:
    """With the rounds' wires scaled down so that they add up to the time that they really take."""
    by_rounds = sum(_busiest(stage.wires) for stage in phase.stages)
    if not by_rounds:
        return phase
    chunks = graph.width.tolist()
    if collective.in_lockstep:  # the boxes of a resharding differ in size
        chunks = [each.chunks for each in map(collective.volume, graph.rank.tolist(), graph.steps)]
    share = min(max(_makespan(graph, chunks, phase.wiring), _busiest(phase.wires)) / by_rounds, 1)
    stages = [
        stage._replace(wires={wire: Load(m, c * share) for wire, (m, c) in stage.wires.items()})
        for stage in phase.stages
    ]
    return phase._replace(stages=stages)


def _run_ahead(phase: Phase, graph: Graph) -> Phase:
    is_on_cycle = lanes_on_cycles(graph)[graph.lane] & (graph.width > 0)
    sender, receiver = graph.messages.sender, graph.messages.receiver
    recurring = set(graph.round[sender[is_on_cycle[sender] & is_on_cycle[receiver]]].tolist())
    stages = [stage._replace(recurs=at in recurring) for at, stage in enumerate(phase.stages)]
    return phase._replace(stages=stages)


def _busiest(wires: dict[Wire, Load]) -> float:
    return max((load.chunks / wire.bandwidth for wire, load in wires.items()), default=0)


def lanes_on_cycles(graph: Graph) -> Flags:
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


def _makespan(graph: Graph, chunks: list[float], wiring: Wiring) -> float:
    """Seconds for each byte of a chunk, if only wires took time, and served first come first."""
    count, (before, after) = len(graph.steps), graph.waits()
    ways, way_of_message = _ways(graph, wiring)
    way_of_wait = np.append(way_of_message, np.full(len(graph.follows[0]), -1))
    ways.append([])
    by_step, starts = grouped(before, count)
    waiters, way = after[by_step].tolist(), way_of_wait[by_step].tolist()
    waits = np.bincount(after, minlength=count).tolist()
    ready, free = [0.0] * count, defaultdict[int, float](float)
    due = [(0.0, step) for step in range(count) if not waits[step]]
    while due:
        now, step = heapq.heappop(due)
        for edge in range(starts[step], starts[step + 1]):
            waiter = waiters[edge]
            arrival = ready[waiter] if ready[waiter] > now else now
            for wire, seconds in ways[way[edge]]:
                begins = free[wire]
                free[wire] = ends = (begins if begins > now else now) + chunks[step] * seconds
                if ends > arrival:
                    arrival = ends
            ready[waiter] = arrival
            waits[waiter] -= 1
            if not waits[waiter]:
                heapq.heappush(due, (arrival, waiter))
    return max(ready, default=0.0)


def _ways(graph: Graph, wiring: Wiring) -> tuple[list[list[tuple[int, float]]], Numbers]:
    """Each pair's wires, by number and with a byte's time there; and each message's pair."""
    pairs, which = np.unique(graph.pairs, return_inverse=True)
    numbers: dict[Wire, int] = {}
    ways = []
    for pair in pairs.tolist():
        way = [
            (numbers.setdefault(wire, len(numbers)), share / wire.bandwidth)
            for wire, share in wiring.shares(*divmod(pair, graph.size))
        ]
        ways.append(sorted(way, key=lambda each: -each[1])[:_WIRES_A_MESSAGE])
    return ways, which
