"""Ranks that are late, stopped or cut off."""

import signal
import socket
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import logged_warnings

import plait


@pytest.mark.parametrize("absent", [[0], [1, 3]], ids=str)
@pytest.mark.thinned
def test_a_timeout_names_the_absent_and_their_last_call(launch, transport, absent):
    def work(g):
        with logged_warnings() as warnings:
            started = time.monotonic()
            with raises(plait.Timeout, "broadcast", ranks=absent) as first:
                g.allreduce(np.ones(3), algorithm="ring", timeout=1)
        assert time.monotonic() - started > 0.5
        [warning] = warnings
        assert all(fact in warning for fact in ["broadcast", *(f"rank {r}" for r in absent)])
        with raises(plait.Timeout, ranks=absent) as again:
            g.barrier()
        assert str(again.value) == str(first.value)

    job = launch(4, transport)
    job.run(lambda g: g.broadcast(np.ones(3)))
    job.run(work, ranks=job.without(*absent))


def test_one_ranks_timeout_ends_the_wait_of_all(launch, transport):
    def work(g):
        with raises(plait.Timeout, ranks=[1]):
            g.barrier(timeout=None if g.rank else 0.5)
            assert g.rank == 1  # the others did enter that one, so it may outrun the news
            g.barrier()

    job = launch(3, transport)
    job.run(work, ranks=[0, 2])
    job.run(work, ranks=[1])


@pytest.mark.parametrize("count", [1, 2**20])
@pytest.mark.thinned
def test_a_stopped_rank_is_named_as_unresponsive(launch, transport, count):
    def work(g):
        with raises(plait.Timeout, "unresponsive", ranks=[1]):
            while True:
                g.allreduce(np.zeros(count, "float32"), timeout=1)

    job = launch(3, transport)
    job.run(assert_usable)
    job.start(work)
    time.sleep(0.05)
    job.signal(1, signal.SIGSTOP)
    job.results([0, 2])


def test_a_rank_that_is_only_slow_costs_one_warning(launch, transport):
    def work(g):
        with logged_warnings() as warnings:
            assert_usable(g)
            assert not warnings
            if g.rank == 1:
                g.recv(np.ones(1), 0)
            request = g.allreduce(np.ones(1), timeout=3, async_op=True)
            if g.rank == 0:
                with raises(plait.Timeout):
                    request.wait(1.6)
                g.send(np.ones(1), 1)
            assert request.wait() == 2
        assert_usable(g)
        return warnings

    [warning], none = launch(2, transport).run(work)
    assert "rank 1" in warning
    assert not none


def test_the_groups_timeout_is_the_default(launch):
    def work(g):
        with raises(plait.Timeout, ranks=[1]):
            g.barrier(async_op=True).wait()

    launch(2, timeout=1.5).run(work, ranks=[0])


def test_a_host_that_drops_off_the_network_is_named(launch, network):
    def name_host(_, rank):
        socket.sethostname(["near", "far"][rank // 2])

    def work(g):
        lost, host = ([2, 3], "far") if g.rank < 2 else ([0, 1], "near")
        with raises((plait.Timeout, plait.PeerError), host, ranks=lost):
            while True:
                g.allreduce(np.zeros(1000), timeout=1)
        survivors = g.shrink(timeout=1)
        assert_usable(survivors)
        return list(survivors.parent_ranks)

    job = launch(4, "mixed", join=False)
    for rank in range(4):
        job.run(name_host, rank, ranks=[rank])
    job.start_joining()
    job.results()
    job.run(assert_usable)
    job.start(work)
    network.unplug()
    assert job.results() == [[0, 1], [0, 1], [2, 3], [2, 3]]
