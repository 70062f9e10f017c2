"""Asynchronous calls."""

import gc
import time
import weakref
from itertools import product

import numpy as np
from numpy.testing import assert_array_equal
from support.arrays import LAYOUTS, total, values
from support.cases import COLLECTIVES, Call, Case, assert_usable, forms
from support.errors import raises
from support.process import until

import plait


def test_many_requests_may_be_awaited_in_any_order(job):
    def work(g):
        cases = [
            Case(name, shape, root=1, algorithm=algorithm, uneven=uneven, async_op=True)
            for name, shape in product(COLLECTIVES, [(3,), (30_001,)])
            for algorithm, uneven in forms(name)
        ]
        calls = [
            Call(g, case._replace(seed=seed, layouts=LAYOUTS[seed % 4 :], out=seed % 3 == 0))
            for seed, case in enumerate(cases)
        ]
        for call in calls:
            call.issue()
        for index in np.random.default_rng(g.rank).permutation(len(calls)):
            calls[index].verify()

    job.run(work)


def test_blocking_and_asynchronous_calls_match_in_the_order_of_issue(job):
    def work(g):
        calls = [
            Call(g, Case(name, (1001,), async_op=(seed + g.rank) % 3 > 0, seed=seed)).issue()
            for seed, name in enumerate(COLLECTIVES * 3)
        ]
        for call in calls:
            call.verify()

    job.run(work)


def test_a_request_finishes_without_being_awaited(job):
    def work(g):
        for count in (1, 1_000_001):
            x = values(g.rank, count).copy()
            request = g.allreduce(x, async_op=True)
            assert isinstance(request, plait.Request)
            until(request.done)
            assert_array_equal(x, total(range(g.size), count))
            assert request.wait() is request.wait() is x
        assert g.barrier(async_op=True).wait() is None

    job.run(work)


def test_a_request_advances_while_its_rank_does_something_else(launch, transport, tmp_path):
    def work(g):
        x = values(g.rank, 3_000_001).copy()
        if g.rank == 0:
            request = g.allreduce(x, async_op=True)
            until((tmp_path / "finished").exists)
            request.wait()
        else:
            g.allreduce(x)
            (tmp_path / "finished").touch()
        assert_array_equal(x, total(range(g.size), x.size))

    launch(2, transport).run(work)


def test_a_wait_that_runs_out_breaks_nothing(launch, transport):
    def work(g):
        x, token = values(g.rank, 5).copy(), np.zeros(1)
        if g.rank == 0:
            request = g.allreduce(x, async_op=True)
            with raises(plait.Timeout):
                request.wait(0.05)
            assert not request.done()
            g.send(token, 1)
            request.wait()
        else:
            g.recv(token, 0)
            g.allreduce(x)
        assert_array_equal(x, total(range(2), 5))
        assert_usable(g)

    launch(2, transport).run(work)


def test_a_dropped_request_keeps_its_buffer_until_it_is_done(launch, transport):
    def work(g):
        x, token = values(g.rank, 2_000_001).copy(), np.zeros(1)
        if g.rank == 0:
            watched = weakref.ref(x)
            g.allreduce(x, async_op=True)
            del x
            gc.collect()
            assert watched() is not None
            g.send(token, 1)
        else:
            g.recv(token, 0)
            time.sleep(0.02)
            assert_array_equal(g.allreduce(x), total(range(2), x.size))
        assert_usable(g)
        g.barrier(async_op=True).wait()
        assert g.rank != 0 or watched() is None

    launch(2, transport).run(work)


def test_a_dropped_request_still_fills_a_strided_buffer(launch, transport):
    def work(g):
        x = values(g.rank, (40, 50)).copy()
        g.allreduce(x.T, async_op=True)
        g.barrier()
        until(lambda: np.array_equal(x, total(range(2), (40, 50))))

    launch(2, transport).run(work)
