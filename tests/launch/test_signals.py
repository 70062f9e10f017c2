"""What the ranks of `plait run` and of `spawn` see of their launcher's signals."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

import pytest

pytestmark = pytest.mark.processes
both_launchers = pytest.mark.parametrize("launcher", ["run", "spawn"])

# A rank logs each signal. It exits once a signal has come and the test lets it.
RANK = """
import os, signal, sys, time

def work(g=None):
    rank, heard = os.environ["RANK"], []
    def log(number, _):
        heard.append(number)
        with open(f"heard{rank}", "a") as file:
            file.write(f"{number} ")
    for name in "TERM", "INT", "HUP", "QUIT", "USR1", "USR2":
        signal.signal(signal.Signals["SIG" + name], log)
    open(f"ready{rank}", "w").close()
    while not (heard and os.path.exists("go")):
        if heard:
            print("saving")
            if os.path.exists(f"fail{rank}"):
                os._exit(7)
        time.sleep(0.02)
    open(f"saved{rank}", "w").close()
"""
# Short limits, so that a launcher that applies the wrong one is soon found out.
LAUNCHER = """
import os, plait, resource, signal, sys
import plait.launch.processes
plait.launch.processes.STOP_SECONDS = 0.05
import plait.launch.signals
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in signal.SIGHUP, signal.SIGQUIT:
    signal.signal(number, signal.SIG_DFL)
"""
LAUNCH = {
    "run": "import plait.cli; sys.argv[1:] = 'run', 'rank.py'; plait.cli.main()",
    "shell": "import plait.cli; sys.argv[1:] = 'run', 'sh', 'rank.sh'; plait.cli.main()",
    "spawn": RANK + "plait.spawn(work, 2)",
}
LONGER_THAN_A_SWEEP = 0.6


def until(condition):
    deadline = time.monotonic() + 25
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_both_ranks(name):
    return all(Path(f"{name}{rank}").exists() for rank in range(2))


def stat_of(process):
    try:
        return (process / "stat").read_text().split()
    except OSError:
        return []


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rank.py").write_text(RANK + "work()")
    Path("rank.sh").write_text(f"{sys.executable} rank.py; true")
    with contextlib.ExitStack() as jobs:

        def started(launcher, prelude="", stdout=subprocess.DEVNULL):
            code = "\n".join([LAUNCHER, prelude, LAUNCH[launcher]])
            job = jobs.enter_context(subprocess.Popen([sys.executable, "-c", code], stdout=stdout))
            jobs.callback(job.kill)
            until(lambda: on_both_ranks("ready"))
            return job

        yield started
        Path("go").touch()


def finish(job, *expected):
    """Check that the ranks got just these signals and could save, and return the job's status."""
    until(lambda: on_both_ranks("heard"))
    time.sleep(LONGER_THAN_A_SWEEP)
    Path("go").touch()
    status = job.wait(25)
    assert on_both_ranks("saved")
    for rank in range(2):
        assert tuple(map(int, Path(f"heard{rank}").read_text().split())) == expected
    return status


def status_after(launcher, number):
    if number in (SIGUSR1, SIGUSR2):
        return 0
    return 128 + number if launcher == "run" else -number


@pytest.mark.parametrize(
    ("launcher", "number"),
    [("run", SIGINT), ("run", SIGQUIT), ("spawn", SIGINT), ("spawn", SIGQUIT), ("spawn", SIGHUP)],
)
def test_a_terminals_signal_reaches_each_rank_once(start, launcher, number):
    job = start(launcher)
    job.send_signal(number)
    assert finish(job, number) == status_after(launcher, number)


@both_launchers
@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1])
@pytest.mark.thinned
def test_a_scheduler_that_signals_every_process(start, launcher, number):
    job = start(launcher)
    stats = (stat_of(folder) for folder in Path("/proc").glob("[0-9]*"))
    children = [stat[0] for stat in stats if stat[3:4] == [str(job.pid)]]
    for pid in job.pid, *map(int, children):
        os.kill(pid, number)
    assert finish(job, number) == status_after(launcher, number)


@both_launchers
def test_later_signals_are_passed_on_and_cut_nothing_short(start, launcher):
    job = start(launcher)
    for number in SIGUSR1, SIGTERM, SIGTERM:
        job.send_signal(number)
        time.sleep(LONGER_THAN_A_SWEEP)
    assert finish(job, SIGUSR1, SIGTERM, SIGTERM) == status_after(launcher, SIGTERM)


@both_launchers
@pytest.mark.parametrize("cause", ["a second Ctrl-C", "the time limit"])
@pytest.mark.thinned
def test_ranks_that_stay_are_killed(start, launcher, cause):
    job = start(launcher, "plait.launch.signals.SAVE_SECONDS = 1" if "limit" in cause else "")
    job.send_signal(SIGINT)
    until(lambda: on_both_ranks("heard"))
    if "Ctrl-C" in cause:
        job.send_signal(SIGINT)
    assert job.wait(20) == status_after(launcher, SIGINT)
    assert Path("heard0").read_text() == f"{SIGINT:d} "


@both_launchers
@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1])
@pytest.mark.thinned
def test_a_rank_that_fails_does_not_cut_short_the_others(start, launcher, number):
    job = start(launcher)
    Path("fail1").touch()
    job.send_signal(number)
    until(lambda: on_both_ranks("heard"))
    time.sleep(2 * LONGER_THAN_A_SWEEP)
    Path("go").touch()
    assert job.wait(25) == (7 if launcher == "run" else -SIGTERM if number == SIGTERM else 1)
    assert Path("saved0").exists()
    assert Path("heard0").read_text() == f"{number:d} "


def test_the_program_behind_a_shell_script_may_save(start):
    job = start("shell")
    job.send_signal(SIGTERM)
    assert finish(job, SIGTERM) == 128 + SIGTERM


def test_ranks_save_though_their_output_has_no_reader(start):
    job = start("run", stdout=subprocess.PIPE)
    job.stdout.close()
    job.send_signal(SIGHUP)
    assert finish(job, SIGHUP) == 128 + SIGHUP


def test_a_job_ends_when_its_output_has_no_reader():
    command = [sys.executable, "-m", "plait", "run", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.close()
    assert job.returncode == 128 + signal.SIGPIPE


@both_launchers
def test_nohup(start, launcher):
    job = start(launcher, "signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    job.send_signal(SIGHUP)
    job.send_signal(SIGUSR2)
    assert finish(job, SIGUSR2) == 0


def test_the_handlers_of_spawns_caller_stay_its_own(start):
    prelude = "import faulthandler; faulthandler.register(signal.SIGUSR1)\n"
    job = start("spawn", prelude + "signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))")
    job.send_signal(SIGUSR1)
    job.send_signal(SIGTERM)
    assert finish(job, SIGTERM) == 9
