"""Built-in schedules with one seeded fault are all refused."""

import random

import pytest

from plait.algorithms import find, names
from plait.errors import ScheduleError
from plait.schedule import Schedule, verify
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import Peer, Run, Step


def first_lane(program):
    return next((at for at, lane in enumerate(program.phases[-1]) if lane), 0)


def spelt_out(program):
    """That lane as plain steps, so that a fault can hit one turn of a repeat."""

    def runs(chunks):
        return tuple(Run(*chunk) for chunk in chunks)

    return [
        Step(
            tuple(s if isinstance(s, Peer) else runs(s) for s in step.sources),
            runs(step.into),
            step.to,
            runs(step.like),
        )
        for step in program.unroll(program.phases[-1][first_lane(program)])
    ]


def with_lane(schedule, rank, steps):
    programs = list(schedule.programs)
    *earlier, lanes = map(list, programs[rank].phases)
    lanes[first_lane(programs[rank])] = tuple(steps)
    programs[rank] = programs[rank]._replace(phases=tuple(map(tuple, (*earlier, lanes))))
    return Schedule("mutant", schedule.collective, programs, schedule.root)


def faults(step, program):
    """Replacements for a step, none of which can leave a built-in correct."""

    def shifted(runs):
        return tuple(r._replace(first=(r.first + 1) % program.lengths[r.buffer]) for r in runs)

    yield []
    if step.to:
        yield [step, step]
        yield [step._replace(to=step.to[1:])]
        yield [step._replace(to=(step.to[0]._replace(channel=9), *step.to[1:]))]
    if shifted(step.into) != step.into:
        yield [step._replace(into=shifted(step.into))]
    for position, source in enumerate(step.sources):
        before, after = step.sources[:position], step.sources[position + 1 :]
        yield [step._replace(sources=before + after)]
        yield [step._replace(sources=(*step.sources, source))]
        if not isinstance(source, Peer) and shifted(source) != source:
            yield [step._replace(sources=(*before, shifted(source), *after))]


@pytest.mark.parametrize(
    ("collective", "name"), [(each, name) for each in COLLECTIVES for name in names(each)]
)
def test_mutants_are_refused(collective, name):
    chance = random.Random(f"{collective} {name}")
    for size in (4, 5, 7):
        schedule = find(collective, name).schedule(size, chance.randrange(size))
        assert verify(with_lane(schedule, 0, spelt_out(schedule.programs[0]))) == schedule.proof
        for program in chance.choices(schedule.programs, k=12):
            steps = spelt_out(program)
            position = chance.randrange(len(steps))
            steps[position : position + 1] = chance.choice(list(faults(steps[position], program)))
            with pytest.raises(ScheduleError, match=r"^(deadlock: )?rank \d"):
                verify(with_lane(schedule, program.rank, steps))
