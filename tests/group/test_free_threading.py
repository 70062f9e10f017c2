"""Threads that truly run at once, on a Python without the GIL. With it, they switch often.

PLAIT_TEST_STRESS=20 makes each test twenty times as long.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.errors import raises
from support.job import PATIENCE
from support.process import signal_after, until

import plait

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
ROUNDS = (20 if HAS_GIL else 60) * int(os.environ.get("PLAIT_TEST_STRESS", 1))
THREADS = 4


def together(work, count=THREADS):
    """What `work(index)` returns on each of several threads that start at one moment."""
    assert HAS_GIL or not sys._is_gil_enabled()
    sys.setswitchinterval(1e-5)
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def calls_made(g):
    return g.stats()["calls"]


def assorted_calls(g, seed):
    """Each round's values are its own, so that a result from another thread or round shows."""
    ranks = range(g.size)
    for turn in range(ROUNDS // 4):
        mark = 1000 * seed + turn
        dtype = ["int32", "int64", "float32", "float64"][(seed + turn) % 4]
        x = np.full(1 + 7 ** (turn % 6), mark + g.rank, dtype)
        pending = g.allreduce(x.copy(), async_op=True)
        assert (
            g.allreduce(x, op="max", out=plait.empty(x.shape, dtype)) == mark + g.size - 1
        ).all()
        assert (pending.wait() == mark * g.size + sum(ranks)).all()
        assert g.allgather(x[:1]).tolist() == [mark + rank for rank in ranks]
        objects = g.allgather_object((mark, x))
        assert [(m, y[-1]) for m, y in objects] == [(mark, mark + rank) for rank in ranks]


@pytest.fixture
def pair(launch):
    return launch(2, timeout=PATIENCE / 2)


USE_PLAIT = """
import sys
import numpy as np
import plait, plait.cli, plait.formats, plait.mpi, plait.sharding, scipy.optimize

plait.cli._app()

plait.mpi.COMM_WORLD.Allreduce(np.ones(3), np.ones(3))
with plait.init() as g:
    g.allreduce(plait.zeros(5000, "bfloat16"))
print(getattr(sys, "_is_gil_enabled", lambda: True)())
"""


def test_the_gil_stays_off():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    command = [sys.executable, "-c", USE_PLAIT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{HAS_GIL}\n", "")


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_threads_with_a_subgroup_each(launch, way):
    def work(g):
        subs = [g.split(0) for _ in range(THREADS)]
        together(lambda index: assorted_calls(subs[index], index))

    launch(2, way).run(work)


def test_threads_with_a_job_each(launch):
    def work(_):
        def run(index):
            with plait.init(rank=0, size=1) as g:
                assorted_calls(g, index)

        together(run)

    launch(1, join=False).run(work)


def test_messages_from_several_threads_on_one_group(pair):
    def work(g):
        peer = 1 - g.rank

        def run(tag):
            for turn in range(ROUNDS):
                marks = [1000 * turn + 10 * tag + each for each in range(8)]
                receives = [g.recv(None, peer, tag=tag, async_op=True) for _ in marks]
                for mark in marks:  # these requests are dropped
                    g.send(np.full(3, mark), peer, tag=tag, async_op=True)
                assert [each.wait()[-1] for each in receives] == marks
                g.send_object(marks, peer, tag=tag)
                assert g.recv_object(peer, tag=tag) == marks

        together(run)
        g.barrier()
        g.close()

    pair.run(work)


def test_several_threads_wait_for_the_requests_of_another(pair):
    def work(g):
        count, peer = 5 * ROUNDS, 1 - g.rank
        arrays = [g.recv(None, peer, tag=1, async_op=True) for _ in range(count)]
        objects = [g.recv_object(peer, tag=2, async_op=True) for _ in range(count)]
        sums = [g.allreduce(np.array([turn]), async_op=True) for turn in range(count)]
        for turn in range(count):
            g.send(np.array([turn]), peer, tag=1)
            g.send_object([turn], peer, tag=2)
        got = together(lambda _: [each.wait() for each in (*arrays, *objects, *sums)])
        assert [each[0] for each in got[0]] == [*range(count)] * 2 + [*range(0, 2 * count, 2)]
        assert all(a is b for other in got[1:] for a, b in zip(got[0], other, strict=True))

    pair.run(work)


def test_a_waiter_learns_that_another_thread_has_cancelled(launch):
    def work(g):
        requests = [g.recv(np.empty(1), 0, async_op=True) for _ in range(ROUNDS)]
        turns = threading.Barrier(2, timeout=PATIENCE / 2)

        def run(index):
            for request in requests:
                turns.wait()
                if index:
                    assert request.cancel()
                else:
                    with raises(plait.UsageError, "cancelled"):
                        request.wait()
                    assert request.cancelled()

        together(run, 2)

    launch(1).run(work)


def test_threads_that_misuse_a_group_get_an_error_or_the_right_result(pair):
    def work(g):
        def run(sub):
            try:
                for _ in range(20):
                    assert sub.allreduce(np.ones(3)).tolist() == [2, 2, 2]
            except (plait.UsageError, plait.PeerError) as error:
                assert "another thread" in str(error)

        for _ in range(ROUNDS // 10):
            with g.split(0) as sub:
                together(lambda _, sub=sub: run(sub))
                g.barrier()

    pair.run(work)


def test_a_collective_beside_a_blocked_one_is_refused(pair):
    def work(g):
        with ThreadPoolExecutor(1) as pool:
            blocked = pool.submit(g.barrier)
            until(lambda: calls_made(g) == 1)
            with raises(plait.UsageError, "another thread"):
                g.barrier()
            with raises(plait.PeerError, "another thread"):
                blocked.result()

    pair.run(work, ranks=[0])


def test_close_against_running_calls(launch):
    def work(g):
        def run(sub, index):
            if index == 0:
                until(lambda: calls_made(sub) > 10)
                sub.close()
                return
            with raises(plait.Error, "closed"):
                while True:
                    request = sub.recv(None, 0, tag=index, async_op=True)
                    sub.send(np.array([index]), 0, tag=index)
                    assert request.wait().tolist() == [index]

        for _ in range(ROUNDS // 10):
            together(lambda index, sub=g.subgroup([0]): run(sub, index))  # noqa: B008
        assert g.allreduce(1) == 1

    launch(1).run(work)


def test_the_job_lasts_while_another_thread_closes_its_group(pair, tmp_path):
    has_closed = tmp_path / "closed"

    def work(g):
        sub = g.subgroup([0, 1])
        if g.rank == 1:
            until(has_closed.exists)
            return sub.allreduce(np.ones(3)).tolist()
        request = sub.allreduce(np.ones(3), async_op=True)
        with ThreadPoolExecutor(1) as pool:
            closing = pool.submit(sub.close)  # it waits for the request
            until(lambda: not g._job.is_open(sub._communicator))
            g.close()
            has_closed.touch()
            closing.result()
        return request.wait().tolist()

    assert pair.run(work) == [[2, 2, 2]] * 2


def test_threads_get_distinct_subgroups_and_one_address(launch):
    def work(g):
        made = together(lambda _: [g.subgroup([0]) for _ in range(ROUNDS)])
        assert len({sub._identity for own in made for sub in own}) == THREADS * ROUNDS
        assert len(set(together(lambda _: g.address))) == 1
        together(lambda index: [sub.close() for sub in made[index]])
        assert g.allreduce(1) == 1

    launch(1).run(work)


def test_blocked_threads_hold_up_no_collection_fork_or_ctrl_c(pair):
    def work(g):
        subs = [g.subgroup([0, 1]) for _ in range(4)]
        waits = [
            subs[0].barrier,
            lambda: subs[1].recv_object(1),
            lambda: subs[2].allreduce(np.ones(10**5), async_op=True).wait(),
            lambda: plait.wait_any([request := subs[3].probe(1, async_op=True)]) or request.wait(),
        ]
        with ThreadPoolExecutor(len(waits)) as pool:
            blocked = [pool.submit(wait) for wait in waits]
            until(lambda: all(map(calls_made, subs)))
            gc.collect()
            if (child := os.fork()) == 0:
                with contextlib.suppress(plait.UsageError):
                    subs[0].barrier()
                    os._exit(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            signal_after(0.05, signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                subs[1].recv(np.empty(1), 1, tag=1, async_op=True).wait()
            for sub, call in zip(subs, blocked, strict=True):
                assert not call.done()
                sub.abort()
                with raises(plait.PeerError, "aborted"):
                    call.result()

    pair.run(work, ranks=[0])


def test_mpi_calls_while_other_threads_free_and_change_their_arguments(launch):
    def work(_):
        from plait import mpi

        comms = [mpi.COMM_WORLD.Dup() for _ in range(ROUNDS // 10)]

        def run(comm, spec, index):
            if index == 0:
                for length in range(1, 200):
                    spec[:] = [np.ones(length), 1, mpi.DOUBLE]
                comm.Free()
                return
            out = np.zeros(1)
            with raises(mpi.Exception, "freed"):
                while True:
                    comm.Iallreduce(spec, out).Wait()
                    assert out[0] == 1

        for comm in comms:
            spec = [np.ones(1), 1, mpi.DOUBLE]
            together(lambda index, comm=comm, spec=spec: run(comm, spec, index), 2)

    launch(1, join=False).run(work)
