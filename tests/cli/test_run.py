import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.processes
RUN = [sys.executable, "-m", "plait", "run"]


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "script.py"
        path.write_text("import os, sys, time\nrank = int(os.environ['RANK'])\n" + code)
        return str(path)

    return write


def run(*arguments):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=60)


def test_output_is_labelled_and_arguments_pass_through(script):
    code = """
import numpy, plait
total = plait.init().allreduce(numpy.array([rank + 1]))[0]
print(total, len(os.sched_getaffinity(0)), sys.argv[1:])
sys.stderr.write("no newline")
"""
    done = run("-n", "3", "--bind", script(code), "-n", "--help")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{r}] 6 1 ['-n', '--help']" for r in range(3)]
    assert sorted(done.stderr.splitlines()) == [f"[{r}] no newline" for r in range(3)]


def test_a_bound_rank_has_a_core_for_each_thread(script, monkeypatch):
    monkeypatch.setenv("PLAIT_THREADS", "2")
    done = run("-n", "1", "--bind", script("print(sorted(os.sched_getaffinity(0)))"))
    assert done.stdout == f"[0] {sorted(os.sched_getaffinity(0))[:2]}\n"


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_failure_stops_the_others(script, ending, status):
    done = run(script(f"{ending} if rank else time.sleep(100)"))
    assert done.returncode == status
    assert "rank 1 " in done.stderr


def test_keep_going(script):
    done = run("--keep-going", script("sys.exit(5) if rank else time.sleep(1)\nprint('done')"))
    assert (done.returncode, done.stdout) == (5, "[0] done\n")


def test_a_signal_reaches_every_rank(script):
    code = """
import signal
signal.signal(signal.SIGINT, lambda *_: (os.write(1, b"bye"), os._exit(0)))
os.write(1, b"ready\\n")
time.sleep(100)
"""
    with subprocess.Popen([*RUN, script(code)], stdout=subprocess.PIPE, text=True) as launcher:
        assert all("ready" in launcher.stdout.readline() for _ in range(2))
        launcher.send_signal(signal.SIGINT)
        assert sorted(launcher.stdout) == ["[0] bye\n", "[1] bye\n"]
    assert launcher.returncode == 130


@pytest.mark.parametrize("arguments", [["no-such-script.py"], ["-n", "0", "x.py"]])
def test_mistakes(arguments):
    done = run(*arguments)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr


def test_the_users_secret_and_port_are_kept(script, monkeypatch):
    monkeypatch.setenv("PLAIT_SECRET", "sesame")
    code = "print(os.environ['PLAIT_SECRET'], os.environ['MASTER_PORT'])"
    assert run("-n", "1", "--master-port", "1234", script(code)).stdout == "[0] sesame 1234\n"
