"""Receives that are posted long before their messages, or from any rank."""

import time

import numpy as np
import pytest
from support.commands import run_python
from support.errors import raises
from support.process import die

import plait


@pytest.mark.parametrize("transport", ["shm", "tcp", "mixed"])
def test_a_receive_from_any_rank_hears_of_each_death_once(launch, transport):
    def hear_of(g, rank):
        with raises(plait.PeerError, ranks=[rank]):
            g.recv(np.ones(1), None)

    def farm(g):
        if g.rank == 4:
            time.sleep(0.4)
            return g.send(np.ones(1), 0)
        return g.recv(np.ones(1), None)

    job = launch(5, transport)
    job.run(lambda g: g.close(), ranks=[1])  # it has never sent anything, and is no death
    for victim in (3, 2):
        job.start(hear_of, victim, ranks=[0])
        job.start(die, ranks=[victim])
        job.results([0])
    assert job.run(farm, ranks=[0, 4]) == [4, None]


FARM = """
import sys, time, numpy, plait

def main():
    g = plait.init()
    if g.rank == 1:
        {ending}
    elif g.rank == 2:
        time.sleep(1.5)
        g.send(numpy.ones(1), 0)
    else:
        for _ in range(2):
            try:
                return print("from", g.recv(numpy.ones(1), None))
            except plait.PeerError as error:
                print("lost", error.ranks)

main()
"""


@pytest.mark.parametrize(
    ("ending", "is_death"),
    [("return", False), ("sys.exit(0)", False), ("sys.exit(3)", True), ("1 / 0", True)],
)
def test_only_an_exit_with_an_error_is_a_death(tmp_path, ending, is_death):
    (script := tmp_path / "farm.py").write_text(FARM.format(ending=ending))
    ran = run_python("-m", "plait", "run", "-n", "3", "--keep-going", script)
    assert "from 2" in ran.stdout
    assert ("lost [1]" in ran.stdout) == is_death


def test_a_posted_call_times_out_only_while_it_is_waited_for(launch, transport):
    def work(g):
        x = np.full(100_000, g.rank)
        if g.rank == 0:
            receive = g.recv(x, 1, timeout=0.3, async_op=True)
            send = g.send(x.copy(), 1, timeout=0.3, async_op=True)
            with raises(plait.Timeout, "still under way"):
                receive.wait(0.05)
            g.recv(np.ones(1), 1, tag=1)
            assert (receive.wait(), send.wait(), x[-1]) == (1, None, 1)
            with raises(plait.Timeout, "timed out", ranks=[1]):
                g.recv(x, 1, timeout=0.3, async_op=True).wait()
        else:
            time.sleep(1)
            g.send(x, 0)
            g.recv(x, 0)
            g.send(np.ones(1), 0, tag=1)

    launch(2, transport).run(work)
