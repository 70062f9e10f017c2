"""`plait run --respawn`"""

import re
from pathlib import Path

import pytest
from support.commands import run_python

pytestmark = pytest.mark.processes
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "replace_a_killed_rank.py")
PRELUDE = """
import os, sys, time, plait
rank, life = int(os.environ["RANK"]), int(os.environ["PLAIT_RESPAWNS"])
"""


@pytest.fixture
def run(tmp_path):
    def run(code, *options):
        (script := tmp_path / "script.py").write_text(PRELUDE + code)
        return run_python("-m", "plait", "run", "--respawn", *options, script)

    return run


def test_the_example_ends_with_the_loss_of_an_undisturbed_run():
    def losses(*options):
        done = run_python("-m", "plait", "run", "-n", "3", "--respawn", EXAMPLE, *options)
        assert done.returncode == 0, done.stderr
        return sorted(re.findall(r"as rank (\d) of 3, with a loss of (.*)", done.stdout)), done

    undisturbed, _ = losses()
    assert [rank for rank, _ in undisturbed] == ["0", "1", "2"] and float(undisturbed[0][1]) < 0.1
    disturbed, done = losses("--kill", "0", "2")
    assert disturbed == undisturbed
    assert "starting rank 0 again" in done.stderr and "starting rank 2 again" in done.stderr


def test_a_job_outlives_all_its_first_ranks(run):
    code = """
g = plait.init()
for turn in range(rank + 1 if life else 0, 2):
    g.barrier()
    if (rank, life) == (turn, 0):
        os._exit(9)
    try:
        g.barrier()
    except plait.PeerError:
        g = g.shrink().grow(1)
g.barrier()
print(life, g.rank, g.newcomers)
"""
    done = run(code)
    assert sorted(done.stdout.splitlines()) == ["[0] 1 0 [1]", "[1] 1 1 [1]"], done.stderr
    assert done.returncode == 0


def test_a_rank_that_fails_before_init_meets_the_others_as_usual(run):
    done = run("sys.exit(5) if (rank, life) == (0, 0) else print(life, plait.init().newcomers)")
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["[0] 1 []", "[1] 0 []"])


def test_a_job_that_loses_all_ranks_starts_afresh(run):
    code = "g = plait.init(); g.barrier(); (rank, life) == (1, 0) and os._exit(9); g.barrier()"
    done = run(code + "; print(life, g.rank, g.newcomers)")
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["[0] 1 0 []", "[1] 1 1 []"])


def test_a_rank_that_always_fails_ends_the_job(run):
    done = run("print(life); sys.exit(7) if rank else time.sleep(100)", "--max-respawns", "2")
    assert done.returncode == 7
    assert [line for line in done.stdout.splitlines() if line[1] == "1"] == [
        f"[1] {life}" for life in range(3)
    ]
    assert "giving up rank 1" in done.stderr


def test_a_job_that_ends_without_growing_leaves_nobody_waiting(run):
    done = run("g = plait.init(); g.barrier(); rank and os._exit(9); g.shrink(); print('done')")
    assert (done.returncode, done.stdout) == (9, "[0] done\n")
    assert "the job has ended without rank 1" in done.stderr


def test_a_signal_that_ends_the_job_starts_nobody_again(run):
    code = """
import signal
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(100)
"""
    done = run(code, "-n", "1")
    assert done.returncode == 3 and "again" not in done.stderr
