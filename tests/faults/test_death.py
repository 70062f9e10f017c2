"""Ranks that are killed, that exit, and that finish."""

import os
import socket
import sys
import time

import numpy as np
import pytest
from support.arrays import values
from support.cases import assert_same, assert_usable
from support.errors import raises
from support.process import die

import plait


def blames(rank):
    return raises(plait.PeerError, socket.gethostname(), "exited", ranks=[rank])


@pytest.mark.parametrize("count", [1, 2**20])
@pytest.mark.parametrize(("size", "victim"), [(2, 0), (3, 1), (5, 4)])
@pytest.mark.unthinned
def test_a_rank_killed_amid_collectives_is_named_by_all(launch, transport, size, victim, count):
    def work(g):
        x = np.ones(count, "float32")
        with blames(victim) as first:
            while True:
                assert g.allreduce(x, op="max", algorithm="ring")[-1] == 1
        with blames(victim) as again:
            g.barrier()
        assert str(again.value) == str(first.value)

    job = launch(size, transport)
    job.start(work)
    time.sleep(0.1)
    job.kill(victim)
    job.results(job.without(victim))


@pytest.mark.parametrize("transport", ["shm", "tcp", "mixed", "fabric-rails"])
@pytest.mark.unthinned
def test_a_death_before_the_first_collective(launch, transport):
    def work(g):
        with raises(plait.PeerError, "exited", ranks=[3]):
            g.broadcast(np.ones(3), root=0)

    job = launch(4, transport)
    job.kill(3)
    job.run(work, ranks=job.without(3))


@pytest.mark.parametrize("leave", [sys.exit, os._exit])
@pytest.mark.thinned
def test_a_rank_that_exits_early_is_named(launch, transport, leave):
    def work(g):
        g.barrier()
        if g.rank == 1:
            time.sleep(0.05)
            leave(0)
        with blames(1):
            g.allreduce(np.ones(3))

    job = launch(3, transport, start="spawn" if leave is sys.exit else "forkserver")
    job.start(work)
    job.results([0, 2])
    assert job.exit_status(1) == 0


@pytest.mark.unthinned
def test_a_rank_that_closes_early_is_named(launch, transport):
    def work(g):
        if g.rank == 1:
            g.close()
        else:
            with raises(plait.PeerError, ranks=[1]):
                g.allreduce(np.ones(3))

    launch(3, transport).run(work)


@pytest.mark.unthinned
def test_a_death_fails_every_pending_request(launch, transport):
    def work(g):
        requests = [g.allreduce(np.ones(count), async_op=True) for count in (1, 10**6, 1)]
        requests += [g.recv(np.ones(1), 1, async_op=True)]
        g.send(np.ones(1), 1)
        for request in requests:
            with blames(1):
                request.wait()
            assert request.done()

    job = launch(2, transport)
    job.start(work, ranks=[0])
    job.run(lambda g: g.recv(np.ones(1), 0), ranks=[1])
    job.kill(1)
    job.results([0])


def test_a_death_harms_only_those_that_need_the_dead(launch, transport):
    def work(g):
        pair = g.split(g.rank // 2)
        g.barrier()
        if g.rank == 3:
            g.recv(np.ones(1), 0)
            die()
        if g.rank == 2:
            with raises(plait.PeerError, "exited") as caught:
                pair.barrier()
            assert caught.value.ranks == [1], "ranks are those of the group that was called"
            return
        if g.rank == 0:
            g.send(np.ones(1), 3)
        with blames(3):
            g.recv(np.ones(1), 3)
        with blames(3):
            g.send(np.ones(10**6), 3)
        g.send(values(g.rank, 3), 1 - g.rank)
        g.recv(x := np.empty(3, "float32"), 1 - g.rank)
        assert_same(x, values(1 - g.rank, 3))
        assert_usable(pair)

    job = launch(4, transport)
    job.start(work)
    job.results([0, 1, 2])


def test_a_receive_from_anyone_fails_when_nobody_is_left(launch, transport):
    def work(g):
        with raises(plait.PeerError, ranks=[1]):
            g.recv(np.ones(1), None)

    job = launch(2, transport)
    job.start(work, ranks=[0])
    job.kill(1)
    job.results([0])


@pytest.mark.parametrize("ending", ["close", "exit"])
@pytest.mark.unthinned
def test_what_a_finished_rank_sent_is_delivered(launch, transport, ending):
    counts = [16, 2_000_001, 16]

    def send(g):
        for count in counts:
            g.send(values(0, count).copy(), 1, async_op=True)
        if ending == "close":
            g.close()
        sys.exit(0)

    def receive(g):
        for count in counts:
            time.sleep(0.15)
            g.recv(x := np.empty(count, "float32"), 0)
            assert_same(x, values(0, count))

    job = launch(2, transport, start="spawn" if ending == "exit" else "forkserver")
    job.start(send, ranks=[0])
    job.run(receive, ranks=[1])
    assert job.exit_status(0) == 0


def test_a_small_message_outlives_its_sender(launch, transport):
    def send(g):
        g.send(values(0, 16), 1)
        g.close()
        sys.exit(0)

    job = launch(2, transport)
    job.start(send, ranks=[0])
    assert job.exit_status(0) == 0
    [x] = job.run(lambda g: (g.recv(x := np.empty(16, "float32"), 0), x)[1], ranks=[1])
    assert_same(x, values(0, 16))


@pytest.mark.parametrize("collective", ["broadcast", "gather", "allreduce"])
@pytest.mark.thinned
def test_a_rank_that_finishes_first_harms_nobody(launch, transport, collective):
    def work(_, settings):
        for count in [1, 500_000] * 3:
            with plait.init(**settings) as g:
                getattr(g, collective)(np.ones(count))

    job = launch(4, transport, join=False)
    job.run(work, job.settings)
