"""Lanes that run ahead of each other across slices, in the engine."""

import time

import numpy as np
from support.cases import Case, assert_usable, check
from support.errors import raises
from support.forests import KINDS, forest

import plait
from plait.schedule import Schedule


def cases(size, count):
    for seed, collective in enumerate(KINDS):
        for through_scratch in {False, "reduce" in collective}:
            schedule = forest(collective, size, seed, through_scratch=through_scratch)
            case = Case(collective, (count,), algorithm=schedule, root=schedule.root)
            yield case
            yield case._replace(out=True, op="avg", shape=(count // 2, 2))
            if schedule.proof.uneven:
                yield case._replace(uneven=True)


def test_many_more_slices_than_the_window_give_the_right_result(sliced_job):
    sliced_job.run(lambda g: check(g, list(cases(g.size, 1999))))


def test_slices_that_fill_the_links_give_the_right_result(launch, transport):
    def work(g):
        for seed in range(2):
            schedule = forest("allreduce", g.size, seed, weights=[1] * 4, through_scratch=seed)
            for x in np.empty(3 << 20, "float32"), plait.empty(3 << 20, "float32"):
                x[:] = (ramp := np.arange(len(x), dtype="float32") % 4099) + g.rank
                g.allreduce(x, op="avg", algorithm=schedule)
                assert np.array_equal(x, ramp + 1.5)

    launch(4, transport).run(work)


def test_a_lane_runs_a_window_ahead_of_a_late_peer_and_no_further(launch, transport):
    def there_and_back(p):
        if p.rank == 0:
            p.send(p.input, 1)
            p.lane(1)
            p.recv(1, p.output)
        else:
            p.reduce(0, p.input, into=p.output, to=0)

    def work(g):
        def sent():
            return sum(g.stats()["bytes_sent"].values())

        schedule, x = Schedule.build(there_and_back, "allreduce", 2), np.ones(1000)
        aside = g.split(0)
        aside.barrier()
        if g.rank == 0:
            window = sent() + 4 * 64
            request = g.allreduce(x, algorithm=schedule, async_op=True)
            while sent() < window:
                time.sleep(0.001)
            aside.barrier()
            assert sent() == window
            aside.barrier()
            request.wait()
        else:
            aside.barrier()
            aside.barrier()
            g.allreduce(x, algorithm=schedule)
        assert (x == 2).all()

    launch(2, transport, slice_bytes=64).run(work)


def test_a_mismatch_raises_although_lanes_have_run_ahead(launch, transport):
    def work(g):
        schedule = forest("broadcast", g.size)
        if is_odd_one := g.rank == (schedule.root + 1) % g.size:
            time.sleep(0.05)
        with raises(plait.MismatchError):
            g.broadcast(np.ones(5000 + is_odd_one), root=schedule.root, algorithm=schedule)
        assert_usable(g)

    launch(5, transport, slice_bytes=64).run(work)
