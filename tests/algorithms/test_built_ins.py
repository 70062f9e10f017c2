"""Every built-in algorithm is proved, and its declarations are held to the proofs."""

import operator
import subprocess
import sys

import pytest

from plait.algorithms import find, names
from plait.cost.overlap import lanes_on_cycles
from plait.errors import UsageError
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.graph import Graph
from plait.schedule.steps import Buffer, Peer, Repeat

BUILT_IN = [find(collective, name) for collective in COLLECTIVES for name in names(collective)]
SIZES = [*range(1, 18), 64]
every_built_in = pytest.mark.parametrize(
    "algorithm", BUILT_IN, ids=lambda each: f"{each.collective}-{each.name}"
)


def data_steps(collective, name, rank, size):
    program = find(collective, name).program(rank, size)
    return program.unroll(program.phases[0][0])


@every_built_in
def test_proved_as_declared(algorithm):
    proofs = []
    for size in SIZES:
        for root in {0, size // 3, size - 1} if COLLECTIVES[algorithm.collective].rooted else {0}:
            schedule = algorithm.schedule(size, root)
            proof = schedule.proof
            assert proof.agrees and proof.identical_bits, (size, root)
            assert proof.in_place == (algorithm.collective != "alltoall"), (size, root)
            assert algorithm.width(size) == schedule.width, (size, root)
            assert schedule.runnable(size - 1) == algorithm.program(size - 1, size, root)
            if declared := algorithm.pipeline(size):
                assert all(map(operator.le, proof.pipeline, declared)), (size, root)
                assert not lanes_on_cycles(Graph(schedule.programs, 0)).any(), (size, root)
            proofs.append(proof)
    for claim in ("uneven", "rounds_once", "writes_once", "zero_copy", "zero_copy_in_place"):
        assert getattr(algorithm, claim) == all(getattr(proof, claim) for proof in proofs), claim


@every_built_in
def test_agreement_lane_only_where_the_data_does_not_agree(algorithm):
    schedule = algorithm.schedule(5, 2)
    bare = tuple(algorithm.program(rank, 5, 2, bare=True) for rank in range(5))
    has_lane = bare != schedule.programs
    assert type(schedule)("bare", algorithm.collective, bare, 2).proof.agrees != has_lane


@every_built_in
def test_a_program_for_a_large_group_is_short(algorithm):
    for size in (1000, 1024):
        lane = [item for phase in algorithm.program(512, size, 7).phases for item in phase[0]]
        steps = sum(len(item.steps) if isinstance(item, Repeat) else 1 for item in lane)
        assert steps <= (7 if algorithm.name in ("ring", "direct", "direct2") else 40)


def test_direct_allreduce_is_one_send_and_one_reduction_in_rank_order():
    send, reduction = data_steps("allreduce", "direct", 2, 4)
    assert send.to == (Peer(3), Peer(0), Peer(1))
    assert reduction.sources == (Peer(0), Peer(1), ((Buffer.INPUT, 0),), Peer(3))


def test_direct_allgather_stores_and_sends_in_one_step():
    first, *receives = data_steps("allgather", "direct", 1, 3)
    assert (first.into, first.to) == (((Buffer.OUTPUT, 1),), (Peer(2), Peer(0)))
    assert [step.sources for step in receives] == [(Peer(0),), (Peer(2),)]


def test_direct_alltoall_copies_between_its_sends_and_receives():
    steps = data_steps("alltoall", "direct", 1, 3)
    assert [step.to for step in steps] == [(Peer(2),), (Peer(0),), (), (), ()]
    assert [step.sources[0] for step in steps[2:]] == [((Buffer.INPUT, 1),), Peer(0), Peer(2)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find("alltoall", "ring"), "no algorithm 'ring'; choose from direct, bruck"),
        (lambda: names("allsum"), "unknown collective 'allsum'; choose from allreduce"),
        (lambda: find("reduce", "tree").program(0, 4, 4), "root 4 is not one of"),
        (lambda: find("reduce", "tree").program(4, 4), "rank 4 is not one of"),
        (lambda: find("reduce", "tree").schedule(0), "at least one rank"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_running_a_built_in_does_not_load_the_verifier():
    code = (
        "import sys, plait.algorithms as a; a.find('reduce', 'tree').program(0, 4);"
        "sys.exit('plait.schedule.verifier' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
