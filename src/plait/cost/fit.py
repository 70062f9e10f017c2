"""Whether a schedule keeps to a topology's links, and in how many rounds."""

from __future__ import annotations

from typing import NamedTuple

from plait.cost.mapping import placement
from plait.errors import ScheduleError
from plait.schedule import Schedule
from plait.schedule.timetable import Beat, Send, Timetable
from plait.topology import Topology
from plait.topology.widths import Widths


class Fit(NamedTuple):
    places: tuple[int, ...] | None
    """Where each of the schedule's ranks goes, if it fits only when they are renumbered."""
    rounds_as_numbered: int | None = None
    """What it would take otherwise; None if it would lack a link, or has no timetable."""


def check_fit(schedule: Schedule, topology: Topology) -> Fit:
    """Raises `ScheduleError` if a link is missing, or too narrow for a timetable."""
    if schedule.size != topology.size:
        raise ScheduleError(f"it has {schedule.size} ranks, and {topology.name} {topology.size}")
    try:
        _check(schedule, topology, tuple(range(schedule.size)))
        return Fit(None)
    except ScheduleError:
        if (places := placement(schedule, topology)) is None:
            raise
    _check(schedule, topology, places)
    widths, steps = Widths.of(topology), schedule.timetable.steps if schedule.timetable else ()
    if not steps or any(pair not in widths.links for step in steps for pair in step.pairs()):
        return Fit(places)
    return Fit(places, sum(widths.rounds_for(step.pairs()) for step in steps))


def _check(schedule: Schedule, topology: Topology, places: tuple[int, ...]) -> None:
    if schedule.timetable:
        _moved(schedule.timetable, places)._replace(widths=Widths.of(topology)).check_capacity()
        return
    for program in schedule.programs:
        steps = (
            step for phase in program.phases for lane in phase for step in program.unroll(lane)
        )
        for peer in (peer for step in steps if step.like for peer in step.to):
            source, target = places[program.rank], places[peer.rank]
            if topology.link(source, target) is None:
                missing = f"{topology.name} has no such link"
                raise ScheduleError(f"rank {source} sends to rank {target}, but {missing}")


def _moved(timetable: Timetable, places: tuple[int, ...]) -> Timetable:
    """Its sends alone: the addresses keep their numbers."""
    steps = (
        Beat(rounds, tuple(Send(address, places[a], places[b]) for address, a, b in sends))
        for rounds, sends in timetable.steps
    )
    return timetable._replace(steps=tuple(steps))
