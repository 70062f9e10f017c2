"""The builder writes the steps that an algorithm describes, and refuses what it cannot."""

import pytest

from plait.errors import ScheduleError
from plait.schedule import Builder, Schedule
from plait.schedule.steps import Buffer, Peer, Position, Repeat, Run, Step

INPUT, OUTPUT, SCRATCH = Buffer


@pytest.fixture
def p():
    return Builder("alltoall", rank=1, size=4)


def steps(p):
    program = p.program()
    return program.unroll(program.phases[0][0])


def numbers(chunks):
    return [chunk.number for chunk in chunks]


def test_spans_wrap_join_and_slice(p):
    p.cut(2)
    p.send(p.input[-1:2], 0)
    p.send(p.input.block(5), 0)
    p.send((p.input[6:10] + p.input[4])[3:6], 0)
    assert [numbers(step.like) for step in steps(p)] == [[7, 0, 1], [2, 3], [1, 4, 6]]
    assert p.program().phases[0][0][2].like[0] == Run(INPUT, 1)


def test_adjacent_spans_become_one_run(p):
    assert p.join(p.input[i] for i in range(3)).runs == (Run(INPUT, 0, 3),)


def test_scratch_remembers_its_lengths_and_is_reused_by_the_next_phase(p):
    p.scratch(p.input[0])
    scratch = p.scratch(p.output[3:5])
    p.recv(0, scratch[1])
    p.recv(0, scratch[1].holding(p.input[2]))
    p.phase()
    assert p.scratch(p.input[0]).runs == (Run(SCRATCH, 0),)
    assert [step.into for step in steps(p)] == [((SCRATCH, 2),)] * 2
    assert [step.like for step in steps(p)] == [((OUTPUT, 0),), ((INPUT, 2),)]
    assert p.program().lengths == (4, 4, 3)


def test_a_repeat_is_stored_once(p):
    for i in p.repeat(3):
        p.send(p.input[p.rank - i], 2 * i + 5)
    moving = (Run(INPUT, 1, 1, 3),)
    step = Step((moving,), to=(Peer(1, 0, 2),), like=moving)
    assert p.program().phases == (((Repeat(3, (step,)),),),)


def test_a_repeat_moves_through_scratch(p):
    p.scratch(p.input[0])
    scratch = p.scratch(p.output[2:5])
    for i in p.repeat(3):
        p.recv(0, scratch[2 - i])
    assert [numbers(step.into + step.like) for step in steps(p)] == [[3, 0], [2, 3], [1, 2]]


def test_marks_count_unrolled_steps_and_bind_one_step(p):
    for i in p.repeat(3):
        p.send(p.input[i], 0)
    mark = p.mark()
    p.lane(1)
    p.after(mark)
    p.signal(2)
    p.signal(2)
    assert [step.after for step in p.program().phases[0][1]] == [(Position(0, 2),), ()]


def test_nothing_is_written_for_no_turns_or_no_peers(p):
    for i in p.repeat(0):
        p.send(p.input[i], 0)
    p.send(p.input, [])
    p.signal([])
    p.wait([])
    assert steps(p) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p: (p.input, p.cut(2)), "must come before"),
        (lambda p: p.cut(0), "at least one chunk"),
        (lambda p: p.input[0:5], "cannot take 5 chunks"),
        (lambda p: p.input[:-1], "cannot take -1 chunks"),
        (lambda p: p.input[::2], "no stride"),
        (lambda p: p.copy(p.input, p.output[0]), "same number of chunks"),
        (lambda p: p.send(p.input[0:0], 1), "one or more"),
        (lambda p: p.recv(1, to=2), "needs like="),
        (lambda p: p.scratch(p.input).holding(p.input[0]), "cannot hold"),
        (lambda p: [p.input[:i] for i in p.repeat(2)], "one length on every turn"),
        (lambda p: [i == 0 for i in p.repeat(2)], "all turns at once"),
        (lambda p: [p.scratch(p.input)[3 + i] for i in p.repeat(2)], "must stay within"),
        (lambda p: [j for _ in p.repeat(2) for j in p.repeat(2)], "another repeat"),
        (lambda p: [p.lane(1) for _ in p.repeat(2)], "a change of lane"),
        (lambda p: next(p.repeat(2)), "a break"),
        (lambda p: p.signal(list(p.repeat(2))), "outside its loop"),
        (lambda p: p.lane(-1), "no lane -1"),
        (lambda p: p.mark(), "no step to mark"),
        (lambda p: p.after(Position(0, 0)), "must be followed by a step"),
    ],
)
def test_misuse(function, message):
    with pytest.raises(ScheduleError, match=f"^rank 0: .*{message}"):
        Schedule.build(function, "alltoall", 4)
