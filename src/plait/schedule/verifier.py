"""Proves that a schedule carries out its collective, for every element count."""

from __future__ import annotations

from typing import NamedTuple

from plait.errors import ScheduleError
from plait.schedule.adasum import Adasum
from plait.schedule.execution import Execution
from plait.schedule.forests import may_be_forest, prove_forest
from plait.schedule.graph import Graph, pipeline_of
from plait.schedule.ordering import order_phase, unheard
from plait.schedule.pipeline import Pipeline, runs_ahead
from plait.schedule.structure import check_programs, check_steps
from plait.schedule.values import Values
from plait.schedule.verifiable import Verifiable
from plait.schedule.weighing import WeighingExecution

_ARRAYS_FROM_RANKS = 32  # below this, setting arrays up takes longer than they save


class Proof(NamedTuple):
    """What else is true of a correct schedule."""

    identical_bits: bool
    """Ranks that are owed the same result compute it by the same expression."""
    in_place: bool
    """It gives the same result when input and output share memory."""
    uneven: bool
    """The collective takes counts, and the schedule is right whatever they are."""
    agrees: bool
    """Every rank hears from all others, so that no agreement lane need be added."""
    rounds_once: bool
    """Every reduction takes raw inputs only, and yields a final value."""
    writes_once: bool
    """No step reduces, and no chunk of output is written twice."""
    zero_copy: bool = False
    """Receivers may read a chunk in the sender's array, if input and output are apart: within a
    phase, no chunk that was sent is written again before every receiver has made its result."""
    zero_copy_in_place: bool = False
    """So they may when input and output share memory."""
    pipeline: Pipeline | None = None
    """Not None if it has lanes that can run ahead of each other across slices."""


def verify(schedule: Verifiable) -> Proof:
    """Prove ``schedule`` correct, or raise a `ScheduleError` that names rank, step and chunk.

    Correct means that every output holds exactly the right contributions, each once, and that
    there is no race, no deadlock and no read of unwritten memory. A timetable must also
    fit its links.
    """
    if schedule.timetable:
        schedule.timetable.check_capacity()
    check_programs(schedule, schedule.definition)
    is_large = schedule.size >= _ARRAYS_FROM_RANKS or runs_ahead(
        schedule.programs, schedule.definition
    )
    return (is_large and prove_on_arrays(schedule)) or prove_step_by_step(schedule)


def prove_on_arrays(schedule: Verifiable) -> Proof | None:
    """None unless the schedule is a correct forest."""
    if not may_be_forest(schedule):
        return None
    programs, collective = schedule.programs, schedule.definition
    try:
        graph = Graph(programs, 0)
    except (ScheduleError, OverflowError):
        return None
    if (forest := prove_forest(schedule, graph)) is None:
        return None
    return Proof(
        identical_bits=True,
        in_place=collective.has_in_place_form,
        uneven=forest.uneven,
        agrees=forest.agrees,
        rounds_once=forest.rounds_once,
        writes_once=not collective.reduces,
        zero_copy=True,
        zero_copy_in_place=collective.has_in_place_form,
        pipeline=pipeline_of(programs, [graph]) if runs_ahead(programs, collective) else None,
    )


def prove_step_by_step(schedule: Verifiable) -> Proof:
    programs, collective = schedule.programs, schedule.definition
    check_steps(schedule, collective)
    first = programs[0]
    phases = [order_phase(programs, phase) for phase in range(len(first.phases))]

    gap = unheard(phases, schedule.size)
    if gap is not None and collective.name == "barrier":
        raise ScheduleError(f"rank {gap[0]}: may leave the barrier before rank {gap[1]} enters")

    values = Values(collective, first.chunks)
    execution: type[Execution] = Execution
    if isinstance(collective, Adasum):
        execution = WeighingExecution
    elif weighing := [event for events in phases for event in events if event.step.action]:
        raise weighing[0].fault(f"{collective.name} has no step like Adasum's")
    apart = execution(schedule, values, in_place=False)
    outputs = apart.run(phases)

    aliased = execution(schedule, values, in_place=True)
    try:
        in_place = collective.has_in_place_form and aliased.run(phases) == outputs
    except ScheduleError:
        in_place = False

    final = {value for output in outputs for value in output}
    uneven = apart.serves_uneven and (aliased.serves_uneven or not in_place)
    graphs = (Graph(programs, phase) for phase in range(len(phases)))
    return Proof(
        identical_bits=len(final) == len({(value.ranks, value.number) for value in final}),
        in_place=in_place,
        uneven=uneven,
        agrees=gap is None,
        rounds_once=all(
            value in final and not any(operand.operands for operand in value.operands)
            for value in apart.reductions
        ),
        writes_once=not apart.reductions and not apart.overwrites_output,
        zero_copy=apart.allows_zero_copy(uneven),
        zero_copy_in_place=in_place and aliased.allows_zero_copy(uneven),
        pipeline=pipeline_of(programs, graphs) if runs_ahead(programs, collective) else None,
    )
