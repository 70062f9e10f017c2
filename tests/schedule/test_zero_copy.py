"""The proof that receivers may read the sender's array, and changes that must break it."""

import random

import pytest

from plait.algorithms import find, names
from plait.cost.candidate import BuiltIn
from plait.schedule import Schedule, effort
from plait.schedule.collectives import COLLECTIVES

FLAT = [find(collective, name) for collective in COLLECTIVES for name in names(collective)]


def claims(function, collective="allgather", size=2):
    proof = Schedule.build(function, collective, size).proof
    return proof.zero_copy, proof.zero_copy_in_place


def rewriting(reply, *, early=False, lane=0):
    """Rank 0 sends half of its block once more, and writes it again after the others' replies."""

    def allgather(p):
        p.cut(2)
        p.copy(p.input, p.output.block(p.rank), to=p.others())
        for peer in p.others():
            p.recv(peer, p.output.block(peer.rank))
        p.phase()
        if p.rank == 0:
            p.send(p.output[0], p.others())
            for peer in p.others(1):
                if (number := reply(peer.rank)) is None:
                    p.wait(peer)
                else:
                    p.recv(peer, p.scratch(p.output[number]))
            p.recv(p.peer(1, 2), p.output[0])
            return
        if p.rank == 1:
            p.send(p.output[0], p.peer(0, 2))
        if not early:
            p.recv(0, p.scratch(p.output[0]))
        p.lane(lane)
        number = reply(p.rank)
        p.signal(p.peer(0, 1)) if number is None else p.send(p.output[number], p.peer(0, 1))
        if early:
            p.recv(0, p.scratch(p.output[0]))

    return allgather


def test_a_reply_as_long_as_the_chunk_shows_that_it_was_read():
    assert claims(rewriting(lambda rank: 0), size=3) == (True, True)


@pytest.mark.parametrize(
    "mutant",
    [
        pytest.param(
            rewriting(lambda rank: 0, early=True), id="the reply comes before the reading"
        ),
        pytest.param(rewriting(lambda rank: 0, lane=1), id="the reply is in another lane"),
        pytest.param(rewriting(lambda rank: None), id="later slices have no signal"),
        pytest.param(rewriting(lambda rank: 1), id="the reply is a shorter chunk"),
        pytest.param(rewriting(lambda rank: 2), id="the reply is shorter for some counts"),
        pytest.param(rewriting(lambda rank: 0 if rank == 1 else None), id="one of two replies"),
    ],
)
def test_no_other_reply_does(mutant):
    assert Schedule.build(mutant, "allgather", 3).proof.uneven
    assert claims(mutant, size=3) == (False, False)


def test_another_ranks_chunk_serves_as_a_reply_where_counts_are_even():
    def even_only(p):
        rewriting(lambda rank: 2)(p)
        p.phase()
        p.reduce(p.output.block(0), into=p.scratch(p.output.block(1)), like=p.output.block(1))

    proof = Schedule.build(even_only, "allgather", 3).proof
    assert proof.zero_copy and not proof.uneven


def exchange(through=None, chunks=1):
    def allreduce(p):
        p.cut(chunks)
        sent = {None: p.input, "output": p.output, "scratch": p.scratch(p.input)}[through]
        if through:
            p.copy(p.input, sent)
        p.send(sent, p.rank + 1)
        p.reduce(p.input, p.rank + 1, into=p.output)

    return allreduce


def test_only_chunks_of_the_callers_count():
    assert claims(exchange(), "allreduce") == (True, False)
    assert claims(exchange("output"), "allreduce") == (False, False)
    assert claims(exchange("scratch"), "allreduce") == (True, True)
    assert claims(exchange("output", chunks=2), "allreduce") == (False, False)


@pytest.mark.parametrize("in_one_phase", [False, True])
def test_a_stored_message_is_sent_from_its_target_until_the_phase_ends(in_one_phase):
    def broadcast(p):
        for turn in range(2):
            if turn and not in_one_phase:
                p.phase()
            if p.rank == 0:
                p.copy(p.input, p.output, to=1)
            else:
                p.recv(p.rank - 1, p.output, to=[2] if p.rank == 1 else [])

    assert claims(broadcast, "broadcast", 3) == (not in_one_phase, not in_one_phase)


def test_a_proof_that_is_too_hard_refuses_no_file():
    with effort.limited(8, "too hard"):
        assert not effort.if_affordable(lambda: effort.spend(9) is None)
        assert effort.if_affordable(lambda: effort.spend(1) is None)
        effort.spend(8)


@pytest.mark.parametrize(
    "algorithm",
    [each for each in FLAT if each.traits.follows_a_ring],
    ids=lambda each: f"{each.collective}-{each.name}",
)
def test_laid_rings_are_as_declared(algorithm):
    draw = random.Random(0)
    for size in range(2, 14):
        order = tuple(draw.sample(range(size), size))
        root = draw.randrange(size) if COLLECTIVES[algorithm.collective].rooted else 0
        proof = BuiltIn(algorithm, size, root, order).schedule().proof
        assert proof.zero_copy == algorithm.zero_copy
        assert proof.zero_copy_in_place == algorithm.zero_copy_in_place
