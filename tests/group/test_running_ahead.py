"""Lanes that run ahead of each other across slices, in the engine."""

import time

import numpy as np
from support.cases import Case, assert_usable, check
from support.errors import raises
from support.forests import KINDS, forest

import plait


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


def test_a_mismatch_raises_although_lanes_have_run_ahead(launch, transport):
    def work(g):
        schedule = forest("broadcast", g.size)
        if is_odd_one := g.rank == (schedule.root + 1) % g.size:
            time.sleep(0.05)
        with raises(plait.MismatchError):
            g.broadcast(np.ones(5000 + is_odd_one), root=schedule.root, algorithm=schedule)
        assert_usable(g)

    launch(5, transport, slice_bytes=64).run(work)
