"""Concurrent lanes have no common rounds, so their messages are simulated on the wires."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from plait.cost.loads import Load, Phase, Wire, Wiring
from plait.schedule.collectives import Collective
from plait.schedule.ordering import Event, order_phase
from plait.schedule.steps import Lane, Program, Repeat, Step
from plait.topology import Topology


def overlapped(
    phase: Phase,
    number: int,
    programs: Sequence[Program],
    topology: Topology,
    collective: Collective,
) -> Phase:
    """With the rounds' wires scaled down so that they add up to the time that they really take."""
    by_rounds = sum(
        stage.times * max((load.chunks / w.bandwidth for w, load in stage.wires.items()), default=0)
        for stage in phase.stages
    )
    if not by_rounds:
        return phase
    chunks = {
        (program.rank, lane, at): collective.volume(program.rank, step).chunks
        for program in programs
        for lane, items in enumerate(program.phases[number])
        for at, step in enumerate(_steps(items))
    }
    share = min(_makespan(order_phase(programs, number), chunks, topology) / by_rounds, 1)
    stages = [
        stage._replace(wires={w: Load(m, c * share) for w, (m, c) in stage.wires.items()})
        for stage in phase.stages
    ]
    return phase._replace(stages=stages)


def _steps(lane: Lane) -> Iterator[Step]:
    for item in lane:
        yield from item.steps * item.times if isinstance(item, Repeat) else (item,)


def _makespan(
    events: list[Event], chunks: dict[tuple[int, int, int], float], topology: Topology
) -> float:
    """Seconds for each byte of a chunk, if only wires took time, and served first come first."""
    waiters: dict[Event, list[tuple[Event, bool]]] = defaultdict(list)
    waits, ready = {}, dict.fromkeys(events, 0.0)
    for event in events:
        waits[event] = len(event.follows) + len(event.senders)
        for before in event.follows:
            waiters[before].append((event, False))
        for before in event.senders.values():
            waiters[before].append((event, True))
    wiring = Wiring(topology)
    free: dict[Wire, float] = defaultdict(float)
    due = [(0.0, event.time) for event in events if not waits[event]]
    while due:
        now, at = heapq.heappop(due)
        event = events[at]
        for waiter, is_message in waiters[event]:
            arrival = now
            for wire in wiring.passed_by(event.rank, waiter.rank) if is_message else ():
                free[wire] = (
                    max(free[wire], now)
                    + chunks[event.rank, event.lane, event.number] / wire.bandwidth
                )
                arrival = max(arrival, free[wire])
            ready[waiter] = max(ready[waiter], arrival)
            waits[waiter] -= 1
            if not waits[waiter]:
                heapq.heappush(due, (ready[waiter], waiter.time))
    return max(ready.values(), default=0.0)
