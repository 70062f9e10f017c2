"""The verifier rejects each kind of broken schedule, and says what holds of a correct one."""

import re

import pytest

from plait.algorithms import find
from plait.errors import ScheduleError
from plait.schedule import Schedule, verify
from plait.schedule.steps import Buffer, Peer, Position, Repeat, Run

INPUT, OUTPUT, SCRATCH = Buffer


def prove(function, collective="allreduce", size=2):
    return verify(Schedule.build(function, collective, size))


def exchange(p):
    p.send(p.input, p.others())
    p.reduce(*(p.input if rank == p.rank else rank for rank in range(p.size)), into=p.output)


def rejected(message, collective="allreduce", size=2):
    """Turn an algorithm into the test that the verifier refuses it with ``message``."""

    def decorate(function):
        def test():
            schedule = Schedule.build(function, collective, size)
            with pytest.raises(ScheduleError, match=re.escape(message)):
                verify(schedule)

        return test

    return decorate


@rejected("rank 0, phase 0, lane 0, step 0: output chunk 0 lacks the contribution of rank 1")
def test_missing_contribution(p):
    p.copy(p.input, p.output)


@rejected("step 2: counts input chunk 0 of rank 0 twice")
def test_doubled_contribution(p):
    exchange(p)
    p.reduce(p.output, p.input, into=p.output)


@rejected("output chunk 0 holds input chunk 0 of ranks 0, 1, not input chunk 0 of rank 0", "scan")
def test_contribution_too_many(p):
    exchange(p)


@rejected("output chunk 1 holds input chunk 0 of rank 0, not input chunk 0 of rank 1", "allgather")
def test_wrong_block(p):
    p.copy(p.input + p.input, p.output)


@rejected("reduces input chunk 0 of rank 0 with input chunk 1 of rank 0", "reduce_scatter")
def test_reducing_different_blocks(p):
    p.reduce(p.input[0], p.input[1], into=p.output)


@rejected("but allgather has no operator", "allgather")
def test_reducing_without_an_operator(p):
    p.send(p.input, p.others())
    p.reduce(p.input, *p.others(), into=p.output[0])


@rejected("rank 0: no step writes output chunk 1", size=1)
def test_unwritten_output(p):
    p.cut(2)
    p.copy(p.input[0], p.output[0])


@rejected("phase 1, lane 0, step 0: reads scratch chunk 0 before it is written", size=1)
def test_scratch_does_not_outlive_its_phase(p):
    scratch = p.scratch(p.input)
    p.copy(p.input, scratch)
    p.phase()
    p.copy(scratch, p.output)


@rejected("input chunk 0 of rank 0 may differ in length from output chunk 1", size=1)
def test_parking_data_in_a_chunk_of_another_length(p):
    p.cut(2)
    p.copy(p.input[0], p.output[1])
    p.copy(p.input, p.output)


@rejected("input chunk 0 of rank 0 may differ in length from input chunk 1", size=1)
def test_like_of_another_length(p):
    p.cut(2)
    p.reduce(p.input[0], into=p.scratch(p.input[0]), like=p.input[1])


@rejected("step 1: source and target overlap at output chunk 1", "allgather")
def test_overlap(p):
    p.copy(p.input + p.input, p.output)
    p.copy(p.output[1:3], p.output)


@rejected("step 0: writes output chunk 0 twice", size=1)
def test_one_target_twice(p):
    p.copy(p.input + p.input, p.output + p.output)


@rejected("writes input chunk 0, but the input is read-only")
def test_writing_the_input(p):
    p.copy(p.input, p.input)


@rejected("rank 1, phase 0, lane 0, step 1: uses output chunk 0, which only the root", "reduce")
def test_buffer_off_the_root(p):
    exchange(p)


@rejected(
    "deadlock: rank 0, phase 0, lane 0, step 0 waits for data like output chunk 0 from rank 1"
)
def test_receiving_first(p):
    p.recv(p.rank + 1, p.output)
    p.send(p.input, p.rank + 1)


