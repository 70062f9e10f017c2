"""Ctrl-C and abort() end any wait."""

import signal
import threading

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import signal_after, until

import plait

COLLECTIVE_WAITS = {
    "barrier": lambda g: g.barrier(),
    "allreduce": lambda g: g.allreduce(np.ones(10**6)),
    "split": lambda g: g.split(0),
}
WAITS = COLLECTIVE_WAITS | {
    "request": lambda g: g.barrier(async_op=True).wait(),
    "recv": lambda g: g.recv(np.ones(1), 1),
    "send": lambda g: g.send(np.ones(10**7), 1),
    "shrink": lambda g: g.shrink(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.thinned
def test_ctrl_c_ends_a_wait(launch, transport, wait):
    def interrupted(g):
        with raises(KeyboardInterrupt):
            signal_after(0.3, signal.SIGINT)
            WAITS[wait](g)

    def told(g):
        with raises(plait.PeerError, ranks=[0]):
            g.barrier()
            assert wait == "barrier"  # rank 0 did enter that one, so it may outrun the news
            g.barrier()

    job = launch(2, transport)
    job.run(interrupted, ranks=[0])
    if wait in COLLECTIVE_WAITS:
        job.run(told, ranks=[1])


def test_a_signal_whose_handler_returns_does_no_harm(launch, transport):
    def work(g):
        if g.rank == 0:  # only its handler lets rank 1 arrive
            signal.signal(signal.SIGUSR1, lambda *_: g.send(np.ones(1), 1))
            signal_after(0.1, signal.SIGUSR1)
        else:
            g.recv(np.ones(1), 0)
        g.barrier()
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        for _ in range(5):
            assert_usable(g)
        signal.setitimer(signal.ITIMER_REAL, 0)

    launch(2, transport).run(work)


@pytest.mark.parametrize("wait", [name for name in WAITS if name != "shrink"])
@pytest.mark.thinned
def test_abort_from_another_thread_ends_the_waits_of_all(launch, transport, wait):
    def work(g):
        if g.rank == 0:
            threading.Timer(0.1, g.abort).start()
        with raises(plait.PeerError, "aborted", ranks=[0]):
            WAITS[wait](g)
        with raises(plait.PeerError, "aborted", ranks=[0]):
            g.barrier()

    launch(3, transport).run(work, ranks=[0, 2])


def test_after_abort_other_groups_work_and_shrink_makes_a_new_one(launch, transport):
    def work(g):
        sub = g.split(0)
        g.barrier()
        if g.rank == 1:
            sub.abort()
        with raises(plait.PeerError, "aborted", ranks=[1]):
            sub.allreduce(np.ones(10**6))
        assert_usable(g)
        renewed = sub.shrink()
        assert renewed.size == 3
        assert_usable(renewed)

    launch(3, transport).run(work)


def test_ctrl_c_before_a_call_reaches_the_engine_is_an_interruption_too(launch):
    class Interrupting:
        def __dlpack__(self, **_):
            raise KeyboardInterrupt

    def work(g):
        if g.rank == 0:
            with raises(KeyboardInterrupt):
                g.allreduce(Interrupting())
        else:
            with raises(plait.PeerError, "interrupted", ranks=[0]):
                g.allreduce(np.ones(1))

    launch(2).run(work)


@pytest.mark.parametrize("second", ["thread", "signal handler"])
@pytest.mark.thinned
def test_two_collectives_that_block_at_once_break_the_group(launch, transport, second):
    def both(g):
        refusals = []

        def intrude(*_):
            with raises(plait.UsageError, "another thread", "subgroup") as caught:
                g.allreduce(np.full(1, 100.0))
            refusals.append(caught)

        signal.signal(signal.SIGUSR1, intrude)
        timer = threading.Timer(0.3, intrude)
        timer.start() if second == "thread" else signal_after(0.3, signal.SIGUSR1)
        with raises(plait.PeerError, "another thread", ranks=[0]):
            g.allreduce(np.ones(1))
        until(lambda: refusals)

    def late(g):
        with raises(plait.PeerError, "another thread", ranks=[0]):
            # Rank 0's first call has sent its part, which may outrun the news.
            assert g.allreduce(np.full(1, 2.0)) == 3
            g.allreduce(np.full(1, 100.0))

    job = launch(2, transport)
    job.run(both, ranks=[0])
    job.run(late, ranks=[1])
