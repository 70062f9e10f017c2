"""The verifier's short way on arrays never says other than its general passes."""

import random

import pytest
from support.forests import KINDS, forest

from plait.algorithms import find, names
from plait.errors import ScheduleError
from plait.schedule import Schedule
from plait.schedule.agreement import without_last_lane
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import Buffer, Peer, Repeat
from plait.schedule.verifier import prove_on_arrays, prove_step_by_step


def bare(collective, name, size):
    algorithm = find(collective, name)
    programs = algorithm.schedule(size, 1).programs
    if algorithm.needs_agreement:
        programs = map(without_last_lane, programs)
    return Schedule(name, collective, programs, 1)


def changed(chance, step, program):
    """With one field altered. Some alterations do no harm."""

    def runs(old):
        return tuple(
            chance.choice(
                [
                    run._replace(first=chance.randrange(program.lengths[run.buffer] + 1)),
                    run._replace(first=(run.first + program.chunks) % program.lengths[run.buffer]),
                    run._replace(buffer=chance.choice(list(Buffer))),
                    run._replace(length=run.length + 1),
                ]
            )
            for run in old
        )

    def peer(old):
        return old._replace(**{chance.choice(Peer._fields): chance.randrange(program.size)})

    local = [each for each in step.sources if not isinstance(each, Peer)]
    field, value = chance.choice(
        [
            ("sources", tuple(s if isinstance(s, Peer) else runs(s) for s in step.sources)),
            ("sources", tuple(peer(s) if isinstance(s, Peer) else s for s in step.sources)),
            ("sources", (*step.sources, *(local or [step.like]))),
            ("sources", tuple(s for s in step.sources if s not in local)),
            ("sources", step.sources[::-1]),
            ("into", runs(step.into) or step.like),
            ("into", ()),
            ("to", tuple(map(peer, step.to))),
            ("like", runs(step.like)),
        ]
    )
    return step._replace(**{field: value})


def mutant(chance, schedule):
    programs = list(schedule.programs)
    program = chance.choice(programs)
    lanes = [list(lane) for lane in program.phases[0]]
    lane = chance.choice([lane for lane in lanes if lane])
    item = lane.pop(at := chance.randrange(len(lane)))
    if chance.random() < 0.25:
        lane = chance.choice(lanes)
        lane.insert(chance.randint(0, len(lane)), item)
    elif isinstance(item, Repeat):
        lane.insert(at, item._replace(steps=tuple(changed(chance, s, program) for s in item.steps)))
    else:
        lane.insert(at, changed(chance, item, program))
    programs[program.rank] = program._replace(phases=(tuple(map(tuple, lanes)),))
    return Schedule("mutant", schedule.collective, programs, schedule.root)


@pytest.mark.parametrize("collective", sorted(COLLECTIVES.keys() - {"scan", "barrier"}))
def test_both_ways_agree_on_forests_and_their_mutants(collective):
    chance = random.Random(collective)
    schedules = [bare(collective, name, 4) for name in names(collective)]
    schedules = list(filter(prove_on_arrays, schedules))
    if collective in KINDS:
        schedules += (forest(collective, size) for size in (2, 3, 4))
    refused = 0
    for schedule in schedules:
        assert prove_on_arrays(schedule) == prove_step_by_step(schedule)
        for each in (mutant(chance, schedule) for _ in range(30)):
            try:
                proof = prove_step_by_step(each)
            except ScheduleError:
                proof, refused = None, refused + 1
            assert prove_on_arrays(each) in (None, proof), each.programs
    assert refused


def test_a_sum_that_has_one_rank_twice_and_another_never_is_refused():
    def write(p):
        if p.rank == 0:
            p.reduce(p.input, 1, p.peer(1, 1), into=p.output)
        elif p.rank == 1:
            p.send(p.input, [0, p.peer(0, 1)])

    assert prove_on_arrays(Schedule.build(write, "reduce", 3)) is None


def test_lanes_run_ahead_where_a_rank_has_two_with_data():
    assert find("broadcast", "chain").schedule(5).proof.pipeline is None
    assert find("allreduce", "ring").schedule(5).proof.pipeline is None

    def both_ways(p):
        p.cut(2)
        for lane, way in enumerate((1, -1)):
            p.lane(lane)
            to = [(p.rank + way) % p.size] if (p.rank + way) % p.size else []
            p.reduce(p.rank - way if p.rank else p.input[lane], into=p.output[lane], to=to)

    assert Schedule.build(both_ways, "broadcast", 5).proof.pipeline == (4, 2)
