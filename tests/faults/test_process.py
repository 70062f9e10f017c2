"""Living in a process: forks, exits, and other jobs."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.cases import Call, Case, assert_usable
from support.commands import run_python
from support.errors import raises
from support.job import TRANSPORTS, reserved_port

import plait


def test_a_forked_child_is_refused_and_its_exit_harms_nobody(launch, transport):
    def work(g):
        assert_usable(g)
        pending = Call(g, Case("allreduce", (10**6,), async_op=True)).issue()
        if os.environ.get("PLAIT_TEST_SANITIZER"):
            pending.verify()  # GCC 12's allocator stays locked in a child if a thread was in it
        if (child := os.fork()) == 0:
            refused = 0
            for call in (g.barrier, lambda: g.send(np.ones(1), 0), lambda: g.split(0)):
                try:
                    call()
                except plait.UsageError:
                    refused += 1
                except BaseException:
                    sys.exit(1)
            sys.exit(0 if refused == 3 else 2)  # unlike os._exit, runs handlers and destructors
        assert os.waitpid(child, 0)[1] == 0
        pending.verify()
        assert_usable(g)

    launch(2, transport, start="spawn").run(work)


@pytest.mark.unthinned
def test_a_forked_child_does_not_hide_its_parents_death(launch, transport, tmp_path):
    def fork(_):
        if os.fork() == 0:
            while lifeline.exists():
                time.sleep(0.05)
            os._exit(0)

    def work(g):
        with raises(plait.PeerError, "exited", ranks=[1]):
            g.barrier()

    lifeline = tmp_path / "lifeline"
    lifeline.touch()
    try:
        job = launch(3, transport)
        job.run(assert_usable)
        job.run(fork, ranks=[1])
        job.kill(1)
        job.run(work, ranks=[0, 2])
    finally:
        lifeline.unlink()


@pytest.mark.processes
@pytest.mark.unthinned
def test_exiting_without_close_gives_status_zero(transport):
    with reserved_port() as port:
        script = Path(__file__).with_name("exit_without_close.py")
        settings = {f"PLAIT_{name.upper()}": value for name, value in TRANSPORTS[transport].items()}
        times = 4 if transport == "fabric" else 12  # it is slow to load
        finished = run_python(script, str(times), MASTER_PORT=str(port), **settings)
    assert finished.stdout.split() == ["0"] * 2 * times, finished.stderr


def test_two_jobs_at_once_never_meet(launch, transport):
    def work(g, mark):
        for count in [1, 1000, 300_000] * 10:
            assert (g.allreduce(np.full(count, mark)) == 2 * mark).all()

    jobs = [launch(2, transport, join=False) for _ in range(2)]
    for mark, job in enumerate(jobs, 1):
        job.start_joining()
        job.start(work, mark)
    for job in jobs + jobs:
        job.results()
    jobs[0].kill(1)
    jobs[1].run(assert_usable)


def test_shared_memory_is_anonymous_so_that_a_kill_leaves_no_file(launch):
    def shared_files(g):
        assert_usable(g)
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        return {row[5] for row in rows if row[1] == "rw-s"}

    for files in launch(2).run(shared_files):
        assert files
        assert all(name.startswith("/memfd:") for name in files), files


def test_ranks_that_share_one_core_make_progress_and_keep_their_affinity(launch, transport):
    def work(_, settings, core):
        os.sched_setaffinity(0, {core})
        g = plait.init(**settings)
        for _ in range(1000):
            g.barrier()
        assert_usable(g)
        assert os.sched_getaffinity(0) == {core}

    job = launch(4, transport, join=False)
    job.run(work, job.settings, min(os.sched_getaffinity(0)))
