import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait

pytestmark = pytest.mark.processes


class Particular(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code


def scaled_total(g, scale):
    return g.rank, int(g.allreduce(np.array([g.rank + 1]))[0]) * scale


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_values_come_back_by_rank():
    assert plait.spawn(scaled_total, 3, 10, transport="tcp") == [(0, 60), (1, 60), (2, 60)]


def test_the_root_cause_is_raised_and_the_others_are_stopped(tmp_path):
    def work(g):
        (tmp_path / str(os.getpid())).touch()
        g.barrier()
        if g.rank == 1:
            time.sleep(0.1)
            raise Particular(7, "no good")
        if g.rank == 0:
            raise plait.PeerError("a symptom that arrives first", [1])
        time.sleep(100)

    with pytest.raises(Particular, match="7: no good") as caught:
        plait.spawn(work, 3)
    assert caught.value.code == 7
    assert "rank 1" in caught.value.__notes__[-1]
    assert "in work" in caught.value.__notes__[-1]
    assert [alive(path.name) for path in tmp_path.iterdir()] == [False] * 3


def test_keep_going():
    def work(g):
        g.barrier()
        if g.rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        return threading.Lock() if g.rank else "fine"

    fine, killed, unpicklable = plait.spawn(work, 3, keep_going=True)
    assert fine == "fine"
    assert isinstance(killed, plait.PeerError)
    assert killed.ranks == [1]
    assert "SIGKILL" in str(killed)
    assert isinstance(unpicklable, TypeError)


def test_mistakes():
    with pytest.raises(plait.UsageError, match="n=0"):
        plait.spawn(print, 0)
    with pytest.raises(plait.UsageError, match="unknown setting"):
        plait.spawn(print, 2, colour="red")
    with pytest.raises(plait.UsageError, match="pickle"):
        plait.spawn(print, 2, threading.Lock())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_ranks_end_with_their_parent(number):
    code = """
import os, plait, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
plait.spawn(lambda g: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(100)), 2)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
    deadline = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
