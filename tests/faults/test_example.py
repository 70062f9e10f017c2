"""The example that trains through a kill."""

import functools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support.cases import assert_usable
from support.commands import run_python
from support.process import die

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_through_a_kill.py")


def endings(finished):
    return re.findall(r"finished on (\d+) ranks, ([\d.]+) from", finished.stdout)


@functools.cache
def undisturbed():
    return endings(run_python(EXAMPLE))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("options", "survivors"), [("--kill 0", 3), ("--kill 2 --kill-in-recovery 0", 2)]
)
def test_the_model_is_as_if_nobody_had_died(options, survivors):
    [(_, distance)] = undisturbed()
    assert float(distance) < 0.01
    finished = run_python(
        "-m", "plait", "run", "-n", "4", "--keep-going", EXAMPLE, *options.split()
    )
    assert endings(finished) == [(str(survivors), distance)] * survivors, finished


def test_recovery_brings_survivors_to_the_furthest_step(launch):
    def work(g):
        if g.rank == 1:  # it joins the smaller group and dies, so that recovery must start again
            g.shrink()
            die()
        step = 8 if g.rank == 3 else 7
        g, weights, step = runpy.run_path(EXAMPLE)["recover"](g, np.full(4, float(step)), step)
        assert_usable(g)
        return g.size, weights.tolist(), step

    job = launch(5)
    job.kill(0)
    job.start(work, ranks=job.without(0))
    assert job.results([2, 3, 4]) == [(3, [8.0] * 4, 8)] * 3