@rejected("step 1 has no room to send data like output chunk 2", "allgather", 3)
def test_fused_ring_on_one_channel(p):
    p.copy(p.input, p.output[p.rank], to=p.rank + 1)
    p.recv(p.rank - 1, p.output[p.rank - 1], to=p.rank + 1)
    p.recv(p.rank - 1, p.output[p.rank - 2])


@rejected("lane 0, step 0 comes after rank 0, phase 0, lane 0, step 1", size=1)
def test_waiting_for_a_later_step(p):
    p.after(Position(0, 1))
    p.copy(p.input, p.output)
    p.copy(p.input, p.output)


@rejected("expects data like output chunk 0 from rank 1 on channel 0, which is never sent")
def test_receive_without_a_send(p):
    p.recv(p.rank + 1, p.output)


@rejected("to rank 1 on channel 0, which is never received")
def test_message_across_phases(p):
    p.send(p.input, p.rank + 1)
    p.phase()
    p.reduce(p.input, p.rank + 1, into=p.output)


@rejected("expects a signal, but rank 0, phase 0, lane 0, step 0 sends 2 chunks")
def test_unequal_counts(p):
    p.cut(2)
    p.send(p.input, p.rank + 1)
    p.wait(p.rank + 1)


@rejected("sends to itself")
def test_own_peer(p):
    p.send(p.input, p.rank)


@rejected("receives from rank 1 on channel 0 twice in one step")
def test_one_channel_twice_in_a_step(p):
    p.reduce(p.rank + 1, p.rank + 1, into=p.output)


@rejected("lane 1, step 0: sends to rank 1 on channel 0 as lane 0 does")
def test_one_channel_in_two_lanes(p):
    for lane in range(2):
        p.lane(lane)
        p.signal(p.rank + 1)


@rejected("channel 255 is reserved")
def test_reserved_channel(p):
    p.send(p.input, p.peer(p.rank + 1, 255))


@rejected("rank 0: may leave the barrier before rank 1 enters", "barrier", 3)
def test_barrier_that_only_hears_a_neighbour(p):
    p.signal(p.rank + 1)
    p.wait(p.rank - 1)


@rejected("rank 1: cuts a block into 2 chunks, but rank 0 into 1")
def test_different_cuts(p):
    p.cut(p.rank + 1)


@rejected("rank 1: has 2 phases, but rank 0 has 1")
def test_different_phases(p):
    if p.rank:
        p.phase()


@pytest.mark.parametrize(
    ("first", "second"), [("writes", "reads"), ("reads", "writes"), ("writes", "writes")]
)
def test_lanes_race_unless_ordered(first, second):
    def two_lanes(p, ordered):
        p.copy(p.input, p.output)
        start = p.mark()
        for lane, access in ((1, first), (2, second)):
            p.lane(lane)
            p.after(start)
            if access == "reads":
                p.copy(p.output, p.scratch(p.output))
            else:
                p.copy(p.input, p.output)
            start = p.mark() if ordered else start

    assert not prove(lambda p: two_lanes(p, True), size=1).writes_once
    message = f"lane 2, step 0: race: {second} output chunk 0, which lane 1, step 0 {first}"
    with pytest.raises(ScheduleError, match=message):
        prove(lambda p: two_lanes(p, False), size=1)


def round_trip(p, echo):
    """An allgather in which only a message to rank 1 and back orders two lanes of rank 0."""
    p.cut(2)
    p.copy(p.input, p.output.block(p.rank), to=p.rank + 1)
    p.recv(p.rank + 1, p.output.block(p.rank + 1))
    other = p.peer(p.rank + 1, 1)
    data = None if echo is None else p.output[echo]
    if p.rank == 0:
        p.signal(other) if data is None else p.send(data, other)
        p.lane(1)
        p.wait(other) if data is None else p.recv(other, p.scratch(data))
        p.copy(p.output[0], p.scratch(p.output[0]))
    elif data is None:
        p.wait(other)
        p.signal(other)
    else:
        p.recv(other, to=other, like=data)


@pytest.mark.parametrize("echo", [None, 1])
def test_messages_that_a_slice_may_skip_order_nothing(echo):
    with pytest.raises(ScheduleError, match="race: reads output chunk 0"):
        prove(lambda p: round_trip(p, echo), "allgather")


