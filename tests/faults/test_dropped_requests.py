"""An asynchronous call that fails is reported, even if nobody waits for it."""

import numpy as np
import pytest
from support.cases import assert_usable
from support.commands import run_python
from support.errors import raises
from support.process import die, until

import plait

EARLIER = "earlier asynchronous call"


def start_a_mismatch(g):
    return g.allreduce(np.ones(4 + g.rank), async_op=True)


@pytest.mark.parametrize("call", ["barrier", "reduce", "close", "with"])
@pytest.mark.thinned
def test_the_next_blocking_call_raises_it_once(launch, transport, call):
    def work(g):
        sub = g.split(0)
        sub.barrier()
        start_a_mismatch(sub)
        with raises(plait.MismatchError, "count=4", "count=5", EARLIER):
            {
                "barrier": sub.barrier,
                "reduce": lambda: sub.reduce(np.ones(1)),
                "close": sub.close,
                "with": lambda: sub.__exit__(None, None, None),
            }[call]()
        if call in ("barrier", "reduce"):
            assert_usable(sub)
        sub.close()

    launch(2, transport).run(work)


def test_an_asynchronous_call_raises_it_and_the_ranks_stay_in_step(launch):
    def work(g):
        request = start_a_mismatch(g)
        if g.rank == 0:
            until(request.done)
            del request
            with raises(plait.MismatchError, EARLIER):
                g.barrier(async_op=True)
        else:
            with raises(plait.MismatchError):
                request.wait()
            with raises(plait.MismatchError, "rank 0", EARLIER):
                g.barrier()
        assert_usable(g)

    launch(2).run(work)


def test_a_request_that_is_held_keeps_its_error(launch):
    def work(g):
        request = start_a_mismatch(g)
        assert_usable(g)
        with raises(plait.MismatchError):
            request.wait()
        del request
        assert_usable(g)
        g.recv(np.ones(1), None, async_op=True)  # `close` cancels it, which is no failure
        g.close()

    launch(2).run(work)


def test_a_standing_receive_is_no_failure_if_its_sender_closes_first(launch, transport):
    def work(g):
        standing = [g.recv(np.ones(1), source, async_op=True) for source in (None, 1)]
        until(lambda: all(request.done() for request in standing))
        standing.clear()
        g.close()

    job = launch(2, transport)
    job.start(work, ranks=[0])
    job.run(lambda g: g.close(), ranks=[1])
    job.results([0])


def test_one_death_is_reported_once(launch):
    def work(g):
        g.barrier()
        if g.rank == 1:
            die()
        for _ in range(3):
            last = g.allreduce(np.ones(4), async_op=True)
            if last.done():
                break
        with raises(plait.PeerError, ranks=[1]):
            last.wait()
        g.close()

    job = launch(2)
    job.start(work)
    job.results([0])


@pytest.mark.parametrize("keeps", ["", "request = "])
def test_the_exit_reports_it_and_fails(tmp_path, keeps):
    (script := tmp_path / "job.py").write_text(
        "import numpy, plait\n"
        "g = plait.init()\n"
        f"{keeps}g.allreduce(numpy.ones(4 + g.rank), async_op=True)\n"
    )
    ran = run_python("-m", "plait", "run", "-n", "2", script)
    assert ran.returncode == 1
    assert "MismatchError" in ran.stderr


def test_spawn_raises_it():
    with raises(plait.MismatchError, EARLIER):
        plait.spawn(lambda g: g.allreduce(np.ones(4 + g.rank), async_op=True) and None, 2)
