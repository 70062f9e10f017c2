"""Survivors agree on a new group."""

import signal
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import die, signal_after

import plait


def shrink_and_use(g, **options):
    survivors = g.shrink(**options)
    assert survivors.parent_ranks[survivors.rank] == g.rank
    g.close()
    assert_usable(survivors)
    return list(survivors.parent_ranks)


@pytest.mark.parametrize("dead", [[0], [2], [0, 1], [0, 1, 3]], ids=str)
@pytest.mark.parametrize("transport", ["shm", "tcp", "mixed", "fabric-rails"])
@pytest.mark.thinned
def test_survivors_get_a_working_group(launch, transport, dead):
    def fail_amid_collectives(g):
        with raises(plait.PeerError):
            while True:
                g.allreduce(np.zeros(300_000))

    job = launch(4, transport)
    survivors = job.without(*dead)
    job.start(fail_amid_collectives)
    time.sleep(0.05)
    for rank in dead:
        job.kill(rank)
    job.results(survivors)
    assert job.run(shrink_and_use, ranks=survivors) == [survivors] * len(survivors)


def test_an_unbroken_group_shrinks_to_all_its_ranks(launch, transport):
    assert launch(3, transport).run(shrink_and_use) == [[0, 1, 2]] * 3


def test_a_rank_that_shrinks_first_waits_for_the_living(launch, transport):
    job = launch(4, transport)
    job.kill(0)
    for rank in (3, 1, 2):
        job.start(shrink_and_use, ranks=[rank])
        time.sleep(0.05)
    assert job.results([1, 2, 3]) == [[1, 2, 3]] * 3


def test_a_stopped_rank_is_left_out(launch, transport):
    job = launch(3, transport)
    job.signal(0, signal.SIGSTOP)
    assert job.run(lambda g: shrink_and_use(g, timeout=1), ranks=[1, 2]) == [[1, 2]] * 2


@pytest.mark.parametrize("second", [1, 4])
@pytest.mark.parametrize("delay", [None, 1e-4, 3e-4, 1e-3, 3e-3])
@pytest.mark.thinned
def test_survivors_agree_when_another_dies_meanwhile(launch, transport, second, delay):
    def work(g):
        with raises(plait.PeerError):
            g.barrier()
        if g.rank == second and delay is None:
            time.sleep(0.05)
            die()
        if g.rank == second:
            signal_after(delay, signal.SIGKILL)
            g.shrink()
            time.sleep(60)
        members, history = list(range(g.size)), []
        while len(history) < 2:
            g = g.shrink()
            members = [members[rank] for rank in g.parent_ranks]
            history.append(members)
            if second not in members:
                break
            with raises(plait.PeerError, ranks=[members.index(second)]):
                g.barrier()
        assert_usable(g)
        return history

    job = launch(5, transport)
    survivors = job.without(0, second)
    job.start(work, ranks=job.without(0))
    job.kill(0)
    histories = job.results(survivors)
    assert histories == [histories[0]] * 3
    assert histories[0][-1] == survivors