@pytest.mark.parametrize(("echo", "uneven"), [(0, True), (2, False)])
def test_messages_as_long_as_the_chunk_order_lanes(echo, uneven):
    assert prove(lambda p: round_trip(p, echo), "allgather").uneven == uneven


def test_operand_order_decides_identical_bits():
    def own_first(p):
        p.send(p.input, p.others())
        p.reduce(p.input, *p.others(), into=p.output)

    assert prove(exchange).identical_bits
    assert not prove(own_first).identical_bits


def test_reading_input_after_writing_output_is_not_in_place():
    def receives_into_output(p):
        p.send(p.input, p.rank + 1)
        p.recv(p.rank + 1, p.output)
        p.reduce(p.input, p.output, into=p.output)

    assert not prove(receives_into_output).in_place


def test_a_race_through_the_alias_is_not_in_place():
    def sends_beside_reducing(p):
        p.send(p.input, p.rank + 1)
        p.lane(1)
        p.reduce(p.input, p.rank + 1, into=p.output)

    assert not prove(sends_beside_reducing).in_place


def test_a_copy_onto_the_alias_is_no_write():
    def sends_beside_copying(p):
        p.send(p.input, p.rank + 1)
        p.lane(1)
        p.copy(p.input, p.output[p.rank])
        p.recv(p.rank + 1, p.output[p.rank + 1])

    assert prove(sends_beside_copying, "allgather").in_place


def test_a_reduction_that_is_thrown_away_does_not_round_once():
    def wasteful(p):
        p.send(p.input, p.rank + 1)
        p.reduce(p.input, p.rank - 1, into=p.scratch(p.input))
        exchange(p)

    assert prove(exchange, size=3).rounds_once
    assert not prove(wasteful, size=3).rounds_once


def test_hearing_carries_across_phases():
    def barrier(p):
        for _ in range(2):
            p.signal(p.rank + 1)
            p.wait(p.rank - 1)
            p.phase()

    assert prove(barrier, "barrier", 3).agrees


def first_step(**fields):
    def change(program):
        ((first, *rest),) = program.phases[0]
        return program._replace(phases=(((first._replace(**fields), *rest),),))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (first_step(sources=((Run(INPUT, 1),),)), "input chunk 1 is outside the buffer's 1"),
        (first_step(into=(Run(SCRATCH, 0),)), "scratch chunk 0 is outside the buffer's 0"),
        (first_step(like=(Run(INPUT, 0, 2),)), "a run of input has 1 to 1 chunks, not 2"),
        (first_step(like=(Run(3, 0),)), "there is no buffer 3"),
        (first_step(like=(Run(INPUT, 0),) * 2), "an operand has 1 chunks, but `like` has 2"),
        (first_step(like=()), "has no `like`"),
        (first_step(sources=()), "has data but no source"),
        (first_step(to=()), "neither stores nor sends"),
        (first_step(to=(Peer(2),)), "peer 2 is not one of the ranks 0 to 1"),
        (first_step(to=(Peer(1, 256),)), "channel 256 is not one of 0 to 254"),
        (first_step(after=(Position(1, 0),)), "waits for lane 1, step 0, which does not exist"),
        (
            lambda p: first_step(like=(Run(SCRATCH, 0),))(p._replace(lengths=(1, 1, 1))),
            "`like` must name input or output",
        ),
        (lambda p: p._replace(rank=1), "the program is for rank 1"),
        (lambda p: p._replace(chunks=0), "at least one chunk"),
        (lambda p: p._replace(lengths=(1, 2, 0)), "output has 1 chunks, not 2"),
        (lambda p: p._replace(lengths=(1, 1, -1)), "scratch cannot have -1"),
        (lambda p: p._replace(phases=()), "at least one phase"),
        (lambda p: p._replace(phases=(((Repeat(0, ()),),),)), "at least one turn"),
    ],
)
def test_malformed_programs(change, message):
    first, second = find("allreduce", "direct").schedule(2).programs
    with pytest.raises(ScheduleError, match=f"^rank 0.*{re.escape(message)}"):
        verify(Schedule("malformed", "allreduce", [change(first), second]))
